"""`dag submit` without the terminal: one call that takes a DAG from its file to its end."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dagman.engine.facts import DagStopping
from dagman.problems import DagmanError, InvalidInput, Place, Problem
from dagman.run import slips
from dagman.run.check import refuse_what_cannot_run
from dagman.run.collector import without_collection
from dagman.run.folder import RunFolder, shown
from dagman.run.journal import LastRun, Survey, survey
from dagman.run.loading import Loaded, Loader
from dagman.run.lock import Lock, holder_of
from dagman.run.manager import Doorbell, Manager
from dagman.run.notify import Notifier
from dagman.run.replay import options_of
from dagman.run.space import Patience
from dagman.run.startup import Startup
from dagman.run.summary import Summary
from dagman.run.watcher import Watcher
from dagman.settings import Options

_REMEMBERED = ("backend", "config", "ignore_requirements", "import_env", "include_env", "transfer")


def run_dag(
    options: Options,
    folder: str,
    watcher: Watcher,
    doorbell: Doorbell,
    *,
    wait_for_user: bool = False,
    stop: DagStopping | None = None,
    lock: Lock | None = None,
) -> Summary:
    """Run, or go on with, the DAG, from the working folder `folder`. With `stop`, a crashed run is taken over only
    to be stopped. A caller that holds the `lock` already keeps it. Raises `DagmanError` if the input is wrong or
    the DAG is running already."""
    loader = Loader(options, folder)
    run_folder = RunFolder(loader.files[0])
    notifier = Notifier(options.notify or _site_notify(loader), run_folder.dag_file, watcher.said)
    patiently = Patience(lambda text: _alert(text, watcher, notifier), lambda: bool(doorbell.requests))
    with ExitStack() as cleanup:
        with _explaining(run_folder), without_collection():
            # A DAG with faults in it should leave nothing behind, so it is read before the folder is made.
            loaded = None if run_folder.has_run() else _load(loader)
            if lock is None:
                lock = Lock(run_folder)
                cleanup.callback(lock.release)
            found = survey(run_folder.journal)
            refuse_copy_of_live_run(run_folder, found.last_run)
            startup = Startup(found, watcher, patiently, cleanup)
            if crashed := _to_recover(found, options):
                if not (stop or crashed.ended):
                    _ask_for_what_was_not_kept(options, crashed, watcher)
                conductor = startup.recovered(as_it_was_run(options, crashed), crashed)
            elif stop:
                raise DagmanError(f"error: {shown(run_folder.dag_file)} has ended meanwhile.")
            else:
                conductor = startup.afresh(loader, loaded or _load(loader))
            if stop:
                conductor.record(stop)
            manager = Manager(conductor, lock, doorbell, notifier, wait_for_user=wait_for_user)
        slips.announce(run_folder, conductor.started)
        summary = manager.run()
    if summary["exit_code"] is not None:
        notifier.ended(summary["state"], summary["exit_code"], summary["reason"] or "all nodes are done")
        slips.settle(run_folder, conductor.started, crashed.offset if crashed else found.sound_length)
    return summary


def _load(loader: Loader) -> Loaded:
    loaded = loader.root()
    refuse_what_cannot_run(loader, loaded)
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


def _to_recover(found: Survey, options: Options) -> LastRun | None:
    if found.last_run is None or found.last_run.reported:
        return None
    starts = ("rescue_from", "rescue_file", "load_save")
    asks_for_other_start = any(
        getattr(options, name) not in (None, found.last_run.started.options.get(name)) for name in starts
    )
    return None if options.force or asks_for_other_start else found.last_run


def as_it_was_run(options: Options, run: LastRun) -> Loader:
    """A flag that a restart leaves out keeps its value. What the DAG is, and where it runs, cannot change."""
    then = options_of(run)
    backend_settings = {
        name: {**then.backend_settings.get(name, {}), **options.backend_settings.get(name, {})}
        for name in {*then.backend_settings, *options.backend_settings}
    }
    merged = options._replace(
        files=then.files,
        use_dag_dir=then.use_dag_dir,
        overrides={**then.overrides, **options.overrides},
        job_commands={**then.job_commands, **options.job_commands},
        backend_settings=backend_settings,
        **{name: getattr(options, name) or getattr(then, name) for name in _REMEMBERED},
    )
    return Loader(merged, run.started.folder)


def _ask_for_what_was_not_kept(options: Options, run: LastRun, watcher: Watcher) -> None:
    then = run.started.options
    if missing := [name for name in then.get("inserted_names", ()) if name not in options.insert_env]:
        message = (
            f"this run was started with -insert_env {', '.join(missing)}, and such values are not stored"
        )
        hint = "Give -insert_env again, so that its jobs get the same environment. Nothing was changed."
        raise InvalidInput(Problem(message, hint=hint))
    if then.get("notifies") and not options.notify:
        watcher.said(Problem("this run was started with --notify, and goes on without it", warning=True))


def _site_notify(loader: Loader) -> str | None:
    command = loader.site.get("notify")
    if command is not None and not isinstance(command, str):
        raise InvalidInput(
            Problem("notify must be a shell line", Place("dagman.toml"), 'Write notify = "COMMAND".')
        )
    return command


def _alert(text: str, watcher: Watcher, notifier: Notifier) -> None:
    watcher.said(text)
    notifier.attention(text, time.time())


@contextmanager
def _explaining(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "A run keeps its records beside the DAG file, so that folder must be writable and have room."
        place = Place(shown(error.filename or folder.path))
        raise InvalidInput(Problem(f"cannot start the run: {error.strerror}", place, hint)) from error
