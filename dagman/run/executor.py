"""Carrying out the engine's actions, one at a time: each becomes a fact in the journal, or goes in an outbox."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dagman.backend import HoldCode, Launch
from dagman.common.problems import DagmanError, InvalidInput, Problem
from dagman.condor import rescue
from dagman.condor.writer import CondorFiles
from dagman.engine import actions, facts
from dagman.engine.actions import Action
from dagman.engine.dispatch import launch_of
from dagman.engine.engine import Engine, Subject
from dagman.engine.facts import Fact
from dagman.engine.planner import close
from dagman.engine.state import moves
from dagman.engine.state.dag import Cluster, DagState, JobState, ScriptRun
from dagman.engine.status import order_for
from dagman.folder.ids import ClusterIds
from dagman.folder.layout import RunFolder, shown
from dagman.graph.spec import Kind
from dagman.job import Job, Resources
from dagman.journal.file import JournalWriter, records_since
from dagman.journal.full_disk import FullDiskRetry
from dagman.journal.redaction import redacted
from dagman.language.submit.parts.amending import amendments_in
from dagman.loading.backends import Backends
from dagman.loading.dags import LoadedDag, node_folder
from dagman.loading.jobs import Describer
from dagman.loading.late_files import LOOK_AGAIN_SECONDS, LateFiles
from dagman.recovery.replay import options_for_journal
from dagman.results.comparing.assessment import Assessor
from dagman.results.planning.plan import Plan
from dagman.results.recording.recorder import Recorder
from dagman.results.recording.remote_inputs import Question
from dagman.run.disk.free_space import DiskDemand
from dagman.run.kept_jobs import KeptJobs
from dagman.run.outboxes import Outboxes
from dagman.run.outputs.guard import OutputGuard
from dagman.run.outputs.travelling import with_tracked_files
from dagman.run.syncing import FileSyncer
from dagman.run.watcher import Watcher
from dagman.settings import LOCAL

if TYPE_CHECKING:
    from dagman.disk.workspace import LocalWorkspace
    from dagman.run.checkpoints import CheckpointKeeper
    from dagman.run.disk.keeper import DiskKeeper

_USUAL_REQUESTS = Resources()


class Executor:
    def __init__(
        self,
        engine: Engine,
        started: facts.RunStarted,
        assessor: Assessor,
        backends: Backends,
        journal: JournalWriter,
        watcher: Watcher,
        retry_on_full_disk: FullDiskRetry,
    ) -> None:
        self.engine = engine
        self.started = started
        self.loader = loader = assessor.loader
        self.backends = backends
        self.outboxes = outboxes = Outboxes(backends)
        self.journal = journal
        self.watcher = watcher
        self.retry_on_full_disk = retry_on_full_disk
        self.syncer = FileSyncer(journal, watcher.said, retry_on_full_disk.is_interrupted)
        self.folder = RunFolder(loader.files[0])
        self.ids = ClusterIds(self.folder)
        self.late_files = LateFiles()
        self.describer = Describer(loader, started.run_id, watcher.said)
        self.condor_files = CondorFiles(loader, watcher.said)
        self.condor_files.before_save_point = self.sync_files
        self.results = Recorder(assessor, started, self.record, lambda: retry_on_full_disk(journal.flush))
        # Launches that wait for the stamps of their remote inputs, each with its backend.
        self.awaiting_stamps: list[tuple[list[Question], str, Launch]] = []
        self._kept_jobs = KeptJobs(self.results, self.describer)
        self.outputs = OutputGuard(
            self.folder, started.time, self.results, self.describer, self.record, watcher.said
        )
        self.disk: DiskKeeper | None = None  # only once the run has a disk limit or temporary files
        self._disk_demand = DiskDemand()
        self._has_checkpoints = bool(
            journal.length and next(records_since(self.folder.journal, facts.CheckpointChosen, 0), None)
        )
        self.on_trouble: Callable[[str], None] = lambda message: None
        self._performers: dict[type, Callable[[Any, float], object]] = {
            actions.Submit: self._submit,
            actions.Describe: lambda action, _: self._describe_for_launch(action.cluster),
            actions.Cancel: lambda action, _: outboxes[action.backend].cancels.append(action.tag),
            actions.Withdraw: lambda action, _: outboxes[action.backend].withdrawals.append(action.tag),
            actions.Steer: lambda action, _: outboxes[action.backend].holds.update({action.tag: action.hold}),
            actions.Close: self._close,
            facts.Launched: self._launch,
            facts.ScriptLaunched: self._launch_script,
            facts.DagWindingUp: self._wind_up,
            facts.Submitted: self._submit_noop,
            facts.NodeDone: self._finish,
            facts.NodeRetried: self._give_up,
            facts.NodeFailed: self._give_up,
            facts.JobHeld: self._report_trouble,
        }

    def record(self, fact: Fact) -> Subject:
        self.journal.add(fact)
        subject = self.engine.apply(fact)
        self.condor_files.note(fact, subject)
        self.watcher.noted(fact, subject)
        if self.disk:
            self.disk.note(fact)
        return subject

    def plan_disk(self, workspace: "LocalWorkspace | None" = None) -> None:
        from dagman.disk.workspace import LocalWorkspace
        from dagman.run.disk.keeper import DiskKeeper

        def write_journal(durable: bool) -> None:
            self.results.begin_submitted()
            self.retry_on_full_disk(self.journal.sync if durable else self.journal.flush)

        assessor, root = self.results.assessor, self.engine.root
        workspace = workspace or LocalWorkspace(
            assessor, assessor.targets(root) if root and root.wanted else ()
        )
        self.disk = DiskKeeper(
            self.engine, workspace, self.results, self.syncer, self.record, write_journal, self.watcher.said
        )

    @cached_property
    def _checkpoints(self) -> "CheckpointKeeper":
        from dagman.run.checkpoints import CheckpointKeeper

        self.retry_on_full_disk(self.journal.flush)
        self._has_checkpoints = True
        return CheckpointKeeper(self.folder, self.started.run_id, self.results, self.record)

    def sync_files(self) -> None:
        """Wait until no power cut can undo what is done: before a file or an exit code says that it is."""
        self.retry_on_full_disk(self.journal.flush)
        self.syncer.sync_now()
        self.retry_on_full_disk(self.journal.sync)

    def perform(self, action: Action, now: float) -> None:
        if performer := self._performers.get(type(action)):
            performer(action, now)
        else:
            self.record(action)  # type: ignore[arg-type]

    def open(
        self,
        loaded: LoadedDag,
        found: rescue.StartingPoint,
        plan: Plan | None,
        now: float,
        parent: int = 0,
        node: str = "",
        *,
        forced: bool,
    ) -> None:
        """With no `plan`, there are no earlier results to think of."""
        dag, done = loaded.dag, plan.done if plan else found.done
        for warning in (*dag.warnings, *found.warnings):
            self.watcher.said(warning)
        rescue.set_aside(found.superseded)
        if os.path.exists(halt_file(dag.files[0])):
            os.unlink(halt_file(dag.files[0]))  # left by the run that it halted
        size = len(dag.graph.names)
        if found.file:
            self.watcher.said(f"Going on from {shown(found.file)}: {len(done)} of {size} nodes are done.")
        mode = plan.mode if plan and plan.mode != "go on" else ""
        start = (found.number, found.next_number, done, found.retries or None, forced, mode)
        number = self.ids.take(dag.job_ids[-1][0] + 1 if dag.job_ids else 1)  # one for each of its clusters
        opened = facts.DagOpened(now, number, dag.files, dag.folder, size, parent, node, *start)
        self.loader.load_into(self.engine, opened, loaded)
        self.record(opened)
        if plan:
            self.results.follow(plan)
        if found.starting_over:
            self.record(facts.NodesReset(now, opened.dag, found.starting_over))
        self.condor_files.follow(self.engine.dags[opened.dag], now)

    def replace_engine(self, engine: Engine) -> None:
        """Go on with an engine that has replayed this run over edited files."""
        for dag in engine.dags.values():
            self.condor_files.follow_instead(self.engine.dags[dag.id], dag)
        self.describer.forget_dag_files()
        self.outputs.follow_reload(engine)
        self.engine = engine
        if self.disk:
            self.disk.follow_reload(engine)

    def describe_again(self, cluster: Cluster) -> None:
        try:
            jobs = self.describer.jobs(cluster.dag, cluster.node, cluster.submitted.cluster)
            queue = self.backends.queue_for(jobs[0], cluster.dag.specs[cluster.node].category)
            if len(jobs) != len(cluster.jobs):
                raise DagmanError(
                    f"its submit file gives {len(jobs)} jobs, and gave {len(cluster.jobs)} when it began"
                )
        except DagmanError as error:
            cluster.unreadable = in_one_line(error)
        else:
            self.engine.describe(cluster, jobs, queue)
            self.outputs.follow(cluster)

    def _describe_for_launch(self, cluster: Cluster) -> None:
        spelling = self.results.spelling(cluster.dag, cluster.node)
        self.describe_again(cluster)
        self.results.begin_again(cluster, spelling)

    def _submit(self, action: actions.Submit, now: float) -> None:
        dag, node = action
        if self.late_files.is_awaited(dag, node, time.monotonic()):
            moves.postpone(dag, node, now + LOOK_AGAIN_SECONDS)
            return
        if self._stays_done(dag, node, now) or (self.disk and not self.disk.admits(dag, node, now)):
            return
        if dag.specs[node].kind is Kind.SUBDAG:
            self._open_inner(dag, node, now)
            return
        name, spelling = dag.graph.names[node], self.results.spelling(dag, node)
        try:
            number, jobs = self.describer.new_jobs(dag, node, self.ids, now)
            queue = self.backends.queue_for(jobs[0], dag.specs[node].category)
            if jobs[0].folder != dag.dag.folder and not queue.applies_policy:
                # A folder outside the DAG's may be one that only another host has.
                is_seen_here = queue.backend == LOCAL or jobs[0].folder.startswith(dag.dag.folder + os.sep)
                if is_seen_here:
                    _require_folder(jobs[0].folder)
        except InvalidInput as error:
            self.results.begin(dag, node, spelling)
            self.record(facts.SubmitFailed(now, dag.id, name, in_one_line(error)))
            return
        first = jobs[0]
        may_use_disk = self.disk or first.tracking.temporary or first.resources.disk_kib or first.data
        if may_use_disk and not self._has_disk(dag, node, jobs, queue.backend, now):
            return
        kept = self._kept_jobs.of(dag, node, number, jobs) if len(jobs) > 1 else ()
        self.results.note_submitted(dag, node, spelling, jobs, self.describer.numbers(dag, node, number, now))
        if first.tracking.skip_if_dataflow and self.results.is_dataflow(dag, node):
            self.record(facts.Submitted(now, dag.id, name, number, jobs=0))
            return
        policy = not queue.applies_policy and any(job.policy for job in jobs)
        requests = () if first.resources == _USUAL_REQUESTS else first.resources
        streams = (first.output or "", first.error or "")
        category = dag.specs[node].category or ""
        rules = amendments_in(jobs) if "rules" in self.loader.site else ()
        lone_id = "{}.{}".format(*dag.dag.lone_job_id(dag.id, node)) if dag.dag.job_ids else ""
        details = (policy, *streams, requests, category, kept or (), rules, lone_id)
        cluster = self.record(facts.Submitted(now, dag.id, name, number, len(jobs), *details))
        assert isinstance(cluster, Cluster)
        self.engine.describe(cluster, jobs, queue)
        self.condor_files.described(cluster)
        # Its policy may hold a job for days, and a backend should not be started for that.
        if queue.backend not in self.outboxes and not first.policy:
            self.outboxes[queue.backend].backend.prepare()

    def _has_disk(self, dag: DagState, node: int, jobs: Sequence[Job], backend: str, now: float) -> bool:
        if self.disk:
            return self.disk.admits_jobs(dag, node, jobs, now)
        if not self._disk_demand.calls_for_plan(self.engine, jobs, backend):
            return True
        self.plan_disk()  # and its turn comes again, with the plan
        return False

    def _open_inner(self, dag: DagState, node: int, now: float) -> None:
        name, results = dag.graph.names[node], self.results
        results.begin(dag, node, results.spelling(dag, node))
        try:
            loaded = self.loader.inner(dag, node)
            start, plan = results.inner_start(loaded, dag, node)
        except InvalidInput as error:
            is_there = os.path.exists(os.path.join(node_folder(dag, node), str(dag.graph.sources[node])))
            self.record(facts.SubmitFailed(now, dag.id, name, in_one_line(error), bad_dag=is_there))
        else:
            self.open(loaded, start.point, plan, now, dag.id, name, forced=start.forced)

    def _stays_done(self, dag: DagState, node: int, now: float) -> bool:
        if self.results.has_earlier_results and self.results.stays(dag, node):
            self.record(facts.NodeDone(now, dag.id, dag.graph.names[node], kept=True))
            return True
        return False

    def _node_of(self, fact: facts.NodeFact) -> tuple[DagState, int]:
        dag = self.engine.dags[fact.dag]
        return dag, dag.graph.index[fact.node]

    def _submit_noop(self, fact: facts.Submitted, now: float) -> None:
        dag, node = self._node_of(fact)
        if not self._stays_done(dag, node, now):
            self.results.begin(dag, node, self.results.spelling(dag, node))
            self.record(fact)

    def _finish(self, fact: facts.NodeDone, now: float) -> None:
        if not fact.noop:
            dag, node = self._node_of(fact)
            self.outputs.end(dag, node, fact)
            self.record(self.results.finish(dag, node, fact))
        elif not (self.results.has_earlier_results and self._stays_done(*self._node_of(fact), now)):
            self.record(fact)

    def _give_up(self, fact: facts.NodeFailed | facts.NodeRetried, now: float) -> None:
        self.outputs.end(*self._node_of(fact), fact)
        self.results.give_up(self.engine.dags[fact.dag], fact.node)
        if isinstance(fact, facts.NodeFailed):
            self._report_trouble(fact, now)
        else:
            self.record(fact)

    def _launch(self, fact: facts.Launched, now: float) -> None:
        number, process, _ = map(int, fact.tag.split("."))
        job = self.engine.jobs.clusters[number].jobs[process]
        if job.description.keeps_checkpoints and not (job.cluster.queue and job.cluster.queue.applies_policy):
            self._checkpoints.choose(job, fact.backend, now)
        try:
            self.outputs.make_way(job, fact.backend)
        except OSError as error:
            cause = f"{shown(error.filename or '.')}: {error.strerror}"
            reason = (
                f"cannot keep a file that the job would overwrite: {cause}. Rename it, and release the job."
            )
            self._report_trouble(
                facts.JobHeld(now, number, process, HoldCode.CANNOT_OPEN_OUTPUT, reason), now
            )
            return
        self.record(fact)
        if job.launches > 1 and not job.process:
            self.results.begin_again(job.cluster)
        launch, cluster = launch_of(job), job.cluster
        if launch.job.data:
            launch.job = self.outputs.with_backups(launch.job, cluster)
        elif launch.job.transfer.mirrors_folder and (launch.job.transfer.sandbox or fact.backend != LOCAL):
            launch.job = with_tracked_files(launch.job, self.results.reads(cluster.dag, cluster.node))
        if self.outboxes[fact.backend].backend.uses_earlier_runs:
            name = cluster.dag.path + launch.node
            launch.earlier_seconds = self.loader.durations.of_job(name, launch.process)
            launch.earlier_memory_mib = self.loader.durations.peak_memory_mib(name)
        if questions := self.results.remote_inputs.before_launch(cluster.dag.path, launch.node):
            self.awaiting_stamps.append((questions, fact.backend, launch))
        else:
            self._post(fact.backend, launch)

    def post_stamped(self) -> None:
        """Call it before the outboxes are sent. An order about a launch does not wait for any server."""
        self.results.note_files(self.results.remote_inputs.take_answers(), same_content=True)
        ordered = {
            tag for box in self.outboxes.values() for tag in (*box.cancels, *box.withdrawals, *box.holds)
        }
        waiting, self.awaiting_stamps = self.awaiting_stamps, []
        for questions, backend, launch in waiting:
            if launch.tag in ordered or all(question.is_settled() for question in questions):
                for question in questions:
                    question.is_overtaken = True
                self._post(backend, launch)
            else:
                self.awaiting_stamps.append((questions, backend, launch))

    def _post(self, backend: str, launch: Launch) -> None:
        outbox, syncer = self.outboxes[backend], self.syncer
        if outbox.backend.outlives_host:
            outbox.after_sync.append((syncer.round_needed, launch))
        elif syncer.round_for_long_jobs > syncer.rounds_done:
            outbox.after_sync.append((syncer.round_for_long_jobs, launch))
        else:
            outbox.launches.append(launch)

    def _launch_script(self, fact: facts.ScriptLaunched, now: float) -> None:
        if fact.kind == "pre":
            dag, node = self._node_of(fact)
            if self._stays_done(dag, node, now) or (self.disk and not self.disk.admits(dag, node, now)):
                return
            self.results.begin(dag, node, self.results.spelling(dag, node))
        script = self.record(fact)
        assert isinstance(script, ScriptRun)
        self._post(LOCAL, self.describer.script(script, fact.tag))

    def _wind_up(self, fact: facts.DagWindingUp, now: float) -> None:
        dag = self.engine.dags[fact.dag]
        if dag.final is not None and close(dag).rescue:
            self._write_rescue(dag)  # DAGMan's FINAL nodes find it there
        self.record(fact)

    def _close(self, action: actions.Close, now: float) -> None:
        dag = action.dag
        self.outputs.close(dag)
        if self.disk and dag is self.engine.root:
            self.disk.finish(now)
        self.results.close(dag)
        if dag is self.engine.root:
            self.retry_on_full_disk(self.journal.flush)
            self.syncer.sync_now()
            if self._has_checkpoints:
                self._checkpoints.remove_old(
                    now, is_all_done=not (dag.stop or dag.failures) and dag.wanted is None
                )
        path = self._write_rescue(dag) if action.rescue else ""
        if succeeded := {
            dag.path + dag.graph.names[node]: each.processes for node, each in dag.succeeded_jobs.items()
        }:
            self.record(facts.JobsSucceeded(now, succeeded))
        closed = facts.DagClosed(now, dag.id, action.code, action.reason, path)
        self.condor_files.closing(dag, closed)
        self.record(closed)
        del self.loader.environments[dag.id]

    def _write_rescue(self, dag: DagState) -> str:
        if not dag.opened.rescue_next:
            return ""
        self.sync_files()
        options = {**self.started.options, **options_for_journal(self.loader.options)}
        return self.retry_on_full_disk(lambda: rescue.write_rescue(dag, dag.opened.rescue_next, options))

    def _report_trouble(self, fact: facts.NodeFailed | facts.JobHeld, now: float) -> None:
        subject = self.record(fact)
        reason = redacted(fact.reason)  # it goes on to mail or chat
        if isinstance(subject, JobState):
            held = "is to be held" if order_for(subject) else "is held"
            self.on_trouble(f"{subject.cluster.dag.path}{subject.cluster.submitted.node} {held}: {reason}")
        elif isinstance(subject, DagState) and isinstance(fact, facts.NodeFailed):
            self.on_trouble(f"{subject.path}{fact.node} failed: {reason}")


def _require_folder(path: str) -> None:
    """As under DAGMan, a job without its folder is not submitted, so that its POST script hears of it."""
    if "$$(" not in path and not os.path.isdir(path):
        raise InvalidInput(
            Problem(f"its folder {shown(path)} does not exist", hint="Check initialdir and DIR.")
        )


def halt_file(dag_file: str) -> str:
    return f"{dag_file}.halt"


def in_one_line(error: DagmanError) -> str:
    if not isinstance(error, InvalidInput):
        return str(error)
    problem: Problem = next((each for each in error.problems if not each.warning), error.problems[0])
    place = f"{problem.place._replace(file=shown(problem.place.file))}: " if problem.place else ""
    return f"{place}{problem.message}. {problem.hint}".rstrip()
