"""All that can be known to be wrong with a DAG without running it."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from dagman.backend import Launch
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.setting_places import place_of
from dagman.common.site import FILE_NAME
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder, shown
from dagman.graph.model import Dag
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.language.submit.clashes import sandbox_clashes
from dagman.language.submit.parts.amending import amendments_in
from dagman.language.submit.sources import MissingFile
from dagman.loading.backends import Backends
from dagman.loading.dags import LoadedDag, Loader, node_folder
from dagman.loading.jobs import Describer
from dagman.loading.missing_files import NeededFiles, may_be_preceded
from dagman.settings import LOCAL, Options

NODES_IN_FULL = 5000  # past these, each submit file is tried with one node's VARS
_JOBS_PER_NODE = 5000
_JOBS_LISTING_FOLDERS = 20  # of a node
_MOST_PROBLEMS = 200
_PREFLIGHT_FILES = 100
_LOCK_BYTES = 1000
_MISSPELLING_LIKENESS = 0.8  # "cpu" and "gpu" stay below it
_IF_WRITTEN_EARLIER = "That is fine if an earlier node or a PRE script writes it."
_IF_PRINTED = "The program that its submit file runs may mend this: dag check runs none."
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_DIGITS = re.compile(r"\d+")


class Checked(NamedTuple):
    dag: Dag | None  # None if it cannot be read
    problems: list[Problem]
    sampled: bool = False
    rules: Mapping[str, Sequence[str]] = {}  # what each rule did, with the nodes that it did it to


def check_dag(options: Options, folder: str) -> Checked:
    try:
        loader = Loader(options, folder)
        loader.runs_programs = False
        loaded = loader.root()
        checker = _Checker(loader)
    except InvalidInput as error:
        return Checked(None, list(error.problems))
    checker.check(loaded)
    rules = checker.rules_used() if "rules" in loader.site else {}
    is_sampled = len(loaded.dag.graph.names) > NODES_IN_FULL
    return Checked(loaded.dag, list(checker.problems.values()), is_sampled, rules)


def refuse_what_cannot_run(loader: Loader, loaded: LoadedDag) -> None:
    """A glance before a run, for bad settings, a rival DAGMan and containers that nothing here can start.

    Other faults fail only their own node.
    """
    checker = _Checker(loader)  # which checks the settings of the backends
    if faults := _faults_of_the_run(loader, loaded.dag):
        raise InvalidInput(*faults)
    if not loader.options.ignore_requirements:
        checker.refuse_containers(loaded)


def _faults_of_the_run(loader: Loader, dag: Dag) -> list[Problem]:
    return [*_unfinished_under_htcondor(loader.files[0]), *_misspelt_categories(loader, dag)]


def _unfinished_under_htcondor(dag_file: str) -> Iterator[Problem]:
    """condor_dagman's lock file holds the birthday of its process, which that of our stand-in does not."""
    lock = dag_file + ".lock"
    with suppress(OSError), open(lock, "rb") as file:
        if b"\nBDAY = " in file.read(_LOCK_BYTES):
            message = "HTCondor's DAGMan has not ended its run of this DAG, so jobs would run twice"
            hint = (
                "Remove it with that pool's condor_rm. It then writes a rescue file, from which a run here goes on. "
                "If it is gone for good, delete this file, and all that no rescue file has as DONE runs again."
            )
            yield Problem(message, Place(shown(lock)), hint)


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
                    place_of(tables, table),
                    f"Did you mean [categories.{key}]? If not, add that as an empty table.",
                )


