"""What the engine remembers of a DAG: its nodes, their attempts and their jobs, which all point at each other.

Facts change it through `moves` (nodes), `jobs`, `scripts`, `phases` (the whole DAG) and `steering` (commands).
"""

import itertools
import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush
from types import MappingProxyType
from typing import Any, NamedTuple

from dagman.backend import Ended, HeldThere, Launch, Progress, Stopped, Suspended
from dagman.engine.facts import (
    DagOpened,
    DagStopping,
    DiskUsed,
    JobHeld,
    JobRemoved,
    NodeFailed,
    ScriptKind,
    StopKind,
    Submitted,
)
from dagman.engine.state.launch_limit import LaunchLimit
from dagman.engine.state.nodes import DONE, FAILED, SUBMITTED, NodeTable
from dagman.engine.state.ready import ReadyQueue, Throttle
from dagman.graph.model import Dag
from dagman.graph.spec import Kind, NodeSpec, Role
from dagman.job import Job
from dagman.settings import Settings

SEVERITY: dict[StopKind, int] = {"drained": 1, "halted": 1, "aborted": 2, "removed": 2, "killed": 3}
_STATUS_CODES: dict[StopKind, int] = {"aborted": 3, "drained": 4, "removed": 4, "killed": 4, "halted": 6}
_NODE_FAILED_STATUS = 2


# HTCondor's values of JobStatus.
IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)

# DAGMan's values of $RETURN for what has no exit code.
NOT_SUBMITTED = -1001
JOB_SKIPPED = -1004

HELD_BY_USER = "held by dag hold"
_NONE_KEPT: frozenset[int] = frozenset()
MAX_LOSSES = 5  # of one job or script, before it is held or fails


class BackendQueue:
    """A backend as the engine sees it: the jobs that wait to be handed over, best first."""

    __slots__ = ("applies_policy", "backend", "heap", "length_key", "queue_length", "waiting")

    def __init__(
        self, backend: str, queue_length: int, applies_policy: bool = False, length_key: str = ""
    ) -> None:
        self.backend = backend
        self.queue_length = queue_length
        self.length_key = length_key  # the setting behind it
        self.applies_policy = applies_policy
        self.heap: list[tuple[tuple[int, int], int, int, JobState]] = []
        self.waiting = 0  # handed over, and not yet running


class Cluster:
    """The jobs of one attempt of a node."""

    __slots__ = (
        "begun", "dag", "dag_status", "descriptions", "failed_count", "failures", "first_failure", "holds", "jobs",
        "kept", "limit",
        "node", "queue", "rank", "ready_at", "removal_reason", "submitted", "unfinished", "unreadable",
    )  # fmt: skip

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
        self.kept = frozenset(submitted.kept) if submitted.kept else _NONE_KEPT
        for process in submitted.kept:
            self.jobs[process].status = COMPLETED
        self.unfinished = submitted.jobs - len(submitted.kept)
        self.failures = self.holds = 0
        self.first_failure: JobState | None = None
        self.begun = False
        self.removal_reason = ""  # set once its unfinished jobs are to be removed
        # What the submit file says is not journalled: it is read again after a restart or an edit.
        self.descriptions: Sequence[Job] | None = None
        self.queue: BackendQueue | None = None
        self.limit: LaunchLimit | None = None
        self.unreadable = ""

    @property
    def node_name(self) -> str:
        """In full, as OUTER/INNER for a node of a sub-DAG."""
        return self.dag.path + self.submitted.node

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
    is_submit_failure = False  # as in its latest `Refused`
    waiting_reason = ""
    is_unknown = False  # as in `Waiting`
    suspension: Suspended | None = None  # the latest of its live launch
    progress: Progress | None = None
    chirped: Mapping[str, str] = MappingProxyType({})  # the attributes that it has set, the latest last
    chirp_updates = 0  # of its live launch
    checkpoint_number = 0  # as in `CheckpointChosen`
    inherited_checkpoint = ""  # likewise
    has_checkpoint = False  # of that number
    starts_afresh = False  # its next launch has other parameters than its last
    peak_memory_kib = 0
    memory_mib = 0  # replaces its request, after a memory kill
    disk_kib = 0  # likewise, after it has outgrown its disk
    outdated = False  # its description was edited after its live launch was made

    # Actions that it still needs. Each flag is cleared when its action is handed out.
    cancel_owed = withdraw_owed = release_owed = False

    # The dispatcher's own notes, which a replay does not bring back.
    queued = False
    counted_in: BackendQueue | None = None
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
    def why_suspended(self) -> str:
        return self.suspension.reason if self.suspension else ""

    @property
    def description(self) -> Job:
        assert self.cluster.descriptions is not None
        job = self.cluster.descriptions[self.process]
        if self.memory_mib > job.resources.memory_mib:
            job = _with_request(job, "requestmemory", memory_mib=self.memory_mib)
        if self.disk_kib > job.resources.disk_kib:
            job = _with_request(job, "requestdisk", disk_kib=self.disk_kib)
        return job

    def stamp(self, now: float) -> tuple[float, int, int]:
        """The first fields of every fact about it."""
        return now, self.cluster.submitted.cluster, self.process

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
            checkpoint_number=self.checkpoint_number,
            inherited_checkpoint=self.inherited_checkpoint,
        )


