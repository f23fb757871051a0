"""Files to and from a host that shares no folder with the manager. Both ends use this module.

Each launch has a stage on the host, a folder named by its tag. The manager asks, in lines of JSON:

    ["put", TAG]                                 and sends a parcel; the answer is an empty parcel
    ["get", TAG, {NAME: OFFSET}, GENERATION]     the answer is a parcel of what is there of these names, and of
                                                 a checkpoint that is newer than GENERATION, unless that is null
    ["drop", [TAG, ...]]                         the answer is an empty parcel

A parcel is any number of ["folder", NAME, MODE] and ["file", NAME, MODE, KEY], and then ["end"], or
["end", ERRNO, TEXT, PATH] after a fault. A file's bytes follow it in pieces, each behind a ["data", SIZE], up to
["whole"]. The receiver answers a file that has a KEY with [true] if it has it already, and then nothing follows.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterable, Iterator

from ..job.scratch import remove_tree
from ..protocol import LineSplitter, line
from .transfer import generations_in, walk

CHECKPOINTS = "checkpoints"
_CACHE = "cache"  # no tag is spelled like this
_CHUNK = 1 << 20
_CACHED_BYTES = 256 << 10  # below this, sending a file costs less than asking about it
_CACHED_SECONDS = 30  # after the last job that used it


class Broken(Exception):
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
        try:
            if data:
                self._send(data)
        except (OSError, EOFError) as error:
            raise Broken from error

    def read_line(self) -> bytes:
        while b"\n" not in self._unread:
            self._fill()
        return self.read(self._unread.index(b"\n") + 1)

    def hear(self) -> Any:
        with _garbled():
            return json.loads(self.read_line())

    def hear_many(self) -> list[Any]:
        """All the messages that have come, and at least one."""
        with _garbled():
            return LineSplitter().feed(self.read_line() + self.read(self._unread.rfind(b"\n") + 1))

    def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._fill()
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _fill(self) -> None:
        self.flush()
        try:
            data = self._receive(_CHUNK)
        except (OSError, EOFError) as error:
            raise Broken from error
        if not data:
            raise Broken
        self._unread += data


@contextmanager
def _garbled() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # a login script's background job has written among the messages
        raise Broken from error


def send(wire: Wire, source: str, name: str, offset: int = 0, cached: bool = False) -> int:
    """Add a file or a folder to a parcel, and return the bytes that it took."""
    moved = 0
    for path, below, is_folder in walk(source):
        inner = os.path.join(name, below) if below else name
        if is_folder:
            wire.say("folder", inner, os.stat(path).st_mode & 0o777)
            continue
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            key = None
            if cached and status.st_size >= _CACHED_BYTES:
                key = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
            wire.say("file", inner, status.st_mode & 0o777, key)
            if key and wire.hear()[0]:
                continue
            left = status.st_size - file.seek(offset)  # a file that is being written has no end
            while left > 0 and (data := file.read(min(left, _CHUNK))):
                wire.say("data", len(data), data=data)
                left -= len(data)
                moved += len(data)
            wire.say("whole")
    return moved


def receive(wire: Wire, root: str, cache: str = "") -> None:
    """Unpack a parcel. A fault at either end is raised as OSError, once the whole parcel has been read."""
    unpacker, fault = _Unpacker(root, cache), None
    try:
        while (message := wire.hear())[0] != "end":
            kind, body = message[0], message[1:]
            if kind == "data":
                body = [wire.read(*body)]
            elif kind == "file" and body[2]:
                is_there = bool(fault) or unpacker.take_from_cache(body[0], body[2])
                wire.say(is_there)
                if is_there:
                    continue
            try:
                if not fault:
                    unpacker.steps[kind](*body)
            except OSError as error:
                fault = error
    finally:
        unpacker.close()
    if fault or message[1:]:
        raise fault or OSError(*message[1:])


class _Unpacker:
    def __init__(self, root: str, cache: str) -> None:
        self._root, self._cache = root, cache
        self._descriptor, self._path, self._key = -1, "", ""
        self.steps: dict[str, Callable[..., None]] = {
            "folder": self._make_folder,
            "file": self._open,
            "data": self._write,
            "whole": self._finish,
        }

    def take_from_cache(self, name: str, key: str) -> bool:
        try:
            os.link(os.path.join(self._cache, key), self._make_way(name))  # without links, nothing is cached
        except OSError:
            return False
        return True

    def close(self) -> None:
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
            os.unlink(path)  # it may be a link into the cache
        return path

    def _open(self, name: str, mode: int, key: str | None) -> None:
        self._path, self._key = self._make_way(name), key or ""
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(self._descriptor, mode & 0o777 | 0o400)

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            error.filename = self._path
            raise

    def _finish(self) -> None:
        self.close()
        if self._key and self._cache:
            with suppress(OSError), open(self._path, "rb") as file:
                os.fsync(file.fileno())  # later jobs trust it, also after a restart of the host
                os.makedirs(self._cache, exist_ok=True)
                os.link(self._path, os.path.join(self._cache, self._key))


def newest_generation(folder: str) -> int:
    return max(generations_in(folder), default=0)


def keep_only(root: str, tags: Iterable[str]) -> None:
    if os.path.isdir(root):
        _drop(root, set(os.listdir(root)) - {*tags, _CACHE})


def serve(root: str) -> None:
    """Answer the manager on stdin and stdout, until it lets go."""

    def write(data: bytes) -> None:
        while data:
            data = data[os.write(1, data) :]

    os.umask(0o077)  # for folders; each file gets the mode of its source
    wire = Wire(lambda size: os.read(0, size), write)
    with suppress(Broken):
        while True:
            kind, subject, *details = wire.hear()
            try:
                if kind == "put":
                    remove_tree(os.path.join(root, subject))
                    receive(wire, os.path.join(root, subject), os.path.join(root, _CACHE))
                elif kind == "get":
                    _give(wire, os.path.join(root, subject), *details)
                else:
                    _drop(root, subject)
                wire.say("end")
            except OSError as error:
                wire.say("end", error.errno, error.strerror, error.filename)


def _give(wire: Wire, stage: str, offsets: dict[str, int], generation: int | None) -> None:
    os.stat(stage)
    newest = newest_generation(f"{stage}/{CHECKPOINTS}")
    if generation is not None and newest > generation:
        # The job goes on, and removes this checkpoint once it has the next.
        name, frozen = f"{CHECKPOINTS}/{newest}", f"{stage}/frozen-{os.getpid()}"
        try:
            shutil.copytree(f"{stage}/{name}", frozen, copy_function=_link_or_copy)
            is_whole = newest_generation(f"{stage}/{CHECKPOINTS}") == newest
        except OSError:
            is_whole = False
        try:
            if is_whole:
                send(wire, frozen, name)
        finally:
            remove_tree(frozen)
    for name, offset in offsets.items():
        if os.path.exists(f"{stage}/{name}"):
            send(wire, f"{stage}/{name}", name, offset)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def _drop(root: str, tags: Iterable[str]) -> None:
    for tag in tags:
        remove_tree(os.path.join(root, tag))
    with suppress(FileNotFoundError):
        for entry in list(os.scandir(os.path.join(root, _CACHE))):
            status = entry.stat()  # removing a link to it sets its ctime
            if status.st_nlink == 1 and time.time() - status.st_ctime > _CACHED_SECONDS:
                os.unlink(entry.path)
