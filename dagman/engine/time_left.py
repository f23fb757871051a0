"""Whether the time that a run has left can be told from how long its nodes take."""

import re

from dagman.engine.engine import Engine
from dagman.engine.stall import closed_categories
from dagman.engine.state.dag import IDLE, RUNNING
from dagman.engine.state.nodes import DONE, FAILED, FUTILE
from dagman.graph.spec import Kind

# Slurm's reasons for a job that only waits its turn. Others, such as a limit or a partition that is down, may last.
_IN_LINE = re.compile(r"\((Resources|Priority|None)\)$")
_OVERDUE_FACTOR, _OVERDUE_SECONDS = 2, 10


def is_predictable(engine: Engine) -> bool:
    """False while any of what is left waits for the user, or for something else of unknown length."""
    if engine.paused or any(job.cluster.node not in job.cluster.dag.services for job in engine.jobs.stuck):
        return False
    for dag in engine.dags.values():
        is_holding = any(dag.nodes.states[node] not in (DONE, FAILED, FUTILE) for node in dag.held_nodes)
        is_deferring = any(node in dag.attempts for node in dag.delayed)  # a script may ask again and again
        is_starting_nodes = dag.provisioned and not (dag.stop or dag.halted)
        if not is_starting_nodes or is_holding or is_deferring or closed_categories(dag):
            return False
    jobs = [job for job in engine.jobs.live.values() if job.cluster.node not in job.cluster.dag.services]
    if engine.disk and engine.disk.waiting and not jobs:  # nothing runs that could make room
        return False
    if any(
        job.why_suspended or (job.waiting_reason and not _IN_LINE.search(job.waiting_reason)) for job in jobs
    ):
        return False
    # A queue whose end is in sight is one that starts our jobs. The local pool and Stork start them at once.
    moving = {job.backend for job in jobs if job.status == RUNNING} | {"local"}
    return all(
        job.backend in moving or job.cluster.dag.specs[job.cluster.node].kind is Kind.DATA
        for job in jobs
        if job.status == IDLE
    )


def seconds_until_delays_end(engine: Engine, now: float) -> float:
    """The longest wait for a retry or a deferral_time."""
    retries = (due for dag in engine.dags.values() for due in dag.delayed.values())
    clusters = (cluster for cluster in engine.jobs.clusters.values() if cluster.submitted.policy)
    deferrals = (job.start_at or 0 for cluster in clusters for job in cluster.jobs)
    return max(now, max(retries, default=0), max(deferrals, default=0)) - now


def is_overdue(seconds: float, expected: float) -> bool:
    """Whether a job has run so much longer than expected that the expectation says nothing any more."""
    return seconds > _OVERDUE_FACTOR * expected + _OVERDUE_SECONDS
