"""The Chirp protocol. A request is a line of words. Its answer is a number, negative for an error, and any data."""

from __future__ import annotations

import errno
import hmac
import itertools
import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Callable, Iterator, Sequence

from .open_files import CHUNK, FolderCalls, OpenFile

_LONGEST_LINE = 5120
_LONGEST_DELAYED_VALUE = 993
_MOST_ATTRIBUTES = 1000
_STRANGER_SECONDS = 60  # for the cookie
_MOST_STRANGERS = 64
_NOT_AUTHENTICATED, _UNKNOWN = -1, -127
_CODES = {
    **dict.fromkeys((errno.EPERM, errno.EACCES, errno.EROFS), -2),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), -6),
    errno.ENOENT: -3,
    errno.EEXIST: -4,
    errno.EFBIG: -5,
    errno.ENOMEM: -7,
    errno.EINVAL: -8,
    errno.EMFILE: -9,
    errno.EBUSY: -10,
    errno.EAGAIN: -11,
    errno.EBADF: -12,
    errno.EISDIR: -13,
    errno.ENOTDIR: -14,
    errno.ENOTEMPTY: -15,
    errno.EXDEV: -16,
}
_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.S)
_ESCAPE = re.compile(rb"\\(.)", re.S)
_NAME = re.compile(r"[A-Za-z_]\w*", re.A)
_FIXED = ("clusterid", "procid", "owner", "user", "mytype", "targettype")
# The requests that `submit_folder` takes as they are: their words (s is text, d a number), and what the answer has.
_PASSED_ON = {
    **dict.fromkeys(("unlink", "rmdir", "rmall"), ("s", "")),
    **dict.fromkeys(("rename", "link", "symlink"), ("ss", "")),
    **dict.fromkeys(("mkdir", "access", "chmod", "truncate"), ("sd", "")),
    **dict.fromkeys(("chown", "lchown", "utime"), ("sdd", "")),
    **dict.fromkeys(("stat", "lstat", "statfs"), ("s", "line")),
    **dict.fromkeys(("getdir", "getlongdir"), ("s", "data")),
    "readlink": ("sd", "data"),
}
_ON_OPEN_FILES = {f"f{name}": name for name in ("stat", "statfs", "chmod", "chown", "truncate")}

Tell = Callable[[str, str], None]  # an attribute's name and value; with no name, a line for the event log


class ClientGone(Exception):
    """The connection has ended, or is out of step. No OSError, so that it is never taken for a file's fault."""


class ChirpServer:
    """As under HTCondor, one request is served at a time: condor_chirp does not await the end of a `put`, and
    its next command must find the whole file."""

    def __init__(
        self, cookie: str, rights: Sequence[str], job_ad: str, calls: FolderCalls, tell: Tell
    ) -> None:
        self.rights, self.calls, self.tell = rights, calls, tell
        lines = (row.partition(" = ") for row in job_ad.split("\n"))
        self.attributes = {name.lower(): value for name, _, value in lines}
        # By path. HTCondor's condor_chirp exits 0 without hearing of these.
        self.failed_puts: dict[str, OSError] = {}
        self.turn = threading.Lock()
        self._cookie = cookie
        self._strangers = threading.Semaphore(_MOST_STRANGERS)

    def serve(self, listener: socket.socket) -> None:
        while True:
            self._strangers.acquire()
            connection, _ = listener.accept()
            threading.Thread(target=self._serve_one, args=[connection], daemon=True).start()

    def _serve_one(self, connection: socket.socket) -> None:
        with suppress(OSError, ClientGone), connection, connection.makefile("rb") as incoming:
            client = _Client(self, connection, incoming)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(_STRANGER_SECONDS)
                given = b" ".join(client.next_words())
            finally:
                self._strangers.release()
            if not hmac.compare_digest(given, f"cookie {self._cookie}".encode()):
                client.answer(_NOT_AUTHENTICATED)
                return
            connection.settimeout(None)
            client.answer(0)
            while True:
                words = client.next_words()
                with self.turn:
                    client.obey([os.fsdecode(word) for word in words])


