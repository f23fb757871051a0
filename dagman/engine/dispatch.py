"""Decisions about jobs: what follows each change, and which job goes to its backend next."""

from collections.abc import Sequence
from heapq import heappop, heappush

from dagman.backend import Ended, HeldThere, HoldCode, Launch, Stopped
from dagman.engine import policy
from dagman.engine.actions import Action, Cancel, Describe, Steer, Withdraw
from dagman.engine.facts import JobFact, JobHeld, JobReleased, JobRemoved, JobRequeued, Launched
from dagman.engine.memory import larger_request
from dagman.engine.state.dag import (
    HELD,
    HELD_BY_USER,
    IDLE,
    MAX_LOSSES,
    Agenda,
    BackendQueue,
    Cluster,
    JobState,
)
from dagman.engine.state.launch_limit import LaunchLimit
from dagman.graph.model import Graph
from dagman.job import ClusterLimits, Job
from dagman.language.classad import literal

_NO_HOLD_CODE = 0
_MOST_PARENTS_NAMED = 200
_CHECK_SECONDS = (1.0, 60.0)  # the least and most between two checks of periodic expressions


class Dispatcher:
    def __init__(self, agenda: Agenda) -> None:
        self._agenda = agenda
        self._queues: dict[BackendQueue, None] = {}
        self._lone_limits: dict[int, LaunchLimit] = {}  # by the cluster's number in a lone submit file

    def describe(self, cluster: Cluster, descriptions: Sequence[Job], queue: BackendQueue) -> None:
        cluster.descriptions, cluster.queue = descriptions, queue
        self._queues[queue] = None
        if descriptions[0].cluster_limits or cluster.limit:
            self._set_limit(cluster, descriptions[0].cluster_limits or ClusterLimits(), queue)

    def _set_limit(self, cluster: Cluster, limits: ClusterLimits, queue: BackendQueue) -> None:
        """The jobs of a lone submit file are nodes, which share it. HTCondor applies that of a whole cluster itself."""
        if job_ids := cluster.dag.dag.job_ids:
            limit = self._lone_limits.setdefault(job_ids[cluster.node][0], LaunchLimit(limits))
        else:
            limit = cluster.limit or LaunchLimit(limits)
        limit.limits = ClusterLimits() if queue.applies_policy and not job_ids else limits
        cluster.limit = limit
        for job in cluster.jobs:
            if job.tag:  # from before a restart or an edit
                limit.launched(job)
                if job.status != IDLE:
                    limit.started(job)
        limit.offer_next()

    def next_launch(self, now: float) -> Launched | None:
        for queue in self._queues:
            while queue.heap and queue.waiting < queue.queue_length:
                entry = heappop(queue.heap)
                job = entry[-1]
                cluster = job.cluster
                if cluster.limit and cluster.limit.is_reached and cluster.queue is queue:
                    cluster.limit.put_back(entry, queue.heap)
                    continue
                job.queued = False
                if cluster.queue is queue and _may_launch(job) and job not in self._agenda.jobs:
                    tag = f"{cluster.submitted.cluster}.{job.process}.{job.launches + 1}"
                    return Launched(now, tag, queue.backend)
                if not job.finished:
                    self._agenda.jobs[job] = None
                if cluster.limit:
                    cluster.limit.offer_next()
        return None

    def review(self, job: JobState, now: float) -> Action | None:
        """The next thing that this job needs. It is asked again until it needs nothing."""
        cluster = job.cluster
        if job.tag is not None:
            if job.cancel_owed:
                job.cancel_owed = False
                # Where the backend can hold it, it keeps its history and checkpoints. An edit needs a new launch.
                if cluster.queue and cluster.queue.applies_policy and not (job.removal or job.outdated):
                    return Steer(job.backend, job.tag, hold=job.status == HELD)
                return Cancel(job.backend, job.tag)
            if job.withdraw_owed:
                job.withdraw_owed = False
                return Withdraw(job.backend, job.tag)
            if job.removal:
                return None
        if not isinstance(job.outcome, Ended) and (order := _by_command_or_stop(job, now)):
            return order
        if cluster.descriptions is None:
            return _without_description(job, now)
        if job.outcome:
            return _after_launch(job, job.outcome, now)
        if cluster.submitted.policy and (verdict := self._by_policy(job, now)):
            return verdict
        if job.refusal and not (cluster.submitted.policy and policy.may_clear(job, now)):
            return JobRemoved(*job.stamp(now), job.refusal)
        if not job.queued and _may_launch(job) and (job.start_at or 0) <= now:
            assert cluster.queue is not None
            job.queued = True
            order_key = (-job.description.priority, cluster.rank)
            heappush(cluster.queue.heap, (order_key, cluster.submitted.cluster, job.process, job))
        return None

    def _by_policy(self, job: JobState, now: float) -> JobFact | None:
        if _may_launch(job) and not job.queued:
            deferred_before = job.start_at is not None
            if verdict := policy.before_launch(job, now):
                return verdict
            if job.start_at is not None and not deferred_before:
                self._agenda.review_at(job.start_at, job)
        if job.is_unknown:
            job.check_at = 0  # so the next check comes after a pause, in which its host tells what was missed
            return None
        if job.why_suspended or not policy.is_periodic(job):
            return None
        # Checks thin out as a job stays the same, so that a long wait costs next to nothing.
        least, most = _CHECK_SECONDS
        pause = min(max(least, (now - job.entered) / 10), most)
        has_settled = job.entered + least / 2 <= now
        due = has_settled and 0 < job.check_at <= now
        if job.check_at <= now or job.check_at > now + pause:
            job.check_at = now + pause
            self._agenda.review_at(job.check_at, job)
        return policy.periodic(job, now) if due else None


