"""From a workflow to its run, under the lock of its DAG."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from dagman.api.building.wiring import Wiring
from dagman.api.display import display_for
from dagman.api.errors import explaining_folder_errors
from dagman.api.first_release.ledger import ledger_path, refuse_newer_ledger
from dagman.api.managing import Beginning, RunRequest, detach, manage
from dagman.api.nodes import Node
from dagman.api.run import Run, preserve_earlier_runs
from dagman.api.targets import with_ancestors
from dagman.api.void_results import nodes_without_values, replaced_nodes
from dagman.api.writing.files import WorkflowFiles, refuse_to_overwrite
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.garbage_collection import without_collection
from dagman.common.problems import DagmanError, InvalidInput
from dagman.condor import rescue
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Lock
from dagman.journal.file import survey
from dagman.recovery.power_cut import drop_unsynced_results
from dagman.results.records.history import History
from dagman.run.watcher import Watcher
from dagman.settings import Options
from dagman.views.python_words import in_python


class PreparedRun(NamedTuple):
    wiring: Wiring
    paths: WorkflowPaths
    python: str | None
    options: Options  # `by_records` unless a DAG file was loaded and not changed, and runs as it is
    find: Callable[[Node | str], Node]


def run_here(plan: PreparedRun, quiet: bool) -> Run:
    with _speaking_python(plan.options), _prepared(plan) as (request, lock):
        display, begun = None if quiet else display_for(plan.options), list[Beginning]()
        try:
            managed = manage(request, lock, display or Watcher(), begun.append, detached=False)
            if managed.was_interrupted:
                raise KeyboardInterrupt
        finally:
            if display:
                display.close()
        return Run(plan.wiring, plan.paths, request, plan.find, begun[0], witnessed=managed.witnessed)


def run_detached(plan: PreparedRun) -> Run:
    with _speaking_python(plan.options):
        with _prepared(plan) as (request, _):
            pass
        manager, beginning = detach(request)
    return Run(plan.wiring, plan.paths, request, plan.find, beginning, manager)


def reasons_to_run(plan: PreparedRun) -> dict[str, str]:
    from dagman.api.preview import planned_reasons

    with _speaking_python(plan.options), explaining_folder_errors(plan.wiring.folder), without_collection():
        files = _checked_files(plan)
        return planned_reasons(_with_outdated(plan), plan.wiring.folder, files)


@contextmanager
def _speaking_python(options: Options) -> Iterator[None]:
    reworded = partial(in_python, is_built=options.by_records)
    try:
        yield
    except InvalidInput as error:
        error.problems = error.args = tuple(
            each._replace(message=reworded(each.message), hint=reworded(each.hint)) for each in error.problems
        )
        raise
    except DagmanError as error:
        error.args = tuple(reworded(each) if isinstance(each, str) else each for each in error.args)
        raise


@contextmanager
def _prepared(plan: PreparedRun) -> Iterator[tuple[RunRequest, Lock]]:
    folder = plan.wiring.folder
    run_folder = RunRequest(plan.options, folder).run_folder
    with explaining_folder_errors(folder):
        files = _checked_files(plan)
        lock = Lock(run_folder)
    try:
        with explaining_folder_errors(folder), without_collection():
            drop_unsynced_results(run_folder)  # before the journal is read
            preserve_earlier_runs(run_folder.dag_file)
            options = _with_outdated(plan)
            if files:
                _save(files, folder, run_folder)
        yield RunRequest(options, folder), lock
    finally:
        lock.release()


def _checked_files(plan: PreparedRun) -> WorkflowFiles | None:
    """None for a DAG file that runs as it is. Nothing is written yet."""
    if not plan.options.by_records:
        return None
    wiring, dag_file = plan.wiring, os.path.join(plan.wiring.folder, plan.paths.dag)
    targets = plan.options.only
    wiring.refuse_missing_inputs(wiring.folder, of=with_ancestors(wiring, targets) if targets else None)
    files = WorkflowFiles(wiring, plan.paths, plan.python, adopting=plan.options.adopt)
    refuse_to_overwrite(dag_file)
    refuse_newer_ledger(RunFolder(dag_file))
    return files


def _with_outdated(plan: PreparedRun) -> Options:
    """With the results that are void for reasons that the DAG file does not show."""
    options, run_folder = plan.options, RunFolder(os.path.join(plan.wiring.folder, plan.paths.dag))
    if options.force or not (options.by_records and run_folder.has_run()):
        return options
    with closing(History(run_folder)) as history:
        outdated = replaced_nodes(plan.wiring, history) | nodes_without_values(
            plan.wiring, plan.paths, history
        )
        if os.path.exists(ledger_path(run_folder)):
            from dagman.api.first_release.outdated import outdated_nodes

            outdated |= outdated_nodes(plan.wiring, plan.paths, run_folder, history)
    return options._replace(outdated=outdated)


def _save(files: WorkflowFiles, folder: str, run_folder: RunFolder) -> None:
    files.name_sources()
    files.save(folder)
    for number in rescue.rescue_numbers([run_folder.dag_file]):  # they are about an earlier version
        os.unlink(rescue.rescue_path([run_folder.dag_file], number))
    last_run = survey(run_folder.journal).last_run
    if last_run is None or last_run.ended:  # else its jobs may still need them
        files.remove_leftovers(folder)
