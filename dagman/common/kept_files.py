"""Putting a file where it is safe from what is about to replace it."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from dagman.common.whole_files import replacing, sync_folder

NEARBY = ".dagman-kept"  # for a file on another file system than the place that it is kept in
UPLOADS = "uploads"  # in the run's folder: which files on servers the workflow has made

Keeper = Callable[[str, str], None]  # `os.rename`, `second_name` or `copy`


def keep(path: str, place: str, how: Keeper, nearby: str) -> None:
    """A file on another file system may be too large for this one. It stays on its own, under the folder
    `nearby`, and `place` becomes a link to it."""
    os.makedirs(os.path.dirname(place), exist_ok=True)
    try:
        how(path, place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        folder = os.path.join(nearby, NEARBY)
        os.makedirs(folder, 0o700, exist_ok=True)
        name = os.fsdecode(os.fsencode(os.path.basename(path))[:200])
        there = os.path.join(folder, f"{name}.{os.urandom(6).hex()}")
        try:
            how(path, there)
        except OSError as again:
            if again.errno != errno.EXDEV:  # it lies on a mount of its own
                raise
            copy(path, there)
            if how is os.rename:
                os.unlink(path)
        os.symlink(there, place)


def second_name(path: str, place: str) -> None:
    """Costs no time and no room, and is safe from a rename but not from a write. Without hard links, a copy."""
    try:
        os.link(path, place, follow_symlinks=False)
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.ENOENT, errno.EEXIST):
            raise
        copy(path, place)
    sync_folder(os.path.dirname(place))


def copy(path: str, place: str) -> None:
    import shutil

    with open(path, "rb") as source, replacing(place, durable=True, mode=0o600, many_writers=True) as target:
        shutil.copyfileobj(source, target)
    with suppress(OSError):  # the file system keeps no modes
        shutil.copystat(path, place)


def replaced_on_servers(uploads_folder: str) -> str:
    """Where this user's transfers put the remote files that they replace, each in a folder of its own."""
    return os.path.join(uploads_folder, f"replaced.{os.getuid()}")


def discard(place: str) -> None:
    """Delete a kept file, on whichever file system it is."""
    if os.path.islink(place):
        folder = os.path.dirname(there := os.readlink(place))
        if os.path.basename(folder) == NEARBY:
            with suppress(OSError):
                os.unlink(there)
                os.rmdir(folder)
    os.unlink(place)
