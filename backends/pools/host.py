"""One host: the launches that it has, while its connection comes and goes. All in the backend's thread."""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from dagman._backends.base.tasks import event_of
from dagman._backends.pools.connection import PoolConnection
from dagman._backends.pools.health import Health
from dagman._backends.pools.machine import Amount, Machine, need_of
from dagman._backends.pools.room import Room
from dagman._backends.pools.staging import HostStaging, Last
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import Target
from dagman._backends.worker.protocol import Task
from dagman._backends.worker.reports import LAST, EndedReport, Report
from dagman.backend import (
    Context,
    Ended,
    Event,
    HoldCode,
    Interrupted,
    Launch,
    Notice,
    Refused,
    Started,
    Stopped,
    Waiting,
)
from dagman.common.units import spell_duration
from dagman.job import Job

CONFIRM_SECONDS = 3.0  # after which the user is told that a cancel is not confirmed
UNKNOWN_NAME_SECONDS = 10.0  # for which a name that has never been resolved is tried
_UNKNOWN_NAME = re.compile(
    r"resolve host|name resolution|Name or service|nodename nor|No address associated", re.I
)
_IF_GONE = 'If the host is gone for good, set lost_after = 1 for it in dagman.toml and run "dag release"'
_AROUND_SECONDS = 60.0
_SKEW_SECONDS = 2.0
# A host whose jobs are short gets as many in advance as it ends in a second, so no slot waits for the network.
SHORT_SECONDS = 1.0
_LONGEST_BACKLOG = 256
STALE_SECONDS = 3.0  # after which a launch in a backlog is taken back, for another host may be free
# Holds that the host may be the cause of.
_SUSPECT = (*range(HoldCode.CANNOT_START, HoldCode.BAD_FOLDER + 1), HoldCode.BAD_CONTAINER)


class Owner(Protocol):
    def emit(self, *events: Event) -> None: ...

    def call_soon(self, call: Callable[[], object]) -> None: ...

    def emit_when_synced(self, ended: Ended, job: Job) -> None: ...

    def host_changed(self, unsent: list[Launch]) -> None:
        """It has come or gone, and gives these launches back."""


class Placed:
    """A launch on a host, until its last event is in the manager's journal."""

    is_sent = False  # whether the pool may have it
    is_reported = False  # the pool is done with it, though its files may still be there
    is_told = False  # the manager has its last event
    is_given_up = False
    started_at = 0.0
    recall = ""  # "cancel" or "withdraw", to be said again to each new connection
    recalled_at = 0.0
    reason = ""  # why it does not get on, as last told

    def __init__(self, launch: Launch, need: Amount, travels: bool, now: float) -> None:
        self.launch = launch
        self.need = need
        self.travels = travels
        self.placed_at = now


