"""The nodes that `targets=` means, and what they need."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from dagman.api.building.options import paths_from
from dagman.api.building.wiring import Wiring
from dagman.api.errors import refusal
from dagman.api.nodes import Node
from dagman.api.writing.inner_files import file_list, holds_expansion, known_shared_files
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.problems import did_you_mean

_MOST_GUESSES = 5000


def target_nodes(given: Any, wiring: Wiring, find: Callable[[Node], Node]) -> list[Node]:
    """Each is a node, the name of one, or a file that one makes."""
    listed = (
        [given] if isinstance(given, Node | str | os.PathLike) or not isinstance(given, Iterable) else given
    )
    names, nodes = wiring.graph.index, list[Node]()
    for each in listed:
        if isinstance(each, Node):
            nodes.append(find(each))
        elif isinstance(each, str) and each in names:
            nodes.append(wiring.nodes[names[each]])
        elif makers := wiring.makers_of(path := paths_from([each])[0]):
            nodes += makers
        else:
            known = [word for node in wiring.nodes[:_MOST_GUESSES] for word in (node.name, *node.outputs)]
            hint = did_you_mean(path, known, f"Paths start from {wiring.folder}.")
            raise refusal(f"the target {path!r:.200} is neither a node nor the output of one", hint)
    if not nodes:
        raise refusal("targets names no node", "Leave it out to run the whole workflow.")
    return nodes


def with_clashing_expansions(wiring: Wiring, paths: WorkflowPaths, names: list[str]) -> list[str]:
    """Adds those known to make a file that the targets need and do not wait for. Their jobs then refuse that."""
    shared = known_shared_files(file_list(wiring, paths), wiring.folder) if holds_expansion(wiring) else {}
    needed = {node.name for node in with_ancestors(wiring, names)} if shared else set()
    clashing = (name for name, each in shared.items() if each.is_made_inside and each.outer_node in needed)
    return [*names, *clashing]


def with_ancestors(wiring: Wiring, names: Iterable[str]) -> list[Node]:
    graph = wiring.graph
    unseen = [graph.index[name] for name in names]
    seen = set(unseen)
    while unseen:
        unseen += (new := set(graph.predecessors(unseen.pop())) - seen)
        seen |= new
    return [node for node in wiring.nodes if node.index in seen]
