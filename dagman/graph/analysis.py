"""Questions about a graph's shape. Each costs its nodes and edges, and none recurses."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import le
from typing import NamedTuple

from dagman.graph.model import Graph


class GraphShape(NamedTuple):
    nodes: int
    edges: int  # as stated; a line with m parents and n children counts m times n
    depth: int  # nodes on the longest chain
    width: int  # nodes on the fullest level


def topological_order(graph: Graph) -> Sequence[int]:
    """Nodes and junctions, each after all that it waits for. Those on or below a cycle are left out."""
    if graph.is_in_order:
        return range(graph.vertices)
    unmet = array("i", graph.parent_counts)
    order = array("i", (vertex for vertex, parents in enumerate(unmet) if not parents))
    successors = graph.successors if graph.weak_edges else graph.children
    for vertex in order:
        for child in successors(vertex):
            unmet[child] = left = unmet[child] - 1
            if not left:
                order.append(child)
    return order


def find_cycle(graph: Graph) -> list[int]:
    """The nodes of one cycle, each a parent of the next, or nothing."""
    order = topological_order(graph)
    if len(order) == graph.vertices:
        return []
    tangled = bytearray(b"\1") * graph.vertices
    for vertex in order:
        tangled[vertex] = 0
    # Whatever is left waits for something else that is left, so walking upward must come round.
    steps: dict[int, int] = {}
    vertex = tangled.index(1)
    while vertex not in steps:
        steps[vertex] = len(steps)
        vertex = next(parent for parent in graph.predecessors(vertex) if tangled[parent])
    cycle = [each for each in reversed([*steps][steps[vertex] :]) if each < len(graph.names)]
    start = cycle.index(min(cycle))
    return cycle[start:] + cycle[:start]


def nodes_needed_for(graph: Graph, nodes: Iterable[int]) -> set[int]:
    """The nodes, all that they wait for, and the FINAL, SERVICE and PROVISIONER nodes."""
    reached = {*nodes, *graph.special}
    stack = list(reached)
    while stack:
        parents = set(graph.predecessors(stack.pop())) - reached
        reached |= parents
        stack += parents
    return {vertex for vertex in reached if vertex < len(graph.names)}


def relatives_of(graph: Graph, node: int) -> set[int]:
    """The node, with all that comes before or after it."""
    related = {node}
    for neighbours in (graph.predecessors, graph.successors):
        stack = [node]
        while stack:
            new = set(neighbours(stack.pop())) - related
            related |= new
            stack += new
    return related


def levels_of(graph: Graph) -> Sequence[int]:
    """By node or junction: how many nodes stand before it on the longest chain to it."""
    size = len(graph.names)
    levels = array("i", [0]) * graph.vertices
    edges: Iterable[tuple[int, int]]
    if graph.is_in_order and all(map(le, graph.heads, islice(graph.heads, 1, None))):
        edges = zip(graph.tails, graph.heads, strict=True)
    else:
        edges = ((tail, head) for tail in topological_order(graph) for head in graph.successors(tail))
    for tail, head in edges:
        if levels[head] <= levels[tail]:
            levels[head] = levels[tail] + (head < size)
    return levels


def shape_of(graph: Graph) -> GraphShape:
    size = len(graph.names)
    widths = Counter(islice(levels_of(graph), size))
    stated = len(graph.tails)
    for junction in range(size, graph.vertices):
        parents, children = graph.parent_counts[junction], len(graph.children(junction))
        stated += parents * children - parents - children
    return GraphShape(size, stated, len(widths), max(widths.values(), default=0))


def work_behind(graph: Graph, costs: Sequence[float]) -> list[float]:
    """By node or junction: its own cost, and that of the costliest chain that waits for it."""
    work = [*costs, *[0.0] * graph.junctions]
    for vertex in reversed(topological_order(graph)):
        work[vertex] += max(map(work.__getitem__, graph.successors(vertex)), default=0)
    return work


def longest_chain(graph: Graph, costs: Sequence[float]) -> list[int]:
    """The nodes of the costliest chain, first to last."""
    work, chain = work_behind(graph, costs), []
    candidates: Sequence[int] = range(len(costs))
    while candidates and work[vertex := max(candidates, key=work.__getitem__)]:
        chain.append(vertex)
        candidates = graph.successors(vertex)
    return [vertex for vertex in chain if vertex < len(costs)]


def last_chain(graph: Graph, ends: Sequence[float]) -> list[int]:
    """The critical path of a run: the node that ended last, after the parent of it that ended last, and so on.
    `ends` is by node, and 0 for one that did not run."""
    size, chain = len(ends), []
    # Of equal ends the deepest counts, since a node that takes no time ends with its parent.
    candidates = [node for node in reversed(topological_order(graph)) if node < size]
    while candidates and ends[node := max(candidates, key=ends.__getitem__)]:
        chain.append(node)
        candidates = graph.parents(node)
    return chain[::-1]
