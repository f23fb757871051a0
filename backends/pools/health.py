"""How a host's jobs have fared, to tell a broken host from broken jobs.

A broken host fails its jobs at once, and so would draw all the others, and their retries. Health only ever
compares hosts: where all are failing it is the jobs that are broken, and none is set aside.
"""

import math

from dagman.backend import Ended, HoldCode, Interrupted, Launch, Refused, Stopped
from dagman.common.back_off import back_off

FAILURES_TO_SET_ASIDE = 5
FIRST_PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 3600.0
_NODES_KEPT = 10_000
# Holds that the host may be the cause of.
_SUSPECT = (*range(HoldCode.CANNOT_START, HoldCode.BAD_FOLDER + 1), HoldCode.BAD_CONTAINER)


class Health:
    def __init__(self) -> None:
        self.failures = 0  # in a row
        self.last_failure = ""
        self.trial_at = math.inf  # when a host that is set aside may try one more job
        self._failed_trials = 0
        self._failed_nodes: dict[tuple[int, str], None] = {}

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_TO_SET_ASIDE

    def judge(self, launch: Launch, event: Ended | Stopped | Interrupted | Refused, now: float) -> None:
        if isinstance(event, Interrupted):
            if event.how == "evicted":
                self.avoid_for(launch)
            elif event.how == "lost":
                self.failed(launch, event.reason, now)
        elif isinstance(event, Ended) and not event.code:
            self.succeeded()
        elif isinstance(event, Ended):
            said = event.reason or event.stderr.rpartition("\n")[2]
            code = f"exit {event.code}" if event.code > 0 else f"signal {-event.code}"
            self.failed(launch, f"{code}, {said}" if said else code, now)
        elif isinstance(event, Refused) or event.code in _SUSPECT:
            self.failed(launch, event.reason, now)

    def succeeded(self) -> None:
        self.failures, self.trial_at, self._failed_trials = 0, math.inf, 0

    def failed(self, launch: Launch, reason: str, now: float) -> None:
        self.failures += 1
        self.last_failure = f"{launch.node}: {reason}"
        if now >= self.trial_at:
            self._failed_trials += 1
        if self.is_failing:
            self.trial_at = now + back_off(FIRST_PAUSE_SECONDS, self._failed_trials, _LONGEST_PAUSE_SECONDS)
        self.avoid_for(launch)

    def avoid_for(self, launch: Launch) -> None:
        """This node's next launch should go elsewhere."""
        self._failed_nodes[launch.dag_id, launch.node] = None
        if len(self._failed_nodes) > _NODES_KEPT:
            del self._failed_nodes[next(iter(self._failed_nodes))]

    def has_failed_node(self, launch: Launch) -> bool:
        return (launch.dag_id, launch.node) in self._failed_nodes

    def doubt(self, launch: Launch, is_idle: bool, now: float) -> int:
        """A launch waits for a host of the least doubt, even while others are free."""
        if not self.failures:
            return 0
        is_aside = self.is_failing and not (is_idle and now >= self.trial_at)
        return 2 * is_aside + self.has_failed_node(launch)
