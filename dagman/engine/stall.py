"""A run that can never move again by itself, and how to end that stall."""

from collections.abc import Iterable
from itertools import chain

from dagman.engine.dispatch import may_clear
from dagman.engine.engine import Engine
from dagman.engine.facts import DagStopping, Fact, JobRemoved, NodesUncounted
from dagman.engine.state.dag import HELD, Cluster, DagState, JobState
from dagman.engine.state.nodes import READY, SUBMITTED


def facts_to_end_stall(engine: Engine, now: float, *, wait_for_user: bool = False) -> list[Fact]:
    """If the run stands still, the facts that get it going again, or else that give up on what is in the way.
    With `wait_for_user`, nothing is given up that a command could mend.

    Held jobs are given up rather than the whole run, because other nodes may wait for their slots.
    """
    if not stands_still(engine, now):
        return []
    dags = engine.dags.values()
    halted = [dag for dag in dags if dag.halted and not (dag.stop or dag.winding_up)]
    if halted and engine.jobs.awaiting_room:
        reason = "its halt file is there, and nothing runs any more"
        return [DagStopping(now, dag.id, "halted", reason) for dag in halted]
    if freed := free_slots(now, ((job.cluster.dag, job.cluster.node) for job in engine.jobs.awaiting_room)):
        return freed
    stuck = _stuck_jobs(engine)
    if wait_for_user or any(dag.held_back for dag in dags) or any(may_clear(job, now) for job in stuck):
        return []
    if stuck:
        return [JobRemoved(*job.stamp(now), _why_stuck(job), give_up=True) for job in stuck]
    return [
        DagStopping(now, dag.id, "removed", f'no node of the category "{name}" can start: its MAXJOBS is 0')
        for dag in dags
        for name in closed_categories(dag)
        if name not in dag.steered_categories and not dag.stop
    ]


def left_waiting_for_room(engine: Engine, now: float) -> list[JobState]:
    """The jobs that wait for room, if nothing else in the run can move, even at the user's command."""
    if not engine.jobs.awaiting_room or not stands_still(engine, now) or _stuck_jobs(engine):
        return []
    if any(dag.held_back or closed_categories(dag) for dag in engine.dags.values()):
        return []
    return list(engine.jobs.awaiting_room)


def closed_categories(dag: DagState) -> list[str]:
    """Those that let no node start, and have some waiting."""
    return [name for name, throttle in dag.throttles.items() if throttle.limit == 0 and throttle.waiting]


def stands_still(engine: Engine, now: float) -> bool:
    if engine.paused or engine.scripts or _has_jobs_under_way(engine):
        return False
    return not any(
        dag.next_start > now or any(node not in dag.services for node in dag.delayed)
        for dag in engine.dags.values()
    )


def _has_jobs_under_way(engine: Engine) -> bool:
    """The newest launches come first, or each look would pass all the finished jobs of a large cluster, or all the
    reserves that wait."""
    table = engine.jobs
    clusters = (cluster for cluster in table.clusters.values() if not _is_service(cluster))
    launched = (job for job in reversed(table.live.values()) if not _is_service(job.cluster))
    return any(
        job.removal or not (job in table.stuck or job in table.awaiting_room)  # a removal can take a while
        for job in chain(launched, chain.from_iterable(cluster.jobs for cluster in clusters))
        if not job.finished
    )


def free_slots(now: float, waiting: Iterable[tuple[DagState, int]]) -> list[Fact]:
    """A node that waits for room, or a sub-DAG around it, may hold the slot of the node that would make the room."""
    in_the_way: dict[DagState, dict[str, None]] = {}
    for dag, node in chain.from_iterable(dag.with_outer_nodes(node) for dag, node in waiting):
        if dag.nodes.states[node] != SUBMITTED or node in dag.nodes.uncounted:
            continue
        throttle = dag.throttles.get(dag.specs[node].category or "")
        fills_category = throttle and throttle.full and throttle.waiting
        fills_max_jobs = dag.is_at_max_jobs and dag.nodes.counts[READY]
        if fills_category or fills_max_jobs:
            in_the_way.setdefault(dag, {})[dag.graph.names[node]] = None
    return [NodesUncounted(now, dag.id, list(names)) for dag, names in in_the_way.items()]


def _why_stuck(job: JobState) -> str:
    return f"held: {job.hold.reason}" if job.status == HELD and job.hold else job.refusal


def _stuck_jobs(engine: Engine) -> list[JobState]:
    return [job for job in engine.jobs.stuck if not _is_service(job.cluster)]


def _is_service(cluster: Cluster) -> bool:
    return cluster.node in cluster.dag.services
