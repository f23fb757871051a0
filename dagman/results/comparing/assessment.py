"""Which of a DAG's finished nodes have changed, and where a run of it starts from."""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dagman.common.problems import InvalidInput
from dagman.condor import rescue
from dagman.engine.state.dag import DagState
from dagman.folder.layout import RunFolder
from dagman.graph.analysis import nodes_needed_for
from dagman.graph.spec import Kind, Role
from dagman.language.dag import read_marks
from dagman.loading.dags import Loader
from dagman.loading.jobs import RunNumbers
from dagman.results.comparing.changes import GRAVITY, UNREADABLE, Comparer, NodeChange, RenewedStamps, graver
from dagman.results.comparing.left_files import LeftFiles
from dagman.results.comparing.parents import NewerParents
from dagman.results.nodes.observing import Observer
from dagman.results.nodes.targets import targets_in
from dagman.results.records.history import (
    BEGAN,
    DROPPED,
    FAILED,
    IS_ASKED_FOR,
    NEVER_BEGAN,
    STANDS,
    History,
    LastOpening,
)
from dagman.results.records.record import ABSENT, Result, is_remote
from dagman.settings import Options

NEW = "it has not run before"
FORCED = "starting over was asked for"
_WHY_UNFINISHED = {NEVER_BEGAN: NEW, BEGAN: "it did not finish last time", FAILED: "it failed last time"}


class Finding(NamedTuple):
    dag: DagState
    node: int
    change: NodeChange | None  # None: its result counts as current, and has no record yet

    @property
    def name(self) -> str:
        return self.dag.path + self.dag.graph.names[self.node]


@dataclass
class Assessment:
    """Any ordinary node that is in neither `unfinished` nor `unreached` is finished."""

    dag: DagState
    unfinished: dict[int, str] = field(default_factory=dict)  # with why each has to run
    # Their results stand, but the last run was to look again.
    unreached: set[int] = field(default_factory=set)
    changed: dict[int, NodeChange] = field(default_factory=dict)
    # The sub-DAGs among those that are themselves as before.
    changed_inside: set[int] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)  # node by node, of its sub-DAGs too
    asked_for: set[int] = field(default_factory=set)  # targets that run only to make a temporary file again
    absent: list[str] = field(
        default_factory=list
    )  # by full name: nodes that ran, and that the DAG no longer has


class Start(NamedTuple):
    dag: DagState  # as it would be before it opens
    point: rescue.StartingPoint
    forced: bool = False
    assessment: Assessment | None = None  # None: `point` is taken at its word
    had_finished: bool = False  # whether its last run got through
    targets: Sequence[str] = ()  # the nodes that --only names


