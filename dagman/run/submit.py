"""`dag submit` without the terminal: one call that takes a DAG from its file to its end."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dagman.common.garbage_collection import without_collection
from dagman.common.problems import DagmanError, InvalidInput, Place, Problem
from dagman.common.system_errors import cause_of, explaining_failures
from dagman.engine.facts import DagStopping, DagWindingUp
from dagman.engine.state.dag import DagState
from dagman.folder import register
from dagman.folder.layout import RunFolder, shown
from dagman.folder.lock import Lock, holder_of
from dagman.folder.permissions import close_to_outsiders, group_that_may_write, mode_like
from dagman.journal import history_entry
from dagman.journal.file import LastRun, Survey, survey
from dagman.journal.finding import note_run
from dagman.journal.full_disk import FullDiskRetry
from dagman.journal.private import is_unreadable, refuse_unreadable_edits
from dagman.journal.redaction import redacted
from dagman.journal.summary import RunSummary
from dagman.loading.check import refuse_what_cannot_run
from dagman.loading.dags import LoadedDag, Loader
from dagman.loading.python_sources import refuse_edited_sources
from dagman.loading.root_files import QUEUE_FILE
from dagman.recovery.kept_flags import as_it_was_run, ask_for_what_was_not_kept, with_kept_flags
from dagman.recovery.replay import facts_of
from dagman.results.comparing.assessment import Assessor
from dagman.run.manager import Manager, StopRequests
from dagman.run.notify import Notifier
from dagman.run.startup import Startup
from dagman.run.watcher import Watcher
from dagman.settings import Options

_GO_ON = 'give the same "dag submit" again. Nothing is lost: jobs run on, and it takes them up.'


@explaining_failures(_GO_ON)
def run_dag(
    options: Options,
    folder: str,
    watcher: Watcher,
    stop_requests: StopRequests,
    *,
    wait_for_user: bool = False,
    stop: DagStopping | None = None,
    lock: Lock | None = None,
) -> RunSummary:
    """Run, or go on with, the DAG, from the working folder `folder`. With `stop`, a crashed run is taken over only
    to be stopped. A caller that holds the `lock` already keeps it. Raises `DagmanError` if the input is wrong or
    the DAG is running already."""
    loader = Loader(options, folder)
    run_folder = RunFolder(loader.files[0])
    notifier = Notifier(options.notify or loader.site.get("notify"), run_folder.dag_file, watcher.said)

    def alert(text: str) -> None:
        watcher.said(text)
        notifier.attention(text)

    retry_on_full_disk = FullDiskRetry(alert, lambda: bool(stop_requests.requests))
    with ExitStack() as cleanup:
        with _explaining(run_folder), without_collection():
            if not (stop or options.by_records):
                refuse_edited_sources(run_folder.dag_file)
            # A DAG with faults in it should leave nothing behind, so it is read before the folder is made.
            loaded = None if run_folder.has_run() else _load(loader)
            if lock is None:
                lock = Lock(run_folder)
                cleanup.callback(lock.release)
            _restrict_access(run_folder, loader)
            found = survey(run_folder.journal)
            refuse_copy_of_live_run(run_folder, found.last_run)
            if found.last_run and not found.last_run.ended:
                from dagman.recovery.power_cut import drop_unsynced_results

                if power_cut := drop_unsynced_results(run_folder):
                    watcher.said(power_cut)
                    found = survey(run_folder.journal)
            startup = Startup(found, watcher, retry_on_full_disk, cleanup)
            if crashed := _to_recover(found, options, folder):
                loader = as_it_was_run(options, crashed)
                if not (stop or crashed.ended):
                    ask_for_what_was_not_kept(loader.options, crashed, watcher.said)
                    refuse_unreadable_edits(run_folder, crashed.offset)
                executor = startup.recovered(loader, crashed, only_to_stop=bool(stop))
            elif stop:
                raise DagmanError(f"error: {shown(run_folder.dag_file)} has ended meanwhile.")
            else:
                kept = with_kept_flags(options, folder, found.last_run, watcher.said)
                if found.last_run or kept != options:
                    loader, loaded = Loader(kept, folder), None
                executor = startup.afresh(loader, loaded or _load(loader))
            if stop:
                executor.record(_without_unreadable_final(stop, executor.engine.root))
            manager = Manager(executor, lock, stop_requests, notifier, wait_for_user=wait_for_user)
        note_run(folder, run_folder)
        offset = crashed.offset if crashed else found.sound_length
        is_queue = os.path.basename(run_folder.dag_file) == QUEUE_FILE  # whose jobs are for condor_history
        if not is_queue:
            history_entry.write(run_folder, executor.started, offset)
        register.enter(register.RegisteredRun(executor.started.run_id, run_folder, offset))
        try:
            summary = manager.run()
        except Exception as error:
            cause = cause_of(error) or redacted(str(error).removeprefix("error: "))
            with suppress(ImportError, MemoryError, OSError):
                notifier.gave_up(f"the manager has ended before its run: {cause}")
            raise
    if summary["exit_code"] is not None:
        register.mark_ended(executor.started.run_id)
        notifier.ended(
            summary["state"], summary["exit_code"], redacted(summary["reason"]) or "all nodes are done"
        )
        if not is_queue:
            history_entry.add_account(run_folder, executor.started, offset)
    return summary


def _restrict_access(folder: RunFolder, loader: Loader) -> None:
    """The run's records name its nodes and files. Who cannot read the DAG, or write beside it, does not see them."""
    allowed = mode_like(loader.files, folder.journal)
    if group_that_may_write(os.path.dirname(folder.dag_file)) == os.stat(folder.path).st_gid:
        allowed |= stat.S_IRGRP
    close_to_outsiders(folder.path, allowed)


