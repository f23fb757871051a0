"""Noticing that the kernel has killed a process of one of a pool's jobs for lack of memory.

The pool's control group counts such kills, but does not say whose process it was. A job in which no process ended
around that time is not the victim. Of the others, a kill is laid on one whose peak is large enough: the kernel picks
the largest process, and a job's peak is that of its largest.
In doubt that is more than one job: a needless hold is better than a false success.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import NamedTuple

from ..system.kill_counter import kills_in
from ..system.loop import Loop
from ..system.machine import control_groups, usable_memory_mib
from ..system.processes import children_of, read_proc, read_text

_LOOK_SECONDS = 1.0
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on
_LOOK_SHARE = 0.002  # of a core, at most: many jobs are looked at less often
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_DYING_FLAGS = 0x4 | 0x400  # PF_EXITING and PF_SIGNALED, in /proc/PID/stat


class ProcessSnapshot(NamedTuple):
    """The processes of one job at one time."""

    pids: frozenset[int] = frozenset()
    reaped_faults: int = 0  # the page faults of the processes that they have waited for, which grow with each
    has_dying: bool = False

    def lost_none_since(self, earlier: ProcessSnapshot) -> bool:
        return (
            not self.has_dying and self.pids >= earlier.pids and self.reaped_faults == earlier.reaped_faults
        )


def snapshot_of(root: int) -> ProcessSnapshot:
    pids, faults, has_dying = [root], 0, False
    for pid in pids:
        fields = read_proc(f"{pid}/stat").rpartition(b")")[2].split()
        if not fields or int(fields[6]) & _DYING_FLAGS or int(fields[28]) >> (signal.SIGKILL - 1) & 1:
            has_dying = True
        else:
            faults += int(fields[8]) + int(fields[10])
            pids += children_of(pid)
    return ProcessSnapshot(frozenset(pids), faults, has_dying)


class MemoryKills:
    def __init__(self, loop: Loop, root: str = "") -> None:
        self._loop = loop
        self._group, self._counter = _open_counter(root)
        self._count = self._read()
        self._unexplained: dict[int, int] = {}  # by number, the KiB that the victim's peak must be above
        self._certain_kib = usable_memory_mib(root) * 1024 // 2  # no two processes are this large at once
        self._is_watching = False
        self._look_seconds = _LOOK_SECONDS
        self._snapshots: dict[int, ProcessSnapshot] = {}  # by a program's pid; older than any uncounted kill
        self._spared: dict[int, set[int]] = {}  # by the same, the kills that cannot have hit it

    def count(self) -> int:
        """The kills so far. Ask when a program starts."""
        count = self._read()
        if count > self._count:
            self._unexplained.update(dict.fromkeys(range(self._count, count), self._least_victim_kib()))
            for pid in (*self._loop.children, *self._loop.grandchildren) if _LISTS_CHILDREN else ():
                # Twice, since a process may be waited for between the looks at its parent and at it.
                if all(
                    snapshot_of(pid).lost_none_since(self._snapshots.get(pid, ProcessSnapshot()))
                    for _ in range(2)
                ):
                    self._spared.setdefault(pid, set()).update(range(self._count, count))
            self._count = count
        if self._counter is not None and not self._is_watching:
            self._is_watching = True
            self._loop.after(self._look_seconds, self._look)
        return self._count

    def may_have_hit(self, count_at_start: int, code: int, peak_kib: int, pid: int = 0) -> bool:
        """Whether a program that has just ended may have lost a process."""
        self._snapshots.pop(pid, None)
        spared = self._spared.pop(pid, ())
        for number in range(count_at_start, self.count()):
            if number not in self._unexplained or number in spared:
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
            began = time.process_time()
            snapshots = {pid: snapshot_of(pid) for pid in (*self._loop.children, *self._loop.grandchildren)}
            self._look_seconds = max(_LOOK_SECONDS, (time.process_time() - began) / _LOOK_SHARE)
            self.count()  # after them, so that none holds the traces of a kill that is yet to be counted
            self._snapshots = snapshots

    def _read(self) -> int:
        if self._counter is None:
            return 0
        try:
            return kills_in(os.pread(self._counter, 4096, 0).decode()) or 0
        except OSError:
            return 0

    def _least_victim_kib(self) -> int:
        """Half of the largest survivor, which may have grown since. Every job's peak is at least the pool's own."""
        pids = read_text(f"{self._group}/cgroup.procs").split()
        return max([_kib("self", b"VmHWM:") * 5 // 4, *(_kib(pid, b"VmRSS:") // 2 for pid in pids)])


def _open_counter(root: str) -> tuple[str, int | None]:
    for group in control_groups("memory", root):
        for name in ("memory.events", "memory.oom_control"):  # in version 2, and in version 1
            with suppress(OSError):
                return group, os.open(f"{group}/{name}", os.O_RDONLY)
    return "", None


def _kib(pid: str, field: bytes) -> int:
    words = read_proc(f"{pid}/status").partition(field)[2].split()
    return int(words[0]) if words else 0
