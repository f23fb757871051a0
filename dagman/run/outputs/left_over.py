"""Finding the outputs of dropped nodes that a pattern or a folder is about to hand to its reader.

They belong to a dropped sample if the reader also gets a file whose node has stayed in the DAG. If none has, a whole
stage was taken out, or the DAG is written anew each time with only what is missing. Then they are plain inputs.
What a dropped node had not finished writing is never one.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.loading.jobs import RunNumbers
from dagman.results.files.listings import within
from dagman.results.nodes.work import NodeWork
from dagman.results.recording.recorder import Recorder
from dagman.results.records.history import NEVER_BEGAN, History
from dagman.results.records.record import ABSENT, Stamp, is_remote


class _HalfWritten(NamedTuple):
    node: str
    output: str  # which it declared: that file, a folder around it or a pattern


class LeftOver:
    """Files go by their keys, and nodes by their full names."""

    def __init__(self, results: Recorder) -> None:
        self._results, self._observer = results, results.assessor.observer
        self._left: list[str] = []  # in order
        self._half_written: dict[str, _HalfWritten] = {}
        self._half_written_keys: list[str] = []  # in order
        self._absent_seen = -1
        self._named: dict[int, set[str]] = {}  # by the DAG's id

    def of_dropped_samples(self, dag: DagState, work: NodeWork) -> dict[str, str]:
        """Each file with its node. Folders come after what is in them."""
        patterns = [key for key in self._observer.named(work) if "*" in key and key != "*"]
        found: dict[str, str] = {}
        self._follow_absences(dag)
        for read in (*work.inputs, *work.possible_inputs, *patterns):
            keys = [key for key in within(read, self._left) if self._is_as_made(key)]
            if keys and any(self._has_stayed(key, dag) for key in within(read, self._in_order)):
                found |= {
                    key: self._made[key][0]
                    for key in keys
                    if not (self._is_named(key, dag) or self._is_read_elsewhere(key, dag))
                }
            for key in within(read, self._half_written_keys):
                node, output = self._half_written[key]
                if not any(
                    self._is_named(each, dag) or self._is_read_elsewhere(each, dag) for each in (key, output)
                ):
                    found[key] = node
        return dict(sorted(found.items(), reverse=True))

    @cached_property
    def _made(self) -> dict[str, tuple[str, Stamp]]:
        """Before this run began: by which node last, and how it looked."""
        began = self._results.history.openings[""].offset
        with closing(History(self._results.assessor.folder, whole=True, until=began)) as history:
            results = ((name, history.result(name)) for name in sorted(history.names(), key=history.ended))
            return {
                key: (name, stamp)
                for name, result in results
                for key, stamp in (result.outputs.items() if result else ())
                if stamp != ABSENT
            }

    @cached_property
    def _in_order(self) -> list[str]:
        return sorted(self._made)

    def _follow_absences(self, dag: DagState) -> None:
        if self._absent_seen != len(self._results.absent):
            self._absent_seen = len(self._results.absent)
            self._left = [key for key in self._in_order if self._is_gone(self._made[key][0], dag)]
            self._half_written = {
                key: _HalfWritten(name, output)
                for name, outputs in self._unmade.items()
                if self._is_gone(name, dag)
                for output in outputs
                for key in self._written_by_a_run(output)
            }
            self._half_written_keys = sorted(self._half_written)

    @cached_property
    def _unmade(self) -> dict[str, list[str]]:
        """By node: the local outputs of its last attempt, if that did not succeed. That may be of this very run,
        before its manager died."""
        with closing(History(self._results.assessor.folder, whole=True)) as history:
            unmade = ((name, history.unmade_outputs(name)) for name in history.names())
            return {name: [*filterfalse(is_remote, outputs)] for name, outputs in unmade if outputs}

    def _written_by_a_run(self, output: str) -> Iterator[str]:
        """Its files, but for a node's results and for those that the user put there between runs."""
        for key, found in self._observer.stamper.files_in(output):
            is_a_result = key in self._made and self._is_as_made(key)
            if not is_a_result and self._results.was_running(found.st_mtime):
                yield key

    def _is_gone(self, name: str, dag: DagState) -> bool:
        while dag.parent:
            dag = dag.parent
        is_outermost = name in dag.graph.index or name.partition("/")[0] in dag.graph.index
        return name in self._results.absent or not is_outermost

    def _is_as_made(self, key: str) -> bool:
        stamper, then = self._observer.stamper, self._made[key][1]
        return stamper.is_folder(key) if then.size < 0 else stamper.is_as(key, stamper.glance(key), then)

    def _has_stayed(self, key: str, dag: DagState) -> bool:
        """A node that is there to make a missing file again is no sign."""
        name = self._made[key][0]
        result = None if self._is_gone(name, dag) else self._results.history.result(name)
        return result is not None and not result.why.endswith(f"its output {key} is gone")

    def _is_named(self, key: str, dag: DagState) -> bool:
        """Whether a node makes it, or reads it by its own name, so that it has to stay."""
        if dag.id not in self._named:
            self._named[dag.id] = {key for node in range(len(dag.specs)) for key in self._files_of(dag, node)}
        return key in self._named[dag.id] or (dag.parent is not None and self._is_named(key, dag.parent))

    def _is_read_elsewhere(self, key: str, dag: DagState) -> bool:
        """By its own name, in a sub-DAG that is not around this node. That may not be open, so records tell."""
        return any(
            not (dag.path.startswith(name[: name.rfind("/") + 1]) or self._is_gone(name, dag))
            for name in self._inner_readers.get(key, ())
        )

    @cached_property
    def _inner_readers(self) -> dict[str, list[str]]:
        history = self._results.history
        readers: dict[str, list[str]] = {}
        for name in history.names():
            if "/" in name and history.state(name) != NEVER_BEGAN and (result := history.result(name)):
                for key in filter(self._is_output, (*result.inputs, *result.programs)):
                    readers.setdefault(key, []).append(name)
        return readers

    def _is_output(self, key: str) -> bool:
        return key in self._made or key in self._half_written

    def _files_of(self, dag: DagState, node: int) -> Iterable[str]:
        with suppress(InvalidInput):
            work = self._observer.work_as_then(dag, node, RunNumbers())
            return *work.inputs, *work.possible_inputs, *work.outputs, *self._observer.named(work)
        return ()
