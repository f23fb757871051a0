"""What a run would do, and why, without touching anything."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing

from dagman.condor import rescue
from dagman.engine.facts import FilesChanged
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE
from dagman.graph.spec import Kind
from dagman.loading.dags import LoadedDag, Loader
from dagman.results.comparing.assessment import Assessment, Assessor, Finding, Start
from dagman.results.comparing.own_changes import OwnChanges, done_in
from dagman.results.files.remote import ASK_SECONDS
from dagman.results.planning.plan import Mode, Plan, make_plan, plan_from
from dagman.settings import Options


def stated_mode(dag: DagState, options: Options) -> Mode | None:
    """By a flag or the setting."""
    return (
        "redo"
        if options.by_records or (options.force and options.only)
        else options.changed or dag.settings.changed
    )


def usual_mode(start: Start) -> Mode:
    return "update" if start.had_finished else "go on"


def needs_answer(start: Start) -> bool:
    """Whether a run after a failure has finished nodes of which only the user knows if they are to stay."""
    findings = start.assessment.findings if start.assessment and not start.had_finished else []
    return has_other_work(findings)


def has_nothing_to_run(start: Start, plan: Plan, options: Options) -> bool:
    return start.had_finished and not (plan.has_work or options.by_records)


def has_other_work(findings: Iterable[Finding]) -> bool:
    return any(each.change and each.change.kind == "work" for each in findings)


def assess_open_dags(assessor: Assessor, dags: Iterable[DagState]) -> list[Assessment]:
    """Of a run whose manager died. One that is ending starts nothing more, and is left to the next run."""
    going_on = (dag for dag in dags if not (dag.stop or dag.winding_up))
    return [assessor.assess(dag, set(dag.nodes.having(DONE)), is_live=True) for dag in going_on]


def inner_mode(start: Start, outer: Mode) -> Mode:
    """A sub-DAG is not asked about: that was done before the run began, if its file could be read then."""
    if outer == "redo" or (outer == "update" and start.assessment):
        return outer
    return "update" if start.had_finished else outer


def inner_start(
    assessor: Assessor, loaded: LoadedDag, outer: DagState, node: int, mode: Mode
) -> tuple[Start, Plan | None]:
    """For a sub-DAG whose turn has come. With no plan, it starts from its rescue file or from nothing, as in DAGMan."""
    options = Options((), force=outer.starts_over(node), rescue_from=assessor.loader.options.rescue_from)
    dag = assessor.loader.unopened(loaded, outer, outer.graph.names[node])
    if node in outer.opened_nodes and outer.retries_used.get(node) and not options.force:
        # A retry is no new run: it goes on after a failure, and is the next round of a loop after a success.
        last = assessor.history.openings.get(dag.path)
        is_next_round = last is not None and last.finished
        # DAGMan reads an old rescue file in each round. We do if the last round did, and never for Python.
        is_rescue_read = (
            last and assessor.history.fact_of(last).rescue_read and not assessor.loader.options.by_records
        )
        settings = (
            loaded.settings._replace(auto_rescue=False)
            if is_next_round and not is_rescue_read
            else loaded.settings
        )
        return Start(dag, rescue.starting_point(loaded.dag, settings, options), is_next_round), None
    start = assessor.start(dag, options)
    if start.forced and not start.point.done:
        return start, None
    return start, make_plan(assessor, start, inner_mode(start, mode))


class Preview:
    """Where the user would be asked, it gives the plan for "redo"."""

    def __init__(self, loader: Loader) -> None:
        self.assessor = Assessor(loader)
        self.reasons: dict[str, str] = {}  # by full name, of all the DAGs that were looked at
        self.may_stay: set[str] = set()
        self.unknown: dict[str, str] = {}  # as in `Plan`
        self.needs_answer = False
        self._mode: Mode = "go on"
        self._after_parents: set[str] = set()  # the sub-DAGs that come after a node that runs

    def root(self, loaded: LoadedDag) -> tuple[Start, Plan]:
        options = self.assessor.loader.options
        start = self.assessor.start(self.assessor.loader.unopened(loaded), options)
        stated = stated_mode(start.dag, options)
        self.needs_answer = stated is None and needs_answer(start)
        self._mode = stated or ("redo" if self.needs_answer else usual_mode(start))
        plan = make_plan(self.assessor, start, self._mode)
        if has_nothing_to_run(start, plan, options):  # not even a FINAL node
            plan.done, plan.reasons = plan.done + list(plan.reasons), {}
        return start, self._noted(start.dag, plan)

    def crashed(self, dags: Sequence[DagState], began: float) -> dict[str, list[str]]:
        """For a run that `began` then and whose manager died: of each of its open DAGs, the nodes that stay done."""
        assessor, history, options = self.assessor, self.assessor.history, self.assessor.loader.options
        own_changes = OwnChanges(assessor, began, os.path.getmtime(assessor.folder.journal))
        history.take_in(
            FilesChanged(0, list(own_changes.find(done_in(dags[0], history), ASK_SECONDS, dags[0])))
        )
        assessments = assess_open_dags(assessor, dags)
        stated = stated_mode(dags[0], options)
        self.needs_answer = stated is None and any(has_other_work(each.findings) for each in assessments)
        self._mode = stated or ("redo" if self.needs_answer else "go on")
        plans = {
            each.dag.path: self._noted(each.dag, plan_from(assessor, each, self._mode, []))
            for each in assessments
        }
        return {path: plan.done for path, plan in plans.items()}

    def inner(self, loaded: LoadedDag, outer: DagState, node: int) -> tuple[Start, Plan]:
        start, plan = inner_start(self.assessor, loaded, outer, node, self._mode)
        name = outer.path + outer.graph.names[node]
        is_dropped = name in self.reasons and name not in self.may_stay and start.had_finished
        plan = plan or make_plan(self.assessor, start, self._mode)
        if is_dropped or name in self._after_parents:
            inside = {start.dag.path + each: self.reasons[name] for each in plan.done}
            plan = Plan(
                plan.mode, [], inside | plan.reasons, set() if is_dropped else plan.may_stay | {*inside}
            )
            plan.has_running_parent = set(range(len(start.dag.graph.names)))
        return start, self._noted(start.dag, plan)

    def _noted(self, dag: DagState, plan: Plan) -> Plan:
        self.reasons |= plan.reasons
        self.may_stay |= plan.may_stay
        self.unknown |= plan.unknown
        nodes = (node for node in plan.has_running_parent if node < len(dag.specs))
        self._after_parents.update(
            dag.path + dag.graph.names[node] for node in nodes if dag.specs[node].kind is Kind.SUBDAG
        )
        return plan


def preview(loader: Loader, loaded: LoadedDag) -> Plan:
    """For the nodes of the outermost DAG."""
    with closing((looking := Preview(loader)).assessor):
        return looking.root(loaded)[1]
