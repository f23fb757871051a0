"""Copying files and folders on one host."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from typing import Callable, Iterator


def is_device(path: str) -> bool:
    """As in `dagman.common.paths`, which the worker is shipped without."""
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def walk(top: str) -> Iterator[tuple[str, str, bool]]:
    """Each path in and under `top`, its name below `top`, and whether it is a folder. Links are followed."""
    ahead: list[tuple[str, str, tuple[tuple[int, int], ...]]] = [(top, "", ())]
    while ahead:
        path, below, above = ahead.pop()
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            this = status.st_dev, status.st_ino
            if this in above:
                raise OSError(errno.ELOOP, "it is a link to a folder that holds it", path)
            yield path, below, True
            ahead += [
                (os.path.join(path, name), os.path.join(below, name), (*above, this))
                for name in os.listdir(path)
            ]
        elif stat.S_ISREG(status.st_mode):  # sockets and pipes cannot travel
            yield path, below, False


def copy_file(source: str, target: str, rename: Callable[[str, str], None] = os.rename) -> int:
    """Copy a file so that its name never shows a part of it, and return its size."""
    import shutil  # which loads three compressors, and most pools copy nothing

    target = os.path.realpath(target)
    if os.path.isdir(target):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if os.path.exists(target) and not os.path.isfile(target):
        return 0  # remapped to /dev/null
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".dagman-partial-{os.urandom(6).hex()}")
    status = os.stat(source)
    try:
        if status.st_mode & 0o044 != 0o044:  # a private file is private from its first byte
            os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        shutil.copyfile(source, partial)
        with suppress(OSError):  # Windows drives have no modes
            os.chmod(partial, stat.S_IMODE(status.st_mode))
        size = os.path.getsize(partial)
        rename(partial, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and partial in (error.filename, error.filename2):
            error.filename, error.filename2 = target, None
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            disk = os.statvfs(folder)
            if 0 < disk.f_blocks * disk.f_frsize < status.st_size:  # no wait would help
                raise OSError(errno.EFBIG, "it is larger than the whole disk there", target) from None
        raise
    return size


def make_folder(source: str, target: str) -> None:
    """A new one is no more open to others than its source."""
    os.makedirs(target, os.stat(source).st_mode & 0o777 | 0o700, exist_ok=True)
