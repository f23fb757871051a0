"""What a running job borrows: a scratch folder, and a pipe that keeps the end of its stderr.

Making these anew would double the cost of a short job, so one that is left clean serves the next job too.
"""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress

from .loop import Loop, read_available

JOB_AD = ".job.ad"
MACHINE_AD = ".machine.ad"
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_FRESH_SECONDS = 600


class Scratch:
    def __init__(self, path: str) -> None:
        os.mkdir(path, 0o700)
        self.path = path
        self.prepared: tuple[object, dict[bytes, bytes]] | None = None  # the last shape, and its environment
        self._job_ad_path = f"{path}/{JOB_AD}"
        self._machine_ad_path = f"{path}/{MACHINE_AD}"
        self._machine_ad: str | None = None
        self._found_clean_at = 0.0

    def write_ads(self, job_ad: str, machine_ad: str) -> None:
        try:
            _overwrite(self._job_ad_path, job_ad)
        except PermissionError:  # the last job changed its mode
            os.unlink(self._job_ad_path)
            _overwrite(self._job_ad_path, job_ad)
        if machine_ad != self._machine_ad:
            _overwrite(self._machine_ad_path, machine_ad)
            self._machine_ad = machine_ad

    def is_fresh(self) -> bool:
        """Whether it was seen lately. Sites clear out temporary files that lie idle."""
        return time.time() - self._found_clean_at < _FRESH_SECONDS

    def remove(self) -> None:
        remove_tree(self.path)

    def is_clean(self) -> bool:
        self._found_clean_at = time.time()
        try:
            with os.scandir(self.path) as entries:
                found = {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}
            return found == {JOB_AD: True, MACHINE_AD: True}
        except OSError:
            return False


class Tail:
    """Stands in for the error file of a job that names none. Nothing of it reaches a disk."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._reading, self.writing = os.pipe()
        self._kept = b""
        os.set_blocking(self._reading, False)
        loop.watch(self._reading, self._read)

    def peek(self) -> bytes:
        self._read()
        return self._kept

    def clear(self) -> None:
        self._read()
        self._kept = b""

    def close(self) -> None:
        """Close it, in a way that does not hurt a script's background children, which may write on."""
        reading, self._reading = self._reading, -1
        self._loop.unwatch(reading)
        os.close(self.writing)
        try:
            os.read(reading, 1 << 16)
            still_written = bool(os.read(reading, 1))
        except BlockingIOError:
            still_written = True
        if still_written:
            os.set_blocking(reading, True)
            with suppress(OSError):
                actions = [(os.POSIX_SPAWN_DUP2, reading, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
                os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
        os.close(reading)

    def _read(self) -> None:
        if self._reading >= 0:
            self._kept = (self._kept + read_available(self._reading))[-_TAIL_BYTES:]


def end_of_file(path: str) -> bytes:
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                return file.read(_TAIL_BYTES)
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


def _overwrite(path: str, text: str) -> None:
    # Not O_TRUNC: ext4 flushes a file that was emptied and written again.
    data = text.encode(errors="surrogateescape")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        written = os.write(descriptor, data)
        while written < len(data):
            written += os.write(descriptor, data[written:])
        if os.lseek(descriptor, 0, os.SEEK_END) != written:
            os.ftruncate(descriptor, written)
    finally:
        os.close(descriptor)
