"""The steps of a task that may fail or take long: trying again through a shortage, helper processes and timers."""

from __future__ import annotations

import errno
import signal
import time
from typing import TYPE_CHECKING, Any, Callable

from ..protocol import CANNOT_START, OUTPUT_TRANSFER, Hold, Task
from ..reports import WaitingReport
from ..system import processes
from ..system.loop import GIVE_UP
from . import program
from .shortages import CannotRecord, advice_for

if TYPE_CHECKING:
    from ..system.loop import Timer
    from .runner import Runner

_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0  # for outputs, where each try may copy much


class TaskSteps:
    """How steps are run. `Execution` says which there are, and in what order."""

    task: Task
    _runner: Runner
    _executable: str
    # Most jobs never change these, and setting them for each would cost time.
    pid = 0  # of the program, while it runs
    has_run = False  # its program has been started
    _is_over = False  # its program has ended by itself, and will not be started again
    _verdict: Hold | tuple[str, str] | None = None  # why it is being stopped: a hold, or `how` and a reason
    _helper = 0  # the process that moves its files, while there is one
    _busy_since = 0.0  # when its latest process was started
    _timers: tuple[Timer, ...] = ()
    _retry: Timer | None = None
    _retry_seconds = _RETRY_SECONDS
    _waiting = False

    def _conclude(self) -> None:
        """Make the task's last report."""
        raise NotImplementedError

    def _is_last(self, step: Callable[[Any], None]) -> bool:
        """Whether no work is left by this step, so that an order to stop comes too late."""
        raise NotImplementedError

    def retry(self) -> None:
        """If it waits for a shortage to pass, try again now."""
        if self._retry and (again := self._retry.callback):
            self._retry.cancel()
            again()

    def _attempt(self, step: Callable[[], None], hold_code: int = CANNOT_START) -> None:
        try:
            step()
        except (Hold, OSError, ValueError) as error:
            self._failed(error, step, hold_code)
            return
        if self._waiting and self.pid:
            self._waiting = False
            self._runner.report(WaitingReport(time.time(), self.task.tag, ""))

    def _failed(self, error: Exception, step: Callable[[], None], hold_code: int) -> None:
        cause = _words(error)
        if isinstance(error, OSError) and may_pass(error) and not self._verdict:
            if error.errno == errno.ETXTBSY:
                cause = f"{error.filename or self._executable} is open for writing"
            elif error.errno == errno.EAGAIN:
                cause = f"the host allows no further process ({error.strerror})"
            if self._runner.shortages.wait(self, error):
                self._try_later(lambda: self._attempt(step, hold_code), cause)
                return
            cause += f", and that has not passed. {advice_for(error)}"
        if not isinstance(error, Hold):
            doing = "deliver the job's outputs" if hold_code == OUTPUT_TRANSFER else "run the job"
            error = Hold(hold_code, f"cannot {doing}: {cause}", getattr(error, "errno", 0))
        self._verdict = self._verdict or error
        self._conclude()

    def _try_later(self, again: Callable[[], None], cause: str) -> None:
        if not self._waiting:
            self._waiting = True
            self._runner.report(WaitingReport(time.time(), self.task.tag, f"{cause}; trying again"))
        self._retry = self._after(self._retry_seconds, again)
        if self._is_over:
            self._retry_seconds = min(1.5 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _aside(self, work: Callable[[], Any], then: Callable[[Any], None], hold_code: int) -> None:
        """Do slow work in a helper process."""
        stopped_before = bool(self._verdict)

        def again() -> None:
            self._helper = self._runner.loop.aside(work, done)
            self._busy_since = time.monotonic()
            self._runner.helping(self.task.tag, self._helper)

        def done(outcome: Any) -> None:
            helper, self._helper = self._helper, 0
            if isinstance(outcome, Exception):
                processes.send(-helper, signal.SIGKILL)
                self._failed(outcome, again, hold_code)
            elif self._verdict and not stopped_before and not self._is_last(then):
                self._conclude()
            else:
                self._verdict = self._verdict if stopped_before else None  # too late: the work is done
                self._attempt(lambda: then(outcome))

        self._attempt(again, hold_code)
        if stopped_before and self._helper:
            self._after(60, self._end_helper)

    def _end_helper(self) -> None:
        if self._helper:
            processes.send(self._helper, GIVE_UP)
            helper = self._helper
            self._after(2, lambda: processes.send(helper, signal.SIGKILL))

    def _after(self, seconds: float, callback: Callable[[], None]) -> Timer:
        timer = self._runner.loop.after(seconds, callback)
        self._timers = (*(kept for kept in self._timers if kept.callback), timer)
        return timer


def may_pass(error: OSError) -> bool:
    return error.errno in program.SHORTAGES or error.errno == errno.ETXTBSY or isinstance(error, CannotRecord)


def _words(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
