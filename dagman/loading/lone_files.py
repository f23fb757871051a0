"""`dag submit job.sub`: a submit file as a DAG with no edges, and a node for each job."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.model import Dag, Graph
from dagman.graph.spec import Inline, NodeSpec, Variable
from dagman.language.submit import NodeContext
from dagman.language.submit.lone import Clusters, QueuedJobs, read_clusters
from dagman.language.submit.sources import read_text
from dagman.language.submit.syntax import Assignment, Description

_NOT_IN_A_NAME = re.compile(r"[^\w.-]|^-")
_LONGEST_NAME = 100
_MOST_WARNINGS = 200


class _LoneJob(NamedTuple):
    queued: QueuedJobs
    cluster: int  # 0 for the file's first
    process: int
    row: int  # its place among the chosen ones
    step: int


def read_lone_file(file: str, folder: str, macros: Mapping[str, str], *, run_programs: bool) -> Dag:
    """What all its jobs have in common becomes one inline description, and the rest their VARS."""
    path = os.path.normpath(os.path.join(folder, file))
    warnings: dict[str, Problem] = {}

    def warn(problem: Problem) -> None:
        warnings.setdefault(problem.message, problem)

    first = [Assignment(name, text, Place("the command line")) for name, text in macros.items()]
    context = NodeContext(folder, 0, {}, {}, lambda _: None, os.environ, "")
    description = Description(read_text(path, None), file)
    clusters = read_clusters(description, file, context, warn, first=first, run_programs=run_programs)
    if not (jobs := list(_jobs(clusters))):
        hint = "Its list is empty, or no file matches its pattern."
        raise InvalidInput(Problem("this submit file queues no job", Place(file), hint))
    shared = _shared_assignments(clusters, file)

    def variables(node: int) -> list[Variable]:
        return _variables(jobs[node], shared)

    graph = Graph(variables, lambda node: [f"{name}={value!r}" for name, value, _ in variables(node)])
    graph.names = _names(jobs)
    graph.index = {name: node for node, name in enumerate(graph.names)}
    graph.specs, graph.sources = [NodeSpec()] * len(jobs), [_inline(shared, file)] * len(jobs)
    graph.files = [(0, file)]
    graph.lines.extend(job.queued.place.line for job in jobs)
    dag = Dag((path,), folder, graph, env_get=["*"], warnings=[*islice(warnings.values(), _MOST_WARNINGS)])
    dag.job_ids = [(job.cluster, job.process) for job in jobs]
    return dag


def _jobs(clusters: Clusters) -> Iterator[_LoneJob]:
    for number, cluster in enumerate(clusters):
        each_job = (
            (queued, row, step)
            for queued in cluster
            for row in range(len(queued.items.rows))
            for step in range(queued.items.repeats)
        )
        for process, (queued, row, step) in enumerate(each_job):
            yield _LoneJob(queued, number, process, row, step)


def _names(jobs: Sequence[_LoneJob]) -> list[str]:
    """No name depends on a later job. So a list may grow between two submits, and its finished jobs stay done."""

    def by_item(job: _LoneJob, fields: int | None) -> str:
        items = job.queued.items
        text = "_".join(items.rows[job.row][1].fields[:fields])
        name = _NOT_IN_A_NAME.sub("_", text[-_LONGEST_NAME:])
        return f"{name}.{job.step}" if name and items.repeats > 1 else name

    uses: dict[str, int] = {}  # by name, in the order of the jobs: how many have wanted it
    for number, job in enumerate(jobs):
        if (name := by_item(job, 1) or str(number)) in uses:
            name = wanted = by_item(job, None) or name
            while name in uses:
                uses[wanted] += 1
                name = f"{wanted}-{uses[wanted]}"
        uses[name] = 1
    return list(uses)


def _shared_assignments(clusters: Clusters, file: str) -> dict[str, Assignment]:
    """By name: those that count at every `queue`, and that stand on one line of the file itself."""
    every_queue = [queued for cluster in clusters for queued in cluster]
    counts = Counter(assignment for queued in every_queue for assignment in queued.assignments)
    return {
        each.name: each
        for each, count in counts.items()
        if count == len(every_queue) and each.place.file == file and _fits_on_a_line(each.text)
    }


def _fits_on_a_line(text: str) -> bool:
    return "\n" not in text and not text.endswith("\\") and text == text.strip()


def _inline(shared: Mapping[str, Assignment], file: str) -> Inline:
    """Each on its own line, so that messages point into the user's file."""
    lines = {each.place.line: f"{name} = {each.text}" for name, each in shared.items()}
    text = "".join(f"{lines.get(number, '')}\n" for number in range(1, max(lines, default=0) + 1))
    return Inline(f"{text}queue\n", file, 1)


def _variables(job: _LoneJob, shared: Mapping[str, Assignment]) -> list[Variable]:
    assignments, items, _ = job.queued
    index, row = items.rows[job.row]
    numbers = {
        **dict.fromkeys(("process", "procid"), str(job.process)),
        **dict.fromkeys(("itemindex", "row"), str(index)),
        "step": str(job.step),
        "jobid": f"$(ClusterId).{job.process}",
    }
    return [
        *(Variable(name, text, append=False) for name, text in numbers.items()),
        *(Variable(name, text, append=False) for name, text, _ in assignments if name not in shared),
        *(Variable(name, text, append=True) for name, text in items.variables(row).items()),
    ]
