"""How many CPUs the owner's programs keep busy.

The load average lags by a minute. The machine's CPU time less that of the jobs would leave the errors of both,
and the kernel's work for the jobs. So this adds up the CPU time of all other processes. A parent's count includes
the children that it has reaped, so those that live for less than one look are not missed. As in the load
average, waiting for a CPU counts too: an owner whom the jobs crowd out must not pass for a modest one.
"""

from __future__ import annotations

import os
import re
import time
from collections import deque
from contextlib import suppress
from typing import Callable, Collection

from ..system.processes import LINUX, read_proc
from . import priority

_TICKS = os.sysconf("SC_CLK_TCK")
_SAMPLES = 10
_YOUNG_LOOKS = 4  # for which a process may yet turn into another program
_KERNEL_THREAD = 0x00200000
# The command lines of what works for jobs at normal priority: the worker, its logins, and dagman's own commands.
_WORKS_FOR_JOBS = re.compile(
    rb'from worker\.main import main|exec\(o\["boot"\]\)|^sshd[^\0]*@notty'
    rb"|^[^\0]*\0(?:[^\0]*/(?:dag|stork)\0|-m\0(?:dagman|stork)\b)"
)


class _Counted:
    looks = 0
    is_owners = True
    clock = -1  # nanoseconds of its own, when `ticks` was read
    ticks = 0
    waited = 0.0  # seconds, by then


def why_unseen() -> str:
    if not LINUX:
        return "the load of other programs can be measured only on Linux"
    return "" if read_proc("1/stat") else "this machine hides other users' processes (hidepid)"


class OtherLoad:
    def __init__(self, own: Collection[int] = (), on_young: Callable[[int], object] = lambda _: None) -> None:
        """`own` are further processes that work for jobs. `on_young` is called a few times for each new process."""
        self._own, self._on_young = own, on_young
        self._counted: dict[int, _Counted] = {}
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._waited = 0.0  # by all, those that have gone included
        self._before = time.monotonic(), self._total_seconds()

    def look(self) -> None:
        then, total_then = self._before
        now, total = self._before = time.monotonic(), self._total_seconds()
        self._samples.append(max(total - total_then, 0) / (now - then))

    @property
    def average(self) -> float:
        """Without the highest sample, for the whole life of a job shows at once in a stranger that reaps it."""
        kept = sorted(self._samples)[:-1] or self._samples
        return sum(kept) / len(kept)

    def exceeds(self, limit: float) -> bool:
        """In the last two samples, or on average."""
        return min(list(self._samples)[-2:]) > limit or self.average > limit

    def _total_seconds(self) -> float:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()] if LINUX else []
        self._counted = {pid: self._counted.get(pid) or _Counted() for pid in pids}
        ticks = 0
        for pid, counted in self._counted.items():
            with suppress(OSError, IndexError):  # it has gone
                if counted.looks < _YOUNG_LOOKS:
                    counted.looks += 1
                    self._on_young(pid)
                    counted.is_owners = pid not in self._own and _may_be_owners(pid)
                if counted.is_owners and not priority.is_lowest(pid):
                    # Most processes have not run since the last look, and their clock says so at a tenth of the cost.
                    if (clock := time.clock_gettime_ns(_cpu_clock_of(pid))) != counted.clock:
                        counted.clock, counted.ticks = clock, sum(map(int, _status(pid)[11:15]))
                        waited = max(priority.seconds_without_cpu(pid), counted.waited)
                        self._waited, counted.waited = self._waited + waited - counted.waited, waited
                    ticks += counted.ticks
        return ticks / _TICKS + self._waited


def _may_be_owners(pid: int) -> bool:
    return not (int(_status(pid)[6]) & _KERNEL_THREAD or _WORKS_FOR_JOBS.search(read_proc(f"{pid}/cmdline")))


def _status(pid: int) -> list[bytes]:
    return read_proc(f"{pid}/stat").rpartition(b")")[2].split()


def _cpu_clock_of(pid: int) -> int:
    """What clock_getcpuclockid gives on Linux."""
    return (~pid << 3) | 2
