"""The steps of a run, with those of its sub-DAGs, as far as they have come."""

from collections.abc import Sequence

from dagman.disk.model import PlanStep, StepProgress, Workspace
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, POST, SUBMITTED
from dagman.graph.analysis import levels_of, topological_order
from dagman.graph.spec import Kind, Role


class RunSteps:
    """A sub-DAG's nodes come after the parents of its node, and before that node itself."""

    def __init__(self, root: DagState, workspace: Workspace) -> None:
        self._workspace = workspace
        self.all: list[PlanStep] = []  # each after its parents
        self.by_name: dict[str, PlanStep] = {}
        # Each node's level in its DAG, and its file there.
        self.stage: dict[PlanStep, tuple[int, object]] = {}
        # Sub-DAGs that may run twice, with the steps inside.
        self.repeating: dict[PlanStep, list[PlanStep]] = {}
        self._written: set[str] = set()  # the outputs of the steps so far
        self._free: set[PlanStep] = set()  # they wait for no parent, though a WEAK one may have failed
        self._add_dag(root, None, is_open=True, outer_done=False, after=())
        for step in self.all:
            for parent in step.parents:
                parent.children.append(step)
            # A sub-DAG that is still open may be bound to fail, which the DAG around it has yet to hear.
            is_ahead = step.progress is StepProgress.TO_RUN or (
                step.is_subdag and step.progress is StepProgress.ADMITTED
            )
            if is_ahead and step not in self._free:
                step.is_doomed |= any(parent.is_doomed for parent in step.parents)

    def _add_dag(
        self,
        dag: DagState,
        entry: PlanStep | None,
        *,
        is_open: bool,
        outer_done: bool,
        after: Sequence[str] | None,
    ) -> list[PlanStep]:
        """`after` is None if no node of a sub-DAG that is not open can be counted on to stay done."""
        graph, size, levels = dag.graph, len(dag.graph.names), levels_of(dag.graph)
        steps: dict[int, PlanStep] = {}
        for vertex in topological_order(graph):
            step = steps[vertex] = PlanStep(dag.path + graph.names[vertex] if vertex < size else "")
            step.parents = [steps[each] for each in dict.fromkeys(graph.predecessors(vertex))]
            if entry and not step.parents:
                step.parents = [entry]
            if is_open and not (dag.nodes.unmet[vertex] or vertex in dag.inners):
                self._free.add(step)
            if vertex >= size:
                _settle_meeting_point(step)
                step.is_doomed = is_open and dag.nodes.states[vertex] == FUTILE
            else:
                spec, source = dag.specs[vertex], graph.sources[vertex]
                if is_open:
                    step.progress = _progress_in(dag, vertex)
                    step.is_doomed = dag.nodes.states[vertex] in (FAILED, FUTILE)
                elif outer_done or spec.done or self._stays_done(step, after):
                    step.progress = StepProgress.DONE
                elif spec.role is not Role.NORMAL:
                    step.progress = StepProgress.LEFT_OUT
                step.is_switched_off = spec.done or spec.noop
                step.says = self._workspace.files_of(dag, vertex)
                self._note_unwritten_description(step)
                if spec.kind is Kind.SUBDAG and not spec.noop:
                    self._add_inside(dag, vertex, step, is_open=is_open)
                self._written.update(step.says.outputs, step.says.temporary)
                self.by_name[step.name] = step
                self.stage[step] = levels[vertex], source if isinstance(source, str) else None
            self.all.append(step)
        return [*steps.values()]

    def _stays_done(self, step: PlanStep, after: Sequence[str] | None) -> bool:
        return (
            after is not None
            and all(parent.progress is StepProgress.DONE for parent in step.parents)
            and self._workspace.stays_done(step.name, after)
        )

    def _note_unwritten_description(self, step: PlanStep) -> None:
        """If another node writes its submit or DAG file, what is there now is of an earlier run."""
        if step.says.description in self._written:
            step.says = step.says._replace(is_open=True)

    def _add_inside(self, dag: DagState, node: int, step: PlanStep, *, is_open: bool) -> None:
        step.is_subdag = True
        inner = live = dag.inners.get(node) if is_open else None
        is_done = step.progress is StepProgress.DONE
        has_closed = is_open and not live and dag.nodes.states[node] in (SUBMITTED, POST, FAILED)
        is_final_text = is_done or has_closed or not (step.says.is_open or dag.specs[node].pre)
        if not live and is_final_text:
            inner = self._workspace.inner(dag, node)
        step.says = step.says._replace(is_open=inner is None, is_unreadable=inner is None)
        if inner is None:
            return
        entry = PlanStep()
        entry.parents, entry.subdag = step.parents, step
        _settle_meeting_point(entry)
        first = len(self.all)
        self.all.append(entry)
        goes_on = has_closed or not (dag.starts_over(node) or dag.retries_used.get(node))
        after = [dag.path + dag.graph.names[each] for each in dag.graph.parents(node)] if goes_on else None
        inside = self._add_dag(inner, entry, is_open=bool(live), outer_done=is_done, after=after)
        step.parents = [entry, *(each for each in inside if each.progress is not StepProgress.LEFT_OUT)]
        for each in self.all[first:]:
            each.is_doomed |= step.is_doomed
            each.is_switched_off |= step.is_switched_off
            if step.progress is StepProgress.LEFT_OUT and each.progress is StepProgress.TO_RUN:
                each.progress = StepProgress.LEFT_OUT
        if dag.specs[node].retries or dag.specs[node].post:
            self.repeating[step] = self.all[first:]


def _progress_in(dag: DagState, node: int) -> StepProgress:
    if dag.nodes.states[node] == DONE:
        return StepProgress.DONE
    if dag.specs[node].role is not Role.NORMAL or dag.is_left_out(node):
        return StepProgress.LEFT_OUT
    return StepProgress.ADMITTED if node in dag.attempts else StepProgress.TO_RUN


def _settle_meeting_point(step: PlanStep) -> None:
    if all(parent.progress is StepProgress.DONE for parent in step.parents):
        step.progress = StepProgress.DONE
