"""The command that goes on from a rescue file. Such a run keeps the flags that could be stored."""

import os
import shlex
from contextlib import suppress
from typing import NotRequired, TypedDict

from dagman.engine.facts import RunStarted
from dagman.folder.layout import as_word, typed
from dagman.settings import IN_A_NOTEBOOK

SITE_BACKEND = "site_backend"  # among a run's stored options: the backend that dagman.toml named
_SPELLED = {"files", "backend", "use_dag_dir", "only", "script"}
FOR_ONE_START = {
    "force",
    "rescue_from",
    "rescue_file",
    "load_save",
    "salvage",
    "changed",
    "by_records",
    "adopt",
    "dagman_out",
}
_NOT_STORED = {"inserted_names": "-insert_env", "notifies": "--notify"}


class Resubmit(TypedDict):
    folder: str  # where the run was started, and relative paths begin
    command: str
    other_flags: bool  # whether the run had any that `command` leaves out
    script: NotRequired[str]  # of a Python workflow, which is to be run instead of `command`
    give_again: NotRequired[list[str]]  # those of them whose values are not stored


def resubmit_of(started: RunStarted) -> Resubmit:
    options = started.options
    words = ["dag submit"]
    if backend := options.get("backend"):
        words.append(f"--backend {shlex.quote(backend)}")
    if options.get("use_dag_dir"):
        words.append("-usedagdir")
    words += (f"--only={shlex.quote(target)}" for target in options.get("only", ()))
    command = " ".join([*words, *map(as_word, options.get("files", ()))])
    others = options.keys() - _SPELLED - FOR_ONE_START - {"backend_settings", SITE_BACKEND}
    has_others = bool(others) or any(options.get("backend_settings", {}).values())
    resubmit = Resubmit(folder=started.folder, command=command, other_flags=has_others)
    if give_again := [flag for name, flag in _NOT_STORED.items() if name in options]:
        resubmit["give_again"] = give_again
    if script := options.get("script"):
        resubmit["script"] = script
    return resubmit


def script_of(resubmit: Resubmit) -> str | None:
    """What to call a Python workflow in advice. Only its script knows its functions as they are now."""
    script = resubmit.get("script")
    if script == IN_A_NOTEBOOK:
        return "the Python workflow"
    return script and typed(os.path.normpath(os.path.join(resubmit["folder"], script)))


def run_again(resubmit: Resubmit) -> str:
    """The advice, with a command that is fit to paste where the reader is."""
    if script := script_of(resubmit):
        return f"run {script} again"
    move = f"cd {typed(resubmit['folder'])} && "
    with suppress(OSError):
        move = "" if os.path.samefile(resubmit["folder"], ".") else move
    advice = f'run "{move}{resubmit["command"]}" again'
    if flags := resubmit.get("give_again"):
        return f"{advice}, with the run's {' and '.join(flags)}"
    return advice + ", which keeps the run's other flags" * resubmit["other_flags"]
