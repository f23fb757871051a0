"""What is known of each launch, from its arrival until the journal has its last event.

Times here are by the monotonic clock.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from dagman._backends.base.tasks import report_of
from dagman._backends.batch.settings import SlurmSettings
from dagman._backends.batch.slurm.options import BatchRequest
from dagman._backends.batch.slurm.replies import QUEUED, QueueRow, SlurmCommands
from dagman._backends.batch.spool import Batch, Spool
from dagman._backends.worker.batch.node import Evidence
from dagman._backends.worker.protocol import Task
from dagman._backends.worker.reports import Report
from dagman.backend import Ended, Event, Interrupted, Launch, Notice, Refused, Started, Stopped, Waiting

Last = Ended | Stopped | Interrupted | Refused

_NOTICE_SECONDS = 3600  # before the same notice is given again


class Stage(Enum):
    UNSENT = auto()
    SENDING = auto()
    UNSURE = auto()  # sbatch failed in a way that leaves open whether Slurm took the job
    SENT = auto()  # or adopted


@dataclass(eq=False, slots=True)
class BatchLaunch:
    launch: Launch
    stage: Stage
    since: float  # when it reached that stage
    request: BatchRequest | None = None  # neither this nor the task is known of an adopted launch
    task: Task | None = None
    batch: Batch | None = None
    position: int = 0
    job_id: str = ""
    seen_at: float | None = None  # when Slurm last showed that it has the job
    state: str = ""  # as it showed it then
    stuck_since: float | None = None  # since when it is queued for a reason that waiting does not remove
    waiting: str = ""  # the reason that the manager has been told

    begun_at: float | None = None  # when we learnt that it has a start record
    started: Started | None = None  # that record, which the worker makes before it fetches the job's files
    is_announced: bool = False  # whether the manager has been told that the program runs
    progress: Report | None = None
    shortage: str = ""  # what the worker waits for
    result: Last | None = None  # the worker's word, which Slurm's may overrule
    result_at: float = 0
    evidence: Evidence = field(default_factory=Evidence)

    over_at: float | None = None  # when we learnt that Slurm is done with it
    fate: QueueRow | None = None  # how; None if Slurm knows it no more

    cancelled_at: float | None = None  # when it was cancelled, if it had begun by then
    last: Last | None = None  # it will run nothing more, and gets this event once its job is seen gone
    lingers_since: float | None = None  # since when it has that event, and is not seen gone
    scancels: int = 0
    scancel_due: float = 0
    scancel_error: str = ""  # of the latest call
    scancelled_at: float | None = None  # when the latest call that worked was answered

    @property
    def tag(self) -> str:
        return self.launch.tag

    @property
    def job_key(self) -> tuple[int, int]:
        """The same for each launch of one job."""
        return self.launch.cluster, self.launch.process

    @property
    def is_gone(self) -> bool:
        """A job that Slurm has requeued is over, but not gone."""
        return self.over_at is not None and self.state not in QUEUED

    def note_begun(self, now: float) -> None:
        if self.begun_at is None:
            self.begun_at = now
        if self.stage is Stage.UNSENT:  # an sbatch that seemed to have failed did get through
            self.stage = Stage.SENT

    def is_run_by(self, row: QueueRow) -> bool:
        return self.started is not None and self.started.backend_id == row.number


class BatchLaunches:
    def __init__(self, spool: Spool, emit: Callable[[Event], None]) -> None:
        self.spool = spool
        self.emit = emit
        self.live: dict[str, BatchLaunch] = {}
        self.concluded: dict[str, BatchLaunch] = {}  # until the journal has their last event
        self.cluster: SlurmCommands | None = None  # once Slurm has told
        self.is_queue_empty = False  # whether the latest squeue showed no live job of the user's
        self.strays: set[str] = set()  # the ids of jobs that are still queued for launches that are over
        self.good_nodes: set[str] = set()  # where jobs have started
        self.bad_nodes: dict[str, float] = {}  # each with the time when it was set aside
        # By job: how often in a row its script has failed before the program, and when to send it again.
        self.false_starts: dict[tuple[int, int], tuple[int, float]] = {}
        self.changed_at = time.monotonic()
        self._noticed_at: dict[str, float] = {}

    @property
    def settings(self) -> SlurmSettings:
        return self.spool.settings

    def add(self, ticket: BatchLaunch) -> None:
        self.live[ticket.tag] = ticket
        self.touch()

    def named(self, tags: Iterable[str]) -> list[BatchLaunch]:
        return [self.live[tag] for tag in dict.fromkeys(tags) if tag in self.live]

    def touch(self) -> None:
        """Something has happened, so more is likely to."""
        self.changed_at = time.monotonic()

    def tell_waiting(self, ticket: BatchLaunch, reason: str) -> None:
        if ticket.last or ticket.cancelled_at is not None:
            cause = (
                f"scancel failed, and is tried again: {ticket.scancel_error}"
                if ticket.scancel_error
                else reason
            )
            reason = f"its Slurm job is being cancelled, and is not yet seen gone{cause and ': '}{cause}"
        if reason != ticket.waiting and ticket.tag in self.live:
            ticket.waiting = reason
            self.emit(Waiting(time.time(), ticket.tag, reason, ticket.job_id))

    def notice(self, text: str) -> None:
        now = time.monotonic()
        if text not in self._noticed_at or now - self._noticed_at[text] > _NOTICE_SECONDS:
            self._noticed_at[text] = now
            self.emit(Notice(time.time(), text))

    def conclude(self, ticket: BatchLaunch, last: Last) -> None:
        self.concluded[ticket.tag] = self.live.pop(ticket.tag)
        self.emit(last)
        self.touch()

    def conclude_once_gone(self, ticket: BatchLaunch, last: Last) -> None:
        if ticket.stage is Stage.UNSENT or ticket.is_gone:
            self.conclude(ticket, last._replace(time=time.time()))
        elif not ticket.last:
            ticket.last = last
            self.tell_waiting(ticket, "")
            self.touch()

    def rule_out(self, ticket: BatchLaunch, last: Last) -> bool:
        """End a launch so that it never begins. False if it is too late, or if the disk forbids it for now."""
        if ticket.last:
            return True
        if ticket.begun_at is not None:
            return False
        if ticket.batch:
            try:
                if not self.spool.rule_out(report_of(last)):
                    ticket.note_begun(time.monotonic())
                    return False
            except OSError as error:
                self.tell_waiting(ticket, cannot_write(error))
                return False
        self.conclude_once_gone(ticket, last)
        return True

    def journalled(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Last) and (ticket := self.concluded.pop(event.tag, None)) and ticket.batch:
                self.spool.forget(ticket.batch, ticket.position)


def cannot_write(error: OSError) -> str:
    return f"cannot write to the run's folder: {error.strerror}; trying again"
