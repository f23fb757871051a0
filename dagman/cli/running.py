"""Running a DAG for a command: in this process with its signals, or in the background."""

import gc
import os
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from dagman._backends.worker.client.links import spare_pool
from dagman.common.command_line import drop_unwritten
from dagman.common.problems import printable
from dagman.folder.layout import RunFolder, shown, typed
from dagman.run.detach import fork_manager, redirect_output
from dagman.settings import LOCAL, Options

if TYPE_CHECKING:
    from dagman.journal.summary import RunSummary

_LEFT_RUNNING = 128 + signal.SIGTERM


def run_from_terminal(options: Options, announce: Callable[["RunSummary"], None] | None = None) -> int:
    """The command's exit code. With `announce`, the run calls that once it has begun, and goes on in the background."""
    is_pool_awaited = announce is None and options.backend in (None, LOCAL)
    folder = RunFolder(os.path.abspath(options.files[0]))
    with spare_pool(folder.of_backend(LOCAL)) if is_pool_awaited else nullcontext():
        return _run(options, announce)


def _run(options: Options, announce: Callable[["RunSummary"], None] | None) -> int:
    # Most of the start-up is these imports, so they wait until the pool loads beside them.
    from dagman.cli.progress import ProgressPrinter
    from dagman.run.manager import StopRequests
    from dagman.run.submit import run_dag

    ready = fork_manager() if announce else None
    if isinstance(ready, int):
        return ready
    stop_requests = StopRequests()

    def settle_in(summary: "RunSummary") -> None:
        """Until the run has begun there is nothing to tidy up, and signals do what they always do."""
        gc.freeze()  # the graph stays for good, and need not be searched for garbage
        signal.signal(signal.SIGINT, lambda *_: stop_requests.add("interrupt"))
        signal.signal(signal.SIGTERM, lambda *_: stop_requests.add("leave"))
        signal.signal(signal.SIGHUP, lambda *_: progress.lose_terminal())
        if announce and ready:
            with suppress(OSError):  # the reader has gone, and the run goes on
                announce(summary)
            redirect_output(RunFolder(summary["file"]).output)
            ready()

    progress = ProgressPrinter(on_begin=settle_in, begins_quietly=bool(options.dagman_out))
    try:
        code = run_dag(options, os.getcwd(), progress, stop_requests, wait_for_user=bool(ready))["exit_code"]
    finally:
        progress.close()
        drop_unwritten()
    return _LEFT_RUNNING if code is None else code


def say_where_to_look(summary: "RunSummary") -> None:
    name, word = shown(summary["file"]), typed(summary["file"])
    advice = f'See "dag status --watch {word}" or "dag wait {word}".'
    print(printable(f"{name} runs in the background. {advice}"), flush=True)