class _Client:
    """One connection, and the files that it has open."""

    def __init__(self, server: ChirpServer, connection: socket.socket, incoming: BinaryIO) -> None:
        self._server, self._connection, self._incoming = server, connection, incoming
        self._files: dict[int, OpenFile] = {}
        self._numbers = itertools.count(3)

    def next_words(self) -> list[bytes]:
        text = b""
        while not text or (len(text) - len(text[:-1].rstrip(b"\\"))) % 2 == 0:  # the line's end is escaped
            with _ending_connection():
                more = self._incoming.readline(_LONGEST_LINE - len(text))
            if not more.endswith(b"\n"):
                raise ClientGone
            text += more
        return [_ESCAPE.sub(rb"\1", word) for word in _WORD.findall(text)]

    def answer(self, number: int, data: bytes = b"") -> None:
        self._send(b"%d\n%b" % (number, data))

    def obey(self, words: list[str]) -> None:
        name, *rest = words or [""]
        try:
            if name in _ON_OPEN_FILES and rest:
                name, rest[0] = _ON_OPEN_FILES[name], self._file(int(rest[0])).path
            if name in _PASSED_ON:
                kinds, reply = _PASSED_ON[name]
                data = self._server.calls.call(name, self._arguments("files", kinds, rest))
                self.answer(len(data) if reply == "data" else 0, data)
            elif name in _REQUESTS:
                right, kinds, method = _REQUESTS[name]
                method(self, *self._arguments(right, kinds, rest))
            else:
                raise ValueError(name)
        except ValueError:
            self.answer(_CODES[errno.EINVAL])
        except OSError as error:
            self.answer(_CODES.get(error.errno or 0, _UNKNOWN))

    def _arguments(self, right: str, kinds: str, words: list[str]) -> list[Any]:
        if right not in self._server.rights or len(words) != len(kinds):
            raise ValueError(right)
        return [int(word) if kinds[place] == "d" else word for place, word in enumerate(words)]

    def _send(self, data: bytes) -> None:
        with _ending_connection():
            self._connection.sendall(data)

    def _send_data(self, data: bytes) -> None:
        self.answer(len(data), data)

    def _receive(self, length: int) -> bytes:
        with _ending_connection():
            data = self._incoming.read(max(length, 0))
        if len(data) != length:
            raise ClientGone
        return data

    # Attributes and the event log

    def _get(self, name: str) -> None:
        self._send_data(os.fsencode(self._server.attributes.get(name.lower(), "UNDEFINED")))

    def _get_delayed(self, name: str) -> None:
        if name.lower() not in self._server.attributes:
            raise OSError(errno.ENOENT, name)
        self._get(name)

    def _set(self, name: str, value: str) -> None:
        known = self._server.attributes
        if name.lower() in _FIXED:
            raise OSError(errno.EACCES, name)
        if not _NAME.fullmatch(name) or (name.lower() not in known and len(known) >= _MOST_ATTRIBUTES):
            raise ValueError(name)
        if _may_be_expression(value):  # as under HTCondor, the job is not told otherwise
            known[name.lower()] = value
        self._server.tell(name, value)
        self.answer(0)

    def _set_delayed(self, name: str, value: str) -> None:
        if len(value) > _LONGEST_DELAYED_VALUE:
            self.answer(_UNKNOWN)
        elif name.lower().startswith("chirp"):
            self._set(name, value)
        else:
            self.answer(1)  # how HTCondor says no

    def _log(self, text: str) -> None:
        self._server.tell("", text)
        self.answer(0)

    # Files

    def _file(self, number: int) -> OpenFile:
        if number not in self._files:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return self._files[number]

    def _open(self, path: str, letters: str, mode: int) -> None:
        file, number = OpenFile(self._server.calls, path, letters, mode), next(self._numbers)
        self._files[number] = file
        self.answer(number, file.first_status)

    def _close(self, number: int) -> None:
        self._file(number).close()
        del self._files[number]
        self.answer(0)

    def _sync(self, number: int) -> None:
        self._server.calls.call("fsync", [self._file(number).path])
        self.answer(0)

    def _seek(self, number: int, offset: int, whence: int) -> None:
        file = self._file(number)
        offset += file.size() if whence == os.SEEK_END else file.position if whence == os.SEEK_CUR else 0
        if offset < 0 or whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(offset)
        file.position = offset
        self.answer(offset)

    def _read(self, number: int, length: int, offset: int | None = None, *stride: int) -> None:
        file, data = self._file(number), bytearray()
        for start, size in _pieces(file.position if offset is None else offset, length, *stride):
            data += (piece := b"".join(file.read(start, size)))
            if len(piece) < size:
                break
        file.position += len(data) if offset is None else 0
        self._send_data(bytes(data))

    def _write(self, number: int, length: int, offset: int | None = None, *stride: int) -> None:
        data, written = self._receive(length), 0  # first, or an error would leave it to be read as requests
        file = self._file(number)
        for start, size in _pieces(file.position if offset is None else offset, length, *stride):
            file.write(start, data[written : written + size])
            written += size
        file.position += written if offset is None else 0
        self.answer(written)

    def _get_file(self, path: str) -> None:
        file = OpenFile(self._server.calls, path, "r", 0)
        left = file.first_size
        self.answer(left)
        with suppress(OSError):
            for data in file.read(0, left):
                self._send(data)
                left -= len(data)
        if left:  # its length is promised, so only a broken connection can tell the client
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            raise ClientGone

    def _put_file(self, path: str, mode: int, length: int) -> None:
        file, fault = OpenFile(self._server.calls, path, "wct", mode), None
        self.answer(0)
        for start in range(0, length, CHUNK):
            data = self._receive(min(CHUNK, length - start))
            try:
                if not fault:
                    file.write(start, data)
            except OSError as error:
                fault = error
        if fault:
            self._server.failed_puts[path] = fault
            raise fault
        self._server.failed_puts.pop(path, None)
        file.close()
        self.answer(length)  # HTCondor leaves this out for an empty file, and htchirp then waits for ever


