"""What a pool runs and would like to start, in the terms of the machine's account."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Mapping, Sequence

from ..account.entry import MOST_WANTS, Portion, RunningJob, Want, clock
from ..job.execution import Execution
from ..protocol import Task
from ..system.gpus import true_names
from .packing import Amount, Packer

# A run's next job comes a moment after its parent has ended. Without this, each step of a chain would lose its slot.
_LINGER_SECONDS = 0.15


class PoolDemand:
    def __init__(
        self,
        packer: Packer[Task],
        executions: Callable[[], Iterable[Execution]],
        lent: Mapping[Execution, list[str]],
    ) -> None:
        self._packer, self._executions, self._lent = packer, executions, lent
        self.has_own_budget = False  # then its jobs count only for their cards
        self.are_suspended = False
        self._cards: Sequence[str] = ()
        self._true_names: dict[str, str] | None = None
        self._started: dict[Execution, float] = {}  # when each was first listed
        self._listed: tuple[object, tuple[RunningJob, ...]] = None, ()  # with what they were made from
        self._in_front_since: dict[str, float] = {}
        self._used_before = Portion()
        self._lingering = Portion()  # what it used before its latest jobs ended
        self.lingers_until = 0.0

    def set_cards(self, cards: Sequence[str]) -> None:
        if cards != self._cards:
            self._cards, self._true_names = cards, None

    @property
    def true_names(self) -> dict[str, str]:
        """By the pool's own ids. Finding them can take seconds, so ask only once a job needs a card."""
        if self._true_names is None:
            self._true_names = dict(zip(self._cards, true_names(self._cards)))
        return self._true_names

    def used(self) -> Portion:
        size, free = self._packer.size, self._packer.free
        cards = self._named(card for cards in self._lent.values() for card in cards)
        return Portion(0 if self.are_suspended else size[0] - free[0], size[1] - free[1], cards)

    def counted(self, portion: Portion) -> Portion:
        return Portion(cards=portion.cards) if self.has_own_budget else portion

    def jobs(self, now: float) -> tuple[RunningJob, ...]:
        groups = [(execution, execution.pid) for execution in self._executions()]
        basis = groups, self.are_suspended, self.has_own_budget
        if basis != self._listed[0]:
            self._started = {execution: self._started.get(execution, now) for execution, _ in groups}
            self._listed = basis, tuple(self._list_jobs())
        return self._listed[1]

    def _list_jobs(self) -> Iterator[RunningJob]:
        for execution, started in self._started.items():
            cpus, memory_mib, _, _ = self._packer.need_of(execution.task)
            cards = self._named(self._lent.get(execution, ()))
            holds = self.counted(Portion(0 if self.are_suspended else cpus, memory_mib, cards))
            if any(holds):
                yield RunningJob(execution.task.tag, execution.pid, started, holds)

    def widest(self) -> Portion:
        sizes = self._packer.sizes()
        cpus, memory_mib = (max((size[part] for size in sizes), default=0) for part in (0, 1))
        return self.counted(Portion(cpus, memory_mib))

    def wants(self) -> tuple[Want, ...]:
        waiting = self._packer.waiting
        self._in_front_since = {tag: time for tag, time in self._in_front_since.items() if tag in waiting}
        wants = (self.want_of(task, count) for task, count in self._packer.in_line())
        return tuple(want for want in wants if want.cpus or want.memory_mib or want.gpus)[:MOST_WANTS]

    def want_of(self, task: Task, count: int = 1) -> Want:
        need: Amount = self._packer.need_of(task)
        count = min([count, *(max(1, room // part) for room, part in zip(self._packer.free, need) if part)])
        usable = task.shape.usable_gpus
        cards = (
            self._named(card for card in self._cards if usable is None or card in usable) if need[2] else ()
        )
        cpus, memory_mib, _ = self.counted(Portion(need[0], need[1]))
        return Want(
            self._in_front_since.setdefault(task.tag, clock()), count, cpus, memory_mib, need[2], cards
        )

    def lingering_wants(self, now: float) -> tuple[Want, ...]:
        """For a pool with no job in line: what its jobs have just given up."""
        cpus, memory_mib, _ = self.counted(self.used())
        if now >= self.lingers_until or self._lingering.cpus <= cpus:
            self._lingering, self.lingers_until = self._used_before, now + _LINGER_SECONDS
        idle = self._lingering.cpus - cpus
        if idle <= 0:
            self.lingers_until = 0.0
            return ()
        each_mib = max(0, self._lingering.memory_mib - memory_mib) // idle
        return (Want(self.lingers_until - _LINGER_SECONDS, idle, 1, each_mib),)

    def note_use(self) -> None:
        self._used_before = self.counted(self.used())

    def _named(self, cards: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.true_names.get(card, card) for card in cards)
