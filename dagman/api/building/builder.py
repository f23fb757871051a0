"""The nodes and edges of a workflow while it is built."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from dagman.api.building.cells import notebook_cells
from dagman.api.building.names import RESERVED, Namer, check_name
from dagman.api.building.options import Paths, paths_from
from dagman.api.building.wiring import Wiring, WorkflowContents
from dagman.api.errors import OUR_FOLDER, refusal, users_frame
from dagman.api.functions.calls import Call
from dagman.api.nodes import (
    After,
    Edges,
    Expansion,
    Node,
    NodeItem,
    NodeSettings,
    StorkWork,
    Work,
    WorkFromFile,
    place_of,
    refusal_at,
)
from dagman.common.paths import is_url
from dagman.common.problems import did_you_mean
from dagman.graph.spec import Role, category_named


class Builder:
    def __init__(self, folder: str, name: str | None = None) -> None:
        """`name` is the stem of the workflow's files. A copy that no user adds to has none."""
        self.folder = folder
        self.nodes: dict[str, Node] = {}
        self.edges: list[Edges] = []
        self.limits: dict[str, int] = {}
        self.preamble: list[str] = []
        self.copies: dict[Node, Node | None] = {}
        self.namer = Namer(self.nodes, name and os.path.join(folder, name))
        self._cells = notebook_cells() if name else None
        self._retired: set[Node] = set()  # their cell has run again
        self._revived: list[Node] = []  # retired, and back in `nodes` since another node waits for them
        self._is_settled = True
        self._last_after: tuple[Node, ...] = ()

    def default_name(
        self, text: str, work: Work | None = None, settings: NodeSettings | None = None, data: object = None
    ) -> str:
        if self._cells:
            self._enter_cell(self.namer.stem(text, settings, data))
        return self.namer.name(text, work, settings, data)

    def add(
        self, work: Work, settings: NodeSettings, name: str, after: After, inputs: Paths, outputs: Paths
    ) -> Node:
        """A million calls should take a second or two."""
        nodes = self.nodes
        if not (type(name) is str and name.isidentifier() and len(name) < 50) or name.upper() in RESERVED:
            check_name(name, "node")
        if self._cells:
            self._enter_cell(name)
            if name in nodes and self._cells.is_from_other_cell(nodes[name]):
                self._retire([nodes[name]])
        if name in nodes:
            raise refusal(
                f'there is a node "{name}" already, from {place_of(nodes[name])}', "Choose another name."
            )
        node = Node()
        if type(after) is Node:
            node.after = (after if nodes.get(after.name) is after else self.find(after),)
        else:
            node.after = self.find_all(after) if type(after) is NodeItem or after else ()
        node.inputs = paths_from(inputs) if inputs else ()
        node.outputs = paths_from(outputs) if outputs else ()
        node.name, node.work, node.settings = name, work, settings
        node.index, node.temporary = len(nodes), ()
        caller = sys._getframe(2)
        if caller.f_code.co_filename.startswith(OUR_FOLDER):
            caller = users_frame()
        node.code, node.offset = caller.f_code, caller.f_lasti
        nodes[name] = node
        if self._cells:
            self._cells.current.nodes.append(node)
        return node

    def add_edges(self, edges: Edges) -> None:
        if self._cells:
            self._enter_cell(None)
            self._cells.current.edges.append(edges)
        self.edges.append(edges)

    def find(self, node: Node | NodeItem | str) -> Node:
        """This workflow's own node, for a name, for itself, or for the node that it is a copy of."""
        if isinstance(node, str):
            if found := self.nodes.get(node) or self.nodes.get(node.replace("+", ".")):
                return found
            raise refusal(f"no node is named {node!r:.80}", did_you_mean(node, list(self.nodes)[:5000]))
        if isinstance(node, NodeItem):
            node = node.node
        if not isinstance(node, Node):
            raise refusal(f"expected a node, not {node!r:.60}", "Give what shell() or python() returned.")
        if found := node if self.nodes.get(node.name) is node else self.copies.get(node):
            return found
        if node in self._retired:
            self._is_settled = False
            return self.nodes.get(node.name, node)
        if node in self.copies:
            raise refusal(f'"{node.name}" was spliced in several times', "Choose one with part[node].")
        hint = "Splice that workflow into this one. In a notebook, run the cell that makes the node again."
        raise refusal(f'"{node.name}" belongs to another workflow ({place_of(node)})', hint)

    def find_all(self, given: After) -> tuple[Node, ...]:
        """Equal lists in a row give one tuple, and so one line of the DAG file."""
        listed = tuple(given) if isinstance(given, list | tuple) else (given,)
        if listed != self._last_after:
            self._last_after = tuple(dict.fromkeys(map(self.find, _flat(listed))))
        return self._last_after

    def wiring(self) -> Wiring:
        self.settle()
        parts = list(self.nodes.values()), list(self.edges), dict(self.limits), list(self.preamble)
        return Wiring(WorkflowContents(self.folder, *parts, self.namer.to_store(), dict(self.copies)))

    def take(self, other: "Builder", prefix: str, after: Sequence[Node]) -> dict[str, Node]:
        """Copy all of another workflow. Its nodes without parents come after `after`."""
        other.settle()
        copies: dict[Node, Node] = {}
        moved: dict[int, NodeSettings] = {}
        offset = os.path.relpath(other.folder, self.folder)
        for node in list(other.nodes.values()):
            if id(node.settings) not in moved:
                moved[id(node.settings)] = _moved(node.settings, prefix, offset)
            if offset != "." and not isinstance(node.work, WorkFromFile):
                message = (
                    f'"{node.name}" is to run in {other.folder}, and this workflow runs in {self.folder}'
                )
                raise refusal(message, "Give both workflows the same folder.")
            is_first = not node.after and node.settings.spec.role is Role.NORMAL
            parents = after if is_first else [copies[each] for each in node.after]
            copy = self.copy(node, prefix + node.name, moved[id(node.settings)], parents, copies)
            copy.inputs, copy.outputs = _rebased(node.inputs, offset), _rebased(node.outputs, offset)
            copy.temporary = _rebased(node.temporary, offset)
        for original, copy_there in other.copies.items():
            self.copies[original] = None if original in self.copies or not copy_there else copies[copy_there]
        for parents, children, weak in list(other.edges):
            self.add_edges(
                Edges(tuple(map(copies.__getitem__, parents)), tuple(map(copies.__getitem__, children)), weak)
            )
        self.limits.update(
            {category_named(category, prefix): limit for category, limit in other.limits.items()}
        )
        return {node.name: copy for node, copy in copies.items()}

    def copy(
        self, node: Node, name: str, settings: NodeSettings, after: Sequence[Node], copies: dict[Node, Node]
    ) -> Node:
        """`copies` has the nodes that were copied with it, and gains this one."""

        def counterpart(each: Node) -> Node:
            if each not in copies:
                raise refusal(
                    f'"{node.name}" needs "{each.name}", which does not come before it', "Add that edge."
                )
            return copies[each]

        work = _with_nodes(node.work, counterpart)
        copy = copies[node] = self.add(work, settings, name, after, (), ())
        copy.inputs, copy.outputs, copy.code, copy.offset = node.inputs, node.outputs, node.code, node.offset
        copy.temporary, copy.passes_values_on = node.temporary, getattr(node, "passes_values_on", False)
        self.copies[node] = None if node in self.copies else copy
        return copy

    # Notebooks

    def _enter_cell(self, name: str | None) -> None:
        assert self._cells
        for run in self._cells.replaced_runs(name):
            self._retire(run.nodes)
            own = set(map(_by_name, run.edges))
            self.edges = [edges for edges in self.edges if _by_name(edges) not in own]
        if self._revived:
            self._retire(self._revived)
            self._revived = []

    def _retire(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self.nodes.get(node.name) is node:
                del self.nodes[node.name]
                self._retired.add(node)
        self.copies = {original: copy for original, copy in self.copies.items() if copy not in self._retired}
        self.namer.forget_repeats()
        self._last_after, self._is_settled = (), False

    def settle(self) -> None:
        """After a cell has run again, let the nodes of other cells wait for the new nodes that have the names of
        their parents. A parent without such a successor stays, for as long as a node waits for it."""
        if self._is_settled:
            return
        unseen = list(self.nodes.values())

        def successor(node: Node) -> Node:
            if node.name not in self.nodes:
                self.nodes[node.name] = node
                self._revived.append(node)
                unseen.append(node)
            return self.nodes[node.name]

        self.edges = [
            Edges(tuple(map(successor, parents)), tuple(map(successor, children)), weak)
            for parents, children, weak in self.edges
        ]
        while unseen:
            node = unseen.pop()
            node.after, node.work = tuple(map(successor, node.after)), _with_nodes(node.work, successor)
        ordered = _parents_first(self.nodes.values())
        self.nodes.clear()
        for index, node in enumerate(ordered):
            node.index, self.nodes[node.name] = index, node
        self._is_settled = True


def _with_nodes(work: Work, replace: Callable[[Node], Node]) -> Work:
    if isinstance(work, Call):
        return work.with_nodes(replace)
    if isinstance(work, StorkWork) and work.lot:
        return work._replace(lot=replace(work.lot))
    return Expansion(replace(work.writer)) if isinstance(work, Expansion) else work


def _by_name(edges: Edges) -> object:
    return *(tuple(node.name for node in ends) for ends in (edges.parents, edges.children)), edges.weak


def _parents_first(nodes: Iterable[Node]) -> list[Node]:
    try:
        return list(TopologicalSorter({node: node.after for node in nodes}).static_order())
    except CycleError as error:
        cycle: list[Node] = error.args[1]
        message = f"these nodes wait for each other in a cycle: {' -> '.join(node.name for node in cycle)}"
        raise refusal_at(cycle[0], message, "Run the cells that make them again, from the top.") from None


def _flat(given: Sequence[object]) -> Iterator[Node]:
    for each in given:
        if isinstance(each, Iterable) and not isinstance(each, str):
            yield from _flat(list(each.values() if isinstance(each, Mapping) else each))
        else:
            yield each  # type: ignore[misc]


def _moved(settings: NodeSettings, prefix: str, offset: str) -> NodeSettings:
    spec = settings.spec
    category = spec.category and category_named(spec.category, prefix)
    folder = spec.folder if offset == "." else os.path.normpath(os.path.join(offset, spec.folder))
    if (category, folder) == (spec.category, spec.folder):
        return settings
    return settings._replace(spec=spec._replace(category=category, folder=folder))


def _rebased(paths: tuple[str, ...], offset: str) -> tuple[str, ...]:
    if offset == ".":
        return paths
    return tuple(path if is_url(path) else os.path.normpath(os.path.join(offset, path)) for path in paths)
