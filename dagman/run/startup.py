"""How a run begins: afresh, from a rescue file, or from the journal of a manager that died."""

import json
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, cast

from dagman.backend import Event, Launch
from dagman.common.problems import DagmanError, InvalidInput, Place, Problem
from dagman.common.units import plural
from dagman.engine import facts
from dagman.engine.dispatch import launch_of
from dagman.engine.engine import Engine
from dagman.folder.layout import RunFolder, shown
from dagman.job import Job
from dagman.journal.file import JournalWriter, LastRun, Survey, time_of_last_decision
from dagman.journal.full_disk import FullDiskRetry
from dagman.journal.records import VERSION
from dagman.journal.resubmit import SITE_BACKEND
from dagman.loading.backends import Backends
from dagman.loading.dags import LoadedDag, Loader
from dagman.recovery.dag_copy import copy_dag, differences
from dagman.recovery.replay import LAST_EVENTS, options_for_journal, replay, unfinished_launches
from dagman.results.comparing.assessment import Assessor
from dagman.results.planning.plan import Mode, Plan
from dagman.results.planning.preview import has_nothing_to_run
from dagman.results.recording.recorder import Recorder
from dagman.results.records.history import History
from dagman.run import reruns
from dagman.run.disk.free_space import has_had_temporary_files
from dagman.run.executor import Executor
from dagman.run.outboxes import Outboxes
from dagman.run.watcher import Watcher
from dagman.settings import LOCAL

_ABANDON_SECONDS = 120
_CLOCK_SKEW_SECONDS = 2
_UNINDEXED_BYTES = 100_000  # of earlier runs, which a view indexes in an unnoticed moment


