"""The one packer: what a job takes of a pool, whether it fits, and which waiting job starts next.

Pools, the manager's choice among pools, and forecasts all use this module, so it imports nothing of ours.

Jobs start in their order, as far as they fit. While the first one does not fit, later ones may use the idle
room for as long as the jobs that ran before it came to the front would keep it out anyway. From then on they
may take only what it does not need. So it waits for at most one round of the jobs that passed it.
"""

from __future__ import annotations

import heapq
from typing import Callable, Generic, Iterator, Protocol, Sequence, Tuple, TypeVar

MAX_LOCAL_JOBS = 200  # of the local and scheduler universes at a time, as in HTCondor

Amount = Tuple[int, int, int, int]  # CPUs, MiB, GPUs, and places for local jobs
NOTHING = (0, 0, 0, 0)


def size_of(cpus: int, memory_mib: int, gpus: int) -> Amount:
    return cpus, memory_mib, gpus, MAX_LOCAL_JOBS


def need_of(universe: str, cpus: int, memory_mib: int, gpus: int, is_service: bool) -> Amount:
    """A service ends only after the other jobs, so it must not keep them out."""
    if universe == "vanilla":
        return (0, 0, gpus, 0) if is_service else (cpus, memory_mib, gpus, 0)
    return NOTHING if universe == "script" else (0, 0, 0, 1)


def fits(need: Amount, room: Amount) -> bool:
    # Room is negative when a pool was made smaller than what it runs, or has a backlog.
    return (
        (need[0] <= room[0] or not need[0])
        and (need[1] <= room[1] or not need[1])
        and (need[2] <= room[2] or not need[2])
        and (need[3] <= room[3] or not need[3])
    )


def minus(room: Amount, need: Amount) -> Amount:
    return room[0] - need[0], room[1] - need[1], room[2] - need[2], room[3] - need[3]


def plus(room: Amount, need: Amount) -> Amount:
    return room[0] + need[0], room[1] + need[1], room[2] + need[2], room[3] + need[3]


class Queued(Protocol):
    @property
    def tag(self) -> str: ...

    @property
    def order(self) -> Sequence[int]: ...


Item = TypeVar("Item", bound=Queued)


class Packer(Generic[Item]):
    def __init__(self, need_of_item: Callable[[Item], Amount]) -> None:
        self.need_of = need_of_item
        self.waiting: dict[str, Item] = {}
        self._queues: dict[Amount, list[tuple[Sequence[int], int, Item]]] = {}  # a heap for each size
        self._running: dict[str, tuple[int, Amount]] = {}  # when it started, and what it holds
        self._in_front_since: dict[str, int] = {}
        self._put_off: list[Item] = []
        self._clock = 0
        self.size: Amount = NOTHING
        self.free: Amount = NOTHING
        # Where the pool shares its machine: the part of its size that it may not use for now, and whether the
        # older jobs of other pools leave no room for an item.
        self.withheld: Amount | None = None
        self.is_kept_out_elsewhere: Callable[[Item], bool] = lambda _: False

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._running)

    @property
    def state(self) -> object:
        """It differs once a job has come, started or gone."""
        return self._clock, len(self.waiting), len(self._running)

    def sizes(self) -> set[Amount]:
        """Those of the jobs that wait or run."""
        return {
            *self._queues,
            *map(self.need_of, self._put_off),
            *(need for _, need in self._running.values()),
        }

    def in_line(self) -> list[tuple[Item, int]]:
        """For each size that could start if nothing were withheld, in order: its first job, and how many wait."""
        queues = [self._queues[need] for need in self._fitting_sizes(self.free)]
        put_off = [(item, 1) for item in self._put_off[:1] if fits(self.need_of(item), self.free)]
        return put_off + [(queue[0][2], len(queue)) for queue in queues]

    def resize(self, cpus: int, memory_mib: int, gpus: int) -> None:
        used = minus(self.size, self.free)
        self.size = size_of(cpus, memory_mib, gpus)
        self.free = minus(self.size, used)

    def can_ever_fit(self, item: Item) -> bool:
        return fits(self.need_of(item), self.size)

    def add(self, item: Item) -> None:
        self._clock += 1
        self.waiting[item.tag] = item
        heapq.heappush(self._queues.setdefault(self.need_of(item), []), (item.order, self._clock, item))

    def withdraw(self, tags: Sequence[str]) -> list[str]:
        """Take out those of these jobs that wait, and return their tags."""
        withdrawn = [tag for tag in tags if self.waiting.pop(tag, None)]
        for tag in withdrawn:
            self._in_front_since.pop(tag, None)
        if withdrawn:
            kept = {
                need: sorted(e for e in queue if e[2].tag in self.waiting)
                for need, queue in self._queues.items()
            }
            self._queues = {need: queue for need, queue in kept.items() if queue}
            self._put_off = [item for item in self._put_off if item.tag in self.waiting]
        return withdrawn

    def take(self) -> Item | None:
        """The next job to start. It holds its share until `release`."""
        need = self._next_size()
        if need is None:
            return None
        queue = self._queues[need]
        item = heapq.heappop(queue)[2]
        if not queue:
            del self._queues[need]
        del self.waiting[item.tag]
        self._in_front_since.pop(item.tag, None)
        self._clock += 1
        self._running[item.tag] = self._clock, need
        self.free = minus(self.free, need)
        return item

    def release(self, tag: str) -> None:
        self.free = plus(self.free, self._running.pop(tag)[1])

    def put_off(self, item: Item) -> None:
        """Undo `take`. The job waits on, but is passed over until `reconsider`."""
        self.release(item.tag)
        self.waiting[item.tag] = item
        self._put_off.append(item)

    def reconsider(self) -> None:
        while self._put_off:
            self.add(self._put_off.pop(0))

    def first_need(self) -> Amount:
        """That of the job at the front. Some job must be waiting."""
        return min(self._queues, key=lambda need: self._queues[need][0][:2])

    def rename(self, tag: str, new_tag: str) -> None:
        self._running[new_tag] = self._running.pop(tag)

    def _next_size(self) -> Amount | None:
        queues, room = self._queues, minus(self.free, self.withheld) if self.withheld else self.free
        if len(queues) == 1:
            (need,) = queues
            return need if fits(need, room) else None
        return next(self._fitting_sizes(room), None) if queues else None

    def _fitting_sizes(self, room: Amount) -> Iterator[Amount]:
        queues = self._queues
        if not any(fits(need, room) for need in queues):
            return
        reserved = False
        for need in sorted(queues, key=lambda need: queues[need][0][:2]):
            if fits(need, room):
                yield need
            elif not reserved and not need[3] and self._only_passers_keep_out(queues[need][0][2], need):
                room, reserved = minus(room, need), True

    def _only_passers_keep_out(self, item: Item, need: Amount) -> bool:
        since = self._in_front_since.setdefault(item.tag, self._clock)
        room = self.size
        for started, held in self._running.values():
            if started <= since:
                room = minus(room, held)
        return fits(need, room) and not self.is_kept_out_elsewhere(item)
