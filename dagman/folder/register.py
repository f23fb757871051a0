"""Where the user's runs are: a small file for each, by which condor_q and condor_history find them."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from dagman.common.problems import Place
from dagman.common.site import state_folder
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import PRIVATE

VERSION = 1
KEPT_SECONDS = 30 * 86400  # after its end, for condor_history
_PRUNING_SECONDS = 86400
Shelf = Literal["live", "ended"]  # a run whose manager has died stays "live", since its jobs may run on


class RegisteredRun(NamedTuple):
    run_id: str
    folder: RunFolder
    offset: int  # where it begins in the journal


def enter(run: RegisteredRun) -> None:
    with suppress(OSError):  # a full or read-only home folder must not stop a run
        os.makedirs(_path("live"), mode=0o700, exist_ok=True)
        entry = {"version": VERSION, "file": run.folder.dag_file, "offset": run.offset}
        replace_file(_path("live", run.run_id), [json.dumps(entry)], mode=PRIVATE, many_writers=True)


def mark_ended(run_id: str) -> None:
    with suppress(OSError):
        os.makedirs(_path("ended"), mode=0o700, exist_ok=True)
        os.utime(_path("live", run_id))
        os.rename(_path("live", run_id), _path("ended", run_id))
        _prune_daily()


def _prune_daily() -> None:
    """Not with each run, whose cost would grow with the number of runs before it."""
    mark, now = _path("ended", ".pruned"), time.time()
    if os.path.exists(mark) and abs(now - os.path.getmtime(mark)) < _PRUNING_SECONDS:
        return
    open(mark, "wb").close()
    for entry in list(os.scandir(_path("ended"))):
        with suppress(FileNotFoundError):  # another run is pruning too
            if now - entry.stat().st_mtime > KEPT_SECONDS:
                os.unlink(entry)


def forget(shelf: Shelf, run_id: str) -> None:
    with suppress(OSError):
        os.unlink(_path(shelf, run_id))


def registered(shelf: Shelf) -> Iterator[RegisteredRun]:
    try:
        names = os.listdir(_path(shelf))
    except (FileNotFoundError, NotADirectoryError):
        return
    for run_id in names:
        if run_id.startswith("."):
            continue
        try:
            with open(path := _path(shelf, run_id), "rb") as file:
                entry = json.load(file)
        except (FileNotFoundError, ValueError):  # it has just ended, or a power cut has emptied its file
            continue
        refuse_newer("entry of a run", entry["version"], VERSION, Place(path))
        yield RegisteredRun(run_id, RunFolder(entry["file"]), entry["offset"])


def _path(shelf: Shelf, run_id: str = "") -> str:
    return os.path.join(state_folder(), f"{shelf}-runs", run_id)
