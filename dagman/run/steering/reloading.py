"""Taking up edited files in a live run.

The run's journal is replayed over today's files, as after a restart, and the new engine takes the old one's place.
So a reload and a kill lead to the same state. Backends know launches by their tags, and notice nothing.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from dagman.common.garbage_collection import without_collection
from dagman.common.problems import DagmanError, InvalidInput
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.state.clock import shift_jobs
from dagman.engine.state.dag import HELD, IDLE, Cluster, DagState
from dagman.engine.state.nodes import DONE
from dagman.folder.layout import shown
from dagman.journal.file import survey
from dagman.loading.dags import LoadedDag, Loader
from dagman.recovery.dag_copy import copy_dag
from dagman.recovery.replay import replay
from dagman.run.executor import Executor
from dagman.run.steering.edited_files import DagEdits, edits_of, is_submit_file_edited


class Reload(NamedTuple):
    """What the run would be with today's files. Nothing has changed until `Reloader.adopt` gets it."""

    engine: Engine  # the run's own, if no DAG file was edited
    edits: dict[int, DagEdits]  # by id, for the DAGs that were edited
    loaded: dict[int, LoadedDag]  # likewise


class Reloader:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        # By cluster: those whose lines were edited while they ran, and when their submit files were last read.
        self._outdated: set[int] = set()
        self._read_at: dict[int, float] = {}

    def read(self, dag_ids: Collection[int]) -> Reload:
        """Read these open DAGs again. Raises `DagmanError` if their files cannot be used."""
        executor, engine, loader = self._executor, self._executor.engine, self._executor.loader
        reload = Reload(engine, {}, {})
        with without_collection():
            for dag in (engine.dags[each] for each in dag_ids):
                outer = dag.parent
                today = loader.inner(outer, outer.graph.index[dag.opened.node]) if outer else loader.root()
                if any(edits := edits_of(dag, today, loader.environments[dag.id])):
                    _refuse_to_drop_work(dag, today)
                    reload.edits[dag.id], reload.loaded[dag.id] = edits, today
            if not reload.edits:
                return reload
            executor.retry_on_full_disk(executor.journal.flush)
            run = survey(executor.folder.journal).last_run
            assert run is not None
            # The run may have been taken over with -DoRecovery, past damage that is still there.
            replayed = replay(executor.folder, run, _OpenDags(executor, reload), on_damage=lambda _: None)
        return reload._replace(engine=replayed.engine)

    def adopt(self, reload: Reload) -> None:
        executor, old, new = self._executor, self._executor.engine, reload.engine
        if new is old:
            return
        for dag in new.dags.values():
            # A new ABORT-DAG-ON is not about nodes that have ended.
            dag.stop_owed = old.dags[dag.id].stop_owed
        for queue in {cluster.queue for cluster in old.jobs.clusters.values() if cluster.queue}:
            queue.heap.clear()
        for number, cluster in new.jobs.clusters.items():
            _carry_over(old.jobs.clusters[number], cluster, new)
        shift_jobs(new.jobs, 0)  # which sets their timers
        executor.loader.environments.update(
            {each: today.environment for each, today in reload.loaded.items()}
        )
        executor.replace_engine(new)
        for number, cluster in new.jobs.clusters.items():
            if self._are_lines_edited(cluster, reload):
                self._outdated.add(number)
        for each, today in reload.loaded.items():
            for warning in today.dag.warnings:
                if warning not in old.dags[each].dag.warnings:
                    executor.watcher.said(warning)
            if not new.dags[each].parent:
                with suppress(OSError):  # it serves only the views
                    copy_dag(executor.folder, today.dag.files)

    def outdated_clusters(self, reload: Reload) -> Iterator[Cluster]:
        """Those that were submitted from other files than today's."""
        for number, cluster in reload.engine.jobs.clusters.items():
            read_at = self._read_at.get(number, cluster.submitted.time)
            is_edited = number in self._outdated or self._are_lines_edited(cluster, reload)
            if is_edited or is_submit_file_edited(cluster, read_at):
                yield cluster

    def facts_for(self, reload: Reload, renewed: Collection[Cluster], now: float) -> list[facts.Fact]:
        """What to journal after `adopt`. The `renewed` clusters are described again."""
        nodes: dict[int, list[str]] = {each: [] for each in reload.edits}
        for cluster in renewed:
            nodes.setdefault(cluster.dag.id, []).append(cluster.submitted.node)
            self._outdated.discard(cluster.submitted.cluster)
            self._read_at[cluster.submitted.cluster] = time.time()
        dags = reload.engine.dags
        return [facts.DagReloaded(now, each, names, dags[each].nodes.size) for each, names in nodes.items()]

    def must_start_over(self, cluster: Cluster) -> bool:
        """Whether a cluster that has not begun needs more than a new description. Ask before `adopt`."""
        dag, node = cluster.dag, cluster.node
        before = self._executor.engine.jobs.clusters[cluster.submitted.cluster]
        then, now = before.dag.specs[before.node], dag.specs[node]
        if dag.nodes.unmet[node] or cluster.kept or (then.noop, then.pre) != (now.noop, now.pre):
            return True
        try:
            return len(self._executor.describer.jobs(dag, node, cluster.submitted.cluster)) != len(
                cluster.jobs
            )
        except InvalidInput:
            return False  # it is held with that error, until it is mended and released

    def _are_lines_edited(self, cluster: Cluster, reload: Reload) -> bool:
        if (edits := reload.edits.get(cluster.dag.id)) is None:
            return False
        name = cluster.submitted.node
        has_new_parent = name in edits.other_parents and cluster.dag.nodes.unmet[cluster.node] > 0
        return name in edits.other_work or has_new_parent


