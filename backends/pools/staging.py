"""The launches of one host whose files travel: what is on its way, and what follows when it has arrived.

All in the backend's thread. `StagedFiles` does the moving, in the threads of `FileSessions`.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from dagman._backends.base.host_settings import read_host_settings
from dagman._backends.base.launches import LastEvent, LaunchTable
from dagman._backends.base.tasks import checkpoint_folder
from dagman._backends.pools.file_sessions import FileSessions, StagingStep
from dagman._backends.pools.link import Session
from dagman._backends.pools.machine import Machine, in_a_sandbox
from dagman._backends.pools.placed import Placed, deadline_words
from dagman._backends.pools.staged_files import StagedFiles, UnsavedCheckpoint
from dagman._backends.worker.files.file_stream import Wire
from dagman._backends.worker.files.scratch import remove_tree
from dagman._backends.worker.job.endings import missing_outputs, remove_empty_logs
from dagman._backends.worker.protocol import SHORTAGES, Hold, Task
from dagman.backend import Checkpointed, Context, Ended, HoldCode, Launch, Refused, Stopped
from dagman.common.transfer_errors import PermanentError
from dagman.job import Job

FOLLOW_SECONDS = 2.0
TRANSIT = "transit"  # in the backend's folder
_MEND = "Mend that, and release the job"


class SessionWording(Protocol):
    session_word: str  # what users call a session, in messages


class ThreadOwner(Protocol):
    @property
    def call_soon(self) -> Callable[[Callable[[], object]], None]: ...


class StagedHost(Protocol):
    name: str

    @property
    def endpoint(self) -> SessionWording: ...

    @property
    def machine(self) -> Machine | None: ...

    @property
    def launches(self) -> LaunchTable[Placed]: ...

    @property
    def lost_after(self) -> float: ...

    def new_session(self) -> Session: ...

    def send(self, tasks: list[Task]) -> None: ...

    def conclude(self, event: LastEvent, is_suspect: bool = True) -> None: ...


@dataclass(slots=True)
class _Staged:
    launch: Launch  # as it runs on the host
    files: StagedFiles
    step: StagingStep | None = None
    last: LastEvent | None = None  # what the pool said, until the files are back
    due: float = 0.0
    on_host: Checkpointed | None = None  # its last checkpoint, until that is safe from the loss of the host
    being_fetched: Checkpointed | None = None  # what `on_host` was when the step began
    stalled_since: float | None = None  # since when no session has got its files across


class HostStaging:
    def __init__(self, host: StagedHost, context: Context, owner: ThreadOwner) -> None:
        self._host = host
        self._context = context
        self._owner = owner
        self._sessions = FileSessions(host.new_session)
        self._staged: dict[str, _Staged] = {}
        self._to_drop: list[str] = []
        here = read_host_settings(context.site.get("local", {}), "[local]")
        self._own_cache = here.cache, here.cache_size  # since it is this machine that fetches URLs

    def open(self, machine: Machine) -> None:
        """The host is connected, and has dropped the stages that nobody needs."""
        self._sessions, self._to_drop = FileSessions(self._host.new_session), []
        for tag, placed in self._host.launches.live.items():
            if placed.travels and tag not in self._staged:
                launch = machine.settled(in_a_sandbox(placed.launch))
                self._add(launch, machine.tasks.make(launch), machine)
        for staged in self._staged.values():
            if staged.last:
                self._fetch_last(staged)

    def close(self) -> None:
        self._sessions.close()
        for staged in self._staged.values():
            staged.step = staged.stalled_since = None

    def retry_now(self) -> None:
        self._sessions.retry_now()

    def join(self, deadline: float) -> None:
        self._sessions.join(deadline)

    def send(self, launch: Launch) -> Refused | Stopped | None:
        """Have its files sent, and then the task. Returns the last event of a launch that cannot run."""
        machine = self._host.machine
        assert machine
        launch = in_a_sandbox(launch)
        task = machine.tasks.match(launch)
        if not isinstance(task, Task):
            return task
        staged = self._add(machine.settled(launch), task, machine)
        self._start(staged, staged.files.send, self._sent)
        return None

    def collect(self, launch: Launch, last: LastEvent) -> None:
        """Have its files fetched, and then this event told."""
        staged = self._staged[launch.tag]
        staged.last = last._replace(reason=staged.files.without_stage_paths(last.reason))
        if not staged.step:
            self._fetch_last(staged)

    def checkpointed(self, event: Checkpointed) -> None:
        """Have this told once the checkpoint has left the host."""
        if staged := self._staged.get(event.tag):
            staged.on_host = event

    def abandon(self, tag: str) -> None:
        staged = self._staged.pop(tag, None)
        if staged and staged.step:
            self._sessions.abandon(staged.step)
            staged.step = None

    def drop(self, tags: list[str]) -> None:
        self._to_drop += tags

    def tend(self, now: float) -> None:
        self._sessions.keep_up()
        if self._to_drop:
            self._sessions.add(StagingStep(partial(_drop, self._to_drop), lambda _: None))
            self._to_drop = []
        for tag, staged in self._staged.items():
            if staged.step or now < staged.due:
                continue
            if staged.last:
                self._fetch_last(staged)
            elif not self._host.launches.live[tag].is_sent:
                self._start(staged, staged.files.send, self._sent)
            elif staged.files.is_followed and self._host.launches.live[tag].started_at:
                self._start(staged, staged.files.follow, self._followed)

    def _add(self, launch: Launch, task: Task, machine: Machine) -> _Staged:
        files = StagedFiles(
            task, launch.job, machine, os.path.join(self._context.folder, TRANSIT), self._own_cache
        )
        staged = self._staged[launch.tag] = _Staged(launch, files)
        return staged

    def _start(
        self, staged: _Staged, work: Callable[[Wire], Any], then: Callable[[_Staged, Any], None]
    ) -> None:
        def done(outcome: Any) -> None:
            if staged.step is step:
                staged.step = staged.stalled_since = None
                staged.due = time.monotonic() + FOLLOW_SECONDS
                if isinstance(outcome, Exception) and not isinstance(outcome, Hold | OSError):
                    raise outcome
                if staged.being_fetched and outcome is None:
                    self._host.launches.emit(staged.being_fetched)
                    if staged.on_host is staged.being_fetched:
                        staged.on_host = None
                then(staged, outcome)

        def delayed(fault: Exception) -> None:
            if staged.step is step:
                self._stalled(staged, fault)

        soon, staged.being_fetched = self._owner.call_soon, staged.on_host
        step = staged.step = StagingStep(
            work, lambda outcome: soon(partial(done, outcome)), lambda fault: soon(partial(delayed, fault))
        )
        self._sessions.add(step)

    def _stalled(self, staged: _Staged, fault: Exception) -> None:
        """The host answers, and yet no further session carries the files. Work that was done there is worth waiting
        for as long as for a host that is away."""
        host, last, tag, job = self._host, staged.last, staged.launch.tag, staged.launch.job
        staged.stalled_since = staged.stalled_since or time.monotonic()
        is_refused = isinstance(fault, PermanentError)
        is_overdue = time.monotonic() - staged.stalled_since >= host.lost_after
        cause = str(fault).removesuffix(".") or "the connection was lost"
        second = f"a second {host.endpoint.session_word} to {host.name}"
        failed = f"{second}, for its files, failed: {cause}."
        if not host.launches.live[tag].is_sent and (is_refused or is_overdue):
            host.conclude(Stopped(time.time(), tag, HoldCode.INPUT_TRANSFER, f"{failed} {_MEND}."))
        elif isinstance(last, Ended) and is_overdue:
            reason = f"{failed} {_MEND}, which then runs again."
            host.conclude(
                _own_failure_or(last, Stopped(time.time(), tag, HoldCode.OUTPUT_TRANSFER, reason), job)
            )
        elif last and (is_overdue or (is_refused and not _has_work_to_save(last, job))):
            host.conclude(last)
        else:
            until = (
                deadline_words(staged.stalled_since, host.lost_after)
                if last or not host.launches.live[tag].is_sent
                else ""
            )
            self._explain(staged, f"its files wait for {second}{until}: {cause}")

    def _explain(self, staged: _Staged, reason: str) -> None:
        self._host.launches.tell_waiting(self._host.launches.live[staged.launch.tag], reason)

    def _sent(self, staged: _Staged, outcome: Task | Hold | OSError) -> None:
        now, tag = time.time(), staged.launch.tag
        if isinstance(outcome, Task):
            if machine := self._host.machine:
                machine.holdings.add(staged.files.cached_bytes)
            self._explain(staged, "")
            self._host.send([outcome])
        elif isinstance(outcome, Hold):
            self._host.conclude(Stopped(now, tag, *outcome.args), is_suspect=False)
        elif staged.files.is_here(outcome) and outcome.errno in SHORTAGES:
            self._explain(staged, f"{outcome.filename}: {outcome.strerror}; trying again")
        elif staged.files.is_here(outcome):
            reason = f"cannot write {outcome.filename}: {outcome.strerror}. Mend that, and release the job."
            self._host.conclude(Stopped(now, tag, HoldCode.INPUT_TRANSFER, reason, outcome.errno or 0), False)
        else:
            reason = (
                f"cannot send its files to {self._host.name}: {outcome.filename}: {outcome.strerror}. "
                "Make room, or set `folder` for the host in dagman.toml."
            )
            self._host.conclude(Stopped(now, tag, HoldCode.INPUT_TRANSFER, reason, outcome.errno or 0))

    def _followed(self, staged: _Staged, outcome: object) -> None:
        """A fault here is met again at the end, where it counts."""
        self._explain(
            staged, f"{outcome.args[1]}; trying again" if isinstance(outcome, UnsavedCheckpoint) else ""
        )
        if staged.last:
            self._fetch_last(staged)

    def _fetch_last(self, staged: _Staged) -> None:
        work = partial(staged.files.collect, is_finished=isinstance(staged.last, Ended))
        self._start(staged, work, self._collected)

    def _collected(self, staged: _Staged, outcome: Hold | OSError | None) -> None:
        last, job = staged.last, staged.launch.job
        assert last
        if isinstance(outcome, OSError) and outcome.errno in SHORTAGES:  # finished work is worth waiting for
            self._explain(staged, f"cannot bring back its files: {outcome.strerror}; trying again")
        elif isinstance(outcome, UnsavedCheckpoint):
            self._host.conclude(
                last._replace(reason=f"{last.reason or 'it was stopped'}. Besides, {outcome.args[1]}")
            )
        elif not isinstance(last, Ended):
            self._host.conclude(last)
        elif isinstance(outcome, Hold):
            stopped = Stopped(time.time(), last.tag, *outcome.args)
            self._host.conclude(_own_failure_or(last, stopped, job), is_suspect=False)
        elif outcome:
            reason = f"cannot fetch its files from {self._host.name}: {outcome.filename}: {outcome.strerror}"
            stopped = Stopped(time.time(), last.tag, HoldCode.OUTPUT_TRANSFER, reason, outcome.errno or 0)
            self._host.conclude(_own_failure_or(last, stopped, job))
        else:
            if job.keeps_checkpoints:
                remove_tree(checkpoint_folder(self._context, staged.launch))
            reason = (
                ""
                if last.code
                else missing_outputs(job.supervision.expected_outputs, job.folder, job.value_file)
            )
            if job.supervision.fork_server and not (last.code or reason):
                remove_empty_logs(job.output, job.error)
            last = last if last.code else last._replace(reason=staged.files.notice)
            last = last._replace(links_read=staged.files.links_read)
            self._host.conclude(last._replace(code=1, reason=reason) if reason else last)


def _has_work_to_save(last: LastEvent, job: Job) -> bool:
    return isinstance(last, Ended) or job.keeps_checkpoints


def _own_failure_or(ended: Ended, stopped: Stopped, job: Job) -> Ended | Stopped:
    """A job's own failure came first, and must not be hidden by that of its transfer."""
    if ended.code in (0, job.transfer.only_on_exit_code):
        return stopped
    how = f"exit {ended.code}" if ended.code > 0 else f"killed by signal {-ended.code}"
    return ended._replace(reason=f"{(ended.reason or how).removesuffix('.')}. Besides, {stopped.reason}")


def _drop(tags: list[str], wire: Wire) -> None:
    wire.say("drop", tags)
    wire.hear()
