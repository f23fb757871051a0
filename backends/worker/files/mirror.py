"""Finding what a job has made in a sandbox that stands for its whole folder (`dag_mirror_folder`)."""

from __future__ import annotations

import os
import stat
from typing import Any, Collection, Iterable, Iterator, Mapping

TEMPORARY = ".dagman-tmp"  # the job's TMPDIR, which stays behind
_FOLDER, _LINK = [-1, 0], [-2, 0]


def entries(top: str, ours: Collection[str]) -> Iterator[tuple[str, list[int]]]:
    """Each name below `top`, with the size and time of a file. `ours` are names at the top to leave out."""
    folders = [""]
    while folders:
        folder = folders.pop()
        for entry in list(os.scandir(os.path.join(top, folder))):
            name, status = os.path.join(folder, entry.name), entry.stat(follow_symlinks=False)
            if name in ours or name == TEMPORARY or entry.name == "__pycache__":
                continue
            if stat.S_ISDIR(status.st_mode):
                folders.append(name)
                yield name, _FOLDER
            elif stat.S_ISLNK(status.st_mode):
                yield name, _LINK
            elif stat.S_ISREG(status.st_mode):
                yield name, [status.st_size, status.st_mtime_ns]


def made(before: Mapping[str, Any], now: Mapping[str, Any], declared: Iterable[str]) -> list[str]:
    """The new and changed files, and the new folders that are empty. A link comes back as what it leads to, and
    so only within a `declared` output: any other may lead to a host's whole reference data."""
    outputs, parents = normalized(declared), {os.path.dirname(name) for name in now}
    return sorted(
        name
        for name, state in now.items()
        if before.get(name) != state
        and not (state == _FOLDER and name in parents)
        and (state != _LINK or lies_in(name, outputs))
    )


def normalized(names: Iterable[str]) -> set[str]:
    return {os.path.normpath(name) for name in names}


def lies_in(name: str, names: Collection[str]) -> bool:
    """Whether it is one of them, or in a folder that is."""
    while name.strip("/") and name not in names:
        name = os.path.dirname(name)
    return name in names
