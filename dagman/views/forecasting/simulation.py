"""The real engine on a simulated clock: every job succeeds, after as long as it took before."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from dagman._backends.worker.pool.packing import Amount, Packer, need_of
from dagman.backend import Ended, Interrupted, Refused, Started
from dagman.common.problems import InvalidInput, Problem
from dagman.engine import actions, facts
from dagman.engine.actions import Action
from dagman.engine.engine import Engine, Subject
from dagman.engine.state.dag import BackendQueue, Cluster, DagState, JobState, ScriptRun
from dagman.engine.state.nodes import READY
from dagman.folder.layout import RunFolder
from dagman.graph.analysis import longest_chain
from dagman.graph.spec import Kind
from dagman.job import NOTHING, Job, Resources
from dagman.journal.durations import Durations
from dagman.language.submit.parts.tracking import temporary_names
from dagman.loading.backends import Backends
from dagman.loading.dags import LoadedDag, Loader
from dagman.loading.jobs import Describer
from dagman.results.planning.preview import Preview
from dagman.views.forecasting.disk import SimulatedDisk


class HeadStart(NamedTuple):
    """How far a run has come."""

    done: Mapping[str, Sequence[str]]  # by the path of their DAG
    failed: Collection[str] = ()
    seconds_run: Mapping[str, float] = NOTHING  # type: ignore[assignment]
    limits: facts.Throttled | None = None


class _QueuedJob(NamedTuple):
    tag: str
    order: tuple[int, int]
    need: Amount


class _SimulatedPool(Packer[_QueuedJob]):
    def __init__(self, name: str, size: Resources) -> None:
        super().__init__(lambda job: job.need)
        self.resize(size.cpus, size.memory_mib, 0)
        self._name = name

    def limit_on(self, need: Amount, room: Amount) -> str:
        if need[0] > room[0]:
            return f"the {self._name} pool's CPUs ({self.size[0]})"
        return f"the {self._name} pool's memory ({self.size[1]:,} MiB)"


class Simulation:
    def __init__(
        self,
        loader: Loader,
        durations: Durations,
        head_start: HeadStart | None = None,
        preview: Preview | None = None,
    ) -> None:
        self.engine = Engine()
        self.now = 0.0
        self.started: list[tuple[str, float]] = []  # each node as its first job starts
        self.already_done = 0
        self.problems: dict[str, Problem] = {}  # by message
        self.seconds_full: Counter[str] = Counter()  # by limit: for how long it held nodes back
        self.unbounded: set[str] = set()  # backends that are taken to have room for all
        self.packed: Counter[str] = Counter()  # by backend: the jobs that would run in allocations
        self.critical_path: list[tuple[str, float]] = []
        self.disk: SimulatedDisk | None = None  # once there is a limit, or a temporary file
        self._loader, self._durations, self._head_start = loader, durations, head_start
        self._backends = Backends(loader.options, loader.site, RunFolder(loader.files[0]), "forecast")
        self._backends.check_settings()
        self._describer = Describer(loader, "forecast", lambda _: None, run_programs=False)
        self._preview = preview or Preview(loader)
        self._ids = count(1)
        self._events: list[tuple[float, int, str, Callable[[], object]]] = []
        self._pools: dict[BackendQueue | str, _SimulatedPool | None] = {}  # a name stands for allocations
        self._pool_of: dict[str, _SimulatedPool] = {}  # by tag
        self._costs: dict[int, defaultdict[int, float]] = {}  # by DAG and node, were there no limits

    def run(self, loaded: LoadedDag) -> DagState:
        engine = self.engine
        root = self._open(loaded, None)
        if self._head_start and self._head_start.limits:
            engine.apply(self._head_start.limits._replace(dag=root.id))
        if root.settings.max_disk:
            self._plan_disk()
        while not engine.closed:
            while action := engine.next_action(self.now) or engine.next_launch(self.now):
                self._perform(action)
            if self.disk and not engine.closed:
                for fact in self.disk.advance(self.now):
                    engine.apply(fact)
                if engine.busy:
                    continue
            if any(self._fill(pool) for pool in self._pools.values() if pool and pool.waiting):
                continue  # a start makes room in the queues behind it
            if not engine.closed and not self._advance():
                break
        if self.disk:
            self.disk.close()
        return root

    def _plan_disk(self) -> None:
        self.disk = SimulatedDisk(self.engine, self._preview.assessor)

    def _apply(self, fact: facts.Fact) -> Subject:
        subject = self.engine.apply(fact)
        if self.disk:
            self.disk.note(fact)
        return subject

    # The engine's actions

    def _perform(self, action: Action) -> None:
        if isinstance(action, actions.Submit):
            if not self.disk or self.disk.gate.admits(*action):
                self._submit(*action)
        elif isinstance(action, actions.Close):
            self._close(action)
        elif isinstance(action, actions.Cancel | actions.Withdraw | actions.Steer):
            self._end(Interrupted(self.now, action.tag, "cancelled"))
        else:
            assert not isinstance(action, actions.Describe)
            subject = self._apply(action)
            if isinstance(action, facts.Launched) and isinstance(subject, JobState):
                self._launch(subject, action.tag)
            elif isinstance(action, facts.ScriptLaunched) and isinstance(subject, ScriptRun):
                self._run_script(subject, action.tag)

    def _open(self, loaded: LoadedDag, outer: tuple[DagState, int] | None) -> DagState:
        dag = loaded.dag
        parent, node = (outer[0], outer[0].graph.names[outer[1]]) if outer else (None, "")
        done = (
            self._head_start.done.get(f"{parent.path}{node}/" if parent else "") if self._head_start else None
        )
        starting_over: Sequence[str] = ()
        forced = False
        if done is None:
            start, plan = self._preview.inner(loaded, *outer) if outer else self._preview.root(loaded)
            done, starting_over, forced = plan.done, start.point.starting_over, start.forced
        place = (parent.id if parent else 0, node)
        opened = facts.DagOpened(
            self.now, next(self._ids), dag.files, dag.folder, 0, *place, done=done, forced=forced
        )
        self._loader.load_into(self.engine, opened, loaded)
        self._apply(opened)
        state = self.engine.dags[opened.dag]
        state.reset_nodes.update(dag.graph.index[name] for name in starting_over)
        if not outer and (targets := self._preview.assessor.targets(state)):
            self.engine.apply(facts.TargetsChosen(self.now, state.id, targets))
        self.already_done += state.done_at_start
        self._costs[state.id] = defaultdict(float)
        if not state.provisioned:
            self.engine.apply(facts.DagProvisioned(self.now, state.id))
        return state

    def _close(self, action: actions.Close) -> None:
        dag = action.dag
        costs = self._costs.pop(dag.id)
        by_node = [costs.get(node, 0) for node in range(dag.nodes.size)]
        nodes = filter(costs.__contains__, longest_chain(dag.graph, by_node))  # not those that were done
        chain = [(dag.graph.names[node], by_node[node]) for node in nodes]
        if dag.parent:
            self._costs[dag.parent.id][dag.parent.graph.index[dag.opened.node]] += sum(
                each for _, each in chain
            )
        else:
            self.critical_path = chain
        self.engine.apply(facts.DagClosed(self.now, dag.id, action.code, action.reason))

    def _submit(self, dag: DagState, node: int) -> None:
        name, number = dag.graph.names[node], next(self._ids)
        if self._head_start and dag.path + name in self._head_start.failed:
            self._apply(facts.NodeFailed(self.now, dag.id, name, 1, "it has failed"))
            return
        is_subdag = dag.specs[node].kind is Kind.SUBDAG
        # What cannot be read may yet be written by an earlier node. It stands as one job.
        jobs: Sequence[Job] = [Job("", (), "", universe="local" if is_subdag else "vanilla")]
        try:
            if not is_subdag:
                jobs = self._describer.jobs(dag, node, number)
            elif not _runs_inside(dag, (inner := self._loader.inner(dag, node)).dag.files):
                self._open(inner, (dag, node))
                return
        except InvalidInput as error:
            self.problems.setdefault(error.problems[0].message, error.problems[0])
        if not self.disk and temporary_names(jobs[0]):
            self._plan_disk()  # and its turn comes again
            return
        cluster = self.engine.apply(facts.Submitted(self.now, dag.id, name, number, len(jobs)))
        assert isinstance(cluster, Cluster)
        self.engine.describe(cluster, jobs, self._backends.queue_for(jobs[0], dag.specs[node].category))

    def _run_script(self, run: ScriptRun, tag: str) -> None:
        dag, spec = run.dag, run.dag.specs[run.node]
        timing = self._durations.of(dag.path + dag.graph.names[run.node])
        seconds = timing.pre if run.kind == "pre" else timing.post
        self._costs[dag.id][run.node] += seconds
        script = spec.script(run.kind)
        code = (spec.pre_skip or 1) if script and script.defer_status == 0 else 0
        self._after(seconds, tag, partial(self._end, Ended(self.now + seconds, tag, code)))

    # The backends

    def _launch(self, job: JobState, tag: str) -> None:
        queue, asked = job.cluster.queue, job.description.resources
        assert queue
        takes_slot = job.description.universe not in ("local", "scheduler", "data")
        if queue not in self._pools:
            size = self._backends.get(queue.backend).capacity() if takes_slot else None
            self._pools[queue] = _SimulatedPool(queue.backend, size) if size else None
        pool = self._pools[queue] or self._allocations_for(job, tag)
        if pool is None:
            self.unbounded.update([queue.backend] if takes_slot else [])
            self._after(self._durations.latency.get(queue.backend, 0), tag, partial(self._start, tag))
            return
        is_service = job.cluster.node in job.cluster.dag.services
        need = need_of("vanilla", asked.cpus, asked.memory_mib, 0, is_service)  # no capacity names its GPUs
        queued = _QueuedJob(tag, (-job.description.priority, job.cluster.rank), need)
        if pool.can_ever_fit(queued):
            pool.add(queued)
            self._pool_of[tag] = pool
        else:
            self._end(Refused(self.now, tag, f"it asks for more than {pool.limit_on(need, pool.size)}"))

    def _allocations_for(self, job: JobState, tag: str) -> _SimulatedPool | None:
        """All the allocations of its backend as one pool, if the job would be packed."""
        launch = job.as_launch(tag, job.description)
        launch.earlier_seconds = self._durations.of_job(job.cluster.dag.path + launch.node, job.process)
        launch.is_service = job.cluster.node in job.cluster.dag.services
        if not (size := self._backends.get(job.backend).packed_capacity(launch)):
            return None
        self.packed[job.backend] += 1
        if job.backend not in self._pools:
            self._pools[job.backend] = _SimulatedPool(f"{job.backend} allocation", size)
        return self._pools[job.backend]

    def _fill(self, pool: _SimulatedPool) -> bool:
        """Start what fits. True if anything did."""
        started = list(iter(pool.take, None))
        for queued in started:
            self._start(queued.tag)
        return bool(started)

    def _start(self, tag: str) -> None:
        if not (job := self.engine.jobs.live.get(tag)):
            return
        cluster, dag = job.cluster, job.cluster.dag
        name = dag.path + cluster.submitted.node
        known = self._durations.of(name).jobs
        spent = self._head_start.seconds_run.get(name, 0) if self._head_start else 0
        if not cluster.begun:
            self.started.append((name, self.now))
            latency = 0 if tag in self._pool_of else self._durations.latency.get(job.backend, 0)
            self._costs[dag.id][cluster.node] += latency + max(max(known) - spent, 0)
        self.engine.apply(Started(self.now, tag))
        if cluster.node in dag.services or cluster.node == dag.provisioner:
            self._costs[dag.id][cluster.node] = 0
        if cluster.node not in dag.services:
            seconds = max(known[job.process % len(known)] - spent, 0)
            self._after(seconds, tag, partial(self._end, Ended(self.now + seconds, tag, 0)))

    def _end(self, event: Ended | Interrupted | Refused) -> None:
        pool = self._pool_of.pop(event.tag, None)
        if pool and not pool.withdraw([event.tag]):
            pool.release(event.tag)
        self.engine.apply(event)

    # The clock

    def _after(self, seconds: float, tag: str, happen: Callable[[], object]) -> None:
        heappush(self._events, (self.now + seconds, next(self._ids), tag, happen))

    def _advance(self) -> bool:
        """False if nothing more will ever happen."""
        timer = self.engine.next_timer
        if timer is not None and not (self._events and self._events[0][0] <= timer):
            self.seconds_full["--starts-per-second"] += timer - self.now  # type: ignore[assignment]
            self.now = timer
            return True
        if not self._events:
            return False
        due, _, tag, happen = heappop(self._events)
        if limit := self._limit_behind(tag):
            self.seconds_full[limit] += due - self.now  # type: ignore[assignment]
        self.now = due
        happen()
        return True

    def _limit_behind(self, tag: str) -> str:
        """The limit under which others wait for this launch to end. While the pool is full, no other matters."""
        engine = self.engine
        for pool in self._pools.values():
            if pool and pool.waiting:
                return pool.limit_on(pool.first_need(), pool.free)
        if self.disk and self.disk.gate.has_waiting_nodes:
            return "the disk limit"
        if script := engine.scripts.get(tag):
            queue = script.dag.ready_pre if script.kind == "pre" else script.dag.ready_post
            return f"-max{script.kind}" if queue.peek() else ""
        job = engine.jobs.live.get(tag)
        dag, node = (job.cluster.dag, job.cluster.node) if job else (None, 0)
        while dag:
            throttle = dag.throttles.get(dag.specs[node].category or "")
            if dag.is_at_max_jobs and dag.count(READY):
                return f"-maxjobs {dag.max_jobs}"
            if throttle and throttle.full and throttle.waiting:
                return f'the category "{throttle.name}" (MAXJOBS {throttle.limit})'
            node = dag.parent.graph.index[dag.opened.node] if dag.parent else 0
            dag = dag.parent
        return ""


def _runs_inside(dag: DagState | None, files: tuple[str, ...]) -> bool:
    """A DAG that runs itself ends by something that only its jobs know."""
    while dag and dag.dag.files != files:
        dag = dag.parent
    return dag is not None
