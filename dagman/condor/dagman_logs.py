"""The files that condor_dagman keeps about itself, for a run that condor_submit_dag has started.

    NAME.lock         there until the DAG has ended
    NAME.dagman.out   progress tables, how jobs ended, and a last line with the exit code
    NAME.dagman.log   the event log of the DAG as a job
    NAME.nodes.log    the event log of all its nodes' jobs

Tools read them. We never do, since the journal has all of it.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from dagman.backend import Ended
from dagman.common.problems import printable
from dagman.condor import eventlog, joblog
from dagman.condor.rescue import rescue_path
from dagman.engine import facts
from dagman.engine.facts import Fact
from dagman.engine.state.dag import COMPLETED, Cluster, DagState, JobState, ScriptRun
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, POST, PRE, READY, SUBMITTED, WAITING
from dagman.folder.layout import typed
from dagman.folder.permissions import create_like
from dagman.journal.redaction import redacted

LOCK, OUT, DAG_LOG, NODES_LOG = ".lock", ".dagman.out", ".dagman.log", ".nodes.log"
BESIDE = "."  # as the folder for NAME.dagman.out: that of each DAG file

_STATUS_NAMES = ("OK", "ERROR", "NODE_FAILED", "ABORT", "RM", "CYCLE", "HALTED")
_COLUMNS = (DONE, PRE, SUBMITTED, POST, READY, WAITING, FAILED, FUTILE)
_WIDTHS = (5, 8, 9, 8, 8, 11, 9, 9)
# pycondor reads only DAGMan's older table, in which futile nodes are unready, and fails on today's. So both are
# written, today's last, and a blank more in its heading keeps pycondor from taking that one.
_OLDER_HEADING = " Done     Pre   Queued    Post   Ready   Un-Ready   Failed"
_HEADING = " Done     Pre   Queued    Post   Ready   Un-Ready    Failed   Futile"
_NOOP_PROCESS = 2**31 - 1
_REMOVED_CODE = 2  # DAGMan's exit code after condor_rm


def out_path(dag_file: str, folder: str) -> str:
    """`folder` is `Options.dagman_out`."""
    return (dag_file if folder == BESIDE else os.path.join(folder, os.path.basename(dag_file))) + OUT


def tell_of_failed_start(dag_file: str, folder: str, error: str) -> None:
    """Generators hide what condor_submit_dag prints, and their users look here."""
    path = out_path(dag_file, folder)
    with suppress(OSError):
        create_like([dag_file], path)
        eventlog.append(path, _stamped(time.time(), [*error.splitlines(), _last_line(0, 1)]))


class DagmanLogs:
    """Of one DAG. `append` takes a file's path and text for it."""

    def __init__(self, dag: DagState, out_folder: str, append: Callable[[str, str], None]) -> None:
        self.dag = dag
        self._file = dag.dag.files[0]
        self._out = out_path(self._file, out_folder)
        self._append = append
        self._table_shown: object = None
        self._noops = itertools.count(1)

    def begin(self, now: float, *, is_recovered: bool) -> None:
        """Raises OSError."""
        dag, file = self.dag, self._file
        if not is_recovered:
            for ending in (NODES_LOG, DAG_LOG) if dag.opened.forced else (NODES_LOG,):
                with suppress(FileNotFoundError):
                    os.unlink(file + ending)
            self._log_own(eventlog.submitted(), now)
        self._log_own(eventlog.executing(os.uname().nodename), now)
        lines = [
            f"** condor_scheduniv_exec.{dag.id}.0 (CONDOR_DAGMAN) STARTING UP",
            f"** PID = {os.getpid()}",
            f'** This is dagman. "dag status {typed(file)}" and "dag why {typed(file)}" say more.',
            f"Dag contains {dag.nodes.size - len(dag.services)} total nodes",
        ]
        if is_recovered:
            lines.append("Running in RECOVERY mode... >>>>>>>>>>>>>>>>>>>>>>>>>>>>>>")
        elif number := dag.opened.rescue_read:
            lines.append(f"USING RESCUE DAG {rescue_path(dag.dag.files, number)}")
        self._say(now, *lines, f"Number of pre-completed nodes: {dag.done_at_start}")
        self.show_progress(now)
        with open(file + LOCK, "w") as lock:
            lock.write(f"PPID = {os.getppid()}\nPID = {os.getpid()}\n")
        os.makedirs(os.path.dirname(self._out), exist_ok=True)
        for path in (file + DAG_LOG, file + NODES_LOG, self._out):
            create_like(dag.dag.files, path)

    def submitted(self, cluster: Cluster) -> None:
        submitted = cluster.submitted
        self._say(
            submitted.time,
            f"Submitting HTCondor Node {submitted.node} job(s)...",
            f"    assigned HTCondor ID ({submitted.cluster}.0.0)",
        )
        for job in cluster.jobs:
            if not job.finished:
                self.log(joblog.submit_event(cluster), submitted.time, submitted.cluster, job.process)

    def note(self, node: int, fact: Fact, subject: object) -> None:
        """A fact about this node has been applied."""
        name, now = self.dag.graph.names[node], fact.time
        if isinstance(subject, JobState):
            job_id = subject.cluster.submitted.cluster, subject.process
            for event in joblog.events_of(subject, fact, self._file + NODES_LOG):
                self.log(event, now, *job_id)
            if subject.status == COMPLETED:
                self._say(now, _job_end(name, *job_id, subject.code))
        elif isinstance(fact, facts.DagOpened):
            self.log(eventlog.submitted(f"DAG Node: {name}"), now, fact.dag)
            self.log(eventlog.executing(os.uname().nodename), now, fact.dag)
        elif isinstance(fact, facts.DagClosed):
            self.log(eventlog.terminated(fact.code), now, fact.dag)
            self._say(now, _job_end(name, fact.dag, 0, fact.code))
        elif isinstance(subject, ScriptRun) and isinstance(fact, Ended) and subject.kind != "hold":
            if node not in self.dag.delayed:  # DEFER has it run again
                self._script_ended(node, subject.kind, fact)
        elif self.dag.specs[node].noop and _is_turn_of_noop(fact):
            place = 0, _NOOP_PROCESS, next(self._noops)
            self.log(eventlog.submitted(f"DAG Node: {name}"), now, *place)
            self.log(eventlog.terminated(0), now, *place)

    def log(
        self, event: eventlog.LogEvent, when: float, cluster: int, process: int = 0, part: int = 0
    ) -> None:
        self._append(self._file + NODES_LOG, event.render(cluster, process, when, part))

    def show_progress(self, now: float) -> None:
        """Add a table, if it differs from the last."""
        dag = self.dag
        counts = [dag.count(state) for state in _COLUMNS]
        held = sum(job.cluster.dag is dag and job.hold is not None for job in dag.jobs.stuck)
        if self._table_shown != (table := (counts, held, dag.status_code)):
            self._table_shown = table
            *early, waiting, failed, futile = counts
            self._say(
                now,
                f"DAG status: {dag.status_code} (DAG_STATUS_{_STATUS_NAMES[dag.status_code]})",
                *_table(_OLDER_HEADING, [*early, waiting + futile, failed]),
                f"Of {sum(counts)} nodes total:",
                *_table(_HEADING, counts),
                f"{held} job proc(s) currently held",
            )

    def end(self, closed: facts.DagClosed) -> None:
        """Raises OSError."""
        dag, now = self.dag, closed.time
        is_removed = bool(dag.stop and dag.stop.how in ("removed", "killed") and closed.code)
        code = _REMOVED_CODE if is_removed and dag.provisioned else closed.code
        self._say(now, *self._verdict(closed))
        self._table_shown = None
        self.show_progress(now)
        self._say(now, _last_line(dag.id, code))
        was_aborted = code != closed.code
        self._log_own(
            eventlog.aborted(redacted(closed.reason)) if was_aborted else eventlog.terminated(code), now
        )
        with suppress(FileNotFoundError):
            os.unlink(self._file + LOCK)

    def _verdict(self, closed: facts.DagClosed) -> Iterator[str]:
        if self.dag.failures:
            yield "ERROR: the following job(s) failed:"
            for failure in self.dag.failures.values():
                yield "---------------------- Node ----------------------"
                yield f"      Node Name: {failure.node}"
                yield f"Node return val: {failure.code}"
                yield f"          Error: {redacted(failure.reason)}"
            yield "---------------------------------------    <END>"
        yield f"Aborting DAG... {redacted(closed.reason)}".strip() if closed.code else "All jobs Completed!"
        if closed.rescue_file:
            yield f"Writing Rescue DAG to {closed.rescue_file}..."

    def _script_ended(self, node: int, kind: str, ended: Ended) -> None:
        name, attempt = self.dag.graph.names[node], self.dag.attempts.get(node)
        self._say(ended.time, f"{kind.upper()} Script of node {name} {_outcome(ended.code)}")
        if kind == "post" and attempt:
            cluster = attempt.cluster.submitted.cluster if attempt.cluster else attempt.inner_id
            self.log(eventlog.post_script_terminated(ended.code, name), ended.time, cluster)

    def _log_own(self, event: eventlog.LogEvent, when: float) -> None:
        self._append(self._file + DAG_LOG, event.render(self.dag.id, 0, when))

    def _say(self, when: float, *lines: str) -> None:
        self._append(self._out, _stamped(when, lines))


def _stamped(when: float, lines: Iterable[str]) -> str:
    stamp = time.strftime("%m/%d/%y %H:%M:%S", time.localtime(when))
    return "".join(f"{stamp} {printable(line)}\n" for line in lines)


def _last_line(dag_id: int, code: int) -> str:
    return (
        f"**** condor_scheduniv_exec.{dag_id}.0 (condor_DAGMAN) pid {os.getpid()} EXITING WITH STATUS {code}"
    )


def _is_turn_of_noop(fact: Fact) -> bool:
    return isinstance(fact, facts.Submitted) or (isinstance(fact, facts.NodeDone) and fact.noop)


def _table(heading: str, counts: list[int]) -> Iterator[str]:
    yield heading
    for row in (["==="] * len(counts), counts):
        yield "".join(f" {cell:>{width - 1}}" for cell, width in zip(row, _WIDTHS, strict=False))


def _job_end(name: str, cluster: int, process: int, code: int) -> str:
    return f"Node {name} job proc ({cluster}.{process}.0) {_outcome(code)}"


def _outcome(code: int) -> str:
    if not code:
        return "completed successfully."
    return f"failed with status {code}." if code > 0 else f"failed with signal {-code}."
