"""The outputs of nodes that have left the DAG, which a pattern or a folder would go on handing to its reader."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.loading.jobs import RunNumbers
from dagman.results.files.listings import within
from dagman.results.nodes.observing import Observer
from dagman.results.records.history import NEVER_BEGAN, Absence, History
from dagman.results.records.record import Result


class LeftFiles:
    """Of all the DAGs that were looked at, since a reader may be in another DAG than the node that left.
    A file that its reader names by itself is none of them: it has become a plain input."""

    def __init__(self, history: History, observer: Observer) -> None:
        self._history, self._observer = history, observer
        self.makers: dict[str, str] = {}  # by key
        self._deleted: set[str] = set()  # those of them that were temporary
        self.returned: dict[str, str] = {}
        self._absences: dict[str, list[Absence]] = {}  # which the history forgets once a node has run again
        # The makers and the returned files of each DAG, by path.
        self._by_dag: dict[str, tuple[dict[str, str], dict[str, str]]] = {}
        self.version = 0  # goes up whenever they change

    def look_at(self, dag: DagState, absent: Collection[str]) -> None:
        """What is found replaces what was known of this DAG."""
        history = self._history
        makers, returned = self._left_by(dag, absent), _deleted_of_returned_nodes(dag, absent, history)
        for name in (*makers.values(), *returned.values()):
            self._absences[name] = history.absences.get(name, [])
        earlier = self._by_dag.get(dag.path, ({}, {}))
        if (makers, returned) == earlier:
            return
        self._by_dag[dag.path] = makers, returned
        for of_all, then, now in zip((self.makers, self.returned), earlier, (makers, returned), strict=True):
            for key in then:
                of_all.pop(key, None)
            of_all.update(now)
        self.version += 1
        for cached in ("_keys", "_returned_keys", "_other_temporary_files"):
            vars(self).pop(cached, None)

    def _left_by(self, dag: DagState, absent: Collection[str]) -> dict[str, str]:
        history, stamper, makers = self._history, self._observer.stamper, {}
        for name in absent:
            for key, then in result.outputs.items() if (result := history.result(name)) else ():
                if then.size >= 0 and stamper.is_as(key, stamper.glance(key), then):
                    makers[key] = name
                elif key in history.temporary and not stamper.exists(key):
                    makers[key] = name
                    self._deleted.add(key)
        keys = sorted(makers)
        for output in _outputs_of_new_nodes(dag, history, self._observer) if makers else ():
            for key in (output, *within(output, keys)):  # as when a node is only renamed
                makers.pop(key, None)
        return makers

    def why_outdated(self, name: str, result: Result) -> str:
        """Empty unless the node read a file whose node is gone, or went without one whose node is back."""
        if not (self.makers or self.returned):
            return ""
        read = (*result.inputs, *result.programs)
        if keys := self._read_by(name, read):
            return f"it read {keys[0]}, whose node {self.makers[keys[0]]} is gone"
        if keys := self._missed_by(name, read):
            return f"it ran without {keys[0]}, whose node {self.returned[keys[0]]} is back"
        return ""

    def _read_by(self, name: str, read: Iterable[str]) -> list[str]:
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

    def _missed_by(self, name: str, read: Iterable[str]) -> list[str]:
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
    def _keys(self) -> list[str]:
        return sorted(self.makers)

    @cached_property
    def _returned_keys(self) -> list[str]:
        return sorted(self.returned)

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
