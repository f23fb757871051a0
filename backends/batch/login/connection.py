"""One SSH connection to the host that submits, with `login_server` at its other end. From any thread."""

import errno
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from dagman._backends.base.commands import Answer
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import Target
from dagman._backends.worker.batch import login_server
from dagman._backends.worker.files.file_stream import StreamEnded
from dagman._backends.worker.protocol import line
from dagman.backend import Context
from dagman.common.transfer_errors import HostDown
from dagman.ssh.connect import connection_to
from dagman.ssh.connection import SshChannel, SshConnection

SILENCE_SECONDS = 9 * login_server.ALIVE_SECONDS
_CUT = "the connection was lost"


class LinkCut(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ENOTCONN, _CUT)


class LoginConnection:
    def __init__(self, target: Target, context: Context, on_cut: Callable[[], None]) -> None:
        self._target, self._context, self._on_cut = target, context, on_cut
        self._connection = connection_to(target.name, target.site)
        self._session = self.new_session()
        self._replies: dict[int, SimpleQueue[list[Any] | None]] = {}
        self._numbers = itertools.count()
        self._sending = threading.Lock()
        self._heard_at = time.monotonic()
        self._closed = threading.Event()

    @property
    def is_up(self) -> bool:
        return not self._closed.is_set()

    def open(self) -> dict[str, Any]:
        """Log in, and return what the host says of itself. Raises TransferError."""
        threading.Thread(target=self._watch_silence, daemon=True).start()
        self._connection.open()
        self._heard_at = time.monotonic()
        facts = self._session.open("login")
        threading.Thread(target=self._read, daemon=True).start()
        return facts

    def new_session(self) -> SshSession:
        """It has a channel of its own, and needs no further login."""
        return SshSession(self._target, self._context, connection=_OneChannel(self._connection))

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Send a call, and return what waits for its result."""
        number, module = next(self._numbers), function.__module__.partition(".worker.")[2]
        reply = self._replies[number] = SimpleQueue()
        try:
            with self._sending:
                self._session.channel.sendall(line((number, module, function.__name__, arguments)))
        except (OSError, EOFError):
            self.close()
        if not self.is_up:
            reply.put(None)

        def result() -> Any:
            if (message := reply.get()) is None:
                raise LinkCut
            kind, *details = message
            if kind == "error":
                raise OSError(*details)
            if kind == "bug":
                raise RuntimeError(f"{function.__name__} failed on {self._target.name}: {details[0]}")
            return details[0]

        return result

    def close(self) -> None:
        self._closed.set()
        self._connection.close()
        for reply in list(self._replies.values()):
            reply.put(None)

    def _read(self) -> None:
        with suppress(StreamEnded):
            while True:
                number, *message = self._session.wire.hear()
                self._heard_at = time.monotonic()
                if reply := self._replies.pop(number, None):
                    reply.put(message)
        was_up = self.is_up
        self.close()
        if was_up:
            self._on_cut()

    def _watch_silence(self) -> None:
        """After a lid was closed or a network changed, a connection can be dead without either end being told."""
        while not self._closed.wait(SILENCE_SECONDS / 10):
            if time.monotonic() - self._heard_at > SILENCE_SECONDS:
                self.close()
                self._on_cut()


class RemoteCommand:
    def __init__(self, connection: LoginConnection, words: Sequence[str]) -> None:
        self._connection, self._words = connection, words
        self._key = os.urandom(6).hex()
        self._is_over = False

    def wait(self, timeout: float) -> Answer:
        """A lost connection counts as a kill: nothing tells what the command has done."""
        result = self._connection.ask(login_server.run_command, self._key, self._words, timeout)
        try:
            return Answer(*result())
        except LinkCut:
            return Answer(-1, "", _CUT)
        finally:
            self._is_over = True

    def kill(self) -> None:
        if not self._is_over:
            self._connection.ask(login_server.kill_command, self._key)


class _OneChannel(SshConnection):
    """A share in a connection that is open. Closing it leaves the other channels alone."""

    def __init__(self, connection: SshConnection) -> None:
        self._connection = connection
        self._channel: SshChannel | None = None
        self._is_closed = False

    def open(self) -> None:
        pass

    def run(self, command: str, subsystem: bool = False) -> SshChannel:
        self._channel = self._connection.run(command, subsystem)
        if self._is_closed:
            self.close()
            raise HostDown(_CUT)
        return self._channel

    def is_alive(self) -> bool:
        return not self._is_closed and self._connection.is_alive()

    def close(self) -> None:
        self._is_closed = True
        if self._channel:
            with suppress(OSError, EOFError):
                self._channel.close()
