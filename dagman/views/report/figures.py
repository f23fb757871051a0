"""The figures of a report, which are also its `--json`."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypedDict

from dagman.backend import HoldCode
from dagman.common.problems import DagmanError, InvalidInput, printable, without_passwords
from dagman.engine.facts import Fact, ManagerStarted, Throttled
from dagman.engine.state.nodes import DONE
from dagman.engine.status import status_of
from dagman.folder.layout import RunFolder, shown
from dagman.graph.analysis import last_chain
from dagman.graph.folding import Folded, fold, likeness
from dagman.graph.spec import Kind
from dagman.journal.accounts import AllocationUsage, Tally, Usage
from dagman.journal.attempts import AttemptHistory, Step
from dagman.journal.file import LastRun, all_runs
from dagman.journal.past_runs import latest_attempts
from dagman.journal.redaction import redacted, redacted_summary
from dagman.journal.summary import RunSummary
from dagman.loading.backends import Backends
from dagman.settings import STORK
from dagman.views.replayed import ReplayedRun, replay_for_view
from dagman.views.report.series import Stretch, binned, peak
from dagman.views.words import abridged, moment

_MOST_CATEGORIES = 12
_MOST_GROUPS = 60
_MEMORY_MARGIN = 1.25
_SHORTEST_SAMPLE = 1.0  # seconds: the share of CPUs that a shorter job used says nothing
_CPU_SLACK = 0.2
_SHORTEST_ID = 4
_MOST_RUNS_LISTED = 21


class NodeFigures(NamedTuple):
    name: str
    state: str
    reason: str
    box: int  # of the folded graph; for a node of a sub-DAG, that of the sub-DAG
    attempts: list[AttemptHistory]


@dataclass
class RunFigures:
    replayed: ReplayedRun
    summary: RunSummary
    folded: Folded
    nodes: list[NodeFigures]  # those of the DAG in their order, then those of its sub-DAGs
    critical_path: list[NodeFigures] = field(default_factory=list)
    throttled: list[Throttled] = field(default_factory=list)
    pool_cpus: int | None = None
    # By id, the earlier runs that made some of the results. Charts leave out the pauses between runs, so the times of
    # their attempts are later than the true ones by this much.
    shifts: dict[str, float] = field(default_factory=dict)
    earlier_seconds: float = 0  # how long those runs took

    @property
    def span(self) -> tuple[float, float]:
        return self.summary["started"] - self.earlier_seconds, max(
            self.replayed.now, self.summary["started"] + 1e-3
        )

    def jobs(self) -> Iterator[tuple[NodeFigures, Step]]:
        """Every start of a job or transfer."""
        for node in self.nodes:
            for attempt in node.attempts:
                yield from ((node, step) for step in attempt.steps if step.part == "job" and step.started)


class ThrottleFigures(TypedDict):
    name: str
    limit: list[float] | None  # by bin, like `in_use`
    in_use: list[float]
    peak: float


class Transfers(TypedDict):
    count: int
    bytes: int
    bytes_per_second: list[float]


class ResourceUse(TypedDict):
    """Of like nodes. Memory is in MiB, and what was used is the most of any job."""

    nodes: str
    jobs: int
    requested_cpus: int
    used_cpus: float | None
    suggested_cpus: int
    requested_memory_mib: int | None
    used_memory_mib: float
    suggested_memory_mib: int
    killed_for_memory: int


def gather(folder: RunFolder, only_run: str | None = None) -> RunFigures:
    """Each node's latest result. `only_run` is the number or id of one run, to have only what that one did."""
    attempts: defaultdict[str, list[AttemptHistory]] = defaultdict(list)
    throttled: list[Throttled] = []
    hosts: list[str] = []

    def note(fact: Fact) -> None:
        if type(fact) is Throttled:
            throttled.append(fact)
        elif type(fact) is ManagerStarted:
            hosts.append(fact.host)

    earlier = None if only_run is None else _earlier_run(folder, only_run)
    replayed = replay_for_view(folder, lambda attempt: attempts[attempt.node].append(attempt), note, earlier)
    summary = replayed.summary()
    inherited = _results_of_earlier_runs(replayed, attempts) if only_run is None else {}
    shifts, earlier_seconds = _close_gaps(inherited.values(), summary["started"])
    attempts.update(inherited)
    root = replayed.root
    statuses = [status_of(root, node) for node in range(root.nodes.size)]
    folded = fold(root.graph, [each.state for each in statuses])
    box_of = {node: number for number, box in enumerate(folded.boxes) for node in box.nodes}
    nodes = [
        NodeFigures(
            name, status.state, without_passwords(status.reason), box_of[node], attempts.pop(name, [])
        )
        for node, (name, status) in enumerate(zip(root.graph.names, statuses, strict=True))
    ]
    path = last_chain(
        root.graph, [(each.attempts[-1].ended or replayed.now) if each.attempts else 0 for each in nodes]
    )
    nodes += _inner_nodes(replayed, attempts, box_of)
    run = RunFigures(replayed, summary, folded, nodes, [nodes[node] for node in path], throttled)
    run.shifts, run.earlier_seconds = shifts, earlier_seconds
    if hosts[-1:] == [os.uname().nodename]:  # another machine's pool may be of any size
        with suppress(InvalidInput):
            backends = Backends(replayed.loader.options, replayed.loader.site, folder, "report")
            size = backends.get(backends.default).capacity()
            run.pool_cpus = size.cpus if size else None
    return run


