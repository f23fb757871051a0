"""Finding, before anything is written, the files of a job that would destroy one another."""

from __future__ import annotations

import errno
import filecmp
import os
import re
import stat
from contextlib import suppress
from typing import Iterable, Mapping, NamedTuple

from ..protocol import CANNOT_OPEN_OUTPUT, OUTPUT_TRANSFER, Hold, Hook, Task
from . import urls
from .claims import Claim
from .kept_files import place_to_keep

_WORD = re.compile(r"""[^\s'"=,;|&<>()]+""")  # of a shell command, or of `--in=a,b`
_REDIRECTION = re.compile(r">+\s*\S+")


class Move(NamedTuple):
    source: str
    target: str
    is_folder: bool = False


class Destinations:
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


def cut_name(url: str) -> Hold:
    cause = f"{urls.shown(url)} would lose the end of its name, which the server takes for options"
    return Hold(OUTPUT_TRANSFER, f"{cause}. Give it a name without ?.", errno.EINVAL)


def contested(
    outputs: list[Move], sandbox: str, logs: Mapping[str, str], inputs: Iterable[Move]
) -> dict[Move, Hold]:
    """The outputs that would overwrite another, `output` or `error`, or a file that the job reads.
    `logs` has the command for each stream's real path. `inputs` is gone through only if a file would be replaced."""
    found: dict[Move, Hold] = {}
    places = Destinations()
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
    if not (task.output or task.error):
        return
    shape = task.shape
    for command, stream in (("output", task.output), ("error", task.error)):
        if not stream or urls.is_url(path := urls.local(stream)):
            continue
        written = identity(path)
        hooks = [Hook(*hook).program for hook in (shape.pre, shape.post) if hook]
        read = (task.input, shape.executable, shape.image, *hooks, *shape.inputs) if written else ()
        for name in filter(None, read):
            if identity(os.path.join(shape.folder, urls.local(name))) == written:
                cause = f"`{command}` is {stream}, and would overwrite {name}, which the job reads"
                raise Hold(CANNOT_OPEN_OUTPUT, f"{cause}. Give `{command}` another name.", errno.EEXIST)
        is_written_here = not (shape.sandbox and shape.destination and not shape.streams_stay)
        if shape.claims_folder and shape.universe != "script" and is_written_here:
            _check_likely_input(task, command, path)


def _check_likely_input(task: Task, command: str, path: str) -> None:
    """A stream that the arguments name, or that lies in a listed folder, is an input or the job's own log.
    A claim, made before it is first written, tells the log of an earlier try from the user's data."""
    is_argument = _is_in_arguments(task, path)
    if not (is_argument or _is_in_listed_folder(task, path)):
        return
    claim = Claim(task.shape.claims_folder, os.path.realpath(path))
    # The size first: another job that shares the file claims it before it writes.
    if identity(path) and os.path.getsize(path) and not claim.first_holder():
        if is_argument:
            cause = f"`{command}` is {path}, which the job's arguments name too, and it would be emptied"
            advice = f"Give `{command}` another name, or remove the file if it is only an old log."
            raise Hold(CANNOT_OPEN_OUTPUT, f"{cause} before the job could read it. {advice}", errno.EEXIST)
        import shutil

        shutil.copy2(path, place_to_keep(path))  # the job gets its own copy, so its result is right
    claim.take(task.tag)


def _is_in_arguments(task: Task, path: str) -> bool:
    name, shape = os.path.basename(path), task.shape
    for argument in task.arguments if name in " ".join(task.arguments) else ():
        if name in argument:
            for word in (argument, *_WORD.findall(_REDIRECTION.sub("", argument))):
                leads_here = os.path.basename(word) == name and (not shape.sandbox or os.path.isabs(word))
                if leads_here and _real(os.path.join(shape.folder, word)) == _real(path):
                    return True
    return False


def _is_in_listed_folder(task: Task, path: str) -> bool:
    if not task.shape.sandbox:
        return False
    listed = (os.path.normpath(os.path.join(task.shape.folder, name)) for name in task.shape.inputs)
    return any(path.startswith(f"{folder}/") for folder in listed)
