"""The outputs of nodes that have left the DAG, which a pattern or a folder would go on handing to its reader."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.loading.jobs import RunNumbers
from dagman.results.history import NEVER_BEGAN, History
from dagman.results.listings import within
from dagman.results.observing import Observer


class LeftFiles:
    """For one DAG. A file that its reader names by itself is none of them: it has become a plain input."""

    def __init__(self, dag: DagState, absent: Collection[str], history: History, observer: Observer) -> None:
        self._history = history
        self.makers: dict[str, str] = {}  # by key
        self._deleted: set[str] = set()  # those of them that were temporary
        self.returned = _deleted_of_returned_nodes(dag, absent, history)
        self._returned_keys = sorted(self.returned)
        self._absences = dict(history.absences)  # which the history forgets once a node has run again
        for name in absent:
            for key, then in result.outputs.items() if (result := history.result(name)) else ():
                if then.size >= 0 and observer.stamper.glance(key)[:2] == then[:2]:
                    self.makers[key] = name
                elif key in history.temporary and not observer.stamper.exists(key):
                    self.makers[key] = name
                    self._deleted.add(key)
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
            if history.differed(maker := self.makers[key]) < began
            and not self._was_absent(maker, began)
            and (key not in self._deleted or self._has_other_files(each))
        ]

    def missed_by(self, name: str, read: Iterable[str]) -> list[str]:
        """The temporary files that were not made again for it, since their nodes were out of the DAG then."""
        began, keys = (
            self._history.began(name),
            (key for each in read for key in within(each, self._returned_keys)),
        )
        return [key for key in keys if self._was_absent(self.returned[key], began)]

    def _was_absent(self, name: str, offset: int) -> bool:
        return any(gone.offset < offset < gone.end_offset for gone in self._absences.get(name, ()))

    def _has_other_files(self, read: str) -> bool:
        """If a whole stage was taken out, its reader would have nothing to read, and so keeps its result."""
        return any(within(read, self._other_temporary_files))

    @cached_property
    def _other_temporary_files(self) -> list[str]:
        return sorted(self._history.temporary - self._deleted)


def _deleted_of_returned_nodes(dag: DagState, absent: Collection[str], history: History) -> dict[str, str]:
    """Each temporary file with its node, which was out of the DAG for a run and has not run since."""
    names = history.absences.keys() - absent if history.temporary else set()
    results = (
        (name, history.result(name))
        for name in names
        if name.startswith(dag.path) and name.removeprefix(dag.path) in dag.graph.index
    )
    return {
        key: name for name, result in results if result for key in result.outputs if key in history.temporary
    }


def _outputs_of_new_nodes(dag: DagState, history: History, observer: Observer) -> Iterator[str]:
    for node, name in enumerate(dag.graph.names):
        if history.state(dag.path + name) == NEVER_BEGAN:
            with suppress(InvalidInput):
                yield from observer.work_as_then(dag, node, RunNumbers()).outputs
