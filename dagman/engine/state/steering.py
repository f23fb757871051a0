"""How the user's commands change a DAG's state."""

import itertools
from collections.abc import Collection

from dagman.engine.facts import (
    DagOpened,
    DagReloaded,
    NodesEdited,
    NodesHeld,
    NodesReleased,
    NodesReset,
    SteeringFact,
    TargetsChosen,
    Throttled,
)
from dagman.engine.state import moves
from dagman.engine.state.dag import HELD, Cluster, DagState
from dagman.engine.state.nodes import ACTIVE, DONE, POST, PRE, READY, WAITING
from dagman.engine.state.phases import open_to_all
from dagman.graph.analysis import nodes_needed_for
from dagman.graph.spec import Kind


def steer(dag: DagState, fact: SteeringFact) -> None:
    dag.agenda.dags[dag] = None
    if isinstance(fact, Throttled):
        _throttle(dag, fact)
        return
    index = dag.graph.index
    nodes = [index[name] for name in fact.nodes if name in index]
    match fact:
        case NodesHeld():
            _hold(dag, nodes)
        case NodesReleased():
            _release(dag, nodes)
        case NodesEdited(inside=""):
            _edit(dag, nodes, fact)
        case NodesReset():
            _reset(dag, nodes, fact)
        case DagReloaded():
            dag.opened = dag.opened._replace(nodes=fact.size)
            for cluster in filter(None, (live_cluster(dag, node) for node in nodes)):
                forget_descriptions(cluster)
        case TargetsChosen():
            _choose_targets(dag, nodes if fact.nodes else None)


def live_cluster(dag: DagState, node: int) -> Cluster | None:
    attempt = dag.attempts.get(node)
    return attempt.cluster if attempt and attempt.cluster and attempt.cluster.unfinished else None


def forget_descriptions(cluster: Cluster) -> None:
    """Have its submit file read again. A job that runs gets the change at its next launch."""
    table = cluster.dag.jobs
    cluster.descriptions, cluster.unreadable = None, ""
    for job in cluster.jobs:
        if not job.finished:
            job.static_ad, job.refusal, job.queued = None, "", False
            job.outdated, job.start_at = job.tag is not None, None
            table.recall(job)
            if job.status != HELD:
                table.stuck.pop(job, None)


def outdated_subdags(dag: DagState, rerun: Collection[int]) -> list[int]:
    """Those of the nodes to run again whose inner progress is void. One that failed goes on where it was,
    unless its input is about to change."""
    again = set(rerun)
    return [
        node
        for node in rerun
        if dag.specs[node].kind is Kind.SUBDAG
        and (node not in dag.failures or not again.isdisjoint(dag.graph.parents(node)))
    ]


class LastingCommands:
    """A sub-DAG is read afresh each time that it opens, but edits, holds and limits last for the whole run.

    They are kept by path, from the facts alone, because a replay does not load the sub-DAGs that have closed."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._by_path: dict[str, list[tuple[int, SteeringFact, frozenset[str]]]] = {}
        self._numbers = itertools.count()

    def opened(self, fact: DagOpened) -> None:
        self._paths[fact.dag] = f"{self._paths.get(fact.parent, '')}{fact.node}/" if fact.parent else ""

    def note(self, fact: SteeringFact) -> None:
        if fact.dag in self._paths and not isinstance(fact, NodesReset | DagReloaded | TargetsChosen):
            path = self._paths[fact.dag]
            if isinstance(fact, NodesEdited):
                path, fact = path + fact.inside, fact._replace(inside="")
            names = frozenset(() if isinstance(fact, Throttled) else fact.nodes)
            self._by_path.setdefault(path, []).append((next(self._numbers), fact, names))

    def apply_to(self, dag: DagState) -> None:
        orders = {number: fact for number, fact, _ in self._by_path.get(dag.path, ())}
        inner, everyone = dag, dag.graph.names
        while outer := inner.parent:  # what was done to a node around it counts for all of its own
            for number, fact, names in self._by_path.get(outer.path, ()):
                if inner.opened.node in names and isinstance(fact, NodesEdited):
                    orders[number] = NodesEdited(fact.time, dag.id, everyone, fact.commands)
                elif inner.opened.node in names and isinstance(fact, NodesReleased):
                    orders[number] = NodesReleased(fact.time, dag.id, everyone)
            inner = outer
        for number in sorted(orders):
            steer(dag, orders[number])


def _throttle(dag: DagState, fact: Throttled) -> None:
    if fact.max_jobs is not None:
        dag.max_jobs = fact.max_jobs
    for name, limit in (fact.categories or {}).items():
        if name in dag.throttles:
            dag.throttles[name].set_limit(limit)
            dag.steered_categories.add(name)


def _hold(dag: DagState, nodes: list[int]) -> None:
    dag.held_nodes.update(nodes)
    for node in nodes:
        if dag.queue_keys[node] is not None and dag.nodes.states[node] != POST:
            moves.enqueue(dag, node)
        elif cluster := live_cluster(dag, node):
            dag.jobs.review(cluster)


def _release(dag: DagState, nodes: list[int]) -> None:
    dag.held_nodes.difference_update(nodes)
    for node in nodes:
        if node in dag.held_back:
            dag.held_back.remove(node)
            moves.enqueue(dag, node)
        elif cluster := live_cluster(dag, node):
            for job in cluster.jobs:
                job.release_owed = job.status == HELD or (bool(job.refusal) and not job.finished)
            dag.jobs.review(cluster)


def _edit(dag: DagState, nodes: list[int], fact: NodesEdited) -> None:
    if fact.retries is not None:
        dag.change_specs(nodes, retries=fact.retries)
    if fact.priority is not None:
        dag.change_specs(nodes, priority=fact.priority)
    commands = dict(fact.commands)
    for node in nodes:
        if commands:
            dag.edits[node] = {**dag.edits[node], **commands} if node in dag.edits else commands
        if fact.priority is not None and dag.queue_keys[node] is not None:
            moves.enqueue(dag, node)
        if (commands or fact.priority is not None) and (cluster := live_cluster(dag, node)):
            forget_descriptions(cluster)
            for job in cluster.jobs if "request_memory" in commands else ():
                job.memory_mib = 0


def _reset(dag: DagState, nodes: list[int], fact: NodesReset) -> None:
    active = [node for node in nodes if dag.nodes.states[node] in ACTIVE]
    # A result that the user discards is made again, despite --only.
    if dag.wanted is not None and not fact.if_changed:
        dag.wanted |= nodes_needed_for(dag.graph, (node for node in nodes if dag.nodes.states[node] == DONE))
    dag.was_reset = True
    dag.reset_nodes.update(() if fact.if_changed else outdated_subdags(dag, nodes))
    for node in nodes:
        dag.retries_used.pop(node, None)
        dag.inner_failures.pop(node, None)
        dag.failures.pop(node, None)
        if dag.nodes.states[node] not in ACTIVE:
            dag.nodes.move(node, WAITING)
    dag.nodes.recount()
    for node in active:
        moves.call_off(dag, node, "it is to run again", discard=True)
    if dag.provisioned:
        open_to_all(dag, fact.time)


def _choose_targets(dag: DagState, targets: list[int] | None) -> None:
    """A node that has begun is finished, whether or not it is wanted."""
    dag.wanted = None
    if targets is not None:
        dag.wanted = nodes_needed_for(dag.graph, targets)
        dag.wanted.update(dag.attempts)
        for node in (*dag.nodes.having(PRE), *dag.nodes.having(READY)):
            if node not in dag.wanted:
                moves.abandon(dag, node)
    if dag.provisioned:
        open_to_all(dag)
