"""The life of a run's allocations: asking for them, feeding and reading them, and clearing up after them."""

import math
import os
import time
from collections.abc import Callable, Iterable
from functools import partial

from dagman._backends.base.launches import LastEvent
from dagman._backends.batch.jobs import BatchJobs
from dagman._backends.batch.packing.allocation import Allocation, AllocationPhase
from dagman._backends.batch.packing.allocation_list import AllocationList, AllocationRecord
from dagman._backends.batch.packing.file_link import Exchanged, Exchanges, FileLink
from dagman._backends.batch.packing.group import AllocationRequest
from dagman._backends.pools.placed import Placed
from dagman._backends.worker.batch.allocation_pool import AllocationTerms
from dagman.backend import AllocationChanged, Context, Event, Launch, Started, Waiting
from dagman.common.problems import printable
from dagman.job import Job, Resources

TAG_PREFIX = "pool."
_MODULE = "batch.allocation_pool"
_POOL_MIB = 64  # for the pool's own process
_MARGIN_SECONDS = 30  # of an allocation's time, for `setup` before its pool and for clearing up after it
_SHORTEST_PAUSE_SECONDS = 0.004
_SECONDS_PER_ALLOCATION = 0.002  # between two exchanges, so the file server sees at most 500 looks a second
_LONGEST_PAUSE_SECONDS = 2.0
_RETRY_SECONDS = 1.0


