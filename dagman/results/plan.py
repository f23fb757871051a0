"""From what has changed to what runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.graph.spec import Kind, Role
from dagman.loading.jobs import RunNumbers
from dagman.results.assessment import FORCED, NEW, Assessment, Assessor, Finding, Start
from dagman.results.changes import ChangeKind
from dagman.results.record import ABSENT, LOT, is_remote
from dagman.results.remote import shown_key

# What becomes of finished nodes that have changed. "redo" and "keep" are the user's word. Without it, a run after
# one that finished is an "update", and one after a failure is to "go on".
Mode = Literal["redo", "update", "go on", "keep"]
TOLERATED: dict[Mode, tuple[ChangeKind, ...]] = {
    "redo": (),
    "update": ("older program",),
    "go on": ("older program", "program", "unchecked"),
    "keep": ("older program", "program", "unchecked", "work"),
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
    has_running_parent: set[int] = field(default_factory=set)
    has_work: bool = True  # other than FINAL, SERVICE and PROVISIONER nodes


def make_plan(assessor: Assessor, start: Start, mode: Mode) -> Plan:
    if start.assessment:
        return plan_from(assessor, start.assessment, mode, start.point.done)
    dag, history = start.dag, None if start.forced else assessor.history
    plan, marked = Plan(mode, start.point.done), set(start.point.done)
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
        runs |= changed
        needed = _Spread(assessor, dag, runs, plan.has_running_parent).needed
        # A parent that runs may yet put a file back as it was.
        sure = changed.keys() - found.changed_inside - plan.has_running_parent | needed
        sure |= {node for node, why in changed.items() if why == FORCED}
        plan.dropped = {path + names[node]: runs[node] for node in sorted(sure)}
    plan.dropped |= {name: why for name, why in assessor.loader.options.outdated.items() if not path}
    plan.has_work = not all(map(dag.is_left_out, runs))
    for node in dag.graph.special:
        if not (dag.specs[node].role is Role.PROVISIONER and names[node] in marked):
            runs[node] = f"a {dag.specs[node].role.value} node always runs"
    plan.reasons = {path + names[node]: runs[node] for node in sorted(runs) if not dag.is_left_out(node)}
    plan.may_stay = {name for name in plan.reasons if assessor.history.stands(name)} - plan.dropped.keys()
    plan.may_stay -= {path + names[node] for node in dag.graph.special}
    plan.done = [name for node, name in enumerate(names) if node not in runs and not dag.specs[node].done]
    plan.accepted = [
        each
        for each in found.findings
        if (each.change is None or mode == "keep" or (mode == "go on" and each.change.kind == "program"))
        and each.name not in plan.dropped
    ]
    return plan


class _Spread:
    """Adds to `runs` all descendants, and the makers of what they need and a run has since deleted or altered."""

    def __init__(self, assessor: Assessor, dag: DagState, runs: dict[int, str], reached: set[int]) -> None:
        self._assessor, self._dag = assessor, dag
        self.needed: set[int] = set()
        graph, size = dag.graph, len(dag.graph.names)
        unseen = [(node, node) for node in reversed(runs)]
        while unseen:
            vertex, cause = unseen.pop()
            for maker, why in (
                self._makers_for(vertex) if vertex < size and not dag.is_left_out(vertex) else ()
            ):
                if maker not in runs:
                    unseen.append((maker, maker))
                if maker not in self.needed:
                    if maker in reached or maker not in runs:
                        runs[maker] = why
                    self.needed.add(maker)
            for child in graph.successors(vertex):
                if child not in reached and not (child < size and dag.specs[child].done):
                    reached.add(child)
                    if child >= size:
                        unseen.append((child, cause))
                    elif child not in runs:
                        runs[child] = f"{self._name(cause)} runs again"
                        unseen.append((child, child))

    def _name(self, node: int) -> str:
        return self._dag.path + self._dag.graph.names[node]

    def _stands(self, node: int) -> bool:
        return self._assessor.history.stands(self._name(node)) and not self._dag.specs[node].done

    def _makers_for(self, node: int) -> Iterator[tuple[int, str]]:
        dag, name = self._dag, self._name(node)
        if not dag.graph.parent_counts[node]:
            return
        for key in filter(self._is_spoilt, self._reads(node)):
            if (maker := self._makers.get(key)) is not None:
                makers = [maker] if maker != node else []
            else:  # a parent that declares no outputs may have made it
                makers = [each for each in dag.graph.parents(node) if not self._declares_outputs(each)]
            is_lot = key.startswith(LOT)
            what = (
                "the space, which was released"
                if is_lot
                else f"{shown_key(key)}, which is no longer as it was made"
            )
            yield from ((each, f"{name} needs {what}") for each in makers if self._stands(each))

    def _reads(self, node: int) -> set[str]:
        history, observer = self._assessor.history, self._assessor.observer
        result = history.result(self._name(node))
        keys = {*result.inputs, *result.programs, *result.description} if result else set()
        if history.altered or self._dag.specs[node].kind is Kind.DATA:
            with suppress(InvalidInput):
                work = observer.work_as_then(self._dag, node, (result and result.numbers) or RunNumbers())
                keys.update(work.inputs, [] if result else history.altered.keys() & observer.named(work))
        return keys

    def _is_spoilt(self, key: str) -> bool:
        history, stamper = self._assessor.history, self._assessor.observer.stamper
        if key.startswith(LOT):
            return key in self._released
        if is_remote(key):
            return (
                history.altered.get(key) == ABSENT
                and self._assessor.observer.remote.answers.get(key, ABSENT) == ABSENT
            )
        now = stamper.glance(key, 0)
        if now == ABSENT:
            return True
        return key in history.altered and key in self._makers and now[:2] == history.altered[key][:2]

    def _declares_outputs(self, node: int) -> bool:
        result = self._assessor.history.result(self._name(node))
        return bool(result and result.outputs)

    @cached_property
    def _makers(self) -> dict[str, int]:
        """Of two nodes with one output, the first makes it, and the other updates it."""
        history = self._assessor.history
        nodes = sorted(range(len(self._dag.graph.names)), key=lambda node: -history.began(self._name(node)))
        results = ((node, history.result(self._name(node))) for node in nodes)
        return {key: node for node, result in results if result for key in result.outputs}

    @cached_property
    def _released(self) -> set[str]:
        history = self._assessor.history
        results = map(history.result, filter(history.stands, history.names()))
        return {key for result in results if result for key in result.touched if key.startswith(LOT)}
