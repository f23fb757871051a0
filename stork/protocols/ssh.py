"""Opening an SSH connection as the user's own `ssh` would, for SFTP and for running commands.

    connection = connection_to("login.example.org", site)
    connection.open()
    channel = connection.run("python3 -")
    channel.sendall(b"print(1)"); channel.close_input()
    channel.recv(4096), channel.exit_status(), channel.error_text()
    connection.close()

`open` and `run` raise PermanentError (a refused login, a wrong or unknown host key, bad settings), HostDown
or TransientError. A channel's calls block without limit and raise OSError or EOFError on a lost connection;
`Connection.close`, from any thread, ends them. Keep-alive messages notice a host that has vanished.
"""

import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import closing, suppress
from typing import NamedTuple

from dagman.language.site import Site
from stork.errors import HostDown, PermanentError, TransferError, TransientError
from stork.protocols.driver import reason_of
from stork.protocols.net import CONNECT_SECONDS
from stork.protocols.settings import ssh_settings

KEEPALIVE_SECONDS = 30
ERROR_TAIL = 8 << 10

_REFUSALS = re.compile(
    "Permission denied|Host key verification failed|Too many authentication failures|Bad configuration"
    "|bad configuration|Can't open user config|Bad owner or permissions|Unable to negotiate"
    "|subsystem request failed"
)
# sshd drops logins at random once ten are under way.
_logins: defaultdict[str, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(6))


class Address(NamedTuple):
    host: str  # a name, or an alias from the ssh configuration
    user: str | None = None
    port: int | None = None

    @staticmethod
    def parse(text: str) -> "Address":
        """Read `[user@]host[:port]`."""
        found = re.fullmatch(r"(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", text.removeprefix("ssh://"))
        if not found:
            raise PermanentError(f"{text!r} is not an SSH host. Write it as [user@]host[:port].")
        return Address(found[2] or found[3], found[1], int(found[4]) if found[4] else None)


class Channel(ABC):
    """A remote program's standard streams. One thread may send while another receives."""

    @abstractmethod
    def send(self, data: bytes) -> int: ...

    @abstractmethod
    def recv(self, limit: int) -> bytes:
        """Some of its output; nothing at the end."""

    @abstractmethod
    def close_input(self) -> None: ...

    @abstractmethod
    def exit_status(self) -> int | None:
        """Wait for its end, dropping unread output. None if the connection was lost first."""

    @abstractmethod
    def error_text(self) -> str:
        """The end of what it has written to standard error so far."""

    @abstractmethod
    def close(self) -> None: ...

    def failure(self) -> TransferError:
        """Why the channel ended before its program said anything. With `ssh_command`, this is where a
        failure to connect or log in shows."""
        self.exit_status()
        lines = [line for line in self.error_text().splitlines() if line.strip()]
        if refusal := next(filter(_REFUSALS.search, lines), None):
            return PermanentError(refusal)
        return HostDown(lines[-1] if lines else "the server closed the connection")

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]  # type: ignore[arg-type]


class Connection(ABC):
    @abstractmethod
    def open(self) -> None:
        """Connect, check the host key and log in."""

    @abstractmethod
    def run(self, command: str, subsystem: bool = False) -> Channel:
        """Start a line in the user's shell there. sshd allows ten channels at once by default."""

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """End it and its channels, from any thread, even while it is opening."""


def connection_to(address: Address | str, site: Site, password: str | None = None) -> Connection:
    """A connection that is yet to be opened: by paramiko, or by `ssh_command` if `[ssh]` has one."""
    address = Address.parse(address) if isinstance(address, str) else address
    # Both reach a shell through %h and %r in a ProxyCommand.
    if not re.fullmatch(r"\w[\w.:%-]*|::[\w:.]+", address.host) or re.search(
        r"^-|[\0-\x20'\"`$;&|<>(){}*?]", address.user or ""
    ):
        raise PermanentError("the SSH host or user name holds characters that are not allowed there")
    config_file, command = ssh_settings(site)
    if command:
        return _CommandConnection(address, [*command, *(["-F", config_file] if config_file else [])])
    from stork.protocols.ssh_paramiko import ParamikoConnection

    return ParamikoConnection(address, config_file, password)


def login_slot(host: str) -> threading.Semaphore:
    return _logins[host]


class Child(Channel):
    """A local program that talks over a socket: the user's `ssh`, or a ProxyCommand."""

    def __init__(self, arguments: list[str]) -> None:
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
        return self.socket.recv(limit)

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


class _CommandConnection(Connection):
    """Each channel is an `ssh` of its own; the user's ControlMaster makes them share one login."""

    def __init__(self, address: Address, command: list[str]) -> None:
        self._host = address.host
        self._command = [
            *command,
            *("-T", "-x", "-o", "ClearAllForwardings=yes", "-o", f"ConnectTimeout={CONNECT_SECONDS}"),
            *("-o", f"ServerAliveInterval={KEEPALIVE_SECONDS}"),
            *(("-l", address.user) if address.user else ()),
            *(("-p", str(address.port)) if address.port else ()),
        ]
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        pass

    def run(self, command: str, subsystem: bool = False) -> Channel:
        with self._lock:
            if self._closed:
                raise TransientError("the connection is closed")
            child = Child([*self._command, *(["-s"] if subsystem else []), "--", self._host, command])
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
