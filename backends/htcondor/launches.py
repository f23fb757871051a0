"""What is known of each launch, and the events that follow from its log entries and its ad."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

from dagman._backends.base.launches import LastEvent, LaunchEntry, LaunchTable
from dagman._backends.htcondor import mirror
from dagman._backends.htcondor.description import TAG_ATTRIBUTE, TAG_IN_NOTES
from dagman._backends.htcondor.log import Code, Record
from dagman._backends.htcondor.schedd import CANCELLED, WITHDRAWN, Order
from dagman._backends.worker.files.scratch import end_of_file, last_lines
from dagman.backend import (
    JOB_REMOVED,
    Ended,
    Event,
    HeldThere,
    HoldCode,
    Interrupted,
    Notice,
    Progress,
    Refused,
    ReleasedThere,
    RequeuedThere,
    Started,
)
from dagman.common.kept_files import NEARBY
from dagman.job import Job

IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)  # JobStatus

_IN_QUEUE = "idle in HTCondor's queue"
_TRYING_AGAIN = "; trying again"
_PASSING_STATES: Mapping[int, str] = {
    Code.SUSPENDED: "suspended by the machine that runs it",
    Code.UNSUSPENDED: "",
    Code.DISCONNECTED: "HTCondor is trying to reach its machine again",
    Code.RECONNECTED: "",
}
_REQUEUES: Mapping[int, str] = {
    Code.EVICTED: "evicted or requeued",
    Code.SHADOW_EXCEPTION: "HTCondor could not run it",
    Code.RECONNECT_FAILED: "its machine could not be reached again",
}


@dataclass(eq=False, slots=True)
class CondorLaunch(LaunchEntry):
    adopted: bool = False
    cluster: int | None = None  # HTCondor's own; None until the schedd is known to have taken it
    process: int | None = None  # None until it has been seen, which in a factory's cluster can take long
    status: int = IDLE
    order: Order | None = None  # the latest
    order_tries: int = 0  # how often the schedd has heard it
    start: Started | None = None  # the latest, like the hold
    hold: HeldThere | None = None
    peak_memory_kib: int = 0
    heard_at: float = 0.0  # when the log last spoke of it
    held_at: float = 0.0
    missed: bool = False  # by the last look at queue and history

    @property
    def id(self) -> str:
        return "" if self.process is None else f"{self.cluster}.{self.process}"


class CondorLaunches(LaunchTable[CondorLaunch]):
    def __init__(self, emit: Callable[[Event], None], exited: Callable[[Ended, Job], None]) -> None:
        """`exited` gets the end of a job that may have sent files back, and `emit` every other event."""
        super().__init__(self._pass_on)
        self._to_manager = emit
        self._exited_with_files = exited
        self.orders: dict[str, Order] = {}  # those that the schedd has yet to hear
        # Those that it has heard, and whose effect has not been seen: when to give each again.
        self.unconfirmed: dict[str, float] = {}
        self.factories: set[int] = set()  # the clusters whose jobs enter the queue bit by bit
        # Holds are told together with whether they may clear, and that takes a look at the job's ad.
        self.untold_holds: dict[str, CondorLaunch] = {}
        self._by_id: dict[tuple[int, int], CondorLaunch] = {}
        self._catching_up = False

    def note_event(self, event: Record) -> None:
        code, cluster, process = event["EventTypeNumber"], event["Cluster"], event["Proc"]
        if code == Code.FACTORY_MADE:
            self.factories.add(cluster)
        elif code == Code.FACTORY_REMOVED:
            self.factories.discard(cluster)
        elif code == Code.SUBMITTED:
            found = TAG_IN_NOTES.search(event.get("UserNotes", ""))
            if found and (entry := self.live.get(found[1])):
                self._seen(entry, cluster, process)
        elif entry := self._by_id.get((cluster, process)):
            entry.heard_at = time.monotonic()
            self._follow(entry, code, event, _time_of(event))

    def note_ad(self, ad: Record, settled_before: float) -> None:
        """Make up for what the log has not told. The queue lags behind the log, so a job that the log has spoken
        of since `settled_before` can only be found to have ended."""
        entry = self.live.get(ad.get(TAG_ATTRIBUTE, ""))
        if entry is None:
            return
        entry.missed = False
        self._seen(entry, ad["ClusterId"], ad["ProcId"])
        status, now = ad.get("JobStatus"), time.time()
        if status == COMPLETED and not (ad.get("ExitBySignal") or "ExitCode" in ad):
            if entry.heard_at < settled_before:
                reason = f"HTCondor calls job {entry.id} completed, but has no exit code for it"
                self.end(Ended(now, entry.tag, 1, reason=reason))
        elif status == COMPLETED:
            code = -ad.get("ExitSignal", 1) if ad.get("ExitBySignal") else ad["ExitCode"]
            self._exited(entry, now, code, ad.get("RemoteUserCpu", 0) + ad.get("RemoteSysCpu", 0))
        elif status == REMOVED and ad.get("RemoteHost") and entry.status == RUNNING:
            self.unconfirmed.pop(entry.tag, None)
            self.wait(entry, "HTCondor is still removing it from its machine")
        elif status == REMOVED:
            self._removed(entry, now, ad.get("RemoveReason", ""))
        elif entry.heard_at < settled_before:
            self._agree_with(entry, ad, now)

    def accepted(self, entry: CondorLaunch, cluster: int, process: int) -> None:
        entry.cluster = cluster
        if cluster not in self.factories:
            self._seen(entry, cluster, process)
        elif entry.process is None:
            self.wait(entry, "HTCondor adds its node's jobs to the queue a few at a time")

    def owe(self, entry: CondorLaunch, order: Order) -> None:
        entry.order = self.orders[entry.tag] = order
        entry.order_tries = 0
        self.unconfirmed.pop(entry.tag, None)

    def heard(self, entry: CondorLaunch, again_at: float) -> None:
        """The schedd has heard its order. A job that is not in the queue yet is owed it again when it appears."""
        tag = entry.tag
        entry.order_tries += 1
        if tag in self.orders:
            return
        if entry.order == "withdraw" or entry.process is None:
            self._take_back_complaint(entry)
            return
        self.unconfirmed[tag] = again_at
        if entry.order == "hold" and entry.status == HELD:
            self.untold_holds[tag] = entry  # the manager takes this for the confirmation
        elif entry.order == "release" and entry.status == RUNNING and entry.start and entry.order_tries == 1:
            self.emit(entry.start)  # its hold never got through, and the manager takes it for idle
        self._confirm(entry)

    def complain(self, entry: CondorLaunch, cause: str) -> None:
        """Say that its order has not been carried out."""
        self.wait(entry, f"{cause.removesuffix('.')}{_TRYING_AGAIN}")

    def wait(self, entry: CondorLaunch, reason: str) -> None:
        self.tell_waiting(entry, reason, entry.id)

    def tell_hold(self, entry: CondorLaunch, may_clear: bool, own_failure: str = "") -> None:
        if self.untold_holds.pop(entry.tag, None) and entry.hold:
            if own_failure and not entry.hold.reason.startswith(own_failure):
                entry.hold = entry.hold._replace(reason=f"{own_failure}. Besides, {entry.hold.reason}")
            self.emit(entry.hold._replace(may_clear=may_clear))

    def end(self, event: Ended | Interrupted | Refused) -> None:
        entry = self.live[event.tag]
        self.tell_hold(entry, may_clear=True)
        self.orders.pop(event.tag, None)
        self.unconfirmed.pop(event.tag, None)
        if entry.cluster is not None and entry.process is not None:
            del self._by_id[entry.cluster, entry.process]
        if self._catching_up and entry.start:
            self._to_manager(entry.start)
        self.conclude(event)

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """While old events are read, tell only where they lead: the last manager has counted most of them."""
        self._catching_up = True
        yield
        self._catching_up = False
        for tag, entry in self.live.items():
            entry.waiting = None
            if entry.status != HELD and entry.hold:
                self.emit(ReleasedThere(time.time(), tag))
            if entry.start and entry.status != HELD:
                self.emit(
                    entry.start if entry.status == RUNNING else RequeuedThere(time.time(), tag, _IN_QUEUE)
                )

    def _pass_on(self, event: Event) -> None:
        if isinstance(event, Ended) and event.code != JOB_REMOVED:
            self._exited_with_files(event, self.concluded[event.tag].launch.job)
        elif isinstance(event, LastEvent) or not self._catching_up:
            self._to_manager(event)

    def _confirm(self, entry: CondorLaunch) -> None:
        is_done = entry.order == ("hold" if entry.status == HELD else "release")
        if is_done and entry.tag in self.unconfirmed:
            del self.unconfirmed[entry.tag]
            self._take_back_complaint(entry)

    def _take_back_complaint(self, entry: CondorLaunch) -> None:
        if entry.waiting and _TRYING_AGAIN in entry.waiting.reason:
            self.wait(entry, "")

    def _seen(self, entry: CondorLaunch, cluster: int, process: int) -> None:
        if entry.process is not None:
            return
        entry.cluster, entry.process, entry.heard_at = cluster, process, time.monotonic()
        self._by_id[cluster, process] = entry
        self.wait(entry, _IN_QUEUE)
        launch = entry.launch
        if entry.order:  # it may have been given when there was nothing for it to reach
            self.orders[launch.tag] = entry.order
        starts_held = launch.job.policy and launch.job.policy.starts_held
        if starts_held and (entry.adopted or "NumHolds" not in launch.history):
            reason = "submitted on hold at user's request"  # for which HTCondor logs no event
            self._held(
                entry, time.time(), {"HoldReason": reason, "HoldReasonCode": HoldCode.SUBMITTED_ON_HOLD}
            )

    def _follow(self, entry: CondorLaunch, code: int, event: Record, when: float) -> None:
        if code == Code.EXECUTING:
            address = event.get("ExecuteHost", "")
            found = re.search(r"[?&]alias=([^&>]+)", address) or re.match(r"<([^?>]+):", address)
            self._started(entry, when, found[1] if found else address)
        elif code == Code.TERMINATED and event.keys() & {"ReturnValue", "TerminatedBySignal"}:
            exit_code = event["ReturnValue"] if "ReturnValue" in event else -event["TerminatedBySignal"]
            moved = event.get("TotalSentBytes", 0) + event.get("TotalReceivedBytes", 0)
            self._exited(entry, when, exit_code, _cpu_seconds(event.get("RunRemoteUsage", "")), int(moved))
        elif code == Code.ABORTED:
            self._removed(entry, when, event.get("Reason", ""))
        elif code == Code.HELD:
            self._held(entry, when, event)
        elif code == Code.RELEASED:
            self._released(entry, when)
        elif code in _REQUEUES:
            self._requeued(entry, when, ": ".join(filter(None, [_REQUEUES[code], event.get("Message")])))
        elif code in _PASSING_STATES:
            self.wait(entry, _PASSING_STATES[code])
        elif code == Code.IMAGE_SIZE and (memory_kib := event.get("ResidentSetSize", 0)):
            entry.peak_memory_kib = max(entry.peak_memory_kib, memory_kib)
            self.emit(Progress(when, entry.tag, memory_kib))

    def _agree_with(self, entry: CondorLaunch, ad: Record, now: float) -> None:
        status = ad.get("JobStatus")
        tag = entry.tag
        if status == HELD:
            self._held(entry, now, ad)
        elif status == RUNNING and entry.status != RUNNING and not ad.get("TransferringInput"):
            self._started(entry, now, ad.get("RemoteHost", "").rpartition("@")[2])
        elif status == IDLE:
            self._released(entry, now)
            if entry.status == RUNNING:
                self._requeued(entry, now, _REQUEUES[Code.EVICTED])
            elif tag in self.orders or tag in self.unconfirmed:
                pass  # that its order is outstanding matters more
            elif rejection := ad.get("LastRejMatchReason", "").strip():
                self.wait(entry, f'{_IN_QUEUE}: {rejection} ("condor_q -better-analyze" says why)')
            else:
                self.wait(entry, _IN_QUEUE)

    def _started(self, entry: CondorLaunch, when: float, host: str) -> None:
        self._released(entry, when)
        entry.status, entry.start = RUNNING, Started(when, entry.tag, host, entry.id)
        entry.waiting = None
        self.emit(entry.start)

    def _requeued(self, entry: CondorLaunch, when: float, reason: str) -> None:
        if entry.status == RUNNING:
            entry.status = IDLE
            self.emit(RequeuedThere(when, entry.tag, f"{_IN_QUEUE} again ({reason})"))
        elif entry.status == IDLE:
            self.wait(entry, f"{_IN_QUEUE} again ({reason})")

    def _held(self, entry: CondorLaunch, when: float, record: Record) -> None:
        if entry.status != HELD:
            code, subcode = record.get("HoldReasonCode", 0), record.get("HoldReasonSubCode", 0)
            entry.status, entry.held_at = HELD, time.monotonic()
            entry.hold = HeldThere(when, entry.tag, code, record.get("HoldReason", ""), subcode)
            self.untold_holds[entry.tag] = entry
            self._confirm(entry)

    def _released(self, entry: CondorLaunch, when: float) -> None:
        if entry.status == HELD:
            self.tell_hold(entry, may_clear=True)
            entry.status = IDLE
            self.emit(ReleasedThere(when, entry.tag))
            self._confirm(entry)
            if entry.order == "hold":  # and only "dag release" lifts that
                self.owe(entry, "hold")

    def _exited(
        self, entry: CondorLaunch, when: float, code: int, cpu_seconds: float, moved: int = 0
    ) -> None:
        job, reason = entry.launch.job, self._take_undeclared_files(entry)
        code = code or int(bool(reason))
        expected = () if code else filter(None, (*job.supervision.expected_outputs, job.value_file))
        if missing := [name for name in expected if not _has_appeared(os.path.join(job.folder, name))]:
            code, reason = 1, f"it exited with 0 but did not make {', '.join(missing[:10])}"
        when = max(when, entry.start.time) if entry.start else when
        usage = (cpu_seconds, entry.peak_memory_kib, moved)
        self.end(Ended(when, entry.tag, code, *usage, reason, _stderr(entry) if code else ""))

    def _take_undeclared_files(self, entry: CondorLaunch) -> str:
        """Returns why that failed."""
        job = entry.launch.job
        if not mirror.is_gathered(job):
            return ""
        try:
            kept = mirror.put_in_place(job, entry.tag, entry.start.time if entry.start else 0)
        except OSError as error:
            where = os.path.join(job.folder, mirror.folder_for(entry.tag))
            return f"cannot put its files in place: {error}. They are in {where}."
        if kept:
            what = f"it wrote {kept[0]}, and the earlier file of that name is in {NEARBY} beside it"
            advice = "List the file among the node's outputs, or among its inputs if the job adds to it."
            self._to_manager(Notice(time.time(), f"{entry.launch.node}: {what}. {advice}"))
        return ""

    def _removed(self, entry: CondorLaunch, when: float, reason: str) -> None:
        tag = entry.tag
        if fault := self._take_undeclared_files(entry):
            self._to_manager(Notice(time.time(), f"{entry.launch.node}: {fault}"))
        if reason.startswith(WITHDRAWN):
            self.end(Interrupted(when, tag, "unsent"))
        elif reason.startswith(CANCELLED):
            self.end(Interrupted(when, tag, "cancelled"))
        else:
            reason = f"removed: {reason or 'HTCondor gives no reason'}"
            if entry.status == HELD and entry.hold:
                reason = f"held: {entry.hold.reason}; then {reason}"
            self.end(Ended(when, tag, JOB_REMOVED, reason=reason, stderr=_stderr(entry)))


def _has_appeared(path: str) -> bool:
    """NFS remembers that a file was absent, until its folder is opened."""
    if not os.path.exists(path):
        with suppress(OSError):
            os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
    return os.path.exists(path)


def _stderr(entry: CondorLaunch) -> str:
    path = entry.launch.job.error
    return last_lines(end_of_file(path)) if path else ""


def _cpu_seconds(usage: str) -> float:
    """Of `Usr 0 00:01:05, Sys 0 00:00:02`."""
    spans = (map(int, span) for span in re.findall(r"(\d+) (\d\d):(\d\d):(\d\d)", usage))
    return sum(((days * 24 + hours) * 60 + minutes) * 60 + seconds for days, hours, minutes, seconds in spans)


def _time_of(event: Record) -> float:
    """The log counts in whole seconds, and its old format has no year. For fresh news our own clock is better."""
    now = time.time()
    with suppress(ValueError):
        stated = datetime.fromisoformat(event.get("EventTime", "")).timestamp()
        return stated if stated < now - 2 else now
    return now
