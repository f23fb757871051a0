"""A run in a few lines: the one record behind the live view, `dag status` and its `--json`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, NotRequired, TypedDict

from dagman.common.problems import without_passwords
from dagman.engine.engine import Engine
from dagman.engine.facts import NodeFailed, RunStarted
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, POST, PRE, READY, WAITING
from dagman.engine.state.steering import live_cluster
from dagman.engine.status import (
    LEFT_OUT,
    PAUSED,
    NodeStatus,
    StateName,
    host_of,
    order_for,
    status_of,
    why_no_disk,
    why_not_started,
    why_waiting,
)
from dagman.engine.time_left import is_predictable, seconds_until_delays_end
from dagman.graph.spec import Kind
from dagman.journal.resubmit import Resubmit, resubmit_of
from dagman.settings import LOCAL

VERSION = 3  # of status.json
HALTED = "its halt file is there"
STOPPED_BY_USER = "stopped by dag stop"
_NO_LOT = "no room for the lot"  # mostly caused by another failure, so it is listed last
_MOST_NAMES = 5
_MOST_ROWS = 20
_NUMBER = re.compile(r"(?<!exit )(?<!signal )(?<!\d)\d+")
_PLAIN_WORD = re.compile(r"(?<!\S)[A-Za-z]+(?=[:,]?(?!\S))")

RunState = Literal["running", "paused", "stopping", "succeeded", "failed", "stopped", "dead"]


class NodeGroup(TypedDict):
    """Nodes that are in one state for one reason."""

    state: StateName
    reason: str
    count: int
    nodes: list[str]  # the first few
    until: NotRequired[float]
    attempts: NotRequired[int]  # this and the two below: of the first that failed
    stderr: NotRequired[str]
    error_file: NotRequired[str]


class Running(TypedDict):
    node: str
    since: float
    detail: str
    transfer: bool
    bytes_done: int
    bytes_total: int


class Unconfirmed(TypedDict):
    """A job or script that was told to stop, and may still run."""

    node: str
    tag: str
    order: str  # hold or removal
    since: float
    backend: str
    backend_id: str
    host: str
    reason: str  # the backend's, if it has one


class Category(TypedDict):
    name: str
    limit: int | None
    used: int
    waiting: int


class SubDag(TypedDict):
    node: str
    total: int
    done: int
    failed: int


class JobCounts(TypedDict):
    """Of a node with several jobs that runs or has failed."""

    node: str
    total: int
    succeeded: int
    unfinished: int


class AllocationCounts(TypedDict):
    """Of one backend."""

    backend: str
    running: int
    cpus: int  # of those that run
    cpus_used: int
    queued: int
    reason: str  # why the first of those waits


class RunSummary(TypedDict):
    file: str
    run_id: str
    state: RunState
    reason: str
    exit_code: int | None
    rescue_file: str | None
    resubmit: Resubmit
    backend: str
    started: float
    updated: float
    seconds_left: float | None
    power_cut: str  # what had to run again after one, in words
    total: int
    counts: dict[StateName, int]
    groups: list[NodeGroup]
    running: list[Running]
    unconfirmed: list[Unconfirmed]  # all of them
    categories: list[Category]
    subdags: list[SubDag]
    jobs: NotRequired[list[JobCounts]]
    left_out: NotRequired[int]  # by --only
    allocations: NotRequired[list[AllocationCounts]]


class _Groups:
    def __init__(self) -> None:
        self.by_cause: dict[tuple[StateName, str], NodeGroup] = {}

    def add(
        self, state: StateName, reason: str, names: Iterable[str] = (), count: int = 1, stderr: str = ""
    ) -> NodeGroup:
        names = list(names)
        cause = _shared_cause(reason, names[0], stderr) if state in ("failed", "held", "retrying") else reason
        group = self.by_cause.get((state, cause))
        if group is None:
            group = NodeGroup(state=state, reason=without_passwords(reason), count=0, nodes=[])
            self.by_cause[state, cause] = group
        group["count"] += count
        group["nodes"] += names[: _MOST_NAMES - len(group["nodes"])]
        return group

    def add_failure(self, name: str, failure: NodeFailed) -> None:
        group = self.add("failed", failure.reason, [name], stderr=failure.stderr)
        if group["count"] == 1:
            group["attempts"], group["error_file"] = failure.attempts, failure.error_file
            group["stderr"] = without_passwords(failure.stderr)

    def ranked(self) -> list[NodeGroup]:
        """The most pressing first. Past the limit of rows, the rest of a state's causes make one group."""
        ranked: list[NodeGroup] = []
        for state in ("failed", "stopping", "held", "retrying", "queued", "ready", "waiting", "blocked"):
            groups = sorted(
                (each for each in self.by_cause.values() if each["state"] == state),
                key=lambda each: (each["reason"].startswith(_NO_LOT), -each["count"]),
            )
            ranked += groups[:_MOST_ROWS]
            if rest := groups[_MOST_ROWS:]:
                count = sum(group["count"] for group in rest)
                ranked.append(
                    NodeGroup(
                        state=rest[0]["state"], reason="other causes", count=count, nodes=rest[0]["nodes"]
                    )
                )
        return ranked


