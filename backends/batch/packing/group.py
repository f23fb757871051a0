"""The jobs that can share allocations: which of them goes where, and how many allocations they can use."""

import heapq
import math
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from dagman._backends.batch.pack_settings import PackSettings
from dagman._backends.batch.packing.allocation import Allocation, AllocationPhase
from dagman._backends.batch.packing.choice import Packable
from dagman._backends.batch.packing.ready import ReadyLaunch
from dagman._backends.pools.machine import need_of
from dagman._backends.pools.placed import Placed
from dagman._backends.worker.batch.packed_variables import LEAST_SHARE_MIB
from dagman._backends.worker.pool.packing import Amount, fits, minus
from dagman.backend import Launch

_RATE_SECONDS = 2.0  # over which ends are counted
_DRAIN_SECONDS = 30.0  # work that the open allocations finish in this time gets no further one
_DRAIN_SECONDS_OF_MANY = 3.0  # the same, when the engine holds more behind what we see
_FEW_QUEUED = 2
_SHORTEST_SECONDS = 600.0  # below which an allocation's time is not halved
STALE_SECONDS = 3.0  # after which a launch in a backlog counts as waiting for room


class Demand(NamedTuple):
    """What launches need of an allocation. Few differ, so each has a queue of its own."""

    need: Amount
    seconds: float


@dataclass(eq=False, slots=True)
class QueuedLaunch:
    entry: ReadyLaunch
    packable: Packable
    since: float
    is_gone: bool = False  # from the queue, where it stays until it comes to the front


class AllocationRequest(NamedTuple):
    """For a further allocation."""

    like: Launch
    cpus: int
    memory_mib: int


