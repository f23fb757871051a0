"""From a DAG file to the nodes of a workflow."""

import os
from collections.abc import Iterator

from dagman.api.building.builder import Builder
from dagman.api.errors import users_frame
from dagman.api.nodes import Edges, Node, NodeSettings, WorkFromFile, refusal_at
from dagman.api.quoting import dag_path
from dagman.graph.model import Dag
from dagman.graph.spec import Variable
from dagman.language.dag import read_dag


def load_into(builder: Builder, file: str) -> None:
    """The nodes keep their order. Splices are dissolved, and a dot takes the place of the + in their names."""
    dag = read_dag([file], builder.folder)
    graph, caller = dag.graph, users_frame()
    shared: dict[int, NodeSettings] = {}
    nodes = []
    for index, (name, spec, source) in enumerate(zip(graph.names, graph.specs, graph.sources, strict=True)):
        node = Node()
        node.name, node.index, node.temporary = name.replace("+", "."), index, ()
        variables = graph.variables(index)
        if "+" in name:
            variables.insert(0, Variable("JOB", name, append=False))  # so that its files keep their names
        node.work = WorkFromFile(source, tuple(variables))
        if id(spec) not in shared:
            shared[id(spec)] = NodeSettings(
                spec._replace(category=spec.category and _category(spec.category))
            )
        node.settings, node.after, node.inputs, node.outputs = shared[id(spec)], (), (), ()
        node.code, node.offset = caller.f_code, caller.f_lasti
        if builder.nodes.setdefault(node.name, node) is not node:
            raise refusal_at(
                node, f'two nodes of {file} would both be named "{node.name}"', "Rename one of them."
            )
        nodes.append(node)
    for vertex, node in enumerate(nodes):
        for weak, ends in ((False, graph.children(vertex)), (True, graph.weak_children.get(vertex, ()))):
            if children := tuple(nodes[end] for end in dict.fromkeys(ends) if end < len(nodes)):
                builder.edges.append(Edges((node,), children, weak))
    for junction in range(len(nodes), graph.vertices):
        above, below = graph.predecessors(junction), graph.children(junction)
        weak = junction in graph.weak_children.get(above[0], ())
        builder.edges.append(
            Edges(tuple(nodes[each] for each in above), tuple(nodes[each] for each in below), weak)
        )
    builder.limits.update({_category(name): limit for name, limit in dag.category_limits.items()})
    builder.preamble += (f"{line}\n" for line in _preamble(dag))


def _category(name: str) -> str:
    return name[0] + name[1:].replace("+", ".")


def _preamble(dag: Dag) -> Iterator[str]:
    def near(path: str) -> str:
        return dag_path(path.removeprefix(os.path.join(dag.folder, "")))

    if dag.config:
        yield f"CONFIG {dag_path(dag.config)}"
    if dag.env_get:
        yield f"ENV GET {' '.join(dag.env_get)}"
    for name, value in dag.env_set.items():
        separator = next(each for each in ("", *"|!%&*,/:<>?@^~") if (each or ";") not in name + value)
        yield f"ENV SET {separator}{name}={value}"
    yield from (f"SET_JOB_ATTR {name} = {value}" for name, value in dag.attributes.items())
    if dot := dag.dot:
        include = f" INCLUDE {dag_path(dot.include)}" if dot.include else ""
        yield f"DOT {near(dot.path)}{' UPDATE' * dot.update}{' DONT-OVERWRITE' * (not dot.overwrite)}{include}"
    if wish := dag.status_file:
        manner = " ALWAYS-UPDATE" * wish.always_update + " COMPACT" * wish.compact
        yield f"NODE_STATUS_FILE {near(wish.path)} {wish.min_seconds}{manner}"
    if dag.jobstate_log:
        yield f"JOBSTATE_LOG {near(dag.jobstate_log)}"
