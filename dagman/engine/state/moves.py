"""How facts move a node through its PRE script, its jobs and its POST script.

Nothing is decided here. A node that needs a decision is put in a queue, and `planner` takes it from there.
"""

import math
from collections.abc import Iterable
from functools import partial

from dagman.backend import JOB_REMOVED
from dagman.engine.facts import (
    DagClosed,
    DagOpened,
    NodeDone,
    NodeFailed,
    NodeRetried,
    SubmitFailed,
    Submitted,
)
from dagman.engine.state.dag import (
    COMPLETED,
    NOT_SUBMITTED,
    Attempt,
    Cluster,
    DagState,
    JobState,
    SucceededJobs,
)
from dagman.engine.state.nodes import ACTIVE, DONE, FAILED, POST, PRE, READY, SUBMITTED, WAITING
from dagman.engine.state.ready import make_key, rank_of
from dagman.graph.spec import Kind


def submitted(dag: DagState, node: int, fact: Submitted) -> Cluster:
    rank = rank_of(dag.queue_keys[node] or 0)
    cluster = begin_part(dag, node, SUBMITTED).cluster = Cluster(dag, node, fact, rank)
    if not dag.specs[node].pre:  # whose files come before the job, like a parent's
        cluster.ready_at = min(dag.ready_at[node], fact.time)
    dag.ready_at[node] = math.inf
    _count_start(dag, fact.time)
    dag.jobs_submitted += cluster.unfinished
    if dag.succeeded_jobs:
        dag.succeeded_jobs.pop(node, None)
    if fact.jobs:
        dag.jobs.add(cluster)
    else:
        jobs_ended(dag, cluster)
    return cluster


def submit_failed(dag: DagState, node: int, fact: SubmitFailed) -> None:
    attempt = begin_part(dag, node, SUBMITTED)
    dag.succeeded_jobs.pop(node, None)
    attempt.number = dag.retries_used.get(node, 0) + 1
    if not fact.bad_dag:
        _forfeit_retries(dag, node)
    attempt.end_part(1 if fact.bad_dag else NOT_SUBMITTED, fact.reason)
    _job_part_ended(dag, node, attempt)


def _forfeit_retries(dag: DagState, node: int) -> None:
    """As under DAGMan, a node whose job could not be submitted is not retried, and $RETRY says so."""
    dag.retries_used[node] = dag.specs[node].retries


def inner_opened(dag: DagState, node: int, fact: DagOpened) -> None:
    begin_part(dag, node, SUBMITTED).inner_id = fact.dag
    dag.reset_nodes.discard(node)
    dag.opened_nodes.add(node)
    _count_start(dag, fact.time)


def inner_closed(dag: DagState, node: int, fact: DagClosed) -> None:
    attempt = dag.attempts.get(node)
    inner = dag.inners.pop(node, None)
    if attempt is None or attempt.inner_id != fact.dag:
        return
    dag.inner_failures[node] = list(inner.all_failures()) if inner and fact.code else []
    attempt.called_off |= bool(fact.code) and dag.stops(node)
    attempt.end_part(fact.code, fact.reason)
    _job_part_ended(dag, node, attempt)


def node_done(dag: DagState, node: int, fact: NodeDone) -> None:
    if dag.nodes.states[node] != DONE:
        _close_attempt(dag, node)
        if dag.succeeded_jobs:
            dag.succeeded_jobs.pop(node, None)
        start_nodes(dag, dag.nodes.succeed(node), fact.time)
        if node == dag.final:
            call_off_services(dag)


def node_failed(dag: DagState, node: int, fact: NodeFailed) -> None:
    if dag.nodes.states[node] not in (DONE, FAILED):
        dag.failure_codes[node] = dag.attempts.get(node, Attempt()).exit_codes
        _close_attempt(dag, node)
        dag.failures[node] = fact
        start_nodes(dag, dag.nodes.fail(node), fact.time)
        if node == dag.final:
            call_off_services(dag)


def node_retried(dag: DagState, node: int, fact: NodeRetried) -> None:
    _close_attempt(dag, node)
    dag.retries_used[node] = dag.retries_used.get(node, 0) + 1
    state = PRE if dag.specs[node].pre else READY
    enter(dag, node, state, fact.delay and fact.time + fact.delay, first=dag.settings.retry_first)


