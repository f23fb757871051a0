"""All that can be known to be wrong with a DAG without running it."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from dagman.common.problems import InvalidInput, Problem
from dagman.common.site import FILE_NAME
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder, shown
from dagman.graph.model import Dag
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.language.submit.clashes import sandbox_clashes
from dagman.loading.backends import Backends
from dagman.loading.dags import LoadedDag, Loader, node_folder
from dagman.loading.jobs import Describer
from dagman.settings import LOCAL, Options

NODES_IN_FULL = 5000  # past these, each submit file is tried with one node's VARS
_JOBS_PER_NODE = 20
_MOST_PROBLEMS = 200
_PREFLIGHT_FILES = 100
_MISSPELLING_LIKENESS = 0.8  # "cpu" and "gpu" stay below it
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_DIGITS = re.compile(r"\d+")


class Checked(NamedTuple):
    dag: Dag | None  # None if it cannot be read
    problems: list[Problem]
    sampled: bool = False


def check_dag(options: Options, folder: str) -> Checked:
    try:
        loader = Loader(options, folder)
        loaded = loader.root()
        checker = _Checker(loader)
    except InvalidInput as error:
        return Checked(None, list(error.problems))
    checker.check(loaded)
    return Checked(loaded.dag, list(checker.problems.values()), len(loaded.dag.graph.names) > NODES_IN_FULL)


def refuse_what_cannot_run(loader: Loader, loaded: LoadedDag) -> None:
    """A glance before a run, for bad settings and containers that nothing here can start.

    Other faults fail only their own node.
    """
    checker = _Checker(loader)  # which checks the settings of the backends
    if misspelt := list(_misspelt_categories(loader, loaded.dag)):
        raise InvalidInput(*misspelt)
    if not loader.options.ignore_requirements:
        checker.refuse_containers(loaded)


def _misspelt_categories(loader: Loader, dag: Dag) -> Iterator[Problem]:
    """One dagman.toml serves many DAGs, so a table may well be for a category that this one lacks.
    It is a fault only if it all but names one that has no table, and would send that to another backend."""
    if not (tables := loader.site.get("categories")):
        return
    from difflib import get_close_matches

    used = {spec.category for spec in dag.graph.specs if spec.category}
    without_table = {name.lower(): name for name in used - tables.keys()}
    usual = loader.options.backend or loader.site.get("backend") or LOCAL
    for table in sorted(tables.keys() - used):
        if tables[table].get("backend", usual) == usual:
            continue
        for guess in get_close_matches(table.lower(), without_table, n=1, cutoff=_MISSPELLING_LIKENESS):
            name = without_table[guess]
            if _DIGITS.sub("", name) != _DIGITS.sub("", table):
                key = name if _BARE_KEY.fullmatch(name) else json.dumps(name)
                yield Problem(
                    f'[categories.{table}] in {FILE_NAME} is for no category of this DAG, which has "{name}"',
                    hint=f"Did you mean [categories.{key}]? If not, add that as an empty table.",
                )


class _Checker:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ids = count(1)
        self._backends = Backends(loader.options, loader.site, RunFolder(loader.files[0]), run_id="check")
        self._backends.check_settings()
        self._describer = Describer(loader, "check", self._note, run_programs=False)
        self._inner_files: set[str] = set()
        self.problems: dict[object, Problem] = {}

    def check(self, loaded: LoadedDag) -> None:
        for problem in _misspelt_categories(self._loader, loaded.dag):
            self._note(problem)
        unchecked = [self._open(loaded)]
        while unchecked and len(self.problems) < _MOST_PROBLEMS:
            dag = unchecked.pop()
            for node in _sample(dag, NODES_IN_FULL):
                if len(self.problems) < _MOST_PROBLEMS and not dag.specs[node].done:
                    unchecked += self._check_node(dag, node)

    def refuse_containers(self, loaded: LoadedDag) -> None:
        dag = self._open(loaded)
        for node in _sample(dag, 0)[:_PREFLIGHT_FILES]:
            spec = dag.specs[node]
            if spec.kind is not Kind.JOB or spec.noop or spec.done:
                continue
            try:
                job = self._describer.jobs(dag, node, 1)[0]
            except InvalidInput:
                continue
            if job.container:
                plain = Job(job.executable, (), job.folder, universe=job.universe, backend=job.backend)
                without = self._problems_of(dag, node, plain)
                plain.container = job.container
                problems = self._problems_of(dag, node, plain)
                if errors := [each for each in problems if not each.warning and each not in without]:
                    raise InvalidInput(*errors)

    def _open(self, loaded: LoadedDag, outer: DagState | None = None, node: str = "") -> DagState:
        for warning in loaded.dag.warnings:
            self._note(warning)
        return self._loader.unopened(loaded, outer, node, next(self._ids))

    def _check_node(self, dag: DagState, node: int) -> Iterator[DagState]:
        """Yields its sub-DAG, if it has one that is new to us."""
        spec, source, folder = dag.specs[node], dag.graph.sources[node], node_folder(dag, node)
        for script in filter(None, (spec.pre, spec.post, spec.hold)):
            program = os.path.join(folder, script.program)
            if self._is_there(dag, node, "script", program) and not os.access(program, os.X_OK):
                message = f"the script {shown(program)} is not executable"
                self._note(Problem(message, dag.graph.place(node), f"Run: chmod +x {shown(program)}"))
        path = os.path.join(folder, source) if isinstance(source, str) else None
        if spec.noop or (path and not self._is_there(dag, node, "file", path)):
            return
        try:
            if spec.kind is not Kind.SUBDAG:
                self._check_jobs(dag, node, self._describer.jobs(dag, node, 1))
            elif path and path not in self._inner_files:
                self._inner_files.add(path)
                yield self._open(self._loader.inner(dag, node), dag, dag.graph.names[node])
        except InvalidInput as error:
            for problem in error.problems:
                self._note(problem)

    def _check_jobs(self, dag: DagState, node: int, jobs: Sequence[Job]) -> None:
        for job in jobs[:_JOBS_PER_NODE]:
            # Folders are not listed for each job of a run, where the sandbox finds this out as it is filled.
            if job.transfer.sandbox and (clash := next(sandbox_clashes(job, list_folders=True), None)):
                self._note(Problem(clash.message, dag.graph.place(node), clash.hint))
                continue
            for problem in self._problems_of(dag, node, job):
                self._note(problem)

    def _problems_of(self, dag: DagState, node: int, job: Job) -> Iterable[Problem]:
        backend = self._backends.get(self._backends.queue_for(job, dag.specs[node].category).backend)
        problems = [each for each in backend.check(job) if (each.message, each.place) not in self.problems]
        return [each._replace(place=each.place or dag.graph.place(node)) for each in problems]

    def _is_there(self, dag: DagState, node: int, what: str, path: str) -> bool:
        if os.path.exists(path):
            return True
        if path not in self.problems:
            may_come = bool(
                dag.graph.parent_counts[node] or dag.parent or (what == "file" and dag.specs[node].pre)
            )
            hint = (
                "That is fine if an earlier node or a PRE script writes it."
                if may_come
                else "Check the name and DIR."
            )
            message = f'the {what} {shown(path)} of the node "{dag.graph.names[node]}" does not exist'
            self.problems[path] = Problem(message, dag.graph.place(node), hint, warning=may_come)
        return False

    def _note(self, problem: Problem) -> None:
        # What is wrong with a submit file is said once, not for each node that uses it.
        in_dag_file = problem.place is not None and problem.place.file.endswith(
            os.path.basename(self._loader.files[0])
        )
        self.problems.setdefault((problem.message, None if in_dag_file else problem.place), problem)


def _sample(dag: DagState, in_full: int) -> list[int]:
    """The first nodes, and one for each further file."""
    sources = dag.graph.sources
    one_of_each = dict(zip(reversed(sources), range(len(sources) - 1, -1, -1), strict=True))
    return sorted({*range(min(in_full, len(sources))), *one_of_each.values()})
