"""One host: its connection, which comes and goes, and the launches that it has. All in the backend's thread."""

import math
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from backends.ssh.ferry import Ferry
from backends.ssh.health import Health
from backends.ssh.link import Link, News
from backends.ssh.machine import Amount, Machine, need_of
from backends.ssh.room import Room
from backends.ssh.session import Session
from backends.ssh.settings import Target
from backends.tasks import event_of
from backends.worker.relay import ALIVE_SECONDS
from backends.worker.task import LAST, Report, Task, line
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
from stork.errors import HostDown, PermanentError, TransferError
from stork.units import spell_duration

SILENCE_SECONDS = 6 * ALIVE_SECONDS
CANCEL_SECONDS = 60.0  # for which a launch that is to be removed waits for its unreachable host
_PAUSE_SECONDS = (0.25, 30.0)  # between two tries to connect
_REFUSED_PAUSE_SECONDS = 300.0  # refused logins, many in a row, get a user banned
_QUIET_TRIES = 3  # sshd turns logins away whenever it is busy
_AROUND_SECONDS = 60.0
_SKEW_SECONDS = 2.0
# A host whose jobs are short gets as many in advance as it ends in a second, so no slot waits for the network.
_SHORT_SECONDS = 1.0
_LONGEST_BACKLOG = 256
_STALE_SECONDS = 3.0  # after which a launch in a backlog is taken back, for another host may be free
# Holds that the host may be the cause of.
_SUSPECT = (*range(HoldCode.CANNOT_START, HoldCode.BAD_FOLDER + 1), HoldCode.BAD_CONTAINER)


class Owner(Protocol):
    def emit(self, *events: Event) -> None: ...

    def call_soon(self, call: Callable[[], object]) -> None: ...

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

    def __init__(self, launch: Launch, need: Amount, travels: bool, now: float) -> None:
        self.launch = launch
        self.need = need
        self.travels = travels
        self.placed_at = now


