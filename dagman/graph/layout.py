"""Where to draw boxes and edges: in layers, with few crossings."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from dagman.graph.folding import Folded

_GAP = 16  # between the boxes of a layer
_LAYER_GAP = 48
_SWEEPS = 4
_MOST_BENDS = 20_000  # past these, long edges go straight instead of around the boxes in their way

Point = tuple[float, float]


class Layout(NamedTuple):
    """A point is (across, along): its place within a layer, and its place in the flow."""

    centres: list[Point]
    routes: dict[tuple[int, int], list[Point]]  # from border to border, with two points in each layer between
    size: Point


def lay_out(folded: Folded, sizes: Sequence[Point]) -> Layout:
    """An edge from a box to itself gets no route."""
    boxes = folded.boxes

    def forward(tail: int, head: int) -> bool:
        return (boxes[tail].level, tail) < (boxes[head].level, head)

    pairs = {edge: edge if forward(*edge) else edge[::-1] for edge in folded.edges if edge[0] != edge[1]}
    ranks = [0] * len(boxes)
    for tail, head in sorted(pairs.values(), key=lambda pair: (boxes[pair[0]].level, pair[0])):
        ranks[head] = max(ranks[head], ranks[tail] + 1)
    bend = sum(ranks[head] - ranks[tail] - 1 for tail, head in pairs.values()) <= _MOST_BENDS
    chains: dict[tuple[int, int], list[int]] = {}
    for edge, (tail, head) in pairs.items():
        between = range(ranks[tail] + 1, ranks[head]) if bend else range(0)
        chains[edge] = [tail, *range(len(ranks), len(ranks) + len(between)), head]
        ranks += between
    breadths = [size[0] for size in sizes] + [0] * (len(ranks) - len(boxes))
    layers: list[list[int]] = [[] for _ in range(max(ranks, default=0) + 1)]
    for vertex, rank in enumerate(ranks):
        layers[rank].append(vertex)
    across = _arrange(layers, list(chains.values()), breadths)

    depths = [max((sizes[each][1] for each in layer if each < len(boxes)), default=0) for layer in layers]
    starts = [0, *accumulate(depth + _LAYER_GAP for depth in depths)]
    along = [starts[rank] + depths[rank] / 2 for rank in ranks]
    routes = {}
    for edge, (tail, *bends, head) in chains.items():
        # An edge that runs against the flow keeps clear of the one that runs with it.
        shift = 0 if edge == pairs[edge] else min(breadths[tail], breadths[head]) / 4
        route = [(across[tail] + shift, along[tail] + sizes[tail][1] / 2)]
        for each in bends:
            route += [(across[each], along[each] + side * depths[ranks[each]] / 2) for side in (-1, 1)]
        route.append((across[head] + shift, along[head] - sizes[head][1] / 2))
        routes[edge] = route if edge == pairs[edge] else route[::-1]
    breadth = max((place + each / 2 for place, each in zip(across, breadths, strict=True)), default=0)
    centres = list(zip(across[: len(boxes)], along, strict=False))
    return Layout(centres, routes, (breadth, starts[-1] - _LAYER_GAP))


def _arrange(layers: list[list[int]], chains: list[list[int]], breadths: list[float]) -> list[float]:
    """Sweep down and up, moving each vertex towards the middle of its neighbours."""
    above: list[list[int]] = [[] for _ in breadths]
    below: list[list[int]] = [[] for _ in breadths]
    for chain in chains:
        for tail, head in pairwise(chain):
            above[head].append(tail)
            below[tail].append(head)
    places = [0.0] * len(breadths)
    for neighbours, order in [(above, layers), (below, layers[::-1])] * _SWEEPS + [(above, layers)]:
        for layer in order:
            targets = {
                each: sum(map(places.__getitem__, near)) / len(near)
                if (near := neighbours[each])
                else places[each]
                for each in layer
            }
            layer.sort(key=lambda each: round(targets[each]))
            _spread(layer, targets, breadths, places)
    least = min((place - breadth / 2 for place, breadth in zip(places, breadths, strict=True)), default=0)
    return [place - least for place in places]


def _spread(layer: list[int], targets: dict[int, float], breadths: list[float], places: list[float]) -> None:
    """Put each as near its target as it can be without overlap: neighbours that collide move as one block."""
    offsets = [0, *accumulate((breadths[a] + breadths[b]) / 2 + _GAP for a, b in pairwise(layer))]
    blocks: list[tuple[float, int]] = []  # the sum of their targets, less the offsets, and their number
    for vertex, offset in zip(layer, offsets, strict=False):
        total, count = targets[vertex] - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] >= total / count:
            before = blocks.pop()
            total, count = total + before[0], count + before[1]
        blocks.append((total, count))
    starts = (total / count for total, count in blocks for _ in range(count))
    for vertex, start, offset in zip(layer, starts, offsets, strict=False):
        places[vertex] = start + offset
