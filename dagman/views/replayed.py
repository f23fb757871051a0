"""The latest run of a DAG, live or finished, brought back from its journal for a view."""

import time
from collections.abc import Callable
from typing import NamedTuple

from dagman.engine.engine import Engine, Subject
from dagman.engine.facts import ClockStepped, DagOpened, Fact
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.journal.attempts import AttemptFold, AttemptHistory
from dagman.journal.file import LastRun
from dagman.journal.summary import RunSummary, summarize, without_manager
from dagman.recovery.power_cut import repair_for_views
from dagman.recovery.replay import replay
from dagman.views.rereading import Rereader


class ReplayedRun(NamedTuple):
    folder: RunFolder
    run: LastRun
    loader: Rereader
    engine: Engine
    root: DagState
    dags: dict[str, DagState]  # by path: the root, and the sub-DAGs that are open or have failed
    alive: bool
    now: float  # the present, or the last moment that the run knew

    def summary(self) -> RunSummary:
        backend = self.loader.options.backend or self.loader.site.get("backend", "local")
        summary = summarize(self.engine, self.run.started, backend, self.now)
        return summary if self.alive else without_manager(summary)

    def find(self, name: str) -> tuple[DagState, int] | None:
        for path, dag in self.dags.items():
            if name.startswith(path) and (node := dag.graph.index.get(name[len(path) :])) is not None:
                return dag, node
        return None


def replay_for_view(
    folder: RunFolder,
    on_attempt: Callable[[AttemptHistory], object] | None = None,
    on_fact: Callable[[Fact], object] | None = None,
    earlier: LastRun | None = None,
) -> ReplayedRun:
    """`on_attempt` hears of each attempt as it ends, and last of those that have not. With `earlier`, it is that run
    instead of the latest."""
    alive = earlier is None and holder_of(folder) is not None
    if not (alive or earlier):
        repair_for_views(folder)
    loader = Rereader(folder, earlier)
    run = loader.run
    attempts = AttemptFold(on_attempt) if on_attempt else None
    dags: dict[str, DagState] = {}
    paths: dict[int, str] = {}
    latest = run.started.time

    def listen(fact: Fact, subject: Subject) -> None:
        nonlocal latest
        latest = fact.time if type(fact) is ClockStepped else max(latest, fact.time)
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

    # A sub-DAG that has failed is read too, for the sake of the nodes that failed inside it.
    succeeded = {dag: closed for dag, closed in run.closed_dags.items() if not closed.code}
    engine = replay(folder, run._replace(closed_dags=succeeded), loader, listener=listen).engine
    if attempts and on_attempt:
        for attempt in attempts.open.values():
            on_attempt(attempt)
    assert engine.root
    now = engine.closed.time if engine.closed else time.time() if alive else latest
    return ReplayedRun(folder, run, loader, engine, engine.root, dags, alive, now)
