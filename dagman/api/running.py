"""From a workflow to its run, under the lock of its DAG."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dagman.api.building.wiring import Wiring
from dagman.api.display import display_for
from dagman.api.errors import explaining_folder_errors
from dagman.api.managing import RunRequest, detach, manage
from dagman.api.nodes import Node
from dagman.api.planning.ledger import PythonLedger
from dagman.api.planning.prepare import prepare
from dagman.api.run import Run, preserve_earlier_runs
from dagman.api.writing.files import WorkflowFiles, refuse_to_overwrite
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.garbage_collection import without_collection
from dagman.folder.lock import Lock
from dagman.recovery.power_cut import drop_unsynced_results
from dagman.run.watcher import Watcher
from dagman.settings import Options


class PreparedRun(NamedTuple):
    wiring: Wiring
    paths: WorkflowPaths
    python: str | None
    options: Options
    runs_as_it_is: bool  # a DAG file that was loaded and not changed
    find: Callable[[Node | str], Node]


def run_here(plan: PreparedRun, quiet: bool) -> Run:
    with _prepared(plan) as (request, lock):
        display = None if quiet else display_for(request.reasons)
        try:
            if manage(request, lock, display or Watcher()):
                raise KeyboardInterrupt
        finally:
            if display:
                display.close()
        return Run(plan.wiring, plan.paths, request, plan.find)


def run_detached(plan: PreparedRun) -> Run:
    with _prepared(plan) as (request, _):
        pass
    manager, summary = detach(request)
    return Run(plan.wiring, plan.paths, request, plan.find, manager, summary["run_id"])


@contextmanager
def _prepared(plan: PreparedRun) -> Iterator[tuple[RunRequest, Lock]]:
    wiring, folder = plan.wiring, plan.wiring.folder
    request, files = RunRequest(plan.options, folder, None), None
    with explaining_folder_errors(folder):
        if not plan.runs_as_it_is:
            wiring.refuse_missing_inputs(folder)
            files = WorkflowFiles(wiring, plan.paths, plan.python)
            refuse_to_overwrite(os.path.join(folder, plan.paths.dag))
            PythonLedger(request.run_folder).refuse_newer()
        lock = Lock(request.run_folder)
    try:
        with explaining_folder_errors(folder):
            drop_unsynced_results(request.run_folder)  # before the ledger reads the journal
        preserve_earlier_runs(request.run_folder.dag_file)
        if files:
            with explaining_folder_errors(folder), without_collection():
                options, reasons = prepare(wiring, plan.paths, files, plan.options)
            request = RunRequest(options, folder, reasons)
        yield request, lock
    finally:
        lock.release()
