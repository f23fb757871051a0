"""One allocation as the manager knows it: its batch job, its pool, and the launches that the pool has."""

import time
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import reduce
from typing import Any

from dagman._backends.base.launches import LastEvent
from dagman._backends.base.tasks import event_of
from dagman._backends.batch.packing.allocation_list import AllocationRecord
from dagman._backends.batch.packing.file_link import FileLink
from dagman._backends.pools.placed import Placed, PoolLaunches
from dagman._backends.worker.batch import allocation_files
from dagman._backends.worker.job.phases import SLOW_STARTS
from dagman._backends.worker.pool.packing import Amount, fits, minus, plus, size_of
from dagman._backends.worker.reports import UnknownReport, from_message
from dagman.backend import Ended, Event, Interrupted, Launch, Started, Waiting
from dagman.common.problems import Place
from dagman.common.versions import refuse_newer

_LONGEST_BACKLOG = 512
_JOBS_AVERAGED = 8
_MOST_BYTES = 128 << 20  # of orders, after which it is left to end, since its files only grow


class AllocationPhase(Enum):
    NEW = auto()  # its files are being made
    QUEUED = auto()  # or adopted, and not yet read
    OPEN = auto()  # its pool runs
    ENDING = auto()  # we have told it to end, or withdrawn it
    CLOSED = auto()  # no task of it runs, and all its reports are read


class Allocation:
    def __init__(
        self, record: AllocationRecord, link: FileLink, like: Launch | None, emit: Callable[[Event], None]
    ) -> None:
        """`like` is a launch that a new one is asked for."""
        self.record, self.tag, self.link, self.like = record, record.tag, link, like
        self.phase = AllocationPhase.NEW if like else AllocationPhase.QUEUED
        self.size = size_of(record.cpus, record.memory_mib, 0)
        self.launches = PoolLaunches(emit)
        self.seconds = 0.0  # that it was asked for, if by this manager
        self.job_id = self.host = self.why_waiting = self.why_closed = ""
        self.opened_at = self.closed_at = self.ends_at = 0.0  # by this machine's clock
        self.batch_end: LastEvent | None = None  # the last event of its batch job
        self.has_ended_a_job = self.is_withdrawn = False
        self._job_seconds: float | None = None  # the mean of the latest

    @property
    def free(self) -> Amount:
        """Negative while launches wait in its backlog."""
        return minus(self.size, self.launches.used)

    @property
    def takes_launches(self) -> bool:
        return (
            self.phase is AllocationPhase.OPEN and not self.batch_end and self.link.bytes_sent < _MOST_BYTES
        )

    def backlog_wanted(self, round_trip: float) -> int:
        """As many launches as it ends while word of an end travels to us and the next launch travels back."""
        if self._job_seconds is None:
            return 0
        count = int(self.record.cpus * round_trip / max(self._job_seconds, 0.001))
        return min(count, max(_LONGEST_BACKLOG, self.record.cpus))

    def recall(self, how: str, launches: Iterable[Placed]) -> None:
        """`how` is "cancel" or "withdraw"."""
        tags = []
        for placed in launches:
            if placed.recall not in ("cancel", how):
                placed.recall = how
                tags.append(placed.tag)
        if tags:
            self.link.say(how, tags)

    def read(self, messages: Sequence[Any], skew: float) -> list[tuple[Placed, LastEvent]]:
        """Take in the pool's reports, and return the last events among them, which are still to be told."""
        lasts = []
        for message in messages:
            kind, at = message[0], message[1] + skew
            if kind == "opened":
                version, self.host, job_id, ends_at = message[2:6]
                refuse_newer("file of reports", version, allocation_files.VERSION, Place(self.tag))
                self.job_id, self.opened_at, self.ends_at = job_id, at, ends_at + skew
                if self.phase is AllocationPhase.QUEUED:
                    self.phase = AllocationPhase.OPEN
            elif kind == "closed":
                self.closed_at, self.why_closed = at, message[2]
            elif (placed := self.launches.live.get(message[2])) and not placed.is_reported:
                report = from_message([kind, at, *message[2:]] if skew else message)
                is_unknown = isinstance(report, UnknownReport)
                event = Interrupted(at, placed.tag, "unsent") if is_unknown else event_of(report)
                if isinstance(event, LastEvent):
                    self._note_end(placed, event)
                    lasts.append((placed, event))
                elif isinstance(event, Waiting):
                    has_slot = event.reason in SLOW_STARTS.values()
                    self.launches.tell_waiting(placed, event.reason, self.job_id if has_slot else "")
                elif not isinstance(event, Started):
                    self.launches.emit(event)
                elif self.launches.note_started(placed, at):
                    self.launches.emit(Started(at, placed.tag, self.host, self.job_id))
        return lasts

    def explain_slow_starts(self, placed_before: float) -> None:
        """Of the launches that have their slots, and have neither started nor been explained by the pool.
        With the id of our batch job, their CPUs count as in use."""
        unstarted = self.launches.unstarted.values()
        if not (self.takes_launches and unstarted and next(iter(unstarted)).placed_at < placed_before):
            return
        room = reduce(plus, (placed.need for placed in unstarted), self.free)
        for placed in unstarted:
            if placed.placed_at >= placed_before or not fits(placed.need, room):
                break
            room = minus(room, placed.need)
            if not placed.waiting:
                reason = (
                    f"it has its slot in an allocation (job {self.job_id}), and its files are being prepared"
                )
                self.launches.tell_waiting(placed, reason, self.job_id)

    def close(self) -> list[tuple[Placed, LastEvent]]:
        """All its reports are read. Returns the last events of the launches that they do not account for."""
        self.phase, self.closed_at = AllocationPhase.CLOSED, self.closed_at or time.time()
        lasts: list[tuple[Placed, LastEvent]] = []
        for placed in self.launches.live.values():
            self.launches.release(placed)
            last = Interrupted(self.closed_at, placed.tag, "unsent")
            if not self.opened_at:
                last = last._replace(how="lost", reason="the reports of its allocation are gone")
            elif not self.why_closed:  # without its last line, the last reports of starts may be missing too
                last = last._replace(how="evicted", reason="it was killed")
            lasts.append((placed, last))
        return lasts

    def _note_end(self, placed: Placed, event: LastEvent) -> None:
        self.launches.release(placed)
        self.has_ended_a_job = self.has_ended_a_job or not isinstance(event, Interrupted)
        if isinstance(event, Ended):
            seconds, mean = event.time - placed.started_at, self._job_seconds
            self._job_seconds = seconds if mean is None else mean + (seconds - mean) / _JOBS_AVERAGED