class JobTable:
    """Every unfinished job of a run."""

    def __init__(self, agenda: "Agenda") -> None:
        self.agenda = agenda
        self.clusters: dict[int, Cluster] = {}
        self.live: dict[str, JobState] = {}  # by tag
        self.stuck: dict[JobState, None] = {}  # held or refused
        self.awaiting_room: dict[JobState, None] = {}
        # Told to stop, and not yet known to have: by job, when it was told.
        self.unconfirmed: dict[JobState, float] = {}

    def add(self, cluster: Cluster) -> None:
        self.clusters[cluster.submitted.cluster] = cluster
        cluster.dag.count_idle(cluster, cluster.unfinished)
        self.review(cluster)

    def find(self, cluster: int, process: int) -> JobState | None:
        found = self.clusters.get(cluster)
        return found.jobs[process] if found and not found.jobs[process].finished else None

    def review(self, cluster: Cluster) -> None:
        for job in cluster.jobs:
            if not job.finished:
                self.agenda.jobs[job] = None

    def remove_all(self, cluster: Cluster, reason: str) -> None:
        if not cluster.removal_reason:
            cluster.removal_reason = reason
            self.review(cluster)

    def recall(self, job: JobState) -> None:
        """Get it back from its backend, unless it has begun."""
        job.withdraw_owed = job.tag is not None and job.status == IDLE
        self.agenda.jobs[job] = None


class ScriptRun(NamedTuple):
    dag: "DagState"
    node: int
    kind: ScriptKind
    began: float


class ExitCodes(NamedTuple):
    """How each part of an attempt ended. A PRE script that did not run has -1, as in DAGMan's macros."""

    pre: int
    job: int
    post: int | None
    job_id: str


class SucceededJobs(NamedTuple):
    """Of a node with several jobs, in an attempt that the others made fail."""

    processes: list[int]
    total: int


class Attempt:
    """One try of a node. Its `code` is that of the last part that ran: PRE script, jobs or POST script."""

    code = 0
    reason = ""
    stderr = ""
    error_file = ""
    pre_code = -1
    job_code = 0
    post_code: int | None = None
    cluster: Cluster | None = None
    inner_id = 0  # of the sub-DAG that it runs
    script_tag: str | None = None
    script_losses = 0
    number = 0  # set only where the count of retries does not tell it
    given_up = False
    called_off = False  # told to end: a success still counts, a failure leaves the node waiting
    discarded = False  # told to end, and even a success leaves the node waiting

    @property
    def exit_codes(self) -> ExitCodes:
        job = self.cluster and self.cluster.first_failure
        job_id = f"{job.cluster.submitted.cluster}.{job.process}" if job else f"{self.inner_id}.0"
        return ExitCodes(self.pre_code, self.job_code, self.post_code, job_id)

    def end_part(self, code: int, reason: str = "", stderr: str = "", error_file: str = "") -> None:
        if code and self.code:
            # A POST script that fails after its job did must not hide why the job failed.
            self.reason = f"{self.reason}; then {reason}"
            self.stderr = self.stderr or stderr
        else:
            self.reason, self.stderr, self.error_file = reason, stderr, error_file
        self.code = code


