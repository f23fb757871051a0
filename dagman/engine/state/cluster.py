"""A node's jobs, as the engine knows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from dagman.backend import Ended, HeldThere, Launch, Progress, Stopped
from dagman.engine.facts import JobHeld, JobRemoved, Submitted
from dagman.engine.state.nodes import FAILED
from dagman.job import Job

if TYPE_CHECKING:
    from dagman.engine.state.dag import DagState

# HTCondor's values of JobStatus.
IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)

# DAGMan's values of $RETURN for what has no exit code.
NOT_SUBMITTED = -1001
JOB_SKIPPED = -1004

HELD_BY_USER = "held by dag hold"


class Venue:
    """A backend as the engine sees it: the jobs that wait to be handed over, best first."""

    __slots__ = ("applies_policy", "backend", "heap", "queue_length", "waiting")

    def __init__(self, backend: str, queue_length: int, applies_policy: bool = False) -> None:
        self.backend = backend
        self.queue_length = queue_length
        self.applies_policy = applies_policy
        self.heap: list[tuple[tuple[int, int], int, int, JobState]] = []
        self.waiting = 0  # handed over, and not yet running


class Cluster:
    """The jobs of one attempt of a node."""

    __slots__ = (
        *(
            "begun",
            "dag",
            "descriptions",
            "doom",
            "failures",
            "first_failure",
            "holds",
            "jobs",
            "node",
            "rank",
        ),
        *("dag_status", "failed_count", "ready_at", "submitted", "unfinished", "unreadable", "venue"),
    )

    def __init__(self, dag: "DagState", node: int, submitted: Submitted, rank: int) -> None:
        self.dag = dag
        self.node = node
        self.submitted = submitted
        self.rank = rank
        self.ready_at = submitted.time
        # $(DAG_STATUS) and $(FAILED_COUNT) as they were when it was submitted
        self.dag_status = dag.status_code
        self.failed_count = dag.count(FAILED) if dag.failures else 0
        self.jobs = [JobState(self, process, submitted.time) for process in range(submitted.jobs)]
        self.unfinished = submitted.jobs
        self.failures = self.holds = 0
        self.first_failure: JobState | None = None
        self.begun = False
        self.doom = ""  # why the rest of its jobs must be removed
        # What the submit file says is not journalled: it is read again after a restart or an edit.
        self.descriptions: Sequence[Job] | None = None
        self.venue: Venue | None = None
        self.unreadable = ""

    @property
    def failed(self) -> bool:
        tolerance = self.dag.specs[self.node].tolerance
        if tolerance is None:
            return self.failures > self.dag.settings.failure_tolerance
        return self.failures > (
            len(self.jobs) * tolerance.amount // 100 if tolerance.percent else tolerance.amount
        )


class JobState:
    """One job through all its launches. Rarely used fields are class defaults, which cost a new job nothing."""

    status = IDLE
    tag: str | None = None  # of its live launch
    backend = ""
    host = ""
    backend_id = ""
    launches = starts = completions = holds = losses = 0
    first_started = started = 0.0
    ended: Ended | None = None  # its latest exit
    outcome: Ended | Stopped | None = None  # the end of a launch, until it is decided what follows
    code = 0
    hold: JobHeld | HeldThere | None = None  # the latest
    hold_codes: Mapping[int, int] = MappingProxyType({})  # how often it was held for each
    hold_stderr = ""
    removal: JobRemoved | None = None
    refusal = ""
    waiting_reason = ""
    progress: Progress | None = None
    peak_memory_kib = 0
    memory_mib = 0  # replaces its request, after a memory kill
    outdated = False  # its description was edited after its live launch was made

    # Errands that are owed, and cleared when they are handed out.
    cancel_owed = withdraw_owed = release_owed = False

    # Not state, but where the agenda has it.
    queued = False
    counted_in: Venue | None = None
    check_at = 0.0
    start_at: float | None = None
    static_ad: Any = None

    def __init__(self, cluster: Cluster, process: int, time: float) -> None:
        self.cluster = cluster
        self.process = process
        self.entered = time  # its present status

    @property
    def finished(self) -> bool:
        return self.status in (REMOVED, COMPLETED)

    @property
    def description(self) -> Job:
        assert self.cluster.descriptions is not None
        job = self.cluster.descriptions[self.process]
        if self.memory_mib > job.resources.memory_mib:
            attributes = {
                name: text for name, text in job.attributes.items() if name.lower() != "requestmemory"
            }
            return replace(
                job, resources=job.resources._replace(memory_mib=self.memory_mib), attributes=attributes
            )
        return job

    def as_launch(self, tag: str, job: Job) -> Launch:
        cluster = self.cluster
        dag, submitted = cluster.dag, cluster.submitted
        return Launch(
            tag,
            job,
            submitted.node,
            dag.specs[cluster.node].category,
            submitted.cluster,
            self.process,
            (-job.priority, cluster.rank),
            dag.id,
            submitted.time,
            ready_at=self.entered if self.starts or self.losses or self.holds else cluster.ready_at,
        )