class Assessor:
    """Reads the journal and looks at files. It changes nothing."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.observer = Observer(loader)
        self.folder = RunFolder(loader.files[0])
        # By the full name of a finished sub-DAG: the finished nodes that it no longer has, at any depth.
        self.absent_inside: dict[str, list[str]] = {}
        self.renewed: RenewedStamps = {}
        # By path, if a run has started over: the nodes of each DAG that was looked at. The history does not have
        # those that left it before that run.
        self.nodes_after_start_over: dict[str, Mapping[str, int]] = {}
        # During `assess`: nodes that no left file has outdated so far.
        self._compared: list[str] | None = None

    @cached_property
    def history(self) -> History:
        return History(self.folder)

    @cached_property
    def comparer(self) -> Comparer:
        return Comparer(self.observer, self.history, self.renewed)

    @cached_property
    def _left(self) -> LeftFiles:
        return LeftFiles(self.history, self.observer)

    def close(self) -> None:
        if "history" in vars(self):
            self.history.close()

    def targets(self, dag: DagState) -> list[str]:
        """Of the outermost DAG. Raises `InvalidInput` if --only names what is not there."""
        words = self.loader.options.only
        return targets_in(dag, words, self.loader.folder, self.observer) if words else []

    def start(self, dag: DagState, options: Options) -> Start:
        if not options.only:
            return self._start_of_all(dag, options)
        targets = self.targets(dag)
        dag.wanted = nodes_needed_for(dag.graph, map(dag.graph.index.__getitem__, targets))
        # -force repeats the chosen nodes, and must not void the results of the others.
        start = self._start_of_all(dag, options._replace(force=False))._replace(targets=targets)
        if options.force and not start.assessment:
            done = {dag.graph.index[name] for name in start.point.done}
            start = start._replace(assessment=self.assess(dag, done))
        if found := start.assessment:
            _leave_out_changes(found, are_due=start.had_finished or options.by_records)
            for node in map(dag.graph.index.__getitem__, targets) if self.history.temporary else ():
                if node not in found.changed and (key := self._deleted_temporary_file(dag, node)):
                    found.unfinished[node] = f"its temporary file {key} {IS_ASKED_FOR}"
                    found.asked_for.add(node)
            for node in dag.wanted.difference(found.unfinished, dag.graph.special) if options.force else ():
                if not dag.specs[node].done:
                    found.changed[node] = NodeChange("work", FORCED)
                    found.changed_inside.discard(node)
        return start

    def _deleted_temporary_file(self, dag: DagState, node: int) -> str:
        history, name = self.history, dag.graph.names[node]
        result = history.result(name) if history.stands(name) else None
        keys = (key for key in (result.outputs if result else ()) if key in history.temporary)
        return next((key for key in keys if not self.observer.stamper.exists(key)), "")

    def _start_of_all(self, dag: DagState, options: Options) -> Start:
        """DAGMan's flags keep their meaning, and so does a rescue file that is not as the last run wrote it."""
        settings = dag.settings
        if (
            options.force
            or options.rescue_from
            or options.rescue_file
            or options.load_save
            or not settings.auto_rescue
            or self.loader.options.dagman_out
        ):
            return Start(dag, rescue.starting_point(dag.dag, settings, options), options.force)
        last, newest = self.history.openings.get(dag.path), rescue.newest(dag.dag, settings)
        had_finished = bool(last and last.finished)
        if self.loader.options.by_records or (last and had_finished and self._is_spent(newest, last)):
            point = rescue.starting_point(dag.dag, settings._replace(auto_rescue=False), options)
            if last and last.starts_over:
                return Start(dag, point, forced=True)
            return Start(dag, point, False, self.assess(dag, None), had_finished)
        if last and newest and rescue.written_by(newest) == last.id:
            # A DONE line that names no node is then no slip of the pen: that node has left the DAG.
            point = rescue.starting_point(dag.dag, settings._replace(strictness=0), options)._replace(
                warnings=[]
            )
            return Start(dag, point, False, self.assess(dag, {dag.graph.index[name] for name in point.done}))
        return Start(dag, rescue.starting_point(dag.dag, settings, options))

    def absent_from(self, dag: DagState) -> list[str]:
        """The nodes that ran, and that it no longer has."""
        if self.history.has_started_over:
            self.nodes_after_start_over[dag.path] = dag.graph.index
        return self.history.absent_from(dag.path, dag.graph.index)

    def assess(self, dag: DagState, finished: Collection[int] | None, *, is_live: bool = False) -> Assessment:
        """With no word on which nodes are `finished`, they are those whose results stand."""
        left, history = self._left, self.history
        absent = self.absent_from(dag)
        left.look_at(dag, absent)
        if self._compared is not None:  # a sub-DAG of the one that is being assessed
            return self._assess_nodes(Assessment(dag, absent=absent), finished, is_live=is_live)
        self._compared, version = [], left.version
        try:
            found = self._assess_nodes(Assessment(dag, absent=absent), finished, is_live=is_live)
            # A reader may have been compared before the sub-DAG that its files are left from.
            if left.version != version and any(
                left.why_outdated(name, history.result(name) or Result()) for name in self._compared
            ):
                found = self._assess_nodes(Assessment(dag, absent=absent), finished, is_live=is_live)
        finally:
            self._compared = None
        return found

    def _assess_nodes(
        self, found: Assessment, finished: Collection[int] | None, *, is_live: bool
    ) -> Assessment:
        history, dag = self.history, found.dag
        parents, last = NewerParents(dag, history, self.observer.reader), history.openings.get(dag.path)
        suspects, is_untouched = parents.children(), self.comparer.is_untouched
        outdated = self.loader.options.outdated
        carried: set[str] | None = None  # done before the last run began, as under the first release
        with_remote_files: dict[int, Result] = {}
        self.comparer.look_afresh()
        began = time.time()
        for node, (own_name, spec) in enumerate(zip(dag.graph.names, dag.specs, strict=True)):
            if spec.done or spec.role is not Role.NORMAL:
                continue
            state = history.state(name := dag.path + own_name)
            if outdated and name in outdated:
                found.unfinished[node] = outdated[name]
            elif state == STANDS and (finished is None or node in finished):
                is_plain = (
                    spec.kind is not Kind.SUBDAG and node not in suspects and name not in history.absences
                )
                if is_plain and spec.noop and not (spec.pre or spec.post) and history.was_noop(name):
                    continue
                # A node that reads a folder or a pattern is never found untouched.
                if is_plain and is_untouched(dag, node, history.stored_result(name)):
                    continue
                if (result := history.result(name)) and not self._is_of_old_wrapper(result):
                    self._compare(found, node, result, parents if node in suspects else None, began)
                    if result.has_remote_files:
                        with_remote_files[node] = result
                else:
                    self._take(found, node)
            elif state == STANDS:
                found.unreached.add(node)
            else:
                if finished is None and state == NEVER_BEGAN and carried is None:
                    carried = set(history.fact_of(last).done if last else ())
                is_carried = state == NEVER_BEGAN and own_name in (carried or ())
                if (
                    is_carried
                    or node in (finished or ())
                    or (state == NEVER_BEGAN and self._can_adopt(dag, node))
                ):
                    self._take(found, node)
                else:
                    found.unfinished[node] = (
                        history.dropped_for[name] if state == DROPPED else _WHY_UNFINISHED[state]
                    )
                    if spec.kind is Kind.SUBDAG and not is_live:
                        found.findings += self._inside_unfinished(dag, node)
        self.comparer.ask_about(with_remote_files.values())
        for node, result in with_remote_files.items():
            if change := graver(found.changed.get(node), self.comparer.remote_change(result)):
                found.changed[node] = change
        if finished is not None:
            for node, parent in self._with_new_parents(found):
                found.changed[node] = NodeChange("work", f"it has a new parent, {parent}")
                found.changed_inside.discard(node)
        own = (node for node in found.changed if node not in found.changed_inside)
        found.findings += [Finding(dag, node, found.changed[node]) for node in own]
        return found

    def change(
        self, dag: DagState, node: int, parents: NewerParents, since: float
    ) -> tuple[NodeChange | None, bool]:
        """Of one node whose result stands, once its parents are done; and whether that lies inside its sub-DAG."""
        found, name = Assessment(dag), dag.path + dag.graph.names[node]
        if (result := self.history.result(name)) is None:
            parent = parents.first_that_matters(node, name, Result())
            return NodeChange("work", f"{parent} has run since it did") if parent else None, False
        self.comparer.look_afresh()
        self._compare(found, node, result, parents, since)
        change = found.changed.get(node)
        if not (change and change.kind == "work"):
            self.comparer.ask_about([result])
            change = graver(change, self.comparer.remote_change(result))
        return change, node in found.changed_inside

    def _compare(
        self, found: Assessment, node: int, result: Result, parents: NewerParents | None, since: float
    ) -> None:
        dag = found.dag
        change = self._with_left_files(dag, node, result, self.comparer.change(dag, node, result, since))
        if not (change and change.kind == "work"):
            is_subdag = dag.specs[node].kind is Kind.SUBDAG
            if is_subdag and (inner := self._inside_finished(dag, node, result)):
                found.findings += inner.findings
                if (inside := self._gravest(inner)) and graver(change, inside) is inside:
                    change = inside
                    found.changed_inside.add(node)
            elif is_subdag and self._is_broken_by_edit(dag, node, result):
                change = NodeChange("work", UNREADABLE, would_fail=True)
                found.findings.append(Finding(dag, node, change))
                found.changed_inside.add(node)  # so its nodes keep their results
            elif parents and (
                parent := parents.first_that_matters(node, dag.path + dag.graph.names[node], result)
            ):
                change = NodeChange("work", f"{parent} has run since it did")
        if change:
            found.changed[node] = change

    def _with_left_files(
        self, dag: DagState, node: int, result: Result, change: NodeChange | None
    ) -> NodeChange | None:
        if change and change.kind == "work":
            return change
        name = dag.path + dag.graph.names[node]
        if why := self._left.why_outdated(name, result):
            return NodeChange("work", why)
        if self._compared is not None:
            self._compared.append(name)
        return change

    def _take(self, found: Assessment, node: int) -> None:
        found.findings.append(Finding(found.dag, node, None))
        if found.dag.specs[node].kind is Kind.SUBDAG and (
            inner := self._inside_finished(found.dag, node, Result())
        ):
            found.findings += inner.findings
            if inside := self._gravest(inner):
                found.changed[node] = inside
                found.changed_inside.add(node)

    def _gravest(self, inner: Assessment) -> NodeChange | None:
        """A sub-DAG can succeed without all its nodes, by a FINAL node or ABORT-DAG-ON. Then none of them is new."""
        dag, last = inner.dag, self.history.openings[inner.dag.path]
        changes = dict(inner.changed)
        if last.finished and last.closed and not last.closed.reason:
            changes |= {node: NodeChange("work", why) for node, why in inner.unfinished.items()}
        if not changes:
            return None
        node = min(changes, key=lambda each: GRAVITY.index(changes[each].kind))
        return NodeChange(changes[node].kind, f"{dag.path}{dag.graph.names[node]}: {changes[node].why}")

    def _inner(self, dag: DagState, node: int) -> DagState | None:
        """None unless the sub-DAG has run, and can be read."""
        name = dag.graph.names[node]
        if f"{dag.path}{name}/" in self.history.openings and not dag.specs[node].noop:
            with suppress(InvalidInput):
                return self.loader.unopened(self.loader.inner(dag, node), dag, name)
        return None

    def inside(self, dag: DagState, node: int) -> Assessment | None:
        """Of a node's sub-DAG, by its records alone."""
        return self._inside_finished(
            dag, node, self.history.result(dag.path + dag.graph.names[node]) or Result()
        )

    def _inside_finished(self, dag: DagState, node: int, result: Result) -> Assessment | None:
        inner = None if self.comparer.was_rewritten(result.description) else self._inner(dag, node)
        name = dag.path + dag.graph.names[node]
        self.absent_inside.pop(name, None)
        if inner is None:
            return None
        found = self.assess(inner, None, is_live=True)
        if absent := found.absent + self.absent_in(inner, inner.graph.names):
            self.absent_inside[name] = absent
        return found

    def absent_in(self, dag: DagState, own_names: Iterable[str]) -> list[str]:
        """The finished nodes that the sub-DAGs among these nodes no longer had when they were last assessed."""
        inside = self.absent_inside
        return [name for own in own_names for name in inside.get(dag.path + own, ())] if inside else []

    def _is_broken_by_edit(self, dag: DagState, node: int, result: Result) -> bool:
        """Of a finished sub-DAG that cannot be looked into."""
        comparer = self.comparer
        return (
            f"{dag.path}{dag.graph.names[node]}/" in self.history.openings
            and not dag.specs[node].noop
            and all(map(self.observer.stamper.exists, result.description))
            and not (comparer.has_same_description(result) or comparer.was_rewritten(result.description))
        )

    def _inside_unfinished(self, dag: DagState, node: int) -> list[Finding]:
        inner = self._inner(dag, node)
        if inner and not self.history.openings[inner.path].finished:
            with suppress(InvalidInput):  # its node will fail with that
                if assessment := self.start(inner, Options(())).assessment:
                    return assessment.findings
        return []

    def _with_new_parents(self, found: Assessment) -> Iterator[tuple[int, str]]:
        """Finished nodes with a parent that is still to run. A WEAK child may well have run after its parent failed."""
        dag, history, passed = found.dag, self.history, set()
        graph, size = dag.graph, len(dag.graph.names)
        for parent in (*found.unfinished, *found.unreached):
            name = dag.path + graph.names[parent]
            unseen = list(
                graph.children(parent) if history.state(name) == FAILED else graph.successors(parent)
            )
            for child in unseen:
                if child >= size and child not in passed:
                    passed.add(child)
                    unseen += graph.children(child)
                elif child < size and not (
                    child in found.unfinished or child in found.unreached or dag.specs[child].done
                ):
                    yield child, name

    def _is_spent(self, path: str | None, last: LastOpening) -> bool:
        """Whether the rescue file, if there is one, has nothing to say to what comes after a finished run."""
        if path is None or (rescue.written_by(path) or last.id + 1) <= last.id:
            return True
        opened = self.history.fact_of(last)
        if os.path.getmtime(path) < opened.time:
            return True
        return path.endswith(f"{opened.rescue_read:03}") and read_marks(path).done.keys() == {*opened.done}

    def _is_of_old_wrapper(self, result: Result) -> bool:
        """Whether "dag submit" made this record from the files that the first release wrote for a Python workflow.
        They do not state the work behind their wrapper, so the record cannot be compared with today's."""
        return self.loader.options.by_records and any(
            key.endswith(".files/start.sh") for key in result.programs
        )

    def _can_adopt(self, dag: DagState, node: int) -> bool:
        if not self.loader.options.adopt:
            return False
        try:
            outputs = self.observer.work_as_then(dag, node, RunNumbers()).outputs
        except InvalidInput:
            return False
        self.observer.remote.ask(filter(is_remote, outputs))
        answers, exists = self.observer.remote.answers, self.observer.stamper.exists
        return bool(outputs) and all(
            isinstance(answers[key], tuple) and answers[key] != ABSENT if is_remote(key) else exists(key)
            for key in outputs
        )


def _leave_out_changes(found: Assessment, *, are_due: bool) -> None:
    """The changes of nodes that --only leaves out are for a later run, which finds their records as they are.
    If they `are_due` to run without a question, they do not count as done meanwhile."""
    dag = found.dag
    nodes = {
        node
        for node, change in found.changed.items()
        if dag.is_left_out(node) and (are_due or change.kind == "work")
    }
    for node in nodes:
        del found.changed[node]
    if are_due:
        found.unreached |= nodes

    def is_left_out(finding: Finding) -> bool:
        _, outermost = [*finding.dag.with_outer_nodes(finding.node)][-1]
        is_unfinished = outermost in found.unfinished and dag.is_left_out(outermost)
        return finding.change is not None and (outermost in nodes or is_unfinished)

    found.findings = [each for each in found.findings if not is_left_out(each)]
