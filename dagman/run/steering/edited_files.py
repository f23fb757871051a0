"""Before `dag release` and `dag rerun` take effect: take up what the user has mended in the DAG and submit files."""

import os
from collections.abc import Iterable
from contextlib import suppress

from dagman.common.problems import InvalidInput
from dagman.common.units import plural
from dagman.engine.engine import Engine
from dagman.engine.facts import Fact, NodesReleased, NodesReset
from dagman.engine.state.dag import Cluster, DagState
from dagman.engine.state.steering import forget_descriptions, live_cluster
from dagman.folder.layout import RunFolder
from dagman.graph.model import Graph
from dagman.graph.spec import Inline, NodeSpec, Variable
from dagman.language.dag import read_dag
from dagman.loading.dags import Loader, node_folder
from dagman.recovery.dag_copy import copy_dag
from dagman.run.executor import in_one_line

# The rest of a spec is the node's place in the run, or is changed by `dag edit`.
_MENDABLE = ("folder", "pre", "post", "hold")


def take_up_edits(engine: Engine, loader: Loader, changes: Iterable[Fact]) -> str:
    """Call it before the changes are applied. Returns what to add to the reply.

    No fact tells of this, since a restart reads today's files anyway."""
    notes = []
    for fact in changes:
        if not isinstance(fact, NodesReleased | NodesReset) or not (dag := engine.dags.get(fact.dag)):
            continue
        nodes = [dag.graph.index[name] for name in fact.nodes]
        try:
            edited = _reread_dag(dag, nodes, loader, with_scripts=isinstance(fact, NodesReset))
        except InvalidInput as error:
            edited = set()
            notes.append(f"The DAG counts as it was, since its file cannot be read now: {in_one_line(error)}")
        for node in nodes if isinstance(fact, NodesReleased) else ():
            cluster = live_cluster(dag, node)
            if cluster and (node in edited or _is_file_edited(cluster)):
                forget_descriptions(cluster)
                edited.add(node)
        if edited:
            notes.append(f"The edited files count for {plural(len(edited), 'node')}.")
    return "".join(f" {note}" for note in notes)


def _reread_dag(dag: DagState, nodes: list[int], loader: Loader, *, with_scripts: bool) -> set[int]:
    """Give the nodes the descriptions and VARS that the file has now. Returns those that changed."""
    graph, files = dag.graph, dag.dag.files
    today = read_dag(files, dag.dag.folder, use_dag_dir=loader.options.use_dag_dir).graph
    edited, variables = set(), {}
    for node in nodes:
        same = today.index.get(graph.names[node])
        if same is None or today.specs[same].kind is not dag.specs[node].kind:
            continue
        if _text_of(today, same) != _text_of(graph, node):
            graph.sources[node], variables[node] = today.sources[same], today.variables(same)
            edited.add(node)
        if with_scripts and (mended := _mendable(today.specs[same])) != _mendable(dag.specs[node]):
            dag.change_specs([node], **mended)
            edited.add(node)
    if variables:
        before = graph.variables
        graph.variables = lambda node: variables[node] if node in variables else before(node)
        graph.variable_lines = lambda node: list(map(repr, graph.variables(node)))
    has_same_shape = (today.names, today.tails, today.heads) == (graph.names, graph.tails, graph.heads)
    if edited and has_same_shape and not dag.parent:
        with suppress(OSError):  # it serves only the views
            copy_dag(RunFolder(files[0]), files)
    return edited


def _text_of(graph: Graph, node: int) -> tuple[str, list[Variable]]:
    source = graph.sources[node]
    return source.text if isinstance(source, Inline) else source, graph.variables(node)


def _mendable(spec: NodeSpec) -> dict[str, object]:
    return {name: getattr(spec, name) for name in _MENDABLE}


def _is_file_edited(cluster: Cluster) -> bool:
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
    return (found.st_mtime if is_kept else found.st_ctime) > cluster.submitted.time
