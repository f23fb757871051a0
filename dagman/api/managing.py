"""Running the manager for a prepared workflow: in this process, or in one of its own."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dagman.api.errors import explaining_folder_errors, users_frame
from dagman.api.snapshot import Snapshot, start_of
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.problems import DagmanError, Declined, Problem
from dagman.common.system_errors import explaining_failures, installation_has_changed
from dagman.engine.engine import Subject
from dagman.engine.facts import Fact
from dagman.engine.state.dag import Cluster, ScriptRun
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Lock
from dagman.journal.summary import RunSummary
from dagman.results.planning.plan import Plan
from dagman.run.manager import StopRequests
from dagman.run.outputs.guard import FileKept
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher
from dagman.settings import Options


class RunRequest(NamedTuple):
    """All that a manager needs."""

    options: Options
    folder: str

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(os.path.normpath(os.path.join(self.folder, self.options.files[0])))


class Beginning(NamedTuple):
    run_id: str | None  # None if a DAG file that runs as it is has nothing left to do
    reasons: dict[str, str]


class ManagedRun(NamedTuple):
    was_interrupted: bool  # by Ctrl-C
    witnessed: Snapshot | None  # unless it took over a run, or left one


class _PythonWatcher(Watcher):
    """Keeps the plan and a snapshot, deletes each node's old value as it begins, and passes everything on."""

    def __init__(self, inner: Watcher, on_begin: Callable[[Beginning], None]) -> None:
        self._inner, self._on_begin = inner, on_begin
        self._reasons: dict[str, str] = {}
        self.snapshot = Snapshot({})
        frame = users_frame()
        self._users_line = frame.f_code.co_filename, frame.f_lineno

    def planned(self, plan: Plan) -> None:
        self._reasons = plan.reasons
        self.snapshot = Snapshot(plan.reasons)
        self._inner.planned(plan)

    def began(self, summary: RunSummary) -> None:
        self._on_begin(Beginning(summary["run_id"], self._reasons))
        self._inner.began(summary)

    def noted(self, fact: Fact, subject: Subject) -> None:
        # Or it would pass for the outcome of an attempt whose function is never called, as after PRE_SKIP.
        if isinstance(subject, Cluster | ScriptRun) and start_of(fact):
            paths = WorkflowPaths(subject.dag.dag.files[0].removesuffix(".dag"))
            with suppress(OSError):
                os.unlink(paths.value_file(subject.dag.graph.names[subject.node]))
        self.snapshot.note(fact, subject)
        self._inner.noted(fact, subject)

    def said(self, message: str | Problem) -> None:
        if isinstance(message, FileKept):  # which a quiet run must tell too
            with suppress(UserWarning):  # a filter that makes it an error must not end the run
                warnings.warn_explicit(f"{message.message}. {message.hint}", UserWarning, *self._users_line)
                return
        self._inner.said(message)

    def refreshed(self, summary: RunSummary) -> None:
        self._inner.refreshed(summary)

    def ended(self, summary: RunSummary) -> None:
        self._inner.ended(summary)


def manage(
    request: RunRequest,
    lock: Lock,
    watcher: Watcher,
    on_begin: Callable[[Beginning], None],
    *,
    detached: bool,
) -> ManagedRun:
    """Run it to its end."""
    stop_requests, interrupts = StopRequests(), []

    def interrupt(*_: object) -> None:
        interrupts.append(True)
        stop_requests.add("interrupt")

    with ExitStack() as cleanup:

        def begin(beginning: Beginning) -> None:
            if threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
            if detached:
                signal.signal(signal.SIGTERM, lambda *_: stop_requests.add("leave"))
            on_begin(beginning)

        watcher = _PythonWatcher(watcher, begin)
        try:
            run_dag(
                request.options, request.folder, watcher, stop_requests, wait_for_user=detached, lock=lock
            )
        except Declined:  # nobody is asked, so it can only be that nothing is left to run
            watcher.said("All nodes are up to date.")
            on_begin(Beginning(None, {}))
    return ManagedRun(bool(interrupts), watcher.snapshot if watcher.snapshot.code is not None else None)


@explaining_failures("start the workflow again.")
def detach(request: RunRequest) -> tuple["subprocess.Popen[bytes]", Beginning]:
    """Start a manager that outlives this process. Returns when its run has begun, or raises why it has not."""
    if installation_has_changed():
        raise ImportError("a manager would run another version than this script, or none")
    installed_in = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    program = f"import sys; sys.path.append({installed_in!r}); from {__name__} import serve; serve()"
    manager = subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert manager.stdin and manager.stdout
    answer: object = DagmanError("error: the manager ended before the run began.")
    with manager.stdin, suppress(BrokenPipeError):
        pickle.dump(request._replace(options=_plain(request.options)), manager.stdin)
    with manager.stdout, suppress(EOFError):
        answer = pickle.load(manager.stdout)
    if isinstance(answer, DagmanError):
        manager.wait()
        raise answer
    return manager, answer  # type: ignore[return-value]


def _plain(options: Options) -> Options:
    return options._replace(
        insert_env=dict(options.insert_env),
        job_commands=dict(options.job_commands),
        outdated=dict(options.outdated),
    )


def serve() -> None:
    """The other end of `detach`."""
    from dagman.api.display import Display
    from dagman.run.detach import redirect_output

    request: RunRequest = pickle.load(sys.stdin.buffer)
    caller = os.fdopen(os.dup(1), "wb")

    def answer(message: object) -> None:
        with suppress(BrokenPipeError), caller:
            pickle.dump(message, caller)

    try:
        with explaining_folder_errors(request.folder):
            lock = Lock(request.run_folder)
        try:
            redirect_output(request.run_folder.output)
            manage(request, lock, Display(request.options), answer, detached=True)
        finally:
            lock.release()
    except DagmanError as error:
        if caller.closed:
            sys.exit(str(error))
        answer(error)
