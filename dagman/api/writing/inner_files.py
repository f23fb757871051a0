"""Finding the files that a node inside an expansion shares with one outside, where no edge puts its maker first.

Edges cannot follow from files that are known only at run time. So each workflow that is or holds an expansion lists
its nodes' files, and the job that writes an expansion compares its own with those of the workflows around it.
"""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dagman.api.building.output_index import OutputIndex
from dagman.api.building.transfers import base_name
from dagman.api.building.wiring import Wiring, fills_folder
from dagman.api.nodes import Expansion
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.paths import is_url
from dagman.graph.spec import Role

LIST_NAME = "_node_files.json"
_Groups = dict[str, list[list[str]]]
_Edge = tuple[list[str], list[str]]  # parents and children


class FileList(NamedTuple):
    """Of one workflow. Paths are as `Wiring.key` spells them."""

    inputs: dict[str, list[str]]  # by node
    outputs: dict[str, list[str]]
    inner: dict[str, str]  # by node: the folder of its own list
    edges: Sequence[_Edge]
    filled_folders: Sequence[str] = ()  # the outputs that several transfers may have

    def encoded(self) -> bytes:
        return json.dumps(self).encode()


class SharedFile(NamedTuple):
    path: str
    outer_node: str
    made: Literal["inside", "outside", "twice"]

    @property
    def complaint(self) -> tuple[str, str]:
        """A message and a hint."""
        name = base_name(self.path) if is_url(self.path) else self.path
        if self.made == "twice":
            return f'a node in here makes {name}, and so does "{self.outer_node}"', "Give each its own file."
        if self.made == "inside":
            message = (
                f'"{self.outer_node}" reads {name}, which a node in here makes, and does not wait for it'
            )
            return message, "List the file, or its folder, in the outputs of expand() or map()."
        message = f'a node in here reads {name}, and does not wait for "{self.outer_node}", which makes it'
        return message, "Give expand() or map() after=, or list the file in its inputs."


def holds_expansion(wiring: Wiring) -> bool:
    return bool(wiring.expansions) or any(holds_expansion(inner) for _, inner in wiring.subdags)


def file_list(wiring: Wiring, paths: WorkflowPaths) -> FileList:
    nodes = [node for node in wiring.nodes if node.settings.spec.role is Role.NORMAL]
    inner = {}
    for node in nodes:
        if isinstance(node.work, Expansion):
            inner[node.name] = paths.inner(node.work.writer).files
        elif isinstance(node.work, Wiring) and holds_expansion(node.work):
            inner[node.name] = paths.inner(node).files
    return FileList(
        {node.name: [*map(wiring.key, node.inputs)] for node in nodes if node.inputs},
        {node.name: [*map(wiring.key, node.outputs)] for node in nodes if node.outputs},
        inner,
        [
            ([each.name for each in above], [each.name for each in below])
            for above, below, _ in wiring.edges()
        ],
        [wiring.key(path) for node in nodes if fills_folder(node) for path in node.outputs],
    )


def first_shared_file(own_folder: str) -> SharedFile | None:
    """For the job of `expand`, once it has saved its own list."""
    own, folder = _read(own_folder), own_folder
    if not (own.inputs or own.outputs):
        return None
    while outer_folder := os.path.dirname(folder):
        around = _Outer(_read(outer_folder), "")
        for name in (name for name, inner in around.files.inner.items() if inner == folder):
            if shared := around.shared_with(name, own):
                return shared[0]
        folder = outer_folder
    return None


class Clashes(NamedTuple):
    nodes: set[str]  # those whose inner nodes share a file with an outer one
    edges: list[_Edge]  # which put each maker before its readers, so that running only a reader runs it too
    # Those of the edges that join two nodes with inner lists. They count as the user's own: a maker that was
    # refused for an outdated list would keep the node that renews the list from ever running.
    accepted_edges: list[_Edge]


