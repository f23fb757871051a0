"""Letting nodes start when the disk has room for them. It does no I/O of its own, so a forecast uses it too.

A node that must wait leaves the engine's queue, and is put back when it has its room. No fact tells of either: all
follows from the state of the nodes and the files, so after a kill it is simply worked out again.
"""

from collections import Counter
from collections.abc import Callable
from heapq import heapify, heappop, heappush

from dagman.common.units import spell_size
from dagman.disk.model import PlanStep, StepProgress, TemporaryFile, Workspace
from dagman.disk.plan import DiskPlan, as_limit
from dagman.disk.sizes import SizeEstimates
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.stall import free_slots, stands_still
from dagman.engine.state import moves
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import PRE, READY

_CHANGE_THE_PLAN = (
    facts.DagOpened,
    facts.DagReloaded,
    facts.NodesReset,
    facts.NodesHeld,
    facts.TargetsChosen,
)
_CHANGE_NO_NODE = (facts.DiskUsed, facts.DiskOrderChosen, facts.FilesChanged, facts.DigestsTaken)
_MOST_BUSY = 0.2  # the share of the time that planning afresh may take


class DiskGate:
    """Call `admits` before a node begins, `note` after each fact, and `advance` when the engine has no more actions.
    Delete the files in `spent`, and tell `release`."""

    def __init__(
        self,
        engine: Engine,
        workspace: Workspace,
        clock: Callable[[], float] = lambda: 0.0,
        most_unmeasured: int = 0,
    ) -> None:
        """Without a limit, only `most_unmeasured` like nodes make temporary files at once until one has ended."""
        assert engine.root
        self.engine, self._workspace, self._clock = engine, workspace, clock
        self._most_unmeasured = most_unmeasured
        self._estimates = SizeEstimates(workspace)
        self._waiting: dict[str, tuple[DagState, int]] = {}  # by full name
        # Their places in the order: of those that add no temporary file, and of those that do.
        self._queues: tuple[list[int], list[int]] = [], []
        self._unmeasured: Counter[object] = Counter()  # by kind
        # By kind: they wait for the size of a like node.
        self._measured_first: dict[object, list[PlanStep]] = {}
        self._ranked: set[DagState] = set()
        self._replan_after = 0.0
        self.spent: dict[str, TemporaryFile] = {}  # by key
        # The running nodes that write far more than was expected. No temporary file is begun until they end.
        self.outgrowing: set[str] = set()
        self.is_outdated = False  # then nothing is admitted or deleted until there is a new plan
        self._is_plan_new = True  # nothing has happened since it was made
        self.plan = DiskPlan(engine.root, workspace, self._estimates)
        self._take_up_plan()

    def admits(self, dag: DagState, node: int) -> bool:
        """If not, the node waits here."""
        name = dag.path + dag.graph.names[node]
        self._waiting.pop(name, None)
        if node in dag.attempts or node in dag.graph.special:
            return True
        step = self.plan.steps.get(name)
        if self.is_outdated and step and step.progress is not StepProgress.ADMITTED:
            step = None
        if step and step.progress is StepProgress.TO_RUN:
            self._look_at_sources(step)
            is_first = not any(self._queues)
            if self._may_start(step) and (is_first or not self.plan.budget.needs_room(step)):
                self._admit(step)
        if step and step.progress is not StepProgress.TO_RUN:
            return True
        dag.queue_keys[node] = None
        self._waiting[name] = dag, node
        if step:
            heappush(self._queues[bool(step.new_bytes)], step.place)
        return False

    def note(self, fact: facts.Fact) -> None:
        self._is_plan_new &= isinstance(fact, _CHANGE_NO_NODE)
        if isinstance(fact, facts.NodeDone | facts.NodeRetried | facts.NodeFailed):
            if step := self.plan.steps.get(self.engine.dags[fact.dag].path + fact.node):
                self._node_ended(step, fact)
                if step.is_subdag and step.says.is_open and isinstance(fact, facts.NodeDone) and fact.kept:
                    self.outdate()  # its file was yet to be written, so the plan lacks its nodes
        elif isinstance(fact, _CHANGE_THE_PLAN) or (isinstance(fact, facts.DagClosed) and fact.reason):
            self.outdate()

    def outdate(self) -> None:
        self.is_outdated = True
        self.spent.clear()

    def follow(self, engine: Engine) -> None:
        """Go on with an engine that has replayed the run, and so has all ready nodes in its queues."""
        self.engine = engine
        self._waiting.clear()
        self.outdate()

    def release(self, file: TemporaryFile) -> None:
        del self.spent[file.key]
        self.plan.budget.release(file)

    def take_back(self, name: str) -> None:
        """The room of a node that has not started after all. It has to ask again."""
        if (step := self.plan.steps.get(name)) and step.progress is StepProgress.ADMITTED:
            self.plan.budget.take_back(step, [None] * len(step.files))
        self.outdate()

    def expected_bytes(self, step: PlanStep) -> int:
        """By all that is known now, which may be more than when it was admitted."""
        return sizes.total if (sizes := self._estimates.of(step)) else 0

    def advance(self) -> None:
        """Give room to the nodes that wait: first to those that finish a branch, then by the order."""
        if self.is_outdated:
            if self._clock() < self._replan_after:
                return
            self.replan()
        for queue in self._queues:
            while queue:
                step = self.plan.budget.order[queue[0]]
                if self._is_waiting(step):
                    if self._awaits_like_node(step):
                        self._measured_first.setdefault(step.kind, []).append(step)
                    elif self._may_start(step):
                        self._let_in(step)
                    else:
                        break
                heappop(queue)

    def replan(self) -> None:
        assert self.engine.root
        began = self._clock()
        self.plan = DiskPlan(self.engine.root, self._workspace, self._estimates, self.plan.budget.limit)
        self._take_up_plan()
        self._replan_after = began + (self._clock() - began) / _MOST_BUSY

    def end_stall(self, now: float) -> list[facts.Fact]:
        """If nothing runs and nodes wait for room: start one, or return the facts that free a slot or end the run."""
        engine = self.engine
        if (
            not self._waiting
            or self.spent
            or self.is_outdated
            or engine.busy
            or not stands_still(engine, now)
        ):
            return []
        if not self._is_plan_new:  # nodes have failed, or sizes have become known
            self.replan()
            self.advance()
            if self.spent or engine.busy:
                return []
        waiting = sorted(filter(self._is_waiting, self._waiting_steps()), key=lambda step: step.place)
        may_be_mended = engine.jobs.stuck or any(dag.held_back or dag.halted for dag in engine.dags.values())
        if not waiting or may_be_mended:
            return []
        if freed := free_slots(now, self._waiting.values()):
            return freed
        if step := self._last_resort(waiting):
            self._let_in(step)
            return []
        assert engine.root
        return (
            [] if engine.root.stop else [facts.DagStopping(now, engine.root.id, "drained", self._why_stuck())]
        )

    @property
    def has_waiting_nodes(self) -> bool:
        return bool(self._waiting)

    def why_waiting(self) -> str:
        """Empty if no node waits for room."""
        budget = self.plan.budget
        places = [queue[0] for queue in self._queues if queue]
        if not places:
            kinds = [steps[0] for steps in self._measured_first.values()]
            return (
                f"it waits for disk space, until a node like {kinds[0].name} has shown its size"
                if kinds
                else ""
            )
        step = budget.order[min(places)]
        if first := budget.measured or (step if step.is_size_unknown and self.plan.max_disk else None):
            return f"it waits for disk space: {first.name} runs alone, as the first of its kind, to show its size"
        if self.outgrowing and step.new_bytes:
            return f"it waits for disk space: {min(self.outgrowing)} writes more than was expected"
        limit = "the disk limit" if self.plan.max_disk else "the free space"
        return (
            f"it waits for disk space: {spell_size(budget.used)} of {limit} of {spell_size(budget.limit)} is taken, "
            f"and {step.name} is next with {spell_size(step.new_bytes + step.lasting)}"
        )

    def _take_up_plan(self) -> None:
        plan = self.plan
        self.is_outdated, self._is_plan_new = False, True
        self.spent = {file.key: file for file in plan.spent_files()}
        self._measured_first.clear()
        self._unmeasured = Counter(
            step.kind
            for step in plan.budget.order
            if step.progress is StepProgress.ADMITTED and step.is_size_unknown
        )
        self._queues = [], []
        for step in filter(self._is_waiting, self._waiting_steps()):
            self._look_at_sources(step)
            self._queues[bool(step.new_bytes)].append(step.place)
        for queue in self._queues:
            heapify(queue)
        for dag in self.engine.dags.values() if plan.readers.files else ():
            if dag.settings.order != "critical-path":
                self._rank(dag)
        self._ranked.intersection_update(self.engine.dags.values())

    def _rank(self, dag: DagState) -> None:
        """So that the engine and the backends, too, take a file's readers before the makers of new files."""
        steps, end = self.plan.steps, len(self.plan.budget.order)
        ranks = [end - steps[dag.path + name].place for name in dag.graph.names]
        dag.work_behind = [*ranks, *[0] * dag.graph.junctions]
        if dag not in self._ranked:
            self._ranked.add(dag)
            for node in dag.nodes.having(READY):
                if dag.queue_keys[node] is not None:
                    moves.enqueue(dag, node)

    def _waiting_steps(self) -> list[PlanStep]:
        return [self.plan.steps[name] for name in self._waiting if name in self.plan.steps]

    def _is_waiting(self, step: PlanStep) -> bool:
        """A stop or a command may have taken it away meanwhile."""
        if (place := self._waiting.get(step.name)) and is_set_aside(self.engine, *place):
            return step.progress is StepProgress.TO_RUN
        self._waiting.pop(step.name, None)
        return False

    def _look_at_sources(self, step: PlanStep) -> None:
        if sizes := self._estimates.look_at_sources(step):
            self.plan.budget.resize(step, sizes)

    def _awaits_like_node(self, step: PlanStep) -> bool:
        if self.plan.max_disk or not (step.is_size_unknown and step.files):
            return False
        return 0 < self._most_unmeasured <= self._unmeasured[step.kind]

    def _may_start(self, step: PlanStep) -> bool:
        budget = self.plan.budget
        if self._awaits_like_node(step) or (self.plan.max_disk and step.is_size_unknown and self.spent):
            return False
        if self.outgrowing and step.new_bytes:
            return False
        return not budget.needs_room(step) or budget.allows(step)

    def _admit(self, step: PlanStep) -> None:
        self.plan.budget.admit(step)
        self._unmeasured[step.kind] += step.is_size_unknown

    def _let_in(self, step: PlanStep) -> None:
        self._admit(step)
        moves.enqueue(*self._waiting.pop(step.name))

    def _node_ended(
        self, step: PlanStep, fact: facts.NodeDone | facts.NodeRetried | facts.NodeFailed
    ) -> None:
        budget = self.plan.budget
        if step.progress is StepProgress.ADMITTED:
            self._unmeasured[step.kind] -= step.is_size_unknown
        there = [self._workspace.size_now(file.key) for file in step.files]
        if not isinstance(fact, facts.NodeDone):
            if step.progress is StepProgress.ADMITTED:
                budget.take_back(step, there)
        elif step.progress is not StepProgress.DONE:
            spent = budget.finish(step, there)
            self.spent.update({} if self.is_outdated else {file.key: file for file in spent})
            for other, sizes in () if fact.kept else self._estimates.learn(step):
                budget.resize(other, sizes)
        for other in self._measured_first.pop(step.kind, ()):
            heappush(self._queues[True], other.place)

    def _last_resort(self, waiting: list[PlanStep]) -> PlanStep | None:
        """The free space is no promise, and so no reason to end a run. Under a limit, a step that is not sure to
        leave a way to the end is still better than none, if the one before it is held up by something else."""
        budget = self.plan.budget
        if not self.plan.max_disk:
            return waiting[0]
        first = budget.next_in_order
        if first and first.is_doomed:
            waiting = [step for step in waiting if not step.new_bytes]
        elif first is waiting[0]:
            waiting = [first]
        return next(filter(budget.fits_now, waiting), None)

    def _why_stuck(self) -> str:
        plan = self.plan
        if not any(step.is_doomed for step in plan.budget.order):
            return (
                f"{plan.why_too_small()}. Go on with --max-disk {as_limit(plan.peak.size).replace(' ', '')}"
            )
        return (
            f"nodes have failed, and the others cannot go on within the disk limit of {spell_size(plan.max_disk)}: "
            f"{spell_size(plan.kept_by_failures())} of temporary files are kept for another try"
        )


def is_set_aside(engine: Engine, dag: DagState, node: int) -> bool:
    """Whether a node that was taken out of the engine's queues is still as it was left."""
    return (
        engine.dags.get(dag.id) is dag
        and dag.nodes.states[node] in (PRE, READY)
        and dag.queue_keys[node] is None
        and not (node in dag.attempts or node in dag.delayed or node in dag.held_back)
    )
