"""From DAG files to a `Dag`: each file and splice in turn, then the checks of the whole."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.analysis import find_cycle
from dagman.graph.model import Dag
from dagman.graph.spec import Kind
from dagman.language.dag import limits
from dagman.language.dag.commands import FileReader
from dagman.language.dag.extras import reports_over_own_files
from dagman.language.dag.lines import read_blocks
from dagman.language.dag.reading import DagReading, StopReading
from dagman.language.dag.scope import DagScope

_LONGEST_CYCLE_SHOWN = 1000


def read_dag(files: Sequence[str], folder: str, *, use_dag_dir: bool = False) -> Dag:
    """Read files that are named from `folder`, which is absolute. Raises `InvalidInput` with every fault."""
    reader = DagReader(files, folder)
    with suppress(StopReading):
        for position, file in enumerate(files):
            where, name = os.path.split(file) if use_dag_dir else ("", file)
            reader.read(name, where, f"{position}." if len(files) > 1 else "")
        reader.finish()
    if reader.problems:
        in_order = sorted(
            reader.problems, key=lambda each: (each.place is None, (each.place or Place(""))[:2])
        )
        raise InvalidInput(*in_order)
    return reader.dag


class DagReader(DagReading):
    def read(self, file: str, folder: str, prefix: str) -> None:
        """One DAG file with all its splices. Outer ones are read first and finished last."""
        ancestors: dict[tuple[str, str], None] = {}
        # With each scope goes how many copies of it there will be at least, or 0 once it only needs finishing.
        stack = [(DagScope(self._graph, self._variables, file, folder, prefix), 1)]
        while stack:
            scope, copies = stack.pop()
            if not copies:
                ancestors.popitem()
                self._finish_scope(scope)
            elif self._may_open(scope, ancestors):
                self._read_scope(scope, copies)
                splices = scope.splices
                alike = Counter(each.file for each in splices)
                stack += [(scope, 0), *((each, copies * alike[each.file]) for each in reversed(splices))]

    def finish(self) -> None:
        graph = self._graph
        self._variables.exempt = set(graph.special)
        graph.index.update((graph.names[node], node) for node in graph.special)
        graph.seal()
        if self.descriptions:
            for node, source in enumerate(graph.sources):
                if source in self.descriptions and graph.specs[node].kind is Kind.JOB:
                    graph.sources[node] = self.descriptions[source]
        if not self.problems:
            self.report(*reports_over_own_files(self.dag))
        if cycle := find_cycle(graph):
            names = [graph.names[node] for node in (*cycle, cycle[0])]
            shown = (
                names
                if len(names) <= _LONGEST_CYCLE_SHOWN
                else [*names[:20], f"({len(names) - 40} more)", *names[-20:]]
            )
            message = f"these nodes wait for each other in a cycle: {' -> '.join(shown)}"
            self.report(
                Problem(message, self._place_of_edge(cycle[-1], cycle[0]), "Remove one of these edges.")
            )

    def _may_open(self, scope: DagScope, ancestors: dict[tuple[str, str], None]) -> bool:
        folder = os.path.realpath(os.path.join(self.dag.folder, scope.folder))
        key = folder, os.path.realpath(os.path.join(folder, scope.file))
        if scope.opener and key in ancestors:
            self.report(*scope.opener.error(f"{scope.file} splices itself", "Remove this line.").problems)
        elif scope.opener and len(ancestors) > limits.SPLICE_DEPTH:
            message = f"splices are nested more than {limits.SPLICE_DEPTH} deep"
            self.report(*scope.opener.error(message, "Splice the files side by side.").problems)
        else:
            ancestors[key] = None
            return True
        return False

    def _read_scope(self, scope: DagScope, copies: int) -> None:
        graph, asker = self._graph, scope.opener.place if scope.opener else None
        self.count_file(asker, copies)
        first_node, first_edge = len(graph.names), len(graph.tails)
        name = os.path.join(scope.folder, scope.file)
        self.attempt(FileReader(self, scope, os.path.join(self.dag.folder, name), name).read, asker)
        scope.own = range(first_node, len(graph.names))
        scope.edges.append(range(first_edge, len(graph.tails)))
        self.check_size(copies * len(scope.own), asker)
        self._variables.share(scope.all_nodes, list(scope.shared_variables.values()))

    def _finish_scope(self, scope: DagScope) -> None:
        first_edge = len(self._graph.tails)
        for step in scope.deferred:
            self.attempt(step)
        scope.deferred.clear()
        scope.edges.append(range(first_edge, len(self._graph.tails)))
        scope.finish()
        self.dag.category_limits.update(scope.limits)

    def _place_of_edge(self, parent: int, child: int) -> Place:
        """Edges do not remember their lines, so we look for one in the file that declares the child."""
        place = self._graph.place(child)
        above, below = (self._graph.names[node].rpartition("+")[2] for node in (parent, child))
        blocks = read_blocks(os.path.join(self.dag.folder, place.file), place.file)
        for number, text in enumerate(chain.from_iterable(blocks), 1):
            if below in text and above in (words := text.split()):
                middle = next((at for at, word in enumerate(words) if word.upper() == "CHILD"), 0)
                if above in words[:middle] and below in words[middle:] and words[0][0] != "#":
                    return Place(place.file, number, text=text)
        return place
