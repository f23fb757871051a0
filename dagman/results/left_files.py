"""The outputs of nodes that have left the DAG, which a pattern or a folder would go on handing to its reader."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.loading.jobs import RunNumbers
from dagman.results.history import NEVER_BEGAN, History
from dagman.results.listings import within
from dagman.results.observing import Observer


class LeftFiles:
    """For one DAG. A file that its reader names by itself is none of them: it has become a plain input."""

    def __init__(self, dag: DagState, absent: Iterable[str], history: History, observer: Observer) -> None:
        self._history = history
        self.makers: dict[str, str] = {}  # by key
        for name in absent:
            for key, then in result.outputs.items() if (result := history.result(name)) else ():
                if then.size >= 0 and observer.stamper.glance(key)[:2] == then[:2]:
                    self.makers[key] = name
        self._keys = sorted(self.makers)
        for output in _outputs_of_new_nodes(dag, history, observer) if self.makers else ():
            for key in (output, *within(output, self._keys)):  # as when a node is only renamed
                self.makers.pop(key, None)
        self._keys = sorted(self.makers)

    def read_by(self, name: str, read: Iterable[str]) -> list[str]:
        """Those among the folders and patterns that a node `read` while their makers were still in the DAG."""
        history, began = self._history, self._history.began(name)
        return [
            key
            for each in read
            for key in within(each, self._keys)
            if history.ended(maker := self.makers[key]) < began
            and not any(gone.offset < began < gone.end_offset for gone in history.absences.get(maker, ()))
        ]


def _outputs_of_new_nodes(dag: DagState, history: History, observer: Observer) -> Iterator[str]:
    for node, name in enumerate(dag.graph.names):
        if history.state(dag.path + name) == NEVER_BEGAN:
            with suppress(InvalidInput):
                yield from observer.work_as_then(dag, node, RunNumbers()).outputs
