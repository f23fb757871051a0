"""The nodes that `targets=` means, and what they need."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from dagman.api.building.options import paths_from
from dagman.api.building.wiring import Wiring
from dagman.api.errors import refusal
from dagman.api.nodes import Node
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


def with_ancestors(wiring: Wiring, names: Iterable[str]) -> list[Node]:
    graph = wiring.graph
    unseen = [graph.index[name] for name in names]
    seen = set(unseen)
    while unseen:
        unseen += (new := set(graph.predecessors(unseen.pop())) - seen)
        seen |= new
    return [node for node in wiring.nodes if node.index in seen]
