"""Which waiting task starts next.

Tasks start in their order, as far as they fit. While the first one does not fit, later ones may use the idle
room for as long as the jobs that ran before it came to the front would keep it out anyway. From then on they
may take only what it does not need. So it waits for at most one round of the jobs that passed it.
"""

from __future__ import annotations

import heapq
from typing import Sequence, Tuple

from ..protocol import Task

MAX_LOCAL_JOBS = 200  # of the local and scheduler universes at a time, as in HTCondor

Amount = Tuple[int, int, int, int]  # CPUs, MiB, GPUs, and places for local jobs
_NOTHING = (0, 0, 0, 0)


def need_of(task: Task) -> Amount:
    shape = task.shape
    if shape.universe == "vanilla":
        return (0, 0, shape.gpus, 0) if shape.is_service else (shape.cpus, shape.memory_mib, shape.gpus, 0)
    return _NOTHING if shape.universe == "script" else (0, 0, 0, 1)


def _fits(need: Amount, room: Amount) -> bool:
    # Room is negative when a pool was made smaller than what it runs.
    return (
        (need[0] <= room[0] or not need[0])
        and (need[1] <= room[1] or not need[1])
        and (need[2] <= room[2] or not need[2])
        and need[3] <= room[3]
    )


def _less(room: Amount, need: Amount) -> Amount:
    return room[0] - need[0], room[1] - need[1], room[2] - need[2], room[3] - need[3]


class Packer:
    def __init__(self) -> None:
        self.waiting: dict[str, Task] = {}
        self._queues: dict[Amount, list[tuple[Sequence[int], int, Task]]] = {}  # a heap for each size
        self._running: dict[str, tuple[int, Amount]] = {}  # when it started, and what it holds
        self._in_front_since: dict[str, int] = {}
        self._clock = 0
        self._total: Amount = _NOTHING
        self._free: Amount = _NOTHING

    def resize(self, cpus: int, memory_mib: int, gpus: int) -> None:
        used = _less(self._total, self._free)
        self._total = cpus, memory_mib, gpus, MAX_LOCAL_JOBS
        self._free = _less(self._total, used)

    def can_ever_fit(self, task: Task) -> bool:
        return _fits(need_of(task), self._total)

    def add(self, task: Task) -> None:
        self._clock += 1
        self.waiting[task.tag] = task
        heapq.heappush(self._queues.setdefault(need_of(task), []), (task.order, self._clock, task))

    def withdraw(self, tags: Sequence[str]) -> list[str]:
        """Take out those of these tasks that wait, and return their tags."""
        withdrawn = [tag for tag in tags if self.waiting.pop(tag, None)]
        for tag in withdrawn:
            self._in_front_since.pop(tag, None)
        if withdrawn:
            kept = {
                need: sorted(e for e in queue if e[2].tag in self.waiting)
                for need, queue in self._queues.items()
            }
            self._queues = {need: queue for need, queue in kept.items() if queue}
        return withdrawn

    def take(self) -> Task | None:
        """The next task to start. It holds its share until `release`."""
        need = self._next_size()
        if need is None:
            return None
        queue = self._queues[need]
        task = heapq.heappop(queue)[2]
        if not queue:
            del self._queues[need]
        del self.waiting[task.tag]
        self._in_front_since.pop(task.tag, None)
        self._clock += 1
        self._running[task.tag] = self._clock, need
        self._free = _less(self._free, need)
        return task

    def release(self, tag: str) -> None:
        need, free = self._running.pop(tag)[1], self._free
        self._free = free[0] + need[0], free[1] + need[1], free[2] + need[2], free[3] + need[3]

    def rename(self, tag: str, new_tag: str) -> None:
        self._running[new_tag] = self._running.pop(tag)

    def _next_size(self) -> Amount | None:
        queues, room = self._queues, self._free
        if len(queues) == 1:
            (need,) = queues
            return need if _fits(need, room) else None
        if not any(_fits(need, room) for need in queues):
            return None
        reserved = False
        for need in sorted(queues, key=lambda need: queues[need][0][:2]):
            if _fits(need, room):
                return need
            if not reserved and not need[3] and self._only_passers_keep_out(queues[need][0][2].tag, need):
                room, reserved = _less(room, need), True
        return None

    def _only_passers_keep_out(self, tag: str, need: Amount) -> bool:
        since = self._in_front_since.setdefault(tag, self._clock)
        room = self._total
        for started, held in self._running.values():
            if started <= since:
                room = _less(room, held)
        return _fits(need, room)
