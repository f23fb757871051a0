"""Finding, before anything is written, the files of a job that would destroy one another."""

from __future__ import annotations

import errno
import filecmp
import os
import stat
from contextlib import suppress
from typing import Iterable, Mapping, NamedTuple

from . import urls
from .task import CANNOT_OPEN_OUTPUT, OUTPUT_TRANSFER, Hold, Task


class Move(NamedTuple):
    source: str
    target: str
    is_folder: bool = False


class Places:
    """Which file is to go to each place. Folders may share one, and so may files with the same contents."""

    def __init__(self) -> None:
        self._taken: dict[str, tuple[str, bool]] = {}

    def rival(self, place: str, source: str, is_folder: bool = False) -> str | None:
        """Take the place for `source`, or return the other file that has it."""
        other, other_is_folder = self._taken.setdefault(place, (source, is_folder))
        if other == source or (is_folder and other_is_folder):
            return None
        with suppress(OSError):  # one of them is a URL
            if os.path.samefile(source, other) or filecmp.cmp(source, other, shallow=False):
                return None
        return other


def identity(path: str | None) -> tuple[int, int] | None:
    """The same for all the names of one regular file, and None for anything else."""
    try:
        status = os.stat(path) if path else None
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status and stat.S_ISREG(status.st_mode) else None


def clash(code: int, sandbox: str, first: str, second: str, place: str) -> Hold:
    both = " and ".join(urls.shown(name).replace(f"{sandbox}/", "") for name in (first, second))
    return Hold(code, f"{both} would both become {urls.shown(place)}. Rename one of them.", errno.EEXIST)


def contested(
    outputs: list[Move], sandbox: str, logs: Mapping[str, str], inputs: Iterable[Move]
) -> dict[Move, Hold]:
    """The outputs that would overwrite another, `output` or `error`, or a file that the job reads.
    `logs` has the command for each stream's real path. `inputs` is gone through only if a file would be replaced."""
    found: dict[Move, Hold] = {}
    places = Places()
    replacing: dict[object, list[Move]] = {}  # by the URL, or by the identity of the file that is there
    for move in outputs:
        source, target, is_folder = move
        place = _real(target)
        there = place if urls.is_url(place) else identity(place)
        if not there and os.path.exists(place) and not os.path.isdir(place):
            continue  # remapped to /dev/null
        if rival := places.rival(place, source, is_folder):
            found[move] = clash(OUTPUT_TRANSFER, sandbox, rival, source, target)
        elif place in logs:
            found[move] = _overwrites(move, sandbox, f"is the job's `{logs[place]}`")
        elif there and not is_folder:
            replacing.setdefault(there, []).append(move)
    copies: dict[Move, set[str]] = {}  # where the sandbox has the input that this output would replace
    with suppress(OSError):  # an input has gone since the job began
        for source, name, _ in inputs if replacing else ():
            for move in replacing.get(source if urls.is_url(source) else identity(source), ()):
                if _real(move.target) == _real(source):  # another hard link would keep its contents
                    copies.setdefault(move, set()).add(os.path.join(sandbox, name))
    for move, paths in copies.items():
        if move.source not in paths:  # a file may go back to where it came from
            found[move] = _overwrites(move, sandbox, "the job reads")
    return found


def _real(name: str) -> str:
    return name if urls.is_url(name) else os.path.realpath(name)


def _overwrites(move: Move, sandbox: str, what: str) -> Hold:
    name = os.path.relpath(move.source, sandbox)
    cause = f"the job's file {name} would overwrite {urls.shown(move.target)}, which {what}"
    return Hold(OUTPUT_TRANSFER, f"{cause}. Rename it, or change transfer_output_remaps.", errno.EEXIST)


def check_streams(task: Task) -> None:
    """Hold a job whose `output` or `error` is, by whatever name, a file that it reads."""
    shape = task.shape
    for command, stream in (("output", task.output), ("error", task.error)):
        written = identity(stream and urls.local(stream))
        if not written:
            continue
        hooks = [hook[1] for hook in (shape.pre, shape.post) if hook]
        for name in filter(None, (task.input, shape.executable, shape.image, *hooks, *shape.inputs)):
            if identity(os.path.join(shape.folder, urls.local(name))) == written:
                cause = f"`{command}` is {stream}, and would overwrite {name}, which the job reads"
                raise Hold(CANNOT_OPEN_OUTPUT, f"{cause}. Give `{command}` another name.", errno.EEXIST)
