"""The life of one task: files in, the program (again after each checkpoint), files out, one last report."""

from __future__ import annotations

import errno
import os
import signal
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ..files import clashes
from ..files.transfer import Sandbox, TooSlow
from ..protocol import (
    BAD_CONTAINER,
    CANNOT_START,
    INPUT_TRANSFER,
    MEMORY_SUBCODE,
    OUT_OF_RESOURCES,
    OUTPUT_TRANSFER,
    Hold,
    Hook,
    Task,
)
from ..reports import EndedReport, InterruptedReport, LastReport, StartedReport, StoppedReport
from ..system import processes
from . import containers, hooks, program
from .command import command_for
from .containers import ContainerRun
from .limits import Limits
from .scratch import Scratch, Tail, end_of_file, last_lines
from .shortages import ScratchFull
from .task_steps import TaskSteps, may_pass

if TYPE_CHECKING:
    from resource import struct_rusage

    from ..system.loop import OnExit
    from .runner import Runner

_BEGIN_SECONDS = 20.0  # for which a `begin` record holds good, within the time that `remains` allows
_MEMORY_KILL = "the kernel killed a process for lack of memory while the job ran, most likely one of its own"
_GRACE_POLL_SECONDS = 0.05
_MAXRSS_PER_KIB = 1 if processes.LINUX else 1024


