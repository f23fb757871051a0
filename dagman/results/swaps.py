"""Telling that a large file is another, though its size, its time and its samples are as they were.

Only its ctime shows that. But a change of mode or owner, a new link and a copy of the project move the ctime too.
"""

import os

from dagman.results.record import digest_of

_SAME_COMMAND_NS = 60 * 10**9


def identity_of(found: os.stat_result, run_folder: str) -> str:
    """What `was_swapped` needs to know of the file as it is now."""
    attributes = digest_of((found.st_mode, found.st_uid, found.st_gid, found.st_nlink))[:6]
    return f"{_inode(run_folder):x}.{found.st_ino:x}.{attributes}"


def was_swapped(path: str, identity: str, run_folder: str, *, during_a_run: bool) -> bool:
    """For a file whose ctime has moved. A job may link to its input, or set its mode."""
    try:
        found, folder = os.stat(path), os.stat(os.path.dirname(os.path.realpath(path)))
    except OSError:
        return False
    project, inode, attributes = identity.split(".")
    project_now, inode_now, attributes_now = identity_of(found, run_folder).split(".")
    if project != project_now:
        return False
    if inode != inode_now:
        return True
    # As by `chmod -R`, which also moves the ctime of a file that has that mode already.
    is_with_its_folder = (
        folder.st_ctime_ns > folder.st_mtime_ns
        and abs(folder.st_ctime_ns - found.st_ctime_ns) < _SAME_COMMAND_NS
    )
    return attributes == attributes_now and not (during_a_run or is_with_its_folder)


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0
