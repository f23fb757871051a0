"""From what has changed to what runs."""

from dataclasses import dataclass, field
from typing import Literal

from dagman.engine.state.dag import DagState
from dagman.graph.spec import Kind, Role
from dagman.results.comparing.assessment import FORCED, NEW, Assessment, Assessor, Finding, Start
from dagman.results.comparing.changes import ChangeKind
from dagman.results.planning.makers import Makers, Need
from dagman.results.records.history import NEVER_BEGAN

# What becomes of finished nodes that have changed. "redo" and "keep" are the user's word. Without it, a run after
# one that finished is an "update", and one after a failure is to "go on".
Mode = Literal["redo", "update", "go on", "keep"]
TOLERATED: dict[Mode, tuple[ChangeKind, ...]] = {
    "redo": (),
    "update": ("older program",),
    "go on": ("older program", "program", "unchecked", "unknown"),
    "keep": ("older program", "program", "unchecked", "unknown", "work"),
}
NOT_MARKED_DONE = "the run was told to start from before it"
STARTS_OVER = "the run starts over"


@dataclass
class Plan:
    """For one DAG. Nodes go by their full names, except in `done`."""

    mode: Mode
    done: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # of each node that is not done
    may_stay: set[str] = field(default_factory=set)  # those of them that are looked at again at their turn
    dropped: dict[str, str] = field(default_factory=dict)  # those whose results are void from now on
    accepted: list[Finding] = field(default_factory=list)  # done, with a record that is yet to say so
    absent: list[str] = field(default_factory=list)  # nodes that ran, and that the DAG no longer has
    unknown: dict[str, str] = field(default_factory=dict)  # done, though nothing can tell if they changed
    has_running_parent: set[int] = field(default_factory=set)
    has_work: bool = True  # other than SERVICE and PROVISIONER nodes, and a FINAL node that is as it was


def make_plan(assessor: Assessor, start: Start, mode: Mode) -> Plan:
    if start.assessment:
        return plan_from(assessor, start.assessment, mode, start.point.done)
    dag, history = start.dag, None if start.forced else assessor.history
    plan, marked = Plan(mode, start.point.done), set(start.point.done)
    plan.absent = assessor.absent_from(dag) if history else []
    for node, (own_name, spec) in enumerate(zip(dag.graph.names, dag.specs, strict=True)):
        name = dag.path + own_name
        stands = history is not None and history.stands(name)
        if own_name in marked:
            plan.accepted += [] if stands and history and history.result(name) else [Finding(dag, node, None)]
        elif stands and not spec.done:
            plan.reasons[name] = plan.dropped[name] = NOT_MARKED_DONE
        elif not spec.done:
            plan.reasons[name] = STARTS_OVER if start.forced else NEW
        if dag.is_left_out(node):
            plan.reasons.pop(name, None)
    return plan


def plan_from(assessor: Assessor, found: Assessment, mode: Mode, marked: list[str]) -> Plan:
    """`marked` is what a rescue file calls done. Only that can spare a PROVISIONER node."""
    dag, plan, tolerated = found.dag, Plan(mode), TOLERATED[mode]
    names, path = dag.graph.names, dag.path
    runs = found.unfinished | dict.fromkeys(sorted(found.unreached), "the last run did not get to it")
    redoes = mode in ("redo", "update")
    if redoes and not assessor.history.is_empty:
        changed = {node: change.why for node, change in found.changed.items() if change.kind not in tolerated}
        if mode == "update" and _has_only_unknown_changes(found, runs, changed):
            plan.unknown, changed = {path + names[node]: why for node, why in changed.items()}, {}
        runs |= changed
        spread = _Spread(assessor, found, runs, plan.has_running_parent)
        # A parent that runs may yet put a file back as it was.
        sure = changed.keys() - found.changed_inside - plan.has_running_parent | spread.needed
        sure |= {node for node, why in changed.items() if why == FORCED}
        plan.dropped = {path + names[node]: runs[node] for node in sorted(sure)} | spread.needed_inside
    plan.dropped |= {path + names[node]: runs[node] for node in found.asked_for}
    plan.dropped |= {name: why for name, why in assessor.loader.options.outdated.items() if not path}
    plan.has_work = not all(map(dag.is_left_out, runs))
    for node in dag.graph.special:
        if not (dag.specs[node].role is Role.PROVISIONER and names[node] in marked):
            runs[node] = f"a {dag.specs[node].role.value} node always runs"
        if redoes and (why := _change_of_final(assessor, dag, node)):
            runs[node], plan.has_work = why, True
    plan.reasons = {path + names[node]: runs[node] for node in sorted(runs) if not dag.is_left_out(node)}
    plan.may_stay = {name for name in plan.reasons if assessor.history.stands(name)} - plan.dropped.keys()
    plan.may_stay -= {path + names[node] for node in dag.graph.special}
    plan.done = [name for node, name in enumerate(names) if node not in runs and not dag.specs[node].done]
    plan.absent = found.absent + assessor.absent_in(dag, plan.done)  # the other sub-DAGs tell at their turn
    plan.accepted = [
        each
        for each in found.findings
        if (each.change is None or mode == "keep" or (mode == "go on" and each.change.kind == "program"))
        and each.name not in plan.dropped
    ]
    return plan


