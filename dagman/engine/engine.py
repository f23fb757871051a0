"""The engine's front: facts in through `apply`, actions out through `next_action` and `next_launch`."""

from collections.abc import Callable, Sequence
from typing import Any

from dagman import backend
from dagman.engine import facts
from dagman.engine.actions import Action, Cancel
from dagman.engine.dispatch import Dispatcher
from dagman.engine.facts import Fact
from dagman.engine.planner import plan
from dagman.engine.state import clock, jobs, moves, phases
from dagman.engine.state.dag import (
    HELD,
    RUNNING,
    Agenda,
    BackendQueue,
    Cluster,
    DagState,
    JobState,
    JobTable,
    ScriptRun,
)
from dagman.engine.state.nodes import DONE
from dagman.engine.state.scripts import script_ended, script_launched
from dagman.engine.state.steering import LastingCommands, steer
from dagman.graph.model import Dag
from dagman.job import Job
from dagman.settings import LOCAL, Settings

# What a fact turned out to be about. None if the engine does not know it, as after an edit of the DAG file.
Subject = DagState | Cluster | JobState | ScriptRun | None


class Engine:
    """A run: its DAG, the sub-DAGs that are open, and their jobs and scripts.

    It does no I/O and is told the time. Its state changes only by facts, so applying a journal's facts to a
    new engine, without asking for actions, brings back the state of the run that wrote them.
    """

    def __init__(self) -> None:
        self._agenda = Agenda()
        self._dispatcher = Dispatcher(self._agenda)
        self.jobs = table = JobTable(self._agenda)
        self.root: DagState | None = None
        self.closed: facts.DagClosed | None = None
        self.dags: dict[int, DagState] = {}  # those that are open
        self.scripts: dict[str, ScriptRun] = {}  # by tag
        self.allocations: dict[tuple[str, str], backend.AllocationChanged] = {}  # by backend and name
        self.paused = False
        self.power_cut = ""  # what was announced after the latest
        self.clock_steps = 0.0  # by how much the clock has been set since the run began
        self._scripts_launched = 0
        self._lasting_commands = LastingCommands()
        self._outer_nodes: dict[int, tuple[DagState, int]] = {}  # of each open sub-DAG: its parent and node

        def on_node(method: Callable[[DagState, int, Any], Cluster | None]) -> Callable[[Any], Subject]:
            def apply(fact: facts.NodeFact) -> Subject:
                dag = self.dags.get(fact.dag)
                if dag is None or (node := dag.graph.index.get(fact.node)) is None:
                    return None
                if dag.nodes.states[node] == DONE:
                    return None  # the DAG file marks it so since the fact was written
                return method(dag, node, fact) or dag

            return apply

        def on_job(method: Callable[[JobTable, JobState, Any], None]) -> Callable[[Any], Subject]:
            def apply(fact: facts.JobFact) -> Subject:
                if job := table.find(fact.cluster, fact.process):
                    method(table, job, fact)
                return job

            return apply

        def on_launch(
            method: Callable[[JobTable, JobState, Any], None], *, last: bool = False
        ) -> Callable[[Any], Subject]:
            def apply(fact: Any) -> Subject:
                if job := table.live.get(fact.tag):
                    method(table, job, fact)
                    return job
                if last and (script := self.scripts.pop(fact.tag, None)):
                    script_ended(script.dag, fact)
                    return script
                return None

            return apply

        self._appliers: dict[type, Callable[[Any], Subject]] = {
            facts.RunStarted: lambda _: None,
            facts.ManagerStarted: lambda _: None,
            facts.RunReported: lambda _: None,
            facts.JobsSucceeded: lambda _: None,
            backend.Notice: lambda _: None,
            facts.CheckpointsKept: lambda _: None,
            facts.CheckpointsRemoved: lambda _: None,
            **dict.fromkeys(facts.ResultFact.__args__, lambda _: None),
            backend.AllocationChanged: self._allocation_changed,
            facts.FilesSynced: self._files_synced,
            facts.DiskUsed: self._disk_used,
            facts.Paused: self._paused,
            facts.ClockStepped: self._clock_stepped,
            facts.DagOpened: self._dag_opened,
            facts.DagClosed: self._dag_closed,
            **dict.fromkeys(facts.DagFact.__args__ + facts.SteeringFact.__args__, self._dag_changed),
            facts.ScriptLaunched: self._script_launched,
            facts.Submitted: on_node(moves.submitted),
            facts.SubmitFailed: on_node(moves.submit_failed),
            facts.NodeDone: on_node(moves.node_done),
            facts.NodeRetried: on_node(moves.node_retried),
            facts.NodeFailed: on_node(moves.node_failed),
            facts.Launched: self._launched,
            facts.CheckpointChosen: on_job(jobs.checkpoint_chosen),
            facts.JobHeld: on_job(jobs.held),
            facts.JobReleased: on_job(jobs.released),
            facts.JobRequeued: on_job(jobs.requeued),
            facts.JobCompleted: on_job(jobs.completed),
            facts.JobRemoved: on_job(jobs.removed),
            backend.Started: on_launch(jobs.started),
            backend.Waiting: on_launch(jobs.waiting),
            backend.Suspended: on_launch(jobs.suspended),
            backend.Progress: on_launch(jobs.progressed),
            backend.Checkpointed: on_launch(jobs.checkpointed),
            backend.Chirped: on_launch(jobs.chirped),
            backend.HeldThere: on_launch(jobs.held),
            backend.ReleasedThere: on_launch(jobs.released),
            backend.RequeuedThere: on_launch(jobs.requeued_there),
            backend.Ended: on_launch(jobs.ended, last=True),
            backend.Stopped: on_launch(jobs.stopped, last=True),
            backend.Interrupted: on_launch(jobs.interrupted, last=True),
            backend.Refused: on_launch(jobs.refused, last=True),
        }

    # In

    def apply(self, fact: Fact) -> Subject:
        return self._appliers[type(fact)](fact)

    def load(
        self, opened: facts.DagOpened, dag: Dag, settings: Settings, work_behind: Sequence[int] | None = None
    ) -> DagState:
        """Give it the DAG that `opened` speaks of, before that fact is applied. A replay may leave out a sub-DAG
        that has closed since: the facts about its nodes are then passed over."""
        parent = self.dags.get(opened.parent)
        state = DagState(opened, dag, settings, parent, self.jobs, self._agenda, work_behind)
        self.dags[state.id] = state
        if parent is None:
            self.root = state
        else:
            parent.inners[parent.graph.index[opened.node]] = state
        return state

    def describe(self, cluster: Cluster, descriptions: Sequence[Job], queue: BackendQueue) -> None:
        self._dispatcher.describe(cluster, descriptions, queue)
        self._agenda.dags[cluster.dag] = None

    def is_news(self, event: backend.Event) -> bool:
        """Whether it tells anything new. A backend may repeat itself after a restart."""
        if isinstance(event, backend.Notice):
            return True
        if isinstance(event, backend.AllocationChanged):
            return event[1:] != self.allocations.get((event.backend, event.name), ())[1:]
        job = self.jobs.live.get(event.tag)
        if job is None:
            return event.tag in self.scripts and not isinstance(event, backend.Started | backend.Progress)
        match event:
            case backend.Started():
                return job.status != RUNNING
            case backend.Waiting():
                known = (job.waiting_reason, job.backend_id, job in self.jobs.awaiting_room)
                return (event.reason, event.backend_id or job.backend_id, event.for_room) != known
            case backend.Suspended():
                last = job.suspension
                return not last or (event.seconds, bool(event.reason)) > (last.seconds, bool(last.reason))
            case backend.HeldThere():
                return job.status != HELD or (job in self.jobs.unconfirmed and not job.removal)
            case backend.ReleasedThere():
                return job.status == HELD and isinstance(job.hold, backend.HeldThere)
            case backend.RequeuedThere():
                return job.status == RUNNING
        return True

    # Out

    def next_action(self, now: float) -> Action | None:
        agenda = self._agenda
        if agenda.timers:
            agenda.fire_timers(now)
        if agenda.script_cancels:
            return Cancel(LOCAL, agenda.script_cancels.popitem()[0])
        while agenda.jobs:
            job = next(iter(agenda.jobs))
            if not job.finished and (action := self._dispatcher.review(job, now)):
                return action
            del agenda.jobs[job]
        while agenda.dags:
            dag = next(iter(agenda.dags))
            if dag.id in self.dags and (action := plan(dag, now, self._scripts_launched + 1, self.paused)):
                return action
            del agenda.dags[dag]
        return None

    def next_launch(self, now: float) -> facts.Launched | None:
        """Ask once there is no other action, so that jobs that got ready together go out by priority."""
        return None if self.paused else self._dispatcher.next_launch(now)

    def nodes_without_subdag(self) -> dict[int, tuple[DagState, int]]:
        """After a replay: the nodes that wait for a sub-DAG that was not loaded, by the id of that."""
        return {
            inner: outer_node for inner, outer_node in self._outer_nodes.items() if inner not in self.dags
        }

    @property
    def busy(self) -> bool:
        """Whether `next_action` may have more, with no new fact and no time passing."""
        return bool(self._agenda.jobs or self._agenda.dags or self._agenda.script_cancels)

    @property
    def disk(self) -> facts.DiskUsed | None:
        """The latest, with the peak and the deleted bytes of the whole run."""
        return self._agenda.disk

    @property
    def next_timer(self) -> float | None:
        return self._agenda.timers[0][0] if self._agenda.timers else None

    # Facts that concern more than one DAG or job

    def _allocation_changed(self, fact: backend.AllocationChanged) -> None:
        self.allocations[fact.backend, fact.name] = fact

    def _paused(self, fact: facts.Paused) -> None:
        self.paused = fact.paused
        self._agenda.dags.update(dict.fromkeys(self.dags.values()))
        for job in self.jobs.live.values() if fact.paused else ():
            self.jobs.recall(job)

    def _files_synced(self, fact: facts.FilesSynced) -> None:
        self.power_cut = fact.power_cut or self.power_cut

    def _disk_used(self, fact: facts.DiskUsed) -> None:
        before = self._agenda.disk
        self._agenda.disk = (
            fact._replace(peak=max(fact.peak, before.peak), deleted=fact.deleted + before.deleted)
            if before
            else fact
        )

    def _clock_stepped(self, fact: facts.ClockStepped) -> None:
        self.clock_steps += fact.seconds
        self._agenda.timers.clear()
        for dag in self.dags.values():
            clock.shift_dag(dag, fact.seconds)
            self.scripts.update(dag.scripts)
        clock.shift_jobs(self.jobs, fact.seconds)

    def _dag_opened(self, fact: facts.DagOpened) -> Subject:
        self._lasting_commands.opened(fact)
        parent = self.dags.get(fact.parent)
        if parent and (node := parent.unfinished_node(fact.node)) is not None:
            self._outer_nodes[fact.dag] = parent, node
            moves.inner_opened(parent, node, fact)
        if dag := self.dags.get(fact.dag):
            phases.begin(dag)
            self._lasting_commands.apply_to(dag)
        return dag

    def _dag_closed(self, fact: facts.DagClosed) -> Subject:
        dag = self.dags.pop(fact.dag, None)
        if outer_node := self._outer_nodes.pop(fact.dag, None):
            moves.inner_closed(outer_node[0], outer_node[1], fact)
        elif dag and dag is self.root:
            self.closed = fact
        return dag

    def _dag_changed(self, fact: facts.DagFact | facts.SteeringFact) -> Subject:
        if isinstance(fact, facts.SteeringFact):
            self._lasting_commands.note(fact)
        # `dag rerun` can reset nodes after the end of the run.
        dag = self.root if self.closed and self.closed.dag == fact.dag else self.dags.get(fact.dag)
        if dag is None:
            return None
        self._agenda.dags[dag] = None
        match fact:
            case facts.DagStopping():
                phases.stopping(dag, fact)
                if dag.final in dag.held_nodes and fact.how in ("drained", "removed"):
                    # The stop waits for the FINAL node, and would wait for ever.
                    steer(dag, facts.NodesReleased(fact.time, dag.id, [dag.graph.names[dag.final]]))
                if dag is self.root and self.paused:
                    self._paused(facts.Paused(fact.time, False))  # or the FINAL node could not run
            case facts.DagHalted():
                dag.halted = fact.halted
            case facts.NodesUncounted():
                for name in dag.graph.index.keys() & fact.nodes:
                    dag.set_counted(dag.graph.index[name], False)
            case facts.DagProvisioned():
                phases.open_to_all(dag)
            case facts.DagWindingUp():
                phases.wind_up(dag)
            case _:
                steer(dag, fact)
        return dag

    def _script_launched(self, fact: facts.ScriptLaunched) -> Subject:
        self._scripts_launched = int(fact.tag.removeprefix("s"))
        dag = self.dags.get(fact.dag)
        if dag is None or (node := dag.unfinished_node(fact.node)) is None:
            return None
        script_launched(dag, node, fact)
        script = self.scripts[fact.tag] = dag.scripts[fact.tag]
        return script

    def _launched(self, fact: facts.Launched) -> Subject:
        cluster, process, _ = fact.tag.split(".")
        if job := self.jobs.find(int(cluster), int(process)):
            jobs.launched(self.jobs, job, fact)
        return job
