"""How the user's commands change a DAG's state."""

from dagman.engine.cluster import HELD, Cluster
from dagman.engine.dag import DagState
from dagman.engine.facts import NodesEdited, NodesHeld, NodesReleased, NodesReset, SteeringFact, Throttled
from dagman.engine.nodes import ACTIVE, POST, WAITING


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
        case NodesEdited():
            _edit(dag, nodes, fact)
        case NodesReset():
            _reset(dag, nodes)


def live_cluster(dag: DagState, node: int) -> Cluster | None:
    attempt = dag.attempts.get(node)
    return attempt.cluster if attempt and attempt.cluster and attempt.cluster.unfinished else None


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
        if dag.tickets[node] is not None and dag.nodes.states[node] != POST:
            dag.enqueue(node)
        elif cluster := live_cluster(dag, node):
            dag.jobs.review(cluster)


def _release(dag: DagState, nodes: list[int]) -> None:
    dag.held_nodes.difference_update(nodes)
    for node in nodes:
        if node in dag.set_aside:
            dag.set_aside.remove(node)
            dag.enqueue(node)
        elif cluster := live_cluster(dag, node):
            for job in cluster.jobs:
                job.release_owed = job.status == HELD or (bool(job.refusal) and not job.finished)
            dag.jobs.review(cluster)


def _edit(dag: DagState, nodes: list[int], fact: NodesEdited) -> None:
    if fact.retries is not None:
        dag.respecify(nodes, retries=fact.retries)
    if fact.priority is not None:
        dag.respecify(nodes, priority=fact.priority)
    commands = dict(fact.commands)
    for node in nodes:
        if commands:
            dag.edits[node] = {**dag.edits[node], **commands} if node in dag.edits else commands
        if fact.priority is not None and dag.tickets[node] is not None:
            dag.enqueue(node)
        if (commands or fact.priority is not None) and (cluster := live_cluster(dag, node)):
            cluster.descriptions, cluster.unreadable = None, ""
            for job in cluster.jobs:
                if not job.finished:
                    job.static_ad, job.refusal, job.queued = None, "", False
                    job.memory_mib = 0 if "request_memory" in commands else job.memory_mib
                    job.outdated = job.tag is not None
                    dag.jobs.recall(job)
                    if job.status != HELD:
                        dag.jobs.stuck.pop(job, None)


def _reset(dag: DagState, nodes: list[int]) -> None:
    active = [node for node in nodes if dag.nodes.states[node] in ACTIVE]
    for node in nodes:
        dag.retries_used.pop(node, None)
        dag.inner_failures.pop(node, None)
        if dag.failures.pop(node, None) is None:
            dag.reset_nodes.add(node)
        if dag.nodes.states[node] not in ACTIVE:
            dag.nodes.move(node, WAITING)
    dag.nodes.recount()
    for node in active:
        dag.call_off(node, "it is to run again", discard=True)
    if dag.provisioned:
        dag.open_to_all()