def has_not_begun(cluster: Cluster) -> bool:
    """Whether a new description would cost none of its jobs any work."""
    unfinished = (job for job in cluster.jobs if job.process not in cluster.kept)
    return all(job.status == HELD or (job.status == IDLE and not job.starts) for job in unfinished)


class _OpenDags(Loader):
    """Gives a replay the DAGs that the run has open: the edited ones as they are now, the others as they were."""

    def __init__(self, executor: Executor, reload: Reload) -> None:
        self.environments = {}
        self._by_path = {
            dag.path: reload.loaded.get(dag.id)
            or LoadedDag(dag.dag, dag.settings, executor.loader.environments[dag.id], dag.work_behind)
            for dag in executor.engine.dags.values()
        }

    def root(self) -> LoadedDag:
        return self._by_path[""]

    def inner(self, parent: DagState, node: int) -> LoadedDag:
        return self._by_path[f"{parent.path}{parent.graph.names[node]}/"]


def _refuse_to_drop_work(dag: DagState, today: LoadedDag) -> None:
    graph, file = today.dag.graph, shown(dag.dag.files[0])
    if dag.stop or dag.winding_up:
        raise DagmanError(f'{file} is about to end. Its edits count from the next "dag submit".')
    if not graph.names:
        raise DagmanError(f'{file} has no nodes any more. Put it back, or end the run with "dag stop".')
    for node in {*dag.attempts, *(script.node for script in dag.scripts.values())}:
        name, spec = dag.graph.names[node], dag.specs[node]
        new = graph.specs[graph.index[name]] if name in graph.index else None
        if dag.nodes.states[node] != DONE and (new is None or new.done or new[:2] != spec[:2]):
            what = (
                "is gone from"
                if new is None
                else "is marked DONE in"
                if new.done
                else "is of another kind in"
            )
            raise DagmanError(
                f'the node "{dag.path}{name}" is under way, and {what} {file}. Put it back, or wait until it ends.'
            )


def _carry_over(old: Cluster, new: Cluster, engine: Engine) -> None:
    """What no fact tells: its description, and where each job stands with its backend."""
    new.unreadable = old.unreadable
    if old.descriptions is not None and old.queue:
        engine.describe(new, old.descriptions, old.queue)
    for was, job in zip(old.jobs, new.jobs, strict=True):
        vars(job).clear()
        vars(job).update(vars(was), cluster=new, queued=False)
    engine.jobs.review(new)
