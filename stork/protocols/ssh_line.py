"""The socket under paramiko, which by itself makes two system calls to send a packet and four to receive one."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import paramiko.packet

_READ_AHEAD = 120 << 10
# In an upload, paramiko's thread would take the interpreter from the sender for each acknowledgement.
_STREAMING = 256 << 10
_PAUSE_SECONDS = 0.001


class Line:
    """It reads ahead, and sends packets in groups. All else is the socket's own."""

    def __init__(self, beneath: socket.socket | paramiko.Channel) -> None:
        self._beneath = beneath
        self._received = b""
        self._start = 0
        self._unsent: list[bytes] = []
        self._sending = threading.Lock()
        self._gathering: set[int] = set()  # threads
        self._sent_since_pause = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)

    def recv(self, limit: int) -> bytes:
        if self._start == len(self._received):
            if self._sent_since_pause > _STREAMING:
                self._sent_since_pause = 0
                time.sleep(_PAUSE_SECONDS)
            self._received, self._start = self._beneath.recv(_READ_AHEAD), 0
        data = self._received[self._start : self._start + limit]
        self._start += len(data)
        return data

    def send(self, packet: bytes) -> int:
        with self._sending:
            self._unsent.append(packet)
        if threading.get_ident() in self._gathering:
            self._sent_since_pause += len(packet)
        else:
            self._flush()
        return len(packet)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """This thread's packets wait for the block's end, or for a packet of another: the order is kept."""
        self._gathering.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._gathering.remove(thread)
        self._flush()

    def _flush(self) -> None:
        with self._sending:
            rest, self._unsent = memoryview(b"".join(self._unsent)), []
            while rest:
                with suppress(TimeoutError):  # paramiko's, by which it looks up from a wait
                    if not (sent := self._beneath.send(rest)):  # type: ignore[arg-type]
                        raise EOFError
                    rest = rest[sent:]


class Packetizer(paramiko.packet.Packetizer):
    def set_outbound_cipher(self, *arguments: Any, **named: Any) -> None:
        """GCM is a counter mode, in which random padding adds nothing but a system call (RFC 4344, 6.2)."""
        if named.get("aead"):
            named["sdctr"] = True
        super().set_outbound_cipher(*arguments, **named)
