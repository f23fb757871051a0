"""What the user has edited in the files of a DAG since a live run read them."""

import os
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dagman.engine.state.dag import Cluster, DagState
from dagman.graph.model import Graph
from dagman.graph.spec import Inline
from dagman.loading.dags import LoadedDag, node_folder


class DagEdits(NamedTuple):
    """Nodes go by their names in that DAG."""

    added: list[str]
    removed: list[str]
    other_work: set[str]  # another description, VARS, DIR or script
    other_parents: set[str]
    other_rules: set[str]  # RETRY, PRIORITY, CATEGORY and the like
    other_settings: bool  # of the DAG as a whole: CONFIG, MAXJOBS, ENV, the files that it asks for

    @property
    def edited(self) -> set[str]:
        return self.other_work | self.other_parents | self.other_rules


def edits_of(dag: DagState, today: LoadedDag, environment: object) -> DagEdits:
    """`environment` is the one that the run gave this DAG."""
    then, now = dag.graph, today.dag.graph
    added = [name for name in now.names if name not in then.index]
    removed = [name for name in then.names if name not in now.index]
    whole_then = (
        _whole_dag(dag),
        dag.settings._replace(priority=0) if dag.parent else dag.settings,
        environment,
    )
    whole_now = (_whole_dag(today), today.settings._replace(priority=0) if dag.parent else today.settings)
    edits = DagEdits(added, removed, set(), set(), set(), whole_then != (*whole_now, today.environment))
    for old, name in enumerate(then.names):
        if (new := now.index.get(name)) is None:
            continue
        # Parsing VARS is most of the cost, and is needed only where their text differs.
        has_other_lines = then.variable_lines(old) != now.variable_lines(new)
        has_other_variables = has_other_lines and then.variables(old) != now.variables(new)
        if has_other_variables or _work_of(then, old) != _work_of(now, new):
            edits.other_work.add(name)
        elif then.specs[old] != now.specs[new]:
            edits.other_rules.add(name)
    if (then.names, then.tails, then.heads, then.weak_edges) != (
        now.names,
        now.tails,
        now.heads,
        now.weak_edges,
    ):
        numbers: dict[Hashable, int] = {}
        parents_then = dict(_parents(then, numbers))
        edits.other_parents.update(
            name for name, parents in _parents(now, numbers) if parents_then.get(name, parents) != parents
        )
    return edits


def is_submit_file_edited(cluster: Cluster, since: float) -> bool:
    """An untouched submit file is not read again, since its `queue` line may match other files by now."""
    dag, node = cluster.dag, cluster.node
    if not isinstance(source := dag.graph.sources[node], str):
        return False
    try:
        found = os.stat(os.path.join(node_folder(dag, node), source))
    except OSError:
        return False
    # An older file that was moved here has a new ctime. So has one after chmod, which must not cost a job that its
    # backend keeps, with its checkpoints, a new launch.
    is_kept = any(job.tag for job in cluster.jobs)
    return (found.st_mtime if is_kept else found.st_ctime) > since


def _whole_dag(holder: DagState | LoadedDag) -> tuple[object, ...]:
    dag = holder.dag
    return dag.category_limits, dag.dot, dag.status_file, dag.jobstate_log


def _work_of(graph: Graph, node: int) -> tuple[object, ...]:
    source, spec = graph.sources[node], graph.specs[node]
    text = source.text if isinstance(source, Inline) else source
    return text, spec.kind, spec.folder, spec.noop, spec.pre, spec.post


def _parents(graph: Graph, numbers: dict[Hashable, int]) -> Iterator[tuple[str, int]]:
    """Each node with a number that stands for its parents. Equal sets of parents get the same one from `numbers`,
    and a junction counts as one parent, so that a line of m parents and n children costs m + n."""
    size = len(graph.names)
    weak = {(graph.tails[edge], graph.heads[edge]) for edge in graph.weak_edges}
    junctions: dict[int, int] = {}

    def number_of(vertex: int) -> int:
        parents = frozenset(
            (graph.names[each] if each < size else junctions[each], (each, vertex) in weak)
            for each in graph.predecessors(vertex)
        )
        return numbers.setdefault(parents, len(numbers))

    junctions.update((vertex, number_of(vertex)) for vertex in range(size, graph.vertices))
    return ((name, number_of(node)) for node, name in enumerate(graph.names))
