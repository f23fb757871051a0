"""Which changes count for the nodes of a run that is under way, whose jobs may be changing files themselves."""

import time
from collections.abc import Callable

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE
from dagman.results.comparing.assessment import Assessor
from dagman.results.comparing.changes import NodeChange
from dagman.results.comparing.parents import NewerParents
from dagman.results.files.remote import is_same_version, was_launched_unasked
from dagman.results.nodes.work import NodeWork
from dagman.results.planning.plan import TOLERATED, Mode
from dagman.results.records.history import History
from dagman.results.records.record import NO_FILES, Result, Stamp, is_remote


class LiveChanges:
    def __init__(self, assessor: Assessor, history: Callable[[], History]) -> None:
        """`history` gives the history with all that the run has recorded so far."""
        self._assessor, self._observer, self._history = assessor, assessor.observer, history

    def outdate_attempt(self, dag: DagState, node: int, mode: Mode) -> bool:
        """Of a node that did not finish. Its program counts only if the run redoes what has changed."""
        name, history = dag.path + dag.graph.names[node], self._history()
        attempt = history.attempt(name)
        if attempt is None:
            return True
        change = self._since(dag, node, attempt)
        if change and change.kind not in TOLERATED["redo" if mode == "redo" else "go on"]:
            return True
        parent = NewerParents(dag, history, self._observer.reader).first_that_matters(node, name, attempt)
        return parent is not None or self._is_any_url_replaced(attempt)

    def since_it_began(self, dag: DagState, node: int) -> NodeChange | None:
        """Of a node that did not finish, whether the change outdates its attempt or not."""
        attempt = self._history().attempt(dag.path + dag.graph.names[node])
        return self._since(dag, node, attempt) if attempt else None

    def under_job(self, dag: DagState, node: int, attempt: Result) -> NodeChange | None:
        """Of a node whose job is out. Jobs may be writing to its folders, and to the files that the run made."""
        run_began_ns = self._history().time_of_run(dag.path + dag.graph.names[node]) * 1e9
        inputs = {
            key: then
            for key, then in attempt.inputs.items()
            if then.changed_ns < run_began_ns
            and key not in attempt.touched
            and self._observer.stamper.stamp_of_file(key)
        }
        return self._since(dag, node, attempt._replace(inputs=inputs))

    def done_with_other_parameters(self, dag: DagState) -> list[int]:
        """Files are not compared, since the run's own changes to them are noted only at its end."""
        history, comparer = self._history(), self._assessor.comparer
        comparer.look_afresh()
        results = (
            (node, history.result(dag.path + dag.graph.names[node]))
            for node in dag.nodes.having(DONE)
            if not dag.specs[node].noop
        )
        return [node for node, result in results if result and comparer.other_parameters(dag, node, result)]

    def _since(self, dag: DagState, node: int, attempt: Result) -> NodeChange | None:
        observer, comparer = self._observer, self._assessor.comparer
        try:
            work = observer.work_as_then(dag, node, attempt.numbers)
        except InvalidInput:
            work = NodeWork()
        listed = {*work.inputs, *observer.spelling(dag, node).inputs}
        # Any other file that it names may have been changed by its own jobs.
        inputs = {
            key: then for key, then in attempt.inputs.items() if key in listed and key not in work.returning
        }
        programs = {
            key: then for key, then in attempt.programs.items() if observer.is_never_written(key, work)
        }
        comparer.look_afresh()
        read = attempt._replace(inputs=inputs, programs=programs, outputs=NO_FILES)
        return comparer.change(dag, node, read, time.time())

    def _is_any_url_replaced(self, attempt: Result) -> bool:
        """Of the remote inputs that got a stamp before it was launched."""
        later_stamps = self._assessor.history.later_stamps
        known = {key: later_stamps(key, then) for key, then in attempt.inputs.items() if is_remote(key)}
        stamped = (key for key, stamps in known.items() if stamps and not was_launched_unasked(stamps))
        return any(
            isinstance(now, Stamp) and not any(is_same_version(now, each) for each in known[key])
            for key, now in self._observer.remote.ask_afresh(stamped).items()
        )
