"""Where a node stands, in the words that commands show and select by."""

from typing import Literal, NamedTuple

from dagman.engine.cluster import HELD, HELD_BY_USER, RUNNING, JobState
from dagman.engine.dag import DagState
from dagman.engine.nodes import DONE, FAILED, FUTILE, PRE, READY, SUBMITTED, WAITING
from dagman.graph.spec import Kind

# waiting: for parents. ready: for a limit. queued: for its backend. blocked: an ancestor failed.
Word = Literal["waiting", "ready", "queued", "running", "retrying", "held", "done", "failed", "blocked"]


class Standing(NamedTuple):
    word: Word
    reason: str = ""
    since: float = 0  # when it began to run, or when its wait will end


def standing(dag: DagState, node: int) -> Standing:
    state = dag.nodes.states[node]
    if state == DONE:
        return Standing("done")
    if state == FAILED:
        return Standing("failed", dag.failures[node].reason)
    if state == FUTILE:
        return Standing("blocked", "an ancestor has failed")
    attempt = dag.attempts.get(node)
    if attempt and attempt.script_tag:
        script = dag.scripts[attempt.script_tag]
        return Standing("running", f"{script.kind.upper()} script", script.began)
    if state == SUBMITTED:
        return _of_submitted(dag, node)
    if node in dag.held_nodes:
        return Standing("held", HELD_BY_USER)
    if state == WAITING:
        return Standing("waiting", why_waiting(dag))
    part = "PRE" if state == PRE else "POST"
    if due := dag.delayed.get(node):
        if state == READY and (attempt or node not in dag.retries_used):
            return Standing("ready", "its file is not to be seen yet", due)
        if attempt:
            return Standing("ready", f"its {part} script asked to be run later", due)
        return Standing(
            "retrying", f"attempt {dag.retries_used[node] + 1} of {dag.specs[node].retries + 1}", due
        )
    if state == READY:
        return Standing("ready", why_not_started(dag, dag.specs[node].category, dag.specs[node].kind))
    return Standing("ready", f"its {part} script waits for its turn (-max{part.lower()})")


def why_waiting(dag: DagState) -> str:
    if dag.stop:
        return "the run was stopped first"
    if dag.winding_up:
        return 'it is left for the next "dag submit"'
    return "parents still to finish" if dag.provisioned else "the PROVISIONER node is not ready"


def why_not_started(dag: DagState, category: str | None, kind: Kind = Kind.JOB) -> str:
    """What holds back a ready node."""
    if dag.halted:
        return "the halt file is there"
    if category is not None and (throttle := dag.throttles[category]).full:
        return f'category "{category}" is full ({throttle.used} of {throttle.limit})'
    if dag.max_jobs and (submitted := dag.count(SUBMITTED)) >= dag.max_jobs:
        return f"-maxjobs is reached ({submitted} of {dag.max_jobs})"
    if kind is Kind.JOB and 0 < dag.settings.max_idle <= dag.idle_jobs:
        return f"{dag.idle_jobs} jobs wait for a slot already (-maxidle {dag.settings.max_idle})"
    if dag.settings.starts_per_second:
        return f"at most {dag.settings.starts_per_second:g} nodes start each second"
    return "next in line"


def _of_submitted(dag: DagState, node: int) -> Standing:
    attempt = dag.attempts[node]
    if inner := dag.inners.get(node):
        return Standing(
            "running", f"sub-DAG, {inner.count(DONE)} of {inner.nodes.size} done", inner.opened.time
        )
    jobs = [job for job in attempt.cluster.jobs if not job.finished] if attempt.cluster else []
    if held := next((job for job in jobs if job.status == HELD), None):
        return Standing("held", held.hold.reason if held.hold else "")
    if running := next((job for job in jobs if job.status == RUNNING), None):
        return Standing("running", running.waiting_reason, running.started)
    return _of_idle(jobs[0]) if jobs else Standing("running")


def _of_idle(job: JobState) -> Standing:
    if job.start_at and job.tag is None:
        return Standing("queued", "its deferral_time has not come", job.start_at)
    is_transfer = job.cluster.dag.specs[job.cluster.node].kind is Kind.DATA
    usual = "it waits for its turn in the Stork queue" if is_transfer else "no slot is free"
    return Standing("queued", job.refusal or job.waiting_reason or usual)
