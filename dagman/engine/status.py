"""A node's state and the reason for it, in the words that commands show and select by."""

from typing import Literal, NamedTuple

from dagman.engine.state.dag import HELD, HELD_BY_USER, IDLE, RUNNING, Cluster, DagState, JobState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, PRE, READY, SUBMITTED, WAITING
from dagman.graph.spec import Kind
from dagman.settings import LOCAL, STORK

_MOST_ATTRIBUTES, _LONGEST_VALUE = 4, 40

# waiting: for parents. ready: for a limit. queued: for its backend. blocked: an ancestor failed.
# stopping: a job of it was told to stop, and may still run.
StateName = Literal[
    "waiting", "ready", "queued", "running", "stopping", "retrying", "held", "done", "failed", "blocked"
]


LEFT_OUT = "left out by --only"
RUNS_LAST = "it is the FINAL node, and runs when the others have ended"
PAUSED = "the run is paused"
# The journal does not tell which limit or time it waits for, so only the live manager can say more.
NOT_HANDED_OVER = "it has not gone to its backend yet"


class NodeStatus(NamedTuple):
    state: StateName
    reason: str = ""
    since: float = 0  # when it began to run, or when its wait will end


def status_of(dag: DagState, node: int) -> NodeStatus:
    state = dag.nodes.states[node]
    if state == DONE:
        return NodeStatus("done")
    if state == FAILED:
        return NodeStatus("failed", dag.failures[node].reason)
    if state == FUTILE:
        return NodeStatus("blocked", "an ancestor has failed")
    attempt = dag.attempts.get(node)
    if attempt and attempt.script_tag:
        script = dag.scripts[attempt.script_tag]
        return NodeStatus("running", f"{script.kind.upper()} script", script.began)
    if state == SUBMITTED:
        return _of_submitted(dag, node)
    if node in dag.held_nodes and not dag.stops(node):  # a hold ends with its run
        return NodeStatus("held", HELD_BY_USER)
    if state == WAITING and dag.is_left_out(node):
        return NodeStatus("waiting", LEFT_OUT)
    if state == WAITING:
        return NodeStatus("waiting", RUNS_LAST if node == dag.final and not dag.stop else why_waiting(dag))
    part = "PRE" if state == PRE else "POST"
    if due := dag.delayed.get(node):
        if state == READY and (attempt or node not in dag.retries_used):
            return NodeStatus("ready", "its file is not to be seen yet", due)
        if attempt:
            return NodeStatus("ready", f"its {part} script asked to be run later", due)
        return NodeStatus(
            "retrying", f"attempt {dag.retries_used[node] + 1} of {dag.specs[node].retries + 1}", due
        )
    if state == READY:
        return NodeStatus("ready", why_not_started(dag, dag.specs[node].category, dag.specs[node].kind))
    if state == PRE and (dag.halted or why_no_disk(dag)):
        return NodeStatus("ready", why_not_started(dag, None))
    return NodeStatus("ready", f"its {part} script waits for its turn (-max{part.lower()})")


def why_waiting(dag: DagState) -> str:
    if dag.stop:
        return "the run was stopped first"
    if dag.winding_up:
        return 'it is left for the next "dag submit"'
    if dag.provisioned or dag.provisioner is None:
        return "parents still to finish"
    return f'the PROVISIONER node "{dag.path}{dag.graph.names[dag.provisioner]}" is not ready'


def why_not_started(dag: DagState, category: str | None, kind: Kind = Kind.JOB) -> str:
    """What holds back a ready node."""
    if dag.halted:
        return f"the halt file {dag.dag.files[0]}.halt is there"
    if category is not None and (throttle := dag.throttles[category]).full:
        return f'category "{dag.path}{category}" is full ({throttle.used} of {throttle.limit})'
    if dag.is_at_max_jobs:
        whose = f' of the sub-DAG "{dag.path[:-1]}"' if dag.parent else ""
        return f"-maxjobs{whose} is reached ({dag.max_jobs_used} of {dag.max_jobs})"
    if kind is Kind.JOB and 0 < dag.settings.max_idle <= dag.idle_jobs:
        return f"-maxidle is reached ({dag.idle_jobs} of {dag.settings.max_idle} jobs wait to start)"
    if waiting := why_no_disk(dag):
        return waiting
    if dag.settings.starts_per_second:
        return f"at most {dag.settings.starts_per_second:g} nodes start each second"
    return "next in line"


