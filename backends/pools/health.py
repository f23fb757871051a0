"""How a host's jobs have fared, to tell a broken host from broken jobs.

A broken host fails its jobs at once, and so would draw all the others, and their retries. Health only ever
compares hosts: where all are failing it is the jobs that are broken, and none is set aside.
"""

import math

from dagman.backend import Launch

FAILURES_TO_SET_ASIDE = 5
FIRST_REST_SECONDS = 60.0
_LONGEST_REST_SECONDS = 3600.0
_NODES_KEPT = 10_000


class Health:
    def __init__(self) -> None:
        self.failures = 0  # in a row
        self.last_failure = ""
        self.trial_at = math.inf  # when a host that is set aside may try one more job
        self._rest = FIRST_REST_SECONDS
        self._failed_nodes: dict[tuple[int, str], None] = {}

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_TO_SET_ASIDE

    def succeeded(self) -> None:
        self.failures, self.trial_at, self._rest = 0, math.inf, FIRST_REST_SECONDS

    def failed(self, launch: Launch, reason: str, now: float) -> None:
        self.failures += 1
        self.last_failure = f"{launch.node}: {reason}"
        if now >= self.trial_at:
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
        if self.is_failing:
            self.trial_at = now + self._rest
        self.let_down(launch)

    def let_down(self, launch: Launch) -> None:
        """This node's next launch should go elsewhere."""
        self._failed_nodes[launch.dag_id, launch.node] = None
        if len(self._failed_nodes) > _NODES_KEPT:
            del self._failed_nodes[next(iter(self._failed_nodes))]

    def has_let_down(self, launch: Launch) -> bool:
        return (launch.dag_id, launch.node) in self._failed_nodes

    def doubt(self, launch: Launch, is_idle: bool, now: float) -> int:
        """A launch waits for a host of the least doubt, even while others are free."""
        if not self.failures:
            return 0
        is_aside = self.is_failing and not (is_idle and now >= self.trial_at)
        return 2 * is_aside + self.has_let_down(launch)
