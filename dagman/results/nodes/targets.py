"""The nodes that `dag submit --only` means."""

import os
import re
from collections.abc import Iterable
from fnmatch import translate

from dagman.common.problems import InvalidInput, Problem, nearest
from dagman.engine.state.dag import DagState
from dagman.graph.spec import Kind
from dagman.loading.jobs import RunNumbers
from dagman.results.nodes.observing import Observer
from dagman.results.records.record import is_remote

_MOST_GUESSES = 10_000


def targets_in(dag: DagState, words: Iterable[str], folder: str, observer: Observer) -> list[str]:
    """Each word is a node, a pattern for nodes, a node's output as seen from `folder`, or several with commas."""
    graph, found, files = dag.graph, set(), []
    for word in words:
        is_whole = word in graph.index or os.path.lexists(os.path.join(folder, word))
        for each in [word] if is_whole else filter(None, word.split(",")):
            if each in graph.index:
                found.add(graph.index[each])
            elif nodes := _matching(graph.names, each):
                found.update(nodes)
            else:
                files.append(each)
    makers: dict[str, list[int]] = {}
    for node in range(dag.nodes.size) if files else ():
        for path in _outputs_of(dag, node, observer):
            makers.setdefault(path if "://" in path else os.path.normpath(path), []).append(node)
    for file in files:
        if not (
            nodes := _makers_of(
                observer.remote.key(file) if is_remote(file) else os.path.join(folder, file), makers
            )
        ):
            raise InvalidInput(_unknown(dag, file))
        found.update(nodes)
    if not found:
        raise InvalidInput(Problem("--only names no node", hint="Name a node, or a file that one makes."))
    return [graph.names[node] for node in sorted(found)]


def _outputs_of(dag: DagState, node: int, observer: Observer) -> list[str]:
    try:
        work = observer.work_as_then(dag, node, RunNumbers())
    except InvalidInput:  # its file may be written later
        return []
    return [key if is_remote(key) else observer.stamper.path(key) for key in (*work.outputs, *work.stdout)]


def _matching(names: list[str], pattern: str) -> list[int]:
    matches = re.compile(translate(pattern)).match
    return [node for node, name in enumerate(names) if matches(name)] if set(pattern) & set("*?[") else []


def _makers_of(path: str, makers: dict[str, list[int]]) -> list[int]:
    """Of that file, of the files that match it, or of the folder output that it lies in."""
    if "://" in path:
        return makers.get(path, [])
    paths = list(makers)
    for place in (os.path.normpath(path), os.path.realpath(path)):
        if nodes := makers.get(place) or [
            node for each in _matching(paths, place) for node in makers[paths[each]]
        ]:
            return nodes
        while place != (place := os.path.dirname(place)):
            if place in makers:
                return makers[place]
    return []


def _unknown(dag: DagState, word: str) -> Problem:
    graph, outer = dag.graph, word.partition("/")[0]
    if outer in graph.index and dag.specs[graph.index[outer]].kind is Kind.SUBDAG:
        hint = f'A sub-DAG runs as a whole: name "{outer}".'
    elif guess := nearest(word, graph.names[:_MOST_GUESSES]):
        hint = f'Did you mean "{guess}"?'
    else:
        hint = "A file counts if it is a node's output, transfer_output_files, dag_outputs or dag_expected_outputs."
    return Problem(
        f'--only: "{word}" is neither a node nor the output of one', hint=f"{hint} Nothing was started."
    )