def launch_of(job: JobState) -> Launch:
    """What its backend is handed. A job whose file cannot be read any more can still be found by its tag."""
    assert job.tag is not None
    if job.cluster.descriptions is None:
        return job.as_launch(job.tag, Job("", (), job.cluster.dag.dag.folder))
    launch = job.as_launch(job.tag, job.description)
    history = policy.history_text(job) if job.starts or job.holds or job.cluster.dag.dag.job_ids else {}
    history["DAGParentNodeNames"] = literal(_parent_names(job.cluster.dag.graph, job.cluster.node))
    if status := job.cluster.dag.status_code:
        history["DAG_Status"] = str(status)
    launch.history = history
    launch.is_service = job.cluster.node in job.cluster.dag.services
    if (queue := job.cluster.queue) and queue.applies_policy:
        launch.has_children = bool(job.cluster.dag.graph.children(job.cluster.node))
    return launch


def _parent_names(graph: Graph, node: int) -> str:
    """Like DAGMan we leave out a long list, which would make a line of m parents and n children cost m times n."""
    if not 0 < graph.parent_counts[node] <= _MOST_PARENTS_NAMED:
        return ""
    if graph.junctions:
        junctions = (vertex for vertex in graph.predecessors(node) if vertex >= len(graph.names))
        if sum(graph.parent_counts[vertex] for vertex in junctions) > _MOST_PARENTS_NAMED:
            return ""
    return ",".join([graph.names[parent] for parent in graph.parents(node)])


def _may_launch(job: JobState) -> bool:
    return job.status == IDLE and not (job.tag or job.refusal or job.outcome or job.cluster.removal_reason)


def _by_command_or_stop(job: JobState, now: float) -> JobFact | None:
    """What a stop or a command does to the job, whatever its own policy says."""
    cluster = job.cluster
    dag = cluster.dag
    if cluster.removal_reason:
        return JobRemoved(*job.stamp(now), cluster.removal_reason)
    may_finish = job.status != HELD and (cluster.begun or job.tag)  # a drain waits for such a job
    if dag.stop and dag.stops(cluster.node) and not may_finish:
        return JobRemoved(*job.stamp(now), dag.stop.reason)
    if job.release_owed:
        return JobReleased(*job.stamp(now), "released by dag release")
    if job.status == HELD:
        return None
    if dag.held_nodes and cluster.node in dag.held_nodes:
        return JobHeld(*job.stamp(now), HoldCode.USER_REQUEST, HELD_BY_USER)
    if job.losses >= MAX_LOSSES:
        reason = f"it was lost {job.losses} times: something kills the pool or the machine while it runs"
        return JobHeld(*job.stamp(now), _NO_HOLD_CODE, reason)
    return None


def _without_description(job: JobState, now: float) -> Action | None:
    cluster = job.cluster
    if not cluster.unreadable:
        return Describe(cluster)
    if job.tag is None and job.status != HELD:
        return JobHeld(*job.stamp(now), _NO_HOLD_CODE, cluster.unreadable)
    return None


def _after_launch(job: JobState, outcome: Ended | Stopped, now: float) -> JobFact:
    if isinstance(outcome, Ended):
        return policy.on_exit(job, outcome, now)
    if larger := larger_request(job, outcome):
        return JobRequeued(*job.stamp(now), *larger)
    return JobHeld(*job.stamp(now), outcome.code, outcome.reason, outcome.subcode)


def may_clear(job: JobState, now: float) -> bool:
    """Whether a held or refused job can move on without being given up."""
    if job.status == HELD and job.hold:
        if job.hold.code == HoldCode.USER_REQUEST:
            return True
        if isinstance(job.hold, HeldThere):
            return job.hold.may_clear
    if job.tag is not None:
        return True
    cluster = job.cluster
    return cluster.submitted.policy and cluster.descriptions is not None and policy.may_clear(job, now)