class Allocations:
    def __init__(
        self,
        jobs: BatchJobs,
        emit: Callable[[Event], None],
        wake: Callable[[], None],
        context: Context,
        on_lasts: Callable[[Allocation, list[tuple[Placed, LastEvent]]], None],
        on_over: Callable[[Allocation], None],
    ) -> None:
        """`on_lasts` has to conclude those launches. `on_over` hears once an allocation's batch job is over too."""
        self.by_tag: dict[str, Allocation] = {}
        self.trouble = ""  # why their files are out of reach
        self._jobs, self._emit, self._on_lasts, self._on_over = jobs, emit, on_lasts, on_over
        self._list = AllocationList(context)
        self._exchanges = Exchanges(jobs.table.spool.host, wake)
        self._told: dict[str, AllocationChanged] = {}
        self._over: set[str] = set()
        # Of those that are closed, the ones that the journal may not know to be.
        self.unjournalled: set[str] = set()
        self._finished: list[str] = []  # whose files are to be removed
        self._is_listed = True
        self._has_list = False  # that this version could read, or has written
        self._active_at = self._retry_at = 0.0
        self._has_work = False  # that should not wait for the next look

    def __len__(self) -> int:
        """Those that the batch system may have."""
        return len(self.by_tag) - len(self._over)

    @property
    def is_done(self) -> bool:
        return not (self.by_tag or self._finished or self._exchanges.is_busy)

    @property
    def round_trip(self) -> float:
        """At most so long does it take from a job's end until the job that we send for it has arrived."""
        return 0.25 + 2 * (self._shortest_pause + self._exchanges.seconds + self._pool_pause)

    def adopt(self) -> list[Allocation]:
        for record in self._list.read():
            link = FileLink(self._list.manager, has_files=True)
            self.by_tag[record.tag] = Allocation(record, link, None, self._emit)
        self._has_work, self._has_list = bool(self.by_tag), True
        if self.by_tag:
            self._jobs.adopt([Launch(tag, Job("", (), ""), "dagman-pool", cluster=-1) for tag in self.by_tag])
        return list(self.by_tag.values())

    def request(self, group: str, request: AllocationRequest, seconds: float) -> Allocation:
        record = AllocationRecord(TAG_PREFIX + os.urandom(4).hex(), group, request.cpus, request.memory_mib)
        link = FileLink(self._list.manager, has_files=False)
        allocation = self.by_tag[record.tag] = Allocation(record, link, request.like, self._emit)
        allocation.seconds = seconds
        self._is_listed = False
        self.hurry()
        return allocation

    def end(self, allocation: Allocation) -> None:
        """It has no launches. It may be starting just now, so it is both withdrawn and told to end."""
        if allocation.phase is AllocationPhase.NEW:
            self._finished.append(allocation.tag)
            allocation.phase, self._is_listed = AllocationPhase.CLOSED, False
            self._on_over(self.by_tag.pop(allocation.tag))
        elif allocation.phase in (AllocationPhase.QUEUED, AllocationPhase.OPEN):
            if allocation.phase is AllocationPhase.QUEUED:
                self._jobs.withdraw([allocation.tag])
            allocation.phase, allocation.is_withdrawn = AllocationPhase.ENDING, True
            allocation.link.say("end")
        self.hurry()

    def hurry(self) -> None:
        self._has_work, self._active_at = True, time.monotonic()

    def heard(self, tag: str, event: Event) -> None:
        """From the batch core, about an allocation's batch job."""
        if not (allocation := self.by_tag.get(tag)):
            return
        if isinstance(event, LastEvent):
            allocation.batch_end = event
            self.hurry()
        elif isinstance(event, Started):
            self.hurry()
        elif isinstance(event, Waiting) and not allocation.opened_at:
            # Once it is open, it has the id that its pool gave.
            allocation.why_waiting, allocation.job_id = event.reason, event.backend_id or allocation.job_id
            self._tell(allocation)

    # Exchanges

    @property
    def _shortest_pause(self) -> float:
        pause = max(_SHORTEST_PAUSE_SECONDS, _SECONDS_PER_ALLOCATION * len(self))
        return min(pause, _LONGEST_PAUSE_SECONDS)

    @property
    def _pool_pause(self) -> float:
        """Each pool looks at its own file, so the more there are, the more rarely each may."""
        return min(_SHORTEST_PAUSE_SECONDS * max(len(self), 1), 0.5)

    def due(self, now: float) -> float:
        """When the next exchange should begin. Looks thin out while nothing happens."""
        if self._exchanges.is_busy or not (self.by_tag or self._finished):
            return math.inf
        ended_at = self._exchanges.ended_at
        pause = 0 if self._has_work else min((ended_at - self._active_at) / 8, _LONGEST_PAUSE_SECONDS)
        return max(ended_at + max(pause, self._shortest_pause), self._retry_at)

    def collect(self) -> None:
        self._exchanges.collect()

    def exchange(self) -> None:
        self._has_work = False
        self._forget_finished()
        try:
            if not self._is_listed:
                self._list.write(each.record for each in self.by_tag.values())
                self._is_listed = True
        except OSError as error:
            self._fail(f"{self._list.path}: {error.strerror}")
            return
        visits = {
            tag: each.link.visit(is_final=each.batch_end is not None)
            for tag, each in self.by_tag.items()
            if each.phase is not AllocationPhase.CLOSED
        }
        finished, self._finished = self._finished, []
        self._exchanges.start((self._folder, visits, finished), partial(self._exchanged, visits, finished))

    @property
    def _folder(self) -> str:
        return os.path.join(self._jobs.table.spool.top, "allocations")

    def _exchanged(
        self, visits: dict[str, tuple[str, int, bool]], finished: list[str], outcome: Exchanged
    ) -> None:
        self.trouble = ""
        if outcome.error:
            self._finished += finished
            self._fail(outcome.error)
            return
        for tag, (text, has_more, error) in outcome.answers.items():
            if not (allocation := self.by_tag.get(tag)):
                continue
            messages = allocation.link.visited(text, has_failed=bool(error))
            self.trouble = printable(error) or self.trouble
            if messages:
                self._active_at = time.monotonic()
                lag = self._jobs.table.spool.host.facts.clock_lag
                if not allocation.opened_at:  # the manager must know of it before it hears of its jobs
                    allocation.read([each for each in messages if each[0] == "opened"], lag)
                    self._tell(allocation)
                self._on_lasts(allocation, allocation.read(messages, lag))
            if has_more:
                self._has_work = True
            elif allocation.why_closed or (visits[tag][2] and not error):
                self._on_lasts(allocation, allocation.close())
            elif allocation.phase is AllocationPhase.NEW and not error:
                self._submit(allocation)
            if messages or tag not in self._told:
                self._tell(allocation)
        for tag, allocation in self.by_tag.items():
            if allocation.phase is AllocationPhase.CLOSED and allocation.batch_end and tag not in self._over:
                self._over.add(tag)
                self._tell(allocation)
                self._on_over(allocation)
                self._has_work = True

    def _fail(self, words: str) -> None:
        self.trouble, self._retry_at = printable(words), time.monotonic() + _RETRY_SECONDS

    def _submit(self, allocation: Allocation) -> None:
        assert allocation.like
        record, settings = allocation.record, self._jobs.table.settings
        config = self._jobs.table.spool.worker_config(settings)
        config = config._replace(cpus=record.cpus, memory_mib=record.memory_mib, gpus=())
        seconds = allocation.seconds - min(_MARGIN_SECONDS, allocation.seconds / 10)
        terms = AllocationTerms(seconds, settings.packing.pack_idle, self._pool_pause)
        resources = Resources(record.cpus, record.memory_mib and record.memory_mib + _POOL_MIB)
        arguments = os.path.join(self._folder, record.tag), config, terms
        allocation.phase = AllocationPhase.QUEUED
        self._jobs.allocate(record.tag, allocation.like, resources, allocation.seconds, _MODULE, arguments)

    def _tell(self, allocation: Allocation) -> None:
        if allocation.phase is AllocationPhase.NEW:
            return
        record, table = allocation.record, self._jobs.table.settings.table
        event = AllocationChanged(
            0, table, record.tag, "queued", record.cpus, allocation.job_id, allocation.host
        )
        if allocation.phase is AllocationPhase.CLOSED:
            why = allocation.why_closed or (allocation.batch_end.reason if allocation.batch_end else "")
            event = event._replace(
                state="over", reason=why, began=allocation.opened_at, ended=allocation.closed_at
            )
        elif allocation.opened_at:
            event = event._replace(state="running", began=allocation.opened_at)
        else:
            event = event._replace(reason=allocation.why_waiting)
        if self._told.get(record.tag) != event:
            self._told[record.tag] = event
            self.unjournalled.update([record.tag] if event.state == "over" else [])
            self._emit(event._replace(time=time.time()))

    def _forget_finished(self) -> None:
        """The reports are the only evidence of how jobs ended, until the journal has that."""
        for tag in [
            tag for tag in self._over if not (self.by_tag[tag].launches.concluded or tag in self.unjournalled)
        ]:
            allocation = self.by_tag.pop(tag)
            assert allocation.batch_end
            self._jobs.journalled([allocation.batch_end])
            self._over.remove(tag)
            self._told.pop(tag, None)
            self._finished.append(tag)
            self._is_listed = False

    def close(self) -> None:
        if self._has_list and not self.by_tag:
            self._list.remove()

    def open_ones(self) -> Iterable[Allocation]:
        return [each for each in self.by_tag.values() if each.phase is not AllocationPhase.CLOSED]
