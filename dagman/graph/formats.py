"""A folded graph as text for other programs."""

import json
import re
from collections.abc import Callable

from dagman.common.problems import printable
from dagman.graph.folding import Box, Folded
from dagman.graph.looks import lines_of, look_of, state_of
from dagman.graph.svg import svg_of

_NOT_PLAIN = re.compile(r"[^\w ,.+/-]|(?<!\w)_|_(?!\w)")  # what Mermaid could take for Markdown or HTML


def dot_of(folded: Folded) -> str:
    lines = ["digraph {", '  node [shape=box style="rounded,filled" fontname=Helvetica]']
    for number, box in enumerate(folded.boxes):
        label, look = "\\n".join(map(_for_dot, lines_of(box))), look_of(box)
        drawn = f'label="{label}" fillcolor="{look.fill}" color="{look.line}"' if box.nodes else "shape=point"
        lines.append(f"  n{number} [{drawn}]")
    lines += (f"  n{a} -> n{b}{' [style=dashed]' * weak}" for (a, b), weak in folded.edges.items())
    return "\n".join([*lines, "}\n"])


def _for_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def mermaid_of(folded: Folded) -> str:
    lines = ["flowchart TD"]
    looks = {}
    for number, box in enumerate(folded.boxes):
        label = "<br>".join(
            _NOT_PLAIN.sub(lambda found: f"#{ord(found[0])};", line) for line in lines_of(box)
        )
        lines.append(f'  n{number}("{label}")' if box.nodes else f'  n{number}((" "))')
        if state := state_of(box):
            lines[-1] += f":::{state}"
            looks[state] = look_of(box)
    lines += (f"  n{a} {'-.->' if weak else '-->'} n{b}" for (a, b), weak in folded.edges.items())
    lines += (
        f"  classDef {state} fill:{look.fill},stroke:{look.line},color:#000" for state, look in looks.items()
    )
    return "\n".join([*lines, ""])


def graphml_of(folded: Folded) -> str:
    import networkx

    result: networkx.DiGraph[str] = networkx.DiGraph()
    # No node's name has a space in it, so these cannot clash.
    names = [
        printable(box.label) if len(box.nodes) == 1 else f"{'box' if box.nodes else 'junction'} {number}"
        for number, box in enumerate(folded.boxes)
    ]
    for name, box in zip(names, folded.boxes, strict=True):
        result.add_node(name, **_fields(box))
    result.add_edges_from((names[a], names[b], {"weak": weak}) for (a, b), weak in folded.edges.items())
    return "\n".join([*networkx.generate_graphml(result), ""])


def json_of(folded: Folded) -> str:
    boxes = [{**_fields(box), "states": box.states} for box in folded.boxes]
    edges = [{"parent": a, "child": b, "weak": weak} for (a, b), weak in folded.edges.items()]
    return json.dumps({"boxes": boxes, "edges": edges}, indent=2) + "\n"


def _fields(box: Box) -> dict[str, str | int]:
    return {"label": printable(box.label), "kind": box.kind, "nodes": len(box.nodes), "state": state_of(box)}


WRITERS: dict[str, Callable[[Folded], str]] = {
    "dot": dot_of,
    "mermaid": mermaid_of,
    "graphml": graphml_of,
    "svg": svg_of,
    "json": json_of,
}
