"""Whether a parent has run since its child did, in a way that matters to the child."""

from dagman.engine.state.dag import DagState
from dagman.results.nodes.work import WorkReader
from dagman.results.records.history import History
from dagman.results.records.record import Result


class NewerParents:
    """For one DAG. Ask about a node only once its parents will not run any more, since junctions are remembered."""

    def __init__(self, dag: DagState, history: History, reader: WorkReader) -> None:
        self.dag, self._history, self._reader = dag, history, reader
        # By junction: when each parent ended, the latest first.
        self._joined: dict[int, list[tuple[int, str]]] = {}
        self._outer: list[tuple[int, str]] = []  # a sub-DAG's first nodes have the parents of its node
        inner = dag
        while outer := inner.parent:
            node = outer.graph.index[inner.opened.node]
            self._outer = [
                end
                for end in self._ends(outer, outer.graph.parents(node))
                if not self._only_wrote(end[1], outer, node)
            ]
            if outer.graph.parent_counts[node]:
                break
            inner = outer

    def children(self) -> set[int]:
        """The nodes that have a newer parent at all, in one pass over the edges."""
        if self._history.is_empty:
            return set()
        graph, size = self.dag.graph, len(self.dag.graph.names)
        began, ended = self._history.spans(map(self.dag.path.__add__, graph.names))
        ended.extend([0] * graph.junctions)
        for tail, head in zip(graph.tails, graph.heads, strict=True) if graph.junctions else ():
            if head >= size:
                ended[head] = max(ended[head], ended[tail])
        edges = zip(graph.tails, graph.heads, strict=True)
        first = [node for node in range(size) if not graph.parent_counts[node]] if self._outer else []
        return {*first, *(head for tail, head in edges if head < size and ended[tail] > began[head])}

    def first_that_matters(self, node: int, name: str, result: Result) -> str | None:
        """A parent does not matter if its declared outputs came out the same, and the child reads some of them,
        or the parent ran only to make temporary files again."""
        return self.first_since(self._history.began(name), node, result)

    def first_since(self, began: int, node: int, result: Result) -> str | None:
        """Likewise, for a child that began at this place in the journal."""
        history = self._history
        for parents in self._groups(node):
            for ended, parent in parents:
                if ended < began:
                    break
                if history.ended_anew(parent) < began:
                    continue
                made = history.result(parent) if history.differed(parent) < began else None
                if not (made and self._reads(result, made)):
                    return parent
        return None

    def _only_wrote(self, parent: str, outer: DagState, node: int) -> bool:
        """Whether all that it declares is the file of this sub-DAG, whose lines are compared anyway."""
        made = self._history.result(parent)
        return made is not None and [*made.outputs] == [self._reader.description(outer, node)]

    def _reads(self, result: Result, made: Result) -> bool:
        outputs = made.outputs.keys()
        if not all(outputs.isdisjoint(read) for read in (result.inputs, result.programs, result.description)):
            return True
        folders = tuple(key.partition("*")[0] if "*" in key else f"{key}/" for key in result.inputs)
        return any(key.startswith(folders) for key in outputs)

    def _groups(self, node: int) -> list[list[tuple[int, str]]]:
        dag, graph = self.dag, self.dag.graph
        if not graph.parent_counts[node]:
            return [self._outer]
        size, before = len(graph.names), graph.predecessors(node)
        groups = [self._ends(dag, [each for each in before if each < size])]
        for junction in (each for each in before if each >= size) if graph.junctions else ():
            if junction not in self._joined:
                self._joined[junction] = self._ends(dag, list(graph.predecessors(junction)))
            groups.append(self._joined[junction])
        return groups

    def _ends(self, dag: DagState, nodes: list[int]) -> list[tuple[int, str]]:
        names = [dag.path + dag.graph.names[node] for node in nodes]
        return sorted([(self._history.ended(name), name) for name in names], reverse=True)
