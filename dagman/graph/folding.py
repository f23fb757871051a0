"""A graph small enough to look at: like nodes share a box."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from dagman.graph.analysis import levels_of
from dagman.graph.model import Graph

MOST_BOXES = 40
_MOST_STAGES = 12
_MOST_EDGES_OF_A_LINE = 12  # a PARENT line that would take more is drawn through a point
_NUMBER = re.compile(r"\d+(?:[-_.:]\d+)*")
_FIRST_WORD = re.compile(r"[^\W\d_]*")


class Box(NamedTuple):
    """Some nodes. One with none is the point where the edges of a PARENT line meet."""

    label: str
    nodes: Sequence[int]
    kind: str
    states: dict[str, int]  # how many of its nodes are in each, the commonest first
    level: float  # of its first node


class Folded(NamedTuple):
    boxes: list[Box]
    edges: dict[tuple[int, int], bool]  # whether it is weak. Boxes can form a cycle, though nodes cannot


def likeness(name: str) -> str:
    """What the names of one stage of a workflow have in common: align_17 and align_18 are both align_*."""
    return _NUMBER.sub("*", name)


def fold(graph: Graph, states: Sequence[str] | None = None, most_boxes: int | None = MOST_BOXES) -> Folded:
    """With the mildest grouping that gives at most `most_boxes` boxes. None gives each node its own."""
    levels = levels_of(graph)
    groups = _groups(graph, levels, most_boxes)
    boxes = [
        Box(
            _label(graph, nodes),
            nodes,
            graph.specs[nodes[0]].kind.value,
            dict(Counter(map(states.__getitem__, nodes)).most_common()) if states else {},
            min(map(levels.__getitem__, nodes)),
        )
        for nodes in groups
    ]
    return _connect(graph, boxes)


def _groups(graph: Graph, levels: Sequence[int], most: int | None) -> list[list[int]]:
    if most is not None and len(graph.names) > most:
        for keys in _groupings(graph, levels[: len(graph.names)], most):
            groups: dict[Hashable, list[int]] = {}
            for node, key in enumerate(keys):
                groups.setdefault(key, []).append(node)
                if len(groups) > most:
                    break
            else:
                return list(groups.values())
    return [[node] for node in range(len(graph.names))]


def _groupings(graph: Graph, levels: Sequence[int], most: int) -> Iterator[Iterable[Hashable]]:
    """Ever coarser ways to tell nodes apart. The last always gives few enough groups."""
    alike = {each: likeness(each if isinstance(each, str) else each.text) for each in set(graph.sources)}
    names, files = list(map(likeness, graph.names)), list(map(alike.get, graph.sources))
    depth = max(levels) + 1
    if depth <= _MOST_STAGES:
        # Names such as n1 and n2 say nothing, and then only the levels tell the stages apart.
        yield zip(names, files, levels, strict=True)
    yield zip(names, files, strict=True)
    yield names
    words = [found[0] for found in map(_FIRST_WORD.match, graph.names) if found]
    yield zip(words, files, strict=True)
    yield words
    yield files
    yield (level * most // depth for level in levels)


def _label(graph: Graph, nodes: Sequence[int]) -> str:
    names = list(map(graph.names.__getitem__, nodes))
    if len(names) == 1:
        return names[0]
    lowest, highest = min(names), max(names)
    if likeness(lowest) == likeness(highest):
        return likeness(lowest)
    if shared := sum(takewhile(bool, map(eq, lowest, highest))):
        return f"{lowest[:shared]}*"
    source = graph.sources[nodes[0]]
    if isinstance(source, str) and all(graph.sources[node] == source for node in nodes):
        return source
    return f"{names[0]}, ..."


def _connect(graph: Graph, boxes: list[Box]) -> Folded:
    size = len(graph.names)
    box_of = [-1 - junction for junction in range(graph.vertices)]
    for number, box in enumerate(boxes):
        for node in box.nodes:
            box_of[node] = number
    ends = zip(map(box_of.__getitem__, graph.tails), map(box_of.__getitem__, graph.heads), strict=True)
    stated: dict[tuple[int, int], bool] = {}
    if graph.weak_edges:
        for edge, pair in enumerate(ends):
            _add(stated, pair, edge in graph.weak_edges)
    else:
        stated = dict.fromkeys(ends, False)

    edges: dict[tuple[int, int], bool] = {}
    lines: dict[int, tuple[dict[int, bool], list[int]]] = {box: ({}, []) for box in box_of[size:]}
    for (tail, head), weak in stated.items():
        if head < 0:
            lines[head][0][tail] = weak
        elif tail < 0:
            lines[tail][1].append(head)
        else:
            _add(edges, (tail, head), weak)
    distinct = {(tuple(parents.items()), tuple(children)): None for parents, children in lines.values()}
    for parents, children in distinct:
        if min(len(parents), len(children)) > 1 and len(parents) * len(children) > _MOST_EDGES_OF_A_LINE:
            point = len(boxes)
            boxes.append(Box("", (), "junction", {}, max(boxes[tail].level for tail, _ in parents) + 0.5))
            edges.update({(tail, point): weak for tail, weak in parents})
            edges.update({(point, head): False for head in children})
        else:
            for tail, weak in parents:
                for head in children:
                    _add(edges, (tail, head), weak)
    return Folded(boxes, edges)


def _add(edges: dict[tuple[int, int], bool], pair: tuple[int, int], weak: bool) -> None:
    edges[pair] = weak and edges.get(pair, True)
