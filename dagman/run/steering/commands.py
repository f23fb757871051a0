"""What a user's command comes to: the facts that carry it out, and the reply that says what they do."""

import re
from collections.abc import Callable, Iterable, Mapping

from dagman.common.problems import DagmanError, did_you_mean
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.facts import Fact, StopKind
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import ACTIVE, DONE, FUTILE, POST, SUBMITTED, WAITING
from dagman.engine.state.steering import live_cluster
from dagman.engine.status import hold_reason
from dagman.graph.spec import Kind
from dagman.journal.summary import STOPPED_BY_USER
from dagman.loading.jobs import macro_key
from dagman.run.executor import halt_file
from dagman.run.steering.inbox import Command, Reply
from dagman.run.steering.selection import Chosen, select, select_apart, with_descendants, with_inner_nodes

Outcome = tuple[list[Fact], Reply]
TryEdit = Callable[[DagState, int, Mapping[str, str]], bool]
_MOST_TRIED = 200

STOPS: dict[str, tuple[StopKind, str]] = {
    "drain": (
        "drained",
        "Nothing new starts. The run ends, with a rescue file, when what has begun is over.",
    ),
    "stop": ("removed", "Its jobs are being removed. The run ends with a rescue file."),
    "kill": ("killed", "Its jobs are being removed, the FINAL node's too. The run ends with a rescue file."),
}


def interpret(engine: Engine, command: Command, now: float, try_edit: TryEdit) -> Outcome:
    """`try_edit` tells whether submit commands change a node's jobs, and raises `DagmanError` if they are wrong.
    A reply has `{file}` for the DAG file, which the sender spells as it is seen from its own folder."""
    assert engine.root is not None
    try:
        match command.verb:
            case "stop" | "drain" | "kill":
                how, message = STOPS[command.verb]
                return [facts.DagStopping(now, engine.root.id, how, STOPPED_BY_USER)], Reply(message)
            case "pause":
                if engine.root.stop:
                    raise DagmanError(
                        'the run is stopping already. "dag stop {file} --skip-final" ends its FINAL node too.'
                    )
                return [facts.Paused(now, True)], Reply(
                    'Paused: nothing new starts until "dag resume {file}".'
                )
            case "resume":
                message = "Resumed." if engine.paused else "It was not paused."
                if engine.root.halted:
                    halt = halt_file("{file}")
                    message = f"Nothing starts while {halt} is there. Remove that file to go on."
                return [facts.Paused(now, False)], Reply(message)
            case "throttle":
                return _throttle(engine, engine.root, command, now)
            case "edit":
                return _edit(engine, command, now, try_edit)
            case "release" if not any(command.selection):
                return [], Reply(
                    "Today's dagman.toml counts from now on. No node was released: name some, or choose them"
                    " with --category, --state or --reason."
                )
        chosen = select(engine.dags.values(), command.selection)
        match command.verb:
            case "hold":
                return _mark(facts.NodesHeld, "held", _only(with_inner_nodes(chosen), _can_be_held), now)
            case "release":
                return _mark(facts.NodesReleased, "released", _only(with_inner_nodes(chosen), _is_held), now)
            case "rerun":
                if any(dag.stop or dag.winding_up for dag in chosen):
                    raise DagmanError("that DAG is about to end. Wait for its end, then try again.")
                return rerun(chosen, now)
        raise AssertionError(f"{command.verb} is not interpreted here")
    except DagmanError as error:
        return [], Reply(str(error).removeprefix("error: "), error=True)


def rerun(chosen: Chosen, now: float) -> Outcome:
    affected = {dag: with_descendants(dag, nodes) for dag, nodes in chosen.items()}
    # A node that a stop has cut short waits again, but would go on from its checkpoint.
    affected = _only(affected, lambda dag, node: dag.nodes.states[node] != WAITING or node in dag.cut_short)
    discards = sum(
        dag.nodes.states[node] in (DONE, SUBMITTED, POST) for dag, nodes in affected.items() for node in nodes
    )
    changes, reply = _mark(facts.NodesReset, "to run again", affected, now)
    return changes, reply._replace(discards=discards)


def _throttle(engine: Engine, root: DagState, command: Command, now: float) -> Outcome:
    changes: list[Fact] = []
    said = []
    if command.max_jobs is not None:
        for dag in [_open_sub_dag(engine, name) for name in command.selection.patterns] or [root]:
            changes.append(facts.Throttled(now, dag.id, max_jobs=command.max_jobs))
            whose = f' of "{dag.path[:-1]}"' if dag.parent else ""
            said.append(
                f"-maxjobs{whose} is {command.max_jobs or 'unlimited'} (was {dag.max_jobs or 'unlimited'})"
            )
    known = {dag.path + name: (dag, name) for dag in engine.dags.values() for name in dag.throttles}
    for category, text in command.settings.items():
        if category not in known:
            raise DagmanError(f'no category is named "{category}". {did_you_mean(category, known)}'.rstrip())
        dag, name = known[category]
        limit, before = _number(category, text, least=0), dag.throttles[name].limit
        changes.append(facts.Throttled(now, dag.id, categories={name: limit}))
        said.append(
            f'category "{category}" is limited to {limit} (was {"unlimited" if before is None else before})'
        )
    if not changes:
        raise DagmanError("give --maxjobs N or --category NAME=N.")
    return changes, Reply(f"Now {'; '.join(said)}. Running jobs are left alone.")