def _earlier_run(folder: RunFolder, word: str) -> LastRun | None:
    """None for the latest."""
    runs = all_runs(folder.journal)
    by_number = [
        run for number, run in enumerate(runs, 1) if word in (str(number), str(number - len(runs) - 1))
    ]
    found = by_number or [
        run for run in runs if len(word) >= _SHORTEST_ID and run.started.run_id.startswith(word)
    ]
    if len(found) != 1:
        known = [f"  {n}  {run.started.run_id}  {moment(run.started.time)}" for n, run in enumerate(runs, 1)]
        message = printable(
            f'error: {shown(folder.dag_file)} has no run "{word}". Give the number or id of one of:'
        )
        raise DagmanError("\n".join([message, *abridged(known, _MOST_RUNS_LISTED)]))
    return None if found[0] is runs[-1] else found[0]


def _results_of_earlier_runs(
    replayed: ReplayedRun, attempts: dict[str, list[AttemptHistory]]
) -> dict[str, list[AttemptHistory]]:
    """For the nodes that are done and did no work in this run."""

    def is_inherited(name: str) -> bool:
        if any(attempt.steps for attempt in attempts.get(name, ())):
            return False
        inner = name
        # It lies in a sub-DAG that is not read, as it has succeeded.
        while not (place := replayed.find(inner)):
            if not (inner := inner.rpartition("/")[0]):
                return False
        dag, node = place
        return dag.nodes.states[node] == DONE and (inner == name or dag.specs[node].kind is Kind.SUBDAG)

    latest = latest_attempts(replayed.folder, replayed.run, is_inherited)
    return {name: own for name, own in latest.items() if own[-1].verdict == "done"}


def _close_gaps(inherited: Iterable[list[AttemptHistory]], start: float) -> tuple[dict[str, float], float]:
    """Move the attempts of earlier runs, so that each run ends as the next begins, and the last at `start`.
    Returns by how much each run has moved, and how long they are together."""
    by_run: defaultdict[tuple[float, str], list[AttemptHistory]] = defaultdict(list)
    for attempt in chain.from_iterable(inherited):
        by_run[attempt.run.time, attempt.run.run_id].append(attempt)
    shifts, end = {}, start
    for (_, run_id), own in sorted(by_run.items(), reverse=True):
        shift = shifts[run_id] = end - max(attempt.ended or attempt.began for attempt in own)
        for attempt in own:
            attempt.began, attempt.ended = attempt.began + shift, attempt.ended and attempt.ended + shift
            for step in attempt.steps:
                step.queued, step.started = step.queued + shift, step.started and step.started + shift
                step.ended = step.ended + shift if step.ended else attempt.ended
        end = min(attempt.began for attempt in own)
    return shifts, start - end


