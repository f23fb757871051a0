"""Who may read the files that a run writes: nobody who could not read what they were taken from."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

PRIVATE = 0o600
_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_READ, _WRITE, _SEARCH = 0o044, 0o022, 0o011


def mode_like(sources: Iterable[str], target: str) -> int:
    """The mode to create `target` with, so that only those can read it who can read all the `sources`.
    The umask, or a default ACL, narrows it further."""
    folder = os.path.dirname(os.path.realpath(target))
    mode = 0o666
    try:
        group = _group_of_new_files(folder)
        for source in map(os.path.realpath, sources):
            mode &= PRIVATE | _classes_with(_READ, source, group, folder)
            # A folder above both keeps the same people from both.
            while os.path.commonpath([source := os.path.dirname(source), folder]) != source:
                mode &= PRIVATE | _classes_with(_SEARCH, source, group, folder)
    except OSError:
        return PRIVATE
    return mode


def mode_for_writers(folder: str, target: str) -> int:
    """The mode to create `target` with, so that only those can read it who may replace any file in `folder`."""
    inside = os.path.dirname(os.path.realpath(target))
    try:
        if os.stat(folder).st_mode & stat.S_ISVTX:
            return PRIVATE
        return PRIVATE | _READ & _classes_with(_WRITE, folder, _group_of_new_files(inside), inside)
    except OSError:
        return PRIVATE


def create_like(sources: Iterable[str], target: str) -> None:
    """Make an empty file to append to, unless it is there."""
    if not os.path.exists(target):
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT, mode_like(sources, target)))


def has_no_more_readers(target: str, sources: Iterable[str]) -> bool:
    """Whether all who can read `target` can read the `sources`."""
    return not _readers_of(target) & ~mode_like(sources, target)


def is_private(path: str) -> bool:
    return not _readers_of(path)


def close_to_outsiders(folder: str, allowed: int = PRIVATE) -> None:
    """Keep the group and others out of a folder, unless they may write in it or the mode `allowed` lets them read.
    Those who may write there are colleagues, who share the run."""
    with suppress(OSError):  # it is a colleague's, or the file system keeps no modes
        mode = closed = stat.S_IMODE(os.stat(folder).st_mode)
        for users in (_GROUP, _OTHERS):
            if not (mode & _WRITE | allowed & _READ) & users:
                closed &= ~users
        if closed != mode:
            os.chmod(folder, closed)


def group_that_may_write(folder: str) -> int | None:
    """The group whose members may all replace any file in `folder`."""
    status = os.stat(folder)
    may_write = status.st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP
    return status.st_gid if may_write and not _has_acl(folder, "access") else None


def open_private(path: str, flags: int) -> int:
    """An `opener` for a file that only its owner may read, also if it is there already."""
    descriptor = os.open(path, flags, PRIVATE)
    with suppress(OSError):  # the file system keeps no modes
        os.fchmod(descriptor, PRIVATE)
    return descriptor


def _readers_of(path: str) -> int:
    """If it is not there yet, anyone may come to read it."""
    try:
        return os.stat(path).st_mode & _READ
    except OSError:
        return _READ


def _group_of_new_files(folder: str) -> int:
    status = os.stat(folder)
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def _classes_with(right: int, path: str, group: int, target_folder: str) -> int:
    """Of a new file's `group` and its others, the bits of those who all have this right to `path`."""
    status = os.stat(path)
    granted = status.st_mode & right
    if granted == right:
        return _GROUP | _OTHERS
    # Under an ACL, the group's bits are those of the users that it names, whom a new file must name too.
    is_same_group = status.st_gid == group and (
        not _has_acl(path, "access") or _has_acl(target_folder, "default")
    )
    return _GROUP if granted & _GROUP and is_same_group else 0


def _has_acl(path: str, kind: str) -> bool:
    try:
        return hasattr(os, "listxattr") and f"system.posix_acl_{kind}" in os.listxattr(path)
    except OSError:
        return False
