"""The life of one task: files in, the program (again after each checkpoint), files out, one last report."""

from __future__ import annotations

import errno
import os
import signal
import time
from functools import partial
from resource import struct_rusage
from typing import TYPE_CHECKING, Any, Callable, Sequence

from .. import protocol
from ..files import clashes
from ..files.scratch import Scratch, Tail, end_of_file, last_lines
from ..files.transfer import Sandbox, TooSlow
from ..protocol import Hold, Hook, Task
from ..reports import (
    EndedReport,
    InterruptedReport,
    LastReport,
    StartedReport,
    StoppedReport,
    WaitingReport,
)
from ..system import processes
from ..system.loop import GIVE_UP, OnExit, Timer
from . import containers, hooks, program, shortages
from .checkpointing import Checkpointing
from .containers import ContainerRun
from .endings import MEMORY_KILL, failure_words, missing_outputs, remove_empty_logs
from .fork_servers import ForkServer, ForkServers
from .limits import Limits
from .phases import HOLD_CODES, SAVING, SLOW_STARTS, Phase
from .runner import Runner, Verdict

if TYPE_CHECKING:
    from ..chirp.service import ChirpService

_BEGIN_SECONDS = 20.0  # for which a `begin` record holds good; `client.recovery` allows for more
_LAST_WORK_SECONDS = 600.0  # for saving the checkpoint of a job that is being stopped
_SLOW_START_SECONDS = 10.0  # after which the manager is told what keeps a job from starting
_GRACE_POLL_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 30.0  # for outputs, where each try may copy much
_MAXRSS_PER_KIB = 1 if processes.LINUX else 1024


