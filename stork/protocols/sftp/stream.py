"""A buffered stream that counts its bytes."""

from collections.abc import Callable
from typing import Protocol

from stork.protocols.chunks import CHUNK

_SLICE = 128 << 10  # the most that is sent without the watchdog seeing it


class ByteMeter(Protocol):
    traffic: int


class Stream:
    """Blocks of a known size, over anything that sends and receives."""

    def __init__(
        self, receive: Callable[[int], bytes], send: Callable[[bytes], int], meter: ByteMeter
    ) -> None:
        self._receive = receive
        self._send = send
        self._meter = meter
        self._buffer = b""
        self._start = 0

    @property
    def has_unread(self) -> bool:
        return self._start < len(self._buffer)

    def send(self, data: bytes) -> None:
        rest = data if len(data) <= _SLICE else memoryview(data)
        self._meter.traffic += 1  # a send that fails may have got some of it through
        while rest:
            sent = self._send(rest[:_SLICE])  # type: ignore[arg-type]
            self._meter.traffic += sent
            rest = rest[sent:]

    def some(self, limit: int = CHUNK) -> bytes:
        """What is at hand, up to `limit` bytes; nothing at the end."""
        if self._start < len(self._buffer):
            data = self._buffer[self._start : self._start + limit]
            self._start += len(data)
            return data
        data = self._receive(limit)
        self._meter.traffic += len(data)
        return data

    def exactly(self, size: int) -> bytes:
        if (end := self._start + size) <= len(self._buffer):
            data, self._start = self._buffer[self._start : end], end
            return data
        pieces = []
        while size:
            if not self.has_unread:
                self._fill(CHUNK)  # paramiko moves the rest of its buffer up after each read
            pieces.append(self.some(size))
            size -= len(pieces[-1])
        return b"".join(pieces)

    def _fill(self, limit: int) -> None:
        unread, self._buffer, self._start = self._buffer[self._start :], b"", 0
        if not (data := self.some(limit)):
            raise EOFError
        self._buffer = unread + data
