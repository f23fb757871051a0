"""The user's runs, and the jobs that each has in the queue or in the history."""

import json
import mmap
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dagman.backend import HoldCode
from dagman.common.problems import DagmanError, Problem
from dagman.engine.facts import JobHeld
from dagman.engine.state.dag import HELD, HELD_BY_USER, DagState
from dagman.folder import register
from dagman.folder.layout import RunFolder, typed
from dagman.folder.lock import holder_of, newest_lock
from dagman.folder.register import RegisteredRun
from dagman.job import NOTHING, Job, Resources
from dagman.journal.file import all_runs, run_id_at, survey
from dagman.loading.root_files import QUEUE_FILE, is_submit_file
from dagman.stand_ins.jobs.records import DagRecord, JobRecord, RunRecord

if TYPE_CHECKING:
    from dagman.language.submit.parts.draft import Draft
    from dagman.loading.job_parts import NodeDrafts
    from dagman.loading.jobs import Describer
    from dagman.views.rereading import Rereader

_MOST_SEARCHED = 10
by_id = attrgetter("cluster", "process")


class ListedRun(RunRecord):
    def __init__(self, entry: RegisteredRun, *, keep_gone: bool = False) -> None:
        # Asked first: a run that ends after this has its end in what is then read.
        self.is_alive = holder_of(entry.folder) is not None
        super().__init__(entry, keep_gone=keep_gone)
        self.is_queue = os.path.basename(entry.folder.dag_file) == QUEUE_FILE
        self._states: dict[DagRecord, DagState | None] = {}
        self._described: tuple[object, Sequence[Job]] = (None, ())
        self._drafts: dict[DagRecord, NodeDrafts | None] = {}
        self._drafted: tuple[JobRecord | None, Draft | None] = (None, None)

    @property
    def has_ended(self) -> bool:
        return self.is_superseded or self.root is None or self.root.job.is_gone

    @property
    def is_dead(self) -> bool:
        """Whether it waits for its user to start another manager. That of a queue is started unasked."""
        return not (self.is_alive or self.has_ended or self.is_queue)

    def warning_of_death(self) -> Problem:
        file = typed(self.entry.folder.dag_file)
        message = f"the manager of {file} is dead, so nothing starts, and no job's end is noticed"
        return Problem(message, hint=f'"dag submit {file}" takes up its jobs and goes on.', warning=True)

    @cached_property
    def is_dag(self) -> bool:
        return not self.is_queue and not self._lone_ids

    @cached_property
    def _lone_ids(self) -> dict[str, tuple[int, int]]:
        """For a lone submit file: by node, the id that its job has in $(Cluster), $(Process) and its log."""
        if self.is_queue or not (self.root and is_submit_file(self.entry.folder.dag_copy)):
            return {}
        if not (state := self._state_of(self.root)) or not state.dag.job_ids:
            return {}
        return {name: state.dag.lone_job_id(state.id, node) for name, node in state.graph.index.items()}

    def listed(self) -> list[JobRecord]:
        """With a job for each DAG, as DAGMan has one. Call it once."""
        jobs, root = self.jobs, self.root
        if root is None or self.is_queue:
            return jobs
        if self.is_dag:
            jobs += [dag.job for dag in self.dags.values()]
        else:
            jobs = self._with_lone_ids(jobs, root)
        if self.is_dead:
            reason = f'its manager is dead. "dag submit {typed(self.entry.folder.dag_file)}" goes on with it'
            for job in [root.job] if self.is_dag else jobs:
                _show_held(job, 0, reason)
        elif self.is_paused:
            _show_held(root.job, HoldCode.USER_REQUEST, "paused by condor_hold or dag pause")
        return jobs

    def _with_lone_ids(self, jobs: list[JobRecord], root: DagRecord) -> list[JobRecord]:
        waiting = self._lone_ids.keys() - root.ended_nodes - {job.node_name for job in jobs}
        for name in () if self.has_ended else waiting:
            jobs.append(job := JobRecord(root, None, 0, 0, root.opened.time))
            job.node = name
            if name in root.held_nodes:
                _show_held(job, HoldCode.USER_REQUEST, HELD_BY_USER)
        for job in jobs:
            job.cluster, job.process = self._lone_ids.get(job.node_name, by_id(job))
        return jobs

    def cluster_size(self, job: JobRecord) -> int:
        return self._lone_sizes.get(job.cluster) or (job.submitted.jobs if job.submitted else 1)

    @cached_property
    def _lone_sizes(self) -> dict[int, int]:
        return {cluster: process + 1 for cluster, process in self._lone_ids.values()}

    def node_counts(self, dag: DagRecord) -> dict[str, int]:
        """By the states of `dag status`, as its manager last published them. A sub-DAG has only done and failed."""
        if dag.parent is None:
            return dict(self._summary.get("counts", {}))
        inner = {each["node"]: each for each in self._summary.get("subdags", ())}.get(dag.path[:-1], {})
        return {state: inner.get(state, 0) for state in ("done", "failed")}

    @cached_property
    def _summary(self) -> dict[str, Any]:
        with suppress(OSError, ValueError), open(self.entry.folder.status, "rb") as file:
            summary: dict[str, Any] = json.load(file)
            if summary.get("run_id") == self.entry.run_id:
                return summary
        return {}

    def description(self, job: JobRecord) -> Job:
        """As its submit file gives it today, or else the little that the journal has."""
        key = job.submitted or job
        if self._described[0] is not key:
            self._described = key, self._describe(job)
        jobs, submitted = self._described[1], job.submitted
        if job.process_in_node < len(jobs):
            return jobs[job.process_in_node]
        return Job(
            "", (), job.dag.opened.folder, resources=Resources(*submitted.requests if submitted else ())
        )

    def parts(self, job: JobRecord, names: Sequence[str]) -> list[Any]:
        """These fields of its `description`, but quicker."""
        try:
            if self._drafted[0] is not job:
                self._drafted = job, self._draft(job)
            if draft := self._drafted[1]:
                builders = self._builders
                return [draft.part(builders[name]) for name in names]
        except DagmanError:
            self._drafted = job, None
        description = self.description(job)
        return [getattr(description, name) for name in names]

    @cached_property
    def _builders(self) -> Mapping[str, Callable[["Draft"], Any]]:
        from dagman.language.submit.parts.plan import PARTS

        return PARTS

    def _draft(self, job: JobRecord) -> "Draft | None":
        dag, name, submitted = job.dag, job.node_name, job.submitted
        if dag not in self._drafts:
            from dagman.loading.job_parts import NodeDrafts

            state = None if self.is_queue else self._state_of(dag)
            self._drafts[dag] = None
            if state and "rules" not in self._loader.site:
                self._drafts[dag] = NodeDrafts(self._describer, state, self.entry.run_id)
        if not ((drafts := self._drafts[dag]) and (state := self._states[dag])) or name in dag.edits:
            return None
        if (node := state.graph.index.get(name)) is None or (submitted and submitted.jobs > 1):
            return None
        cluster, when = (submitted.cluster, submitted.time) if submitted else (0, job.entered)
        return drafts.draft(node, cluster, job.retry, int(when))

    def _describe(self, job: JobRecord) -> Sequence[Job]:
        from dagman.loading.jobs import RunNumbers

        state, name = self._state_of(job.dag), job.node_name
        if state is None or (node := state.graph.index.get(name)) is None:
            return ()
        cluster, when = (job.submitted.cluster, job.submitted.time) if job.submitted else (0, job.entered)
        numbers = RunNumbers(cluster, job.retry, job.dag.opened.dag, 0, 0, int(when), self.entry.run_id)
        with suppress(DagmanError):
            return self._describer.jobs_as_then(state, node, numbers, job.dag.edits.get(name, NOTHING))
        return ()

    def _state_of(self, dag: DagRecord) -> DagState | None:
        if dag not in self._states:
            self._states[dag] = None
            with suppress(DagmanError, OSError):
                loader, name, number = self._loader, dag.opened.node, dag.opened.dag
                if dag.parent is None:
                    self._states[dag] = loader.unopened(loader.root(), number=number)
                elif (outer := self._state_of(dag.parent)) and name in outer.graph.index:
                    loaded = loader.inner(outer, outer.graph.index[name])
                    self._states[dag] = loader.unopened(loaded, outer, name, number)
        return self._states[dag]

    @cached_property
    def _loader(self) -> "Rereader":
        from dagman.views.rereading import Rereader

        folder = self.entry.folder
        runs = all_runs(folder.journal) if self.is_superseded else [survey(folder.journal).last_run]
        return Rereader(folder, next((run for run in runs if run and run.offset == self.entry.offset), None))

    @cached_property
    def _describer(self) -> "Describer":
        from dagman.loading.jobs import Describer

        return Describer(self._loader, self.entry.run_id, lambda _: None, run_programs=False)


