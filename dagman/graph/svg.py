"""A picture of a graph, with no help from Graphviz."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise

from dagman.graph.folding import Box, Folded, fold
from dagman.graph.layout import Point, lay_out
from dagman.graph.looks import LOOKS, lines_of, look_of, state_of
from dagman.graph.model import Graph

_MARGIN = 22
_PAGE = (1100, 420)  # the picture flows down or to the right, whichever has to shrink less to fit this
_LONGEST_LABEL = 40
_LETTER_WIDTHS = (8.0, 6.5)  # of the first and second line
_EDGE = "#8b93a1"
_ARROW = 7


def draw_svg(graph: Graph, states: Sequence[str] | None = None) -> str:
    """`states` is by node, in the words of `dag status`. In a large graph, like nodes share a box."""
    return svg_of(fold(graph, states))


def svg_of(folded: Folded) -> str:
    texts = list(map(_text_of, folded.boxes))
    sizes = [_size_of(box, lines) for box, lines in zip(folded.boxes, texts, strict=True)]
    down, right = lay_out(folded, sizes), lay_out(folded, [(high, wide) for wide, high in sizes])
    sideways = _overflow(*right.size[::-1]) < _overflow(*down.size)
    layout = right if sideways else down

    def placed(point: Point) -> Point:
        x, y = point[::-1] if sideways else point
        return round(x + _MARGIN, 1), round(y + _MARGIN, 1)

    width, height = (round(each + _MARGIN) for each in placed(layout.size))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="Inter, system-ui, Helvetica, Arial, sans-serif" text-anchor="middle">'
    ]
    for edge, weak in folded.edges.items():
        if route := layout.routes.get(edge):
            parts.append(_edge(list(map(placed, route)), sideways, weak))
        else:
            parts.append(_loop(placed(layout.centres[edge[0]]), sizes[edge[0]]))
    for number, box in enumerate(folded.boxes):
        parts += _box(number, box, texts[number], placed(layout.centres[number]), sizes[number])
    return "\n".join([*parts, "</svg>\n"])


def _overflow(width: float, height: float) -> float:
    return max(width / _PAGE[0], height / _PAGE[1])


def _text_of(box: Box) -> list[str]:
    label, *notes = lines_of(box)
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[-_LONGEST_LABEL // 2 :]}"
    return [f"{look_of(box).mark} {label}".strip(), *notes]


def _size_of(box: Box, lines: list[str]) -> Point:
    if not box.nodes:
        return 8, 8
    width = max(len(line) * letter for line, letter in zip(lines, _LETTER_WIDTHS, strict=False))
    return round(max(width + 24, 56)), 16 + 16 * len(lines) + 6 * (len(box.states) > 1)


def _edge(route: list[Point], sideways: bool, weak: bool) -> str:
    (x, y), axis = route[-1], 0 if sideways else 1
    step = _ARROW if route[-1][axis] > route[0][axis] else -_ARROW
    dx, dy = (step, 0) if sideways else (0, step)
    path = f"M{route[0][0]:g} {route[0][1]:g}"
    for (x0, y0), (x1, y1) in pairwise([*route[:-1], (x - dx, y - dy)]):
        mid_x, mid_y = (x0 + x1) / 2, (y0 + y1) / 2
        handles = (mid_x, y0, mid_x, y1) if sideways else (x0, mid_y, x1, mid_y)
        path += "C" + " ".join(f"{each:g}" for each in (*handles, x1, y1))
    return _arrow(path, (x, y), (dx, dy), weak)


def _loop(centre: Point, size: Point) -> str:
    """Nodes of this box wait for others of it."""
    x, y = centre[0] + size[0] / 2, centre[1] - size[1] / 2
    return _arrow(f"M{x - 14:g} {y:g}c0 -20 40 -10 {14 + _ARROW} 12", (x, y + 12), (-_ARROW, 0), weak=False)


def _arrow(path: str, tip: Point, step: Point, weak: bool) -> str:
    (x, y), (dx, dy) = tip, step
    dashes = ' stroke-dasharray="4 4"' if weak else ""
    head = f"M{x:g} {y:g}l{-dx + dy / 2:g} {-dy + dx / 2:g}l{-dy:g} {-dx:g}z"
    return f'<path d="{path}" fill="none" stroke="{_EDGE}"{dashes}/><path d="{head}" fill="{_EDGE}"/>'


def _box(number: int, box: Box, lines: list[str], centre: Point, size: Point) -> Iterator[str]:
    (x, y), (width, height), look = centre, size, look_of(box)
    if not box.nodes:
        yield f'<circle cx="{x:g}" cy="{y:g}" r="4" fill="{_EDGE}"/>'
        return
    left, top = x - width / 2, y - height / 2
    yield f'<g class="box {state_of(box)}" data-box="{number}"><title>{escape(": ".join(lines_of(box)))}</title>'
    for offset in (4, 0) if len(box.nodes) > 1 else (0,):
        yield (
            f'<rect class="card" x="{left + offset:g}" y="{top + offset:g}" width="{width}" height="{height}"'
            f' rx="{16 if box.kind == "data" else 6}" fill="{look.fill}" stroke="{look.line}"/>'
        )
    yield f'<text x="{x:g}" y="{top + 21:g}" font-size="13" font-weight="600" fill="#1c2430">{escape(lines[0])}</text>'
    for note in lines[1:]:
        yield f'<text class="note" x="{x:g}" y="{top + 37:g}" font-size="11" fill="#454f5e">{note}</text>'
    start = left + 12
    for state, count in box.states.items() if len(box.states) > 1 else ():
        share = (width - 24) * count / len(box.nodes)
        yield (
            f'<rect class="share {state}" x="{start:g}" y="{top + height - 10:g}" width="{max(share, 2):g}"'
            f' height="4" fill="{LOOKS[state].line}"/>'
        )
        start += share
    yield "</g>"