class Agenda:
    """What the engine must look at next. A replay may leave stale entries, so each is checked at its turn."""

    def __init__(self) -> None:
        self.dags: OrderedDict[DagState, None] = OrderedDict()
        self.jobs: OrderedDict[JobState, None] = OrderedDict()
        self.script_cancels: dict[str, None] = {}  # by tag
        self.timers: list[tuple[float, int, Callable[[], object]]] = []
        self.arrivals = itertools.count(1)  # orders the nodes of all DAGs by when they got ready
        self.disk: DiskUsed | None = None  # which says why the ready nodes of any DAG wait for room
        self._timer_numbers = itertools.count()

    def at(self, due: float, wake: Callable[[], object]) -> None:
        heappush(self.timers, (due, next(self._timer_numbers), wake))

    def review_at(self, due: float, job: JobState) -> None:
        self.at(due, partial(self.jobs.setdefault, job, None))

    def fire_timers(self, now: float) -> None:
        while self.timers and self.timers[0][0] <= now:
            heappop(self.timers)[2]()


class DagState:
    def __init__(
        self,
        opened: DagOpened,
        dag: Dag,
        settings: Settings,
        parent: "DagState | None",
        jobs: JobTable,
        agenda: Agenda,
        work_behind: Sequence[int] | None = None,
    ) -> None:
        self.id = opened.dag
        self.opened = opened
        self.dag = dag
        self.graph = graph = dag.graph
        self.settings = settings
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        # "OUTER/" for a sub-DAG: the start of its nodes' full names.
        self.path: str = f"{parent.path}{opened.node}/" if parent else ""
        self.specs: Sequence[NodeSpec] = graph.specs
        self.jobs = jobs
        self.agenda = agenda
        self.work_behind = work_behind

        self.throttles = {name: Throttle(name, limit) for name, limit in dag.category_limits.items()}
        self.services = dict.fromkeys(graph.with_role(Role.SERVICE))
        self.final = next(iter(graph.with_role(Role.FINAL)), None)
        self.provisioner = next(iter(graph.with_role(Role.PROVISIONER)), None)
        throttle_of = self._assign_throttles()
        self.nodes = NodeTable(graph, throttle_of, self.services)
        self.attempts: dict[int, Attempt] = {}
        # When each node's last parent ended. Infinite once it has been submitted, so that a further try starts afresh.
        self.ready_at = array("d", [math.inf]) * len(graph.names)
        self.retries_used: dict[int, int] = {}
        self.failures: dict[int, NodeFailed] = {}
        self.failure_codes: dict[int, ExitCodes] = {}
        self.succeeded_jobs: dict[int, SucceededJobs] = {}  # until the node is submitted again
        self.wanted: set[int] | None = None  # under --only, the nodes that may start
        self.cut_short: set[int] = set()  # by a stop; they are waiting again
        self.inner_failures: dict[int, list[tuple[str, NodeFailed]]] = {}  # of sub-DAGs that have closed
        self.inners: dict[int, DagState] = {}
        self.scripts: dict[str, ScriptRun] = {}
        self.scripts_running: dict[ScriptKind, int] = {"pre": 0, "post": 0, "hold": 0}
        self.idle_jobs = self.jobs_submitted = self.jobs_failed = 0
        self.next_start = 0.0  # under a limit on starts per second

        self.stop: DagStopping | None = None
        self.stop_owed: DagStopping | None = None  # an abort, or its parent's stop, as yet without a time
        self.halted = self.winding_up = self.provisioned = False
        self.max_jobs = settings.max_jobs
        self.held_nodes: set[int] = set()
        self.edits: dict[int, dict[str, str]] = {}
        self.was_reset = False  # whether any node was sent back to waiting
        self.reset_nodes: set[int] = set()  # sub-DAGs among these ignore their rescue files
        self.opened_nodes: set[int] = set()  # sub-DAGs whose rescue files, if any, are of this run
        self.steered_categories: set[str] = set()

        # A node in PRE, READY or POST that has nothing running is in one of these.
        self.queue_keys: list[int | None] = []
        self.ready_jobs = ReadyQueue(self.queue_keys, throttle_of)
        self.ready_others = ReadyQueue(self.queue_keys, throttle_of)  # these are not held back by idle jobs
        self.ready_pre = ReadyQueue(self.queue_keys)
        self.ready_post = ReadyQueue(self.queue_keys)
        self.delayed: dict[int, float] = {}
        self.held_back: set[int] = set()  # would be in a queue, but for `dag hold`
        self.verdicts_owed: OrderedDict[int, None] = OrderedDict()
        self.hold_scripts_owed: deque[int] = deque()
        self.done_at_start = 0

    # Questions

    def count(self, *states: int) -> int:
        """Its nodes in these states. Services do not count."""
        return sum(self.nodes.counts[state] - self.nodes.service_counts[state] for state in states)

    @property
    def max_jobs_used(self) -> int:
        return self.count(SUBMITTED) - len(self.nodes.uncounted)

    @property
    def is_at_max_jobs(self) -> bool:
        return self.max_jobs > 0 and self.max_jobs_used >= self.max_jobs

    def with_outer_nodes(self, node: int) -> Iterator[tuple["DagState", int]]:
        """The node, then the sub-DAG nodes that it runs inside."""
        dag = self
        yield dag, node
        while outer := dag.parent:
            yield outer, outer.graph.index[dag.opened.node]
            dag = outer

    @property
    def status_code(self) -> int:
        """DAGMan's DAG_STATUS."""
        if self.stop:
            return _STATUS_CODES[self.stop.how] if self.stop.code else 0
        return _NODE_FAILED_STATUS if self.failures else 0

    def stops(self, node: int) -> bool:
        """Whether a stop is under way that applies to this node. Only a kill applies to the FINAL node."""
        return self.stop is not None and (node != self.final or self.stop.how == "killed")

    def unfinished_node(self, name: str) -> int | None:
        """The node of a fact that begins a part, unless an edit of the DAG took it out or marked it DONE."""
        node = self.graph.index.get(name)
        return None if node is None or self.nodes.states[node] == DONE else node

    def is_left_out(self, node: int) -> bool:
        return self.wanted is not None and node not in self.wanted

    def count_left_out(self) -> int:
        """The nodes that are not done, and that --only leaves for a later run."""
        if self.wanted is None:
            return 0
        wanted_undone = sum(self.nodes.states[node] != DONE for node in self.wanted)
        return self.nodes.size - self.nodes.counts[DONE] - wanted_undone

    def starts_over(self, node: int) -> bool:
        """Whether this sub-DAG node is to ignore its rescue files."""
        return node in self.reset_nodes or (self.opened.forced and node not in self.opened_nodes)

    def fails_fast(self, node: int) -> bool:
        tolerance = self.specs[node].tolerance
        if tolerance and tolerance.fail_fast is not None:
            return tolerance.fail_fast
        return self.settings.remove_jobs_on_failure

    def priority(self, node: int) -> int:
        return self.settings.priority + self.specs[node].priority

    # Small changes

    def count_idle(self, cluster: Cluster, change: int) -> None:
        # A service that cannot start is never given up on, so it must not keep the others from starting.
        if self.specs[cluster.node].kind is Kind.JOB and cluster.node not in self.services:
            if self.idle_jobs >= self.settings.max_idle:
                self.agenda.dags[self] = None
            self.idle_jobs += change

    def set_counted(self, node: int, counted: bool) -> None:
        self.nodes.set_counted(node, counted)
        self.agenda.dags[self] = None

    def owe_stop(self, how: StopKind, reason: str, code: int = 1) -> None:
        if all(stop is None or SEVERITY[stop.how] < SEVERITY[how] for stop in (self.stop, self.stop_owed)):
            self.stop_owed = DagStopping(0, self.id, how, reason, code)
            self.agenda.dags[self] = None

    def change_specs(self, nodes: Iterable[int], **changes: Any) -> None:
        if self.specs is self.graph.specs:
            self.specs = list(self.specs)
        assert isinstance(self.specs, list)
        changed: dict[NodeSpec, NodeSpec] = {}
        for node in nodes:
            spec = self.specs[node]
            if spec not in changed:
                changed[spec] = spec._replace(**changes)
            self.specs[node] = changed[spec]

    def all_failures(self) -> Iterable[tuple[str, NodeFailed]]:
        """Each failed node by its full name. A failed sub-DAG stands for the nodes that failed inside it."""
        for node, failure in self.failures.items():
            yield from self.inner_failures.get(node) or [(self.path + failure.node, failure)]

    def _assign_throttles(self) -> list[Throttle | None] | None:
        categories = {self.specs[node].category for node in self.graph.samples} - {None}
        for name in filter(None, categories - self.throttles.keys()):
            self.throttles[name] = Throttle(name, None)
        return [self.throttles.get(spec.category or "") for spec in self.specs] if categories else None


def _with_request(job: Job, attribute: str, **amount: int) -> Job:
    attributes = {name: text for name, text in job.attributes.items() if name.lower() != attribute}
    return replace(job, resources=job.resources._replace(**amount), attributes=attributes)
