"""SFTP version 3 requests and replies, many in flight at once.

paramiko's own client takes a failure to send for the end of the file, drops the errors of pipelined
writes, and costs a round trip for each request of a small file.
"""

import stat
import struct
from enum import IntEnum
from typing import NamedTuple

from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import Info
from stork.protocols.sftp.stream import Stream

Field = bytes | memoryview | int  # a string, or 32 bits

_LARGEST_PACKET = 4 << 20
_VERSION, _STATUS = 2, 101
_OK, _END = 0, 1
_MISSING = (2, 10)  # the file, or a folder on the way
_LASTING = {3: "permission denied", 5: "not a valid name", 8: "the server does not support this"}
_FULL = (14, 15)
_USUAL_ATTRIBUTES = struct.Struct(">Q8xI4xI")


class Ask(IntEnum):
    INIT = 1
    OPEN = 3
    CLOSE = 4
    READ = 5
    WRITE = 6
    LSTAT = 7
    FSTAT = 8
    SETSTAT = 9
    OPENDIR = 11
    READDIR = 12
    REMOVE = 13
    MKDIR = 14
    RMDIR = 15
    REALPATH = 16
    STAT = 17
    RENAME = 18
    EXTENDED = 200


class SftpFailure(TransientError):
    """The one code that stands for a full disk, a name that is taken, and all else."""


class EndOfData(TransientError):
    """Expected only by who reads a file or folder."""


class Refusal(PermanentError):
    """The server understood, and will not or cannot."""


class SftpAttributes(NamedTuple):
    info: Info
    mode: int  # with the type of file, where the server tells it

    @property
    def is_ordinary(self) -> bool:
        return stat.S_IFMT(self.mode) in (0, stat.S_IFREG, stat.S_IFDIR)


class SftpDisk(NamedTuple):
    """None is what the file system does not count."""

    free_bytes: int | None
    free_files: int | None
    is_read_only: bool


def wide(number: int) -> tuple[int, int]:
    """A 64-bit field."""
    return divmod(number, 1 << 32)


class SftpReply:
    def __init__(self, kind: int, data: bytes) -> None:
        self.kind = kind
        self._data = data
        self._at = 0

    @property
    def has_more(self) -> bool:
        return self._at < len(self._data)

    def number(self, width: int = 4) -> int:
        return int.from_bytes(self._take(width))

    def string(self) -> bytes:
        return self._take(self.number())

    def attributes(self) -> SftpAttributes:
        size: int | None
        modified: int | None
        if (flags := self.number()) == 15:  # as nearly every server has it
            size, mode, modified = _USUAL_ATTRIBUTES.unpack(self._take(_USUAL_ATTRIBUTES.size))
        else:
            size = self.number(8) if flags & 1 else None
            self._take(8 if flags & 2 else 0)  # the owner
            mode = self.number() if flags & 4 else 0
            modified = self.number(8) & 0xFFFFFFFF if flags & 8 else None
            for _ in range(2 * self.number() if flags >> 31 else 0):
                self.string()
        permissions = mode & 0o777 or None  # a store without them says 0, or nothing
        if stat.S_ISDIR(mode):
            return SftpAttributes(Info(is_folder=True, mode=permissions), mode)
        version = None if modified is None else f"{size} {modified}"
        return SftpAttributes(Info(size, modified, version, mode=permissions), mode)

    def disk(self) -> SftpDisk:
        """The answer to statvfs@openssh.com."""
        _, unit, blocks, _, free_blocks, files, _, free_files, _, flags = (self.number(8) for _ in range(10))
        return SftpDisk(
            unit * free_blocks if blocks else None, free_files if files else None, bool(flags & 1)
        )

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise TransientError("the server's answer is cut short")
        return self._data[start : self._at]


class SftpSession:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._unsent: list[bytes | memoryview] = []
        self._unsent_requests: set[int] = set()
        self._send_failure: Exception | None = None
        self._early: dict[int, SftpReply] = {}
        self._unwanted: set[int] = set()
        self._last_id = 2  # the first request's id stands where its version belongs
        self.extensions: set[bytes] = set()

    def greet(self) -> None:
        self.ask(Ask.INIT)
        self.flush()
        size, kind, _ = struct.unpack(">IBI", self._stream.exactly(9))
        if kind != _VERSION or size > _LARGEST_PACKET:
            raise PermanentError("the server does not speak SFTP. Do your shell's start-up files print text?")
        reply = SftpReply(kind, self._stream.exactly(size - 5))
        while reply.has_more:
            self.extensions.add(reply.string())
            reply.string()

    def ask(self, kind: Ask, *fields: Field) -> int:
        """Queue a request, which goes out when any answer is awaited."""
        self._last_id = (self._last_id + 1) & 0xFFFFFFFF
        pieces: list[bytes | memoryview] = []
        for field in fields:
            pieces += (field.to_bytes(4),) if isinstance(field, int) else (len(field).to_bytes(4), field)
        self._unsent += (struct.pack(">IBI", 5 + sum(map(len, pieces)), kind, self._last_id), *pieces)
        self._unsent_requests.add(self._last_id)
        return self._last_id

    def flush(self) -> None:
        if self._send_failure:
            raise self._send_failure
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            try:
                self._stream.send(data)
            except (OSError, EOFError) as error:
                self._send_failure = error
                raise
            self._unsent_requests.clear()

    def ignore(self, request: int) -> None:
        if self._early.pop(request, None) is None:
            self._unwanted.add(request)

    def answer(self, request: int) -> SftpReply:
        """Raises the server's refusal, and EndOfData at the end of a file or folder."""
        try:
            self.flush()
        except (OSError, EOFError):
            # Megabytes of answers may have arrived before the connection broke, and they are good.
            if request in self._unsent_requests:
                raise
        while request not in self._early:
            size, kind, answered = struct.unpack(">IBI", self._stream.exactly(9))
            if not 5 <= size <= _LARGEST_PACKET:
                raise TransientError("the server's answer is not valid SFTP")
            self._early[answered] = SftpReply(kind, self._stream.exactly(size - 5))
            if answered in self._unwanted:
                self._unwanted.remove(answered)
                del self._early[answered]
        reply = self._early.pop(request)
        if reply.kind != _STATUS:
            return reply
        if (code := reply.number()) == _OK:
            return SftpReply(_STATUS, b"")
        raise _refusal(code, reply.string().decode(errors="replace")[:200] if reply.has_more else "")

    def call(self, kind: Ask, *fields: Field) -> SftpReply:
        return self.answer(self.ask(kind, *fields))


def _refusal(code: int, message: str) -> TransferError:
    if code == _END:
        return EndOfData("the server answered that the file has ended")
    if code in _MISSING:
        return NotFound()
    if code in _LASTING:
        return Refusal(_LASTING[code])
    return (NoSpace if code in _FULL else SftpFailure)(f"the server answered: {message or code}")
