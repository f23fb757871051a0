"""The files that a job has open through Chirp. Each is a path and a position, over calls that keep no state."""

from __future__ import annotations

import errno
import os
from typing import Any, Iterator, Protocol, Sequence

CHUNK = 4 << 20  # the most data in one call
_MODE, _SIZE = 2, 7  # in a line of status


class FolderCalls(Protocol):
    def call(self, operation: str, arguments: Sequence[Any], data: bytes = b"") -> bytes: ...


class OpenFile:
    def __init__(self, calls: FolderCalls, path: str, letters: str, mode: int) -> None:
        """`letters` are Chirp's: read, write, append, truncate, create, exclusive."""
        is_new, self.first_status = calls.call("open", (path, letters, mode)).split(b"\n", 1)
        self.path = path
        self.position = 0
        self._calls = calls
        self._letters = letters
        # A file that is to be read-only becomes so when it is closed, since each write opens it again.
        self._bits_to_drop = ~mode & 0o600 if int(is_new) else 0

    @property
    def first_size(self) -> int:
        return int(self.first_status.split()[_SIZE])

    def size(self) -> int:
        return int(self._calls.call("stat", [self.path]).split()[_SIZE])

    def read(self, offset: int, length: int) -> Iterator[bytes]:
        if "w" in self._letters and "r" not in self._letters:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        for start in range(offset, offset + length, CHUNK):
            wanted = min(CHUNK, offset + length - start)
            yield (data := self._calls.call("read", (self.path, start, wanted)))
            if len(data) < wanted:
                return

    def write(self, offset: int, data: bytes) -> None:
        if "w" not in self._letters:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        for start in range(0, len(data), CHUNK):
            place = None if "a" in self._letters else offset + start
            self._calls.call("write", (self.path, place), data[start : start + CHUNK])

    def close(self) -> None:
        if self._bits_to_drop:
            self._calls.call(
                "chmod", (self.path, int(self.first_status.split()[_MODE]) & ~self._bits_to_drop)
            )