class Host:
    def __init__(self, target: Target, context: Context, owner: Owner) -> None:
        self.name = target.name
        self.machine: Machine | None = None  # once it has answered
        self.own_name = ""  # of the machine that the name led to, which has the launches
        self.is_retired = False
        self.health = Health()
        self.placed: dict[str, Placed] = {}
        self.connection = PoolConnection(self.name, self._new_session, owner.call_soon, self)
        self._ferry = HostStaging(self, context, owner, self._new_session)
        self._target = target
        self._owner = owner
        self._context = context
        self._told_fault = ""  # as its launches were last told
        self._unconfirmed: dict[str, Placed] = {}  # cancelled, and not yet seen to be over
        self._is_missed = False  # the user has been told
        self._skew = 0.0
        self._used = [0, 0, 0]
        self._unstarted: dict[str, Placed] = {}
        self._short_ends: deque[float] = deque(maxlen=_LONGEST_BACKLOG)

    # For the choice of a host

    @property
    def is_untried(self) -> bool:
        return not (self.machine or self.connection.fault)

    @property
    def lost_after(self) -> float:
        return self._target.lost_after

    def deadline(self, since: float) -> str:
        """For a message about a wait that began then, and is bounded by `lost_after`."""
        left = self.lost_after - (time.monotonic() - since)
        return (
            time.strftime(", or until %b %d %H:%M", time.localtime(time.time() + left)) if left < 1e9 else ""
        )

    def why_barred(self) -> str:
        """Why no launch should wait for it: it has never let us in and will not, or has been away too long."""
        connection = self.connection
        if not connection.fault:
            return ""
        fault, away = connection.fault.removesuffix("."), time.monotonic() - connection.down_since
        if not (self.machine or self.placed):
            if connection.is_refused:
                return connection.fault
            if away >= UNKNOWN_NAME_SECONDS and _UNKNOWN_NAME.search(fault):
                return f"{fault}. Check the host's name in dagman.toml."
        if away > self._target.lost_after and connection.is_worth_a_word:
            return f"{fault}, for {spell_duration(away)} now. Bring it back, or name another host in dagman.toml."
        return ""

    def retarget(self, target: Target) -> None:
        """Log in anew if its settings have changed, or if it is away, since the user may have mended the cause."""
        is_changed, self._target, self.is_retired = target != self._target, target, False
        if is_changed or self.connection.fault:
            if is_changed:
                self.machine = None  # no launch is to be refused for what it used to offer
            self.connection.start_over()
        self._ferry.hurry()

    def retire(self) -> None:
        """It was taken out of the settings. It finishes its jobs if it can be reached, and else they are given up."""
        self._target, self.is_retired = self._target._replace(lost_after=0), True

    def is_around(self, now: float) -> bool:
        return self.connection.is_up or now - self.connection.down_since < _AROUND_SECONDS

    def room(self, now: float) -> Room:
        assert self.machine
        while self._short_ends and self._short_ends[0] < now - SHORT_SECONDS:
            self._short_ends.popleft()
        cpus, memory, gpus = self._used
        return Room(self.machine.size, (cpus, memory, gpus), len(self._short_ends) - len(self._unstarted))

    # Launches

    def run(self, launches: Iterable[tuple[Launch, Amount]], now: float) -> None:
        assert self.machine
        tasks = []
        for launch, need in launches:
            placed = self._add(Placed(launch, need, not self.machine.is_shared, now))
            outcome = self._ferry.send(launch) if placed.travels else self.machine.tasks.match(launch)
            if isinstance(outcome, Task):
                tasks.append(outcome)
            elif outcome:
                self.conclude(outcome)
        self.send(tasks)

    def send(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.placed[task.tag].is_sent = True
        if tasks:
            self.connection.run(tasks)

    def adopt(self, launch: Launch, travels: bool, own_name: str) -> None:
        self.own_name = own_name or self.own_name
        self._add(Placed(launch, need_of(launch), travels, time.monotonic())).is_sent = True

    def recall(self, how: str, tags: Iterable[str]) -> None:
        """`how` is "cancel" or "withdraw". Tags that it does not have are passed over."""
        theirs = []
        for tag in tags:
            placed = self.placed.get(tag)
            if not placed or placed.is_told or placed.recall == "cancel":
                continue
            placed.recall, placed.recalled_at = how, time.monotonic()
            if placed.is_sent:
                theirs.append(tag)
            else:
                self.conclude(Interrupted(time.time(), tag, "cancelled" if how == "cancel" else "unsent"))
        self._say(how, theirs)
        if how == "cancel":
            self._unconfirmed |= {tag: self.placed[tag] for tag in theirs}
            self._explain_cancels(time.monotonic())

    def forget(self, tags: Iterable[str]) -> None:
        gone = [placed for tag in tags if (placed := self.placed.pop(tag, None))]
        self._say("forget", [placed.launch.tag for placed in gone if placed.is_sent])
        self._ferry.drop([placed.launch.tag for placed in gone if placed.travels])

    def conclude(self, event: Last, is_suspect: bool = True) -> None:
        """Give a launch its last event. Without `is_suspect`, a failure is known not to be the host's doing."""
        placed = self.placed[event.tag]
        self._release(placed)
        placed.is_told = True
        if placed.travels:
            self._ferry.abandon(event.tag)
        if is_suspect:
            self._judge(placed.launch, event)
        self._unconfirmed.pop(event.tag, None)
        if placed.travels and isinstance(event, Ended):
            self._owner.emit_when_synced(event, placed.launch.job)
        else:
            self._owner.emit(event)

    def tend(self, now: float, has_company: bool) -> None:
        """The chores, about once a second."""
        self._explain_cancels(now)
        if not self.connection.is_up:
            self._give_up_overdue(now)
            return
        self._ferry.tend(now)
        if has_company and self.room(now).is_overbooked:
            waiting = [placed for placed in self._unstarted.values() if placed.is_sent and not placed.recall]
            stale = [placed.launch.tag for placed in waiting if now - placed.placed_at > STALE_SECONDS]
            self.recall("withdraw", stale)

    def _new_session(self) -> SshSession:
        has_records = any(
            placed.is_sent and not placed.is_given_up for placed in self.placed.copy().values()
        )  # from any thread
        return SshSession(self._target, self._context, own_name=self.own_name, has_records=has_records)

    def _add(self, placed: Placed) -> Placed:
        self.placed[placed.launch.tag] = self._unstarted[placed.launch.tag] = placed
        self._used = [used + amount for used, amount in zip(self._used, placed.need, strict=True)]
        return placed

    def _release(self, placed: Placed) -> None:
        if not placed.is_reported:
            placed.is_reported = True
            self._unstarted.pop(placed.launch.tag, None)
            self._used = [used - amount for used, amount in zip(self._used, placed.need, strict=True)]

    def _judge(self, launch: Launch, event: Last) -> None:
        if isinstance(event, Interrupted):
            if event.how == "evicted":
                self.health.let_down(launch)
            elif event.how == "lost":
                self.health.failed(launch, event.reason, time.monotonic())
        elif isinstance(event, Ended) and not event.code:
            self.health.succeeded()
        elif isinstance(event, Ended):
            said = event.reason or event.stderr.rpartition("\n")[2]
            code = f"exit {event.code}" if event.code > 0 else f"signal {-event.code}"
            self.health.failed(launch, f"{code}, {said}" if said else code, time.monotonic())
        elif isinstance(event, Refused) or event.code in _SUSPECT:
            self.health.failed(launch, event.reason, time.monotonic())

    # Reports

    def reported(self, reports: list[Report]) -> None:
        now, strays = time.monotonic(), []
        _look_again(
            {self.placed[each.tag].launch.job.folder for each in reports if self._ended_in_place(each)}
        )
        for report in reports:
            placed = self.placed.get(report.tag)
            if not placed and isinstance(report, LAST):
                strays.append(report.tag)  # told again, as it was being forgotten
            if not placed or placed.is_reported:
                continue
            event = event_of(report._replace(time=report.time + self._skew) if self._skew else report)
            if isinstance(event, Last):
                self._take_last(placed, event, now)
            elif not isinstance(event, Started):
                self._owner.emit(event)
            elif not placed.started_at:
                placed.started_at = event.time
                del self._unstarted[event.tag]
                self._owner.emit(Started(event.time, event.tag, self.name, event.backend_id))
        self._say("forget", strays)

    def _ended_in_place(self, report: Report) -> bool:
        return (
            isinstance(report, EndedReport)
            and report.tag in self.placed
            and not self.placed[report.tag].travels
        )

    def _take_last(self, placed: Placed, event: Last, now: float) -> None:
        self._release(placed)
        if isinstance(event, Ended):
            if not event.code and event.time - placed.started_at < SHORT_SECONDS:
                self._short_ends.append(now)
        elif isinstance(event, Interrupted) and event.how == "unsent":
            if placed.started_at:
                event = event._replace(how="lost", reason=f"its records on {self.name} are gone")
        elif event.reason:
            event = event._replace(reason=f"on {self.name}: {event.reason}")
        if placed.travels and (placed.started_at or isinstance(event, Ended | Stopped)):
            self._ferry.collect(placed.launch, event)
        else:
            self.conclude(event)

    # The connection

    def stages(self) -> tuple[str, ...]:
        return tuple(tag for tag, placed in self.placed.items() if placed.travels)

    def greeted(self, facts: dict[str, Any]) -> None:
        self.machine = Machine(self._target, self._context, facts)
        self.own_name = facts["survey"]["name"]
        skew = facts["heard"] - facts["time"]
        self._skew = skew if abs(skew) > _SKEW_SECONDS else 0
        # The pool ends and forgets all but these. So those that are over stay until the journal has them.
        kept = [tag for tag, placed in self.placed.items() if placed.is_sent and not placed.is_given_up]
        self.connection.say("configure", self.machine.config)
        self.connection.say("adopt", kept)
        for how in ("cancel", "withdraw"):
            self._say(how, [tag for tag in kept if self.placed[tag].recall == how])
        self._ferry.open(self.machine)
        if self._told_fault:
            self._explain("")
        if self._is_missed:
            self._owner.emit(Notice(time.time(), f"{self.name} answers again"))
        self._told_fault, self._is_missed = "", False
        self._owner.host_changed([])

    def lost(self) -> None:
        self._ferry.close()
        unsent = [placed for placed in self.placed.values() if not (placed.is_sent or placed.is_told)]
        for placed in unsent:
            self._release(placed)
            self._ferry.abandon(placed.launch.tag)
            del self.placed[placed.launch.tag]
        self._owner.host_changed([placed.launch for placed in unsent])
        fault, until = self.connection.fault, self._until()
        if fault != self._told_fault:
            self._told_fault = fault
            self._explain(f"unknown until {self.name} answers{until}: {fault}")
        if self.connection.is_worth_a_word and not self._is_missed:
            self._is_missed = True
            count = sum(not placed.is_told for placed in self.placed.values())
            jobs = f"Its {count} jobs are" if count > 1 else "Its job is"
            fate = f" {jobs} unknown until it answers{until}." if count else ""
            self._owner.emit(Notice(time.time(), f"{fault.removesuffix('.')}.{fate}"))

    def let_go(self) -> None:
        self._ferry.close()
        self.connection.let_go()

    def finish(self, deadline: float) -> None:
        self.connection.finish(deadline)
        self._ferry.join(deadline)

    def _say(self, kind: str, tags: list[str]) -> None:
        if tags:
            self.connection.say(kind, tags)

    def _until(self) -> str:
        return self.deadline(self.connection.down_since)

    def _explain(self, reason: str) -> None:
        open_tags = [
            tag for tag, placed in self.placed.items() if not (placed.is_told or tag in self._unconfirmed)
        ]
        self._owner.emit(*(Waiting(time.time(), tag, reason) for tag in open_tags))

    def _explain_cancels(self, now: float) -> None:
        fault = self.connection.fault.removesuffix(".")
        for tag, placed in self._unconfirmed.items():
            if placed.is_reported:
                reason = f"it has stopped on {self.name}, and its files are still to come back"
            elif fault:
                reason = f"it cannot be stopped until {self.name} answers{self._until()}: {fault}. {_IF_GONE}"
            else:
                reason = f"{self.name} has not confirmed its end"
            if reason != placed.reason and (fault or now - placed.recalled_at >= CONFIRM_SECONDS):
                placed.reason = reason
                self._owner.emit(Waiting(time.time(), tag, reason))

    def _give_up_overdue(self, now: float) -> None:
        if not self.connection.fault:
            return
        away = now - self.connection.down_since
        overdue = [
            placed
            for placed in self.placed.values()
            if not placed.is_told and min(away, now - placed.placed_at) > self._target.lost_after
        ]
        reason = f"{self.name} has not answered for {spell_duration(away)}"
        if overdue:
            self._owner.emit(given_up([placed.launch for placed in overdue], reason))
        for placed in overdue:
            placed.is_given_up = True
            self.conclude(Interrupted(time.time(), placed.launch.tag, "lost", reason))


def given_up(launches: list[Launch], reason: str) -> Notice:
    more = f" and {len(launches) - 1} more" if launches[1:] else ""
    return Notice(time.time(), f"{reason}. Giving up {launches[0].node}{more}, which may still run there.")


def _look_again(folders: Iterable[str]) -> None:
    """Opening a folder makes NFS drop what it remembers of it, so the next node finds the files just made."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))
