"""When somebody last typed at a terminal. Input moves a terminal's time of access, and output does not."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress

from ..system.processes import LINUX, read_proc
from . import priority

# Linux moves that time once in each such span, so that it does not give away the length of a password.
_SPAN_SECONDS = 8
_PTY_MAJOR = 136


class Terminals:
    def __init__(self, root: str = "") -> None:
        self._folder = f"{root}/dev/pts"
        self._consoles = glob.glob(f"{root}/dev/tty[0-9]*")
        self._is_of_a_job: dict[tuple[str, int], bool] = {}  # by name and time of creation
        self._latest = 0.0  # which outlasts its terminal

    def last_input(self, now: float) -> float:
        """At the latest. Opening a new terminal counts too. Raises OSError if they cannot be listed."""
        for accessed in (*self._console_times(), *self._pty_times()):
            self._latest = max(self._latest, (accessed // _SPAN_SECONDS + 1) * _SPAN_SECONDS)
        self._latest = min(self._latest, now + _SPAN_SECONDS)  # the clock may have been set back
        return min(self._latest, now)

    def _console_times(self) -> list[float]:
        """A console exists from the machine's start, which is nobody's input."""
        statuses = filter(None, map(_status, self._consoles))
        return [status.st_atime for status in statuses if status.st_atime > status.st_ctime]

    def _pty_times(self) -> list[float]:
        found = self._ptys()
        if found.keys() - self._is_of_a_job.keys():
            of_jobs = _ptys_of_jobs()
            still_there = found.keys() & self._ptys().keys()  # a job may have closed its own meanwhile
            self._is_of_a_job = {key: self._is_of_a_job.get(key, key[0] in of_jobs) for key in still_there}
        return [accessed for key, accessed in found.items() if not self._is_of_a_job.get(key, True)]

    def _ptys(self) -> dict[tuple[str, int], float]:
        statuses = {
            name: _status(f"{self._folder}/{name}") for name in os.listdir(self._folder) if name.isdigit()
        }
        return {(name, status.st_ctime_ns): status.st_atime for name, status in statuses.items() if status}


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.stat(path)
    return None


def _ptys_of_jobs() -> set[str]:
    """Those that a job has opened. Of another user's jobs we can see only those whose session they lead."""
    names: set[str] = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if LINUX else ()):
        if not priority.is_lowest(int(pid)):
            continue
        with suppress(OSError, ValueError):
            session, device = map(int, read_proc(f"{pid}/stat").rpartition(b")")[2].split()[3:5])
            if session == int(pid) and os.major(device) == _PTY_MAJOR:
                names.add(str(os.minor(device)))
            for descriptor in os.listdir(f"/proc/{pid}/fdinfo"):
                if index := re.search(rb"^tty-index:\s*(\d+)", read_proc(f"{pid}/fdinfo/{descriptor}"), re.M):
                    names.add(index[1].decode())
    return names
