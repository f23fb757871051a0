"""Time limits that measure the job, and not how late the worker looks at it: the worker may be suspended."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress
from typing import Callable

from ..protocol import EXECUTE_DURATION, JOB_DURATION, Hold, Shape
from ..system.loop import Loop, Timer
from ..system.processes import LINUX
from .shortages import has_descriptors

_STEPS = 100
_PIDFD_OPEN = 434  # Linux 5.3
_LONGEST_SECONDS = 1 << 30


class Limits:
    """The two limits of one job. The loop reaps before it calls a timer, so `stop` finds no job that has ended."""

    def __init__(
        self, loop: Loop, shape: Shape, busy_since: Callable[[], float | None], stop: Callable[[Hold], None]
    ) -> None:
        """`busy_since` says when the job's present process was started, if it has one."""
        self._loop = loop
        self._shape = shape
        self._stop = stop
        self._job: _JobTimer | None = None
        self._program: Timer | None = None
        self._pid = 0  # of the program, while it runs
        self._program_seconds = 0.0  # what was left of `execute_seconds` when it started or was paused
        self._deadline: tuple[_Deadline, int] | None = None  # with the hold code of the nearer limit
        if shape.job_seconds:
            self._job = _JobTimer(loop, shape.job_seconds, busy_since, lambda: stop(self._hold(JOB_DURATION)))

    def program_started(self, pid: int) -> None:
        self._pid, self._program_seconds = pid, self._shape.execute_seconds or 0
        self._watch_program()

    def pause(self, since: float) -> None:
        """The job has stood still since that time of the monotonic clock."""
        if self._job:
            self._job.pause(since)
        if self._program:
            self._program_seconds = self._program.due - since
        self._unwatch_program()

    def resume(self) -> None:
        if self._job:
            self._job.arm()
        if self._pid:
            self._watch_program()

    def _watch_program(self) -> None:
        limits = [(self._job.seconds_left(), JOB_DURATION)] if self._job else []
        if self._shape.execute_seconds:
            seconds = self._program_seconds
            limits.append((seconds, EXECUTE_DURATION))
            self._program = self._loop.after(seconds, lambda: self._stop(self._hold(EXECUTE_DURATION)))
        if has_descriptors(_Deadline.DESCRIPTORS):
            seconds, code = min(limits)
            self._deadline = _Deadline(self._pid, seconds), code

    def program_ended(self) -> Hold | None:
        """The hold for a program that ran over while the worker was not looking."""
        self._pid = 0
        return self._unwatch_program()

    def _unwatch_program(self) -> Hold | None:
        if self._program:
            self._program.cancel()
        deadline, self._deadline = self._deadline, None
        return self._hold(deadline[1]) if deadline and deadline[0].was_missed() else None

    def close(self) -> None:
        if self._job:
            self._job.cancel()

    def _hold(self, code: int) -> Hold:
        if code == JOB_DURATION:
            limit = f"allowed_job_duration of {self._shape.job_seconds:g} s"
        else:
            limit = f"allowed_execute_duration of {self._shape.execute_seconds:g} s"
        return Hold(code, f"the job ran for longer than its {limit}. Raise the limit.")


class _JobTimer:
    """For `allowed_job_duration`. It counts only the time in which a process of the job is known to have run."""

    def __init__(
        self, loop: Loop, seconds: float, busy_since: Callable[[], float | None], expired: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._left = seconds
        self._longest_step = max(seconds / _STEPS, 0.01)
        self._busy_since = busy_since
        self._expired = expired
        self.arm()

    def seconds_left(self) -> float:
        return self._left - self._step + max(0, self._timer.due - time.monotonic())

    def cancel(self) -> None:
        self._timer.cancel()

    def pause(self, since: float) -> None:
        self._left = self.seconds_left() + time.monotonic() - since
        self.cancel()

    def arm(self) -> None:
        self._step = min(self._left, self._longest_step)
        self._timer = self._loop.after(self._step, self._tick)

    def _tick(self) -> None:
        since = self._busy_since()
        if since is not None:
            self._left -= self._step + time.monotonic() - max(self._timer.due, since)
        if self._left > 0:
            self.arm()
        else:
            self._expired()


class _Deadline:
    """Tells afterwards which came first, a process's exit or its deadline.

    The kernel keeps no time of exit, but an epoll lists its descriptors in the order in which they became ready.
    Where that cannot be had, a process that is found dead counts as having ended in time.
    """

    DESCRIPTORS = 3

    def __init__(self, pid: int, seconds: float) -> None:
        self._descriptors: list[int] = []
        self._epoll = None
        if not LINUX:
            return
        with suppress(ImportError, OSError):
            import ctypes

            libc = ctypes.CDLL(None)
            made = libc.syscall(_PIDFD_OPEN, pid, 0), libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
            self._descriptors = [descriptor for descriptor in made if descriptor >= 0]
            if len(self._descriptors) == 2:
                self._epoll = select.epoll()
                for descriptor in self._descriptors:
                    self._epoll.register(descriptor, select.EPOLLIN)
                whole, part = divmod(min(max(seconds, 0.001), _LONGEST_SECONDS), 1)
                once = (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))  # a struct itimerspec
                libc.timerfd_settime(made[1], 0, once, None)

    def was_missed(self) -> bool:
        """Ask once, after the exit."""
        ready = self._epoll.poll(0) if self._epoll else []
        is_late = len(ready) == 2 and ready[0][0] == self._descriptors[1]
        if self._epoll:
            self._epoll.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        return is_late
