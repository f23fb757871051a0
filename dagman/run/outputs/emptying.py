"""Taking away what stands under an output's name, file by file."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress


def empty(
    top: str, is_spared: Callable[[str], bool], remove: Callable[[str], None], *, is_jobs: bool
) -> None:
    """`remove` gets each file and link. A folder stays, empty, unless it `is_jobs`: the job makes it."""
    if os.path.islink(top) and os.path.isdir(top) and not is_jobs:
        _empty_behind_link(top, is_spared, remove)
        return
    folders, ahead = [], [top]
    while ahead:
        if is_spared(path := ahead.pop()):
            continue
        with suppress(FileNotFoundError):
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                if ~mode & stat.S_IRWXU:  # some programs make their results read-only
                    os.chmod(path, mode | stat.S_IRWXU)
                folders.append(path)
                ahead += [os.path.join(path, name) for name in os.listdir(path)]
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):  # and so not /dev/null
                remove(path)
    for folder in reversed(folders if is_jobs else folders[1:]):
        with suppress(OSError):  # it holds a file that is spared
            os.rmdir(folder)


def _empty_behind_link(top: str, is_spared: Callable[[str], bool], remove: Callable[[str], None]) -> None:
    """The user's link to a folder on another disk. What is older than the link was not written through it."""
    linked_at = os.lstat(top).st_mtime_ns

    def stays(path: str) -> bool:
        return is_spared(path) or (not os.path.isdir(path) and os.lstat(path).st_ctime_ns < linked_at)

    for name in os.listdir(top):
        path = os.path.join(top, name)
        empty(path, stays, remove, is_jobs=True)
