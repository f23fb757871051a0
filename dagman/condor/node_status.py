"""NODE_STATUS_FILE: a ClassAd for the DAG, one for each node, and one to end."""

import os
import time
from collections.abc import Iterator

from dagman.backend import JOB_REMOVED
from dagman.engine.facts import DagClosed
from dagman.engine.state.dag import HELD, JOB_SKIPPED, NOT_SUBMITTED, RUNNING, DagState, ExitCodes
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, POST, PRE, READY, SUBMITTED, WAITING
from dagman.engine.state.steering import live_cluster
from dagman.graph.model import StatusFile
from dagman.language.classad import literal

_NAMES = ("NOT_READY", "READY", "PRERUN", "SUBMITTED", "POSTRUN", "DONE", "ERROR", "FUTILE")
_COUNTS = {
    "Done": DONE,
    "Pre": PRE,
    "Queued": SUBMITTED,
    "Post": POST,
    "Ready": READY,
    "Unready": WAITING,
    "Futile": FUTILE,
    "Failed": FAILED,
}


def node_status_text(
    dag: DagState, wanted: StatusFile, now: float, closed: DagClosed | None
) -> Iterator[str]:
    def record(*fields: str) -> str:
        if wanted.compact:
            return f"[ {' '.join(fields)} ]".replace("\n", "") + "\n"
        return "[\n" + "".join(f"  {field}\n" for field in fields) + "]\n"

    # DAGMan shows the nodes that a stop cut short as failed.
    moved = {WAITING: -len(dag.cut_short), FAILED: len(dag.cut_short)}
    files = ",\n    ".join(literal(os.path.relpath(file, dag.dag.folder)) for file in dag.dag.files)
    yield record(
        'Type = "DagStatus";',
        f"DagFiles = {{\n    {files}\n  }};",
        _moment("Timestamp", now),
        _dag_status(dag, closed),
        f"NodesTotal = {dag.nodes.size - len(dag.services)};",
        *(f"Nodes{name} = {dag.count(state) + moved.get(state, 0)};" for name, state in _COUNTS.items()),
        f"JobProcsHeld = {sum(job.status == HELD and job.cluster.dag is dag for job in dag.jobs.stuck)};",
        f"JobProcsIdle = {dag.idle_jobs}; /* includes held */",
    )
    for node, name in enumerate(dag.graph.names):
        if node not in dag.services:
            state = FAILED if node in dag.cut_short else dag.nodes.states[node]
            cluster = live_cluster(dag, node)
            yield record(
                'Type = "NodeStatus";',
                f"Node = {literal(name)};",
                f'NodeStatus = {state}; /* "STATUS_{_NAMES[state]}" */',
                f"StatusDetails = {literal(_details(dag, node))};",
                f"RetryCount = {dag.retries_used.get(node, 0)};",
                f"JobProcsQueued = {cluster.unfinished if cluster else int(node in dag.inners)};",
                f"JobProcsHeld = {sum(job.status == HELD for job in cluster.jobs) if cluster else 0};",
            )
    next_update = (
        'NextUpdate = 0; /* "none" */' if closed else _moment("NextUpdate", now + wanted.min_seconds)
    )
    yield record('Type = "StatusEnd";', _moment("EndTime", now), next_update)


def _moment(name: str, when: float) -> str:
    return f'{name} = {int(when)}; /* "{time.ctime(when)}" */'


def _dag_status(dag: DagState, closed: DagClosed | None) -> str:
    if closed is None:
        state, words = SUBMITTED, ""
    elif not closed.code:
        state, words = DONE, "success"
    else:
        state = FAILED
        words = "failed" if not dag.stop else "aborted" if dag.stop.how == "aborted" else "removed"
    return f'DagStatus = {state}; /* "STATUS_{_NAMES[state]} ({words})" */'


def _details(dag: DagState, node: int) -> str:
    state = dag.nodes.states[node]
    if state == FUTILE:
        return "Had an ancestor node fail"
    if state == DONE and dag.specs[node].done:
        return "User defined as DONE"
    if state == SUBMITTED:
        cluster = live_cluster(dag, node)
        return "idle" if cluster and not any(job.status == RUNNING for job in cluster.jobs) else "not_idle"
    if state != FAILED:
        return ""
    attempts = dag.failures[node].attempts
    return _cause(dag.failure_codes[node]) + (f" (after {attempts - 1} node retries)" if attempts > 1 else "")


def _cause(codes: ExitCodes) -> str:
    """In DAGMan's words, which programs read."""

    def ending(code: int, verb: str = "failed") -> str:
        return f"{verb} with status {code}" if code >= 0 else f"died on signal {-code}"

    if codes.post is not None:
        job = {NOT_SUBMITTED: "submit failed", JOB_REMOVED: "was removed", JOB_SKIPPED: "was skipped"}
        return f"Job {job.get(codes.job) or ending(codes.job, 'exited')} and POST Script {ending(codes.post)}"
    if codes.job == NOT_SUBMITTED:
        return "Job submit failed"
    if codes.job == JOB_REMOVED:
        return f"HTCondor reported ULOG_JOB_ABORTED event for job proc ({codes.job_id}.0)"
    return (
        f"Job proc ({codes.job_id}.0) {ending(codes.job)}" if codes.job else f"PRE Script {ending(codes.pre)}"
    )
