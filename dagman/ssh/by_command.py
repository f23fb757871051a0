"""An SSH connection carried by the user's own `ssh`."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from dagman.common.transfer_errors import PermanentError, TransientError, reason_of
from dagman.ssh.connection import (
    CONNECT_SECONDS,
    ERROR_TAIL,
    KEEPALIVE_SECONDS,
    Address,
    SshChannel,
    SshConnection,
)

# Settings meant for a login at a terminal must not apply, and a vanished host must be noticed.
_OPTIONS = (
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no"),
    *("PermitLocalCommand=no", "RemoteCommand=none", "RequestTTY=no"),
    *(f"ConnectTimeout={CONNECT_SECONDS}", f"ServerAliveInterval={KEEPALIVE_SECONDS}"),
)


def arguments_for(address: Address) -> list[str]:
    """The end of a command line of `ssh`, up to the remote command."""
    return [
        *(f"-o{option}" for option in _OPTIONS),
        *(("-l", address.user) if address.user else ()),
        *(("-p", str(address.port)) if address.port else ()),
        *("--", address.host),
    ]


def unattended_ssh(config_file: str | None) -> list[str]:
    """The start of a command line of `ssh` that nobody is there to answer."""
    # Without BatchMode it would try empty passwords, which gets a user banned.
    has_askpass = os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer")
    return [
        "ssh",
        *(("-F", config_file) if config_file else ()),
        *(() if has_askpass else ("-oBatchMode=yes",)),
        "-oControlMaster=no",  # it still uses a master; but one of its own would end with its channel
    ]


class Child(SshChannel):
    """A local program that talks over a socket: the user's `ssh`, or a ProxyCommand.
    `on_answer` is called when its first output arrives."""

    def __init__(self, arguments: list[str], on_answer: Callable[[], object] | None = None) -> None:
        self._on_answer = on_answer
        self.socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe would need a thread to drain it
        talk = theirs.fileno()
        try:
            # In a session of its own it has no terminal to wait at, and its helpers end with it.
            self._process = subprocess.Popen(
                arguments, stdin=talk, stdout=talk, stderr=self._errors, start_new_session=True
            )
        except OSError as error:
            self.socket.close()
            self._errors.close()
            raise PermanentError(f"cannot run {arguments[0]}: {reason_of(error)}") from None
        finally:
            theirs.close()
        self._closing = threading.Lock()
        self._last_words = ""

    def send(self, data: bytes) -> int:
        return self.socket.send(data)

    def recv(self, limit: int) -> bytes:
        data = self.socket.recv(limit)
        if data and self._on_answer:
            self._on_answer()
            self._on_answer = None
        return data

    def close_input(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def exit_status(self) -> int | None:
        with suppress(OSError):
            while self.recv(1 << 16):
                pass
        status = self._process.wait()
        return status if 0 <= status < 255 else None

    def error_text(self) -> str:
        with self._closing:
            if not self._errors.closed:
                file = self._errors.fileno()
                tail = os.pread(file, ERROR_TAIL, max(0, os.fstat(file).st_size - ERROR_TAIL))
                self._last_words = tail.decode(errors="replace")
        return self._last_words

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self.error_text()
        with self._closing, suppress(OSError), closing(self._errors), closing(self.socket):
            if self.is_running:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.socket.shutdown(socket.SHUT_RDWR)


class CommandConnection(SshConnection):
    """Each channel is an `ssh` of its own; the user's ControlMaster makes them share one login."""

    def __init__(
        self, address: Address, command: list[str], on_answer: Callable[[], object] | None = None
    ) -> None:
        self._address = address
        self._command = command
        self._on_answer = on_answer
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        pass

    def run(self, command: str, subsystem: bool = False) -> SshChannel:
        arguments = [*self._command, *(["-s"] if subsystem else []), *arguments_for(self._address), command]
        with self._lock:
            if self._closed:
                raise TransientError("the connection is closed")
            child = Child(arguments, self._on_answer)
            self._children = [*(other for other in self._children if other.socket.fileno() >= 0), child]
        return child

    def is_alive(self) -> bool:
        with self._lock:
            in_use = [child for child in self._children if child.socket.fileno() >= 0]
        return not self._closed and (not in_use or any(child.is_running for child in in_use))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._children:
            child.close()
