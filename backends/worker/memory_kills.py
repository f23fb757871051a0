"""Noticing that the kernel has killed a process of one of a pool's jobs for lack of memory.

The pool's control group counts such kills, but does not say whose process it was. The kernel picks the largest,
and a job's peak is that of its largest process, so a kill is laid on a job whose peak is large enough.
In doubt that is more than one job: a needless hold is better than a false success.
"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from .loop import Loop
from .machine import _control_groups, usable_memory_mib
from .processes import read_proc

_LOOK_SECONDS = 1.0
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on


class MemoryKills:
    def __init__(self, loop: Loop, root: str = "") -> None:
        self._loop = loop
        self._group, self._counter = _open_counter(root)
        self._count = self._read()
        self._unexplained: dict[int, int] = {}  # by number, the KiB that the victim's peak must be above
        self._certain_kib = usable_memory_mib(root) * 1024 // 2  # no two processes are this large at once
        self._is_watching = False

    def count(self) -> int:
        """The kills so far. Ask when a program starts."""
        count = self._read()
        if count > self._count:
            self._unexplained.update(dict.fromkeys(range(self._count, count), self._least_victim_kib()))
            self._count = count
        if self._counter is not None and not self._is_watching:
            self._is_watching = True
            self._loop.after(_LOOK_SECONDS, self._look)
        return self._count

    def may_have_hit(self, count_at_start: int, code: int, peak_kib: int) -> bool:
        """Whether a program that has just ended may have lost a process."""
        for number in range(count_at_start, self.count()):
            if number not in self._unexplained:
                continue
            if code in _KILLED or peak_kib > self._certain_kib:
                del self._unexplained[number]
                return True
            if peak_kib > self._unexplained[number]:
                self._unexplained[number] = peak_kib  # only a job with a larger process is a likelier victim
                return True
        return False

    def _look(self) -> None:
        self._is_watching = False
        if self._loop.children:
            self.count()

    def _read(self) -> int:
        with suppress(OSError, IndexError, ValueError):
            if self._counter is not None:
                return int(os.pread(self._counter, 4096, 0).partition(b"oom_kill ")[2].split()[0])
        return 0

    def _least_victim_kib(self) -> int:
        """Half of the largest survivor, which may have grown since. Every job's peak is at least the pool's own."""
        pids: list[str] = []
        with suppress(OSError), open(f"{self._group}/cgroup.procs", encoding="ascii") as file:
            pids = file.read().split()
        return max([_kib("self", b"VmHWM:") * 5 // 4, *(_kib(pid, b"VmRSS:") // 2 for pid in pids)])


def _open_counter(root: str) -> tuple[str, int | None]:
    for group in _control_groups("memory", root):
        for name in ("memory.events", "memory.oom_control"):  # in version 2, and in version 1
            with suppress(OSError):
                return group, os.open(f"{group}/{name}", os.O_RDONLY)
    return "", None


def _kib(pid: str, field: bytes) -> int:
    words = read_proc(f"{pid}/status").partition(field)[2].split()
    return int(words[0]) if words else 0
