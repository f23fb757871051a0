"""A run that goes on from a rescue file keeps the backend and flags of the run before it, unless others are given."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dagman.common.problems import InvalidInput, Problem
from dagman.common.site import read_site
from dagman.common.units import spell_size
from dagman.condor.rescue import flags_in, rescue_numbers, rescue_path
from dagman.engine.facts import DagOpened
from dagman.journal.file import LastRun
from dagman.journal.private import is_unreadable
from dagman.journal.resubmit import SITE_BACKEND
from dagman.loading.dags import Loader
from dagman.loading.root_files import is_submit_file
from dagman.recovery.replay import options_of
from dagman.settings import LOCAL, Options

# The fields of Options that are kept whole, with their flags.
_FLAGS = {
    "backend": "--backend",
    "transfer": "--transfer",
    "ignore_requirements": "--ignore-requirements",
    "config": "-config",
    "use_dag_dir": "-usedagdir",
    "import_env": "-import_env",
    "include_env": "-include_env",
}
# Those of `Options.overrides`, where the flag is not the name itself.
_SETTING_FLAGS = {
    "max_jobs": "-maxjobs",
    "max_idle": "-maxidle",
    "max_pre": "-maxpre",
    "max_post": "-maxpost",
    "max_hold_scripts": "-maxhold",
    "priority": "-priority",
    "auto_rescue": "-AutoRescue",
}

Say = Callable[[str | Problem], None]


def with_kept_flags(options: Options, folder: str, last: LastRun | None, say: Say) -> Options:
    """The options for a new run from the working folder `folder`, after the run `last`. Says what it kept."""
    if options.forget_flags or not (last := last or _by_rescue_file(options, folder)):
        return options
    then = options_to_keep(last)
    if not _goes_on(options, folder, last):
        if options.force and then.backend and not options.backend and not _succeeded(last):
            say(f"Starting over keeps no flag of the last run, which had --backend {then.backend}.")
        return options
    if then.config and last.started.folder != folder:
        then = then._replace(config=os.path.join(last.started.folder, then.config))
    if not then.overrides.get("auto_rescue", True):  # that was meant for one start
        then = then._replace(overrides={k: v for k, v in then.overrides.items() if k != "auto_rescue"})
    merged = laid_over(options, then)
    ask_for_what_was_not_kept(merged, last, say, " Or drop all its flags with --forget-flags.")
    given = set(_spelled(options))
    if kept := [flag for flag in _spelled(merged) if flag not in given]:
        say(
            f"Keeping the flags of the last run: {' '.join(kept)}. Give others to replace them, or --forget-flags."
        )
    return merged


def options_to_keep(run: LastRun) -> Options:
    """A backend that dagman.toml named counts as a flag once no such file names any: DAGMAN_SETTINGS is not set in
    this shell, or the file was in a colleague's home folder."""
    then, from_site = options_of(run), run.started.options.get(SITE_BACKEND)
    if then.backend or from_site in (None, LOCAL):
        return then
    site = read_site(os.path.dirname(os.path.join(run.started.folder, then.files[0])))
    return then if site.get("backend") else then._replace(backend=from_site)


def laid_over(options: Options, then: Options) -> Options:
    """`options`, and of `then` all that they leave out."""
    backend_settings = {
        name: {**then.backend_settings.get(name, {}), **options.backend_settings.get(name, {})}
        for name in {*then.backend_settings, *options.backend_settings}
    }
    left_out = (name for name in _FLAGS if not (getattr(options, name) or name in options.turned_off))
    return options._replace(
        overrides={**then.overrides, **options.overrides},
        job_commands={**then.job_commands, **options.job_commands},
        backend_settings=backend_settings,
        script=options.script or then.script,
        **{name: getattr(then, name) for name in left_out},
    )


def ask_for_what_was_not_kept(options: Options, run: LastRun, say: Say, other_way: str = "") -> None:
    """Values that may be secrets are not stored, or only for the user who gave them."""
    then = run.started.options
    missing = [name for name in then.get("inserted_names", ()) if name not in options.insert_env]
    if missing and "insert_env" not in options.turned_off:
        message = (
            f"this run was started with -insert_env {', '.join(missing)}, and such values are not stored"
        )
        hint = f"Give -insert_env again, so that its jobs get the same environment.{other_way} Nothing was changed."
        raise InvalidInput(Problem(message, hint=hint))
    if missing := [name for name, value in options.job_commands.items() if is_unreadable(value)]:
        message = (
            f"this run was started with job_commands for {', '.join(missing)}, whose values you cannot read"
        )
        hint = f"Give job_commands again, from Python.{other_way} Nothing was changed."
        raise InvalidInput(Problem(message, hint=hint))
    if then.get("notifies") and not options.notify and "notify" not in options.turned_off:
        message = "this run was started with --notify, and goes on without it"
        say(Problem(message, hint="The command is not stored, as it may hold a secret.", warning=True))


def _by_rescue_file(options: Options, folder: str) -> LastRun | None:
    """The run's folder was deleted or left behind in a move, or the DAG ran as a sub-DAG."""
    files = [os.path.join(folder, file) for file in options.files]
    if options.force or not os.path.isfile(files[0]) or not (numbers := rescue_numbers(files)):
        return None
    if not os.access(path := rescue_path(files, numbers[-1]), os.R_OK) or not (started := flags_in(path)):
        return None
    started = started._replace(folder=folder, options={**started.options, "files": options.files})
    return LastRun(started, DagOpened(0, 0, files, folder, 0), 0, {})


def _succeeded(run: LastRun) -> bool:
    return run.ended is not None and not run.ended.code


def _goes_on(options: Options, folder: str, last: LastRun) -> bool:
    if options.force:
        return False
    if options.rescue_from or options.load_save:
        return True
    # A Python workflow always has one, to name the nodes that are up to date.
    if options.by_records or options.rescue_file:
        return not _succeeded(last)
    files = [os.path.join(folder, file) for file in options.files]
    return bool(options.overrides.get("auto_rescue", True) and (_succeeded(last) or rescue_numbers(files)))


def _spelled(options: Options) -> Iterator[str]:
    """Each flag as it is typed. Submit commands go without their values."""

    def spell(flag: str, value: Any) -> str:
        text = ",".join(value) if isinstance(value, tuple) else str(value)
        return flag if value is True else f"{flag} {shlex.quote(text)}"

    def own_flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    yield from (spell(flag, value) for name, flag in _FLAGS.items() if (value := getattr(options, name)))
    local: Mapping[str, Any] = options.backend_settings.get("local", {})
    for name, value in (*local.items(), *options.overrides.items()):
        if name == "always_run_post":
            yield "-AlwaysRunPost" if value else "-DontAlwaysRunPost"
        elif name == "max_disk":
            yield spell("--max-disk", spell_size(value).replace(" ", ""))
        else:
            yield spell(_SETTING_FLAGS.get(name) or own_flag(name), value)
    append = "" if options.job_commands and is_submit_file(options.files[0]) else "-append "
    for name, value in options.job_commands.items():
        yield spell("-batch-name", value) if name == "batch_name" else f"{append}{name}=..."


def as_it_was_run(options: Options, run: LastRun) -> Loader:
    """A flag that a restart leaves out keeps its value. What the DAG is, and where it runs, cannot change."""
    then = options_to_keep(run)
    merged = laid_over(options, then)._replace(files=then.files, use_dag_dir=then.use_dag_dir)
    merged = merged._replace(dagman_out=options.dagman_out or then.dagman_out)
    if not (options.only or "only" in options.turned_off):
        merged = merged._replace(only=then.only)
    return Loader(merged, run.started.folder)
