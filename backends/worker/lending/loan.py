"""What a pool does about its machine's owner: it bars, suspends, resumes and vacates its jobs."""

from __future__ import annotations

import math
import os
import signal
import time
from contextlib import suppress
from typing import Collection, Protocol

from ..job.execution import Execution
from ..protocol import Config, LineSplitter, line
from ..reports import NOT_FREE, LendingReport, Report, SuspendedReport, WaitingReport
from ..system import processes
from ..system.loop import Loop, Timer, read_available
from . import priority, suspension, watcher
from .conditions import machine_attributes
from .observer import LOOK_SECONDS, Availability
from .owner_files import OwnerFiles
from .watcher import OwnerReading

# Where nobody states `vacate_after`. A job of the local pool has nowhere to go, and would only lose its work.
_GUEST_VACATE_SECONDS = 600.0
_RESTART_SECONDS = 1.0
_LEAST_MORE_GRACE_SECONDS = 1.0
_LONGEST_GRACE_SECONDS = 600.0


class LentPool(Protocol):
    name: str
    config: Config
    loop: Loop

    @property
    def executions(self) -> Collection[Execution]: ...

    def report(self, report: Report) -> None: ...

    def bar_jobs(self, reason: str, are_suspended: bool = False) -> None: ...

    def vacate(self, tags: list[str], reason: str) -> None: ...


