"""Which finished nodes must make a file again, because it was deleted or altered and a node that runs needs it."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.graph.spec import Kind
from dagman.loading.jobs import RunNumbers
from dagman.results.comparing.assessment import Assessor
from dagman.results.files.listings import within
from dagman.results.files.remote import shown_key
from dagman.results.nodes.work import NodeWork
from dagman.results.records.history import NEEDS_TEMPORARY_FILE
from dagman.results.records.record import ABSENT, LOT, TICK_NS, Result, Stamp, is_remote


class Need(NamedTuple):
    reader: str  # a node's full name
    key: str
    seen: Stamp = ABSENT  # as the reader last saw it
    is_temporary: bool = False

    @property
    def why(self) -> str:
        if self.key.startswith(LOT):
            return f"{self.reader} needs the space, which was released"
        if self.is_temporary:
            return f"{self.reader} {NEEDS_TEMPORARY_FILE} {self.key}"
        return f"{self.reader} needs {shown_key(self.key)}, which is no longer as it was made"


class Makers:
    """For one DAG. Makers go by their full names, and may lie inside its sub-DAGs."""

    def __init__(self, assessor: Assessor, dag: DagState) -> None:
        self._dag, self._history, self._observer = dag, assessor.history, assessor.observer
        self._stamper, self._absent_inside = assessor.observer.stamper, assessor.absent_inside

    def needs(self, node: int) -> list[Need]:
        """By its files as they are now, so a script that was renamed, or a sample that was dropped, is none."""
        history, name = self._history, self._name(node)
        result = history.result(name) or Result()
        seen = _read_by(history.attempt(name) or result) | _read_by(result)
        has_lots = self._dag.specs[node].kind is Kind.DATA
        if not (history.altered or has_lots or any(self._is_spoilt(*each) for each in seen.items())):
            return []
        keys = {*seen}
        if work := self._work(node):
            named = {*work.programs, *work.possible_inputs, *self._observer.named(work)}
            if not work.outputs:  # a clean-up node does not need what it deletes
                named.difference_update(result.touched)
            if result.parameters:
                named &= keys.union(result.touched)
            keys = {*work.inputs, *work.updated, *result.description}
            keys.update(key for key in named if key in seen or key in history.altered)
        return self._spoilt(name, {key: seen.get(key, ABSENT) for key in sorted(keys)})

    def needs_as_recorded(self, name: str) -> list[Need]:
        """Of a node in a sub-DAG."""
        return self._spoilt(name, _read_by(self._history.result(name) or Result()))

    def declaring(self, need: Need) -> list[str]:
        """Those that have the file as an output, or a lost one of its files if it is a folder or a pattern."""
        keys = [need.key] if need.key in self._declared else self._lost_within(need.key)
        makers = dict.fromkeys(self._declared[key] for key in keys if key in self._declared)
        return [*makers]

    def _is_temporary(self, key: str) -> bool:
        """Whether all that is missing was deleted as temporary files."""
        temporary = self._history.temporary
        if not temporary or key in temporary:
            return bool(temporary)
        lost = self._lost_within(key)
        return bool(lost) and temporary.issuperset(lost)

    def likely(self, need: Need, node: int) -> list[str]:
        """For a file that no node declares, which `node` or one inside it needs."""
        history, parents = self._history, self._dag.graph.parents(node)
        began = history.began(need.reader)
        keys = [need.key, *within(need.key, self._written_keys)]
        writers = [
            name
            for key in keys
            for name in self._written.get(key, ())
            if not began or history.ended(name) < began or self._node_of(name) in parents
        ]
        if writers:
            return writers
        silent = [
            name
            for name in map(self._name, parents)
            if (result := history.result(name) or Result())
            and not result.outputs
            and need.key not in _read_by(result)
        ]
        has_several_files = "*" in need.key or self._stamper.is_folder(need.key)
        return [name for name in silent if has_several_files or self._may_have_made(name, need)]

    def _may_have_made(self, name: str, need: Need) -> bool:
        history = self._history
        if need.seen.size < 0 or history.began(name) > history.began(need.reader):
            return True  # the reader has not seen what it made
        times = None if self._dag.specs[self._node_of(name)].pre else history.times(name)
        return times is None or times[0] * 1e9 - TICK_NS <= need.seen.changed_ns <= times[1] * 1e9 + TICK_NS

    def _name(self, node: int) -> str:
        return self._dag.path + self._dag.graph.names[node]

    def _node_of(self, name: str) -> int:
        return self._dag.graph.index[name.removeprefix(self._dag.path)]

    def outermost(self, name: str) -> int | None:
        """The node of this DAG that has this name, or whose sub-DAG holds it."""
        if not name.startswith(self._dag.path):
            return None
        own, index = name.removeprefix(self._dag.path), self._dag.graph.index
        return index.get(own, index.get(own.partition("/")[0]))

    def _work(self, node: int) -> NodeWork | None:
        result = self._history.result(self._name(node))
        with suppress(InvalidInput):
            return self._observer.work_as_then(self._dag, node, (result and result.numbers) or RunNumbers())
        return None

    def _spoilt(self, reader: str, seen: dict[str, Stamp]) -> list[Need]:
        spoilt = ((key, then) for key, then in seen.items() if self._is_spoilt(key, then))
        return [Need(reader, key, then, self._is_temporary(key)) for key, then in spoilt]

    def _is_spoilt(self, key: str, seen: Stamp) -> bool:
        altered = self._history.altered
        if key.startswith(LOT):
            return key in self._released
        if is_remote(key):
            return altered.get(key) == ABSENT and self._observer.remote.answers.get(key, ABSENT) == ABSENT
        now = self._stamper.glance(key, 0)
        if now == ABSENT:
            return True
        if not altered or now[:2] == seen[:2]:
            return False
        if "*" in key or self._stamper.is_folder(key):
            return bool(self._lost_within(key)) or (key in altered and altered[key].size < seen.size)
        return key in altered and key in self._declared and now[:2] == altered[key][:2]

    def _lost_within(self, key: str) -> list[str]:
        return [each for each in within(key, self._deleted) if not self._stamper.exists(each)]

    @cached_property
    def _deleted(self) -> list[str]:
        return sorted(key for key, stamp in self._history.altered.items() if stamp == ABSENT)

    @cached_property
    def _declared(self) -> dict[str, str]:
        """Of two nodes with one output, the first makes it, and the other updates it."""
        history = self._history
        absent = {name for names in self._absent_inside.values() for name in names}
        names = [name for name in history.names() if self.outermost(name) is not None and name not in absent]
        results = ((name, history.result(name)) for name in sorted(names, key=history.began, reverse=True))
        return {key: name for name, result in results if result for key in result.outputs}

    @cached_property
    def _written(self) -> dict[str, list[str]]:
        """By file: the finished nodes that have it as a stream, or after a `>`."""
        written: dict[str, list[str]] = {}
        for node, spec in enumerate(self._dag.specs):
            name = self._name(node)
            if spec.kind is not Kind.DATA and self._history.stands(name) and (work := self._work(node)):
                for key in self._observer.written(work):
                    written.setdefault(key, []).append(name)
        return written

    @cached_property
    def _written_keys(self) -> list[str]:
        return sorted(self._written)

    @cached_property
    def _released(self) -> set[str]:
        history = self._history
        results = map(history.result, filter(history.stands, history.names()))
        return {key for result in results if result for key in result.touched if key.startswith(LOT)}


def _read_by(result: Result) -> dict[str, Stamp]:
    return {**result.inputs, **result.programs, **result.description}
