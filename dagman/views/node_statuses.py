"""The statuses of a replayed run's nodes, with the reasons that its journal does not hold."""

from functools import cached_property

from dagman.engine.state.dag import DagState
from dagman.engine.status import NOT_HANDED_OVER, PAUSED, NodeStatus, status_of
from dagman.journal.summary import NodeGroup
from dagman.views.replayed import ReplayedRun
from dagman.views.status import read_status


class NodeStatuses:
    def __init__(self, replayed: ReplayedRun) -> None:
        self._replayed = replayed

    def of(self, dag: DagState, node: int) -> NodeStatus:
        status = status_of(dag, node)
        if self._replayed.engine.paused and status.state in ("ready", "queued"):
            return NodeStatus(status.state, PAUSED)
        if status.reason != NOT_HANDED_OVER or not self._replayed.alive:
            return status
        name = dag.path + dag.graph.names[node]
        if named := next((group for group in self._kept_back if name in group["nodes"]), None):
            return NodeStatus("queued", named["reason"], named.get("until", 0) * (named["count"] == 1))
        possible = [group["reason"] for group in self._kept_back if group["count"] > len(group["nodes"])]
        return NodeStatus("queued", ", or ".join(possible) or NOT_HANDED_OVER)

    @cached_property
    def _kept_back(self) -> list[NodeGroup]:
        """The live manager's groups of queued nodes that have more nodes than the journal accounts for."""
        explained = {group["reason"]: group["count"] for group in self._replayed.summary()["groups"]}
        return [
            group
            for group in read_status(self._replayed.folder)["groups"]
            if group["state"] == "queued" and group["count"] > explained.get(group["reason"], 0)
        ]
