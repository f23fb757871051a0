"""`max_materialize` and `max_idle`: how many jobs of one cluster their backend may have at a time."""

from collections.abc import Hashable
from heapq import heappop, heappush
from typing import Any

from dagman.job import ClusterLimits

_Entry = tuple[Any, ...]  # a job's place in the heap of a `BackendQueue`


class LaunchLimit:
    """It counts launches, where HTCondor counts jobs in the queue. So a held job never blocks the others."""

    def __init__(self, limits: ClusterLimits) -> None:
        self.limits = limits
        self._launched: set[Hashable] = set()
        self._idle: set[Hashable] = set()
        self._put_back: list[tuple[_Entry, int, list[Any]]] = []

    @property
    def is_reached(self) -> bool:
        jobs, idle = self.limits
        return 0 < jobs <= len(self._launched) or 0 < idle <= len(self._idle)

    def why_reached(self) -> str:
        jobs, idle = self.limits
        if 0 < jobs <= len(self._launched):
            return f"max_materialize is reached ({len(self._launched)} of {jobs})"
        return f"max_idle is reached ({len(self._idle)} of {idle})"

    def launched(self, job: Hashable) -> None:
        self._launched.add(job)
        self._idle.add(job)

    def started(self, job: Hashable) -> None:
        self._idle.discard(job)
        self.offer_next()

    def ended(self, job: Hashable) -> None:
        self._launched.discard(job)
        self.started(job)

    def put_back(self, entry: _Entry, heap: list[Any]) -> None:
        """Keep a job that was taken from `heap` until there is room."""
        heappush(self._put_back, (entry, id(heap), heap))

    def offer_next(self) -> None:
        """One at a time. It may be held or removed by now, so whoever takes it from its heap calls this again."""
        if self._put_back and not self.is_reached:
            entry, _, heap = heappop(self._put_back)
            heappush(heap, entry)
