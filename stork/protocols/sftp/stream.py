"""Sockets that another thread can cut, and a buffered stream that counts its bytes."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from dagman.common.transfer_errors import HostDown, TransientError
from stork.protocols.driver import CHUNK, reason_of

CONNECT_SECONDS = 30
_SLICE = 128 << 10  # the most that is sent, or left waiting in the kernel, without the watchdog seeing it

_Socket = TypeVar("_Socket", bound=socket.socket)


class ByteMeter(Protocol):
    traffic: int


class Sockets:
    """The open sockets of one connection. They have no timeouts: `interrupt` ends a wait."""

    def __init__(self) -> None:
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self.interrupted = False

    def connect(self, host: str, port: int) -> socket.socket:
        try:
            *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for family, _, _, _, address in others:
                with suppress(OSError):
                    return self._connect(family, address)
            return self._connect(last[0], last[4])
        except OSError as error:
            raise HostDown(f"cannot connect to {host}:{port}: {reason_of(error)}") from None

    def _connect(self, family: int, address: tuple[object, ...]) -> socket.socket:
        sock = self.adopt(socket.socket(family))
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with suppress(OSError, AttributeError):  # sandboxed kernels lack it, and so does conda's Python
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SLICE)
            sock.settimeout(CONNECT_SECONDS)
            sock.connect(address)
            sock.settimeout(None)
        except OSError:
            self.release(sock)
            raise
        return sock

    def adopt(self, sock: _Socket) -> _Socket:
        with self._lock:
            self._open.add(sock)
        if self.interrupted:
            raise TransientError("interrupted")
        return sock

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            self._open.discard(sock)
            sock.close()

    def interrupt(self) -> None:
        with self._lock:
            self.interrupted = True
            for sock in self._open:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)  # closing would not wake a reader

    def close(self) -> None:
        for sock in self._open.copy():
            self.release(sock)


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