def _shared_cause(reason: str, name: str, stderr: str) -> str:
    """What like causes share. They differ in the node's name and in numbers, as when each node has files of its
    own. One exit code can have many causes, and then the first words of the last line of stderr tell them apart."""
    own_name = name.rpartition("/")[2]
    reason = reason.replace(own_name, "") if len(own_name) > 2 else reason
    last_line = stderr.rstrip().rpartition("\n")[2].replace(f"{own_name}:", "")
    return " ".join([_NUMBER.sub("", reason), *_PLAIN_WORD.findall(last_line)[:3]])


def without_manager(summary: RunSummary) -> RunSummary:
    return {**summary, "state": "dead", "seconds_left": None} if summary["exit_code"] is None else summary


def summarize(engine: Engine, started: RunStarted, backend: str, now: float) -> RunSummary:
    """Takes time in step with the nodes that are under way, held or failed, whatever the size of the DAG."""
    root, closed = engine.root, engine.closed
    assert root is not None
    dags = list(engine.dags.values()) or [root]
    groups = _Groups()
    running: list[Running] = []
    counts, *_ = (_count_nodes(dag, engine.paused, groups, running) for dag in dags)
    running.sort(key=lambda each: each["since"])
    throttles = [(dag, each) for dag in dags for each in dag.throttles.values() if each.used or each.waiting]
    resubmit = resubmit_of(started)
    if not root.settings.auto_rescue:
        resubmit["command"] += " -AutoRescue 1"  # or it would start over
    return RunSummary(
        file=root.dag.files[0],
        run_id=started.run_id,
        state=_state(engine, root),
        reason=without_passwords(
            closed.reason if closed else root.stop.reason if root.stop else HALTED * root.halted
        ),
        exit_code=closed.code if closed else None,
        rescue_file=(closed.rescue_file or None) if closed else None,
        resubmit=resubmit,
        backend=backend,
        started=started.time + engine.clock_steps,
        updated=closed.time if closed else now,
        seconds_left=None if closed else _seconds_left(engine, root, now),
        power_cut=engine.power_cut,
        total=root.nodes.size - len(root.services),
        counts=dict(+counts),
        groups=groups.ranked(),
        running=running[:_MOST_ROWS],
        unconfirmed=list(_unconfirmed(engine, now)),
        categories=[
            Category(name=dag.path + each.name, limit=each.limit, used=each.used, waiting=each.waiting)
            for dag, each in throttles[:_MOST_ROWS]
        ],
        jobs=list(islice(_job_counts(engine, dags), _MOST_ROWS)),
        left_out=root.count_left_out(),
        subdags=[
            SubDag(node=dag.path[:-1], total=dag.nodes.size, done=dag.count(DONE), failed=dag.count(FAILED))
            for dag in dags[1 : _MOST_ROWS + 1]
        ],
        allocations=[] if closed else _allocations(engine),
    )


def _job_counts(engine: Engine, dags: list[DagState]) -> Iterator[JobCounts]:
    for dag in dags:
        for node, (processes, total) in dag.succeeded_jobs.items():
            yield JobCounts(
                node=dag.path + dag.graph.names[node], total=total, succeeded=len(processes), unfinished=0
            )
    for cluster in engine.jobs.clusters.values():
        if (total := len(cluster.jobs)) > 1:
            name, left = cluster.node_name, cluster.unfinished
            yield JobCounts(
                node=name, total=total, succeeded=total - left - cluster.failures, unfinished=left
            )


def _allocations(engine: Engine) -> list[AllocationCounts]:
    live = [each for each in engine.allocations.values() if each.state != "over"]
    counts = []
    for backend in sorted({each.backend for each in live}):
        running = [each for each in live if each.backend == backend and each.state == "running"]
        reasons = [each.reason for each in live if each.backend == backend and each.state == "queued"]
        ids = {each.backend_id for each in running}
        packed = (
            job for job in engine.jobs.live.values() if job.backend_id in ids and job.backend == backend
        )
        counts.append(
            AllocationCounts(
                backend=backend,
                running=len(running),
                cpus=sum(each.cpus for each in running),
                cpus_used=sum((job.cluster.submitted.requests or (1,))[0] for job in packed),
                queued=len(reasons),
                reason=without_passwords(next(filter(None, reasons), "")),
            )
        )
    return counts


def _state(engine: Engine, root: DagState) -> RunState:
    if engine.closed:
        if not engine.closed.code:
            return "succeeded"
        return "stopped" if root.stop and root.stop.how != "aborted" else "failed"
    return "stopping" if root.stop else "paused" if engine.paused or root.halted else "running"