class Host:
    def __init__(self, target: Target, context: Context, owner: Owner) -> None:
        self.name = target.name
        self.machine: Machine | None = None  # once it has answered
        self.health = Health()
        self.placed: dict[str, Placed] = {}
        self.is_up = False
        self.is_barred = False  # it has never let us in, and waiting will not help
        self.fault = ""  # why it is out of reach, once a try to connect has failed
        self._target = target
        self._owner = owner
        self._context = context
        self._ferry = Ferry(self, context, owner, partial(Session, target, context))
        self._link: Link | None = None
        self._connect_at = 0.0
        self._tries = 0
        self._is_missed = False  # the user has been told
        self._down_since = time.monotonic()
        self._skew = 0.0
        self._used = [0, 0, 0]
        self._unstarted: dict[str, Placed] = {}
        self._short_ends: deque[float] = deque(maxlen=_LONGEST_BACKLOG)

    # For the choice of a host

    @property
    def is_untried(self) -> bool:
        return not (self.machine or self.fault)

    def is_around(self, now: float) -> bool:
        return self.is_up or now - self._down_since < _AROUND_SECONDS

    def room(self, now: float) -> Room:
        assert self.machine
        while self._short_ends and self._short_ends[0] < now - _SHORT_SECONDS:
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
        assert self._link
        for task in tasks:
            self.placed[task.tag].is_sent = True
        if tasks:
            self._link.send(self._link.encoder.encode(tasks))

    def adopt(self, launch: Launch, travels: bool) -> None:
        self._add(Placed(launch, need_of(launch.job), travels, time.monotonic())).is_sent = True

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

    def forget(self, tags: Iterable[str]) -> None:
        gone = [placed for tag in tags if (placed := self.placed.pop(tag, None))]
        self._say("forget", [placed.launch.tag for placed in gone if placed.is_sent])
        self._ferry.drop([placed.launch.tag for placed in gone if placed.travels])

    def conclude(self, event: Ended | Stopped | Interrupted | Refused, is_suspect: bool = True) -> None:
        """Give a launch its last event. Without `is_suspect`, a failure is known not to be the host's doing."""
        placed = self.placed[event.tag]
        self._release(placed)
        placed.is_told = True
        if placed.travels:
            self._ferry.abandon(event.tag)
        if is_suspect:
            self._judge(placed.launch, event)
        self._owner.emit(event)

    def tend(self, now: float, has_company: bool) -> None:
        """The chores, about once a second."""
        if self._link and now - self._link.heard_at > SILENCE_SECONDS:
            self._lose(HostDown(f"it has been silent for {spell_duration(SILENCE_SECONDS)}"))
        if not self.is_up:
            self._give_up_overdue(now)
            return
        self._ferry.tend(now)
        if has_company:
            waiting = [placed for placed in self._unstarted.values() if placed.is_sent and not placed.recall]
            if self.room(now).is_overbooked:
                stale = [placed for placed in waiting if now - placed.placed_at > _STALE_SECONDS]
                self.recall("withdraw", [placed.launch.tag for placed in stale])

    def _add(self, placed: Placed) -> Placed:
        self.placed[placed.launch.tag] = self._unstarted[placed.launch.tag] = placed
        self._used = [used + amount for used, amount in zip(self._used, placed.need, strict=True)]
        return placed

    def _release(self, placed: Placed) -> None:
        if not placed.is_reported:
            placed.is_reported = True
            self._unstarted.pop(placed.launch.tag, None)
            self._used = [used - amount for used, amount in zip(self._used, placed.need, strict=True)]

    def _judge(self, launch: Launch, event: Ended | Stopped | Interrupted | Refused) -> None:
        if isinstance(event, Interrupted):
            if event.how in ("evicted", "lost"):
                self.health.let_down(launch)
        elif isinstance(event, Ended) and not event.code:
            self.health.succeeded()
        elif isinstance(event, Ended):
            said = event.reason or event.stderr.rpartition("\n")[2]
            code = f"exit {event.code}" if event.code > 0 else f"signal {-event.code}"
            self.health.failed(launch, f"{code}, {said}" if said else code, time.monotonic())
        elif isinstance(event, Refused) or event.code in _SUSPECT:
            self.health.failed(launch, event.reason, time.monotonic())

    # Reports

    def _take(self, reports: list[Report]) -> None:
        now, strays = time.monotonic(), []
        _look_again(
            {self.placed[each[2]].launch.job.folder for each in reports if self._ended_in_place(each)}
        )
        for report in reports:
            placed = self.placed.get(report[2])
            if not placed and report[0] in LAST:
                strays.append(report[2])  # told again, as it was being forgotten
            if not placed or placed.is_reported:
                continue
            report[1] += self._skew
            event = event_of(report)
            if isinstance(event, Ended | Stopped | Interrupted | Refused):
                self._take_last(placed, event, now)
            elif not isinstance(event, Started):
                self._owner.emit(event)
            elif not placed.started_at:
                placed.started_at = event.time
                del self._unstarted[event.tag]
                self._owner.emit(Started(event.time, event.tag, self.name, event.backend_id))
        self._say("forget", strays)

    def _ended_in_place(self, report: Report) -> bool:
        return report[0] == "ended" and report[2] in self.placed and not self.placed[report[2]].travels

    def _take_last(self, placed: Placed, event: Ended | Stopped | Interrupted | Refused, now: float) -> None:
        self._release(placed)
        if isinstance(event, Ended):
            if not event.code and event.time - placed.started_at < _SHORT_SECONDS:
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

    def connect_if_due(self, now: float) -> float:
        """Returns when to ask again."""
        if not self._link and now >= self._connect_at:
            stages = tuple(tag for tag, placed in self.placed.items() if placed.travels)
            self._link = Link(Session(self._target, self._context), stages, self._tell_soon)
        return math.inf if self._link else self._connect_at

    def let_go(self) -> None:
        self._ferry.close()
        if self._link and self.is_up:
            self._link.let_go()
        elif self._link:
            self._link.close()

    def finish(self, deadline: float) -> None:
        """Wait until the host has taken in our last words."""
        if self._link and self.is_up:
            self._link.finish(deadline)
        self._ferry.join(deadline)

    def _tell_soon(self, link: Link, news: News) -> None:
        self._owner.call_soon(partial(self._hear, link, news))

    def _hear(self, link: Link, news: News) -> None:
        if link is not self._link:
            return
        if isinstance(news, list):
            self._take(news)
            self._tries = 0
        elif isinstance(news, dict):
            self._greet(news)
        else:
            self._lose(news)

    def _say(self, kind: str, tags: list[str]) -> None:
        if tags and self.is_up and self._link:
            self._link.send(line((kind, tags)))

    def _greet(self, facts: dict[str, Any]) -> None:
        assert self._link
        self.machine = Machine(self._target, self._context, facts)
        skew = facts["heard"] - facts["time"]
        self._skew = skew if abs(skew) > _SKEW_SECONDS else 0
        # Launches that are over are asked for too, or the pool would forget them before the journal has them.
        sent = [tag for tag, placed in self.placed.items() if placed.is_sent]
        given_up = {tag for tag in sent if self.placed[tag].is_given_up}
        self._link.send(line(("configure", self.machine.config)))
        self._link.send(line(("adopt", [tag for tag in sent if tag not in given_up])))
        self.is_up, self.is_barred = True, False
        for how in ("cancel", "withdraw"):
            self._say(how, [tag for tag in sent if self.placed[tag].recall == how])
        self._ferry.open(self.machine)
        if self.fault:
            self._explain("")
        if self._is_missed:
            self._owner.emit(Notice(time.time(), f"{self.name} answers again"))
        self.fault, self._is_missed = "", False
        self._owner.host_changed([])

    def _lose(self, error: TransferError) -> None:
        assert self._link
        self._link.close()
        self._link, now = None, time.monotonic()
        self._tries += 1
        is_permanent = isinstance(error, PermanentError)
        pause = min(_PAUSE_SECONDS[0] * 2 ** min(self._tries - 1, 10), _PAUSE_SECONDS[1])
        self._connect_at = now + (_REFUSED_PAUSE_SECONDS if is_permanent else pause * random.uniform(0.5, 1))
        was_up, self.is_up = self.is_up, False
        if was_up and self._tries == 1:
            self._down_since = now
        self._ferry.close()
        unsent = [placed for placed in self.placed.values() if not (placed.is_sent or placed.is_told)]
        for placed in unsent:
            self._release(placed)
            self._ferry.abandon(placed.launch.tag)
            del self.placed[placed.launch.tag]
        self.is_barred = is_permanent and not (self.machine or self.placed)
        known_fault = self.fault
        if not was_up or self._tries > 1:
            self._say_why(f"cannot {'use' if is_permanent else 'reach'} {self.name}: {error}", is_permanent)
        if was_up or is_permanent or self.fault != known_fault:
            self._owner.host_changed([placed.launch for placed in unsent])

    def _say_why(self, fault: str, is_permanent: bool) -> None:
        seconds = self._target.lost_after
        due = time.time() + seconds - (time.monotonic() - self._down_since)
        until = time.strftime(", or until %a %H:%M", time.localtime(due)) if seconds < 1e9 else ""
        if not self.fault or is_permanent:
            self._explain(f"unknown until {self.name} answers{until}: {fault}")
        self.fault = fault
        if not self._is_missed and (is_permanent or self._tries >= _QUIET_TRIES):
            self._is_missed = True
            count = sum(not placed.is_told for placed in self.placed.values())
            jobs = f" Its {count} jobs are" if count > 1 else " Its job is"
            jobs = f"{jobs} unknown until it answers{until}." if count else ""
            self._owner.emit(Notice(time.time(), f"{fault.removesuffix('.')}.{jobs}"))

    def _explain(self, reason: str) -> None:
        open_tags = [tag for tag, placed in self.placed.items() if not placed.is_told]
        self._owner.emit(*(Waiting(time.time(), tag, reason) for tag in open_tags))

    def _give_up_overdue(self, now: float) -> None:
        if not self.fault:
            return
        for tag, placed in self.placed.items():
            is_unwanted = placed.recall == "cancel" and now - placed.recalled_at > CANCEL_SECONDS
            if not placed.is_told and (is_unwanted or now - self._down_since > self._target.lost_after):
                placed.is_given_up = True
                reason = f"{self.name} has not answered for {spell_duration(now - self._down_since)}"
                self._owner.emit(
                    Notice(
                        time.time(), f"{placed.launch.node} is given up: {reason}. It may still run there."
                    )
                )
                self.conclude(Interrupted(time.time(), tag, "lost", reason))


def _look_again(folders: Iterable[str]) -> None:
    """Opening a folder makes NFS drop what it remembers of it, so the next node finds the files just made."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))
