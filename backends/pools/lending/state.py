"""What a lent host last said about its owner. It only guides the choice of a host: the pool there enforces it."""

import math

from dagman._backends.worker.lending.watcher import REPEAT_SECONDS
from dagman._backends.worker.reports import LendingReport

# After so long without a report, the host is given launches all the same, which start a new pool if it needs one.
_STALE_SECONDS = 4 * REPEAT_SECONDS


class LendingState:
    def __init__(self) -> None:
        self.reason = ""  # why it is not free
        self.is_awaited = False  # its first report
        self._stale_at = math.inf
        self._faults: set[str] = set()

    @property
    def is_free(self) -> bool:
        return not (self.reason or self.is_awaited)

    def await_report(self, now: float) -> None:
        self.reason, self.is_awaited, self._stale_at = "", True, now + _STALE_SECONDS

    def take(self, report: LendingReport, now: float) -> bool:
        """True if it tells of a fault that the user has not heard of."""
        self.reason, self.is_awaited, self._stale_at = report.reason, False, now + _STALE_SECONDS
        is_news = report.is_fault and report.reason not in self._faults
        if is_news:
            self._faults.add(report.reason)
        return is_news

    def tend(self, now: float) -> None:
        if now >= self._stale_at:
            self.forget()

    def forget(self) -> None:
        self.reason, self.is_awaited, self._stale_at = "", False, math.inf
