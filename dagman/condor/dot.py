"""DOT: the graph for Graphviz, with each node's state, in DAGMan's look."""

import time
from collections.abc import Iterator

from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED, POST, PRE, SUBMITTED
from dagman.graph.model import DotFile
from dagman.language.text import open_text

_LOOKS = {
    PRE: ("ellipse", "Pre", " style=dotted"),
    SUBMITTED: ("ellipse", "R", " peripheries=2"),
    POST: ("ellipse", "Post", " style=dotted"),
    DONE: ("ellipse", "Done", " style=bold"),
    FAILED: ("box", "E", ""),
}


def dot_text(dag: DagState, wanted: DotFile, now: float, states: bytes | bytearray) -> Iterator[str]:
    graph = dag.graph
    names = [name.replace("\\", "\\\\").replace('"', '\\"') for name in graph.names]
    names += (f"_join{number}" for number in range(len(states) - len(names)))
    yield f'digraph DAG {{\n    label="DAGMan Job status at {time.ctime(now)}";\n\n'
    if wanted.include:
        with open_text(wanted.include) as file:
            yield f"{file.read()}\n"
    for vertex, name in enumerate(names):
        if vertex >= dag.nodes.size:
            yield f'    "{name}" [shape=point];\n'
        elif vertex not in dag.services:
            shape, mark, style = _LOOKS.get(states[vertex], ("ellipse", "I", ""))
            yield f'    "{name}" [shape={shape} label="{name} ({mark})"{style}];\n'
    yield "\n"
    for vertex, name in enumerate(names):
        yield from (f'    "{name}" -> "{names[child]}";\n' for child in dict.fromkeys(graph.children(vertex)))
        weak = dict.fromkeys(graph.weak_children.get(vertex, ()))
        yield from (f'    "{name}" -> "{names[child]}" [style=dashed];\n' for child in weak)
    yield "}\n"