class Execution(TaskSteps):
    # Most jobs never change these, and setting them for each would cost time.
    peak_memory_kib = 0
    is_metered = False
    scratch: Scratch | None = None
    tail: Tail | None = None
    _sandbox: Sandbox | None = None
    _container: ContainerRun | None = None
    _before: Any = None  # what the sandbox held at the start
    _limits: Limits | None = None
    _hooks_run: tuple[str, ...] = ()
    _hook_group = 0
    _appending = _grace_is_over = _lacked_memory = False
    _begun_until = 0.0
    _memory_kills_before = 0
    _cpu_seconds = 0.0
    _moved = 0
    _code = 0
    _notice = ""  # what the user should hear although the job has succeeded

    def __init__(self, runner: Runner, task: Task, gpus: Sequence[str]) -> None:
        self._runner = runner
        self.task = task
        self.mark = f"{runner.name}-{task.tag}"
        self._shape = task.shape
        self._gpus = gpus
        self._executable = task.shape.executable
        self._streams = task.input, task.output, task.error

    def start(self) -> None:
        self._runner.shortages.began(self)
        if self._shape.job_seconds or self._shape.execute_seconds:
            self._limits = Limits(
                self._runner.loop,
                self._shape,
                lambda: self._busy_since if self.pid or self._helper else None,
                self.stop,
            )
        self._attempt(self._prepare)

    def stop(self, verdict: Hold | tuple[str, str]) -> None:
        """Send the job's kill signal, and KILL after the grace period. The first verdict stands.
        A job whose program is already over gets the grace period to deliver its outputs."""
        if self._is_over and not isinstance(verdict, Hold):
            self._after(self._grace_seconds(), lambda: self._stop_now(verdict))
        else:
            self._stop_now(verdict)

    def _grace_seconds(self) -> float:
        own = self._shape.kill_grace_seconds
        return self._runner.config.kill_grace if own is None else own

    def _stop_now(self, verdict: Hold | tuple[str, str]) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        if self.pid:
            processes.send(-self.pid, self._shape.kill_signal)
            processes.send(-self.pid, signal.SIGCONT)
            self._after(self._grace_seconds(), self.kill)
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
        shape = self._shape
        if not shape.sandbox:
            clashes.check_streams(self.task)
        if shape.image:
            self._container = ContainerRun(shape, self.mark)
        if shape.universe != "script":
            self._prepare_scratch()
        if shape.sandbox:
            self._move(self._open_sandbox().fill, self._filled, INPUT_TRANSFER)
        elif shape.image and shape.transfer_executable and self._is_hidden_from_container():
            self._run_a_copy()
        else:
            self._attempt(self._spawn)

    def _prepare_scratch(self) -> None:
        try:
            self.scratch = self.scratch or self._runner.lend_scratch()
            self.scratch.write_ads(self.task.job_ad, self._shape.machine_ad)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            folder = self.scratch.path if self.scratch else error.filename
            raise ScratchFull(error.errno, error.strerror, folder) from None

    def _is_hidden_from_container(self) -> bool:
        path = self._executable
        visible = os.path.realpath(path).startswith(os.path.join(self._shape.folder, ""))
        return os.path.isfile(path) and (not visible or program.lacks_run_bit(path))

    def _open_sandbox(self) -> Sandbox:
        assert self.scratch
        self._sandbox = Sandbox(self.task, self.scratch.path, self._runner.config.python)
        return self._sandbox

    def _filled(self, result: dict[str, Any]) -> None:
        assert self._sandbox
        self._before, self._moved, self._appending = result["before"], result["moved"], result["resumed"]
        self._sandbox.kept.inputs_seen = result["seen"]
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
        words = [*interpreter, self._executable, *self.task.arguments]
        if self.scratch:
            words, environment = command_for(
                shape,
                words,
                folder,
                self.scratch,
                allotment=self._allotment(),
                container=self._container,
                mark=self.mark,
            )
        else:
            environment = program.encoded(shape.environment)
        if not self._streams[2]:
            self.tail = self.tail or runner.lend_tail()
        appending = self._appending or not self.scratch
        streams = program.open_streams(*self._streams, appending) if any(self._streams) else {}
        try:
            self._begin()
            if runner.memory_kills:
                self._memory_kills_before = runner.memory_kills.count()
            self.pid = program.spawn(
                words, environment, {2: self.tail.writing, **streams} if self.tail else streams
            )
        except OSError as error:
            self._spawn_failed(error, forgiven=bool(interpreter))
            return
        finally:
            for descriptor in streams.values():
                os.close(descriptor)
        self._watch(self._exited)
        if not self.has_run:
            self.has_run = True
            runner.report(StartedReport(time.time(), self.task.tag, runner.host, str(self.pid)))
        if self._limits:
            self._limits.program_started(self.pid)
        if shape.report_usage or (
            shape.memory_mib and (shape.enforce_memory or runner.config.enforce_memory)
        ):
            self.is_metered = True
            runner.meter.add(self)

    def _begin(self) -> None:
        """One record serves several tries, or a long wait would swell the records."""
        if time.monotonic() >= self._begun_until:
            self._runner.begin(self.task.tag, self._container.runtime if self._container else None)
            self._begun_until = time.monotonic() + _BEGIN_SECONDS

    def _watch(self, exited: OnExit) -> None:
        """The program or a hook has been started."""
        self._runner.loop.children[self.pid] = exited
        self._runner.shortages.started(self)
        self._begun_until, self._busy_since = 0.0, time.monotonic()

    def _allotment(self) -> program.Allotment:
        return program.Allotment(self._gpus, self._runner.gpu_variables, self._runner.temporary_folder)

    def _spawn_failed(self, error: OSError, forgiven: bool) -> None:
        if may_pass(error):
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
        peak_kib = usage.ru_maxrss // _MAXRSS_PER_KIB
        self._cpu_seconds += usage.ru_utime + usage.ru_stime
        self.peak_memory_kib = max(self.peak_memory_kib, peak_kib)
        overrun = self._limits.program_ended() if self._limits else None
        self._verdict = self._verdict or self._runner.verdict_at_exit()
        if not self._verdict:
            self._is_over = code != self._shape.checkpoint_exit_code
            self._verdict = self._memory_fault(pid, peak_kib) or overrun
        if self._verdict:
            self._await_rest(pid, self._runner.warn_strays(pid, self.mark, self._shape.kill_signal))
            return
        if self.scratch:
            self._runner.kill_leftovers(pid, self.mark)
        if code or self._sandbox or self._shape.post or self._shape.checkpoint_exit_code is not None:
            self._attempt(self._wind_up)
        else:
            self._conclude()

    def _memory_fault(self, pid: int, peak_kib: int) -> Hold | None:
        """A script may go on after one of its programs was killed, and end as if all were well."""
        kills = self._runner.memory_kills
        if not (kills and kills.may_have_hit(self._memory_kills_before, self._code, peak_kib, pid)):
            return None
        self._lacked_memory = True
        if self._has_failed():
            return None
        advice = "Raise request_memory, so that fewer jobs run beside it, or make it use less."
        return Hold(OUT_OF_RESOURCES, f"{_MEMORY_KILL}. {advice}", MEMORY_SUBCODE)

    def _has_failed(self) -> bool:
        """Whether its program has failed by itself. Nothing that goes wrong after that hides its exit code."""
        return self._is_over and self._code not in (0, self._shape.only_on_exit_code)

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
            if sandbox and shape.sandbox and not self._lacked_memory:
                self._aside(lambda: sandbox.save_checkpoint(self._before), self._restart, OUTPUT_TRANSFER)
            else:
                self._restart(None)
        elif container and (self._code < 0 or self._verdict):  # a client told to stop may just exit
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
            self._is_over = not self._verdict
        if shape.post and "Post" not in self._hooks_run and not self._verdict:
            self._run_hook(Hook(*shape.post), lambda: self._collect(None))
        elif sandbox and shape.sandbox and not self._verdict:
            wanted = shape.only_on_exit_code in (None, self._code)
            insist = not self._has_failed()
            self._move(
                lambda: (sandbox.empty(self._before, wanted, insist), sandbox.kept.notice),
                self._emptied,
                OUTPUT_TRANSFER,
            )
        else:
            self._conclude()

    def _hidden_start_fault(self) -> Hold | None:
        """A failure that came from `env` or the container runtime, before the job's own program began."""
        if self._container and (fault := self._container.start_fault(self._code, self._stderr())):
            return fault
        return program.crlf_fault(self._shape.executable) if self._code == 127 else None

    def _emptied(self, result: tuple[int, str]) -> None:
        moved, self._notice = result
        self._moved += moved
        self._conclude()

    def _is_last(self, step: Callable[[Any], None]) -> bool:
        return step == self._emptied

    def _conclude(self) -> None:
        for timer in self._timers:
            timer.cancel()
        if self._limits:
            self._limits.close()
        if self._container:
            self._container.close()
        if self._hooks_run:
            self._runner.kill_orphans(self._hook_group, self.mark)
        verdict, now, tag = self._verdict, time.time(), self.task.tag
        if verdict is None or self._has_failed():
            expected = self._shape.expected_outputs
            reason = missing_outputs(expected, self._shape.folder) if expected and not self._code else ""
            code = 1 if reason else self._code
            if verdict or self._lacked_memory:
                reason = _failure_words(code, self._lacked_memory, verdict)
            elif not code:
                reason = self._notice
            usage = round(self._cpu_seconds, 6), self.peak_memory_kib, self._moved
            report: LastReport = EndedReport(now, tag, code, *usage, reason, self._stderr() if code else "")
        elif isinstance(verdict, Hold):
            stderr = self._stderr() if self.has_run else ""
            code, reason, subcode = verdict.args
            report = StoppedReport(now, tag, code, reason, subcode, self.peak_memory_kib, stderr)
        else:
            report = InterruptedReport(now, tag, *verdict)
        self._runner.finish(self, report)
        if self.task.checkpoints and verdict is None:
            self._runner.discard(self.task.checkpoints)

    def _stderr(self) -> str:
        path = self._streams[2]
        return last_lines(end_of_file(path) if path else self.tail.peek() if self.tail else b"")

    # Steps both before and after it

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
        self._begin()
        self.pid = hooks.start(hook, self._shape, self.scratch.path, self._allotment(), self.mark)
        self._hooks_run += (hook.when,)
        self._hook_group = self._hook_group or self.pid
        self._watch(exited)
        runner.helping(self.task.tag, self.pid)

    def _move(self, work: Callable[[], Any], then: Callable[[Any], None], hold_code: int) -> None:
        assert self._sandbox
        try:
            outcome = self._sandbox.if_small(work)
        except (TooSlow, Hold, OSError):  # a fault shows again there, where it is dealt with
            self._aside(work, then, hold_code)
        else:
            then(outcome)


def _failure_words(code: int, lacked_memory: bool, verdict: Hold | tuple[str, str] | None) -> str:
    """How a program failed, and then what else went wrong."""
    words = f"killed by signal {-code}" if code < 0 else f"exit {code}"
    if lacked_memory:
        words += f": {_MEMORY_KILL}"
    if isinstance(verdict, Hold):
        return f"{words}. Besides, {verdict.args[1]}"
    return f"{words}. It was stopped before its outputs were delivered" if verdict else words


def missing_outputs(names: Sequence[str], folder: str) -> str:
    """Why a job that exited with 0 has failed all the same, if it has."""
    missing = [name for name in names if not os.path.exists(os.path.join(folder, name))]
    return f"it exited with 0 but did not make {', '.join(missing[:10])}" if missing else ""