def _has_only_unknown_changes(found: Assessment, runs: dict[int, str], changed: dict[int, str]) -> bool:
    """A DAG that nobody is known to have touched is neither repeated nor asked about. It does not succeed either."""
    has_other_work = found.dag.parent is not None or not all(map(found.dag.is_left_out, runs))
    return not has_other_work and all(found.changed[node].kind == "unknown" for node in changed)


def _change_of_final(assessor: Assessor, dag: DagState, node: int) -> str:
    history, name = assessor.history, dag.path + dag.graph.names[node]
    if dag.specs[node].role is not Role.FINAL or dag.specs[node].noop or dag.wanted is not None:
        return ""
    if history.state(name) == NEVER_BEGAN:
        return NEW
    result = history.result(name) if history.stands(name) else None
    return assessor.comparer.change_of_final(dag, node, result) if result else ""


def bound_to_fail(found: Assessment, plan: Plan) -> list[tuple[str, str]]:
    """The finished nodes that would lose their results and then fail, since nothing brings the files they lack."""

    def may_get_files(dag: DagState, node: int) -> bool:
        is_after_others = (
            node in plan.has_running_parent if dag is found.dag else dag.graph.parent_counts[node]
        )
        return bool(is_after_others or dag.specs[node].pre)

    return [
        (each.name, each.change.why)
        for each in found.findings
        if each.change
        and each.change.would_fail
        and not any(may_get_files(*outer) for outer in each.dag.with_outer_nodes(each.node))
    ]


class _Spread:
    """Adds to `runs` all descendants, and the makers of what they need and a run has since deleted or altered."""

    def __init__(
        self, assessor: Assessor, found: Assessment, runs: dict[int, str], reached: set[int]
    ) -> None:
        self._assessor, self._found, self._runs, self._reached = assessor, found, runs, reached
        self._dag, self._makers = found.dag, Makers(assessor, found.dag)
        self.needed: set[int] = set()
        self.needed_inside: dict[str, str] = {}  # nodes of its sub-DAGs, by full name, with why
        self._sure = runs.keys() - found.unreached  # the others may stay done, and then need nothing
        self.unmet: list[Need] = []  # what none of its nodes makes
        dag, graph, size = self._dag, self._dag.graph, len(self._dag.graph.names)
        self._unseen = unseen = [(node, node) for node in reversed(runs)]
        while unseen:
            vertex, cause = unseen.pop()
            if vertex < size and not dag.is_left_out(vertex):
                self._meet_needs(vertex)
            for child in graph.successors(vertex):
                if child not in reached and not (child < size and dag.specs[child].done):
                    reached.add(child)
                    if child >= size:
                        unseen.append((child, cause))
                    elif child not in runs or dag.specs[child].kind is Kind.SUBDAG:
                        # Of a sub-DAG, more may run now.
                        runs.setdefault(child, self._because_of(cause))
                        unseen.append((child, child))

    def _because_of(self, parent: int) -> str:
        name = self._dag.path + self._dag.graph.names[parent]
        return (
            f"it comes after {name}, which is new" if self._runs.get(parent) == NEW else f"{name} runs again"
        )

    def _meet_needs(self, node: int) -> None:
        dag, makers = self._dag, self._makers
        if not (dag.graph.parent_counts[node] or dag.parent):
            return
        for need in (*makers.needs(node), *self._unmet_inside(node)):
            if not (names := makers.declaring(need) or makers.likely(need, node)):
                self.unmet.append(need)
            for name in names:
                self._add_maker(name, need, is_sure=node in self._sure or not need.is_temporary)

    def _unmet_inside(self, node: int) -> list[Need]:
        assessor, found = self._assessor, self._found
        if not (self._dag.specs[node].kind is Kind.SUBDAG and assessor.history.altered):
            return []
        if (inner := assessor.inside(self._dag, node)) is None:
            return []
        is_in_part = (node in found.changed_inside or node in found.unfinished) and node not in self._reached
        nodes = [*inner.unfinished, *inner.changed] if is_in_part else range(len(inner.dag.specs))
        return _Spread(assessor, inner, dict.fromkeys(nodes, ""), set()).unmet

    def _add_maker(self, name: str, need: Need, *, is_sure: bool = True) -> None:
        """If it is not sure, the manager has the file made again when its reader turns out to run."""
        dag, runs, node = self._dag, self._runs, self._makers.outermost(name)
        if node is None or name == need.reader or dag.specs[node].done:
            return
        # Its record must stay, to tell the reader what is missing.
        if need.is_temporary and dag.specs[node].noop:
            return
        if node in self.needed or name in self.needed_inside or not self._assessor.history.stands(name):
            return
        if not is_sure:
            if node not in runs:
                runs[node] = need.why
                self._unseen.append((node, node))
            return
        if node not in self._sure:
            self._unseen.append((node, node))
        if node in self._reached or node not in self._sure:
            runs[node] = need.why
        self._sure.add(node)
        if name == dag.path + dag.graph.names[node]:
            self.needed.add(node)
            return
        self.needed_inside[name] = need.why
        for its_need in self._makers.needs_as_recorded(name):
            for maker in self._makers.declaring(its_need):
                self._add_maker(maker, its_need)