def run_of(job: JobRecord) -> ListedRun:
    assert isinstance(job.dag.run, ListedRun)
    return job.dag.run


def _show_held(job: JobRecord, code: int, reason: str) -> None:
    if not job.is_gone:
        job.status, job.hold = HELD, JobHeld(job.entered, job.cluster, job.process, code, reason)


def may_have(entry: RegisteredRun, clusters: Collection[int]) -> bool:
    """Whether any of a few clusters may be of this run. Searching a long journal is far quicker than reading it."""
    if not 0 < len(clusters) <= _MOST_SEARCHED or is_submit_file(entry.folder.dag_copy):
        return True
    with (
        open(entry.folder.journal, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        return any(text.find(b'":%d' % cluster, entry.offset) >= 0 for cluster in clusters)


def jobs_in_queue(clusters: Collection[int] = ()) -> list[JobRecord]:
    """In the order of their ids. If only some `clusters` matter, others may be left out.
    The manager of a queue that has died is started again."""
    jobs: list[JobRecord] = []
    seen: set[str] = set()
    # A job may submit others just before it ends. So if a run has come meanwhile, it is read too.
    while entries := [entry for entry in _present("live") if entry.run_id not in seen]:
        for entry in entries:
            seen.add(entry.run_id)
            if may_have(entry, clusters):
                jobs += _in_queue(ListedRun(entry))
    return sorted(jobs, key=by_id)


def _in_queue(run: ListedRun) -> list[JobRecord]:
    if run.has_ended:
        if run.is_superseded or not run.is_alive:
            register.mark_ended(run.entry.run_id)
        # Until its manager is gone, it may still be writing the files that a script reads next.
        is_closing = run.is_alive and not run.is_superseded and run.is_dag
        return [run.root.job] if is_closing and run.root else []
    if run.is_queue and not run.is_alive:
        _start_again(run.entry.folder)
    return [job for job in run.listed() if not job.is_gone]


def revive_queues() -> None:
    for entry in _present("live"):
        if os.path.basename(entry.folder.dag_file) == QUEUE_FILE and not holder_of(entry.folder):
            _in_queue(ListedRun(entry))


def dead_runs(clusters: Collection[int], seen: set[tuple[str, int]]) -> Iterator[ListedRun]:
    """Those that have any of the clusters. `seen` gains each death, so that its journal is read only once."""
    for entry in _present("live"):
        if not holder_of(entry.folder) and (death := (entry.run_id, newest_lock(entry.folder))) not in seen:
            seen.add(death)
            run = ListedRun(entry) if may_have(entry, clusters) else None
            if run and run.is_dead and any(job.cluster in clusters for job in run.listed()):
                yield run


def _start_again(queue: RunFolder) -> None:
    from dagman.stand_ins.queue.starting import is_for_this_host, start_manager

    if is_for_this_host(queue):
        start_manager(queue)


def runs_for_history() -> list[tuple[float, RegisteredRun]]:
    """Each with the time after which it has ended no job, the latest first."""
    entries = {*_present("live"), *_present("ended")}
    return sorted(((os.path.getmtime(entry.folder.journal), entry) for entry in entries), reverse=True)


def _present(shelf: register.Shelf) -> Iterator[RegisteredRun]:
    """A folder that is missing may be mounted on another host, so the entry of a live run stays."""
    for entry in register.registered(shelf):
        if run_id_at(entry.folder.journal, entry.offset) == entry.run_id:
            yield entry
        elif shelf == "ended":
            register.forget(shelf, entry.run_id)
