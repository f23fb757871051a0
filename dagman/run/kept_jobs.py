"""The jobs of a `queue N` node that succeeded, and are not repeated when the node runs again."""

import os
from collections.abc import Sequence

from dagman.engine.facts import JobsSucceeded
from dagman.engine.state.dag import DagState
from dagman.job import Job
from dagman.journal.file import records_since
from dagman.language.submit.clashes import declared_results, results
from dagman.language.submit.parts.draft import SubmitCommands
from dagman.loading.jobs import Describer
from dagman.results.recording.recorder import Recorder
from dagman.results.records.history import NEVER_BEGAN


class KeptJobs:
    def __init__(self, recorder: Recorder, describer: Describer) -> None:
        self._recorder, self._describer = recorder, describer
        self._read_to = 0
        # By node: where the journal tells of its jobs, and the processes that succeeded.
        self._of_closed_dags: dict[str, tuple[int, Sequence[int]]] = {}

    def of(self, dag: DagState, node: int, number: int, jobs: Sequence[Job]) -> list[int]:
        """The processes that need not run. Ask before the new attempt, whose $(Cluster) is `number`, is recorded."""
        if dag.specs[node].pre or dag.retries_used.get(node):
            return []  # a PRE script may prepare all the jobs anew, and RETRY repeats the whole node
        in_this_dag = dag.succeeded_jobs.get(node)
        succeeded = in_this_dag.processes if in_this_dag else self._from_journal(dag, node)
        if not succeeded or self._recorder.changes.outdate_attempt(dag, node, self._recorder.mode):
            return []
        outputs = list(map(_outputs, jobs))
        kept = [each for each in succeeded if each < len(jobs) and all(map(os.path.lexists, outputs[each]))]
        if not 0 < len(kept) < len(jobs) or self._is_named_by_cluster(dag, node, number, jobs[0]):
            return []
        repeated = set(range(len(jobs))).difference(kept)
        emptied = {path for each in repeated for path in _declared(jobs[each]) if os.path.isdir(path)}
        if any(not emptied.isdisjoint(outputs[each]) for each in kept):
            return []
        self._recorder.keep_jobs(dag, node)
        return kept

    def _from_journal(self, dag: DagState, node: int) -> Sequence[int]:
        """Of an earlier run, or of a sub-DAG that has closed in this one."""
        recorder, name = self._recorder, dag.path + dag.graph.names[node]
        is_retry = any(outer.retries_used.get(each) for outer, each in dag.with_outer_nodes(node))
        if is_retry or not (recorder.has_earlier_results or dag.parent):
            return ()
        history, journal = recorder.history, recorder.assessor.folder.journal
        if history.state(name) == NEVER_BEGAN:  # as after -force
            return ()
        for offset, fact in records_since(journal, JobsSucceeded, self._read_to):
            self._of_closed_dags.update((each, (offset, processes)) for each, processes in fact.nodes.items())
        self._read_to = os.path.getsize(journal)
        offset, processes = self._of_closed_dags.get(name, (0, ()))
        is_forced = recorder.assessor.loader.options.force and offset < history.openings[""].offset
        return processes if offset > history.began(name) and not is_forced else ()

    def _is_named_by_cluster(self, dag: DagState, node: int, number: int, job: Job) -> bool:
        """Whoever reads such results finds them by the number of the cluster that ran last."""
        if not (isinstance(job.commands, SubmitCommands) and job.commands.is_numbered):
            return False
        return _names_in(job) != _names_in(self._describer.jobs(dag, node, number + 1)[0])


def _names_in(job: Job) -> tuple[object, ...]:
    """Its arguments and environment may name results too."""
    return results(job), _declared(job), job.tracking.outputs, job.arguments, job.environment, job.folder


def _declared(job: Job) -> list[str]:
    names = (*job.supervision.expected_outputs, *declared_results(job))
    local = (name for name in names if not any(mark in name for mark in ("://", "$$(", "*")))
    return [os.path.normpath(os.path.join(job.folder, name)) for name in local]


def _outputs(job: Job) -> list[str]:
    """What it must have left on this machine."""
    return _declared(job) + [path for path in results(job) if path == job.output and "$$(" not in path]
