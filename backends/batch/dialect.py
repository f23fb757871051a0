"""What the core needs to know of a batch system. A dialect builds commands and reads replies, and runs nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from dagman._backends.base.commands import Answer
from dagman._backends.batch.settings import BatchSettings, read_settings
from dagman._backends.worker.batch.node import EndCause, NodeConventions, logged_cause
from dagman.common.problems import Problem
from dagman.common.tables import Readers
from dagman.job import Job

#: Yields commands, is sent the answer to each, and returns what `Dialect.lasting_trouble` would.
Inquiry = Generator[Sequence[str], Answer, str | None]


class BatchRequest(NamedTuple):
    """What a job asks for, as options of the submit command. Jobs with equal requests can share an array."""

    queue: tuple[str, ...]  # the options that decide which submit limits apply
    rest: tuple[str, ...]
    gpus: int = 0  # how many the job's first node must give it


class BatchSubmission(NamedTuple):
    """One call of the submit command."""

    request: BatchRequest
    script: str  # the path of a Bash script, ending in BATCH.sh
    log_stem: str  # both streams of the job with index N are to be appended to STEM.N.log
    indexes: range
    is_array: bool
    label: str  # names the nodes of the DAG, for the user's eyes
    avoided_hosts: Sequence[str]


class ClusterFacts(NamedTuple):
    name: str
    array_size: int = 1  # the most jobs in one array
    has_control_groups: bool = False  # so the kernel may kill one process of a job for memory
    preempts: bool = False  # and may then signal parts of a job without the worker's noticing


class QueueRow(NamedTuple):
    """A job, or one task of an array, as the queue shows it."""

    number: str  # the id that the job itself finds in `NodeConventions.id_variable`
    id: str  # as users know it, and as the cancel command takes it
    position: int  # its index in its array, or else `Dialect.first_index`
    state: str  # in the system's own words
    time_limit: str = ""  # for messages; in seconds, if the dialect `hides_time_limits`
    nodes: str = ""
    reason: str = ""
    batch: str = ""  # BATCH of the script BATCH.sh that it runs


class QueueState(Enum):
    QUEUED = auto()
    RUNNING = auto()
    SUSPENDED = auto()
    ENDING = auto()  # its script is over, and the node cleans up
    SUCCEEDED = auto()
    FAILED = auto()

    @property
    def is_over(self) -> bool:
        return self in (QueueState.SUCCEEDED, QueueState.FAILED)


class CommandFailure(Enum):
    OUTAGE = auto()  # the controller is out of reach, and may have taken the job all the same
    UNSURE = auto()  # nothing tells whether it took the job, or why not
    FULL = auto()  # it will take the job later, or in a smaller array
    QUEUE_LIMIT = auto()  # the same, but only as the user's own jobs leave the queue
    TROUBLE = auto()  # a fault of this machine or of a service, which may pass or may not
    FINAL = auto()


class Dialect(ABC):
    #: How the system shows itself to its jobs, with its name.
    node: ClassVar[NodeConventions]
    #: The commands that submit, list and cancel jobs, and then any others that must be on PATH.
    programs: ClassVar[Sequence[str]]
    #: What its table, a category or a submit file can ask for besides `time`. There, each key has the prefix.
    requests: ClassVar[Readers] = {}
    prefix: ClassVar[str]
    #: The keys of `requests` that HTCondor's batch_queue, batch_project and batch_extra_submit_args stand for.
    standard_commands: ClassVar[Mapping[str, str]] = {}
    #: Its further settings, whose values are in `settings.own`.
    own_settings: ClassVar[Readers] = {}
    #: A pattern for the names of the variables that an enclosing job has set, or that would steer the commands.
    dropped_variables: ClassVar[str] = "(?!)"
    #: A pattern for the `options` with which a job cannot share an allocation, as with several nodes.
    unshared_options: ClassVar[str] = "-"
    #: True if a job that meets its time limit looks as if it was cancelled. How long it ran then decides.
    hides_time_limits: ClassVar[bool] = False
    #: The system rounds a time limit up to a multiple of so many seconds, and so does a packed job's pool.
    time_step: ClassVar[int] = 1
    first_index: ClassVar[int] = 1  # of an array

    def __init__(self, table: Mapping[str, Any], name: str) -> None:
        """Raises InvalidInput for a bad setting in its table of dagman.toml, which is called `name`."""
        self.settings: BatchSettings = read_settings(
            table, name, self.requests, self.own_settings, self.prefix, self.standard_commands
        )

    @property
    def cluster(self) -> str | None:
        """Which cluster the settings choose, if there is a choice. It cannot change while a run has jobs."""
        return None

    @abstractmethod
    def cluster_command(self) -> Sequence[str]:
        """It is run before any other, until it has worked."""

    @abstractmethod
    def cluster_in(self, answer: Answer) -> ClusterFacts | None:
        """None if the command has failed."""

    def advice_on_unknown_cluster(self, answer: Answer) -> str | None:
        """The next step, if that command has failed since the settings name a cluster that does not exist."""
        return None

    # Submitting

    @abstractmethod
    def request(self, job: Job, category: str | None) -> BatchRequest:
        """From `job.resources` and `settings.asked(job, category)`. May raise InvalidInput."""

    def time_limit(self, job: Job, category: str | None) -> float | None:
        """In seconds, if the job states one."""
        seconds = self.settings.asked(job, category).get("time")
        return (
            None if seconds is None else float(max(1, math.ceil(seconds / self.time_step)) * self.time_step)
        )

    def allows_arrays(self, folder: str) -> bool:
        """Whether the tasks of an array can each have a log in this folder."""
        return True

    @abstractmethod
    def submit_command(self, submission: BatchSubmission) -> Sequence[str]:
        """The system must not run the job again by itself: that is for the manager to do."""

    @abstractmethod
    def job_id_in(self, output: str) -> str | None:
        """Of the job or array that the submit command has made."""

    @abstractmethod
    def failure_of(self, answer: Answer, array_size: int, has_like_jobs: bool) -> CommandFailure:
        """Of a command that did not do its work. `has_like_jobs`: the system has taken the same request before."""

    def advice_on_refusal(self, complaint: str, words: Sequence[str]) -> str:
        """The next step after this submit command was refused for good."""
        return f"Check the job's requests, and [{self.settings.table}] in dagman.toml."

    # For `dag check`

    def trial_command(self, request: BatchRequest) -> Sequence[str] | None:
        """Submits nothing, and fails as the submit command would. None if the system has no such command."""
        return None

    def limits_commands(self) -> Sequence[Sequence[str]]:
        """They list the cluster's kinds of node and its limits. Each is run at most once."""
        return ()

    def problem_of_trial(
        self, request: BatchRequest, trial: Answer, limits: Sequence[Answer]
    ) -> Problem | None:
        """After a trial that has worked, or has been refused for good. `limits` has the answers to those commands."""
        if not trial.code:
            return None
        words = [*request.queue, *request.rest]
        message = f"{self.node.system} would refuse {' '.join(words)}: {trial.complaint}"
        return Problem(message, hint=self.advice_on_refusal(trial.complaint, words))

    # Watching

    @abstractmethod
    def queue_command(self, user_id: int, user_name: str) -> Sequence[str]:
        """Lists all jobs of this user."""

    @abstractmethod
    def rows_in(self, answer: Answer) -> list[QueueRow] | None:
        """None unless the list is known to be whole: a job that is not in it counts as over."""

    @abstractmethod
    def state_of(self, row: QueueRow) -> QueueState:
        """RUNNING, if the state is not known."""

    def why_waiting(self, row: QueueRow) -> str:
        """For `dag status`. Nothing for a job that runs."""
        return f"queued in {self.node.system}" if self.state_of(row) is QueueState.QUEUED else ""

    def lasting_trouble(self, row: QueueRow) -> str | None:
        """What to do about a job that is queued for a reason which waiting does not remove."""
        return None

    def inquiry(self, row: QueueRow) -> Inquiry | None:
        """The same, where only further commands can tell. It is made once for like jobs that have waited."""
        return None

    def trouble_of_all(self, rows: Sequence[QueueRow]) -> str | None:
        """The same, for a reason that lasts only because it keeps all of the user's jobs waiting."""
        return None

    def cause_of(self, row: QueueRow | None, log: str) -> EndCause:
        """Why the system ended a job, by its last row, if it still has one, and the end of its log."""
        is_requeued = row is not None and self.state_of(row) is QueueState.QUEUED
        return EndCause.REQUEUED if is_requeued else logged_cause(self.node, log)

    def advice_on_time(self, job: Job, category: str | None) -> str:
        return self.settings.how_to_raise_time(job, category)

    def advice_on_memory(self, job: Job, category: str | None) -> str | None:
        """What to raise instead, if it is not request_memory that decides how much memory the job gets."""
        return None

    # Cancelling

    @abstractmethod
    def cancel_command(self, ids: Sequence[str]) -> Sequence[str]:
        """Removes these jobs, queued or running."""

    def has_cancel_failed(self, answer: Answer) -> bool:
        """Of that command or the next. That a job is gone already is no failure."""
        return answer.code != 0

    def signal_command(self, ids: Sequence[str]) -> Sequence[str] | None:
        """Sends TERM to the scripts of these jobs, and to no other process. Without one, the worker finds a note."""
        return None