class Loan:
    """It waits for an owner's file, unless the borrower has stated conditions."""

    def __init__(self, pool: LentPool) -> None:
        self._pool = pool
        self._owner_files = OwnerFiles()
        self._is_lent = False
        self._watcher = self._conditions = self._readings = 0  # its id and its two pipes
        self._reading: OwnerReading | None = None
        self._timer: Timer | None = None  # for the next look for an owner's file, or the next watcher
        self._vacate: Timer | None = None
        self._suspended: dict[Execution, float] = {}  # since when, by the monotonic clock
        self._seconds_suspended: dict[Execution, float] = {}  # before that
        self._starved: dict[Execution, tuple[float, dict[int, float]]] = {}  # see `more_grace`
        self._just_told: list[Execution] = []  # to stop, in this turn
        self._must_signal = False

    def configure(self) -> None:
        """The pool has a new configuration, and perhaps a new client."""
        if self._watcher:
            with suppress(OSError):
                os.write(self._conditions, line([self._pool.config.lend or {}]))
        elif not self._is_lent:
            self._look_for_conditions()

    def tell_state(self) -> None:
        """The manager of a local pool has no host to choose, and needs to hear only of faults."""
        if self._reading:
            (reason, _, is_fault, _), _, keyboard_idle, load = self._reading
            if is_fault or self._pool.config.is_guest:
                self._pool.report(LendingReport(time.time(), "", reason, is_fault, keyboard_idle, load))

    def machine_ad(self, text: str) -> str:
        if not self._reading:
            return text
        attributes = machine_attributes("Claimed", self._reading.keyboard_idle, self._reading.load)
        kept = (row for row in text.splitlines(keepends=True) if row.partition(" ")[0] not in attributes)
        return "".join((*kept, *(f"{name} = {value}\n" for name, value in attributes.items())))

    def stopping(self, execution: Execution) -> None:
        if self._is_lent:
            self._just_told.append(execution)
            self._end_suspension(execution)

    def grace_allowed(self, seconds: float) -> float:
        """A job is not suspended in its grace period, so the length of that cannot be left to a borrower."""
        return (
            min(seconds, _LONGEST_GRACE_SECONDS) if self._is_lent and self._pool.config.is_guest else seconds
        )

    def more_grace(self, execution: Execution) -> float:
        """Beside a busy owner a job gets no CPU with which to save its work, so that time is made up for."""
        if execution not in self._starved:
            return 0
        began, before = self._starved[execution]
        after = _seconds_without_cpu([execution])
        self._starved[execution] = began, after
        seconds = max((waited - before.get(pid, 0) for pid, waited in after.items()), default=0)
        seconds = min(seconds, began + _LONGEST_GRACE_SECONDS - time.monotonic())
        return seconds if seconds >= _LEAST_MORE_GRACE_SECONDS else 0

    def concluding(self, execution: Execution) -> None:
        self._end_suspension(execution)
        self._must_signal |= self._is_owner_there  # see `_orphans_stand_still`
        self._seconds_suspended.pop(execution, None)
        self._starved.pop(execution, None)
        if execution in self._just_told:
            self._just_told.remove(execution)

    def end_turn(self) -> None:
        """Called after each turn of the pool's loop, so that many changes share one search of the processes."""
        if told := self._just_told:
            self._just_told = []
            self._starved.update(dict.fromkeys(told, (time.monotonic(), _seconds_without_cpu(told))))
        if self._must_signal:
            self._must_signal = False
            suspended = [execution for execution in self._suspended if execution.may_be_suspended]
            stopped = suspension.stop(_roots(suspended)) if suspended else set()
            if self._orphans_stand_still():
                stopped |= suspension.stop(suspension.adopted_by(os.getpid(), self._pool.loop.children))
            suspension.resume(suspension.started_by(os.getpid(), self._pool.name), but=stopped)

    @property
    def _is_owner_there(self) -> bool:
        return bool(self._reading and self._reading.stopped_at)

    def _orphans_stand_still(self) -> bool:
        """A daemon that has left its parent, its group and its variables cannot be told to be any one job's. So it
        stands still when all jobs do: one that is being stopped may need it to save its work. In a local pool it may
        be a script's, and scripts run on."""
        is_due = self._pool.config.is_guest and self._is_owner_there
        return is_due and all(execution.may_be_suspended for execution in self._pool.executions)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._reading = None  # nobody would continue what stayed stopped
        if self._watcher:
            self._pool.loop.children[self._watcher] = lambda *_: self._take_last_signals()
            self._pool.loop.unwatch(self._readings)
            processes.send(self._watcher, signal.SIGKILL)
        elif self._is_lent:
            self._take_last_signals()

    def _take_last_signals(self) -> None:
        """The watcher may just have stopped a helper of the pool, or what a script has left running."""
        self._must_signal = True
        self.end_turn()

    # The watcher

    def _look_for_conditions(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pool.config.lend is None and not self._owner_files.read():
            self._timer = self._pool.loop.after(LOOK_SECONDS, self._look_for_conditions)
            return
        self._is_lent = True
        self._pool.bar_jobs("the machine is lent, and we look whether it is free")
        self._start_watcher()
        priority.lower(os.getpid())

    def _start_watcher(self) -> None:
        loop, lines = self._pool.loop, LineSplitter()

        def read() -> None:
            for availability, *rest in lines.feed(read_available(self._readings)) if self._watcher else ():
                self._take(OwnerReading(Availability(*availability), *rest))

        def exited(*_: object) -> None:
            self._watcher = 0
            loop.unwatch(self._readings)
            os.close(self._readings)
            os.close(self._conditions)
            self._do_without_watcher("it has ended")

        try:
            started = watcher.start(self._pool.name, self._pool.config.lend or {})
        except OSError as error:
            self._do_without_watcher(str(error.strerror))
            return
        self._watcher, self._conditions, self._readings = started
        loop.children[self._watcher] = exited
        loop.watch(self._readings, read)

    def _do_without_watcher(self, cause: str) -> None:
        self._timer = self._pool.loop.after(_RESTART_SECONDS, self._start_watcher)
        known = self._reading.availability if self._reading else Availability()
        reason = f"no process watches for its owner: {cause}"
        self._take(OwnerReading(known._replace(reason=reason, must_suspend=True), time.monotonic()))

    # The jobs

    def _take(self, reading: OwnerReading) -> None:
        before, self._reading = self._reading or OwnerReading(Availability(reason="?")), reading
        reason = reading.availability.reason
        self._must_signal |= reading.stopped_at != before.stopped_at
        self._pool.loop.reap()  # a job that was over before it was stopped keeps its result
        for execution in list(self._pool.executions):
            if reading.stopped_at and execution.may_be_suspended and execution not in self._suspended:
                self._suspend(execution, reading.stopped_at, reason)
            elif not reading.stopped_at and execution in self._suspended:
                self._end_suspension(execution)
                execution.resume()
        self._vacate_when_due()
        is_changed = reading.availability != before.availability
        if is_changed or self._pool.config.is_guest:
            self.tell_state()
        if is_changed:
            self._pool.bar_jobs(reason and NOT_FREE + reason, are_suspended=bool(reading.stopped_at))

    def _suspend(self, execution: Execution, since: float, reason: str) -> None:
        self._suspended[execution] = since
        execution.suspend(since)
        self._tell(execution, time.time() - (time.monotonic() - since), NOT_FREE + reason)

    def _end_suspension(self, execution: Execution) -> None:
        if since := self._suspended.pop(execution, 0):
            self._must_signal = True
            if execution.has_run:
                seconds = self._seconds_suspended.get(execution, 0) + max(time.monotonic() - since, 0.001)
                self._seconds_suspended[execution] = round(seconds, 3)
            self._tell(execution, time.time(), "")

    def _tell(self, execution: Execution, when: float, reason: str) -> None:
        if execution in self._pool.executions:
            tag, seconds = execution.task.tag, self._seconds_suspended.get(execution, 0)
            self._pool.report(
                SuspendedReport(when, tag, reason, seconds)
                if execution.has_run
                else WaitingReport(when, tag, reason)
            )

    def _vacate_when_due(self) -> None:
        if self._vacate:
            self._vacate.cancel()
        waiting = {each.task.tag: since for each, since in self._suspended.items() if each.may_be_suspended}
        if not (waiting and self._reading):
            return
        reason, _, _, seconds = self._reading.availability
        if seconds is None:
            seconds = _GUEST_VACATE_SECONDS if self._pool.config.is_guest else math.inf
        left = min(waiting.values()) + seconds - time.monotonic()
        if left <= 0:
            self._pool.vacate(list(waiting), f"it made way for the machine's owner: {reason}")
        elif left < math.inf:
            self._vacate = self._pool.loop.after(left, self._vacate_when_due)


def _seconds_without_cpu(executions: Collection[Execution]) -> dict[int, float]:
    return {pid: priority.seconds_without_cpu(pid) for pid in suspension.families(_roots(executions))}


def _roots(executions: Collection[Execution]) -> suspension.Roots:
    groups = [group for execution in executions for group in execution.process_groups]
    marks = {execution.mark for execution in executions}
    return lambda table: [*groups, *suspension.marked(table, marks.__contains__)]
