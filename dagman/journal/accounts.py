"""What a run cost, folded from its part of the journal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired, TypedDict

from dagman.backend import AllocationChanged
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.journal.attempts import AttemptHistory, Step, attempts_in
from dagman.settings import STORK


class Usage(TypedDict):
    """Core seconds are the time that a job ran times the CPUs that it asked for. Transfers and scripts have none."""

    category: str
    backend: str
    starts: int
    useful_core_seconds: float
    failed_core_seconds: float  # by the job's own fault
    lost_core_seconds: float  # to suspensions, and since the last checkpoint to evictions and lost hosts
    cancelled_core_seconds: float
    cpu_seconds: float
    bytes_moved: int


class AllocationUsage(TypedDict):
    """Of one backend's allocations that have run. The core seconds include those of the packed jobs."""

    backend: str
    allocations: int
    core_seconds: float
    idle_core_seconds: float


class RunAccount(TypedDict):
    run_id: str
    file: str
    host: str
    started: float
    updated: float
    state: str
    exit_code: int | None
    nodes: int
    done: int
    failed: int
    usage: list[Usage]
    allocations: NotRequired[list[AllocationUsage]]


Share = Literal["useful_core_seconds", "failed_core_seconds", "lost_core_seconds", "cancelled_core_seconds"]
SHARES: tuple[Share, ...] = (
    "useful_core_seconds",
    "failed_core_seconds",
    "lost_core_seconds",
    "cancelled_core_seconds",
)


def account_of(run: Iterable[Fact]) -> RunAccount:
    """Of one run's facts. If they do not tell of its end, its state is "running"."""
    account = RunAccount(
        run_id="", file="", host="", started=0, updated=0, state="running", exit_code=None,
        nodes=0, done=0, failed=0, usage=[],
    )  # fmt: skip
    tally = Tally()
    allocations: dict[tuple[str, str], AllocationChanged] = {}
    for attempt in attempts_in(_noting(run, account, allocations)):
        tally.add(attempt, account["updated"])
    account["usage"] = tally.rows()
    if rows := tally.allocation_rows(allocations.values(), account["updated"]):
        account["allocations"] = rows
    return account


def _noting(
    run: Iterable[Fact], account: RunAccount, allocations: dict[tuple[str, str], AllocationChanged]
) -> Iterator[Fact]:
    root, stopped = 0, False
    verdicts: dict[str, bool] = {}
    for fact in run:
        if type(fact) is facts.ClockStepped:
            account["started"] += fact.seconds
            account["updated"] += fact.seconds
        if account["exit_code"] is None:
            account["updated"] = max(account["updated"], fact.time)
        if isinstance(fact, facts.NodeDone | facts.NodeFailed):
            if fact.dag == root:
                verdicts[fact.node] = isinstance(fact, facts.NodeDone)
        elif type(fact) is AllocationChanged:
            allocations[fact.backend, fact.name] = fact
        elif type(fact) is facts.RunStarted:
            account["run_id"], account["started"] = fact.run_id, fact.time
        elif type(fact) is facts.ManagerStarted:
            account["host"] = fact.host
        elif type(fact) is facts.DagOpened and not fact.parent:
            root, account["file"], account["nodes"] = fact.dag, fact.files[0], fact.nodes
            verdicts = dict.fromkeys(fact.done, True)
        elif type(fact) is facts.DagReloaded and fact.dag == root:
            account["nodes"] = fact.size
        elif type(fact) is facts.DagStopping and fact.dag == root:
            stopped = fact.how != "aborted"
        elif type(fact) is facts.DagClosed and fact.dag == root:
            account["exit_code"] = fact.code
            account["state"] = "succeeded" if not fact.code else "stopped" if stopped else "failed"
        yield fact
    account["done"] = sum(verdicts.values())
    account["failed"] = len(verdicts) - account["done"]


class Tally:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Usage] = {}
        self._packed_core_seconds: dict[str, float] = defaultdict(float)  # by backend

    def add(self, attempt: AttemptHistory, now: float) -> None:
        for step in attempt.steps:
            if step.part == "job" and step.started and attempt.submitted:
                row = self._row(attempt.submitted.category, step.backend)
                row["starts"] += 1
                row["cpu_seconds"] += step.cpu_seconds
                row["bytes_moved"] += step.bytes_moved
                if step.backend != STORK:
                    saved = _saved_seconds(attempt, step, now)
                    row[_share_by_verdict(attempt)] += saved * step.cpus
                    row[_share_of(attempt, step)] += (step.seconds(now) - saved) * step.cpus
                    row["lost_core_seconds"] += step.seconds_suspended(now) * step.cpus
                if step.packed:
                    self._packed_core_seconds[step.backend] += step.seconds(now) * step.cpus

    def rows(self) -> list[Usage]:
        return [self._rows[key] for key in sorted(self._rows)]

    def allocation_rows(self, allocations: Iterable[AllocationChanged], now: float) -> list[AllocationUsage]:
        """One whose end is not known counts until `now`."""
        spent = defaultdict(list)
        for each in allocations:
            if each.began:
                spent[each.backend].append(max((each.ended or now) - each.began, 0) * each.cpus)
        return [
            AllocationUsage(
                backend=backend,
                allocations=len(seconds),
                core_seconds=sum(seconds),
                idle_core_seconds=max(sum(seconds) - self._packed_core_seconds[backend], 0),
            )
            for backend, seconds in sorted(spent.items())
        ]

    def _row(self, category: str, backend: str) -> Usage:
        if (category, backend) not in self._rows:
            self._rows[category, backend] = Usage(
                category=category, backend=backend, starts=0, useful_core_seconds=0, failed_core_seconds=0,
                lost_core_seconds=0, cancelled_core_seconds=0, cpu_seconds=0, bytes_moved=0,
            )  # fmt: skip
        return self._rows[category, backend]


def _share_of(attempt: AttemptHistory, step: Step) -> Share:
    if step.outcome in ("evicted", "lost"):
        return "lost_core_seconds"
    if step.outcome == "cancelled":
        return "cancelled_core_seconds"
    return "failed_core_seconds" if step.outcome in ("failed", "stopped") else _share_by_verdict(attempt)


def _share_by_verdict(attempt: AttemptHistory) -> Share:
    return "failed_core_seconds" if attempt.verdict in ("failed", "retried") else "useful_core_seconds"


def _saved_seconds(attempt: AttemptHistory, step: Step, now: float) -> float:
    """The part of an interrupted launch that the next one did not have to do again."""
    was_released = step.outcome in ("stopped", "cancelled") and attempt.verdict == "done"
    if step.checkpointed and (was_released or step.outcome in ("evicted", "lost")):
        return min(max(step.checkpointed - step.started, 0), step.seconds(now))
    return 0