class Startup:
    """The caller holds the lock. What must be closed afterwards goes on `cleanup`."""

    def __init__(
        self, found: Survey, watcher: Watcher, retry_on_full_disk: FullDiskRetry, cleanup: ExitStack
    ) -> None:
        self._found = found
        self._watcher = watcher
        self._retry_on_full_disk = retry_on_full_disk
        self._cleanup = cleanup

    def afresh(self, loader: Loader, loaded: LoadedDag) -> Executor:
        folder = RunFolder(loader.files[0])
        assessor, last = self._assessor(loader), self._found.last_run
        start = assessor.start(assessor.loader.unopened(loaded), loader.options)
        has_earlier_results = bool(last and not start.forced)
        plan = None
        if has_earlier_results or start.point.done or loader.options.by_records:
            plan = reruns.decide(assessor, start, self._watcher)
            if last and last.ended and has_nothing_to_run(start, plan, loader.options):
                self._accept_without_run(assessor, last, plan)
                raise reruns.nothing_to_do(start, plan, last.ended.time)
        workspace = None
        if loaded.settings.max_disk:
            from dagman.disk.preview import checked_workspace

            workspace = checked_workspace(assessor, loaded, start, plan.done if plan else start.point.done)
        options = options_for_journal(loader.options)
        if backend := loader.site.get("backend"):
            options[SITE_BACKEND] = backend
        now = time.time()
        started = facts.RunStarted(now, VERSION, os.urandom(6).hex(), loader.folder, options)
        executor = self._executor(Engine(), started, assessor)
        if plan:
            executor.results.mode = plan.mode
            executor.results.has_earlier_results = has_earlier_results or bool(plan.accepted)
            if not loader.options.by_records:  # Python tells of the plan in its own words
                reruns.announce(start, plan, self._watcher)
            self._watcher.planned(plan)
        if last and not last.ended:
            self._abandon(folder, last, loader)
        executor.record(started)
        executor.record(facts.ManagerStarted(now, os.uname().nodename, os.getpid()))
        executor.open(loaded, start.point, plan, now, forced=start.forced)
        if start.targets:
            executor.record(facts.TargetsChosen(now, next(iter(executor.engine.dags)), start.targets))
        self._mark_synced(executor)
        if workspace or (last and has_had_temporary_files(folder)):
            executor.plan_disk(workspace)
        if self._found.sound_length > _UNINDEXED_BYTES:
            from dagman.journal.past_runs import indexing

            self._cleanup.enter_context(indexing(folder))
        with suppress(OSError):  # it serves only to show differences
            copy_dag(folder, loader.files)
        return executor

    def recovered(self, loader: Loader, run: LastRun, *, only_to_stop: bool) -> Executor:
        """Replay the journal and take over what its manager left running."""
        folder, now, say = RunFolder(loader.files[0]), time.time(), self._watcher.said

        def pass_over(damage: Problem) -> None:
            say(damage._replace(warning=True, hint="Going on without the damaged records."))

        engine, unfinished, last_id = replay(
            folder, run, loader, on_damage=pass_over if loader.options.salvage else None
        )
        _refuse_emptied_dags(engine)
        last_sign_of_life = os.path.getmtime(folder.journal)
        assert engine.root
        assessor = self._assessor(loader)
        assessor.history = History(folder, graph=engine.root.graph)
        executor = self._executor(engine, run.started, assessor)
        executor.results.has_earlier_results = True
        executor.results.mode = cast(Mode, engine.root.opened.changed or "go on")
        resets = []
        if not (engine.closed or only_to_stop):
            if (targets := executor.results.assessor.targets(engine.root)) or engine.root.wanted:
                executor.record(facts.TargetsChosen(now, engine.root.id, targets))
            executor.results.note_own_changes(engine.root, last_sign_of_life)
            executor.results.history.catch_up()
            resets = reruns.recheck_crashed_run(engine, executor.results, self._watcher)
        executor.ids.skip_past(last_id)
        if engine.closed:
            say(
                "The last manager died just as its run had ended. Nothing runs this time, and this is how it ended."
            )
        else:
            say(
                f"The last manager did not finish. Taking over its run, with {plural(len(unfinished), 'job')} out."
            )
        if changes := differences(folder, loader.files):
            if loader.options.by_records:  # its user has never seen those lines
                say("The workflow was changed meanwhile. Nodes are matched by name.")
            else:
                say("The DAG was edited meanwhile. Nodes are matched by name:")
                for line in changes:
                    say(f"  {line}")
            with suppress(OSError):
                copy_dag(folder, loader.files)
        if (step := now - time_of_last_decision(folder.journal)) < -_CLOCK_SKEW_SECONDS:
            executor.record(facts.ClockStepped(now, step))  # or a retry's delay would grow by as much
        options = _options_from_now_on(run, loader)
        executor.record(facts.ManagerStarted(now, os.uname().nodename, os.getpid(), options))
        for dag in engine.dags.values():
            executor.condor_files.follow(dag, now)
        for reset in resets:
            executor.record(reset)
        for inner, (dag, node) in engine.nodes_without_subdag().items():
            executor.record(facts.NodesReset(now, dag.id, [dag.graph.names[node]]))
            executor.record(facts.DagClosed(now, inner, 1, "its node is no longer a sub-DAG"))
        for backend in executor.backends.on_this_host().values():
            executor.syncer.job_ended(backend)  # one may have, just before the last manager died
        self._mark_synced(executor)
        self._adopt(executor, unfinished)
        if not engine.closed and (engine.root.settings.max_disk or has_had_temporary_files(folder)):
            executor.plan_disk()
        return executor

    def _mark_synced(self, executor: Executor) -> None:
        """Before any job writes over an earlier result, the journal must be sure to say that this run has begun."""
        self._retry_on_full_disk(executor.journal.flush)
        executor.syncer.sync_now()
        executor.journal.add(facts.FilesSynced(time.time(), executor.journal.length))
        self._retry_on_full_disk(executor.journal.sync_with_name)

    def _assessor(self, loader: Loader) -> Assessor:
        assessor = Assessor(loader)
        self._cleanup.callback(assessor.close)
        if self._found.torn_bytes:
            os.truncate(assessor.folder.journal, self._found.sound_length)
        return assessor

    def _accept_without_run(self, assessor: Assessor, last: LastRun, plan: Plan) -> None:
        """Results of the first release get their records, and the large inputs of a copied project new stamps,
        so that the next change is noticed."""
        if plan.accepted or assessor.renewed:
            with closing(JournalWriter(assessor.folder.journal, self._found.sound_length)) as journal:
                recorder = Recorder(assessor, last.started, journal.add, journal.flush)
                recorder.follow(plan)
                recorder.ask_about_remote_files()
                journal.sync()

    def _executor(self, engine: Engine, started: facts.RunStarted, assessor: Assessor) -> Executor:
        loader, folder = assessor.loader, assessor.folder
        backends = Backends(loader.options, loader.site, folder, started.run_id)
        backends.check_settings()
        if self._found.torn_bytes:
            message = f"the last {self._found.torn_bytes} bytes of the journal were not whole records, and are dropped"
            self._watcher.said(
                Problem(
                    message, hint="What they told of is asked of the backends, or done again.", warning=True
                )
            )
        journal = JournalWriter(folder.journal, self._found.sound_length)
        self._cleanup.callback(journal.close)
        executor = Executor(
            engine, started, assessor, backends, journal, self._watcher, self._retry_on_full_disk
        )
        self._cleanup.callback(executor.syncer.close)

        @self._cleanup.callback
        def close_disk() -> None:
            if executor.disk:
                executor.disk.close()

        return executor

    def _adopt(self, executor: Executor, unfinished: dict[str, str]) -> None:
        engine = executor.engine
        for cluster in engine.jobs.clusters.values():
            if any(job.tag or job.outcome for job in cluster.jobs):
                executor.describe_again(cluster)
        launches: dict[str, list[Launch]] = {}
        for tag, backend in unfinished.items():
            if job := engine.jobs.live.get(tag):
                launch = launch_of(job)
            elif script := engine.scripts.get(tag):
                launch = executor.describer.script(script, tag)
            else:
                launch = _launch_by_tag(tag, executor.loader)
                executor.outboxes[backend].cancels.append(tag)
                self._watcher.said(f"Removing job {tag}, whose node is gone from the DAG, or marked DONE.")
            launches.setdefault(backend, []).append(launch)
        # The local pool is asked even with nothing out, since it may be there still.
        for backend, theirs in {LOCAL: [], **launches}.items():
            executor.outboxes[backend].backend.adopt(theirs)

    def _abandon(self, folder: RunFolder, run: LastRun, loader: Loader) -> None:
        """Starting over must not leave the jobs of a crashed run going beside the new ones."""
        unfinished = unfinished_launches(folder, run)
        self._watcher.said(
            f"Starting over. The last run did not finish: removing the {plural(len(unfinished), 'job')} it had out."
        )
        remove_launches(folder, run, loader, unfinished, lambda _: None)


