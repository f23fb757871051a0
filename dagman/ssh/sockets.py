"""Sockets that another thread can cut."""

import socket
import threading
from contextlib import suppress

from dagman.common.transfer_errors import HostDown, TransientError, reason_of
from dagman.ssh.connection import CONNECT_SECONDS

_MOST_UNSENT = 128 << 10  # left waiting in the kernel, where a watchdog would take it for progress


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
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT)
            sock.settimeout(CONNECT_SECONDS)
            sock.connect(address)
            sock.settimeout(None)
        except OSError:
            self.release(sock)
            raise
        return sock

    def adopt(self, sock: socket.socket) -> socket.socket:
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
