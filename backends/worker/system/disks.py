"""Getting what jobs wrote onto the disks, and telling whether a power cut may have lost it.

A job can write anywhere, so whole file systems are synced, once for any number of jobs.
"""

from __future__ import annotations

import errno
import os
import re
import struct
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO, Iterable, Iterator

from .processes import boot_id, libc, read_text

# These keep a closed file in the client's memory. NFS and SMB send it to their server when it is closed.
_CLUSTER_TYPES = frozenset(("lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "dvs", "virtiofs", "9p"))
_LOCAL_TYPES_WITHOUT_DEVICE = frozenset(("zfs", "overlay"))
_ANSWER_SECONDS = 10.0  # after which a cluster file system counts as down, and so as one that no job wrote to
_F_FULLFSYNC = 51  # macOS
_AT_FDCWD = -100
_STATX_MNT_ID_UNIQUE = 0x4000
_STATX_MNT_ID_OFFSET = 144

_probes: dict[str, threading.Thread] = {}  # by mount point


def sync(folders: Iterable[str], *, local_disks: bool = True) -> None:
    """Wait until all that was written so far is safe from a power cut: on the file systems of `folders`, on the
    cluster file systems and on the local disks. Raises OSError if that of one of the `folders` reports a loss."""
    folders = set(folders)
    if not hasattr(libc(), "syncfs"):
        _sync_everything(folders)
        return
    synced: set[int] = set()
    for folder in folders:
        try:
            _sync_file_system(folder, synced)
        except OSError as error:
            if error.errno == errno.EIO:  # a full quota that it reports may be another user's
                raise
    for point in _mount_points(local_disks):
        with suppress(OSError):
            _sync_file_system(point, synced)


def sync_name(path: str) -> None:
    """Wait until a new file, and the new folder that it is in, are on the disk under their names."""
    folder = os.path.dirname(path)
    for each in (path, folder, os.path.dirname(folder)):
        with suppress(OSError), _opened(each) as descriptor:  # not every file system can sync a folder
            os.fsync(descriptor)


@contextmanager
def replacing(path: str, *, durable: bool = False, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write `path`.new and rename it, so that a reader finds the old file or all of the new. For one writer."""
    draft = f"{path}.new"
    try:
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    if durable:
        sync_name(path)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def refresh_folders(folders: Iterable[str]) -> None:
    """Opening a folder makes an NFS client see the files that other hosts have just made in it."""
    for folder in folders:
        with suppress(OSError, ValueError):
            os.scandir(folder).close()


def mount_id(path: str) -> str:
    """Stays the same for as long as the file system of `path` keeps what was written but not yet synced.
    Before Linux 6.8 it tells only of a restart of the machine, and not of a disk that was mounted anew."""
    number = 0
    if hasattr(libc(), "statx"):
        import ctypes

        status = ctypes.create_string_buffer(256)
        libc().statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_MNT_ID_UNIQUE, status)
        if struct.unpack_from("I", status)[0] & _STATX_MNT_ID_UNIQUE:
            number = struct.unpack_from("Q", status, _STATX_MNT_ID_OFFSET)[0]
    return f"{boot_id()} {number}"


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_everything(folders: set[str]) -> None:
    os.sync()
    if sys.platform == "darwin":  # whose sync leaves the data in the drive's own cache
        import fcntl

        for folder in folders:
            with suppress(OSError), _opened(folder) as descriptor:
                fcntl.fcntl(descriptor, _F_FULLFSYNC)


def _sync_file_system(path: str, synced: set[int]) -> None:
    import ctypes

    with _opened(path) as descriptor:
        device = os.fstat(descriptor).st_dev
        if device not in synced:
            synced.add(device)
            if libc().syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def _mount_points(local_disks: bool) -> list[str]:
    """Of the writable file systems that hold back what is written to them."""
    local_types = {*re.findall(r"(?m)^\t(.+)", read_text("/proc/filesystems")), *_LOCAL_TYPES_WITHOUT_DEVICE}
    mounts = re.findall(r"(?m)^[^ ]* ([^ ]+) ([^ ]+) ([^ ]+)", read_text("/proc/self/mounts"))
    points = []
    for escaped, kind, options in mounts:
        point = re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped)
        is_wanted = _answers(point) if kind in _CLUSTER_TYPES else local_disks and kind in local_types
        if is_wanted and options.startswith("rw"):
            points.append(point)
    return points


def _answers(point: str) -> bool:
    """A cluster file system that is down blocks whoever touches it, and must not hold up a run that is elsewhere."""

    def probe() -> None:
        with suppress(OSError):
            os.statvfs(point)

    if point in _probes and _probes[point].is_alive():
        return False
    thread = _probes[point] = threading.Thread(target=probe, daemon=True)
    with suppress(RuntimeError):  # with no thread to be had, it is taken to be up
        thread.start()
        thread.join(_ANSWER_SECONDS)
    return not thread.is_alive()
