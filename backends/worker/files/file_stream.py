"""Files and messages over one stream, to and from a host that shares no folder with the manager.

A file set is any number of ["folder", NAME, MODE] and ["file", NAME, MODE, SOURCE], and then ["end"], or
["end", ERRNO, TEXT, PATH] after a fault. A file's bytes follow it in pieces, each behind a ["data", SIZE], up to
["whole", IS_UNCHANGED]. The receiver answers a file that has a SOURCE (a `CacheSource`) with [true] if it has it
already, and then nothing follows. ["offer", NAME, MODE, SOURCE] is answered alike, and nothing follows either way.
"""

from __future__ import annotations

import errno
import json
import os
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Callable, Iterator, Optional

from ..protocol import LineSplitter, line
from ..system.disks import write_all
from .cache import CacheDraft, CacheSource, HostCache, stamp_of
from .checkpoints import generations_in
from .copying import walk

CHECKPOINTS = "checkpoints"
_CHUNK = 1 << 20

#: Takes a file's path and the open file, and says what it is known by in a cache, if it belongs in one.
SourceFinder = Callable[[str, BinaryIO], Optional[CacheSource]]


class StreamEnded(Exception):
    """The connection has ended. It is no OSError, so that it is never taken for the fault of a file."""


class Wire:
    """Messages over a stream that blocks. What is said goes out at the latest when an answer is awaited."""

    def __init__(self, receive: Callable[[int], bytes], send: Callable[[bytes], object]) -> None:
        self._receive, self._send = receive, send
        self._unread, self._unsent = bytearray(), bytearray()

    def say(self, *message: Any, data: bytes = b"") -> None:
        self._unsent += line(message)
        self._unsent += data
        if len(self._unsent) >= _CHUNK:
            self.flush()

    def flush(self) -> None:
        data, self._unsent = bytes(self._unsent), bytearray()
        if data:
            with _ending_stream():
                self._send(data)

    def read_line(self) -> bytes:
        while b"\n" not in self._unread:
            self._fill()
        return self.read(self._unread.index(b"\n") + 1)

    def hear(self) -> Any:
        with _ending_stream():
            return json.loads(self.read_line())

    def hear_many(self) -> list[Any]:
        """All the messages that have come, and at least one."""
        with _ending_stream():
            return LineSplitter().feed(self.read_line() + self.read(self._unread.rfind(b"\n") + 1))

    def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._fill()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _fill(self) -> None:
        self.flush()
        with _ending_stream():
            data = self._receive(_CHUNK)
        if not data:
            raise StreamEnded
        self._unread += data


@contextmanager
def _ending_stream() -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
    ) as error:  # the last: a login script's job wrote among the messages
        raise StreamEnded from error


def send(wire: Wire, source: str, name: str, offset: int = 0, find_source: SourceFinder | None = None) -> int:
    """Add a file or a folder to a file set, and return the bytes that it took."""
    moved = 0
    for path, below, is_folder in walk(source):
        inner = os.path.join(name, below) if below else name
        if is_folder:
            wire.say("folder", inner, os.stat(path).st_mode & 0o777)
            continue
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            cached_as = find_source(path, file) if find_source else None
            wire.say("file", inner, status.st_mode & 0o777, cached_as)
            if cached_as and wire.hear()[0]:
                continue
            left = status.st_size - file.seek(offset)  # a file that is being written has no end
            while left > 0 and (data := file.read(min(left, _CHUNK))):
                wire.say("data", len(data), data=data)
                left -= len(data)
                moved += len(data)
            wire.say("whole", stamp_of(os.fstat(file.fileno())) == stamp_of(status))
    return moved


def offer(wire: Wire, name: str, source: CacheSource) -> bool:
    """Add a file that is not at hand to a file set, if the receiver has it already."""
    wire.say("offer", name, 0, source)
    return bool(wire.hear()[0])


def receive(wire: Wire, root: str, links: str = "", cache: HostCache | None = None) -> None:
    """Unpack a file set. A fault at either end is raised as OSError, once the whole file set has been read.
    The folder `links` gets a hard link to each large file, so that the stages of a run share one copy."""
    unpacker, fault = _Unpacker(root, links, cache), None
    try:
        while (message := wire.hear())[0] != "end":
            kind, body = message[0], message[1:]
            if kind == "data":
                body = [wire.read(*body)]
            elif kind in ("file", "offer") and body[2]:
                body[2] = CacheSource(*body[2])
                is_there = bool(fault) or unpacker.take_from_cache(body[0], body[2], kind == "file")
                wire.say(is_there)
                if is_there or kind == "offer":
                    continue
            try:
                if not fault:
                    unpacker.steps[kind](*body)
            except OSError as error:
                fault = error
                unpacker.close()
    finally:
        unpacker.close()
    if fault or message[1:]:
        raise fault or OSError(*message[1:])


class _Unpacker:
    def __init__(self, root: str, links: str, cache: HostCache | None) -> None:
        self._root, self._links, self._cache = root, links, cache
        self._descriptor, self._path = -1, ""
        self._source: CacheSource | None = None
        self._draft: CacheDraft | None = None
        self.steps: dict[str, Callable[..., None]] = {
            "folder": self._make_folder,
            "file": self._open,
            "data": self._write,
            "whole": self._finish,
        }

    def take_from_cache(self, name: str, source: CacheSource, will_come: bool) -> bool:
        try:
            path = self._make_way(name)
        except OSError:
            return False
        with suppress(OSError):
            for link in (each for each in os.listdir(self._links) if each.startswith(source.name)):
                if link == _link_name(source, os.stat(f"{self._links}/{link}")):
                    os.link(f"{self._links}/{link}", path)
                    return True
        if not self._cache:
            return False
        is_hit, self._draft = self._cache.look_up(source, path, will_come)
        if is_hit:
            self._share(path, source)
        return is_hit

    def close(self) -> None:
        if self._draft:
            self._draft.close()
            self._draft = None
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _place(self, name: str) -> str:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise OSError(errno.EINVAL, "this name leads out of the job's folder", name)
        return os.path.join(self._root, name)

    def _make_folder(self, name: str, mode: int) -> None:
        os.makedirs(self._place(name), mode | 0o700, exist_ok=True)

    def _make_way(self, name: str) -> str:
        path = self._place(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(path)  # other stages may have links to it
        return path

    def _open(self, name: str, mode: int, source: CacheSource | None) -> None:
        self._path, self._source = self._make_way(name), source
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(self._descriptor, mode & 0o777 | 0o400)

    def _write(self, data: bytes) -> None:
        if self._draft:
            self._draft.show_life()
        try:
            write_all(self._descriptor, data)
        except OSError as error:
            error.filename = self._path
            raise

    def _finish(self, is_unchanged: bool) -> None:
        if self._source and is_unchanged:
            self._share(self._path, self._source)
            if self._draft:
                self._draft.keep(self._path)
        self.close()

    def _share(self, path: str, source: CacheSource) -> None:
        with suppress(OSError), open(path, "rb") as file:
            os.fsync(file.fileno())  # later jobs trust it, also after a restart of the host
            os.makedirs(self._links, exist_ok=True)
            os.link(path, os.path.join(self._links, _link_name(source, os.fstat(file.fileno()))))


def _link_name(source: CacheSource, status: os.stat_result) -> str:
    """A file that has been written to no longer fits its name."""
    return f"{source.name}-{status.st_size}-{status.st_mtime_ns}"


def newest_generation(folder: str) -> int:
    return max(generations_in(folder), default=0)
