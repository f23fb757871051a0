"""A run that can never move again by itself, and the way out of it."""

from itertools import chain

from dagman.engine.cluster import HELD, Cluster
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
    stuck = [job for job in engine.jobs.stuck if not _is_service(job.cluster)]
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
    """The launched ones come first, or each look at a large cluster would pass all of its finished jobs."""
    table = engine.jobs
    clusters = (cluster for cluster in table.clusters.values() if not _is_service(cluster))
    launched = (job for job in table.live.values() if not _is_service(job.cluster))
    return any(
        not job.finished and (job.removal or job not in table.stuck)  # a removal can take a while
        for job in chain(launched, chain.from_iterable(cluster.jobs for cluster in clusters))
    )


def _is_service(cluster: Cluster) -> bool:
    return cluster.node in cluster.dag.services
