"""Over NFS, a submit file or sub-DAG that a parent wrote on another host can stay invisible here for a while."""

import os
from contextlib import suppress

from dagman.engine.state.dag import DagState
from dagman.loading.dags import node_folder

LOOK_AGAIN_SECONDS = 0.5
AWAITED_SECONDS = 10.0


class LateFiles:
    """Its times are of the monotonic clock."""

    def __init__(self) -> None:
        self._last_report = 0.0
        self._deadlines: dict[str, float] = {}

    def remote_backend_reported(self, now: float) -> None:
        self._last_report = now

    def is_awaited(self, dag: DagState, node: int, now: float) -> bool:
        """Whether its file is missing, and may yet appear."""
        source = dag.graph.sources[node]
        if not (self._last_report and dag.graph.parent_counts[node] and isinstance(source, str)):
            return False
        path = os.path.join(node_folder(dag, node), source)
        if not os.path.exists(path):
            with suppress(OSError, ValueError):
                os.listdir(os.path.dirname(path))  # which makes NFS forget that it was missing
            if not os.path.exists(path):
                return now < self._deadlines.setdefault(path, self._last_report + AWAITED_SECONDS)
        self._deadlines.pop(path, None)
        return False
