"""From a workflow to its run, under the lock of its DAG."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dagman.api.building.wiring import Wiring
from dagman.api.display import display_for
from dagman.api.errors import explained
from dagman.api.managing import Order, conduct, detach
from dagman.api.nodes import Node
from dagman.api.planning.ledger import PythonLedger
from dagman.api.planning.prepare import prepare
from dagman.api.run import Run, preserve_earlier_runs
from dagman.api.writing.files import Writing, refuse_to_overwrite
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.garbage_collection import without_collection
from dagman.folder.lock import Lock
from dagman.run.power_cut import drop_unsynced_results
from dagman.run.watcher import Watcher
from dagman.settings import Options


class PreparedRun(NamedTuple):
    wiring: Wiring
    places: WorkflowPaths
    python: str | None
    options: Options
    runs_as_it_is: bool  # a DAG file that was loaded and not changed
    find: Callable[[Node | str], Node]


def run_here(plan: PreparedRun, quiet: bool) -> Run:
    with _prepared(plan) as (order, lock):
        display = None if quiet else display_for(order.reasons)
        try:
            if conduct(order, lock, display or Watcher()):
                raise KeyboardInterrupt
        finally:
            if display:
                display.close()
        return Run(plan.wiring, plan.places, order, plan.find)


def run_detached(plan: PreparedRun) -> Run:
    with _prepared(plan) as (order, _):
        pass
    manager, summary = detach(order)
    return Run(plan.wiring, plan.places, order, plan.find, manager, summary["run_id"])


@contextmanager
def _prepared(plan: PreparedRun) -> Iterator[tuple[Order, Lock]]:
    wiring, folder = plan.wiring, plan.wiring.folder
    order, writing = Order(plan.options, folder, None), None
    with explained(folder):
        if not plan.runs_as_it_is:
            wiring.refuse_missing_inputs(folder)
            writing = Writing(wiring, plan.places, plan.python)
            refuse_to_overwrite(os.path.join(folder, plan.places.dag))
            PythonLedger(order.run_folder).refuse_newer()
        lock = Lock(order.run_folder)
    try:
        with explained(folder):
            drop_unsynced_results(order.run_folder)  # before the ledger reads the journal
        preserve_earlier_runs(order.run_folder.dag_file)
        if writing:
            with explained(folder), without_collection():
                options, reasons = prepare(wiring, plan.places, writing, plan.options)
            order = Order(options, folder, reasons)
        yield order, lock
    finally:
        lock.release()
