"""Each node's state in the latest run of a DAG, for drawing."""

from dagman.engine.status import standing
from dagman.folder.layout import RunFolder
from dagman.graph.model import Dag
from dagman.journal.file import survey
from dagman.views.replayed import read_past


def node_states(dag: Dag) -> list[str] | None:
    """By node of `dag`, in the words of `dag status`. None if it has not run."""
    folder = RunFolder(dag.files[0])
    if survey(folder.journal).last_run is None:
        return None
    root = read_past(folder).root
    nodes = map(root.graph.index.get, dag.graph.names)
    return ["waiting" if node is None else standing(root, node).word for node in nodes]