class _Checker:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ids = count(1)
        self._backends = Backends(loader.options, loader.site, RunFolder(loader.files[0]), run_id="check")
        self._backends.check_settings()
        self._describer = Describer(loader, "check", self._note, run_programs=False)
        self._inner_files: set[str] = set()
        self._needed_files = NeededFiles()
        self._touched: dict[str, list[str]] = {}  # nodes, by what a rule did to their jobs
        self._attributes: set[str] = set()  # that some job has, if there are rules
        self._some_job: Job | None = None
        self.problems: dict[object, Problem] = {}

    def check(self, loaded: LoadedDag) -> None:
        for problem in _faults_of_the_run(self._loader, loaded.dag):
            self._note(problem)
        unchecked = [self._open(loaded)]
        while unchecked and len(self.problems) < _MOST_PROBLEMS:
            dag = unchecked.pop()
            for node in _sample(dag, NODES_IN_FULL):
                if len(self.problems) < _MOST_PROBLEMS and not dag.specs[node].done:
                    unchecked += self._check_node(dag, node)

    def rules_used(self) -> dict[str, list[str]]:
        """In the rules' order. Notes the likely cause of one that has touched no job."""
        from dagman.loading.rules import misspelt_attributes

        used: dict[str, list[str]] = {}
        for rule in self._describer.rules.rules:
            labels = [each.label for each in rule.amendments.values() if each.label in self._touched]
            used |= {label: self._touched[label] for label in labels} or {rule.title: []}
            if not labels and self._some_job:
                for problem in misspelt_attributes(rule, self._some_job, self._attributes):
                    self._note(problem)
        return used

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
                backend = self._backends.get(self._backends.queue_for(plain, spec.category).backend)
                without = backend.check(plain)
                plain.container = job.container
                if errors := [each for each in backend.check(plain) if not (each.warning or each in without)]:
                    raise InvalidInput(*(_at_node(each, dag, node) for each in errors))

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
                self._check_jobs(dag, node, self._jobs(dag, node))
            elif path and path not in self._inner_files:
                self._inner_files.add(path)
                yield self._open(self._loader.inner(dag, node), dag, dag.graph.names[node])
        except InvalidInput as error:
            for problem in error.problems:
                self._note(_at_node(problem, dag, node))

    def _jobs(self, dag: DagState, node: int) -> Sequence[Job]:
        """None where they depend on what is known only during the run."""
        files = self._describer.files
        try:
            jobs = self._describer.jobs(dag, node, 1)
        except InvalidInput as error:
            may_change = isinstance(error, MissingFile) or files.found_no_items
            if not (files.skipped_a_program or (may_change and _may_find_new_files(dag, node))):
                raise
            if isinstance(error, MissingFile):
                message = "this file is not there yet, so the jobs that come of it are not checked"
                self._note(Problem(message, error.problems[0].place, _IF_WRITTEN_EARLIER, warning=True))
            return []
        return [] if files.found_no_items and _may_find_new_files(dag, node) else jobs

    def _check_jobs(self, dag: DagState, node: int, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        name, category = dag.graph.names[node], dag.specs[node].category
        if "rules" in self._loader.site:
            self._note_rules(dag.path + name, jobs)
        is_guess = self._describer.files.skipped_a_program
        is_preceded = is_guess or _may_find_new_files(dag, node)
        for process, job in enumerate(jobs[:_JOBS_PER_NODE]):
            # Folders are not listed for each job of a run, where the sandbox finds this out as it is filled.
            lists_folders = job.transfer.sandbox and process < _JOBS_LISTING_FOLDERS
            if lists_folders and (clash := next(sandbox_clashes(job, list_folders=True), None)):
                self._note(Problem(clash.message, dag.graph.place(node), clash.hint))
                continue
            backend = self._backends.queue_for(job, category).backend
            for problem in self._backends.get(backend).check_launch(Launch("", job, name, category)):
                if is_guess and not problem.warning:
                    problem = problem._replace(hint=f"{problem.hint} {_IF_PRINTED}".lstrip(), warning=True)
                if (problem.message, problem.place) not in self.problems:
                    self._note(_at_node(problem, dag, node))
            self._check_files(dag, node, job, backend, is_preceded)
            if len(self.problems) >= _MOST_PROBLEMS:
                break

    def _check_files(self, dag: DagState, node: int, job: Job, backend: str, is_preceded: bool) -> None:
        for path, what, fault, hint, is_read_there in self._needed_files.faults(job, is_preceded=is_preceded):
            # A place outside the DAG's folder may be one that only another host has.
            is_doubtful = is_read_there and backend != LOCAL and not path.startswith(dag.dag.folder + os.sep)
            message = f'{what} {shown(path)} of the node "{dag.graph.names[node]}" {fault}'
            if is_doubtful:
                message, hint = f"{message} on this machine", f"That is fine if the job's host has it. {hint}"
            self.problems.setdefault(path, Problem(message, dag.graph.place(node), hint, warning=is_doubtful))

    def _note_rules(self, node: str, jobs: Sequence[Job]) -> None:
        self._some_job = jobs[0]
        self._attributes.update(jobs[0].attributes)
        for label in amendments_in(jobs):
            self._touched.setdefault(label, []).append(node)

    def _is_there(self, dag: DagState, node: int, what: str, path: str) -> bool:
        if os.path.exists(path):
            return True
        if path not in self.problems:
            may_come = _may_find_new_files(dag, node) if what == "file" else may_be_preceded(dag, node)
            hint = _IF_WRITTEN_EARLIER if may_come else "Check the name and DIR."
            message = f'the {what} {shown(path)} of the node "{dag.graph.names[node]}" does not exist'
            self.problems[path] = Problem(message, dag.graph.place(node), hint, warning=may_come)
        return False

    def _note(self, problem: Problem) -> None:
        # What is wrong with a submit file is said once, not for each node that uses it.
        in_dag_file = problem.place is not None and problem.place.file.endswith(
            os.path.basename(self._loader.files[0])
        )
        self.problems.setdefault((problem.message, None if in_dag_file else problem.place), problem)


def _at_node(problem: Problem, dag: DagState, node: int) -> Problem:
    return problem._replace(place=problem.place or dag.graph.place(node))


def _may_find_new_files(dag: DagState, node: int) -> bool:
    return bool(dag.specs[node].pre) or may_be_preceded(dag, node)


def _sample(dag: DagState, in_full: int) -> list[int]:
    """The first nodes, and one for each further file."""
    sources = dag.graph.sources
    one_of_each = dict(zip(reversed(sources), range(len(sources) - 1, -1, -1), strict=True))
    return sorted({*range(min(in_full, len(sources))), *one_of_each.values()})
