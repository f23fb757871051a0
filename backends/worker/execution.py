"""The life of one task: files in, the program (again after each checkpoint), files out, one last report."""

from __future__ import annotations

import errno
import os
import signal
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence

from . import containers, hooks, processes, program
from .containers import Command, Container
from .loop import GIVE_UP
from .scratch import Scratch, Tail, end_of_file, last_lines
from .task import (
    BAD_CONTAINER,
    CANNOT_START,
    EXECUTE_DURATION,
    INPUT_TRANSFER,
    JOB_DURATION,
    OUTPUT_TRANSFER,
    Hold,
    Hook,
    Task,
)

if TYPE_CHECKING:
    from resource import struct_rusage

    from .loop import Timer
    from .runner import Runner
    from .transfer import Sandbox

_RETRY_SECONDS = 1.0
_GRACE_POLL_SECONDS = 0.05
_MARK = processes.MARK.encode()
_MAXRSS_PER_KIB = 1 if processes.LINUX else 1024


class Execution:
    # Most jobs never change these, and setting them for each would cost time.
    pid = 0  # of the program, while it runs
    peak_memory_kib = 0
    is_metered = False
    scratch: Scratch | None = None
    tail: Tail | None = None
    _helper = 0  # the process that moves its files, while there is one
    _sandbox: Sandbox | None = None
    _container: Container | None = None
    _before: Any = None  # what the sandbox held at the start
    _verdict: Hold | tuple[str, str] | None = None  # why it is being stopped: a hold, or `how` and a reason
    _timers: tuple[Timer, ...] = ()
    _run_limit: Timer | None = None
    _hooks_run: tuple[str, ...] = ()
    _announced = _appending = _waiting = _grace_is_over = False
    _cpu_seconds = 0.0
    _moved = 0
    _code = 0

    def __init__(self, runner: Runner, task: Task, gpus: Sequence[str]) -> None:
        self._runner = runner
        self.task = task
        self.mark = f"{runner.name}-{task.tag}"
        self._shape = task.shape
        self._gpus = gpus
        self._executable = task.shape.executable
        self._streams = task.input, task.output, task.error

    def start(self) -> None:
        self._attempt(self._prepare)

    def stop(self, verdict: Hold | tuple[str, str]) -> None:
        """Send the job's kill signal, and KILL after the grace period. The first verdict stands."""
        if self._verdict:
            return
        self._verdict = verdict
        if self.pid:
            grace = self._shape.kill_grace_seconds
            processes.send(-self.pid, self._shape.kill_signal)
            processes.send(-self.pid, signal.SIGCONT)
            self._after(self._runner.config.kill_grace if grace is None else grace, self.kill)
        elif self._helper:
            self._end_helper()
        else:
            self._conclude()

    def kill(self) -> None:
        self._grace_is_over = True
        if self.pid:
            processes.send(self.pid, signal.SIGKILL)  # the rest go as its leftovers

    # Before the program

    def _prepare(self) -> None:
        shape, runner = self._shape, self._runner
        if shape.image:
            self._container = Container(shape, self.mark)
        if shape.universe != "script":
            self.scratch = self.scratch or runner.lend_scratch()
            self.scratch.write_ads(self.task.job_ad, shape.machine_ad)
        if shape.job_seconds:
            self._limit(shape.job_seconds, JOB_DURATION, "allowed_job_duration")
        if shape.sandbox:
            self._move(self._open_sandbox().fill, self._filled, INPUT_TRANSFER)
        elif shape.image and shape.transfer_executable and self._is_hidden_from_container():
            self._run_a_copy()
        else:
            self._attempt(self._spawn)

    def _is_hidden_from_container(self) -> bool:
        path = self._executable
        visible = os.path.realpath(path).startswith(os.path.join(self._shape.folder, ""))
        return os.path.isfile(path) and (not visible or program.lacks_run_bit(path))

    def _open_sandbox(self) -> Sandbox:
        from .transfer import Sandbox

        assert self.scratch
        self._sandbox = Sandbox(self.task, self.scratch.path, self._runner.config.python)
        return self._sandbox

    def _filled(self, result: dict[str, Any]) -> None:
        assert self._sandbox
        self._before, self._moved, self._appending = result["before"], result["moved"], result["resumed"]
        self._streams = self._sandbox.streams()
        if self._shape.transfer_executable and self._executable:
            self._executable = self._sandbox.executable
        self._attempt(self._spawn)

    def _run_a_copy(self) -> None:
        sandbox = self._open_sandbox()

        def copied(_: None) -> None:
            self._executable = sandbox.executable
            self._attempt(self._spawn)

        self._aside(sandbox.fetch_executable, copied, CANNOT_START)

    # The program

    def _spawn(self, interpreter: Sequence[str] = ()) -> None:
        shape, runner = self._shape, self._runner
        if shape.pre and "Pre" not in self._hooks_run:
            self._run_hook(Hook(*shape.pre), self._spawn)
            return
        folder = self.scratch.path if self.scratch and shape.sandbox else shape.folder
        program.enter(folder)
        words, environment = self._command([*interpreter, self._executable, *self.task.arguments], folder)
        if not self._streams[2]:
            self.tail = self.tail or runner.lend_tail()
        appending = self._appending or not self.scratch
        streams = program.open_streams(*self._streams, appending) if any(self._streams) else {}
        try:
            runner.begin(self.task.tag, self._container.runtime if self._container else None)
            self.pid = program.spawn(
                words, environment, {2: self.tail.writing, **streams} if self.tail else streams
            )
        except OSError as error:
            self._spawn_failed(error, forgiven=bool(interpreter))
            return
        finally:
            for descriptor in streams.values():
                os.close(descriptor)
        runner.loop.children[self.pid] = self._exited
        if not self._announced:
            self._announced = True
            runner.report(["started", time.time(), self.task.tag, runner.host, str(self.pid)])
        if shape.execute_seconds:
            self._run_limit = self._limit(shape.execute_seconds, EXECUTE_DURATION, "allowed_execute_duration")
        if shape.report_usage or (
            shape.memory_mib and (shape.enforce_memory or runner.config.enforce_memory)
        ):
            self.is_metered = True
            runner.meter.add(self)

    def _command(self, words: list[str], folder: str) -> tuple[list[str], dict[bytes, bytes]]:
        shape, scratch = self._shape, self.scratch
        if not scratch:
            return words, program.encoded(shape.environment)
        if self._gpus or self._container:
            mark = {processes.MARK: self.mark}
            variables = {**program.environment_of(shape, scratch.path, self._allotment()), **mark}
            if self._container:
                words, variables = self._container.wrap(
                    Command(words, variables), scratch.path, folder, self._gpus
                )
            return words, program.encoded({**variables, **mark})
        if not scratch.prepared or scratch.prepared[0] is not shape:
            scratch.prepared = (
                shape,
                program.encoded(program.environment_of(shape, scratch.path, self._allotment())),
            )
        environment = scratch.prepared[1]
        environment[_MARK] = self.mark.encode()
        return words, environment

    def _allotment(self) -> program.Allotment:
        return program.Allotment(self._gpus, self._runner.gpu_variables, self._runner.temporary_folder)

    def _spawn_failed(self, error: OSError, forgiven: bool) -> None:
        if error.errno in program.SHORTAGES or error.errno == errno.ETXTBSY:
            raise error
        original = self._executable == self._shape.executable
        forgivable = self.scratch and original and not forgiven and error.errno == errno.EACCES
        if not (forgivable and program.lacks_run_bit(self._executable)):
            path = self._shape.executable
            raise program.start_fault(path if os.path.exists(path) else self._executable, error)
        interpreter = program.interpreter_of(self._executable)
        if interpreter:  # so that a script still finds the files beside it
            self._spawn(interpreter)
        else:
            self._run_a_copy()

    def _exited(self, code: int, usage: struct_rusage) -> None:
        pid, self.pid, self._code = self.pid, 0, code
        self._cpu_seconds += usage.ru_utime + usage.ru_stime
        self.peak_memory_kib = max(self.peak_memory_kib, usage.ru_maxrss // _MAXRSS_PER_KIB)
        if self._run_limit:
            self._run_limit.cancel()
        self._verdict = self._verdict or self._runner.verdict_at_exit()
        if self._verdict:
            self._await_rest(pid, self._runner.warn_strays(pid, self.mark, self._shape.kill_signal))
            return
        if self.scratch:
            self._runner.kill_leftovers(pid, self.mark)
        if code or self._sandbox or self._shape.post or self._shape.checkpoint_exit_code is not None:
            self._attempt(self._wind_up)
        else:
            self._conclude()

    def _await_rest(self, group: int, strays: list[int]) -> None:
        """A wrapper script dies of the signal at once. The grace period is for the program inside it."""
        if not self._grace_is_over and any(map(processes.exists, [-group, *strays])):
            self._after(_GRACE_POLL_SECONDS, lambda: self._await_rest(group, strays))
        else:
            self._runner.kill_leftovers(group, self.mark)
            self._attempt(self._wind_up)

    # After the program

    def _wind_up(self) -> None:
        shape, sandbox, container = self._shape, self._sandbox, self._container
        if self._code == shape.checkpoint_exit_code:
            if sandbox and shape.sandbox:
                self._aside(lambda: sandbox.save_checkpoint(self._before), self._restart, OUTPUT_TRANSFER)
            else:
                self._restart(None)
        elif container and self._code < 0:
            self._aside(lambda: containers.remove(container.runtime, self.mark), self._collect, BAD_CONTAINER)
        else:
            self._collect(None)

    def _restart(self, _: None) -> None:
        if self._verdict:
            self._conclude()
        else:
            self._appending = True
            self._attempt(self._spawn)

    def _collect(self, _: None) -> None:
        shape, sandbox = self._shape, self._sandbox
        if self._code and not self._verdict:
            self._verdict = self._hidden_start_fault()
        if shape.post and "Post" not in self._hooks_run and not self._verdict:
            self._run_hook(Hook(*shape.post), lambda: self._collect(None))
        elif sandbox and shape.sandbox and not self._verdict:
            wanted = shape.only_on_exit_code in (None, self._code)
            # A job that a signal killed has failed for that, and not for the outputs that it did not make.
            self._move(
                lambda: sandbox.empty(self._before, wanted, self._code >= 0), self._emptied, OUTPUT_TRANSFER
            )
        else:
            self._conclude()

    def _hidden_start_fault(self) -> Hold | None:
        """A failure that came from `env` or the container runtime, before the job's own program began."""
        if self._container and (fault := self._container.start_fault(self._code, self._stderr())):
            return fault
        return program.crlf_fault(self._shape.executable) if self._code == 127 else None

    def _emptied(self, moved: int) -> None:
        self._moved += moved
        self._conclude()

    def _conclude(self) -> None:
        for timer in self._timers:
            timer.cancel()
        if self._container:
            self._container.close()
        if self._hooks_run:
            self._runner.kill_orphans(self.mark)
        verdict, now, tag = self._verdict, time.time(), self.task.tag
        if verdict is None:
            expected = self._shape.expected_outputs
            reason = missing_outputs(expected, self._shape.folder) if expected and not self._code else ""
            code = 1 if reason else self._code
            usage = round(self._cpu_seconds, 6), self.peak_memory_kib, self._moved
            report = ["ended", now, tag, code, *usage, reason, self._stderr() if code else ""]
        elif isinstance(verdict, Hold):
            stderr = self._stderr() if self._announced else ""
            report = ["stopped", now, tag, *verdict.args, self.peak_memory_kib, stderr]
        else:
            report = ["interrupted", now, tag, *verdict]
        self._runner.finish(self, report)
        if self.task.checkpoints and verdict is None:
            self._runner.discard(self.task.checkpoints)

    def _stderr(self) -> str:
        path = self._streams[2]
        return last_lines(end_of_file(path) if path else self.tail.peek() if self.tail else b"")

    # Steps that may fail, or take long

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (Hold, OSError, ValueError) as error:
            self._failed(error, step, CANNOT_START)
            return
        if self._waiting and self.pid:
            self._waiting = False
            self._runner.report(["waiting", time.time(), self.task.tag, ""])

    def _failed(self, error: Exception, step: Callable[[], None], hold_code: int) -> None:
        number = error.errno if isinstance(error, OSError) else 0
        if not self._verdict and (number in program.SHORTAGES or number == errno.ETXTBSY):
            if not self._waiting:
                self._waiting = True
                self._runner.report(["waiting", time.time(), self.task.tag, f"{_words(error)}; trying again"])
            self._timers = tuple(timer for timer in self._timers if timer.due > time.monotonic())
            self._after(_RETRY_SECONDS, lambda: self._attempt(step))
            return
        hold = (
            error
            if isinstance(error, Hold)
            else Hold(hold_code, f"cannot run the job: {_words(error)}", number)
        )
        self._verdict = self._verdict or hold
        self._conclude()

    def _run_hook(self, hook: Hook, then: Callable[[], None]) -> None:
        """What a +PreCmd leaves running may serve the job, and so lasts as long."""
        runner = self._runner

        def exited(code: int, _: struct_rusage) -> None:
            pid, self.pid = self.pid, 0
            self._verdict = self._verdict or hooks.fault(hook, code)
            if self._verdict or hook.when == "Post":
                runner.kill_leftovers(pid, self.mark)
            self._attempt(self._conclude if self._verdict else then)

        assert self.scratch
        runner.begin(self.task.tag, self._container.runtime if self._container else None)
        self.pid = hooks.start(hook, self._shape, self.scratch.path, self._allotment(), self.mark)
        self._hooks_run += (hook.when,)
        runner.loop.children[self.pid] = exited
        runner.helping(self.task.tag, self.pid)

    def _move(self, work: Callable[[], Any], then: Callable[[Any], None], hold_code: int) -> None:
        from .transfer import TooSlow

        assert self._sandbox
        try:
            outcome = self._sandbox.if_small(work)
        except (TooSlow, Hold, OSError):  # a fault shows again there, where it is dealt with
            self._aside(work, then, hold_code)
        else:
            then(outcome)

    def _aside(self, work: Callable[[], Any], then: Callable[[Any], None], hold_code: int) -> None:
        stopped_before = bool(self._verdict)

        def again() -> None:
            self._helper = self._runner.loop.aside(work, done)
            self._runner.helping(self.task.tag, self._helper)

        def done(outcome: Any) -> None:
            helper, self._helper = self._helper, 0
            if isinstance(outcome, Exception):
                processes.send(-helper, signal.SIGKILL)
                self._failed(outcome, again, hold_code)
            elif self._verdict and not stopped_before and then != self._emptied:
                self._conclude()
            else:
                self._verdict = self._verdict if stopped_before else None  # too late: the work is done
                self._attempt(lambda: then(outcome))

        self._attempt(again)
        if stopped_before and self._helper:
            self._after(60, self._end_helper)

    def _end_helper(self) -> None:
        if self._helper:
            processes.send(self._helper, GIVE_UP)
            helper = self._helper
            self._after(2, lambda: processes.send(helper, signal.SIGKILL))

    def _limit(self, seconds: float, code: int, command: str) -> Timer:
        hold = Hold(code, f"the job ran for longer than its {command} of {seconds:g} s. Raise the limit.")
        return self._after(seconds, lambda: self.stop(hold))

    def _after(self, seconds: float, callback: Callable[[], None]) -> Timer:
        timer = self._runner.loop.after(seconds, callback)
        self._timers = (*(kept for kept in self._timers if kept.callback), timer)
        return timer


def missing_outputs(names: Sequence[str], folder: str) -> str:
    """Why a job that exited with 0 has failed all the same, if it has."""
    missing = [name for name in names if not os.path.exists(os.path.join(folder, name))]
    return f"it exited with 0 but did not make {', '.join(missing[:10])}" if missing else ""


def _words(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
