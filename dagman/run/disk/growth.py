"""Noticing that a node writes more than was expected of it, and keeping the run within its disk limit all the same."""

import time
from collections.abc import Callable

from dagman.common.units import spell_size
from dagman.disk.gate import DiskGate
from dagman.disk.model import PlanStep, StepProgress
from dagman.disk.workspace import LocalWorkspace
from dagman.engine import facts
from dagman.engine.state.dag import Cluster

_USUAL_SPREAD = 1.1  # a node that is no larger than this says little about where it will end
_FEARED_GROWTH = 2  # of one that is, and of the nodes like it
_MOST_BUSY = 0.05  # the share of the time that looking at the files of running nodes may take
_LEAST_PAUSE_SECONDS = 0.5


class GrowthWatch:
    """Only under a limit. Jobs that run are left alone, but those that have yet to start give back their room."""

    def __init__(
        self,
        gate: DiskGate,
        workspace: LocalWorkspace,
        record: Callable[[facts.Fact], object],
        warn: Callable[[str, str], None],
    ) -> None:
        self._gate, self._workspace, self._record, self._warn = gate, workspace, record, warn
        self._began_ns = time.time_ns()
        self._look_due = 0.0
        self._expected: dict[str, int] = {}  # by full name: of the running nodes that have written more
        self._news: dict[str, str] = {}  # by full name: how much, as a sentence, until that has been weighed
        self._told: set[str] = set()
        self._recalled: set[int] = set()  # clusters, until their backends have handed them back

    def measure(self, step: PlanStep) -> None:
        """Of one that has its room."""
        written, claimed = self._workspace.bytes_written(step, self._began_ns), step.claimed_bytes
        if written > claimed:
            self._gate.plan.budget.enlarge(step, written - claimed)
            sentence = f'"{step.name}" has written {spell_size(written)}'
            if not step.is_size_unknown:
                sentence += f" where {spell_size(self._expected.setdefault(step.name, claimed))} was expected"
            self._news[step.name] = sentence
            if (budget := self._gate.plan.budget).used > budget.limit:  # which its end may hide
                self._tell(step.name, sentence)

    def look(self) -> None:
        """Call it before the gate gives room to further nodes."""
        gate, began = self._gate, time.monotonic()
        for name in [*self._expected]:
            if not ((step := gate.plan.steps.get(name)) and step.progress is StepProgress.ADMITTED):
                del self._expected[name]
                gate.outgrowing.discard(name)
        if began >= self._look_due:
            for step in gate.plan.budget.steps_with_files:
                self.measure(step)
            self._look_due = began + max((time.monotonic() - began) / _MOST_BUSY, _LEAST_PAUSE_SECONDS)
        if self._news:
            self._weigh()

    def take_back_recalled(self, now: float) -> None:
        """Call it just before jobs are launched. A backend hands back only a job that has never started."""
        gate, names = self._gate, dict[int, list[str]]()
        for number in [*self._recalled]:
            cluster = gate.engine.jobs.clusters.get(number)
            is_unstarted = cluster and not (cluster.begun or cluster.removal_reason)
            if cluster and is_unstarted and cluster.jobs[0].tag:
                continue
            self._recalled.remove(number)
            if cluster and is_unstarted:
                gate.take_back(cluster.node_name)
                names.setdefault(cluster.dag.id, []).append(cluster.submitted.node)
        for dag, nodes in names.items():
            self._record(facts.NodesReset(now, dag, nodes, if_changed=True))

    def _weigh(self) -> None:
        gate, news, self._news = self._gate, self._news, {}
        budget = gate.plan.budget
        running = budget.steps_with_files
        outgrowing = [
            step
            for step in running
            if step.claimed_bytes > _USUAL_SPREAD * self._expected.get(step.name, step.claimed_bytes)
        ]
        feared: dict[object, int] = {}  # by kind
        for step in outgrowing:
            feared[step.kind] = max(feared.get(step.kind, 0), _FEARED_GROWTH * step.claimed_bytes)
        sizes = {
            step: max(step.claimed_bytes, gate.expected_bytes(step), feared.get(step.kind, 0))
            for step in running
        }
        excess = budget.used + sum(size - step.claimed_bytes for step, size in sizes.items()) - budget.limit
        if excess <= 0:
            return
        gate.outgrowing.update(step.name for step in outgrowing)
        self._recall(sizes, excess)
        for name, sentence in news.items():
            self._tell(name, sentence)

    def _tell(self, name: str, sentence: str) -> None:
        if name not in self._told:
            self._told.add(name)
            self._warn(
                f"{sentence}, so the disk limit of {spell_size(self._gate.plan.max_disk)} may be passed",
                "Other nodes wait for room. To rule this out, give such nodes a request_disk.",
            )

    def _recall(self, sizes: dict[PlanStep, int], excess: int) -> None:
        """The last in the order go first. A PRE script must not run twice."""
        gate = self._gate
        clusters = {cluster.node_name: cluster for cluster in gate.engine.jobs.clusters.values()}
        begun = {
            dag.path + dag.graph.names[node] for dag in gate.engine.dags.values() for node in dag.attempts
        }
        for step in sorted(sizes, key=lambda step: -step.place):
            if excess <= 0:
                break
            if not step.files or step.progress is not StepProgress.ADMITTED:
                continue
            if step.name not in begun:
                gate.take_back(step.name)
            elif (cluster := clusters.get(step.name)) and _can_be_recalled(cluster):
                self._recalled.add(cluster.submitted.cluster)
                gate.engine.jobs.recall(cluster.jobs[0])
            else:
                continue
            excess -= sizes[step]


def _can_be_recalled(cluster: Cluster) -> bool:
    dag, node = cluster.dag, cluster.node
    has_past = cluster.begun or cluster.holds or dag.specs[node].pre or dag.retries_used.get(node)
    return len(cluster.jobs) == 1 and not has_past
