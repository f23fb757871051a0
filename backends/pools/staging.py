"""The launches of one host whose files travel: what is on its way, and what follows when it has arrived.

All in the backend's thread. `cargo` does the moving, in the threads of `movers`.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from dagman._backends.base.tasks import checkpoint_folder
from dagman._backends.pools.file_sessions import FileSessions, StagingStep
from dagman._backends.pools.machine import Machine, in_a_sandbox
from dagman._backends.pools.staged_files import StagedFiles
from dagman._backends.ssh.session import SshSession
from dagman._backends.worker.files import staging
from dagman._backends.worker.job.execution import missing_outputs
from dagman._backends.worker.job.program import SHORTAGES
from dagman._backends.worker.job.scratch import remove_tree
from dagman._backends.worker.protocol import Hold, Task
from dagman.backend import Context, Ended, HoldCode, Interrupted, Launch, Refused, Stopped, Waiting
from dagman.common.transfer_errors import PermanentError
from dagman.job import Job

if TYPE_CHECKING:
    from dagman._backends.pools.host import Host, Owner

FOLLOW_SECONDS = 2.0
TRANSIT = "transit"  # in the backend's folder
_MEND = "Mend that, and release the job"

Last = Ended | Stopped | Interrupted | Refused


@dataclass(slots=True)
class _Shipment:
    launch: Launch  # as it runs on the host
    cargo: StagedFiles
    errand: StagingStep | None = None
    last: Last | None = None  # what the pool said, until the files are back
    due: float = 0.0
    reason: str = ""  # why it waits, as last told
    stalled_since: float | None = None  # since when no login has got its files across


class HostStaging:
    def __init__(
        self, host: "Host", context: Context, owner: "Owner", new_session: Callable[[], SshSession]
    ) -> None:
        self._host = host
        self._context = context
        self._owner = owner
        self._new_session = new_session
        self._movers = FileSessions(new_session)
        self._shipments: dict[str, _Shipment] = {}
        self._undropped: list[str] = []

    def open(self, machine: Machine) -> None:
        """The host is connected, and has dropped the stages that nobody needs."""
        self._movers, self._undropped = FileSessions(self._new_session), []
        for tag, placed in self._host.placed.items():
            if placed.travels and not placed.is_told and tag not in self._shipments:
                launch = machine.settled(in_a_sandbox(placed.launch))
                self._add(launch, machine.tasks.make(launch), machine)
        for shipment in self._shipments.values():
            if shipment.last:
                self._fetch_last(shipment)

    def close(self) -> None:
        self._movers.close()
        for shipment in self._shipments.values():
            shipment.errand = shipment.stalled_since = None

    def hurry(self) -> None:
        self._movers.hurry()

    def join(self, deadline: float) -> None:
        self._movers.join(deadline)

    def send(self, launch: Launch) -> Refused | Stopped | None:
        """Have its files sent, and then the task. Returns the last event of a launch that cannot run."""
        machine = self._host.machine
        assert machine
        launch = in_a_sandbox(launch)
        task = machine.tasks.match(launch)
        if not isinstance(task, Task):
            return task
        shipment = self._add(machine.settled(launch), task, machine)
        self._start(shipment, shipment.cargo.send, self._sent)
        return None

    def collect(self, launch: Launch, last: Last) -> None:
        """Have its files fetched, and then this event told."""
        shipment = self._shipments[launch.tag]
        shipment.last = last._replace(reason=shipment.cargo.in_own_words(last.reason))
        if not shipment.errand:
            self._fetch_last(shipment)

    def abandon(self, tag: str) -> None:
        shipment = self._shipments.pop(tag, None)
        if shipment and shipment.errand:
            self._movers.abandon(shipment.errand)
            shipment.errand = None

    def drop(self, tags: list[str]) -> None:
        self._undropped += tags

    def tend(self, now: float) -> None:
        self._movers.keep_up()
        if self._undropped:
            self._movers.add(StagingStep(partial(_drop, self._undropped), lambda _: None))
            self._undropped = []
        for tag, shipment in self._shipments.items():
            if shipment.errand or now < shipment.due:
                continue
            if shipment.last:
                self._fetch_last(shipment)
            elif not self._host.placed[tag].is_sent:
                self._start(shipment, shipment.cargo.send, self._sent)
            elif shipment.cargo.is_followed and self._host.placed[tag].started_at:
                self._start(shipment, shipment.cargo.follow, self._followed)

    def _add(self, launch: Launch, task: Task, machine: Machine) -> _Shipment:
        cargo = StagedFiles(task, launch.job, machine.stages, os.path.join(self._context.folder, TRANSIT))
        shipment = self._shipments[launch.tag] = _Shipment(launch, cargo)
        return shipment

    def _start(
        self, shipment: _Shipment, work: Callable[[staging.Wire], Any], then: Callable[[_Shipment, Any], None]
    ) -> None:
        def done(outcome: Any) -> None:
            if shipment.errand is errand:
                shipment.errand = shipment.stalled_since = None
                shipment.due = time.monotonic() + FOLLOW_SECONDS
                if isinstance(outcome, Exception) and not isinstance(outcome, Hold | OSError):
                    raise outcome
                then(shipment, outcome)

        def delayed(fault: Exception) -> None:
            if shipment.errand is errand:
                self._stalled(shipment, fault)

        soon = self._owner.call_soon
        errand = shipment.errand = StagingStep(
            work, lambda outcome: soon(partial(done, outcome)), lambda fault: soon(partial(delayed, fault))
        )
        self._movers.add(errand)

    def _stalled(self, shipment: _Shipment, fault: Exception) -> None:
        """The host answers, and yet no further login carries the files. Work that was done there is worth waiting
        for as long as for a host that is away."""
        host, last, tag, job = self._host, shipment.last, shipment.launch.tag, shipment.launch.job
        shipment.stalled_since = shipment.stalled_since or time.monotonic()
        is_refused = isinstance(fault, PermanentError)
        is_overdue = time.monotonic() - shipment.stalled_since >= host.lost_after
        cause = str(fault).removesuffix(".") or "the connection was lost"
        failed = f"a second login to {host.name}, for its files, failed: {cause}."
        if not host.placed[tag].is_sent and (is_refused or is_overdue):
            host.conclude(Stopped(time.time(), tag, HoldCode.INPUT_TRANSFER, f"{failed} {_MEND}."))
        elif isinstance(last, Ended) and is_overdue:
            reason = f"{failed} {_MEND}, which then runs again."
            host.conclude(_after(last, Stopped(time.time(), tag, HoldCode.OUTPUT_TRANSFER, reason), job))
        elif last and (is_overdue or (is_refused and not _has_work_to_save(last, job))):
            host.conclude(last)
        else:
            until = host.deadline(shipment.stalled_since) if last or not host.placed[tag].is_sent else ""
            self._explain(shipment, f"its files wait for a second login to {host.name}{until}: {cause}")

    def _explain(self, shipment: _Shipment, reason: str) -> None:
        if reason != shipment.reason:
            shipment.reason = reason
            self._owner.emit(Waiting(time.time(), shipment.launch.tag, reason))

    def _sent(self, shipment: _Shipment, outcome: Task | Hold | OSError) -> None:
        now, tag = time.time(), shipment.launch.tag
        if isinstance(outcome, Task):
            self._explain(shipment, "")
            self._host.send([outcome])
        elif isinstance(outcome, Hold):
            self._host.conclude(Stopped(now, tag, *outcome.args), is_suspect=False)
        elif shipment.cargo.is_here(outcome) and outcome.errno in SHORTAGES:
            self._explain(shipment, f"{outcome.filename}: {outcome.strerror}; trying again")
        elif shipment.cargo.is_here(outcome):
            reason = f"cannot write {outcome.filename}: {outcome.strerror}. Mend that, and release the job."
            self._host.conclude(Stopped(now, tag, HoldCode.INPUT_TRANSFER, reason, outcome.errno or 0), False)
        else:
            reason = (
                f"cannot send its files to {self._host.name}: {outcome.filename}: {outcome.strerror}. "
                "Make room, or set `folder` for the host in dagman.toml."
            )
            self._host.conclude(Stopped(now, tag, HoldCode.INPUT_TRANSFER, reason, outcome.errno or 0))

    def _followed(self, shipment: _Shipment, _: object) -> None:
        """A fault here is met again at the end, where it counts."""
        self._explain(shipment, "")
        if shipment.last:
            self._fetch_last(shipment)

    def _fetch_last(self, shipment: _Shipment) -> None:
        work = partial(shipment.cargo.collect, is_finished=isinstance(shipment.last, Ended))
        self._start(shipment, work, self._collected)

    def _collected(self, shipment: _Shipment, outcome: Hold | OSError | None) -> None:
        last, job = shipment.last, shipment.launch.job
        assert last
        if isinstance(outcome, OSError) and outcome.errno in SHORTAGES:  # finished work is worth waiting for
            self._explain(shipment, f"cannot bring back its files: {outcome.strerror}; trying again")
        elif not isinstance(last, Ended):
            self._host.conclude(last)
        elif isinstance(outcome, Hold):
            stopped = Stopped(time.time(), last.tag, *outcome.args)
            self._host.conclude(_after(last, stopped, job), is_suspect=False)
        elif outcome:
            reason = f"cannot fetch its files from {self._host.name}: {outcome.filename}: {outcome.strerror}"
            stopped = Stopped(time.time(), last.tag, HoldCode.OUTPUT_TRANSFER, reason, outcome.errno or 0)
            self._host.conclude(_after(last, stopped, job))
        else:
            if job.supervision.checkpoint_exit_code is not None:
                remove_tree(checkpoint_folder(self._context, shipment.launch))
            reason = "" if last.code else missing_outputs(job.supervision.expected_outputs, job.folder)
            last = last if last.code else last._replace(reason=shipment.cargo.notice)
            self._host.conclude(last._replace(code=1, reason=reason) if reason else last)


def _has_work_to_save(last: Last, job: Job) -> bool:
    return isinstance(last, Ended) or job.supervision.checkpoint_exit_code is not None


def _after(ended: Ended, stopped: Stopped, job: Job) -> Ended | Stopped:
    """A job's own failure came first, and must not be hidden by that of its transfer."""
    if ended.code in (0, job.transfer.only_on_exit_code):
        return stopped
    how = f"exit {ended.code}" if ended.code > 0 else f"killed by signal {-ended.code}"
    return ended._replace(reason=f"{(ended.reason or how).removesuffix('.')}. Besides, {stopped.reason}")


def _drop(tags: list[str], wire: staging.Wire) -> None:
    wire.say("drop", tags)
    wire.hear()
