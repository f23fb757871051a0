"""`fit_memory`: asking for what like jobs have used, where that is much less than a job's own request."""

import math
import re
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from dagman._backends.base.launches import LastEvent
from dagman.backend import MEMORY_SUBCODE, Ended, Event, HoldCode, Interrupted, Launch, Notice, Stopped

ENOUGH_JOBS = 5  # that must have succeeded in this run, where no earlier one tells
_MARGIN = 1.5
_STEP_MIB = 128  # which is also added for the worker
_WORTHWHILE_SHARE = 0.75  # of its own request, at most


@dataclass(slots=True)
class _Use:
    successes: int = 0
    peak_mib: float = 0  # infinite once a lowered request has proved too small
    is_told: bool = False


class MemoryFit:
    """Jobs are alike if they agree in program, category, requests and name, but for the numbers in that."""

    def __init__(self) -> None:
        self._uses: dict[Hashable, _Use] = {}
        # By tag, with whether its request may have been lowered.
        self._live: dict[str, tuple[_Use, bool]] = {}

    def fitted(self, launch: Launch, emit: Callable[[Event], None]) -> Launch:
        job, asked = launch.job, launch.job.resources.memory_mib
        if not asked or job.needs_match:
            return launch
        use, earlier = self._use_of(launch), launch.earlier_memory_mib
        # A job that starts again may have been killed under an earlier manager.
        is_first_start = launch.history.get("NumJobStarts", "0") == "0"
        is_known = is_first_start and (earlier is not None or use.successes >= ENOUGH_JOBS)
        needed = max(use.peak_mib, earlier or 0) * _MARGIN + _STEP_MIB
        is_lowered = is_known and needed <= asked * _WORTHWHILE_SHARE
        self._live[launch.tag] = use, is_lowered
        if not is_lowered:
            return launch
        size = min(math.ceil(needed / _STEP_MIB) * _STEP_MIB, asked)
        text = f"{launch.node} and like jobs ask for {size:,} MiB in place of {asked:,}, by what such jobs have used"
        if not use.is_told:
            use.is_told = True
            emit(Notice(time.time(), text))
        return replace(launch, job=replace(job, resources=job.resources._replace(memory_mib=size)))

    def adopt(self, launch: Launch) -> None:
        if launch.job.resources.memory_mib:
            self._live[launch.tag] = self._use_of(launch), True

    def heard(self, event: Event) -> Event:
        """The event for the manager. A kill that our own guess has caused is not the job's fault."""
        if not (isinstance(event, LastEvent) and event.tag in self._live):
            return event
        use, is_lowered = self._live.pop(event.tag)
        if isinstance(event, Ended) and event.code == 0 and event.peak_memory_kib:
            use.successes += 1
            use.peak_mib = max(use.peak_mib, event.peak_memory_kib / 1024)
        if isinstance(event, Stopped) and (event.code, event.subcode) == (
            HoldCode.OUT_OF_RESOURCES,
            MEMORY_SUBCODE,
        ):
            use.peak_mib = math.inf
            if is_lowered:
                reason = "it was killed for memory under fit_memory, and now gets its whole request_memory"
                return Interrupted(event.time, event.tag, "evicted", reason)
        return event

    def _use_of(self, launch: Launch) -> _Use:
        key = launch.job.executable, launch.category, launch.job.resources, re.sub(r"\d+", "", launch.node)
        return self._uses.setdefault(key, _Use())
