"""How long nodes took before, for forecasts and for critical-path order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from dagman.graph.analysis import work_behind
from dagman.graph.folding import likeness
from dagman.graph.model import Graph
from dagman.journal.attempts import AttemptHistory

_TICKS_PER_SECOND = 100  # the engine ranks by whole numbers


class Timing(NamedTuple):
    """In seconds."""

    pre: float
    jobs: tuple[float, ...]  # by process; never empty
    post: float
    peak_memory_mib: int = 0  # of its jobs; 0 if it is not known

    @property
    def total(self) -> float:
        return self.pre + max(self.jobs) + self.post


_UNKNOWN = Timing(0, (1,), 0)  # where nothing is known, all take equally long


class Durations:
    """A node takes as long as its latest success; failing that, as like nodes took, or as all did."""

    def __init__(self, attempts: Iterable[AttemptHistory] = ()) -> None:
        self.seen: dict[str, Timing] = {}
        self.latency: dict[str, float] = {}  # by backend: the least time from submit to start
        for attempt in attempts:
            self.add(attempt)

    def add(self, attempt: AttemptHistory) -> None:
        if attempt.verdict != "done" or not attempt.steps:
            return
        scripts, jobs = {"pre": 0.0, "post": 0.0, "hold": 0.0}, {}
        for step in attempt.steps:
            if step.part in scripts:
                scripts[step.part] = step.seconds(attempt.ended)
            elif step.started:
                jobs[step.process] = step.seconds(attempt.ended)
                wait = max(step.started - step.queued, 0)
                self.latency[step.backend] = min(wait, self.latency.get(step.backend, wait))
        peak_kib = max((step.peak_memory_kib for step in attempt.steps if step.part == "job"), default=0)
        by_process = tuple(jobs[process] for process in sorted(jobs)) or (0,)
        self.seen[attempt.node] = Timing(scripts["pre"], by_process, scripts["post"], -(-peak_kib // 1024))

    def of(self, name: str) -> Timing:
        if not self.seen:
            return _UNKNOWN
        return self.seen.get(name) or self._of_like.get(likeness(name)) or self._of_all

    def of_job(self, name: str, process: int) -> float | None:
        """By its own node or like ones alone, since a guess from other nodes may be far off."""
        timing = (self.seen.get(name) or self._of_like.get(likeness(name))) if self.seen else None
        return timing.jobs[process % len(timing.jobs)] if timing else None

    def peak_memory_mib(self, name: str) -> int | None:
        """The most that a job of this node or a like one used, since a node's input may differ from run to run."""
        like = self._of_like.get(likeness(name)) if self.seen else None
        return (like.peak_memory_mib or None) if like else None

    def ranks(self, graph: Graph, path: str, later: int) -> list[int]:
        """By node, the work behind it. `later` is the work behind the whole of this sub-DAG."""
        costs = [
            0 if spec.noop else max(round(self.of(path + name).total * _TICKS_PER_SECOND), 1)
            for name, spec in zip(graph.names, graph.specs, strict=True)
        ]
        return [later + int(work) for work in work_behind(graph, costs)]

    @cached_property
    def _of_like(self) -> dict[str, Timing]:
        groups = defaultdict(list)
        for name, timing in self.seen.items():
            groups[likeness(name)].append(timing)
        return {like: _mean(timings) for like, timings in groups.items()}

    @cached_property
    def _of_all(self) -> Timing:
        return _mean(list(self.seen.values()))


def _mean(timings: list[Timing]) -> Timing:
    pres, jobs, posts, peaks = zip(*timings, strict=True)
    return Timing(_average(pres), (_average([*map(_average, jobs)]),), _average(posts), max(peaks))


def _average(seconds: Sequence[float]) -> float:
    """Importing `statistics` would add a fiftieth to the start of every run but the first."""
    return sum(seconds) / len(seconds)
