"""What the engine must look at next. Nothing here is state: a replay may leave stale entries, so each is
checked when its turn comes."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from dagman.engine.actions import Cancel

if TYPE_CHECKING:
    from dagman.engine.state.cluster import JobState
    from dagman.engine.state.dag import DagState


class Agenda:
    def __init__(self) -> None:
        self.dags: OrderedDict[DagState, None] = OrderedDict()
        self.jobs: OrderedDict[JobState, None] = OrderedDict()
        self.script_cancels: dict[str, Cancel] = {}
        self.timers: list[tuple[float, int, Callable[[], object]]] = []
        self.arrivals = itertools.count(1)  # orders the nodes of all DAGs by when they got ready
        self._timer_numbers = itertools.count()

    def at(self, due: float, wake: Callable[[], object]) -> None:
        heappush(self.timers, (due, next(self._timer_numbers), wake))

    def ring(self, now: float) -> None:
        while self.timers and self.timers[0][0] <= now:
            heappop(self.timers)[2]()