def jobs_ended(dag: DagState, cluster: Cluster) -> None:
    dag.jobs_failed += cluster.failures
    attempt = dag.attempts.get(cluster.node)
    if attempt is None or attempt.cluster is not cluster:
        return
    if attempt.discarded:  # Jobs that were taken back unstarted count when they are submitted again.
        taken_back = sum(job.code == JOB_REMOVED and not job.starts for job in cluster.jobs)
        dag.jobs_submitted -= taken_back
        dag.jobs_failed -= taken_back
    if (job := cluster.first_failure) and cluster.failed:
        attempt.given_up = bool(job.removal and job.removal.give_up)
        attempt.called_off |= job.code == JOB_REMOVED and dag.stops(cluster.node)
        error_file = cluster.descriptions[job.process].error if cluster.descriptions else None
        code = job.code
        if job.refusal and job.is_submit_failure and not attempt.called_off:
            code = NOT_SUBMITTED
            _forfeit_retries(dag, cluster.node)
        attempt.end_part(code, *failure_of(job), error_file or "")
        if len(cluster.jobs) > 1 and not attempt.discarded:
            processes = [each.process for each in cluster.jobs if each.status == COMPLETED and not each.code]
            dag.succeeded_jobs[cluster.node] = SucceededJobs(processes, len(cluster.jobs))
    _job_part_ended(dag, cluster.node, attempt)


def enqueue(dag: DagState, node: int, first: bool = False) -> None:
    """Queue it for the part that its state names."""
    state = dag.nodes.states[node]
    dag.agenda.dags[dag] = None
    if node in dag.held_nodes and state != POST:
        dag.queue_keys[node] = None
        dag.held_back.add(node)
        return
    arrival = next(dag.agenda.arrivals)
    if state == READY:
        spec = dag.specs[node]
        if first or dag.settings.order == "depth-first":
            arrival = -arrival
        work = dag.work_behind[node] if dag.work_behind else None
        key = make_key(node, spec.priority, arrival, work)
        queue = dag.ready_jobs if spec.kind is Kind.JOB else dag.ready_others
    else:
        key = make_key(node, 0, arrival, None)
        queue = dag.ready_pre if state == PRE else dag.ready_post
    dag.queue_keys[node] = key
    queue.push(key)


def call_off(dag: DagState, node: int, reason: str, *, discard: bool = False) -> None:
    """End whatever it is doing. It goes back to waiting, unless it turns out to have finished."""
    attempt = dag.attempts.get(node)
    if attempt is None:
        abandon(dag, node)
        return
    attempt.called_off = True
    attempt.discarded |= discard
    if attempt.script_tag:
        dag.agenda.script_cancels[attempt.script_tag] = None
    elif inner := dag.inners.get(node):
        inner.owe_stop("killed" if dag.stop and dag.stop.how == "killed" else "removed", reason)
    elif attempt.cluster and attempt.cluster.unfinished:
        dag.jobs.remove_all(attempt.cluster, reason)
    elif discard or node not in dag.verdicts_owed:
        abandon(dag, node)


def start_nodes(dag: DagState, nodes: Iterable[int], time: float = math.inf) -> None:
    """Start nodes that wait for no parent. The FINAL node starts only when the DAG winds up, and then no other."""
    for node in nodes:
        may_start = node == dag.final if dag.winding_up else node != dag.final
        if may_start and (dag.wanted is None or node in dag.wanted):
            dag.ready_at[node] = time
            enter(dag, node, PRE if dag.specs[node].pre else READY)


def enter(dag: DagState, node: int, state: int, not_before: float = 0, *, first: bool = False) -> None:
    attempt = dag.attempts.get(node)
    if (attempt and attempt.called_off) or (dag.stop and dag.stops(node) and state != POST):
        abandon(dag, node)
    else:
        dag.nodes.move(node, state)
        if not_before:
            delay(dag, node, not_before)
        else:
            enqueue(dag, node, first)


