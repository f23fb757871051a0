"""The manager's side: the facts that record results, and the last look at a node whose turn has come."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from dagman.backend import Notice
from dagman.common.problems import InvalidInput
from dagman.common.units import plural
from dagman.engine import facts
from dagman.engine.state.dag import COMPLETED, RUNNING, Cluster, DagState
from dagman.engine.state.nodes import DONE
from dagman.graph.spec import Kind, Role
from dagman.job import Job
from dagman.loading.dags import LoadedDag
from dagman.loading.jobs import RunNumbers
from dagman.results.comparing.assessment import Assessor, Finding, Start
from dagman.results.comparing.changes import NO_JOBS
from dagman.results.comparing.own_changes import Became, OwnChanges, done_in
from dagman.results.comparing.parents import NewerParents
from dagman.results.files.remote import ASK_SECONDS
from dagman.results.nodes.edited_meanwhile import EditedMeanwhile
from dagman.results.nodes.observing import Begun
from dagman.results.nodes.work import NodeWork, matches_files
from dagman.results.planning.live_changes import LiveChanges
from dagman.results.planning.plan import TOLERATED, Mode, Plan
from dagman.results.planning.preview import inner_start
from dagman.results.programs.command_words import is_source_code
from dagman.results.recording.own_files import OwnFiles
from dagman.results.recording.remote_inputs import RemoteInputs
from dagman.results.recording.same_outputs import SameOutputs
from dagman.results.records.history import BEGAN, FAILED, History
from dagman.results.records.record import NO_FILES, Result, Stamp, is_remote
from dagman.settings import LOCAL

_FILES_PER_FACT = 1000
_ASK_SECONDS_WHEN_STOPPED = 3.0


class _SubmittedNode(NamedTuple):
    dag: DagState
    node: int
    spelling: Result
    jobs: Sequence[Job]
    numbers: Sequence[object]
    ready_at: float


class Recorder:
    def __init__(
        self,
        assessor: Assessor,
        started: facts.RunStarted,
        record: Callable[[facts.Fact], object],
        flush: Callable[[], object],
    ) -> None:
        self.assessor = assessor
        self.mode: Mode = "go on"
        self.has_earlier_results = (
            False  # if not, as in a first run, the journal is not read while it goes on
        )
        self._started, self._record, self._flush = started, record, flush
        self._observer, self._stamper = assessor.observer, assessor.observer.stamper
        self.absent: set[str] = set()  # the nodes that have run, and that their DAGs no longer have
        # Called before a node's inputs are looked at, if any node may be absent. Tells whether it has moved any file.
        self.before_reading: Callable[[DagState, str, NodeWork], bool] = lambda *_: False
        self._is_forced = assessor.loader.options.force  # then it is not known which are absent
        self._edits = EditedMeanwhile(self._stamper, self.was_running)
        self._begun: dict[str, Begun] = {}
        self.remote_inputs = RemoteInputs(self._observer.remote)
        self.changes = LiveChanges(assessor, lambda: self.history)
        self._to_begin: list[_SubmittedNode] = []
        self._outputs = SameOutputs(assessor, partial(self.note_files, same_content=True))
        self._reasons: dict[str, str] = {}
        self._with_older_program: set[str] = set()  # unfinished nodes, some of whose jobs succeeded with one
        self._parents: dict[int, NewerParents] = {}  # by the DAG's id
        self._matching: dict[int, set[str]] = {}  # by the DAG's id: its nodes with `queue matching`
        self._shared_files: set[tuple[str, Stamp]] = (
            set()
        )  # all that this run's results have, unless they are many
        self._has_many_files, self._last_description = False, NO_FILES

    @property
    def history(self) -> History:
        self.begin_submitted()
        self._flush()
        self.assessor.history.catch_up()
        return self.assessor.history

    @cached_property
    def own(self) -> OwnFiles:
        self._flush()
        return OwnFiles(self.assessor.folder)

    # Before nodes run

    def follow(self, plan: Plan) -> None:
        self._note_absent(plan.absent)
        if plan.dropped:
            self._record(facts.ResultsDropped(time.time(), plan.dropped))
        self.accept(plan.accepted, only_programs=plan.mode == "go on")
        renewed = self.assessor.renewed
        self.note_files(((*file, now) for file, now in renewed.items()), same_content=True)
        renewed.clear()

    def _note_absent(self, names: list[str]) -> None:
        if names:
            self.absent.update(names)
            self._record(facts.NodesAbsent(time.time(), names))

    def expect_earlier_results(self) -> None:
        """Nodes that are done are about to be looked at again, after a parent of theirs has run once more."""
        self.has_earlier_results = True
        self._parents.clear()

    def accept(self, findings: Sequence[Finding], *, only_programs: bool) -> None:
        for number, finding in enumerate(findings, 1):
            earlier = self.assessor.history.result(finding.name)
            if only_programs and finding.change and earlier:
                programs = {
                    key: now for key in earlier.programs if (now := self._stamper.stamp_of_program(key))
                }
                self._take(finding.name, earlier._replace(programs=programs, has_older_program=True))
            else:
                self._take(finding.name, self._observer.take(finding.dag, finding.node, earlier))
            if number % _FILES_PER_FACT == 0:
                self._flush()
        if findings:
            self.history.catch_up()

    def inner_start(self, loaded: LoadedDag, dag: DagState, node: int) -> tuple[Start, Plan | None]:
        """A sub-DAG may have run before in this very run."""
        if self.has_earlier_results or node in dag.opened_nodes:
            self.history.catch_up()
        start, plan = inner_start(self.assessor, loaded, dag, node, self.mode)
        if plan and start.assessment:
            self.has_earlier_results |= bool(plan.may_stay)
        if start.forced and node not in dag.opened_nodes:  # it has no plan to tell which nodes have left it
            self.absent.update(self._all_runs.former_nodes(start.dag.path, start.dag.graph.index))
        return start, plan

    @cached_property
    def _all_runs(self) -> History:
        """Only for the names of nodes and the times of runs."""
        self._flush()
        with closing(History(self.assessor.folder, whole=True)) as history:
            return history

    def was_running(self, at: float) -> bool:
        """Whether this run or any earlier one was going on at that time."""
        return self._all_runs.was_running(at)

    def stays(self, dag: DagState, node: int) -> bool:
        """Whether its earlier result is current after all, now that its parents are done."""
        name = dag.path + dag.graph.names[node]
        if node in dag.attempts or dag.specs[node].role is not Role.NORMAL:
            return False
        # Only a node that has had a turn can have got a result since the journal was last read.
        is_first_turn = dag.parent is None and not dag.was_reset
        if (is_first_turn and not self.assessor.history.stands(name)) or not self.history.stands(name):
            return False
        if dag.id not in self._parents or self._parents[dag.id].dag is not dag:  # as after `dag reload`
            self._parents[dag.id] = NewerParents(dag, self.assessor.history, self._observer.reader)
        change, is_inside = self.assessor.change(dag, node, self._parents[dag.id], dag.ready_at[node])
        if change is None or change.kind in TOLERATED["redo" if self.mode == "redo" else "update"]:
            if dag.specs[node].kind is Kind.SUBDAG:
                self._keep_sub_dag(dag, node)
            return True
        if dag.specs[node].kind is Kind.SUBDAG and not is_inside:  # then all of it runs again
            self._record(facts.ResultsDropped(time.time(), {name: change.why}))
        self._reasons[name] = change.why
        return False

    def _keep_sub_dag(self, dag: DagState, node: int) -> None:
        """It does not open, though a parent may have written its file anew, with fewer nodes."""
        own_name, comparer = dag.graph.names[node], self.assessor.comparer
        self._note_absent(self.assessor.absent_in(dag, [own_name]))
        result = self.assessor.history.result(dag.path + own_name)
        if (
            result
            and not comparer.has_same_description(result)
            and all(map(self._stamper.exists, result.description))
        ):
            self._take(dag.path + own_name, result._replace(description=self.spelling(dag, node).description))

    def spelling(self, dag: DagState, node: int) -> Result:
        return self._observer.spelling(dag, node)

    def begin(self, dag: DagState, node: int, spelling: Result) -> None:
        """Before its PRE script or its sub-DAG, or when it turns out to have no jobs."""
        self.note_submitted(dag, node, spelling, (), ())
        self.begin_submitted()

    def note_submitted(
        self, dag: DagState, node: int, spelling: Result, jobs: Sequence[Job], numbers: Sequence[object]
    ) -> None:
        """It begins, or begins again after a PRE script that may have written its files, at `begin_submitted`."""
        self._to_begin.append(_SubmittedNode(dag, node, spelling, jobs, numbers, dag.ready_at[node]))

    def begin_submitted(self) -> None:
        """Call it before any job is launched. Many nodes in a row take half as long as each between the engine's
        steps, since the code stays in the processor's cache."""
        submissions, self._to_begin = self._to_begin, []
        for submission in submissions:
            self._begin(submission)

    def _begin(self, submission: _SubmittedNode) -> None:
        dag, node, spelling, jobs, numbers, ready_at = submission
        own_name = dag.graph.names[node]
        name, why = dag.path + own_name, ""
        if self.has_earlier_results:
            why = self._why(name)
            self._outputs.read_large_ones(dag, node, name)
        work = self._work(dag, node, jobs)
        if self.assessor.nodes_after_start_over:
            self._note_absent_before_start_over()
        has_moved_files = (self.absent or self._is_forced) and self.before_reading(dag, name, work)
        since = time.time() if has_moved_files or dag.specs[node].pre else ready_at
        work, result = self._observer.begin(spelling, work, numbers, why, since)
        if name in self._with_older_program:
            self._with_older_program.remove(name)
            result = result._replace(has_older_program=True)
        self._note_beginning(dag, node, Begun(work, result))
        if self._observer.remote.has_urls:
            self.remote_inputs.expect(name, result.inputs, since)
        if (
            spelling.reads_more
            and jobs
            and matches_files(self._observer.description_text(dag, node, spelling))
        ):
            self._matching.setdefault(dag.id, set()).add(own_name)

    def _note_absent_before_start_over(self) -> None:
        """The run that started over may have ended before it got to the readers of their files."""
        dags, stands = self.assessor.nodes_after_start_over, self.assessor.history.stands
        former = (name for path, own in dags.items() for name in self._all_runs.former_nodes(path, own))
        self.absent.update(name for name in former if not stands(name))
        dags.clear()

    def begin_again(self, cluster: Cluster, spelling: Result | None = None) -> None:
        """A job that was held or evicted starts anew, and its user may have mended it meanwhile. `spelling` is
        given if its description was read again."""
        dag, node = cluster.dag, cluster.node
        if cluster.descriptions and not any(job.status in (RUNNING, COMPLETED) for job in cluster.jobs):
            earlier, first = self._attempt(dag, node)
            unlisted = {key: then for key, then in first.inputs.items() if key not in earlier.inputs}
            spelling = spelling or first._replace(inputs=unlisted)
            work = self._work(dag, node, cluster.descriptions)
            numbers = RunNumbers.of(cluster, self._started.run_id)
            result = self._observer.begin(spelling, work, numbers, first.why, time.time()).result
            if any(job.has_checkpoint for job in cluster.jobs):  # which was made of the files as they were
                result = result._replace(
                    inputs={key: first.inputs.get(key, now) for key, now in result.inputs.items()},
                    programs={key: first.programs.get(key, now) for key, now in result.programs.items()},
                )
            fresh = {key: now for key, now in result.inputs.items() if now != first.inputs.get(key)}
            self.remote_inputs.expect(dag.path + dag.graph.names[node], fresh, time.time())
            self._note_beginning(
                dag,
                node,
                Begun(
                    work, result._replace(outputs=first.outputs, has_older_program=first.has_older_program)
                ),
            )

    def _work(self, dag: DagState, node: int, jobs: Sequence[Job]) -> NodeWork:
        try:
            return self._observer.reader.work(dag, node, jobs)
        except InvalidInput:  # a DATA node's file, which its backend will refuse
            return self._observer.reader.work(dag, node, ())

    def _note_beginning(self, dag: DagState, node: int, begun: Begun) -> None:
        name = dag.graph.names[node]
        self._begun[dag.path + name] = begun
        self._observer.salts.store()
        self._record(facts.NodeBegan(time.time(), dag.id, name, begun.result.stored()))

    def is_dataflow(self, dag: DagState, node: int) -> bool:
        """For skip_if_dataflow: whether all its outputs are newer than all that it reads."""
        work, result = self._attempt(dag, node)
        outputs = [*work.outputs] or work.stdout
        if not outputs or any(map(is_remote, (*work.inputs, *outputs))) or work.inputs.keys() - result.inputs:
            return False
        earlier = self.history.result(dag.path + dag.graph.names[node]) if self.has_earlier_results else None
        if earlier and self.assessor.comparer.other_parameters(dag, node, earlier):
            return False  # which times cannot tell
        if not all(map(self._stamper.exists, outputs)):
            return False
        made, read = (
            [found.st_mtime_ns for key in keys for _, found in self._stamper.files_in(key)]
            for keys in (outputs, (*result.inputs, *result.programs))
        )
        return bool(made) and min(made) > max(read, default=0)

    def reads(self, dag: DagState, node: int, *, any_word: bool = True) -> list[str]:
        """The absolute paths of the local inputs and programs of its present attempt. A folder is one path.
        Without `any_word`, a file that its command only names must be source code: it may be one that it writes."""
        work, result = self._attempt(dag, node)
        stamper, paths = self._stamper, []
        programs = (key for key in result.programs if any_word or key in work.programs or is_source_code(key))
        for key in (*work.inputs, *(key for key in programs if "*" not in key)):
            if "*" in key and not is_remote(key) and not stamper.exists(key):
                paths += [stamper.path(each) for each, _ in stamper.files_in(key)]
            elif os.path.exists(stamper.path(key)):
                paths.append(stamper.path(key))
        return paths

    def files_in(self, path: str) -> list[str]:
        """The absolute paths of the files that a file's name, a folder or a pattern stands for."""
        stamper = self._stamper
        return [stamper.path(key) for key, _ in stamper.files_in(stamper.key(path))]

    def folders_at_start(self, dag: DagState, node: int) -> set[str]:
        """The absolute paths of the declared outputs that were folders when its present attempt began."""
        return set(map(self._stamper.path, self._attempt(dag, node).result.outputs))

    def keep_jobs(self, dag: DagState, node: int) -> None:
        """Before `note_submitted`, if jobs that succeeded in its last attempt count for the next."""
        if self.changes.since_it_began(dag, node):
            self._with_older_program.add(dag.path + dag.graph.names[node])

    # After

    def finish(self, dag: DagState, node: int, done: facts.NodeDone) -> facts.NodeDone:
        name = dag.path + done.node
        begun = self._attempt(dag, node)
        del self._begun[name]
        earlier = self.history.result(name) if self.has_earlier_results and begun.work.outputs else None
        result = self._observer.finish(name, begun, earlier)
        if len(result.touched) > len(begun.result.touched):
            last = earlier or (self.history.result(name) if self.has_earlier_results else None)
            result = self._edits.with_users_edits(begun, result, last or Result(), _end_of_jobs(dag, node))
        if result.has_remote_files:
            self.remote_inputs.forget(name)
            if (attempt := dag.attempts.get(node)) and attempt.cluster:
                self.note_files(self.remote_inputs.as_fetched(attempt.cluster, begun), same_content=True)
        is_same = earlier is not None and self._outputs.are_same(name, earlier.outputs, result.outputs)
        if self.has_earlier_results:
            self._outputs.forget(name)
        if result.inputs or result.outputs or len(self._shared_files) > _FILES_PER_FACT:
            self._has_many_files = True
        elif result.programs or result.description is not self._last_description:
            self._last_description = result.description
            self._shared_files.update(result.description.items(), result.programs.items())
        if result.outputs and "own" in vars(self):
            self.own.add(name, result)
        if result == begun.result:
            return facts.NodeDone(done.time, done.dag, done.node, as_begun=True)
        return facts.NodeDone(done.time, done.dag, done.node, same=is_same, result=result.stored())

    def give_up(self, dag: DagState, name: str) -> None:
        self.begin_submitted()
        self._begun.pop(dag.path + name, None)
        self.remote_inputs.forget(dag.path + name)
        if self.has_earlier_results:
            self._outputs.forget(dag.path + name)

    def close(self, dag: DagState) -> None:
        """So that the next run finds nothing changed unless somebody changes it."""
        self.begin_submitted()
        self._parents.pop(dag.id, None)
        for name in dag.graph.index.keys() & self._matching.pop(dag.id, ()):
            self._accept_other_matches(dag, dag.graph.index[name])
        if dag.opened.done and dag.opened.changed not in ("redo", "update"):
            self._accept_later_parents(dag)
        if dag.parent is None and (self.has_earlier_results or self._has_files_to_look_at()):
            edited = self.note_own_changes(dag, None)
            if edited and not (dag.stop or dag.failures):
                self._record(Notice(time.time(), _outdated_by(edited)))

    def note_own_changes(self, root: DagState, last_sign_of_life: float | None) -> set[str]:
        """Returns the files that finished nodes read, and that others changed during the run."""
        is_done = done_in(root, self.history)
        seconds = _ASK_SECONDS_WHEN_STOPPED if root.stop else ASK_SECONDS
        changes = OwnChanges(self.assessor, self._started.time, last_sign_of_life)
        self.note_files(changes.find(is_done, seconds, root))
        return changes.edited

    def ask_about_remote_files(self) -> None:
        """For results that were taken with no run to follow."""
        self.history.catch_up()
        self.note_files(OwnChanges(self.assessor, time.time(), 0).find(lambda _: True, ASK_SECONDS))

    def note_files(self, files: Iterator[Became], *, same_content: bool = False) -> None:
        while some := list(islice(files, _FILES_PER_FACT)):
            self._record(facts.FilesChanged(time.time(), some, same_content))

    def _has_files_to_look_at(self) -> bool:
        """Spares a run whose nodes have only a few submit files and programs a pass over its journal."""
        return self._has_many_files or any(
            self._stamper.glance(key)[:3] != then[:3] for key, then in self._shared_files
        )

    def _take(self, name: str, result: Result) -> None:
        self._observer.salts.store()
        self._record(facts.ResultTaken(time.time(), 0, name, result.stored()))
        if "own" in vars(self):
            self.own.add(name, result)

    def _why(self, name: str) -> str:
        if begun := self._begun.get(name):
            return begun.result.why
        history = self.history
        if why := self._reasons.pop(name, None) or history.dropped_for.get(name):
            return why
        attempt = history.attempt(name) if history.state(name) in (BEGAN, FAILED) else None
        return attempt.why if attempt else ""

    def _attempt(self, dag: DagState, node: int) -> Begun:
        """After a restart, what was seen as it began is read back from the journal."""
        if self._to_begin:
            self.begin_submitted()
        name = dag.path + dag.graph.names[node]
        if name not in self._begun:
            result = self.history.attempt(name) if self.history.state(name) == BEGAN else None
            work, is_recorded = self._observer.reader.work(dag, node, ()), result is not None
            if (attempt := dag.attempts.get(node)) and attempt.cluster:
                with suppress(InvalidInput):
                    numbers = RunNumbers.of(attempt.cluster, self._started.run_id)
                    work = self._observer.work_as_then(dag, node, numbers)
                    result = (
                        result or self._observer.begin(self.spelling(dag, node), work, numbers, "", 0).result
                    )
            self._begun[name] = Begun(work, result or Result(work.spelled_parameters, salt=work.salt.name))
            if not is_recorded:  # it began under the first release
                self._note_beginning(dag, node, self._begun[name])
        return self._begun[name]

    def _accept_other_matches(self, dag: DagState, node: int) -> None:
        """`queue matching` finds other files once the run has added or removed some."""
        name = dag.path + dag.graph.names[node]
        result = self.history.result(name) if dag.nodes.states[node] == DONE else None
        if result and self.spelling(dag, node)[2:4] == result[2:4]:
            parameters, salt = NO_JOBS, self._observer.salts.named(result.salt)
            with suppress(InvalidInput):
                parameters = self._observer.work_as_then(dag, node, result.numbers, salt).spelled_parameters
            if salt and parameters != result.parameters:
                self._take(name, result._replace(parameters=parameters))

    def _accept_later_parents(self, dag: DagState) -> None:
        """A node that was kept by its user's word is not outdated by a parent that ran in spite of that."""
        history = self.history
        parents, kept = NewerParents(dag, history, self._observer.reader), set()
        for own_name in dag.opened.done:
            node, name = dag.graph.index.get(own_name), dag.path + own_name
            if node is None or dag.is_left_out(node):
                continue
            if history.stands(name) and parents.first_that_matters(node, name, Result()):
                kept.add(name)
        inner = tuple(f"{name}/" for name in kept if f"{name}/" in history.openings)
        for name in [
            *kept,
            *(name for name in history.names() if name.startswith(inner) and history.stands(name)),
        ]:
            if result := history.result(name):
                self._take(name, result)


def _outdated_by(edited: set[str]) -> str:
    files = min(edited) + (f" and {plural(len(edited) - 1, 'other file')}" if len(edited) > 1 else "")
    return f"{files} changed during this run, so some results are out of date. The next run makes them again."


def _end_of_jobs(dag: DagState, node: int) -> float | None:
    """None if something of the node may have written later: a POST script, or the return of a sandbox's files."""
    cluster = (attempt := dag.attempts.get(node)) and attempt.cluster
    if not cluster or dag.specs[node].post:
        return None
    is_in_place = not any(each.transfer.sandbox for each in cluster.descriptions or ())
    if not (is_in_place and all(job.backend == LOCAL for job in cluster.jobs)):
        return None
    return max((job.ended.time for job in cluster.jobs if job.ended), default=None)
