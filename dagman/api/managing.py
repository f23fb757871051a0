"""Running the manager for a prepared workflow: in this process, or in one of its own."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dagman.api.errors import explaining_folder_errors
from dagman.api.planning.ledger import PythonLedger, start_of
from dagman.api.planning.stamps import Stamp, glance
from dagman.common.garbage_collection import without_collection
from dagman.common.problems import DagmanError, Problem
from dagman.common.system_errors import explaining_failures, installation_has_changed
from dagman.engine.engine import Subject
from dagman.engine.facts import DagOpened, Fact
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Lock
from dagman.journal.summary import RunSummary
from dagman.run.manager import StopRequests
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher
from dagman.settings import Options


class RunRequest(NamedTuple):
    """All that a manager needs."""

    options: Options
    folder: str
    reasons: dict[str, str] | None  # None for a DAG file that runs as it is, with no ledger

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(os.path.normpath(os.path.join(self.folder, self.options.files[0])))


class _InputRecorder(Watcher):
    """Notes what each node's inputs are when it begins, and passes everything on."""

    def __init__(
        self, inner: Watcher, ledger: PythonLedger, folder: str, on_begin: Callable[[RunSummary], None]
    ) -> None:
        self._inner, self._records, self._folder, self._on_begin = inner, ledger.records, folder, on_begin
        self._root = ledger.root
        self.seen: dict[str, dict[str, Stamp | None]] = {}

    def began(self, summary: RunSummary) -> None:
        self._on_begin(summary)
        self._inner.began(summary)

    def noted(self, fact: Fact, subject: Subject) -> None:
        if start := start_of(fact):
            record = self._records.get(start[1]) if start[0] == self._root else None
            if record and record.inputs and not (record.kind == "subdag" and start[1] in self.seen):
                self.seen[start[1]] = {
                    path: glance(os.path.join(self._folder, path)) for path in record.inputs
                }
        elif type(fact) is DagOpened:
            self._root = fact.dag
        self._inner.noted(fact, subject)

    def said(self, message: str | Problem) -> None:
        self._inner.said(message)

    def refreshed(self, summary: RunSummary) -> None:
        self._inner.refreshed(summary)

    def ended(self, summary: RunSummary) -> None:
        self._inner.ended(summary)


def manage(
    request: RunRequest, lock: Lock, watcher: Watcher, on_begin: Callable[[RunSummary], None] | None = None
) -> bool:
    """Run it to its end, and say whether Ctrl-C was pressed. With `on_begin` it runs unattended."""
    ledger, stop_requests = PythonLedger(request.run_folder), StopRequests()
    if request.reasons is not None:
        with without_collection():
            ledger.read()
    interrupts = []

    def interrupt(*_: object) -> None:
        interrupts.append(True)
        stop_requests.add("interrupt")

    with ExitStack() as cleanup:

        def begin(summary: RunSummary) -> None:
            if threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
            if on_begin:
                signal.signal(signal.SIGTERM, lambda *_: stop_requests.add("leave"))
                on_begin(summary)

        recorder = _InputRecorder(watcher, ledger, request.folder, begin)
        run_dag(
            request.options, request.folder, recorder, stop_requests, wait_for_user=bool(on_begin), lock=lock
        )
        with explaining_folder_errors(request.folder):
            ledger.settle(request.folder, recorder.seen)
    return bool(interrupts)


@explaining_failures("start the workflow again.")
def detach(request: RunRequest) -> tuple["subprocess.Popen[bytes]", RunSummary]:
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
    return options._replace(insert_env=dict(options.insert_env), job_commands=dict(options.job_commands))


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
            manage(request, lock, Display(request.reasons), answer)
        finally:
            lock.release()
    except DagmanError as error:
        if caller.closed:
            sys.exit(str(error))
        answer(error)
