"""The state of each batch launch, from its arrival until the journal has its last event. Times are monotonic."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from dagman._backends.base.launches import LastEvent, LaunchEntry, LaunchTable
from dagman._backends.batch.dialect import BatchRequest, ClusterFacts, Dialect, QueueRow, QueueState
from dagman._backends.batch.settings import BatchSettings
from dagman._backends.batch.spool import Batch, Spool
from dagman._backends.worker.batch.node import Evidence
from dagman._backends.worker.batch.single import AllocationTask
from dagman._backends.worker.protocol import Task
from dagman.backend import Checkpointed, Event, Progress, Started

# The longest that a command may take; one may sleep for minutes while its controller is full.
COMMAND_SECONDS = 300


class State(Enum):
    UNSENT = auto()
    SENDING = auto()  # the submit command runs
    UNSURE = auto()  # it failed in a way that leaves open whether the system took the job
    QUEUED = auto()  # the system took it, or it was adopted
    RUNNING = auto()  # it has a start record
    REPORTED = auto()  # it has the worker's result, which the system's word may overrule
    DROPPED = auto()  # the system is done with it, and it has no start record
    OVER = auto()  # the system is done with it, and it had begun
    LEAVING = auto()  # it will run nothing more, and gets its last event once its job is seen gone
    GONE = auto()


class News(Enum):
    SUBMITTING = auto()
    TAKEN = auto()
    NOT_TAKEN = auto()
    UNCLEAR = auto()
    BEGAN = auto()
    RESULT = auto()
    ALIVE = auto()  # the queue shows that its job lives
    ENDED = auto()  # the queue shows that it is over
    MISSING = auto()  # the queue does not show it
    DECIDED = auto()  # its last event is known


_ONCE_SENT = {News.BEGAN: State.RUNNING, News.DECIDED: State.LEAVING}
_ONCE_BEGUN = {News.ENDED: State.OVER, News.MISSING: State.OVER, News.DECIDED: State.LEAVING}
#: Other news leaves the state as it is.
_NEXT_STATE: dict[State, dict[News, State]] = {
    # It can begin if a submit command that seemed to have failed did get through.
    State.UNSENT: {News.SUBMITTING: State.SENDING, News.BEGAN: State.RUNNING, News.DECIDED: State.GONE},
    State.SENDING: {News.TAKEN: State.QUEUED, News.NOT_TAKEN: State.UNSENT, News.UNCLEAR: State.UNSURE, **_ONCE_SENT},
    State.UNSURE: {News.ALIVE: State.QUEUED, News.ENDED: State.DROPPED, News.MISSING: State.UNSENT, **_ONCE_SENT},
    State.QUEUED: {News.ENDED: State.DROPPED, News.MISSING: State.DROPPED, **_ONCE_SENT},
    State.RUNNING: {News.RESULT: State.REPORTED, **_ONCE_BEGUN},
    State.REPORTED: _ONCE_BEGUN,
    State.DROPPED: {News.BEGAN: State.OVER, News.ALIVE: State.QUEUED, News.DECIDED: State.GONE},
    State.OVER: {News.ALIVE: State.RUNNING, News.DECIDED: State.GONE},
    State.LEAVING: {News.NOT_TAKEN: State.GONE, News.ENDED: State.GONE, News.MISSING: State.GONE},
    State.GONE: {},
}  # fmt: skip


@dataclass(eq=False, slots=True)
class BatchLaunch(LaunchEntry):
    state: State
    request: BatchRequest | None = None  # neither this nor the task is known of an adopted launch
    task: Task | AllocationTask | None = None
    batch: Batch | None = None
    position: int = 0  # its index in the batch
    since: float = field(default_factory=time.monotonic)  # when it reached its state

    job_id: str = ""
    # When the submit command answered; infinite while it runs. An earlier query says nothing of the launch.
    sent_at: float = field(default_factory=time.monotonic)
    seen_at: float = -math.inf  # when the system last showed that it has the job
    queue_state: QueueState | None = None  # as it showed it last
    time_limit: str = ""  # likewise
    fate: QueueRow | None = None  # the row that showed it over

    # Its start record, which the worker makes before it fetches the job's files.
    started: Started | None = None
    is_announced: bool = False  # whether the manager has been told that the program runs
    progress: Progress | None = None
    checkpointed: Checkpointed | None = None
    chirp_updates: int = 0  # as far as the manager has been told
    shortage: str = ""  # what the worker waits for
    result: LastEvent | None = None
    evidence: Evidence = field(default_factory=Evidence)
    last: LastEvent | None = None  # from LEAVING on

    is_cancelled: bool = False  # after it had begun
    cancel_calls: int = 0
    cancel_due: float = 0
    cancel_error: str = ""  # of the latest call
    cancel_taken_at: float = 0  # when the latest call that worked was answered

    def note(self, news: News) -> None:
        """The one place where the state changes."""
        if state := _NEXT_STATE[self.state].get(news):
            # Over, and not yet gone.
            is_requeued = state is State.GONE and self.queue_state is QueueState.QUEUED
            self.state, self.since = State.LEAVING if is_requeued else state, time.monotonic()

    @property
    def has_begun(self) -> bool:
        return self.state in (State.RUNNING, State.REPORTED, State.OVER)

    @property
    def is_over(self) -> bool:
        return self.state in (State.DROPPED, State.OVER, State.GONE)

    @property
    def job_key(self) -> tuple[int, int]:
        """The same for each launch of one job."""
        return self.launch.cluster, self.launch.process

    def is_run_by(self, row: QueueRow) -> bool:
        return self.started is not None and self.started.backend_id == row.number


class BatchLaunches(LaunchTable[BatchLaunch]):
    """With what the submitter, the watcher and the canceller have learnt of the cluster."""

    def __init__(self, dialect: Dialect, spool: Spool, emit: Callable[[Event], None]) -> None:
        super().__init__(emit)
        self.dialect = dialect
        self.system = dialect.node.system
        self.submit_program, self.queue_program, self.cancel_program = dialect.programs[:3]
        self.spool = spool
        self.cluster: ClusterFacts | None = None  # once the system has told
        self.is_queue_empty = False  # whether the latest query showed no live job of the user's
        self.strays: set[str] = set()  # the ids of jobs that are still queued for launches that are over
        self.good_nodes: set[str] = set()  # where jobs have started
        self.bad_nodes: dict[str, float] = {}  # each with the time when it was set aside
        # By job: how often in a row its script has failed before the program, and when to send it again.
        self.false_starts: dict[tuple[int, int], tuple[int, float]] = {}
        # By job: how long it ran until `EndCause.WARNED`.
        self.warned_after: dict[tuple[int, int], float] = {}
        self.changed_at = time.monotonic()

    @property
    def settings(self) -> BatchSettings:
        return self.dialect.settings

    def touch(self) -> None:
        """Something has happened, so more is likely to."""
        self.changed_at = time.monotonic()

    def explain(self, entry: BatchLaunch, reason: str) -> None:
        """Tell why it waits. A cancel that is under way comes first."""
        if entry.last or entry.is_cancelled:
            if entry.cancel_error:
                reason = f"{self.cancel_program} failed, and is tried again: {entry.cancel_error}"
            reason = (
                f"its {self.system} job is being cancelled, and is not yet seen gone{reason and ': '}{reason}"
            )
        self.tell_waiting(entry, reason, entry.job_id)

    def conclude(self, last: LastEvent) -> None:
        super().conclude(last)
        self.touch()

    def conclude_once_gone(self, entry: BatchLaunch, last: LastEvent) -> None:
        entry.last = last
        entry.note(News.DECIDED)
        self.touch()
        if entry.state is State.GONE:
            self.conclude(last._replace(time=time.time()))
        else:
            self.explain(entry, "")

    def rule_out(self, *lasts: LastEvent) -> None:
        """End live launches so that they never begin, unless it is too late or the disk forbids it for now."""
        open_lasts = [
            last for last in lasts if not (self.live[last.tag].last or self.live[last.tag].has_begun)
        ]
        written = [last for last in open_lasts if self.live[last.tag].batch]
        try:
            claims = self.spool.rule_out(written) if written else []
        except OSError as error:
            for last in written:
                self.explain(self.live[last.tag], cannot_write(error))
            open_lasts, written, claims = (
                [last for last in open_lasts if not self.live[last.tag].batch],
                [],
                [],
            )
        begun = {last.tag for last, is_claimed in zip(written, claims, strict=True) if not is_claimed}
        for last in open_lasts:
            if last.tag in begun:
                self.live[last.tag].note(News.BEGAN)
            else:
                self.conclude_once_gone(self.live[last.tag], last)

    def forget(self, events: Iterable[Event]) -> None:
        """The journal has these events, so the files of the launches that they ended can go."""
        if written := [(entry.batch, entry.position) for entry in self.journalled(events) if entry.batch]:
            self.spool.forget(written)


def cannot_write(error: OSError) -> str:
    return f"cannot write to the run's folder: {error.strerror}; trying again"