def remove_launches(
    folder: RunFolder,
    run: LastRun,
    loader: Loader,
    unfinished: Mapping[str, str],
    record: Callable[[list[Event]], None],
) -> None:
    """End a crashed run's jobs by their tags alone, with no DAG. `record` is told how they ended."""
    outboxes = Outboxes(Backends(loader.options, loader.site, folder, run.started.run_id))
    deadline = time.monotonic() + _ABANDON_SECONDS
    for name in set(unfinished.values()):
        tags = {tag for tag, its_backend in unfinished.items() if its_backend == name}
        backend = outboxes[name].backend
        backend.adopt([_launch_by_tag(tag, loader) for tag in tags])
        backend.cancel(list(tags))
        while tags:
            if not select.select([backend], [], [], max(0, deadline - time.monotonic()))[0]:
                raise DagmanError(
                    f"error: {len(tags)} jobs of the last run on {name} could not be removed yet. Try again later."
                )
            ends = [event for event in backend.events() if isinstance(event, LAST_EVENTS)]
            record([*ends])
            tags -= {event.tag for event in ends}
    outboxes.close()


def _refuse_emptied_dags(engine: Engine) -> None:
    """Taken for an edit, that would remove the run's jobs and end it as a success."""
    for dag in engine.dags.values():
        if dag.opened.nodes and not dag.graph.names:
            message = f"this file has no nodes any more, and had {dag.opened.nodes} when its run began"
            hint = "A power cut or a full disk can empty a file. Put it back, and no work is lost; -force starts over."
            raise InvalidInput(Problem(message, Place(shown(dag.dag.files[0])), hint))


def _options_from_now_on(run: LastRun, loader: Loader) -> dict[str, Any] | None:
    """What a later restart is to remember, if this one was given something new."""
    given = options_for_journal(loader.options._replace(salvage=False))
    options: dict[str, Any] = json.loads(json.dumps({**run.started.options, **given}, default=dict))
    return None if options == run.started.options else options


def _launch_by_tag(tag: str, loader: Loader) -> Launch:
    return Launch(tag, Job("", (), loader.folder), node="")
