"""One end of the connection between a pool and its client. It never blocks."""

from __future__ import annotations

import socket
from typing import Any

from ..protocol import LineSplitter

# A program that embeds the manager may not ignore SIGPIPE.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class PoolChannel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._lines = LineSplitter()
        self.fileno = connection.fileno()
        self.unsent = bytearray()
        self.is_blocked = False  # the last write left something
        self.ended = False

    def read(self) -> list[Any] | None:
        """The messages that have become whole, or None if no byte came."""
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self.ended = not data
        return self._lines.feed(data) if data else None

    def write(self) -> bool:
        """Send what the socket takes, and say whether `is_blocked` changed."""
        try:
            del self.unsent[: self._socket.send(self.unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # the other end is gone, which `read` will find after its last words
            self.unsent.clear()
        was_blocked, self.is_blocked = self.is_blocked, bool(self.unsent)
        return was_blocked != self.is_blocked

    def finish(self, seconds: float, await_end: bool) -> None:
        """Send the rest, waiting if need be, and close. With `await_end`, let the other end close first."""
        self._socket.settimeout(seconds)
        try:
            self._socket.sendall(self.unsent, _NO_SIGNAL)
            self._socket.shutdown(socket.SHUT_WR)
            while await_end and not self.ended:
                self.ended = not self._socket.recv(1 << 16)
        except OSError:
            pass  # to the other end this is a client that died while it was sending
        finally:
            self.close()

    def close(self) -> None:
        self._socket.close()
