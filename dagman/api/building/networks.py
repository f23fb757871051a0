"""From a networkx graph to the nodes of a workflow."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dagman.api.building.builder import Builder
from dagman.api.building.options import JobOptions
from dagman.api.errors import refusal
from dagman.api.nodes import Edges, Node

if TYPE_CHECKING:
    import networkx


_OPTIONS = JobOptions.__optional_keys__ | {"inputs", "outputs"}


def add_graph(builder: Builder, graph: "networkx.DiGraph[Any]", add_node: Callable[..., Node]) -> None:
    import networkx

    if not graph.is_directed():
        raise refusal("the graph's edges have no direction", "Give a networkx.DiGraph.")
    try:
        order = list(networkx.topological_sort(graph))
    except networkx.NetworkXUnfeasible:
        cycle = [str(edge[0]) for edge in networkx.find_cycle(graph)]
        raise refusal(
            f"the graph has a cycle: {' -> '.join([*cycle, cycle[0]])}", "Remove one of these edges."
        ) from None
    nodes: dict[object, Node] = {}
    copies: dict[Node, Node] = {}
    for label in order:
        data, name = graph.nodes[label], builder.default_name(str(label))
        edges = [(nodes[parent], bool(edge.get("weak"))) for parent, edge in graph.pred[label].items()]
        after = [parent for parent, weak in edges if not weak]
        if isinstance(original := data.get("node"), Node):
            name = original.name if label == original.name else name
            nodes[label] = builder.copy(original, name, original.settings, after, copies)
        else:
            options = {key: value for key, value in data.items() if key in _OPTIONS}
            nodes[label] = add_node(data, name=name, after=after, **options)
        if weak_parents := [parent for parent, weak in edges if weak]:
            builder.add_edges(Edges(tuple(weak_parents), (nodes[label],), weak=True))
