"""What a running job borrows: a scratch folder, and a pipe that keeps the end of its stderr.

Making these anew would double the cost of a short job, so one that is left clean, or nearly, serves the next job too.
"""

from __future__ import annotations

import io
import os
import stat
import time
from contextlib import suppress

from ..system.loop import Loop

JOB_AD = ".job.ad"
MACHINE_AD = ".machine.ad"
# Up to this much, copying or removing files takes less time than forking a process to do it.
FEW_FILES = 32
FEW_BYTES = 1 << 20
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_PIPE_BYTES = 1 << 16
_FRESH_SECONDS = 600
_BACKDATE_SECONDS = 60  # far more than a tick of any file system's clock


class Scratch:
    """The folder is given an old date, so that one `stat` tells whether a job has added or removed anything.
    The ads are read-only, and the job ad is rewritten through a descriptor that stays open."""

    def __init__(self, path: str) -> None:
        os.mkdir(path, 0o700)
        self.path = path
        self.prepared: tuple[object, dict[bytes, bytes]] | None = None  # the last shape, and its environment
        self._swept_at = 0.0
        try:
            self._job_ad = _create(f"{path}/{JOB_AD}")
        except OSError:
            with suppress(OSError):
                os.rmdir(path)
            raise
        self._machine_ad: str | None = None
        self._untouched: tuple[int, int] | None = None

    @property
    def is_fresh(self) -> bool:
        """Sites clear out temporary files that lie idle. The clock may have been set either way."""
        return abs(time.time() - self._swept_at) < _FRESH_SECONDS

    def write_ads(self, job_ad: str, machine_ad: str) -> None:
        _overwrite(self._job_ad, job_ad)
        if machine_ad != self._machine_ad:
            self._machine_ad = None
            with suppress(FileNotFoundError):
                os.unlink(f"{self.path}/{MACHINE_AD}")
            descriptor = _create(f"{self.path}/{MACHINE_AD}")
            try:
                _overwrite(descriptor, machine_ad)
            finally:
                os.close(descriptor)
            self._backdate()
            self._machine_ad = machine_ad

    def sweep(self) -> bool:
        """Make it fit for the next job, if that is quickly done."""
        self._swept_at = time.time()
        try:
            status = os.lstat(self.path)
            if (status.st_mtime_ns, status.st_mode) == self._untouched:
                return True
            if not stat.S_ISDIR(status.st_mode):
                return False
            os.chmod(self.path, 0o700)
            found = os.listdir(self.path)
            has_job_ad = os.path.samestat(os.lstat(f"{self.path}/{JOB_AD}"), os.fstat(self._job_ad))
            if len(found) > FEW_FILES or not has_job_ad:
                return False
            left = [f"{self.path}/{name}" for name in found if name != JOB_AD]
            if sum(os.lstat(path).st_size for path in left) > FEW_BYTES:
                return False
            self._machine_ad = self._untouched = None
            for path in left:
                os.unlink(path)  # fails for a folder
        except OSError:
            return False
        return True

    def close(self) -> None:
        """Before the folder is removed: on NFS, an open file would keep it."""
        os.close(self._job_ad)

    def _backdate(self) -> None:
        earlier = time.time() - _BACKDATE_SECONDS
        os.utime(self.path, (earlier, earlier))
        status = os.stat(self.path)
        self._untouched = status.st_mtime_ns, status.st_mode


class Tail:
    """Stands in for the error file of a job that names none. Nothing of it reaches a disk."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        reading, self.writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipe = io.FileIO(reading)
        self._kept = b""
        loop.watch(reading, self._read)

    def peek(self) -> bytes:
        self._read()
        return self._kept

    def clear(self) -> None:
        self._pipe.read(_PIPE_BYTES)
        self._kept = b""

    def close(self) -> None:
        """Close it, in a way that does not hurt a script's background children, which may write on."""
        reading = self._pipe.fileno()
        self._loop.unwatch(reading)
        os.close(self.writing)
        self.clear()
        if self._pipe.read(1) != b"":  # someone still holds the other end
            os.set_blocking(reading, True)
            with suppress(OSError):
                actions = [(os.POSIX_SPAWN_DUP2, reading, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
                os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
        self._pipe.close()

    def _read(self) -> None:
        if not self._pipe.closed:
            self._kept = (self._kept + (self._pipe.read(_PIPE_BYTES) or b""))[-_TAIL_BYTES:]


def end_of_file(path: str, size: int = _TAIL_BYTES) -> bytes:
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - size))
                return file.read(size)
    return b""


def last_lines(data: bytes) -> str:
    return "\n".join(data.decode(errors="replace").rstrip().splitlines()[-_TAIL_LINES:])


def remove_tree(path: str) -> None:
    """Remove a folder, also where a job has taken away its own right to write."""
    folders, ahead = [], [path]
    while ahead:
        folder = ahead.pop()
        with suppress(OSError):
            if not stat.S_ISDIR(os.lstat(folder).st_mode):
                os.unlink(folder)
                continue
            os.chmod(folder, 0o700)
            folders.append(folder)
            ahead += [f"{folder}/{name}" for name in os.listdir(folder)]
    for folder in reversed(folders):
        with suppress(OSError):
            os.rmdir(folder)


def _create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)


def _overwrite(descriptor: int, text: str) -> None:
    # Emptying it first would be slow: ext4 flushes a file that was emptied and written again.
    data = text.encode("utf-8", "surrogateescape")
    written = os.pwrite(descriptor, data, 0)
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], written)
    if os.lseek(descriptor, 0, os.SEEK_END) != written:
        os.ftruncate(descriptor, written)
