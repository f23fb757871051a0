"""Each node's state in the latest run of a DAG, for drawing."""

from dagman.engine.standing import standing
from dagman.graph.model import Dag
from dagman.run.folder import RunFolder
from dagman.run.journal import survey
from dagman.run.replay import loader_for, replay

_DRAWN_AS = {"queued": "ready", "retrying": "ready"}


def node_states(dag: Dag) -> list[str] | None:
    """None if it has not run."""
    folder = RunFolder(dag.files[0])
    run = survey(folder.journal).last_run
    if run is None or (root := replay(folder, run, loader_for(run)).engine.root) is None:
        return None
    nodes = map(root.graph.index.get, dag.graph.names)
    words = ("waiting" if node is None else standing(root, node).word for node in nodes)
    return [_DRAWN_AS.get(word, word) for word in words]
