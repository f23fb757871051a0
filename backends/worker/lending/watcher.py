"""The process that watches for the owner, at normal priority and in a session of its own.

When the owner comes it stops all that the pool has started, without asking whose it is, and then tells the pool,
which continues what should run on. It reads the borrower's conditions as lines of JSON, and writes `OwnerReading`s.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any, Mapping, NamedTuple

from ..protocol import LineSplitter, line
from ..system import processes
from ..system.loop import close_descriptors
from . import priority, suspension
from .keyboard import Keyboard
from .load import OtherLoad
from .observer import FIRST_LOOK_SECONDS, LOOK_SECONDS, Availability, OwnerObserver

REPEAT_SECONDS = 10.0  # after which it tells a reading although the availability is the same


class OwnerReading(NamedTuple):
    availability: Availability
    stopped_at: float = 0  # by the monotonic clock, while jobs must be suspended
    keyboard_idle: float | None = None
    load: float | None = None


def start(pool_name: str, borrowers: Mapping[str, Any]) -> tuple[int, int, int]:
    """Called by the pool. Returns the process id, a descriptor for conditions, and one for readings."""
    ends: list[int] = []
    try:
        ends += os.pipe()
        ends += os.pipe()
        pool, client, pid = os.getpid(), os.getppid(), os.fork()
    except OSError:
        for end in ends:
            os.close(end)
        raise
    if pid == 0:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            os.dup2(ends[0], 0)
            os.dup2(ends[3], 1)
            close_descriptors(3)  # a pool counts as alive for as long as anyone holds its socket
            _OwnerWatcher(pool, pool_name, client, borrowers).serve()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    os.close(ends[0])
    os.close(ends[3])
    os.set_blocking(ends[2], False)
    return pid, ends[1], ends[2]


class _OwnerWatcher:
    def __init__(self, pool: int, pool_name: str, client: int, borrowers: Mapping[str, Any]) -> None:
        self._pool, self._prefix = pool, f"{pool_name}-"
        self._borrowers = borrowers
        self._jobs = suspension.started_by(pool, pool_name)
        self._sessions = {pool}  # whose priority is still to be lowered
        for pid in suspension.families(self._jobs):  # an owner's file may have come while they ran
            priority.lower(pid)
        self._observer = OwnerObserver(Keyboard(), OtherLoad([client], self._lower_if_ours))
        self._lines = LineSplitter()
        self._told = OwnerReading(Availability())
        self._repeat_at = 0.0
        self._unsent = b""
        self._stopped: set[int] = set()  # when the owner last came

    def serve(self) -> None:
        os.set_blocking(1, False)  # a pool that does not read must not keep us from looking
        seconds = FIRST_LOOK_SECONDS
        while self._wait(seconds):
            self._sessions = {leader for leader in self._sessions if not priority.lower_session(leader)}
            self._look()
            seconds = LOOK_SECONDS
        self._end_jobs()

    def _wait(self, seconds: float) -> bool:
        """False if the pool has died."""
        until = time.monotonic() + seconds
        while select.select([0], [], [], max(until - time.monotonic(), 0))[0]:
            if not (data := os.read(0, 1 << 16)):
                return False
            for (borrowers,) in self._lines.feed(data):
                self._borrowers = borrowers
        return True

    def _look(self) -> None:
        observer = self._observer
        availability = observer.look(self._borrowers)
        stopped_at = self._told.stopped_at if availability.must_suspend else 0
        if availability.must_suspend and not stopped_at:
            stopped_at = time.monotonic()
            self._stopped = suspension.stop(self._jobs)
        if availability != self._told.availability or (
            time.monotonic() >= self._repeat_at and not self._unsent
        ):
            self._told = OwnerReading(availability, stopped_at, observer.keyboard_idle, observer.load)
            self._unsent += line(self._told)
            self._repeat_at = time.monotonic() + REPEAT_SECONDS
        if self._unsent:
            with suppress(BlockingIOError, BrokenPipeError):
                self._unsent = self._unsent[os.write(1, self._unsent) :]

    def _lower_if_ours(self, pid: int) -> None:
        """For a job's process that has not inherited the pool's priority, or has left its session."""
        is_leader = os.getsid(pid) == pid
        if (is_leader or not priority.is_lowest(pid)) and self._is_ours(processes.mark_of(pid) or ""):
            priority.lower(pid)
            self._sessions.update([pid] if is_leader else [])

    def _is_ours(self, mark: str) -> bool:
        return mark.startswith(self._prefix)

    def _end_jobs(self) -> None:
        """The jobs of a dead pool are lost, and nobody else would make them give way, or continue them."""
        processes.kill_families(lambda table: suspension.marked(table, self._is_ours), timeout=0)
        suspension.resume(
            lambda table: [*self._stopped, *(each.pid for each in table if each.session == self._pool)],
            but=set(),
        )
