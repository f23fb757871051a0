"""Which nodes a command means."""

import fnmatch
import re
from collections.abc import Iterable
from typing import get_args

from dagman.common.problems import DagmanError, did_you_mean
from dagman.engine.state.dag import HELD, DagState
from dagman.engine.state.steering import live_cluster
from dagman.engine.status import StateName, hold_reason, status_of
from dagman.graph.spec import Kind
from dagman.run.steering.inbox import Selection

Chosen = dict[DagState, list[int]]


def select(dags: Iterable[DagState], selection: Selection) -> Chosen:
    dags = list(dags)
    if selection.state is not None and selection.state not in get_args(StateName):
        raise DagmanError(
            f'"{selection.state}" is not a state. Use one of: {", ".join(get_args(StateName))}.'
        )
    if not selection.patterns and selection[1:] == (None, None, None):
        raise DagmanError("name some nodes, or choose them with --category, --state or --reason.")
    named = (
        _by_name(dags, selection.patterns)
        if selection.patterns
        else {dag: range(dag.nodes.size) for dag in dags}
    )
    chosen = {dag: [node for node in nodes if _meets(dag, node, selection)] for dag, nodes in named.items()}
    return {dag: nodes for dag, nodes in chosen.items() if nodes}


def select_apart(dags: Iterable[DagState], selection: Selection) -> tuple[Chosen, dict[str, DagState]]:
    """As `select`, but the failed nodes of closed sub-DAGs that it names do not stand for their whole sub-DAG.
    They come apart, by full name, with the open DAG around them."""
    dags = list(dags)
    failed = {
        name: dag
        for dag in dags
        for node, failures in dag.inner_failures.items()
        if node not in dag.inners
        for name, _ in failures
    }
    closed = {name: failed[name] for name in selection.patterns if name in failed}
    rest = [pattern for pattern in selection.patterns if pattern not in closed]
    return {} if closed and not rest else select(dags, selection._replace(patterns=rest)), closed


def with_inner_nodes(chosen: Chosen) -> Chosen:
    """A sub-DAG node stands for all the nodes that run inside it too."""
    widened = dict(chosen)
    inners = [dag.inners[node] for dag, nodes in chosen.items() for node in nodes if node in dag.inners]
    while inners:
        inner = inners.pop()
        widened[inner] = list(range(inner.nodes.size))
        inners += inner.inners.values()
    return widened


def with_descendants(dag: DagState, nodes: Iterable[int]) -> list[int]:
    graph = dag.graph
    reached = set(nodes)
    stack = list(reached)
    while stack:
        vertex = stack.pop()
        for child in graph.successors(vertex):
            if child not in reached:
                reached.add(child)
                stack.append(child)
    return sorted(vertex for vertex in reached if vertex < dag.nodes.size)


def _by_name(dags: list[DagState], patterns: Iterable[str]) -> dict[DagState, Iterable[int]]:
    found: dict[DagState, set[int]] = {dag: set() for dag in dags}
    for pattern in patterns:
        matches = _exactly(dags, pattern) or _by_glob(dags, pattern)
        if not matches:
            if outer := _closed_sub_dag(dags, pattern):
                raise DagmanError(
                    f'the sub-DAG "{outer}" is not running, so its nodes cannot be chosen singly. Name "{outer}".'
                )
            known = (dag.path + name for dag in dags for name in dag.graph.names[:10_000])
            raise DagmanError(f'no node is named "{pattern}". {did_you_mean(pattern, known)}'.rstrip())
        for dag, node in matches:
            found[dag].add(node)
    return {dag: sorted(nodes) for dag, nodes in found.items()}


def _exactly(dags: list[DagState], name: str) -> list[tuple[DagState, int]]:
    for dag in dags:
        if (
            name.startswith(dag.path)
            and (node := dag.graph.index.get(name.removeprefix(dag.path))) is not None
        ):
            return [(dag, node)]
    # A node that failed inside a sub-DAG that has closed is reached through that sub-DAG's node.
    return [
        (dag, node)
        for dag in dags
        for node, failures in dag.inner_failures.items()
        if node not in dag.inners and any(name == failed for failed, _ in failures)
    ]


def _closed_sub_dag(dags: list[DagState], name: str) -> str | None:
    while name := name.rpartition("/")[0]:
        for dag, node in _exactly(dags, name):
            return name if dag.specs[node].kind is Kind.SUBDAG and node not in dag.inners else None
    return None


def _by_glob(dags: list[DagState], pattern: str) -> list[tuple[DagState, int]]:
    matches = re.compile(fnmatch.translate(pattern)).match
    return [
        (dag, node) for dag in dags for node, name in enumerate(dag.graph.names) if matches(dag.path + name)
    ]


def _meets(dag: DagState, node: int, selection: Selection) -> bool:
    if selection.category is not None and dag.specs[node].category != selection.category:
        return False
    if selection.state is not None and (word := status_of(dag, node).state) != selection.state:
        is_being_held = word == "stopping" and hold_reason(dag, node) is not None
        if not (selection.state == "held" and is_being_held):
            return False
    return selection.reason is None or _held_for(dag, node, selection.reason)


def _held_for(dag: DagState, node: int, reason: str) -> bool:
    if reason.isdecimal():
        cluster = live_cluster(dag, node)
        jobs = cluster.jobs if cluster else []
        return any(job.status == HELD and job.hold and job.hold.code == int(reason) for job in jobs)
    why = hold_reason(dag, node)
    return why is not None and reason.lower() in why.lower()
