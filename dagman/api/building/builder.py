"""The nodes and edges of a workflow while it is built."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from dagman.api.building.names import RESERVED, Namer, check_name
from dagman.api.building.options import Paths, is_url, paths_from
from dagman.api.building.wiring import Wiring, WorkflowContents
from dagman.api.errors import refusal
from dagman.api.functions.calls import Call
from dagman.api.nodes import After, Edges, Node, NodeSettings, StorkWork, Work, WorkFromFile, place_of
from dagman.common.problems import nearest
from dagman.graph.spec import Role


class Builder:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.nodes: dict[str, Node] = {}
        self.edges: list[Edges] = []
        self.limits: dict[str, int] = {}
        self.preamble: list[str] = []
        self.copies: dict[Node, Node | None] = {}
        self.default_name = Namer(self.nodes).name
        self._last_after: tuple[Node, ...] = ()

    def add(
        self, work: Work, settings: NodeSettings, name: str, after: After, inputs: Paths, outputs: Paths
    ) -> Node:
        """Call it straight from the `Workflow` method, since it notes the frame two up as the user's line.
        A million calls should take a second or two."""
        nodes = self.nodes
        if not (type(name) is str and name.isidentifier() and len(name) < 50) or name.upper() in RESERVED:
            check_name(name, "node")
        if name in nodes:
            raise refusal(
                f'there is a node "{name}" already, from {place_of(nodes[name])}', "Choose another name."
            )
        node = Node()
        if type(after) is Node:
            node.after = (after if nodes.get(after.name) is after else self.find(after),)
        else:
            node.after = self.find_all(after) if after else ()
        node.inputs = paths_from(inputs) if inputs else ()
        node.outputs = paths_from(outputs) if outputs else ()
        node.name, node.work, node.settings = name, work, settings
        node.index = len(nodes)
        caller = sys._getframe(2)
        node.code, node.offset = caller.f_code, caller.f_lasti
        nodes[name] = node
        return node

    def find(self, node: Node | str) -> Node:
        """This workflow's own node, for a name, for itself, or for the node that it is a copy of."""
        if isinstance(node, str):
            if found := self.nodes.get(node) or self.nodes.get(node.replace("+", ".")):
                return found
            guess = nearest(node, list(self.nodes)[:5000])
            raise refusal(f"no node is named {node!r:.80}", f'Did you mean "{guess}"?' if guess else "")
        if not isinstance(node, Node):
            raise refusal(f"expected a node, not {node!r:.60}", "Give what shell() or python() returned.")
        if found := node if self.nodes.get(node.name) is node else self.copies.get(node):
            return found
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
        parts = list(self.nodes.values()), list(self.edges), dict(self.limits), list(self.preamble)
        return Wiring(WorkflowContents(self.folder, *parts, dict(self.copies)))

    def take(self, other: "Builder", prefix: str, after: Sequence[Node]) -> dict[str, Node]:
        """Copy all of another workflow. Its nodes without parents come after `after`."""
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
        for original, copy_there in other.copies.items():
            self.copies[original] = None if original in self.copies or not copy_there else copies[copy_there]
        for parents, children, weak in list(other.edges):
            self.edges.append(
                Edges(tuple(map(copies.__getitem__, parents)), tuple(map(copies.__getitem__, children)), weak)
            )
        self.limits.update({_in_splice(category, prefix): limit for category, limit in other.limits.items()})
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

        work = node.work
        if isinstance(work, Call):
            work = work.with_nodes(counterpart)
        elif isinstance(work, StorkWork) and work.lot:
            work = work._replace(lot=counterpart(work.lot))
        copy = copies[node] = self.add(work, settings, name, after, (), ())
        copy.inputs, copy.outputs, copy.code, copy.offset = node.inputs, node.outputs, node.code, node.offset
        self.copies[node] = None if node in self.copies else copy
        return copy


def _flat(given: Sequence[object]) -> Iterator[Node]:
    for each in given:
        if hasattr(each, "__iter__") and not isinstance(each, str):
            yield from _flat(list(each.values() if isinstance(each, Mapping) else each))
        else:
            yield each  # type: ignore[misc]


def _in_splice(category: str, prefix: str) -> str:
    return category if category.startswith("+") else prefix + category


def _moved(settings: NodeSettings, prefix: str, offset: str) -> NodeSettings:
    spec = settings.spec
    category = spec.category and _in_splice(spec.category, prefix)
    folder = spec.folder if offset == "." else os.path.normpath(os.path.join(offset, spec.folder))
    if (category, folder) == (spec.category, spec.folder):
        return settings
    return settings._replace(spec=spec._replace(category=category, folder=folder))


def _rebased(paths: tuple[str, ...], offset: str) -> tuple[str, ...]:
    if offset == ".":
        return paths
    return tuple(path if is_url(path) else os.path.normpath(os.path.join(offset, path)) for path in paths)