@contextmanager
def _ending_connection() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClientGone from error


# By name: the right that it needs, its words, and what serves it.
_REQUESTS: dict[str, tuple[str, str, Callable[..., None]]] = {
    "get_job_attr": ("updates", "s", _Client._get),
    "set_job_attr": ("updates", "ss", _Client._set),
    "ulog": ("updates", "s", _Client._log),
    "version": ("updates", "", lambda client: client.answer(2)),
    "get_job_attr_delayed": ("delayed", "s", _Client._get_delayed),
    "set_job_attr_delayed": ("delayed", "ss", _Client._set_delayed),
    "open": ("files", "ssd", _Client._open),
    "close": ("files", "d", _Client._close),
    "fsync": ("files", "d", _Client._sync),
    "lseek": ("files", "ddd", _Client._seek),
    "read": ("files", "dd", _Client._read),
    "pread": ("files", "ddd", _Client._read),
    "sread": ("files", "ddddd", _Client._read),
    "write": ("files", "dd", _Client._write),
    "pwrite": ("files", "ddd", _Client._write),
    "swrite": ("files", "ddddd", _Client._write),
    "getfile": ("files", "s", _Client._get_file),
    "putfile": ("files", "sdd", _Client._put_file),
    "whoami": ("files", "d", lambda client, _: client._send_data(b"CONDOR")),
    "whoareyou": ("files", "sd", lambda client, *_: client._send_data(b"UNKNOWN")),
}


def _pieces(offset: int, length: int, stride: int | None = None, skip: int = 0) -> Iterator[tuple[int, int]]:
    """The start and size of each piece: all at once, or `stride` bytes in every `skip`."""
    if stride is not None and stride <= 0:
        raise ValueError(stride)
    size = stride or max(length, 1)
    for count, done in enumerate(range(0, length, size)):
        yield offset + count * skip, min(size, length - done)


def _may_be_expression(text: str) -> bool:
    """Only the manager can parse it. This finds a string that does not end."""
    return '"' not in re.sub(r'"(?:\\.|[^"\\])*"', "", text, flags=re.S)