def _without_unreadable_final(stop: DagStopping, root: DagState | None) -> DagStopping:
    """A FINAL node must not run without an edit that only another user can read."""
    edits = root.edits.get(root.final, {}) if root and root.final is not None else {}
    return stop._replace(how="killed") if any(map(is_unreadable, edits.values())) else stop


def _load(loader: Loader) -> LoadedDag:
    loaded = loader.root()
    refuse_what_cannot_run(loader, loaded)
    if loader.options.only and not RunFolder(loader.files[0]).has_run():
        Assessor(loader).targets(loader.unopened(loaded))
    return loaded


def refuse_copy_of_live_run(folder: RunFolder, run: LastRun | None) -> None:
    """Taking it over, or starting over, would take the original's jobs away from their manager."""
    if run is None or run.ended:
        return
    original = RunFolder(run.opened.files[0])
    if original.has_run() and not os.path.samefile(original.path, folder.path) and holder_of(original):
        message = f"this is a copy of the run of {original.dag_file}, which still goes on"
        raise InvalidInput(
            Problem(message, Place(shown(folder.path)), "Delete this copy to start a run here.")
        )


def _to_recover(found: Survey, options: Options, folder: str) -> LastRun | None:
    if found.last_run is None or found.last_run.reported:
        return None
    if options.by_records and _is_ending(RunFolder(os.path.join(folder, options.files[0])), found.last_run):
        return None
    starts = ("rescue_from", "rescue_file", "load_save")
    asks_for_other_start = any(
        getattr(options, name) not in (None, found.last_run.started.options.get(name)) for name in starts
    )
    return None if options.force or asks_for_other_start else found.last_run


def _is_ending(folder: RunFolder, run: LastRun) -> bool:
    """Such a run starts no more nodes, so taking it over would not bring a workflow up to date."""
    ends = (
        fact for fact in facts_of(folder, run, lambda _: None) if isinstance(fact, DagStopping | DagWindingUp)
    )
    return bool(run.ended) or any(fact.dag == run.opened.dag for fact in ends)


@contextmanager
def _explaining(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if cause_of(error):
            raise
        hint = "A run keeps its records beside the DAG file, so that folder must be writable and have room."
        place = Place(shown(error.filename or folder.path))
        raise InvalidInput(Problem(f"cannot start the run: {error.strerror}", place, hint)) from error
