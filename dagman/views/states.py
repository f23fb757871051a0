"""Each node's state in the latest run of a DAG, for drawing."""

from dagman.engine.status import status_of
from dagman.folder.layout import RunFolder
from dagman.graph.model import Dag
from dagman.journal.file import survey
from dagman.views.replayed import replay_for_view


def node_states(dag: Dag) -> list[str] | None:
    """By node of `dag`, in the words of `dag status`. None if it has not run."""
    folder = RunFolder(dag.files[0])
    if survey(folder.journal).last_run is None:
        return None
    root = replay_for_view(folder).root
    nodes = map(root.graph.index.get, dag.graph.names)
    return ["waiting" if node is None else status_of(root, node).state for node in nodes]
