"""Results that are void for reasons that a workflow's DAG file does not show. Nodes go by their full names."""

import os
import pickle
from collections.abc import Iterator

from dagman.api.building.wiring import Wiring
from dagman.api.job.call import HEADER, VERSION
from dagman.api.writing.paths import WorkflowPaths
from dagman.results.records.history import History

_SIZE_OF_NONE = len(HEADER % (b"value", VERSION) + pickle.dumps(None))


def replaced_nodes(wiring: Wiring, history: History) -> dict[str, str]:
    """A node that has left the workflow keeps its result for when it comes back, unless another has taken its place.
    That is common, since a node's default name changes with its command."""
    present = dict(_levels(wiring, ""))
    has_newcomers = any(not history.began(path + name) for path, names in present.items() for name in names)
    replaced = {}
    for name in history.names():
        if _has_left(name, present) and history.stands(name):
            result = history.result(name)
            outputs = result.outputs if result else {}
            # A node with no file and no value was run for effects that we cannot see.
            made = [
                key
                for key, stamp in outputs.items()
                if ".files/values/" not in key or stamp.size > _SIZE_OF_NONE
            ]
            if any(map(wiring.makers_of, made)) or (has_newcomers and not made):
                replaced[name] = "another node has taken its place since it ran"
    return replaced


def nodes_without_values(
    wiring: Wiring, paths: WorkflowPaths, history: History, path: str = ""
) -> dict[str, str]:
    """A value that no node took is not in its record, and may be missing now that one does."""
    void = {}
    for node in wiring.read_nodes:
        how, file = paths.value(node)
        if (
            how != "constant"
            and history.stands(path + node.name)
            and not os.path.exists(os.path.join(wiring.folder, file))
        ):
            void[path + node.name] = "its stored value is gone"
    for node, inner in wiring.subdags:
        void |= nodes_without_values(inner, paths.inner(node), history, f"{path}{node.name}/")
    return void


def _levels(wiring: Wiring, path: str) -> Iterator[tuple[str, set[str]]]:
    """The names in the workflow and in each of its sub-DAGs, by the path of that."""
    yield path, {node.name for node in wiring.nodes}
    for node, inner in wiring.subdags:
        yield from _levels(inner, f"{path}{node.name}/")


def _has_left(name: str, present: dict[str, set[str]]) -> bool:
    path = ""
    for part in name.split("/"):
        if path not in present:  # a sub-DAG whose nodes are not known before it runs
            return False
        if part not in present[path]:
            return True
        path += f"{part}/"
    return False