def _open_sub_dag(engine: Engine, name: str) -> DagState:
    known = {dag.path[:-1]: dag for dag in engine.dags.values() if dag.parent}
    if name not in known:
        raise DagmanError(f'no sub-DAG "{name}" is running. {did_you_mean(name, known)}'.rstrip())
    return known[name]


def _edit(
    engine: Engine,
    command: Command,
    now: float,
    try_edit: TryEdit,
) -> Outcome:
    chosen, closed = select_apart(engine.dags.values(), command.selection)
    commands = {macro_key(name): value for name, value in command.settings.items()}
    if not commands:
        raise DagmanError("give a change, such as request_memory=8G, priority=10 or retry=3.")
    if strange := next((name for name in commands if not re.fullmatch(r"[A-Za-z_][\w.]*", name)), None):
        raise DagmanError(f'"{strange}" cannot be the name of a submit command.')
    priority = _number("priority", commands.pop("priority")) if "priority" in commands else None
    retries = _number("retry", commands.pop("retry"), least=0) if "retry" in commands else None
    chosen = _only(with_inner_nodes(chosen), lambda dag, node: dag.nodes.states[node] != DONE)
    for dag, nodes in chosen.items() if commands else ():
        # One trial for each submit file catches a bad value before it holds a hundred thousand jobs.
        samples = {dag.graph.sources[node]: node for node in nodes if dag.specs[node].kind is Kind.JOB}
        for node in list(samples.values())[:20]:
            try_edit(dag, node, commands)
    changes: list[Fact] = [
        facts.NodesEdited(now, dag.id, _names(dag, nodes), commands, priority, retries)
        for dag, nodes in chosen.items()
    ]
    for name, dag in closed.items():
        path, _, own = name.removeprefix(dag.path).rpartition("/")
        changes.append(facts.NodesEdited(now, dag.id, [own], commands, priority, retries, f"{path}/"))
    reply = _reply("edited", chosen, closed)
    if reply.nodes:
        nodes_of = [(dag, node) for dag, nodes in chosen.items() for node in nodes]
        if closed or _changes_any(nodes_of, commands, priority, retries, try_edit):
            note = "That lasts until this run ends: to keep it, put it in the files too."
        else:
            tried = f" for the first {_MOST_TRIED}" if commands and len(nodes_of) > _MOST_TRIED else ""
            note = (
                f"That changes nothing{tried}: the values are the same, or no submit file uses these names."
            )
        reply = reply._replace(message=f"{reply.message} {note}")
    if commands and any(
        (cluster := live_cluster(dag, node)) and cluster.begun
        for dag, nodes in chosen.items()
        for node in nodes
    ):
        reply = reply._replace(
            message=f"{reply.message} A job that is running gets the change when it next starts."
        )
    return changes, reply


def _changes_any(
    nodes: list[tuple[DagState, int]],
    commands: Mapping[str, str],
    priority: int | None,
    retries: int | None,
    try_edit: TryEdit,
) -> bool:
    specs = [dag.specs[node] for dag, node in nodes]
    if any(priority not in (None, spec.priority) or retries not in (None, spec.retries) for spec in specs):
        return True
    return (
        bool(commands)
        and any(
            spec.kind is Kind.SUBDAG or try_edit(dag, node, commands)  # the nodes inside may not be known yet
            for (dag, node), spec in zip(nodes[:_MOST_TRIED], specs, strict=False)
        )
    )


def _can_be_held(dag: DagState, node: int) -> bool:
    return dag.nodes.states[node] in (WAITING, FUTILE, *ACTIVE) and node not in dag.held_nodes


def _is_held(dag: DagState, node: int) -> bool:
    return node in dag.held_nodes or hold_reason(dag, node) is not None


def _mark(kind: Callable[[float, int, list[str]], Fact], what: str, chosen: Chosen, now: float) -> Outcome:
    return [kind(now, dag.id, _names(dag, nodes)) for dag, nodes in chosen.items()], _reply(what, chosen)


def _only(chosen: Chosen, keep: Callable[[DagState, int], bool]) -> Chosen:
    kept = {dag: [node for node in nodes if keep(dag, node)] for dag, nodes in chosen.items()}
    return {dag: nodes for dag, nodes in kept.items() if nodes}


def _names(dag: DagState, nodes: list[int]) -> list[str]:
    names = dag.graph.names
    return [names[node] for node in nodes]


def _reply(what: str, chosen: Chosen, others: Iterable[str] = ()) -> Reply:
    names = [dag.path + name for dag, nodes in chosen.items() for name in _names(dag, nodes)]
    names += others
    return Reply(f"{len(names) or 'No'} node{'' if len(names) == 1 else 's'} {what}.", names)


def _number(name: str, text: str, least: int = -(2**31)) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text.strip()) or int(text) < least:
        raise DagmanError(f'{name} takes a whole number{", 0 or more" if least == 0 else ""}, not "{text}".')
    return int(text)
