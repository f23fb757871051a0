"""Which of DAGMan's files a fact touches, and when they are written."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dagman.backend import Ended
from dagman.common.problems import Place, Problem
from dagman.common.whole_files import replace_file
from dagman.condor import eventlog, joblog
from dagman.condor.debug import append_debug_output
from dagman.condor.metrics import metrics_text
from dagman.condor.rescue import write_save_point
from dagman.engine import facts
from dagman.engine.engine import Subject
from dagman.engine.facts import DagClosed, Fact
from dagman.engine.state.dag import Cluster, DagState, JobState, ScriptRun
from dagman.folder.layout import RunFolder, shown
from dagman.folder.permissions import create_like, mode_like
from dagman.loading.dags import Loader

if TYPE_CHECKING:
    from dagman.condor.dagman_logs import DagmanLogs

_NODE_STARTS = (facts.ScriptLaunched, facts.Submitted, facts.SubmitFailed, facts.NodeDone, facts.DagOpened)
_LEAST_SECONDS = 1.0
_MOST_BUSY = 0.05  # the share of our time that rewriting a large DAG's files may take


class _OptionalFiles:
    """What one DAG has asked for, beyond the files that every DAG gets."""

    def __init__(self, dag: DagState, loader: Loader) -> None:
        self.jobstate = None
        if path := dag.dag.jobstate_log:
            from dagman.condor.jobstate import JobstateLog

            self.jobstate = JobstateLog(dag, path, loader)
        specs = dag.specs if any(dag.specs[node].save_point for node in dag.graph.samples) else ()
        self.unsaved = {node: spec.save_point for node, spec in enumerate(specs) if spec.save_point}
        self.dot_numbers = itertools.count()
        self.dot_stale = self.status_stale = False
        self.dot_due = self.status_due = 0.0


class CondorFiles:
    def __init__(self, loader: Loader, warn: Callable[[Problem], None]) -> None:
        self._loader = loader
        self._folder = RunFolder(loader.files[0])
        self._warn = warn
        self._optional: dict[DagState, _OptionalFiles] = {}
        self._logs: dict[DagState, DagmanLogs] = {}  # only under condor_submit_dag
        self._appends: dict[str, list[str]] = {}
        self._unwritable: set[str] = set()
        self.before_save_point: Callable[[], None] = lambda: None

    def follow(self, dag: DagState, now: float) -> None:
        """A DAG has opened, or has been recovered."""
        if out_folder := self._loader.options.dagman_out:
            from dagman.condor.dagman_logs import DagmanLogs

            logs = self._logs[dag] = DagmanLogs(dag, out_folder, self._append)
            with self._warning_on_error(dag.dag.files[0]):
                logs.begin(now, is_recovered=now != dag.opened.time)
            self.flush()
        optional = _OptionalFiles(dag, self._loader)
        for node in (*dag.attempts, *dag.retries_used):
            optional.unsaved.pop(node, None)
        if optional.jobstate or optional.unsaved or dag.dag.dot or dag.dag.status_file:
            self._optional[dag] = optional
            if optional.jobstate:
                with suppress(OSError):  # appending makes its folder, or tells the cause
                    create_like(dag.dag.files, optional.jobstate.path)
                self._append(
                    optional.jobstate.path, optional.jobstate.internal(now, f"DAGMAN_STARTED {dag.id}.0")
                )
            self._write_dot(dag, optional, now)
            self._write_status(dag, optional, now)

    def follow_instead(self, old: DagState, new: DagState) -> None:
        """The DAG has been reloaded. Its nodes may have other numbers."""
        self.flush()
        if logs := self._logs.pop(old, None):
            logs.dag, self._logs[new] = new, logs
        before, optional = self._optional.pop(old, None), _OptionalFiles(new, self._loader)
        for node in (*new.attempts, *new.retries_used):
            optional.unsaved.pop(node, None)
        if before and before.jobstate and optional.jobstate:
            optional.jobstate.go_on_from(before.jobstate)
        if optional.jobstate or optional.unsaved or new.dag.dot or new.dag.status_file:
            optional.dot_stale = optional.status_stale = True
            self._optional[new] = optional

    def described(self, cluster: Cluster) -> None:
        """A cluster that has just been submitted has its descriptions."""
        if self._logs:
            self._logs[cluster.dag].submitted(cluster)
        for job in cluster.jobs:
            if (path := joblog.log_of(job)) and not job.finished:
                self._log(path, job, joblog.submit_event(cluster), cluster.submitted.time)

    def note(self, fact: Fact, subject: Subject) -> None:
        if type(subject) is JobState:
            if path := joblog.log_of(subject):
                for event in joblog.events_of(subject, fact, path):
                    self._log(path, subject, event, fact.time)
        elif type(subject) is ScriptRun and type(fact) is Ended:
            with self._warning_on_error("a script's DEBUG file"):
                append_debug_output(self._folder, subject, fact)
        if self._logs and subject is not None:
            dag, node = _whose(fact, subject)
            if dag in self._logs and node is not None:
                self._logs[dag].note(node, fact, subject)
        if self._optional and subject is not None:
            self._note_for_optional_files(fact, subject)

    def log_message(self, job: JobState, text: str, when: float) -> None:
        """The job's own line for its event log."""
        if path := joblog.log_of(job):
            self._log(path, job, eventlog.generic(text), when)

    def closing(self, dag: DagState, closed: DagClosed) -> None:
        """Write each file for the last time, before the journal says that the DAG is over."""
        self._replace(f"{dag.dag.files[0]}.metrics", [metrics_text(dag, closed)], ())
        if optional := self._optional.pop(dag, None):
            if optional.jobstate:
                line = optional.jobstate.internal(closed.time, f"DAGMAN_FINISHED {closed.code}")
                self._append(optional.jobstate.path, line)
            if dag.dag.dot and dag.dag.dot.update:
                self._write_dot(dag, optional, closed.time)
            self._write_status(dag, optional, closed.time, closed)
        if logs := self._logs.pop(dag, None):
            self.flush()  # a tool that sees the end may read any other log
            with self._warning_on_error(dag.dag.files[0]):
                logs.end(closed)
            self.flush()

    def flush(self) -> None:
        appends, self._appends = self._appends, {}
        for path, parts in appends.items():
            with self._warning_on_error(path):
                eventlog.append(path, "".join(parts))

    def refresh(self, now: float) -> None:
        clock = time.monotonic()
        for logs in self._logs.values():
            logs.show_progress(now)
        for dag, optional in self._optional.items():
            if dag.dag.dot and dag.dag.dot.update and optional.dot_stale and clock >= optional.dot_due:
                self._write_dot(dag, optional, now)
            wanted = dag.dag.status_file
            if wanted and (optional.status_stale or wanted.always_update) and clock >= optional.status_due:
                self._write_status(dag, optional, now)

    def _note_for_optional_files(
        self, fact: Fact, subject: DagState | Cluster | JobState | ScriptRun
    ) -> None:
        dag, node = _whose(fact, subject)
        if dag is None or (optional := self._optional.get(dag)) is None:
            return
        optional.dot_stale = optional.status_stale = True
        if node is None:
            return
        if isinstance(fact, _NODE_STARTS) and (name := optional.unsaved.pop(node, None)):
            self.before_save_point()
            with self._warning_on_error(name):
                write_save_point(dag, node, name)
        if optional.jobstate:
            self._append(optional.jobstate.path, "".join(optional.jobstate.lines(node, fact, subject)))

    def _write_dot(self, dag: DagState, optional: _OptionalFiles, now: float) -> None:
        if wanted := dag.dag.dot:
            from dagman.condor.dot import dot_text

            numbered = (f"{wanted.path}.{number}" for number in optional.dot_numbers)
            path = (
                wanted.path
                if wanted.overwrite
                else next(each for each in numbered if not os.path.exists(each))
            )
            sources = [*dag.dag.files, *filter(None, [wanted.include])]
            pause = self._replace(path, dot_text(dag, wanted, now, dag.nodes.states), sources)
            optional.dot_due = time.monotonic() + pause
            optional.dot_stale = False

    def _write_status(
        self, dag: DagState, optional: _OptionalFiles, now: float, closed: DagClosed | None = None
    ) -> None:
        if wanted := dag.dag.status_file:
            from dagman.condor.node_status import node_status_text

            pause = self._replace(wanted.path, node_status_text(dag, wanted, now, closed), dag.dag.files)
            optional.status_due = time.monotonic() + max(pause, wanted.min_seconds)
            optional.status_stale = False

    def _replace(self, path: str, parts: Iterable[str], sources: Iterable[str]) -> float:
        """Returns how long to wait before writing it again."""
        began = time.monotonic()
        with self._warning_on_error(path):
            if os.path.isfile(path) or not os.path.exists(path):
                replace_file(os.path.realpath(path), parts, mode=mode_like(sources, path))
            elif path != os.devnull:  # renaming would put a file in the place of a device
                raise OSError(errno.EINVAL, "it is not a plain file")
        return max(_LEAST_SECONDS, (time.monotonic() - began) / _MOST_BUSY)

    def _log(self, path: str, job: JobState, event: eventlog.LogEvent, when: float) -> None:
        cluster, dag = job.cluster, job.cluster.dag
        ids = dag.dag.lone_job_id(dag.id, cluster.node) if dag.dag.job_ids else None
        self._append(path, event.render(*(ids or (cluster.submitted.cluster, job.process)), when))

    def _append(self, path: str, text: str) -> None:
        self._appends.setdefault(path, []).append(text)

    @contextmanager
    def _warning_on_error(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._unwritable:
                self._unwritable.add(path)
                place = Place(shown(error.filename or path))
                self._warn(
                    Problem(f"cannot write it: {error.strerror}", place, "The run goes on.", warning=True)
                )


def _whose(
    fact: Fact, subject: DagState | Cluster | JobState | ScriptRun
) -> tuple[DagState | None, int | None]:
    """The DAG and node that a fact concerns. A sub-DAG's start and end concern its node in the DAG above."""
    if isinstance(subject, JobState):
        return subject.cluster.dag, subject.cluster.node
    if not isinstance(subject, DagState):
        return subject.dag, subject.node
    if isinstance(fact, facts.DagOpened | facts.DagClosed):
        return subject.parent, subject.parent.graph.index[subject.opened.node] if subject.parent else None
    return subject, subject.graph.index[fact.node] if isinstance(fact, facts.NodeFact) else None
