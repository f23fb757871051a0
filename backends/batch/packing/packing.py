"""Packing as the batch core sees it: it takes the launches that it packs, and hands the others back."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from dagman._backends.base.launches import LastEvent, LaunchTable
from dagman._backends.batch.jobs import BatchJobs
from dagman._backends.batch.packing.allocation import Allocation
from dagman._backends.batch.packing.allocations import TAG_PREFIX, Allocations
from dagman._backends.batch.packing.choice import Packable, PackChoice, Unpacked
from dagman._backends.batch.packing.group import PackGroup, QueuedLaunch
from dagman._backends.batch.packing.last_events import for_manager
from dagman._backends.batch.packing.ready import ReadyLaunch
from dagman._backends.batch.packing.trials import Trials
from dagman._backends.pools.machine import need_of
from dagman._backends.pools.placed import Placed
from dagman._backends.pools.placement_log import Placement, Placements
from dagman._backends.worker.batch.allocation_files import CALLED_SYSTEM, MISSED_ITS_ID
from dagman._backends.worker.protocol import Shape, Task
from dagman._backends.worker.system.disks import refresh_folders
from dagman.backend import (
    AllocationChanged,
    Context,
    Ended,
    Event,
    Interrupted,
    Launch,
    Refused,
    RunEvent,
    Started,
)
from dagman.common.units import spell_duration

TEND_SECONDS = 0.25
_EXPLAIN_SECONDS = 2.0  # after which a launch is told why it waits
UNNEEDED_SECONDS = 5.0  # for which a queued allocation keeps its place without a launch that needs it
_FAILED_STARTS = 3
_PAUSE_SECONDS = 1800.0


class Packing:
    def __init__(
        self, jobs: BatchJobs, context: Context, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self._jobs, self._emit = jobs, emit
        self._choice = PackChoice(jobs.table.dialect)
        self._trials = Trials()
        self._groups: dict[str, PackGroup] = {}
        self._allocations = Allocations(jobs, emit, wake, context, self._conclude, self._allocation_over)
        self._placements = Placements(context, "dagman-packed")
        self._unplaced: LaunchTable[ReadyLaunch] = LaunchTable(emit)  # in a queue, or held for a trial
        self._group_of: dict[str, PackGroup] = {}  # by tag, of those in a queue
        self._alone: dict[str, tuple[Launch, float]] = {}  # by tag, with when each began
        self._unneeded_since: dict[Allocation, float] = {}
        self._limited: dict[tuple[int, float], tuple[Shape, Shape]] = {}
        self._has_looked = self._is_leaving = False
        self._tend_at = 0.0

    # The contract's calls

    def adopt(self, launches: Sequence[Launch]) -> list[Launch]:
        """Returns those that were not packed."""
        self._has_looked = True
        adopted = self._allocations.adopt()
        self._placements.read(launch.tag for launch in launches)
        others, now = [], time.monotonic()
        for launch in launches:
            placement = self._placements.live.get(launch.tag)
            if placement and (allocation := self._allocations.by_tag.get(placement.host)):
                allocation.launches.add(Placed(launch, need_of(launch), False, now, is_sent=True))
            elif placement:
                del self._placements.live[launch.tag]
                self._emit(Interrupted(time.time(), launch.tag, "lost", "its allocation is no longer listed"))
            else:
                others.append(launch)
                self._alone[launch.tag] = launch, 0
        for allocation in adopted:
            allocation.link.say("adopt", list(allocation.launches.live))
            self._group(allocation.record.group).allocations[allocation.tag] = allocation
        return others

    @property
    def may_have_sent_others(self) -> bool:
        """Whether a launch that `adopt` has returned may have been packed all the same."""
        return self._placements.is_damaged

    def submit(self, ready: Sequence[tuple[Launch, Task]]) -> None:
        if not self._has_looked:
            self.adopt([])
        now = time.monotonic()
        self._choice.launches_seen += len(ready)
        for launch, task in ready:
            self._unplaced.add(entry := ReadyLaunch(launch, task, now))
            self._route(entry, now)
        self._send_trials(now)

    def recall(self, how: Literal["cancel", "withdraw"], tags: Sequence[str]) -> None:
        """Tags that it does not have are passed over."""
        for entry in self._unplaced.named(tags):
            if group := self._group_of.pop(entry.tag, None):
                group.remove(entry.tag)
            self._trials.drop(entry.launch)
            del self._unplaced.live[entry.tag]
            self._emit(Interrupted(time.time(), entry.tag, "cancelled" if how == "cancel" else "unsent"))
        for allocation, theirs in self._by_allocation(tags).items():
            allocation.recall(how, allocation.launches.named(theirs))
            self._allocations.hurry()

    def journalled(self, events: Sequence[Event]) -> None:
        lasts = {event.tag: event for event in events if isinstance(event, LastEvent)}
        if over := [
            event.name for event in events if isinstance(event, AllocationChanged) and event.state == "over"
        ]:
            self._allocations.unjournalled.difference_update(over)
            self._allocations.hurry()
        for allocation, theirs in self._by_allocation(lasts).items():
            for placed in allocation.launches.journalled([lasts[tag] for tag in theirs]):
                del self._placements.live[placed.tag]
            if allocation.batch_end:
                self._allocations.hurry()

    def reconfigure(self) -> None:
        self._choice.configure(self._jobs.table.dialect)
        waiting = [each for group in self._groups.values() for each in self._empty(group)]
        for group in self._groups.values():
            group.configure(self._jobs.table.settings.packing)
        if waiting:
            self.submit([(entry.launch, entry.task) for entry in waiting])

    def overhear(self, event: Event) -> bool:
        """Of each event of the batch core. False for one about an allocation, which is not for the manager."""
        if isinstance(event, RunEvent):
            return True
        if event.tag.startswith(TAG_PREFIX):
            self._allocations.heard(event.tag, event)
            return False
        if isinstance(event, Started) and event.tag in self._alone:
            launch = self._alone[event.tag][0]
            self._alone[event.tag] = launch, event.time
            self._trials.began(launch, time.monotonic())
        elif isinstance(event, LastEvent) and event.tag in self._alone:
            launch, began = self._alone.pop(event.tag)
            has_succeeded = isinstance(event, Ended) and not event.code and bool(began)
            if has_succeeded:
                self._choice.lengths.note(launch, event.time - began)
            self._trials.ended(launch, has_succeeded)
            self._tend_at = min(self._tend_at, time.monotonic() + TEND_SECONDS / 10)
        return True

    def step(self, now: float) -> float:
        """Returns when to call it again at the latest."""
        self._allocations.collect()
        if self._is_leaving:
            self._allocations.unjournalled.clear()
        elif now >= self._tend_at:
            self._tend_at = now + TEND_SECONDS * (1 + len(self._allocations) / 200)
            self._tend(now)
        if now >= self._allocations.due(now):
            self._place(now)
            self._allocations.exchange()
        return min(self._allocations.due(now), self._tend_at if self._unplaced.live else math.inf)

    def wind_up(self) -> None:
        """The manager is leaving. Allocations that have nothing to do need not wait out their idle time."""
        for group in self._groups.values():
            self._empty(group)
        self._unplaced.live.clear()
        self._trials, self._is_leaving = Trials(), True
        for allocation in self._allocations.open_ones():
            if not allocation.launches.live:
                self._allocations.end(allocation)

    @property
    def is_wound_up(self) -> bool:
        """Whether every order is written, and each allocation without launches is gone."""
        listed = self._allocations.by_tag.values()
        if not listed:
            return self._allocations.is_done
        return all(
            (each.launches.live or each.launches.concluded) and not each.link.has_orders for each in listed
        )

    def close(self) -> bool:
        """Returns whether it has left nothing behind."""
        if self._has_looked:
            self._placements.close()
            self._allocations.close()
        return not self._allocations.by_tag

    # From a launch to its allocation

    def _group(self, name: str) -> PackGroup:
        return self._groups.get(name) or self._groups.setdefault(
            name, PackGroup(self._jobs.table.settings.packing)
        )

    def _route(self, entry: ReadyLaunch, now: float) -> None:
        choice = self._choice.of(entry.launch)
        if choice is Unpacked.UNKNOWN:
            self._trials.hold(entry, now)
        elif isinstance(choice, Packable) and (group := self._group(choice.group)).admits(
            entry.launch, choice, now
        ):
            group.add(entry, choice, now)
            self._group_of[entry.tag] = group
            if group.allocations:
                self._allocations.hurry()
            else:
                self._tend_at = min(self._tend_at, now + TEND_SECONDS / 10)
        else:
            self._send_alone(entry)

    def _send_alone(self, entry: ReadyLaunch) -> None:
        self._unplaced.tell_waiting(entry, "")
        del self._unplaced.live[entry.tag]
        self._alone[entry.tag] = entry.launch, 0
        self._jobs.submit(entry.launch, entry.task)

    def _send_trials(self, now: float) -> None:
        for entry in self._trials.to_send(now):
            self._send_alone(entry)

    def _empty(self, group: PackGroup) -> list[ReadyLaunch]:
        return [self._group_of.pop(tag).remove(tag).entry for tag in list(group.waiting)]

    def _place(self, now: float) -> None:
        round_trip, shares = self._allocations.round_trip, dict[Allocation, list[QueuedLaunch]]()
        for group in self._groups.values():
            shares |= group.place(round_trip)
        if not shares:
            return
        placements = {allocation: Placement(allocation.tag, False, "") for allocation in shares}
        try:
            self._placements.add(
                {each.entry.tag: placements[to] for to, share in shares.items() for each in share}
            )
        except OSError as error:
            self._unplaced.notice(
                f"cannot write {self._placements.path}: {error.strerror}. Jobs wait until it can be."
            )
            for each in (each for share in shares.values() for each in share):
                self._group_of[each.entry.tag].add(each.entry, each.packable, each.since)
            return
        for allocation, share in shares.items():
            for each in share:
                launch = each.entry.launch
                if each.entry.waiting:
                    self._unplaced.tell_waiting(each.entry, "")
                del self._unplaced.live[launch.tag], self._group_of[launch.tag]
                allocation.launches.add(Placed(launch, need_of(launch), False, now, True))
            first_id = self._jobs.table.spool.own_ids.take(len(share))
            allocation.link.run([self._task_of(each) for each in share], first_id)

    def _task_of(self, unplaced: QueuedLaunch) -> Task:
        """The batch system would have ended it at the time that it states, so its pool does."""
        task, seconds = unplaced.entry.task, unplaced.packable.stated_seconds
        shape = task.shape
        if not seconds or seconds >= min(
            shape.job_seconds or math.inf, self._jobs.table.settings.packing.pack_time
        ):
            return task
        if (id(shape), seconds) not in self._limited:  # like tasks must share their shape, which is sent once
            if len(self._limited) >= 256:
                self._limited.clear()
            self._limited[id(shape), seconds] = shape, shape._replace(job_seconds=seconds)
        return task._replace(shape=self._limited[id(shape), seconds][1])

    def _by_allocation(self, tags: Iterable[str]) -> dict[Allocation, list[str]]:
        found: dict[Allocation, list[str]] = {}
        for tag in tags:
            if placement := self._placements.live.get(tag):
                found.setdefault(self._allocations.by_tag[placement.host], []).append(tag)
        return found

    # From its end to the manager

    def _conclude(self, allocation: Allocation, lasts: list[tuple[Placed, LastEvent]]) -> None:
        group, now = self._groups[allocation.record.group], time.monotonic()
        refresh_folders({placed.launch.job.folder for placed, last in lasts if isinstance(last, Ended)})
        has_news = False
        for placed, last in lasts:
            launch, cannot_share = placed.launch, last.reason in (CALLED_SYSTEM, MISSED_ITS_ID)
            has_news |= cannot_share and self._choice.rule_out_like(launch)
            last, strikes = for_manager(last, placed, allocation, self._jobs.table.dialect)
            if strikes:
                self._choice.strikes[launch.cluster, launch.process] += strikes
            if placed.started_at:
                group.note_end(now)
                if (isinstance(last, Ended) and not last.code) or (strikes > 1 and not cannot_share):
                    self._choice.lengths.note(launch, last.time - placed.started_at)
            allocation.launches.conclude(last)
        if has_news:
            for entry in self._empty(group):
                self._route(entry, now)
        if group.waiting:
            self._allocations.hurry()

    # Growing and shrinking

    def _tend(self, now: float) -> None:
        held, sent = self._trials.take_news()
        for entry in held:
            self._route(entry, now)
        self._call_back([entry for entry in sent if not self._alone[entry.tag][1]], now)
        self._send_trials(now)
        for entry in self._trials.held:
            if now - entry.since > _EXPLAIN_SECONDS:
                self._unplaced.tell_waiting(
                    entry, "a few like jobs run first, to see whether they are short enough to pack"
                )
        # Where the number of allocations is at its bound, the group that has the fewest comes first.
        for name, group in sorted(self._groups.items(), key=lambda item: len(item[1].allocations)):
            for allocation, stale in group.to_take_back(now).items():
                allocation.recall("withdraw", stale)
                self._allocations.hurry()
            self._resize(name, group, now)
            self._explain(group, now)

    def _call_back(self, queued: list[ReadyLaunch], now: float) -> None:
        """They went alone before they were known to be short. The engine launches them again."""
        choices = {entry: self._choice.of(entry.launch) for entry in queued}
        short = [
            entry
            for entry, choice in choices.items()
            if isinstance(choice, Packable) and self._group(choice.group).admits(entry.launch, choice, now)
        ]
        for entry in short:
            self._trials.called_back(entry.launch)
        if short:
            self._jobs.withdraw([entry.tag for entry in short])

    def _resize(self, name: str, group: PackGroup, now: float) -> None:
        settings = self._jobs.table.settings
        sees_all = len(self._unplaced.live) < settings.max_pending // 4
        requests, unneeded = group.wanted(now, sees_all)
        for allocation in group.queued:
            if allocation not in unneeded:
                self._unneeded_since.pop(allocation, None)
            elif now - self._unneeded_since.setdefault(allocation, now) > UNNEEDED_SECONDS:
                self._allocations.end(allocation)
        room = settings.packing.pack_allocations - len(self._allocations)
        for request in requests[: max(room, 0)]:
            allocation = self._allocations.request(name, request, group.seconds)
            group.allocations[allocation.tag] = allocation
        if requests and room <= 0:  # an idle one that these launches cannot use must make way
            idle = (
                each
                for each in self._allocations.open_ones()
                if each.takes_launches and not each.launches.live
            )
            if useless := next((each for each in idle if not group.could_use(each)), None):
                self._allocations.end(useless)

    def _explain(self, group: PackGroup, now: float) -> None:
        reason = ""
        if self._allocations.trouble:
            reason = f"the files of its allocation are out of reach, and are tried again: {self._allocations.trouble}"
            self._unplaced.notice(
                f"Cannot reach the files of allocations: {self._allocations.trouble}. Trying again."
            )
        elif not any(each.takes_launches for each in group.allocations.values()):
            queued = next((each for each in group.queued if each.why_waiting), None)
            reason = "it waits for an allocation" + (
                f" (job {queued.job_id}): {queued.why_waiting}" if queued else ""
            )
        for each in group.waiting.values():
            if (reason or each.entry.waiting) and now - each.since > _EXPLAIN_SECONDS:
                self._unplaced.tell_waiting(each.entry, reason)
        for allocation in group.allocations.values():
            allocation.explain_slow_starts(now - _EXPLAIN_SECONDS - self._allocations.round_trip)

    def _allocation_over(self, allocation: Allocation) -> None:
        group, last = self._groups[allocation.record.group], allocation.batch_end
        del group.allocations[allocation.tag]
        self._unneeded_since.pop(allocation, None)
        self._tend_at = 0
        was_of_no_use = bool(group.waiting) and not allocation.link.bytes_sent
        has_failed = not allocation.is_withdrawn and (was_of_no_use or not allocation.why_closed)
        if allocation.has_ended_a_job:
            group.failed_starts = 0
        elif last and allocation.like and has_failed:
            self._start_failed(group, allocation, last)

    def _start_failed(self, group: PackGroup, allocation: Allocation, last: LastEvent) -> None:
        table, now = self._jobs.table, time.monotonic()
        is_refused = isinstance(last, Refused) and table.cancel_program not in last.reason
        if not (is_refused and group.shrink(allocation, last.reason)):
            group.failed_starts += _FAILED_STARTS if is_refused else 1
        if group.failed_starts >= _FAILED_STARTS:
            group.configure(table.settings.packing)
            group.paused_until, group.failed_starts = now + _PAUSE_SECONDS, 0
            cause = last.reason.removesuffix(".") or allocation.why_closed
            fate = f"For {spell_duration(_PAUSE_SECONDS)}, each job gets a {table.system} job of its own."
            self._unplaced.notice(f"Allocations fail to start: {cause}. {fate}")
        for entry in self._empty(group):  # some may no longer be admitted
            self._route(entry, now)
