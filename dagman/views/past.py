"""The latest run of a DAG, live or finished, brought back from its journal for a view."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from dagman.engine.agenda import Agenda
from dagman.engine.dag import DagState
from dagman.engine.engine import Engine, Subject
from dagman.engine.facts import DagOpened, Fact, NodeFact
from dagman.engine.jobs import JobTable
from dagman.graph.model import Dag, Graph
from dagman.graph.spec import Kind, NodeSpec
from dagman.language.config import resolve_settings
from dagman.language.dag import read_dag
from dagman.language.environment import manager_environment
from dagman.problems import DagmanError, InvalidInput, printable
from dagman.run.attempts import Attempt, AttemptFold
from dagman.run.folder import RunFolder, shown
from dagman.run.journal import LastRun, read_facts, survey
from dagman.run.loading import Loaded, Loader
from dagman.run.lock import holder_of
from dagman.run.replay import facts_of, loader_for, replay
from dagman.run.summary import Summary, summarize, without_manager
from dagman.settings import Settings


class Past(NamedTuple):
    folder: RunFolder
    run: LastRun
    loader: Loader
    engine: Engine
    root: DagState
    dags: dict[str, DagState]  # by path: the root, and the sub-DAGs that are open or have failed
    alive: bool
    now: float  # the present, or the last moment that the run knew

    def summary(self) -> Summary:
        backend = self.loader.options.backend or self.loader.site.get("backend", "local")
        summary = summarize(self.engine, self.run.started, backend, self.now)
        return summary if self.alive else without_manager(summary)

    def find(self, name: str) -> tuple[DagState, int] | None:
        for path, dag in self.dags.items():
            if name.startswith(path) and (node := dag.graph.index.get(name[len(path) :])) is not None:
                return dag, node
        return None

    def reopen(self, name: str) -> tuple[DagState, int] | None:
        """As `find`, but reads the sub-DAGs on the way that have closed. Their nodes' states mean nothing."""
        dag = self.root
        while (node := dag.graph.index.get(rest := name[len(dag.path) :])) is None:
            outer = rest.partition("/")[0]
            home = dag.graph.index.get(outer)
            if home is None or dag.specs[home].kind is not Kind.SUBDAG:
                return None
            inner, agenda = self.loader.inner(dag, home), Agenda()
            opened = DagOpened(0, -1 - dag.depth, inner.dag.files, inner.dag.folder, 0, dag.id, outer)
            self.loader.environments[opened.dag] = inner.environment
            dag = DagState(opened, inner.dag, inner.settings, dag, JobTable(agenda), agenda)
        return dag, node


def read_past(
    folder: RunFolder,
    on_attempt: Callable[[Attempt], object] | None = None,
    on_fact: Callable[[Fact], object] | None = None,
    *,
    earlier_runs: bool = False,
) -> Past:
    """`on_attempt` hears of each attempt as it ends, and last of those that have not."""
    alive = holder_of(folder) is not None
    run = survey(folder.journal).last_run
    if run is None:
        raise DagmanError(printable(f"error: no run of {shown(folder.dag_file)} has begun yet."))
    attempts = AttemptFold(on_attempt) if on_attempt else None
    if attempts and earlier_runs:
        for fact in takewhile(
            lambda each: each != run.started, read_facts(folder.journal, 0, lambda _: None)
        ):
            attempts.note(fact)
    dags: dict[str, DagState] = {}
    paths: dict[int, str] = {}
    latest = run.started.time

    def listen(fact: Fact, subject: Subject) -> None:
        nonlocal latest
        latest = max(latest, fact.time)
        if type(fact) is DagOpened:
            paths[fact.dag] = path = f"{paths.get(fact.parent, '')}{fact.node}/" if fact.parent else ""
            if isinstance(subject, DagState):
                dags[path] = subject
            elif path in dags:
                for stale in [each for each in dags if each.startswith(path)]:
                    del dags[stale]  # an earlier try, which failed
        if attempts:
            attempts.note(fact)
        if on_fact:
            on_fact(fact)

    loader = _Rereader(folder, run)
    # A sub-DAG that has failed is read too, for the sake of the nodes that failed inside it.
    succeeded = {dag: closed for dag, closed in run.closed_dags.items() if not closed.code}
    engine = replay(folder, run._replace(closed_dags=succeeded), loader, listener=listen).engine
    for attempt in attempts.open.values() if attempts else ():
        assert on_attempt
        on_attempt(attempt)
    assert engine.root
    now = engine.closed.time if engine.closed else time.time() if alive else latest
    return Past(folder, run, loader, engine, engine.root, dags, alive, now)


class _Rereader(Loader):
    """Reads the DAG as the run did, whatever has become of its files."""

    def __init__(self, folder: RunFolder, run: LastRun) -> None:
        super().__init__(loader_for(run).options, run.started.folder)
        self._run_folder, self._run = folder, run

    def root(self) -> Loaded:
        dag = self._root_dag()
        dag.files = self.files
        try:
            settings = resolve_settings(dag, self.options, self.site, os.environ)
        except InvalidInput:
            settings = Settings(**self.options.overrides)
        return Loaded(dag, settings, manager_environment(dag, self.options, os.environ, {}), None)

    def inner(self, parent: DagState, node: int) -> Loaded:
        try:
            return super().inner(parent, node)
        except InvalidInput:
            return Loaded(self._bare(()), parent.settings, {}, None)

    def work_behind(self, *_: object) -> None:
        """A view starts nothing, so it needs no order."""

    def _root_dag(self) -> Dag:
        unlike = []
        for dag in self._readings():
            if len(dag.graph.names) == self._run.opened.nodes:
                return dag
            unlike.append(dag)
        names = dict.fromkeys(self._run.opened.done)
        for fact in facts_of(self._run_folder, self._run, None):
            if isinstance(fact, NodeFact) and fact.dag == self._run.opened.dag:
                names[fact.node] = None
        return next((dag for dag in unlike if names.keys() <= dag.graph.index.keys()), None) or self._bare(
            names
        )

    def _readings(self) -> Iterator[Dag]:
        if len(self.files) == 1 and not self.options.use_dag_dir:
            with suppress(InvalidInput):
                yield read_dag([self._run_folder.dag_copy], self.folder)
        with suppress(InvalidInput):
            yield read_dag(self.options.files, self.folder, use_dag_dir=self.options.use_dag_dir)

    def _bare(self, names: Iterable[str]) -> Dag:
        """The nodes that the journal names, with no edges."""
        graph = Graph(lambda _: [])
        graph.names = list(names)
        graph.index = {name: node for node, name in enumerate(graph.names)}
        graph.specs, graph.sources = [NodeSpec()] * len(graph.names), [""] * len(graph.names)
        return Dag(self.files, self.folder, graph)
