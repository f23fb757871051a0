"""The DAG of the latest run, as that run read it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from dagman.common.problems import DagmanError, InvalidInput, did_you_mean, printable
from dagman.engine.facts import NodeFact
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder, shown
from dagman.graph.model import Dag, Graph
from dagman.graph.spec import Kind, NodeSpec
from dagman.journal.file import LastRun, survey
from dagman.loading.config import resolve_settings
from dagman.loading.dags import LoadedDag, Loader
from dagman.loading.environment import manager_environment
from dagman.recovery.replay import facts_of, loader_for
from dagman.settings import Settings

_MOST_GUESSES = 10_000


class Rereader(Loader):
    """Reads the DAG as the run did, whatever has become of its files."""

    runs_programs = False

    def __init__(self, folder: RunFolder, run: LastRun | None = None) -> None:
        run = run or survey(folder.journal).last_run
        if run is None:
            raise DagmanError(printable(f"error: no run of {shown(folder.dag_file)} has begun yet."))
        super().__init__(loader_for(run).options, run.started.folder)
        self._run_folder, self.run = folder, run

    def root(self) -> LoadedDag:
        return self._root

    def locate(self, name: str) -> tuple[DagState, int] | None:
        """A node by its full name, with no replay: in a DAG that stands as if the run had just begun."""
        dag = self.unopened(self.root(), number=self.run.opened.dag)
        while (node := dag.graph.index.get(rest := name[len(dag.path) :])) is None:
            outer = rest.partition("/")[0]
            outer_node = dag.graph.index.get(outer)
            if outer_node is None or dag.specs[outer_node].kind is not Kind.SUBDAG:
                return None
            dag = self.unopened(self.inner(dag, outer_node), dag, outer)
        return dag, node

    def unknown_node(self, name: str) -> DagmanError:
        hint = did_you_mean(
            name,
            self.root().dag.graph.names[:_MOST_GUESSES],
            "A node of a sub-DAG is OUTER/INNER, once that has begun.",
        )
        return DagmanError(
            printable(f'error: the run of {shown(self.files[0])} has no node "{name}". {hint}')
        )

    @cached_property
    def _root(self) -> LoadedDag:
        dag = self._root_dag()
        dag.files = self.files
        try:
            settings = resolve_settings(dag, self.options, self.site, os.environ)
        except InvalidInput:
            settings = Settings(**self.options.overrides)
        return LoadedDag(dag, settings, manager_environment(dag, self.options, os.environ, {}), None)

    def inner(self, parent: DagState, node: int) -> LoadedDag:
        try:
            return super().inner(parent, node)
        except InvalidInput:
            return LoadedDag(self._bare(()), parent.settings, {}, None)

    def work_behind(self, *_: object) -> None:
        """A view starts nothing, so it needs no order."""

    def _root_dag(self) -> Dag:
        unlike = []
        for dag in self._readings():
            if len(dag.graph.names) == self.run.opened.nodes:
                return dag
            unlike.append(dag)
        names = dict.fromkeys(self.run.opened.done)
        for fact in facts_of(self._run_folder, self.run, None):
            if isinstance(fact, NodeFact) and fact.dag == self.run.opened.dag:
                names[fact.node] = None
        return next((dag for dag in unlike if names.keys() <= dag.graph.index.keys()), None) or self._bare(
            names
        )

    def _readings(self) -> Iterator[Dag]:
        if len(self.files) == 1 and not self.options.use_dag_dir:
            with suppress(InvalidInput):
                yield self.read_root([self._run_folder.dag_copy])
        with suppress(InvalidInput):
            yield self.read_root(self.options.files)

    def _bare(self, names: Iterable[str]) -> Dag:
        """The nodes that the journal names, with no edges."""
        graph = Graph(lambda _: [])
        graph.names = list(names)
        graph.index = {name: node for node, name in enumerate(graph.names)}
        graph.specs, graph.sources = [NodeSpec()] * len(graph.names), [""] * len(graph.names)
        return Dag(self.files, self.folder, graph)
