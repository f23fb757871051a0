"""A run's jobs from its journal alone. No DAG file is read, so it is quick, and holds whatever became of those."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dagman import backend
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.engine.state.dag import COMPLETED, HELD, IDLE, REMOVED, RUNNING
from dagman.folder.register import RegisteredRun
from dagman.job import NOTHING
from dagman.journal.private import REFERENCE_MARK, reveal
from dagman.journal.records import decode, decode_all, opening_of

SUSPENDED = 7  # a JobStatus that is only shown: to the engine, such a job is running
_BLOCK = 1 << 18


class DagRecord:
    def __init__(self, opened: facts.DagOpened, run: "RunRecord", parent: "DagRecord | None") -> None:
        self.opened, self.run, self.parent = opened, run, parent
        self.path: str = f"{parent.path}{opened.node}/" if parent else ""
        self.job = JobRecord(self, None, opened.dag, 0, opened.time)  # which stands for DAGMan's own
        self.job.status, self.job.starts, self.job.started = RUNNING, 1, opened.time
        self.retries: dict[str, int] = {}
        self.edits: dict[str, dict[str, str]] = {}
        self.held_nodes: set[str] = set()
        self.ended_nodes: set[str] = set(opened.done)


class JobRecord:
    """Rarely used fields are class defaults, which cost a new job nothing."""

    status = IDLE
    is_gone = False  # it has left the queue
    is_launched = is_suspended = False
    node = ""  # only where there is no `submitted` to tell
    retry = starts = completions = holds = suspensions = 0
    first_started = started = wall_seconds = 0.0
    host = ""
    ended: backend.Ended | None = None
    code: int | None = None
    hold: facts.JobHeld | backend.HeldThere | None = None
    removal_reason: str | None = None
    memory_mib = 0  # its request, after a memory kill
    attributes: Mapping[str, str] = NOTHING  # those that it has set itself

    def __init__(
        self, dag: DagRecord, submitted: facts.Submitted | None, cluster: int, process: int, time: float
    ) -> None:
        self.dag = dag
        self.submitted = submitted
        self.cluster, self.process = cluster, process  # as users know it
        self.entered = time

    @property
    def is_dagman(self) -> bool:
        return self is self.dag.job

    @property
    def shown_status(self) -> int:
        return SUSPENDED if self.is_suspended else self.status

    @property
    def node_name(self) -> str:
        return self.submitted.node if self.submitted else self.node

    @property
    def process_in_node(self) -> int:
        return self.process if self.submitted and self.submitted.jobs > 1 else 0

    def move(self, status: int, time: float) -> None:
        if self.status == RUNNING:
            self.wall_seconds += max(0.0, time - self.started)
            self.is_suspended = False
        self.status, self.entered = status, time

    def leave(self, status: int, time: float) -> None:
        self.move(status, time)
        self.is_gone = True


class RunRecord:
    """It moves jobs as `engine.state.jobs` does, and a test holds the two together."""

    def __init__(self, entry: RegisteredRun, *, keep_gone: bool = False) -> None:
        self.entry = entry
        self.dags: dict[int, DagRecord] = {}
        self.is_superseded = False  # a later run of its DAG has begun
        self.is_paused = False
        self.batch_name = ""
        self._keep_gone = keep_gone
        self._gone: list[JobRecord] = []
        self._jobs: dict[tuple[int, int], JobRecord] = {}
        self._launches: dict[str, JobRecord] = {}
        handlers = self._handlers()
        for fact in self._facts(tuple(map(opening_of, (facts.RunStarted, *handlers)))):
            if type(fact) is not facts.RunStarted:
                handlers[type(fact)](fact)
            elif fact.run_id != entry.run_id:
                self.is_superseded = True
                break
            else:
                self.batch_name = fact.options.get("job_commands", {}).get("batch_name", "")

    @property
    def root(self) -> DagRecord | None:
        return next(iter(self.dags.values()), None)

    @property
    def jobs(self) -> list[JobRecord]:
        """Those of its nodes that are in the queue, and with `keep_gone` all others."""
        return [*self._jobs.values(), *self._gone]

    def _facts(self, openings: tuple[bytes, ...]) -> Iterator[Fact]:
        journal = self.entry.folder.journal
        with open(journal, "rb") as file:
            file.seek(self.entry.offset)
            while block := file.readlines(_BLOCK):
                lines = [line for line in block if line.startswith(openings)]
                found = decode_all(lines) or [*filter(None, map(decode, lines))]
                has_references = REFERENCE_MARK in b"".join(lines)
                yield from (reveal(fact, journal) for fact in found) if has_references else found
                if not block[-1].endswith(b"\n"):
                    return  # its rest is on the way, and must not pass for a line of its own

    def _handlers(self) -> dict[type, Callable[[Any], object]]:
        def of_job(method: Callable[[JobRecord, Any], object]) -> Callable[[Any], object]:
            return lambda fact: (job := self._jobs.get((fact.cluster, fact.process))) and method(job, fact)

        def of_launch(method: Callable[[JobRecord, Any], object]) -> Callable[[Any], object]:
            return lambda fact: (job := self._launches.get(fact.tag)) and method(job, fact)

        def of_dag(method: Callable[[DagRecord, Any], object]) -> Callable[[Any], object]:
            return lambda fact: (dag := self.dags.get(fact.dag)) and method(dag, fact)

        return {
            facts.DagOpened: self._dag_opened,
            facts.DagStopping: of_dag(self._dag_stopping),
            facts.DagClosed: of_dag(self._dag_closed),
            facts.Paused: self._paused,
            facts.Submitted: self._submitted,
            facts.NodeRetried: of_dag(self._node_retried),
            facts.NodesReset: of_dag(self._nodes_reset),
            facts.NodesEdited: of_dag(self._nodes_edited),
            facts.NodesHeld: of_dag(lambda dag, fact: dag.held_nodes.update(fact.nodes)),
            facts.NodesReleased: of_dag(lambda dag, fact: dag.held_nodes.difference_update(fact.nodes)),
            **dict.fromkeys((facts.NodeDone, facts.NodeFailed), of_dag(self._node_ended)),
            facts.Launched: self._launched,
            backend.Started: of_launch(_started),
            backend.Suspended: of_launch(_suspended),
            backend.Chirped: of_launch(_chirped),
            backend.Ended: of_launch(self._ended),
            **dict.fromkeys(
                (backend.Stopped, backend.Interrupted, backend.Refused), of_launch(self._cut_short)
            ),
            facts.JobHeld: of_job(_held),
            backend.HeldThere: of_launch(_held),
            facts.JobReleased: of_job(_idle_again),
            **dict.fromkeys((backend.ReleasedThere, backend.RequeuedThere), of_launch(_idle_again)),
            facts.JobRequeued: of_job(self._requeued),
            facts.JobCompleted: of_job(self._completed),
            facts.JobRemoved: of_job(self._removed),
        }

    def _dag_opened(self, fact: facts.DagOpened) -> None:
        self.dags[fact.dag] = DagRecord(fact, self, self.dags.get(fact.parent))

    def _dag_stopping(self, dag: DagRecord, fact: facts.DagStopping) -> None:
        if fact.how in ("removed", "killed"):
            dag.job.removal_reason = fact.reason
            dag.job.move(REMOVED, fact.time)
        self.is_paused &= dag.parent is not None

    def _dag_closed(self, dag: DagRecord, fact: facts.DagClosed) -> None:
        dag.job.code, dag.job.completions = fact.code, 1
        dag.job.leave(COMPLETED if dag.job.removal_reason is None else REMOVED, fact.time)

    def _paused(self, fact: facts.Paused) -> None:
        self.is_paused = fact.paused

    def _node_retried(self, dag: DagRecord, fact: facts.NodeRetried) -> None:
        dag.retries[fact.node] = dag.retries.get(fact.node, 0) + 1

    def _node_ended(self, dag: DagRecord, fact: facts.NodeDone | facts.NodeFailed) -> None:
        dag.ended_nodes.add(fact.node)

    def _nodes_reset(self, dag: DagRecord, fact: facts.NodesReset) -> None:
        dag.ended_nodes.difference_update(fact.nodes)
        for node in fact.nodes:
            dag.retries.pop(node, None)

    def _nodes_edited(self, dag: DagRecord, fact: facts.NodesEdited) -> None:
        priority = {} if fact.priority is None else {"priority": str(fact.priority)}
        for node in () if fact.inside else fact.nodes:
            dag.edits[node] = {**dag.edits.get(node, NOTHING), **fact.commands, **priority}

    def _submitted(self, fact: facts.Submitted) -> None:
        dag, cluster, time = self.dags[fact.dag], fact.cluster, fact.time
        for process in range(fact.jobs):
            job = self._jobs[cluster, process] = JobRecord(dag, fact, cluster, process, time)
            if dag.retries:
                job.retry = dag.retries.get(fact.node, 0)
        for process in fact.kept:
            del self._jobs[cluster, process]

    def _launched(self, fact: facts.Launched) -> None:
        cluster, process, _ = fact.tag.split(".")
        if job := self._jobs.get((int(cluster), int(process))):
            self._launches[fact.tag], job.is_launched = job, True

    def _ended(self, job: JobRecord, fact: backend.Ended) -> None:
        del self._launches[fact.tag]
        job.is_launched, job.ended, job.code = False, fact, fact.code
        job.completions += 1
        if job.submitted and not job.submitted.policy:
            self._leave(job, REMOVED if fact.code == backend.JOB_REMOVED else COMPLETED, fact.time)

    def _cut_short(
        self, job: JobRecord, fact: backend.Stopped | backend.Interrupted | backend.Refused
    ) -> None:
        del self._launches[fact.tag]
        job.is_launched = False
        if job.removal_reason is not None:
            self._leave(job, REMOVED, fact.time)
        elif job.status == RUNNING:
            job.move(IDLE, fact.time)

    def _requeued(self, job: JobRecord, fact: facts.JobRequeued) -> None:
        job.memory_mib = fact.memory_mib or job.memory_mib
        if job.removal_reason is None:
            job.move(IDLE, fact.time)
        else:
            self._leave(job, REMOVED, fact.time)

    def _completed(self, job: JobRecord, fact: facts.JobCompleted) -> None:
        job.code = fact.code
        self._leave(job, COMPLETED, fact.time)

    def _removed(self, job: JobRecord, fact: facts.JobRemoved) -> None:
        job.removal_reason = fact.reason
        if job.is_launched:
            job.move(REMOVED, fact.time)
        else:
            self._leave(job, REMOVED, fact.time)

    def _leave(self, job: JobRecord, status: int, time: float) -> None:
        job.leave(status, time)
        del self._jobs[job.cluster, job.process]
        if self._keep_gone:
            self._gone.append(job)


def _started(job: JobRecord, fact: backend.Started) -> None:
    if job.status == IDLE:
        job.move(RUNNING, fact.time)
    job.starts += 1
    job.started, job.first_started, job.host = fact.time, job.first_started or fact.time, fact.host


def _suspended(job: JobRecord, fact: backend.Suspended) -> None:
    if job.status == RUNNING:
        job.is_suspended, job.entered = bool(fact.reason), fact.time
        job.suspensions += job.is_suspended


def _chirped(job: JobRecord, fact: backend.Chirped) -> None:
    job.attributes = fact.laid_over(job.attributes)


def _held(job: JobRecord, fact: facts.JobHeld | backend.HeldThere) -> None:
    if job.status not in (HELD, REMOVED):
        job.hold = fact
        job.holds += 1
        job.move(HELD, fact.time)


def _idle_again(
    job: JobRecord, fact: facts.JobReleased | backend.ReleasedThere | backend.RequeuedThere
) -> None:
    if job.status != REMOVED:
        job.move(IDLE, fact.time)
