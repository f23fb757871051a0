"""From a networkx graph to the nodes of a workflow."""

from typing import TYPE_CHECKING, Any

from dagman.api.building.builder import Builder
from dagman.api.building.options import JobOptions
from dagman.api.errors import refusal, users_frame
from dagman.api.nodes import Node

if TYPE_CHECKING:
    import networkx


_OPTIONS = JobOptions.__optional_keys__ | {"inputs", "outputs"}


def add_graph(workflow: Any, builder: Builder, graph: "networkx.DiGraph[Any]") -> None:
    """Add the graph through the public methods of `workflow`, a `Workflow`, whose builder is given too."""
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
    caller = users_frame()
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
            nodes[label] = node = _new_node(workflow, data, name=name, after=after)
            node.code, node.offset = caller.f_code, caller.f_lasti
        if weak_parents := [parent for parent, weak in edges if weak]:
            workflow.edge(weak_parents, nodes[label], weak=True)
    for category, limit in graph.graph.get("limits", {}).items():
        workflow.limit(category, limit)


def _new_node(workflow: Any, data: dict[str, Any], **options: Any) -> Any:
    options.update({key: value for key, value in data.items() if key in _OPTIONS})
    if "shell" in data:
        return workflow.shell(data["shell"], **options)
    if "python" in data:
        return workflow.python(data["python"], *data.get("args", ()), kwargs=data.get("kwargs"), **options)
    if "submit" in data:
        return workflow.submit(data["submit"], data.get("variables"), **options)
    options["noop"] = True
    return workflow.shell("true", **options)
