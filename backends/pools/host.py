"""One host: the launches that it has, while its connection comes and goes. All in the backend's thread."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from dagman._backends.base.launches import LastEvent
from dagman._backends.pools.connection import PoolConnection
from dagman._backends.pools.health import Health
from dagman._backends.pools.lending.power import HostPower
from dagman._backends.pools.lending.state import LendingState
from dagman._backends.pools.link import Endpoint, Greeting, Link, News, Session
from dagman._backends.pools.machine import Machine, need_of
from dagman._backends.pools.placed import Owner, Placed, PoolLaunches, deadline_words
from dagman._backends.pools.staging import HostStaging
from dagman._backends.worker.pool.packing import NOTHING, Amount, minus
from dagman._backends.worker.pool.waiting_reasons import ROOM_IS_TAKEN
from dagman._backends.worker.protocol import Task
from dagman._backends.worker.reports import LendingReport
from dagman._backends.worker.system.disks import refresh_folders
from dagman.backend import (
    Checkpointed,
    Context,
    Ended,
    Event,
    Interrupted,
    Launch,
    Notice,
    RunEvent,
    Started,
    Stopped,
    Waiting,
)
from dagman.common.units import spell_duration

CONFIRM_SECONDS = 3.0  # after which the user is told that a cancel is not confirmed
_IF_GONE = 'If the host is gone for good, set lost_after = 1 for it in dagman.toml and run "dag release"'
_AWAITED_SECONDS = 60.0  # for which a launch waits for a better host that has gone away
# A host whose jobs are short gets as many in advance as it ends in a second, so no slot waits for the network.
SHORT_SECONDS = 1.0
_LONGEST_BACKLOG = 256
STALE_SECONDS = 3.0  # after which a launch in a backlog is taken back, for another host may be free
_CROWDED_SECONDS = 30.0  # for which a host counts as full of other runs' jobs, once none of ours waits there


class Host:
    def __init__(self, endpoint: Endpoint, context: Context, owner: Owner) -> None:
        self.name = endpoint.name
        self.endpoint = endpoint
        self.machine: Machine | None = None  # once it has answered
        self.own_name = ""  # of the machine that the name led to, which has the launches
        # Taken out of the settings. It finishes its jobs if it can be reached, and else they are given up.
        self.is_retired = False
        self.health = Health()
        self.launches = PoolLaunches(self._emit)
        self.connection = PoolConnection(self.name, owner.call_soon, self)
        self.lending = LendingState()
        self.power = HostPower(self.name, self.connection, context.site_folder, self._order_sleep)
        self._staging = HostStaging(self, context, owner)
        self._owner = owner
        self._unconfirmed: dict[str, Placed] = {}  # cancelled, and not yet seen to be over
        self._is_missed = False  # the user has been told
        self._reviewed = "", ""  # `why_unavailable` and the failure to wake it, as the owner was last told
        self._short_ends: deque[float] = deque(maxlen=_LONGEST_BACKLOG)
        self._kept_waiting: set[str] = set()  # told that other runs have the room
        self._crowded_until = 0.0

    # For the choice of a host

    @property
    def is_untried(self) -> bool:
        return not (self.machine or self.connection.fault) or self.lending.is_awaited

    @property
    def takes_launches(self) -> bool:
        return self.connection.is_up and self.lending.is_free

    @property
    def can_be_woken(self) -> bool:
        return bool(self.endpoint.power.wake) and not (self.connection.is_refused or self.is_retired)

    @property
    def is_out_of_hours(self) -> bool:
        return bool(self.machine and self.machine.why_out_of_hours())

    @property
    def has_launches(self) -> bool:
        return bool(self.launches.live or self.launches.concluded)

    @property
    def lost_after(self) -> float:
        return 0 if self.is_retired else self.endpoint.lost_after

    @property
    def size(self) -> Amount:
        return self.machine.size if self.machine else NOTHING

    @property
    def free(self) -> Amount:
        """Negative while launches wait in its backlog."""
        return minus(self.size, self.launches.used)

    def why_unavailable(self) -> str:
        """Why it takes no launch for now, if that is worth telling."""
        if self.lending.reason:
            return f"{self.name} is not free: {self.lending.reason}"
        if self.can_be_woken and not self.connection.is_up:
            if self.machine and (hours := self.machine.why_out_of_hours()):
                return f"{self.name} is not free: {hours}"
            if self.power.tries:
                return f"{self.name} is being woken"
        return self.connection.fault

    def why_barred(self) -> str:
        """Why no launch should wait for it: it has never let us in and will not, or has been away too long."""
        connection = self.connection
        if not connection.fault:
            return ""
        if self.can_be_woken:
            return self.power.failure
        fault, away = connection.fault.removesuffix("."), time.monotonic() - connection.down_since
        if not (self.machine or self.has_launches):
            if connection.is_refused:
                return connection.fault
            if advice := self.endpoint.why_hopeless(fault, away):
                return f"{fault}. {advice}"
        if away > self.lost_after and connection.is_worth_a_notice:
            return f"{fault}, for {spell_duration(away)} now. Bring it back, or name another host in dagman.toml."
        return ""

    def reconfigure(self, endpoint: Endpoint) -> None:
        """Connect anew if its settings have changed, or if it is away, since the user may have mended the cause."""
        is_changed = self.is_retired or endpoint != self.endpoint
        self.endpoint, self.is_retired = endpoint, False
        if is_changed or self.connection.fault:
            if is_changed:
                self.machine = None  # no launch is to be refused for what it used to offer
            self.connection.start_over()
        if self.power.failure:
            self.power.start_over()
        self._staging.retry_now()

    def is_worth_waiting_for(self, now: float) -> bool:
        if self.connection.is_up:
            return not self.lending.reason
        return not self.connection.is_resting and now - self.connection.down_since < _AWAITED_SECONDS

    def kept_waiting(self) -> list[Placed]:
        """The launches that wait there because other runs have the room."""
        self._kept_waiting.intersection_update(self.launches.unstarted)
        return [
            each
            for tag, each in self.launches.unstarted.items()
            if tag in self._kept_waiting and not each.recall
        ]

    def is_crowded(self, now: float) -> bool:
        if self._kept_waiting and self.kept_waiting():
            self._crowded_until = now + _CROWDED_SECONDS
        return now < self._crowded_until

    def room_in_backlog(self, now: float) -> int:
        """How many more launches may go there to wait for a slot."""
        while self._short_ends and self._short_ends[0] < now - SHORT_SECONDS:
            self._short_ends.popleft()
        return len(self._short_ends) - len(self.launches.unstarted)

    # Launches

    def run(self, launches: Iterable[tuple[Launch, Amount]], now: float) -> None:
        assert self.machine
        tasks = []
        for launch, need in launches:
            self.launches.add(placed := Placed(launch, need, not self.machine.is_shared, now))
            outcome = self._staging.send(launch) if placed.travels else self.machine.tasks.match(launch)
            if isinstance(outcome, Task):
                tasks.append(outcome)
            elif outcome:
                self.conclude(outcome)
        self.send(tasks)

    def send(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.launches.live[task.tag].is_sent = True
        if tasks:
            self.connection.run(tasks)

    def adopt(self, launch: Launch, travels: bool, own_name: str) -> None:
        self.own_name = own_name or self.own_name
        self.launches.add(placed := Placed(launch, need_of(launch), travels, time.monotonic(), is_sent=True))
        if not self.connection.is_up:
            self.launches.tell_waiting(placed, f"unknown until {self.name} answers", is_unknown=True)

    def recall(self, how: str, tags: Iterable[str]) -> None:
        """`how` is "cancel" or "withdraw". Tags that it does not have are passed over."""
        theirs = []
        for placed in self.launches.named(tags):
            if placed.recall == "cancel":
                continue
            placed.recall, placed.recalled_at = how, time.monotonic()
            if placed.is_sent:
                theirs.append(placed.tag)
            else:
                self.conclude(
                    Interrupted(time.time(), placed.tag, "cancelled" if how == "cancel" else "unsent")
                )
        self._say(how, theirs)
        if how == "cancel":
            self._unconfirmed |= {tag: self.launches.live[tag] for tag in theirs}
            self._explain_cancels(time.monotonic())

    def journalled(self, events: Iterable[Event]) -> None:
        gone = self.launches.journalled(events)
        self._say("forget", [placed.tag for placed in gone if placed.is_sent])
        self._staging.drop([placed.tag for placed in gone if placed.travels])

    def conclude(self, event: LastEvent, is_suspect: bool = True) -> None:
        """Give a launch its last event. Without `is_suspect`, a failure is known not to be the host's doing."""
        placed = self.launches.live[event.tag]
        self.launches.release(placed)
        if placed.travels:
            self._staging.abandon(event.tag)
        if is_suspect:
            self.health.judge(placed.launch, event, time.monotonic())
        self._unconfirmed.pop(event.tag, None)
        self.launches.conclude(event)

    def tend(self, now: float, has_other_hosts: bool) -> None:
        """Called about once a second."""
        self.lending.tend(now)
        self._ask_for_review()
        self._explain_cancels(now)
        if not self.connection.is_up:
            self._give_up_overdue(now)
            return
        self._staging.tend(now)
        if has_other_hosts and min(self.free) < 0:
            waiting = [
                placed for placed in self.launches.unstarted.values() if placed.is_sent and not placed.recall
            ]
            stale = [placed.tag for placed in waiting if now - placed.placed_at > STALE_SECONDS]
            self.recall("withdraw", stale)

    def tend_power(self, now: float, is_wanted: bool) -> None:
        """For a host that can be woken. `is_wanted` says that launches wait for it."""
        self.power.tend(self.endpoint.power, is_wanted or self.has_launches, now)
        self._ask_for_review()

    def _ask_for_review(self) -> None:
        state = self.why_unavailable(), self.power.failure
        if state != self._reviewed:
            if self.power.failure and not self._reviewed[1]:
                self._owner.emit(Notice(time.time(), self.power.failure))
            self._reviewed = state
            self._owner.host_changed([])

    def _order_sleep(self) -> None:
        assert self.machine
        if (power := self.endpoint.power).sleep:
            self.connection.say("sleep", (power.sleep, power.sleep_after, self.machine.config.lend or {}))

    def _emit(self, event: Event) -> None:
        if isinstance(event, Ended) and (placed := self.launches.concluded[event.tag]).travels:
            self._owner.emit_when_synced(event, placed.launch.job)
        else:
            self._owner.emit(event)

    def _all(self) -> list[Placed]:
        return [*self.launches.live.values(), *self.launches.concluded.values()]

    # The pool's events

    def reported(self, events: list[Event]) -> None:
        now, strays = time.monotonic(), []
        ended = (self.launches.live.get(event.tag) for event in events if isinstance(event, Ended))
        refresh_folders({placed.launch.job.folder for placed in ended if placed and not placed.travels})
        for event in events:
            assert not isinstance(event, RunEvent)
            placed = self.launches.live.get(event.tag)
            if not placed and isinstance(event, LastEvent) and event.tag not in self.launches.concluded:
                strays.append(event.tag)  # told again, as it was being forgotten
            if not placed or placed.is_reported:
                continue
            if isinstance(event, LastEvent):
                self._take_last(placed, event, now)
            elif isinstance(event, Checkpointed) and placed.travels:
                self._staging.checkpointed(event)
            elif not isinstance(event, Started):
                if isinstance(event, Waiting):
                    event = self._note_waiting(event)
                self._owner.emit(event)
            elif self.launches.note_started(placed, event.time):
                self._owner.emit(Started(event.time, event.tag, self.name, event.backend_id))
        self._say("forget", strays)

    def _note_waiting(self, event: Waiting) -> Waiting:
        if not event.reason.startswith(ROOM_IS_TAKEN):
            self._kept_waiting.discard(event.tag)
            return event
        self._kept_waiting.add(event.tag)
        return event._replace(reason=f"on {self.name}, {event.reason}")

    def reported_lending(self, report: LendingReport) -> None:
        assert self.machine
        self.machine.set_state(report.reason, report.keyboard_idle, report.load)
        if self.lending.take(report, time.monotonic()):
            self._owner.emit(Notice(time.time(), f"{self.why_unavailable()}."))
        if report.reason:
            self.recall(
                "withdraw", [tag for tag, placed in self.launches.unstarted.items() if not placed.recall]
            )
        self._owner.ad_changed()
        self._ask_for_review()

    def _take_last(self, placed: Placed, event: LastEvent, now: float) -> None:
        self.launches.release(placed)
        if isinstance(event, Ended):
            if event.bytes_moved and self.machine and not placed.travels:
                self.machine.holdings.add_downloads(placed.launch.job, event.bytes_moved)
            if not event.code and event.time - placed.started_at < SHORT_SECONDS:
                self._short_ends.append(now)
        elif isinstance(event, Interrupted) and event.how == "unsent":
            if placed.started_at:
                event = event._replace(how="lost", reason=f"its records on {self.name} are gone")
        elif event.reason:
            event = event._replace(reason=f"on {self.name}: {event.reason}")
        if placed.travels and (placed.started_at or isinstance(event, Ended | Stopped)):
            self._staging.collect(placed.launch, event)
        else:
            self.conclude(event)

    # The connection

    def connect(self, tell: Callable[[News], None]) -> Link:
        has_records = any(placed.is_sent and not placed.is_given_up for placed in self._all())
        stages = tuple(placed.tag for placed in self._all() if placed.travels)
        return self.endpoint.connect(self.own_name if has_records else None, stages, tell)

    def new_session(self) -> Session:
        return self.endpoint.new_session(self.own_name)

    def greeted(self, greeting: Greeting) -> None:
        self.machine, self.own_name, sleep_fault = greeting
        # The pool ends and forgets all but these. So those that are over stay until the journal has them.
        kept = [placed for placed in self._all() if placed.is_sent and not placed.is_given_up]
        self.connection.say("configure", self.machine.config._replace(is_guest=True))
        self.connection.say("adopt", [placed.tag for placed in kept])
        for how in ("cancel", "withdraw"):
            self._say(how, [placed.tag for placed in kept if placed.recall == how])
        if self.machine.is_lent:
            self.lending.await_report(time.monotonic())
            self.connection.run([])  # which starts the pool that reports
        self.power.look_whether_woken(time.monotonic())
        if sleep_fault:
            self._owner.emit(
                Notice(time.time(), f"the `sleep` command of {self.name} has failed: {sleep_fault}")
            )
        self._staging.open(self.machine)
        self._explain("")
        if self._is_missed:
            self._owner.emit(Notice(time.time(), f"{self.name} answers again"))
        self._is_missed = False
        self._owner.host_changed([])

    def lost(self) -> None:
        self.lending.forget()
        self._staging.close()
        unsent = [placed for placed in self.launches.live.values() if not placed.is_sent]
        for placed in unsent:
            self.launches.release(placed)
            self._staging.abandon(placed.tag)
            del self.launches.live[placed.tag]
        self._owner.host_changed([placed.launch for placed in unsent])
        fault, until = self.connection.fault, self._until()
        if fault:
            self._explain(f"unknown until {self.name} answers{until}: {fault}")
        may_sleep = self.can_be_woken and not self.has_launches
        if self.connection.is_worth_a_notice and not (self._is_missed or may_sleep):
            self._is_missed = True
            count = len(self.launches.live)
            jobs = f"Its {count} jobs are" if count > 1 else "Its job is"
            fate = f" {jobs} unknown until it answers{until}." if count else ""
            self._owner.emit(Notice(time.time(), f"{fault.removesuffix('.')}.{fate}"))

    def let_go(self) -> None:
        self.power.look_whether_woken(time.monotonic())
        self.power.close()
        self._staging.close()
        self.connection.let_go()

    def finish(self, deadline: float) -> None:
        self.connection.finish(deadline)
        self._staging.join(deadline)

    def _say(self, kind: str, tags: list[str]) -> None:
        if tags:
            self.connection.say(kind, tags)

    def _until(self) -> str:
        return deadline_words(self.connection.down_since, self.lost_after)

    def _explain(self, reason: str) -> None:
        for tag, placed in self.launches.live.items():
            if tag not in self._unconfirmed:
                self.launches.tell_waiting(placed, reason, is_unknown=bool(reason))

    def _explain_cancels(self, now: float) -> None:
        fault = self.connection.fault.removesuffix(".")
        for placed in self._unconfirmed.values():
            if placed.is_reported:
                reason = f"it has stopped on {self.name}, and its files are still to come back"
            elif fault:
                reason = f"it cannot be stopped until {self.name} answers{self._until()}: {fault}. {_IF_GONE}"
            else:
                reason = f"{self.name} has not confirmed its end"
            if fault or now - placed.recalled_at >= CONFIRM_SECONDS:
                self.launches.tell_waiting(placed, reason)

    def _give_up_overdue(self, now: float) -> None:
        if not self.connection.fault:
            return
        away = now - self.connection.down_since
        overdue = [
            placed
            for placed in self.launches.live.values()
            if min(away, now - placed.placed_at) > self.lost_after
        ]
        reason = f"{self.name} has not answered for {spell_duration(away)}"
        if overdue:
            self._owner.emit(given_up([placed.launch for placed in overdue], reason))
        for placed in overdue:
            placed.is_given_up = True
            self.conclude(Interrupted(time.time(), placed.tag, "lost", reason))


def given_up(launches: list[Launch], reason: str) -> Notice:
    more = f" and {len(launches) - 1} more" if launches[1:] else ""
    return Notice(time.time(), f"{reason}. Giving up {launches[0].node}{more}, which may still run there.")
