"""Jobs that wait because the host is out of something: how many may, and for how long."""

from __future__ import annotations

import errno
import os
import resource
import time
from contextlib import suppress
from typing import Protocol

from ..protocol import SHORTAGES, Task

BUSY_FILE_SECONDS = 30.0  # for a program that is open for writing
IDLE_SECONDS = 30.0  # for descriptors, processes, memory or scratch space, with no job left to free any
FINISHED_SECONDS = 600.0  # the same, for a job that has run and would lose its outputs
FULL_DISK_SECONDS = 86400.0  # for the disk that takes the results, where only a person can make room

_MOST_UNSTARTED = 16  # the others stay in the queue, where they cost nothing
_SPARE_DESCRIPTORS = 16  # for a new client, the records, and ending jobs
_ADVICE = {
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.EAGAIN: "End some of your processes, or raise `ulimit -u`.",
    errno.ENOMEM: "Free some memory on the host.",
    errno.ENFILE: "End some programs on the host.",
    errno.ETXTBSY: "End the program that is writing it.",
}


class ScratchFull(OSError):
    """There is no room for a scratch folder."""


class CannotRecord(OSError):
    """The pool cannot write its records, and so may not start a process. It is never the job's fault."""


class RetryableTask(Protocol):
    task: Task
    has_run: bool

    def retry(self) -> None: ...


class Shortages:
    def __init__(self) -> None:
        self._under_way: set[RetryableTask] = set()  # but no services, which end only after the rest
        self._waiting: dict[RetryableTask, float] = {}  # since when, oldest first
        self._stuck_since: float | None = None  # since when no job has started or ended
        self._may_have_eased = False

    @property
    def admits_more(self) -> bool:
        return not self._waiting or sum(not one.has_run for one in self._waiting) < _MOST_UNSTARTED

    def began(self, execution: RetryableTask) -> None:
        if not execution.task.shape.is_service:
            self._under_way.add(execution)

    def wait(self, execution: RetryableTask, error: OSError) -> bool:
        """Note that it waits for this error to pass. False once that has taken too long."""
        now = time.monotonic()
        waited = now - self._waiting.setdefault(execution, now)
        if error.errno == errno.ETXTBSY:
            return waited < BUSY_FILE_SECONDS
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, ScratchFull):
            return waited < FULL_DISK_SECONDS
        self._stuck_since = self._stuck_since or now
        if any(one not in self._waiting for one in self._under_way):
            return True
        if execution.has_run:
            return min(waited, now - self._stuck_since) < FINISHED_SECONDS
        return now - self._stuck_since < IDLE_SECONDS

    def started(self, execution: RetryableTask) -> None:
        self._waiting.pop(execution, None)
        self._stuck_since = None

    def finished(self, execution: RetryableTask) -> None:
        self._under_way.discard(execution)
        self._waiting.pop(execution, None)
        if execution.has_run:
            self._stuck_since = None
            self._may_have_eased = bool(self._waiting)

    def retry_if_eased(self) -> None:
        """What a job has freed goes to those that have waited longest, ahead of the queue."""
        if self._may_have_eased:
            self._may_have_eased = False
            for execution in [one for one in self._waiting if not one.has_run]:
                execution.retry()
                if execution in self._waiting:
                    break


def may_pass(error: OSError) -> bool:
    return error.errno in SHORTAGES or error.errno == errno.ETXTBSY or isinstance(error, CannotRecord)


def cause_of(error: Exception, executable: str) -> str:
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    if error.errno == errno.ETXTBSY:
        return f"{error.filename or executable} is open for writing"
    if error.errno == errno.EAGAIN:
        return f"the host allows no further process ({error.strerror})"
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror


def advice_for(error: OSError) -> str:
    if isinstance(error, ScratchFull):
        return "Make room, or set `scratch` in dagman.toml to another disk."
    if isinstance(error, CannotRecord):
        return "Check the disk that holds the run's folder."
    return _ADVICE.get(error.errno or 0, "Make room there.")


def has_descriptors(count: int) -> bool:
    """Whether this many more may be kept open. The limit is raised only when needed, because jobs inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or _are_free(count, soft - min(_SPARE_DESCRIPTORS, soft // 4)):
        return True
    raised = 4 * soft if hard == resource.RLIM_INFINITY else min(4 * soft, hard)
    with suppress(ValueError, OSError):
        if raised > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return has_descriptors(count)
    return False


def _are_free(count: int, below: int) -> bool:
    """A new descriptor gets the lowest free number."""
    copies: list[int] = []
    with suppress(OSError):
        while len(copies) < count:
            copies.append(os.dup(0))
    for copy in copies:
        os.close(copy)
    return len(copies) == count and copies[-1] < below
