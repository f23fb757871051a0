"""Which programs had exited before the batch system began to end their allocation.

A pool that was busy, or had no CPU, learns of an exit and of the system's signal at once, and that signal can make a
script exit with 0. But Slurm writes to the job's log before it signals any process, and epoll lists descriptors in
the order in which they became ready, whether or not anyone was looking. So the kernel keeps the order for us.
"""

from __future__ import annotations

import os
import select
from contextlib import suppress
from itertools import takewhile

from ..system.processes import LINUX, libc

_PIDFD_OPEN = 434  # the system call, since Linux 5.3; os.pidfd_open needs Python 3.9
_IN_MODIFY = 2


class ExitOrder:
    """Where the host cannot tell, no program is known to have been early."""

    def __init__(self, log: str) -> None:
        self._exits: dict[str, int] = {}  # by tag
        self._log = libc().inotify_init1(os.O_CLOEXEC) if LINUX and libc() else -1
        if self._log >= 0:
            libc().inotify_add_watch(self._log, os.fsencode(log), _IN_MODIFY)
            self._events = select.epoll()
            self._events.register(self._log, select.EPOLLIN)

    def watch(self, tag: str, pid: int) -> None:
        if self._log >= 0 and (descriptor := libc().syscall(_PIDFD_OPEN, pid, 0)) >= 0:
            self._exits[tag] = descriptor
            with suppress(OSError):
                self._events.register(descriptor, select.EPOLLIN)

    def forget(self, tag: str) -> None:
        if tag in self._exits:
            descriptor = self._exits.pop(tag)
            with suppress(OSError):
                self._events.unregister(descriptor)  # closing would not do while a helper process has a copy
            os.close(descriptor)

    def before_log_grew(self) -> set[str]:
        """The tags of those programs, or none if it has not. Ask only once, since looking may change the order."""
        ready = [each for each, _ in self._events.poll(0, len(self._exits) + 1)] if self._exits else []
        early = set(takewhile(lambda each: each != self._log, ready)) if self._log in ready else set()
        return {tag for tag, descriptor in self._exits.items() if descriptor in early}