def known_clashes(files: FileList, folder: str) -> Clashes:
    """By the lists that the expansions of `files` left when they were last written."""
    around, clashes = _Outer(files, folder), Clashes(set(), [], [])
    for name, shared in [(name, around.shared_with(name, inner)) for name, inner in around.inner_lists]:
        groups: dict[tuple[str, bool], set[str]] = {}
        for each in shared:
            clashes.nodes.add(name)
            groups.setdefault((each.made, each.outer_node in files.inner), set()).add(each.outer_node)
        for (made, have_lists), outer_nodes in groups.items():
            # Those that are in some order, maybe by another of these edges, could close a circle.
            if unrelated := sorted(outer_nodes - around.ancestors(name) - around.descendants(name)):
                edge = (unrelated, [name]) if made == "outside" else ([name], unrelated)
                around.add_edge(*edge)
                clashes.edges.append(edge)
                if have_lists:
                    clashes.accepted_edges.append(edge)
    return clashes


class _Outer:
    def __init__(self, files: FileList, folder: str) -> None:
        self.files = files
        self.inner_lists = [(name, each) for name, top in files.inner.items() for each in _below(folder, top)]
        self._readers, self._makers = OutputIndex[str](), OutputIndex[str]()
        for whole, each in (("", files), *self.inner_lists):
            for index, by_node in ((self._readers, each.inputs), (self._makers, each.outputs)):
                for name, paths in by_node.items():
                    for path in paths:
                        index.by_path.setdefault(path, []).append(whole or name)
        self._patterns = [path for path in self._readers.by_path if "*" in path]
        self._children, self._parents = _Groups(), _Groups()
        for edge in files.edges:
            self.add_edge(*edge)

    def shared_with(self, name: str, inner: FileList) -> list[SharedFile]:
        made = OutputIndex[str]()
        made.by_path = {path: [path] for paths in inner.outputs.values() for path in paths}
        readers = [(path, self._readers.of(path)) for path in made.by_path]
        readers += [
            (path, self._readers.by_path[each]) for each in self._patterns for path in made.of(each)[:1]
        ]
        read = {path for paths in inner.inputs.values() for path in paths}
        shared = [SharedFile(path, node, "inside") for path, nodes in readers for node in nodes]
        shared += [
            SharedFile(path, node, "outside") for path in sorted(read) for node in self._makers.of(path)
        ]
        for path in sorted(made.by_path.keys() - set(inner.filled_folders)):
            shared += [SharedFile(path, node, "twice") for node in self._makers.by_path.get(path, ())]
        if not (shared := [each for each in shared if each.outer_node != name]):
            return []
        before, after = self.ancestors(name), self.descendants(name)
        return [each for each in shared if not self._is_allowed(each, before, after)]

    def _is_allowed(self, shared: SharedFile, before: set[str], after: set[str]) -> bool:
        node = shared.outer_node
        if node in after and node in self.files.inner:
            return True  # its list may be outdated, and is compared once its turn has come
        if shared.made == "inside":
            # An earlier node may list a folder in which inner nodes then make files.
            return node in after or (
                node in before and node not in self._readers.by_path.get(shared.path, ())
            )
        return shared.made == "outside" and node in before

    def add_edge(self, above: list[str], below: list[str]) -> None:
        for name in above:
            self._children.setdefault(name, []).append(below)
        for name in below:
            self._parents.setdefault(name, []).append(above)

    def ancestors(self, name: str) -> set[str]:
        return _reached(name, self._parents)

    def descendants(self, name: str) -> set[str]:
        return _reached(name, self._children)


def _reached(name: str, neighbours: _Groups) -> set[str]:
    reached, unseen, passed = set[str](), [name], set[int]()  # many nodes may share one list of neighbours
    for node in unseen:
        for group in neighbours.get(node, ()):
            if id(group) not in passed:
                passed.add(id(group))
                unseen += [each for each in group if each not in reached]
                reached.update(group)
    return reached


def _below(folder: str, top: str) -> Iterator[FileList]:
    yield (files := _read(os.path.join(folder, top)))
    for inner in files.inner.values():
        yield from _below(folder, inner)


def _read(folder: str) -> FileList:
    """Empty for an expansion that has not been written yet."""
    try:
        with open(os.path.join(folder, LIST_NAME), "rb") as file:
            return FileList(*json.load(file))
    except (OSError, ValueError, TypeError):
        return FileList({}, {}, {}, [])
