"""A run that can never move again by itself, and the way out of it."""

from dagman.engine.cluster import HELD
from dagman.engine.dispatch import may_clear
from dagman.engine.engine import Engine
from dagman.engine.facts import DagStopping, Fact, JobRemoved


def way_out(engine: Engine, now: float) -> list[Fact]:
    """If only the user could get the run going again, the facts that give up on what is in the way.

    Held jobs are given up rather than the whole run, because other nodes may wait for their slots.
    """
    if engine.paused or engine.scripts or _has_jobs_under_way(engine):
        return []
    dags = engine.dags.values()
    if any(dag.delayed or dag.set_aside or dag.next_start > now for dag in dags):
        return []
    stuck = [job for job in engine.jobs.stuck if job.cluster.node not in job.cluster.dag.services]
    if any(may_clear(job, now) for job in stuck):
        return []
    if stuck:
        return [
            JobRemoved(
                now,
                job.cluster.submitted.cluster,
                job.process,
                f"held: {job.hold.reason}" if job.status == HELD and job.hold else job.refusal,
                give_up=True,
            )
            for job in stuck
        ]
    return [
        DagStopping(now, dag.id, "removed", f'no node of the category "{name}" can start: its MAXJOBS is 0')
        for dag in dags
        for name, throttle in dag.throttles.items()
        if throttle.limit == 0 and throttle.waiting and name not in dag.steered_categories and not dag.stop
    ]


def _has_jobs_under_way(engine: Engine) -> bool:
    return any(
        not job.finished and (job.removal or job not in engine.jobs.stuck)  # a removal can take a while
        for cluster in engine.jobs.clusters.values()
        if cluster.node not in cluster.dag.services
        for job in cluster.jobs
    )