def delay(dag: DagState, node: int, until: float) -> None:
    dag.delayed[node] = until
    dag.agenda.at(until, partial(_wake, dag, node, until))
    dag.agenda.dags[dag] = None


def postpone(dag: DagState, node: int, until: float) -> None:
    """It gives up its turn for now. No fact tells of this, so after a restart it is simply asked again."""
    dag.queue_keys[node] = None
    enter(dag, node, dag.nodes.states[node], until)


def _wake(dag: DagState, node: int, due: float) -> None:
    if dag.delayed.get(node) == due:
        del dag.delayed[node]
        enqueue(dag, node)


def _leave_queues(dag: DagState, node: int) -> None:
    dag.queue_keys[node] = None
    dag.agenda.dags[dag] = None
    if dag.delayed or dag.held_back or dag.verdicts_owed:
        dag.delayed.pop(node, None)
        dag.held_back.discard(node)
        dag.verdicts_owed.pop(node, None)


def begin_part(dag: DagState, node: int, state: int) -> Attempt:
    _leave_queues(dag, node)
    dag.nodes.move(node, state)
    return dag.attempts.get(node) or dag.attempts.setdefault(node, Attempt())


def _close_attempt(dag: DagState, node: int) -> None:
    _leave_queues(dag, node)
    attempt = dag.attempts.pop(node, None)
    if attempt and (cluster := attempt.cluster) and not (cluster.unfinished or cluster.failures):
        # Jobs and cluster name each other. Left to the garbage collector, they cost a large run a fifth of its time.
        cluster.jobs = []


def abandon(dag: DagState, node: int) -> None:
    attempt = dag.attempts.get(node)
    if dag.stop and attempt and attempt.called_off and node not in dag.services:
        dag.cut_short.add(node)
    _close_attempt(dag, node)
    dag.nodes.move(node, WAITING)
    if not (dag.stop or dag.winding_up or dag.nodes.unmet[node]):
        start_nodes(dag, [node])


def _count_start(dag: DagState, time: float) -> None:
    if dag.settings.starts_per_second:
        dag.next_start = time + 1 / dag.settings.starts_per_second


def _job_part_ended(dag: DagState, node: int, attempt: Attempt) -> None:
    attempt.job_code = attempt.code
    if dag.specs[node].post and not attempt.given_up:
        enter(dag, node, POST)
    else:
        conclude(dag, node, attempt)


def conclude(dag: DagState, node: int, attempt: Attempt) -> None:
    if attempt.discarded or (attempt.called_off and attempt.code):
        abandon(dag, node)
    else:
        check_abort(dag, node, attempt.code)
        dag.verdicts_owed[node] = None
        dag.agenda.dags[dag] = None


def check_abort(dag: DagState, node: int, code: int) -> bool:
    spec = dag.specs[node]
    if code != spec.abort_on or code in (NOT_SUBMITTED, JOB_REMOVED):
        return False
    reason = f'node "{dag.graph.names[node]}" ended with {code}, its ABORT-DAG-ON value'
    dag.owe_stop("aborted", reason, code % 256 if spec.abort_return is None else spec.abort_return)
    return True


def call_off_services(dag: DagState) -> None:
    for node in dag.services:
        if dag.nodes.states[node] in ACTIVE:
            call_off(dag, node, "the DAG has ended")


def exit_words(code: int) -> str:
    if code >= 0:
        return f"exit {code}"
    import signal

    names = {known.value: known.name for known in signal.Signals}
    return f"killed by {names.get(-code, f'signal {-code}')}"


def failure_of(job: JobState) -> tuple[str, str]:
    """Why a job failed, and the tail of its stderr."""
    if job.removal and job.code != (job.ended and job.ended.code):
        reason, stderr = job.removal.reason, job.hold_stderr
    elif job.ended:
        reason, stderr = job.ended.reason or exit_words(job.code), job.ended.stderr
    else:
        reason, stderr = exit_words(job.code), ""
    if job.hold and job.removal and job.hold.reason not in reason and job.hold.time >= job.started:
        reason = f"held: {job.hold.reason}; then removed: {reason}"
    if len(job.cluster.jobs) > 1:
        reason = f"job {job.process} of {len(job.cluster.jobs)}: {reason}"
    return reason, stderr
