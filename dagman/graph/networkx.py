"""A graph for networkx, whose algorithms and file formats are then at hand."""

from typing import TYPE_CHECKING

from dagman.graph.model import Graph

if TYPE_CHECKING:
    import networkx


def to_networkx(graph: Graph) -> "networkx.DiGraph[str]":
    """Nodes go by name, with `kind`, `priority`, and `file` and `category` where they have one. Every
    edge has `weak`. A PARENT line of m parents and n children becomes m times n edges."""
    import networkx

    result: networkx.DiGraph[str] = networkx.DiGraph()
    names = graph.names
    for name, spec, source in zip(names, graph.specs, graph.sources, strict=True):
        known = {"file": source if isinstance(source, str) else None, "category": spec.category}
        given = {key: value for key, value in known.items() if value is not None}
        result.add_node(name, kind=spec.kind.value, priority=spec.priority, **given)
    for node, name in enumerate(names):
        # Strong edges come last, because they win over a weak one between the same two nodes.
        for weak, vertices in ((True, graph.weak_children.get(node, ())), (False, graph.children(node))):
            for vertex in vertices:
                children = [vertex] if vertex < len(names) else graph.children(vertex)
                result.add_edges_from(((name, names[child]) for child in children), weak=weak)
    return result