def _inner_nodes(
    replayed: ReplayedRun, attempts: dict[str, list[AttemptHistory]], box_of: dict[int, int]
) -> Iterator[NodeFigures]:
    known = {
        dag.path + name: status_of(dag, node)[:2]
        for dag in replayed.dags.values()
        if dag.parent
        for node, name in enumerate(dag.graph.names)
    }
    for name in dict.fromkeys([*known, *attempts]):
        own = attempts.get(name, [])
        ended = own and own[-1].verdict in ("done", "failed")
        state, reason = known.get(name) or ((own[-1].verdict, own[-1].reason) if ended else ("waiting", ""))
        outer = replayed.root.graph.index.get(name.partition("/")[0], -1)
        yield NodeFigures(name, state, without_passwords(reason), box_of.get(outer, -1), own)


def has_private_texts(run: RunFigures) -> bool:
    """Whether a report would quote what the journal keeps from other users."""
    reasons = [node.reason for node in run.nodes if node.attempts and node.state != "running"]
    reasons += (step.reason for node in run.nodes for attempt in node.attempts for step in attempt.steps)
    is_summary_public = redacted_summary(run.summary, run.replayed.folder.journal) == run.summary
    return not is_summary_public or any(redacted(reason) != reason for reason in reasons)


def figures_as_json(run: RunFigures) -> dict[str, Any]:
    return {
        "summary": run.summary,
        "critical_path": [node.name for node in run.critical_path],
        "throttles": throttles_of(run),
        "transfers": transfers_of(run),
        "resources": resource_use_of(run),
        "usage": usage_of(run),
        "allocations": allocations_of(run),
        "nodes": [row_of(run, node) for node in run.nodes],
    }


def row_of(run: RunFigures, node: NodeFigures) -> dict[str, Any]:
    """Times, host and use are those of its latest attempt."""
    last = node.attempts[-1] if node.attempts else None
    steps = [step for step in last.steps if step.started] if last else []
    jobs = [step for step in steps if step.part == "job"]
    now = run.replayed.now
    return {
        "node": node.name,
        "state": node.state,
        "reason": node.reason,
        "attempts": len(node.attempts),
        "run_id": last.run.run_id if last else None,
        "started": steps[0].started - run.shifts.get(last.run.run_id, 0) if last and steps else None,
        "seconds": round(max(step.ended or now for step in steps) - steps[0].started, 3) if steps else None,
        "host": jobs[-1].host if jobs else "",
        "cpu_seconds": sum(step.cpu_seconds for step in jobs),
        "peak_memory_kib": max((step.peak_memory_kib for step in jobs), default=0),
    }


def usage_of(run: RunFigures) -> list[Usage]:
    return _tally_of(run, (attempt for node in run.nodes for attempt in node.attempts)).rows()


def allocations_of(run: RunFigures) -> list[AllocationUsage]:
    """Those of the one run that is replayed, and not of earlier ones whose results are shown."""
    if not (allocations := run.replayed.engine.allocations.values()):
        return []
    own = (each for node in run.nodes for each in node.attempts if each.run.run_id == run.summary["run_id"])
    return _tally_of(run, own).allocation_rows(allocations, run.replayed.now)


def _tally_of(run: RunFigures, attempts: Iterable[AttemptHistory]) -> Tally:
    tally = Tally()
    for attempt in attempts:
        tally.add(attempt, run.replayed.now)
    return tally