class Execution:
    """Each phase has a step in `_STEPS`, which returns the next phase, or None if it has started a process and
    must wait for it. Only `_enter` changes the phase. A verdict makes the task take the shortest way to OVER."""

    # Defaults stand on the class, since setting them for each job would cost time.
    phase = Phase.PREPARING
    _verdict: Verdict | None = None  # why it is being stopped

    # What it holds
    pid = 0  # of the program or a hook, while it runs
    scratch: Scratch | None = None
    tail: Tail | None = None
    _helper = 0  # the process that does its slow work, while there is one
    _group = _hook_group = 0  # the process groups of the program and of the first hook
    _sandbox: Sandbox
    _container: ContainerRun | None = None
    _server: ForkServer | None = None
    _limits: Limits | None = None
    _checkpointing: Checkpointing | None = None
    _chirp: ChirpService | None = None
    _timers: tuple[Timer, ...] = ()
    _retry: Timer | None = None  # from a shortage until a process of it starts
    _retry_seconds = 1.0
    _slow_start: Timer | None = None  # during one of the SLOW_STARTS
    _is_suspended = False
    _awaits_resume = False  # to start the process of its phase

    # What has happened
    has_run = False  # its program has been started
    peak_memory_kib = _memory_kills_before = _code = _moved = 0
    _cpu_seconds = _begun_until = 0.0
    _busy_since = 0.0  # when its latest process was started
    _interpreter: Sequence[str] = ()  # of a script that lacks the execute bit
    _before: Any = None  # what the sandbox held at the start
    _links_read: Any = None  # for its `EndedReport`
    _has_failed = False  # by itself: nothing that goes wrong after that hides its exit code
    _was_killed = _lacked_memory = False
    _notice = ""  # what the user should hear although the job has succeeded

    def __init__(
        self, runner: Runner, task: Task, gpus: Sequence[str], fork_servers: ForkServers | None = None
    ) -> None:
        self._runner = runner
        self._fork_servers = fork_servers if task.shape.fork_server and not task.shape.image else None
        self.task = task
        self.mark = f"{runner.name}-{task.tag}"
        self._shape = task.shape
        self._gpus = gpus
        self._executable = task.shape.executable
        self._streams = task.input, task.output, task.error

    def start(self) -> None:
        self._runner.shortages.began(self)
        if self._shape.checkpoint_exit_code is not None or self._shape.saves_on_eviction:
            self._checkpointing = Checkpointing(self.task, self._runner.report)
        if self._shape.job_seconds or self._shape.execute_seconds:
            self._limits = Limits(
                self._runner.loop,
                self._shape,
                lambda: self._busy_since if self.pid or self._helper else None,
                self.stop,
            )
        self._enter(self.phase)

    def stop(self, verdict: Verdict) -> None:
        """Send the job's kill signal, and KILL after the grace period. The first verdict stands.
        A job whose program is already over gets the grace period to deliver its outputs."""
        if self.phase >= Phase.REMOVING_CONTAINER and not isinstance(verdict, Hold):
            self._after(self._grace_seconds(), lambda: self._stop_now(verdict))
        else:
            self._stop_now(verdict)

    def kill(self) -> None:
        self._was_killed = True
        if self.pid:
            processes.send(self.pid, signal.SIGKILL)  # the rest go as its leftovers

    def retry(self) -> None:
        """If it waits for a shortage to pass, try again now."""
        if self._retry and self._retry.callback:
            self._retry.cancel()
            self._enter(self.phase)

    @property
    def may_be_suspended(self) -> bool:
        """Not once it is being stopped, or has only its results to deliver."""
        is_at_work = not self._verdict and self.phase < Phase.REMOVING_CONTAINER
        return is_at_work and self._shape.universe == "vanilla"

    @property
    def process_groups(self) -> list[int]:
        return [group for group in (self.pid, self._hook_group) if group]

    def suspend(self, since: float) -> None:
        """Its processes have stood still since that time of the monotonic clock. Until `resume` it starts no
        other, and its time limits rest."""
        self._is_suspended = True
        if self._limits:
            self._limits.pause(since)

    def resume(self) -> None:
        self._is_suspended = False
        if self._limits:
            self._limits.resume()
        if self._awaits_resume:
            self._awaits_resume = False
            self._enter(self.phase)

    def _stop_now(self, verdict: Verdict) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        self._runner.stopping(self)
        if self.pid:
            processes.send(-self.pid, self._shape.kill_signal)
            processes.send(-self.pid, signal.SIGCONT)
            self._after(self._grace_seconds(), self._end_grace)
        elif self._helper and self.phase in SAVING and self._is_evicted():
            self._after(_LAST_WORK_SECONDS, self._end_helper)
        elif self._helper:
            self._end_helper()
        else:
            self._enter(Phase.OVER)

    def _grace_seconds(self) -> float:
        own = self._shape.kill_grace_seconds
        return self._runner.grace_allowed(self._runner.config.kill_grace if own is None else own)

    def _end_grace(self) -> None:
        if seconds := self._runner.more_grace(self):
            self._after(seconds, self._end_grace)
        else:
            self.kill()

    # From phase to phase

    def _enter(self, phase: Phase | None) -> None:
        if self._slow_start:
            self._end_slow_start(self._slow_start)
        while phase:
            self.phase = phase
            try:
                phase = _STEPS[phase](self)
            except (Hold, OSError, ValueError) as error:
                if phase is Phase.OVER:
                    raise
                phase = self._after_error(error)
        if self.phase in SLOW_STARTS and (self._helper or self.pid):
            self._slow_start = self._after(
                _SLOW_START_SECONDS, partial(self._tell_waiting, SLOW_STARTS[self.phase])
            )

    def _end_slow_start(self, timer: Timer) -> None:
        if not timer.callback:  # it has been told
            self._tell_waiting("")
        timer.cancel()
        self._slow_start = None

    def _tell_waiting(self, reason: str) -> None:
        self._runner.report(WaitingReport(time.time(), self.task.tag, reason))

    def _after_error(self, error: Exception) -> Phase | None:
        """Try the phase again later if the host is short of something. Otherwise the job is held."""
        cause = shortages.cause_of(error, self._executable)
        if isinstance(error, OSError) and shortages.may_pass(error) and not self._verdict:
            if self._runner.shortages.wait(self, error):
                if not self._retry:
                    self._tell_waiting(f"{cause}; trying again")
                self._retry = self._after(self._retry_seconds, lambda: self._enter(self.phase))
                if self.phase >= Phase.REMOVING_CONTAINER:
                    self._retry_seconds = min(1.5 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
                return None
            cause += f", and that has not passed. {shortages.advice_for(error)}"
        if not isinstance(error, Hold):
            code = HOLD_CODES.get(self.phase, protocol.CANNOT_START)
            doing = "deliver the job's outputs" if code == protocol.OUTPUT_TRANSFER else "run the job"
            error = Hold(code, f"cannot {doing}: {cause}", getattr(error, "errno", 0))
        if self.phase in SAVING and not self._verdict:
            assert self._checkpointing
            if self._checkpointing.may_run_on_after(error):
                return Phase.RUNNING
        if self.phase in SAVING and isinstance(self._verdict, tuple):
            how, reason = self._verdict
            self._verdict = how, f"{reason or 'it was stopped'}. Besides, {error.args[1]}"
        self._verdict = self._verdict or error
        return Phase.OVER

    def _when_files_are_in(self) -> Phase:
        if self._container and self._container.needs_pull and self.phase < Phase.PULLING_IMAGE:
            return Phase.PULLING_IMAGE
        return Phase.PRE_HOOK if self._shape.pre and not self._hook_group else Phase.RUNNING

    def _when_processes_are_gone(self) -> Phase:
        if self._code == self._shape.checkpoint_exit_code:
            return Phase.SAVING_CHECKPOINT
        if self._container and (self._code < 0 or self._verdict):  # a client told to stop may just exit
            return Phase.REMOVING_CONTAINER
        return self._when_program_has_ended()

    def _when_program_has_ended(self) -> Phase:
        if self._code and not self._verdict and (fault := self._hidden_start_fault()):
            self._verdict, self._has_failed = fault, False
        if self._verdict:
            return Phase.SAVING_SANDBOX if self._has_sandbox_to_save() else Phase.OVER
        return Phase.POST_HOOK if self._shape.post else self._when_outputs_are_ready()

    def _has_sandbox_to_save(self) -> bool:
        """Not after a KILL, which may have come in the middle of a write."""
        is_wanted = self._shape.sandbox and self._shape.saves_on_eviction
        return is_wanted and self._is_evicted() and self._code != -signal.SIGKILL and not self._was_killed

    def _is_evicted(self) -> bool:
        return isinstance(self._verdict, tuple) and self._verdict[0] == "evicted"

    def _when_outputs_are_ready(self) -> Phase:
        if self._chirp:
            return Phase.ENDING_CHIRP
        return Phase.DELIVERING if self._shape.sandbox else Phase.OVER

    # The steps before the program

    def _prepare(self) -> Phase:
        shape = self._shape
        if not shape.sandbox:
            clashes.check_streams(self.task)
        if shape.image:
            self._container = ContainerRun(shape, self.mark)
        if shape.universe != "script":
            try:
                self.scratch = self.scratch or self._runner.lend_scratch()
                self.scratch.write_ads(self.task.job_ad, self._runner.machine_ad_of(shape))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                folder = self.scratch.path if self.scratch else error.filename
                raise shortages.ScratchFull(error.errno, error.strerror, folder) from None
            if shape.chirp and not self._chirp:
                from ..chirp.service import ChirpService

                self._chirp = ChirpService(
                    self._runner.loop, self.task, self.scratch.path, self._runner.report
                )
        if shape.sandbox:
            self._sandbox = self._new_sandbox()
            return Phase.FETCHING
        if shape.image and shape.transfer_executable and self._is_hidden_from_container():
            return Phase.COPYING_PROGRAM
        return self._when_files_are_in()

    def _is_hidden_from_container(self) -> bool:
        path = self._executable
        visible = os.path.realpath(path).startswith(os.path.join(self._shape.folder, ""))
        return os.path.isfile(path) and (not visible or program.lacks_run_bit(path))

    def _new_sandbox(self) -> Sandbox:
        assert self.scratch
        config = self._runner.config
        return Sandbox(self.task, self.scratch.path, config.python, (config.cache, config.cache_bytes))

    def _fetch(self) -> Phase | None:
        sandbox = self._sandbox

        def fetched(result: dict[str, Any]) -> Phase:
            self._before, self._moved, sandbox.resumed_from = (
                result["before"],
                result["moved"],
                result["resumed"],
            )
            if self._checkpointing:
                self._checkpointing.is_resumed = sandbox.resumed_from is not None
            sandbox.kept.inputs_seen = result["seen"]
            self._links_read = result["links"] or None
            self._streams = sandbox.streams()
            if self._shape.transfer_executable and self._executable:
                self._executable = sandbox.executable
            return self._when_files_are_in()

        return self._move(sandbox.fill, fetched)

    def _copy_program(self) -> None:
        sandbox = self._new_sandbox()
        self._executable = sandbox.executable
        self._in_helper(sandbox.fetch_executable, lambda _: self._when_files_are_in())

    def _pull_image(self) -> None:
        assert self._container and self.scratch and self._shape.image
        from .image_pulls import pull_once

        runtime, mark = self._container.runtime, f"{self.scratch.path}.mark"
        work = partial(pull_once, self._runner.config, runtime, self._shape.image, mark)
        self._in_helper(work, lambda _: self._when_files_are_in())

    # The program

    def _run(self) -> Phase | None:
        if self._is_suspended:
            self._awaits_resume = True
            return None
        shape, runner = self._shape, self._runner
        folder = self.scratch.path if self.scratch and shape.sandbox else shape.folder
        program.enter(folder)
        if self._fork_servers:
            self._server = self._fork_servers.server_for(self.task, folder, self._share())
        if self._server and not self._server.has_spare:
            return Phase.AWAITING_FORK
        words = [*self._interpreter, self._executable, *self.task.arguments]
        if self.scratch:
            words, environment = program.command_for(
                shape, words, folder, self.scratch, self._share(), self._container, self.mark
            )
        else:
            environment = program.encoded(shape.environment)
        if not self._streams[2]:
            self.tail = self.tail or runner.lend_tail()
        appending = self._checkpointing.is_resumed if self._checkpointing else not self.scratch
        streams = program.open_streams(*self._streams, appending) if any(self._streams) else {}
        try:
            self._record_begin()
            if runner.memory_kills:
                self._memory_kills_before = runner.memory_kills.count()
            given = {2: self.tail.writing, **streams} if self.tail else streams
            forked = self._server and self._server.start_call(words, environment, folder, given)
            self.pid = self._group = forked or program.spawn(words, environment, given)
        except OSError as error:
            return self._after_failed_spawn(error)
        finally:
            for descriptor in streams.values():
                os.close(descriptor)
        if not self.has_run:
            self.has_run = True
            runner.report(StartedReport(time.time(), self.task.tag, runner.host, str(self.pid)))
        self._watch(self._exited)
        if self._container and self._container.memory_kills:
            self._container.memory_kills.watch(runner.loop)
        if self._limits:
            self._limits.program_started(self.pid)
        limit_mib = shape.memory_mib if shape.enforce_memory or runner.config.enforce_memory else 0
        if limit_mib or shape.report_usage:
            runner.meter.add(self, limit_mib)
        return None

    def _await_fork(self) -> None:
        assert self._server
        self._server.wait_for_spare(lambda: self._enter(None if self._verdict else Phase.RUNNING))

    def _after_failed_spawn(self, error: OSError) -> Phase:
        """A program that lacks only the execute bit is run all the same."""
        if shortages.may_pass(error):
            raise error
        path = self._shape.executable
        is_first_try = self._executable == path and not self._interpreter
        if not (
            self.scratch and is_first_try and error.errno == errno.EACCES and program.lacks_run_bit(path)
        ):
            raise program.start_fault(path if os.path.exists(path) else self._executable, error)
        self._interpreter = program.interpreter_of(path)  # a copy of a script would miss the files beside it
        return Phase.RUNNING if self._interpreter else Phase.COPYING_PROGRAM

    def _exited(self, code: int, usage: struct_rusage) -> None:
        shape = self._shape
        self.pid, self._code = 0, code
        peak_kib = usage.ru_maxrss // _MAXRSS_PER_KIB
        self._cpu_seconds += usage.ru_utime + usage.ru_stime
        self.peak_memory_kib = max(self.peak_memory_kib, peak_kib)
        overrun = self._limits.program_ended() if self._limits else None
        self._verdict = self._verdict or self._runner.verdict_at_exit(self, code)
        if not self._verdict:
            self._has_failed = code not in (0, shape.only_on_exit_code, shape.checkpoint_exit_code)
            self._verdict = self._memory_fault(peak_kib) or overrun
        if self._verdict:
            self._enter(Phase.STOPPING)
            return
        if self.scratch:  # a script has none, and what a script leaves running is left alone
            self._runner.kill_leftovers(self._group, self.mark)
        self._enter(self._when_processes_are_gone())

    def _memory_fault(self, peak_kib: int) -> Hold | None:
        """A script may go on after one of its programs was killed, and end as if all were well."""
        kills, inside = self._runner.memory_kills, self._container and self._container.memory_kills
        is_hit = kills and kills.may_have_hit(self._memory_kills_before, self._code, peak_kib, self._group)
        if not (is_hit or (inside and inside.may_have_hit())):
            return None
        self._lacked_memory = True
        if self._has_failed:
            return None
        advice = "Raise request_memory, so that fewer jobs run beside it, or make it use less."
        return Hold(protocol.OUT_OF_RESOURCES, f"{MEMORY_KILL}. {advice}", protocol.MEMORY_SUBCODE)

    def _hidden_start_fault(self) -> Hold | None:
        """A failure that came from `env` or the container runtime, before the job's own program began."""
        if self._container and (fault := self._container.start_fault(self._code, self.stderr())):
            return fault
        return program.crlf_fault(self._shape.executable) if self._code == 127 else None

    # The steps after the program

    def _await_other_processes(self) -> None:
        """A wrapper script dies of the signal at once. The grace period is for the program inside it."""
        strays = self._runner.warn_strays(self._group, self.mark, self._shape.kill_signal)

        def look() -> None:
            if not self._was_killed and any(processes.send(pid, 0) for pid in (-self._group, *strays)):
                self._after(_GRACE_POLL_SECONDS, look)
            else:
                self._runner.kill_leftovers(self._group, self.mark)
                self._enter(self._when_processes_are_gone())

        look()

    def _save_checkpoint(self) -> Phase | None:
        checkpointing = self._checkpointing
        assert checkpointing
        checkpointing.is_resumed = True

        def saved(has_progress: bool) -> Phase:
            checkpointing.saved(has_progress)
            return Phase.OVER if self._verdict else Phase.RUNNING

        is_whole_sandbox = self.phase is Phase.SAVING_SANDBOX
        if self._lacked_memory and not is_whole_sandbox:
            return Phase.OVER if self._verdict else Phase.RUNNING
        if self._shape.sandbox:
            work = partial(self._sandbox.save_checkpoint, self._before, is_whole_sandbox)
        elif self._verdict:
            work = partial(checkpointing.has_saved_in_place, self._busy_since)
        else:
            return saved(True)
        self._in_helper(work, saved)
        return None

    def _remove_container(self) -> None:
        assert self._container
        runtime = self._container.runtime
        self._in_helper(
            lambda: containers.remove(runtime, self.mark), lambda _: self._when_program_has_ended()
        )

    def _end_chirp(self) -> None:
        def ended(fault: Hold | None) -> None:
            self._chirp = None
            if fault and not self._has_failed:
                self._verdict = self._verdict or fault
            self._enter(Phase.OVER if self._verdict else self._when_outputs_are_ready())

        assert self._chirp
        self._chirp.finish(ended)

    def _deliver(self) -> Phase | None:
        sandbox, wanted = self._sandbox, self._shape.only_on_exit_code in (None, self._code)

        def work() -> tuple[int, str]:
            moved = sandbox.empty(self._before, wanted, insist=not self._has_failed)
            leftover = sandbox.remove_checkpoint()
            return moved, sandbox.kept.notice or leftover

        def delivered(result: tuple[int, str]) -> Phase:
            moved, self._notice = result
            self._moved += moved
            return Phase.OVER

        return self._move(work, delivered)

    def _conclude(self) -> None:
        for timer in self._timers:
            timer.cancel()
        if self._limits:
            self._limits.close()
        if self._chirp:
            self._chirp.close()
        if self._container:
            self._container.close()
        if self._hook_group:
            self._runner.kill_orphans(self._hook_group, self.mark)
        report, runner = self._last_report(), self._runner
        if self._shape.fork_server and isinstance(report, EndedReport) and not report.code:
            remove_empty_logs(self.task.output, self.task.error)
        runner.shortages.finished(self)
        runner.meter.discard(self)
        runner.take_back(self.scratch, self.tail)
        runner.concluded(self, report)
        if self.task.checkpoints and not self._verdict:
            runner.discard(self.task.checkpoints)

    def _last_report(self) -> LastReport:
        verdict, now, tag, code = self._verdict, time.time(), self.task.tag, self._code
        if verdict and not self._has_failed:
            if not isinstance(verdict, Hold):
                return InterruptedReport(now, tag, *verdict)
            code, reason, subcode = verdict.args
            stderr = self.stderr() if self.has_run else ""
            return StoppedReport(now, tag, code, reason, subcode, self.peak_memory_kib, stderr)
        expected = self._shape.expected_outputs
        if verdict or self._lacked_memory:
            reason = failure_words(code, self._lacked_memory, verdict)
        elif not code and (reason := missing_outputs(expected, self._shape.folder, self.task.value_file)):
            code = 1
        else:
            reason = "" if code else self._notice
        usage = round(self._cpu_seconds, 6), self.peak_memory_kib, self._moved
        return EndedReport(now, tag, code, *usage, reason, self.stderr() if code else "", self._links_read)

    def stderr(self) -> str:
        """The last lines of it."""
        path = self._streams[2]
        return last_lines(end_of_file(path) if path else self.tail.peek() if self.tail else b"")

    # Its processes and timers

    def _run_hook(self) -> None:
        """What a +PreCmd leaves running may serve the job, and so lasts as long."""
        is_pre = self.phase is Phase.PRE_HOOK
        if is_pre and self._is_suspended:
            self._awaits_resume = True
            return
        fields = self._shape.pre if is_pre else self._shape.post
        assert fields and self.scratch
        hook = Hook(*fields)

        def exited(code: int, _: struct_rusage) -> None:
            pid, self.pid = self.pid, 0
            self._verdict = self._verdict or hooks.fault(hook, code)
            if self._verdict or not is_pre:
                self._runner.kill_leftovers(pid, self.mark)
            next_phase = Phase.RUNNING if is_pre else self._when_outputs_are_ready()
            self._enter(Phase.OVER if self._verdict else next_phase)

        self._record_begin()
        self.pid = hooks.start(hook, self._shape, self.scratch.path, self._share(), self.mark)
        self._hook_group = self._hook_group or self.pid
        self._watch(exited)
        self._runner.record_helper(self.task.tag, self.pid)

    def _share(self) -> program.HostShare:
        runner = self._runner
        own = runner.own_variables(self.task)
        return program.HostShare(self._gpus, runner.gpu_variables, runner.temporary_folder, own)

    def _record_begin(self) -> None:
        """One record serves several tries, or a long wait would swell the records."""
        if time.monotonic() >= self._begun_until:
            self._runner.begin(self.task.tag, self._container.runtime if self._container else None)
            self._begun_until = time.monotonic() + _BEGIN_SECONDS

    def _watch(self, exited: OnExit) -> None:
        """The program or a hook has been started."""
        self._runner.loop.watch_exit(self.pid, exited)
        self._runner.shortages.started(self)
        self._begun_until, self._busy_since = 0.0, time.monotonic()
        if self._retry:
            self._retry = None
            self._tell_waiting("")

    def _move(self, work: Callable[[], Any], then: Callable[[Any], Phase]) -> Phase | None:
        """Move a few small files at once, and others in a helper process."""
        try:
            result = self._sandbox.if_small(work)
        except (TooSlow, Hold, OSError):  # a fault shows again in the helper
            self._in_helper(work, then)
            return None
        return then(result)

    def _in_helper(self, work: Callable[[], Any], then: Callable[[Any], Phase]) -> None:
        """`then` takes what the work returned, and gives the next phase."""

        def done(result: Any) -> None:
            helper, self._helper = self._helper, 0
            if isinstance(result, Exception):
                processes.send(-helper, signal.SIGKILL)
                self._enter(self._after_error(result))
                return
            if self.phase is Phase.DELIVERING:
                self._verdict = None  # an order to stop has come too late: no work is left
            is_cut_short = self._verdict and self.phase not in SAVING
            self._enter(Phase.OVER if is_cut_short else then(result))

        self._helper = self._runner.loop.in_helper(work, done)
        self._busy_since = time.monotonic()
        self._runner.record_helper(self.task.tag, self._helper)
        if self._verdict:
            self._after(_LAST_WORK_SECONDS, self._end_helper)

    def _end_helper(self) -> None:
        if helper := self._helper:
            processes.send(helper, GIVE_UP)
            self._after(2, lambda: processes.send(helper, signal.SIGKILL))

    def _after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = self._runner.loop.after(seconds, callback)
        self._timers = (*(kept for kept in self._timers if kept.callback), timer)
        return timer


_STEPS: dict[Phase, Callable[[Execution], Phase | None]] = {
    Phase.PREPARING: Execution._prepare,
    Phase.FETCHING: Execution._fetch,
    Phase.COPYING_PROGRAM: Execution._copy_program,
    Phase.PULLING_IMAGE: Execution._pull_image,
    Phase.PRE_HOOK: Execution._run_hook,
    Phase.AWAITING_FORK: Execution._await_fork,
    Phase.RUNNING: Execution._run,
    Phase.STOPPING: Execution._await_other_processes,
    Phase.SAVING_CHECKPOINT: Execution._save_checkpoint,
    Phase.REMOVING_CONTAINER: Execution._remove_container,
    Phase.SAVING_SANDBOX: Execution._save_checkpoint,
    Phase.POST_HOOK: Execution._run_hook,
    Phase.ENDING_CHIRP: Execution._end_chirp,
    Phase.DELIVERING: Execution._deliver,
    Phase.OVER: Execution._conclude,
}
