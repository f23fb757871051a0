"""The keyword `temporary`: outputs that are deleted once all their readers have succeeded."""

from dagman.api.building.options import Paths, paths_from
from dagman.api.nodes import Node, StorkWork, refusal_at
from dagman.common.paths import is_url


def with_temporary(node: Node, given: Paths | bool) -> Node:
    """True stands for all its outputs. A path that is not among them is added."""
    paths = node.outputs if isinstance(given, bool) else paths_from(given)
    if given is True and not paths:
        raise refusal_at(
            node, f'"{node.name}" has no outputs that could be temporary', "List them in temporary=."
        )
    if isinstance(node.work, StorkWork) and paths != node.outputs:
        raise refusal_at(
            node, "only its destination can be a transfer's temporary file", "Write temporary=True."
        )
    for path in paths:
        if is_url(path):
            raise refusal_at(node, "a temporary file cannot be a URL", "remove() deletes it from its server.")
        if "*" in path:
            raise refusal_at(
                node, "a temporary file cannot be a pattern", "Put such files in a folder, and name that."
            )
    node.outputs, node.temporary = tuple(dict.fromkeys((*node.outputs, *paths))), paths
    return node