def _count_nodes(dag: DagState, paused: bool, groups: _Groups, running: list[Running]) -> Counter[StateName]:
    """Look at each node that is under way. The many others are known by their counts."""
    counts: Counter[StateName] = Counter()
    counts["done"], counts["failed"], counts["blocked"] = map(dag.count, (DONE, FAILED, FUTILE))
    unseen = {state: dag.count(state) for state in (WAITING, READY, PRE, POST)}
    in_category = {name: throttle.waiting for name, throttle in dag.throttles.items() if throttle.waiting}
    final = [dag.final] if dag.final is not None and dag.nodes.states[dag.final] == WAITING else []
    for node in {**dag.attempts, **dag.delayed, **dict.fromkeys([*dag.held_nodes, *final])}:
        state, status = dag.nodes.states[node], status_of(dag, node)
        if state in (DONE, FAILED, FUTILE) or node in dag.services:
            continue
        counts[status.state] += 1
        if state in unseen:
            unseen[state] -= 1
        if state == READY and (category := dag.specs[node].category) is not None:
            in_category[category] -= 1
        if status.state != "running":
            reason = PAUSED if paused and status.state in ("queued", "ready") else status.reason
            if status.state == "stopping":
                reason = "told to stop, and may still run"  # `unconfirmed` has the particulars
            group = groups.add(status.state, reason, [dag.path + dag.graph.names[node]])
            if status.since:
                group["until"] = min(status.since, group.get("until", status.since))
        elif node not in dag.inners:
            running.append(_running(dag, node, status))
    counts["waiting"] += unseen[WAITING]
    counts["ready"] += unseen[READY] + unseen[PRE] + unseen[POST]
    for name, failure in dag.all_failures():
        groups.add_failure(name, failure)
    for word, reason, count in _reasons_to_wait(dag, unseen, in_category):
        if count > 0:
            groups.add(word, PAUSED if paused and word == "ready" else reason, count=count)
    return counts


def _reasons_to_wait(
    dag: DagState, unseen: dict[int, int], in_category: dict[str, int]
) -> Iterable[tuple[StateName, str, int]]:
    for category, count in in_category.items():
        yield "ready", why_not_started(dag, category), count
    yield "ready", why_not_started(dag, None), unseen[READY] - sum(in_category.values())
    scripts_wait = "their scripts wait for their turn (-maxpre, -maxpost)"
    yield "ready", why_not_started(dag, None) if dag.halted or why_no_disk(dag) else scripts_wait, unseen[PRE]
    yield "ready", scripts_wait, unseen[POST]
    left_out = min(dag.count_left_out(), unseen[WAITING])
    yield "waiting", why_waiting(dag), unseen[WAITING] - left_out
    yield "waiting", LEFT_OUT, left_out
    if dag.failures:
        first, others = next(iter(dag.failures.values())).node, len(dag.failures) - 1
        reason = f"by {dag.path}{first}" + (f" or {others} other failed" if others else "")
        yield "blocked", reason, dag.count(FUTILE)


def _running(dag: DagState, node: int, status: NodeStatus) -> Running:
    cluster = live_cluster(dag, node)
    transfer = cluster is not None and dag.specs[node].kind is Kind.DATA
    progress = cluster.jobs[0].progress if cluster and transfer else None
    done, total = (progress.bytes_done, progress.bytes_total) if progress else (0, 0)
    name, detail = dag.path + dag.graph.names[node], without_passwords(status.reason)
    return Running(
        node=name, since=status.since, detail=detail, transfer=transfer, bytes_done=done, bytes_total=total
    )


def _unconfirmed(engine: Engine, now: float) -> Iterator[Unconfirmed]:
    for tag, job in engine.jobs.live.items():
        if order := order_for(job):
            yield Unconfirmed(
                node=job.cluster.node_name,
                tag=tag,
                order=order,
                since=engine.jobs.unconfirmed.get(job, now),
                backend=job.backend,
                backend_id=job.backend_id,
                host=host_of(job),
                reason=without_passwords(job.waiting_reason),
            )
    for tag, (dag, node, _, _) in engine.scripts.items():
        attempt = dag.attempts.get(node)
        if attempt and attempt.called_off and attempt.script_tag == tag:
            name, since = dag.path + dag.graph.names[node], dag.stop.time if dag.stop else now
            yield Unconfirmed(
                node=name, tag=tag, order="removal", since=since, backend=LOCAL, backend_id="", host="", reason=""
            )  # fmt: skip


def _seconds_left(engine: Engine, dag: DagState, now: float) -> float | None:
    """By the pace so far."""
    finished = dag.count(DONE, FAILED) - dag.done_at_start
    if finished <= 0 or not is_predictable(engine):
        return None
    left = max(dag.nodes.size - len(dag.services) - dag.count(DONE, FAILED, FUTILE) - dag.count_left_out(), 0)
    return max((now - dag.opened.time) * left / finished, seconds_until_delays_end(engine, now))
