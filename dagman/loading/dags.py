"""Reading a DAG or sub-DAG, with its settings and environment."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import Site, read_site, unread_settings
from dagman.engine.engine import Engine
from dagman.engine.facts import DagOpened
from dagman.engine.macros import check_script_macros
from dagman.engine.state.dag import Agenda, DagState, JobTable
from dagman.folder.layout import RunFolder
from dagman.graph.model import Dag
from dagman.language.dag import read_dag
from dagman.loading.config import resolve_settings
from dagman.loading.environment import manager_environment
from dagman.loading.root_files import read_root
from dagman.settings import Options, Settings

if TYPE_CHECKING:
    from dagman.journal.durations import Durations

MAX_SUBDAG_DEPTH = 100


class LoadedDag(NamedTuple):
    dag: Dag
    settings: Settings
    environment: Mapping[str, str]  # what scripts get, and what getenv and $ENV see
    work_behind: Sequence[int] | None  # by node, under critical-path order


class Loader:
    runs_programs = True  # such as the one that lists the jobs of a lone submit file

    def __init__(self, options: Options, folder: str) -> None:
        self.options = options
        self.folder = folder
        self.files = tuple(os.path.normpath(os.path.join(folder, file)) for file in options.files)
        self.site: Site = read_site(os.path.dirname(self.files[0]))
        self.environments: dict[int, Mapping[str, str]] = {}  # of the open DAGs, by id
        self._spare_ids = count(-1, -1)

    def read(self, files: Sequence[str], folder: str) -> Dag:
        return read_dag(files, folder, use_dag_dir=self.options.use_dag_dir)

    def read_root(self, files: Sequence[str]) -> Dag:
        options = self.options
        return read_root(
            files,
            self.folder,
            use_dag_dir=options.use_dag_dir,
            macros=options.job_commands,
            run_programs=self.runs_programs,
        )

    def root(self) -> LoadedDag:
        dag = self.read_root(self.options.files)
        dag.warnings += unread_settings(os.path.dirname(self.files[0]), self.folder)
        settings = resolve_settings(dag, self.options, self.site, os.environ)
        return self._finish(dag, settings, manager_environment(dag, self.options, os.environ, {}))

    def inner(self, parent: DagState, node: int) -> LoadedDag:
        if parent.depth >= MAX_SUBDAG_DEPTH:
            message = f"sub-DAGs are nested more than {MAX_SUBDAG_DEPTH} deep"
            raise InvalidInput(Problem(message, Place(parent.dag.files[0]), "Does this DAG run itself?"))
        file = parent.graph.sources[node]
        assert isinstance(file, str)
        dag = self.read([file], node_folder(parent, node))
        settings = resolve_settings(dag, self.options, self.site, os.environ, parent=parent.settings)
        settings = settings._replace(priority=parent.priority(node))
        environment = manager_environment(dag, self.options, os.environ, self.environments[parent.id])
        return self._finish(dag, settings, environment, (parent, node))

    def unopened(
        self, loaded: LoadedDag, outer: DagState | None = None, node: str = "", number: int = 0
    ) -> DagState:
        """A state that no engine drives, so that the DAG's nodes can be described. `number` is its id."""
        dag, agenda = loaded.dag, Agenda()
        opened = DagOpened(
            0, number or next(self._spare_ids), dag.files, dag.folder, 0, outer.id if outer else 0, node
        )
        self.environments[opened.dag] = loaded.environment
        return DagState(opened, dag, loaded.settings, outer, JobTable(agenda), agenda)

    def load_into(self, engine: Engine, opened: DagOpened, loaded: LoadedDag) -> DagState:
        self.environments[opened.dag] = loaded.environment
        return engine.load(opened, loaded.dag, loaded.settings, loaded.work_behind)

    @cached_property
    def durations(self) -> "Durations":
        from dagman.journal.past_runs import all_durations

        return all_durations(RunFolder(self.files[0]))

    def work_behind(self, dag: Dag, outer_node: tuple[DagState, int] | None) -> Sequence[int] | None:
        """What waits for a sub-DAG's node waits for every node in it."""
        if outer_node is None:
            return self.durations.ranks(dag.graph, "", 0)
        parent, node = outer_node
        ranks = parent.work_behind
        later = max((ranks[child] for child in parent.graph.successors(node)), default=0) if ranks else 0
        return self.durations.ranks(dag.graph, f"{parent.path}{parent.graph.names[node]}/", later)

    def _finish(
        self,
        dag: Dag,
        settings: Settings,
        environment: Mapping[str, str],
        outer_node: tuple[DagState, int] | None = None,
    ) -> LoadedDag:
        problems = list(check_script_macros(dag.graph, strict=settings.strictness > 0))
        if any(not problem.warning for problem in problems):
            raise InvalidInput(*problems)
        dag.warnings += problems
        work = self.work_behind(dag, outer_node) if settings.order == "critical-path" else None
        return LoadedDag(dag, settings, environment, work)


def node_folder(dag: DagState, node: int) -> str:
    folder = dag.specs[node].folder
    return os.path.normpath(os.path.join(dag.dag.folder, folder)) if folder else dag.dag.folder