def throttles_of(run: RunFigures) -> list[ThrottleFigures]:
    root, now = run.replayed.root, run.replayed.now
    submitted: list[Stretch] = []
    by_category: defaultdict[str, list[Stretch]] = defaultdict(list)
    for node, spec in zip(run.nodes, root.graph.specs, strict=False):
        for attempt in node.attempts:
            if steps := [step for step in attempt.steps if step.part in ("job", "subdag")]:
                submitted.append((steps[0].queued, max(step.ended or now for step in steps), 1))
                if spec.category is not None:
                    by_category[spec.category].append(submitted[-1])
    changes = [fact for fact in run.throttled if fact.dag == root.id]

    def throttle(
        name: str, stretches: list[Stretch], limits: list[tuple[float, int | None]]
    ) -> ThrottleFigures:
        known = [(since, limit) for since, limit in limits if limit is not None]
        ends = [since for since, _ in known[1:]] + [math.inf]
        limit = binned(
            ((since, end, each) for (since, each), end in zip(known, ends, strict=False)), *run.span
        )
        in_use = binned(stretches, *run.span)
        return ThrottleFigures(
            name=name, limit=limit if any(limit) else None, in_use=in_use, peak=peak(stretches)
        )

    cpus: list[Stretch] = [
        (step.started, step.ended or now, step.cpus) for _, step in run.jobs() if step.backend != STORK
    ]
    found = [throttle("CPUs in use", cpus, [(0, run.pool_cpus)])] if cpus else []
    if root.settings.max_jobs or any(fact.max_jobs for fact in changes):
        limits = [(0, root.settings.max_jobs), *((fact.time, fact.max_jobs) for fact in changes)]
        found.append(throttle("-maxjobs", submitted, limits))
    for name in sorted(by_category, key=lambda each: -len(by_category[each]))[:_MOST_CATEGORIES]:
        limits = [(0, root.dag.category_limits.get(name))]
        limits += ((fact.time, (fact.categories or {}).get(name)) for fact in changes)
        found.append(throttle(f"category {name}", by_category[name], limits))
    return found


def transfers_of(run: RunFigures) -> Transfers:
    """A transfer's bytes are spread evenly over its time: the journal keeps no samples."""
    steps = [step for _, step in run.jobs() if step.backend == STORK and step.bytes_moved]
    lengths = [max(step.seconds(run.replayed.now), 1e-3) for step in steps]
    rates = (
        (step.ended - length, step.ended, step.bytes_moved / length)
        for step, length in zip(steps, lengths, strict=True)
    )
    total = sum(step.bytes_moved for step in steps)
    return Transfers(count=len(steps), bytes=total, bytes_per_second=binned(rates, *run.span))


def resource_use_of(run: RunFigures) -> list[ResourceUse]:
    groups: defaultdict[str, list[tuple[str, Step]]] = defaultdict(list)
    boxes = run.folded.boxes
    for node, step in run.jobs():
        if step.peak_memory_kib:
            in_crowd = node.name in run.replayed.root.graph.index and len(boxes[node.box].nodes) > 1
            groups[boxes[node.box].label if in_crowd else likeness(node.name)].append((node.name, step))
    largest = sorted(groups.items(), key=lambda item: -sum(step.seconds(0) for _, step in item[1]))
    return [
        _resource_use(like if len({name for name, _ in jobs}) > 1 else jobs[0][0], [step for _, step in jobs])
        for like, jobs in largest[:_MOST_GROUPS]
    ]


def _resource_use(nodes: str, steps: list[Step]) -> ResourceUse:
    samples = [step for step in steps if step.cpu_seconds and step.seconds(0) >= _SHORTEST_SAMPLE]
    used_cpus = max((step.cpu_seconds / step.seconds(0) for step in samples), default=None)
    cpus = max(step.cpus for step in steps)
    used_memory_mib = max(step.peak_memory_kib for step in steps) / 1024
    killed = [step for step in steps if step.outcome == "stopped" and step.code == HoldCode.OUT_OF_RESOURCES]
    # A job that was killed never showed how much it needs.
    needed = max([used_memory_mib * _MEMORY_MARGIN, *(2 * step.memory_mib for step in killed)])
    unit = 32 if needed < 1024 else 256
    return ResourceUse(
        nodes=nodes,
        jobs=len(steps),
        requested_cpus=cpus,
        used_cpus=None if used_cpus is None else round(used_cpus, 2),
        suggested_cpus=cpus if used_cpus is None else max(math.ceil(used_cpus - _CPU_SLACK), 1),
        requested_memory_mib=max(step.memory_mib for step in steps) or None,
        used_memory_mib=round(used_memory_mib, 1),
        suggested_memory_mib=math.ceil(needed / unit) * unit,
        killed_for_memory=len(killed),
    )
