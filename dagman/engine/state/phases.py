"""What moves a DAG as a whole: its beginning, a stop, and its winding up."""

from dagman.engine.facts import DagStopping
from dagman.engine.state import moves
from dagman.engine.state.dag import SEVERITY, DagState
from dagman.engine.state.nodes import ACTIVE, DONE, POST, PRE, READY, WAITING


def begin(dag: DagState) -> None:
    dag.queue_keys += [None] * dag.nodes.size
    _take_up_earlier_work(dag)
    _start_first_nodes(dag)


def open_to_all(dag: DagState, time: float = 0) -> None:
    """The nodes count as ready since `time`, or since the DAG was opened. Older files are theirs to replace."""
    dag.provisioned = True
    moves.start_nodes(dag, dag.nodes.free_nodes(), time or dag.opened.time)


def stopping(dag: DagState, fact: DagStopping) -> None:
    if dag.stop_owed and SEVERITY[dag.stop_owed.how] <= SEVERITY[fact.how]:
        dag.stop_owed = None
    if dag.stop and SEVERITY[dag.stop.how] >= SEVERITY[fact.how]:
        return
    dag.stop = fact
    dag.hold_scripts_owed.clear()
    for node in [node for state in ACTIVE for node in dag.nodes.having(state) if dag.stops(node)]:
        if SEVERITY[fact.how] > SEVERITY["drained"]:
            moves.call_off(dag, node, fact.reason)
        else:
            _drain(dag, node, fact)
    for tag, script in dag.scripts.items():
        if script.kind == "hold":
            dag.agenda.script_cancels[tag] = None


def wind_up(dag: DagState) -> None:
    dag.winding_up = True
    if dag.final is not None and dag.nodes.states[dag.final] == WAITING:
        moves.start_nodes(dag, [dag.final])
    if dag.final is None or dag.nodes.states[dag.final] not in ACTIVE or dag.status_code:
        moves.call_off_services(
            dag,
        )


def _take_up_earlier_work(dag: DagState) -> None:
    index = dag.graph.index
    done = {index[name] for name in dag.opened.done if name in index}
    if any(dag.specs[node].done for node in dag.graph.samples):
        done.update(node for node, spec in enumerate(dag.specs) if spec.done)
    for node in done:
        dag.nodes.succeed(node)
    dag.done_at_start = len(done)
    for name, retries in (dag.opened.retries or {}).items():
        if name in index:
            dag.change_specs([index[name]], retries=retries)


def _start_first_nodes(dag: DagState) -> None:
    first = [*dag.services] if dag.provisioner is None else [*dag.services, dag.provisioner]
    for node in first:
        if dag.nodes.states[node] == WAITING:
            moves.enter(dag, node, PRE if dag.specs[node].pre else READY)
    if dag.provisioner is None or dag.nodes.states[dag.provisioner] == DONE:
        open_to_all(dag)
    dag.agenda.dags[dag] = None


def _drain(dag: DagState, node: int, fact: DagStopping) -> None:
    attempt = dag.attempts.get(node)
    is_finishing = (
        dag.nodes.states[node] == POST or node in dag.verdicts_owed or (attempt and attempt.script_tag)
    )
    if inner := dag.inners.get(node):
        inner.owe_stop("drained", fact.reason)
    elif attempt and attempt.cluster and attempt.cluster.unfinished:
        for job in attempt.cluster.jobs:
            if not job.finished and not attempt.cluster.begun:
                dag.jobs.recall(job)
        dag.jobs.review(attempt.cluster)
    elif not is_finishing:
        moves.abandon(dag, node)