class PackGroup:
    def __init__(self, settings: PackSettings) -> None:
        self.allocations: dict[str, Allocation] = {}  # that are not closed, the oldest first
        self.waiting: dict[str, QueuedLaunch] = {}
        self._round_trip = 0.0
        self.failed_starts = 0  # in a row
        self._queues: dict[Demand, list[tuple[tuple[int, int], int, QueuedLaunch]]] = {}
        self._serial = count()
        self._ends: deque[float] = deque()
        self.configure(settings)

    def configure(self, settings: PackSettings) -> None:
        # The bounds of a new allocation, which shrink when the batch system refuses one.
        self.most_cpus, self.most_memory_mib = settings.pack_cpus, settings.pack_memory
        self.seconds = settings.pack_time
        self.paused_until = 0.0

    def admits(self, launch: Launch, packable: Packable, now: float) -> bool:
        cpus, memory_mib, _, _ = need_of(launch)
        is_in_bounds = cpus <= self.most_cpus and memory_mib <= self.most_memory_mib
        return is_in_bounds and packable.seconds <= self.seconds / 2 and now >= self.paused_until

    def add(self, entry: ReadyLaunch, packable: Packable, now: float) -> None:
        unplaced = self.waiting[entry.tag] = QueuedLaunch(entry, packable, now)
        seconds = min(2.0 ** math.ceil(math.log2(max(packable.seconds, 0.25))), self.seconds / 2)
        queue = self._queues.setdefault(Demand(need_of(entry.launch), seconds), [])
        heapq.heappush(queue, (entry.launch.order, next(self._serial), unplaced))

    def remove(self, tag: str) -> QueuedLaunch:
        unplaced = self.waiting.pop(tag)
        unplaced.is_gone = True
        if not self.waiting:
            self._queues.clear()
        return unplaced

    def note_end(self, now: float) -> None:
        self._ends.append(now)

    # Placing

    def place(self, round_trip: float) -> dict[Allocation, list[QueuedLaunch]]:
        """Take out the launches that can go somewhere: first to free slots, then to backlogs. The oldest allocations
        are filled first, so that the others fall idle when work is scarce."""
        shares: dict[Allocation, list[QueuedLaunch]] = {}
        now, self._round_trip = time.time(), round_trip
        rooms = {
            each: each.free for each in self.allocations.values() if self.waiting and each.takes_launches
        }
        for into_backlog in (False, True):
            for allocation, free in rooms.items():
                if not self.waiting:
                    break
                taken = shares.get(allocation, [])
                if into_backlog:
                    places = allocation.backlog_wanted(round_trip) + min(free[0], 0)
                    if free[0] > 0 and min(free) >= 0:
                        places = max(places, 1)  # its pool then keeps room for the first that does not fit
                while (places > 0 if into_backlog else free[0] > 0) and (
                    demand := self._first_for(allocation, now)
                ):
                    if not (into_backlog or fits(demand.need, free)):
                        break
                    taken.append(self.remove(heapq.heappop(self._queues[demand])[2].entry.tag))
                    free, places = (
                        minus(free, demand.need),
                        places - max(demand.need[0], 1) if into_backlog else 0,
                    )
                if taken:
                    shares[allocation], rooms[allocation] = taken, free
        return shares

    def _first_for(self, allocation: Allocation, now: float) -> Demand | None:
        """That of the first launch, in the engine's order, which this allocation is large and young enough for."""
        first = None
        for demand, queue in list(self._queues.items()):
            while queue and queue[0][2].is_gone:
                heapq.heappop(queue)
            if not queue:
                del self._queues[demand]
            elif _suits(allocation, demand, now) and (not first or queue[0][:2] < self._queues[first][0][:2]):
                first = demand
        return first

    # Growing and shrinking

    def shrink(self, refused: Allocation, reason: str) -> bool:
        """Nothing tells how large a site lets a job be, so the next is half as large. False if that cannot help."""
        is_too_long = re.search("time|wall", reason.partition(". ")[0], re.IGNORECASE)
        if is_too_long and refused.seconds > _SHORTEST_SECONDS:
            self.seconds = min(self.seconds, refused.seconds / 2)
        elif refused.record.cpus > 1:
            self.most_cpus = min(self.most_cpus, refused.record.cpus // 2)
        else:
            return False
        return True

    def could_use(self, allocation: Allocation) -> bool:
        return allocation.tag in self.allocations and self._first_for(allocation, time.time()) is not None

    def stale(self, now: float) -> Iterator[tuple[Allocation, Placed]]:
        """The launches that have long been in a backlog."""
        since = now - max(STALE_SECONDS, 2 * self._round_trip)
        for allocation in self.allocations.values():
            if allocation.takes_launches and min(allocation.free) < 0:
                for placed in allocation.launches.unstarted.values():
                    if placed.placed_at < since and not placed.recall:
                        yield allocation, placed

    def to_take_back(self, now: float) -> dict[Allocation, list[Placed]]:
        """Stale launches that another allocation has room for."""
        clock, found = time.time(), dict[Allocation, list[Placed]]()
        rooms = {
            each: each.free for each in self.allocations.values() if each.takes_launches and each.free[0] > 0
        }
        for allocation, placed in self.stale(now) if rooms else ():
            for other, free in rooms.items():
                if fits(placed.need, free) and other.ends_at >= min(
                    allocation.ends_at, clock + self.seconds / 2
                ):
                    rooms[other] = minus(free, placed.need)
                    found.setdefault(allocation, []).append(placed)
                    break
        return found

    @property
    def queued(self) -> list[Allocation]:
        return [each for each in self.allocations.values() if each.phase in _NOT_YET_OPEN]

    def wanted(self, now: float, sees_all: bool) -> tuple[list[AllocationRequest], list[Allocation]]:
        """The allocations to ask for, and the queued ones that no launch needs any more."""
        launches = [each.entry.launch for each in self.waiting.values()]
        launches += [placed.launch for _, placed in self.stale(now)]
        queued = self.queued
        open_ones = [each for each in self.allocations.values() if each.takes_launches]
        # Free slots are about to take the first launches that fit them, and the queued allocations the next.
        for allocation in open_ones:
            if launches and allocation.free[0] > 0 and self.could_use(allocation):
                launches = _without_those_that_fit(launches, allocation.free)
        unneeded = []
        for allocation in queued:
            left = _without_those_that_fit(launches, allocation.size)
            unneeded += [allocation] if len(left) == len(launches) else []
            launches = left
        while self._ends and self._ends[0] < now - _RATE_SECONDS:
            self._ends.popleft()
        drain_seconds = _DRAIN_SECONDS if sees_all else _DRAIN_SECONDS_OF_MANY
        if open_ones and len(launches) <= len(self._ends) / _RATE_SECONDS * drain_seconds:
            suited = {
                demand
                for demand in self._queues
                if any(_suits(each, demand, time.time()) for each in open_ones)
            }
            if suited == self._queues.keys():
                return [], unneeded
        # No more are queued than are open, so their number at most doubles with each wait in the queue.
        requests: list[AllocationRequest] = []
        most = max(_FEW_QUEUED if open_ones else 1, len(open_ones)) - len(queued) + len(unneeded)
        while launches and len(requests) < most and now >= self.paused_until:
            bounds = self.most_cpus, self.most_memory_mib, 0, 0
            taken: list[Launch] = []
            left = _without_those_that_fit(launches, bounds, taken)
            if not taken:
                break
            cpus, memory_mib = (sum(amounts) for amounts in zip(*map(_share_of, taken), strict=True))
            requests.append(AllocationRequest(taken[0], cpus, memory_mib))
            launches = left
        return requests, unneeded


_NOT_YET_OPEN = (AllocationPhase.NEW, AllocationPhase.QUEUED)


def _suits(allocation: Allocation, demand: Demand, now: float) -> bool:
    return fits(demand.need, allocation.size) and now + demand.seconds <= allocation.ends_at


def _share_of(launch: Launch) -> tuple[int, int]:
    cpus, memory_mib, _, _ = need_of(launch)
    return max(cpus, 1), memory_mib and max(memory_mib, LEAST_SHARE_MIB)


def _without_those_that_fit(
    launches: list[Launch], room: Amount, taken: list[Launch] | None = None
) -> list[Launch]:
    """The first ones that fit the room together go to `taken`."""
    left: list[Launch] = []
    for position, launch in enumerate(launches):
        if room[0] <= 0:
            return left + launches[position:]
        cpus, memory_mib, _, _ = need_of(launch)
        if fits(need := (max(cpus, 1), memory_mib, 0, 0), room):
            room = minus(room, need)
            if taken is not None:
                taken.append(launch)
        else:
            left.append(launch)
    return left