def why_no_disk(dag: DagState) -> str:
    return dag.agenda.disk.waiting if dag.agenda.disk else ""


def hold_reason(dag: DagState, node: int) -> str | None:
    """Why it is held, or is to be once its jobs have stopped. None if it is neither."""
    attempt = dag.attempts.get(node)
    for job in attempt.cluster.jobs if attempt and attempt.cluster else ():
        if job.status == HELD and job.hold:
            return job.hold.reason
    is_over = dag.nodes.states[node] in (DONE, FAILED, FUTILE)
    return HELD_BY_USER if node in dag.held_nodes and not is_over else None


def order_for(job: JobState) -> Literal["hold", "removal", ""]:
    """The order to stop that its backend has yet to confirm, or to be sent."""
    if job.tag is None:
        return ""
    dag = job.cluster.dag
    if job.removal or job.cluster.removal_reason:
        return "removal"
    is_to_be_held = job.status != HELD and job.cluster.node in dag.held_nodes
    return "hold" if is_to_be_held or job in dag.jobs.unconfirmed else ""


def host_of(job: JobState) -> str:
    """Of its present launch. An idle job has at most that of an earlier one."""
    return "" if job.status == IDLE else job.host


def whereabouts(backend: str, backend_id: str, host: str) -> str:
    name = f"{backend} id {backend_id}" if backend_id else backend
    return f"on {host} ({name})" if host else f"at {name}"


def may_still_run(where: str, order: str, reason: str) -> str:
    return f"its job may still run {where}, as its {order} is not confirmed" + (
        f": {reason}" if reason else ""
    )


def _of_submitted(dag: DagState, node: int) -> NodeStatus:
    attempt = dag.attempts[node]
    if inner := dag.inners.get(node):
        return NodeStatus(
            "running", f"sub-DAG, {inner.count(DONE)} of {inner.nodes.size} done", inner.opened.time
        )
    jobs = [job for job in attempt.cluster.jobs if not job.finished] if attempt.cluster else []
    if stopping := next((job for job in jobs if order_for(job)), None):
        where = whereabouts(stopping.backend, stopping.backend_id, host_of(stopping))
        return NodeStatus("stopping", may_still_run(where, order_for(stopping), stopping.waiting_reason))
    if (reason := hold_reason(dag, node)) is not None:
        return NodeStatus("held", reason)
    if running := next((job for job in jobs if job.status == RUNNING), None):
        reason = running.waiting_reason or _suspension(running) or _latest_attributes(running)
        return NodeStatus("running", reason, running.started)
    return _of_idle(jobs[0]) if jobs else NodeStatus("running")


def _suspension(job: JobState) -> str:
    return job.why_suspended and f"suspended on {job.host}, as {job.why_suspended}"


def _latest_attributes(job: JobState) -> str:
    """The last few that it has set through Chirp."""
    latest = list(job.chirped.items())[-_MOST_ATTRIBUTES:]
    return ", ".join(f"{name} = {text[:_LONGEST_VALUE]}" for name, text in sorted(latest))


def _of_idle(job: JobState) -> NodeStatus:
    if job.start_at and job.tag is None:
        return NodeStatus(
            "queued", "the time of its deferral_time or cron_ commands has not come", job.start_at
        )
    usual = _in_line_at(job.backend) if job.tag else _why_not_handed_over(job.cluster)
    return NodeStatus("queued", job.refusal or job.waiting_reason or usual)


def _why_not_handed_over(cluster: Cluster) -> str:
    if (queue := cluster.queue) is None:
        return NOT_HANDED_OVER
    if cluster.limit and cluster.limit.is_reached:
        return cluster.limit.why_reached()
    if queue.length_key and queue.waiting >= queue.queue_length:
        return f"{queue.length_key} of [{queue.backend}] is reached ({queue.waiting} of {queue.queue_length})"
    return _in_line_at(queue.backend)


def _in_line_at(backend: str) -> str:
    """For a job of which its backend has said nothing. Only the local pool is known to start a job once it can."""
    if backend == STORK:
        return "it waits for its turn in the Stork queue"
    return "no slot is free" if backend == LOCAL else f"it waits for its turn at {backend}"
