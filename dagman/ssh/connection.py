"""What an SSH connection and its channels promise, whoever carries them."""

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from dagman.common.transfer_errors import HostDown, PermanentError, TransferError

CONNECT_SECONDS = KEEPALIVE_SECONDS = 30
ERROR_TAIL = 8 << 10

# What OpenSSH's client says when waiting will not help, each with our words for it.
_REFUSALS = {
    r"Permission denied \(|Too many authentication failures": (
        "login refused: {}. Check that ssh logs in there without asking for anything."
    ),
    "Host key verification failed": "{}. Log in once with ssh, which says what is wrong with the host key.",
    "[Bb]ad configuration|Can't open user config|Bad owner or permissions|Unable to negotiate|jumphost loop"
    "|subsystem request failed": "{}",
}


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


class SshChannel(ABC):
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
        """Why the channel ended before its program said anything. Where the user's `ssh` carries the
        connection, this is where a failure to connect or log in shows."""
        self.exit_status()
        return failure_from(self.error_text())

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]  # type: ignore[arg-type]


class SshConnection(ABC):
    @abstractmethod
    def open(self) -> None:
        """Connect, check the host key and log in."""

    @abstractmethod
    def run(self, command: str, subsystem: bool = False) -> SshChannel:
        """Start a line in the user's shell there. sshd allows ten channels at once by default."""

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """End it and its channels, from any thread, even while it is opening."""


def failure_from(error_text: str) -> TransferError:
    """Classify what `ssh` or a ProxyCommand wrote before it ended."""
    lines = [line.strip() for line in error_text.splitlines() if line.strip()]
    for pattern, wording in _REFUSALS.items():
        for line in lines:
            if re.search(pattern, line):
                return PermanentError(wording.format(line.rstrip(".")))
    return HostDown(lines[-1] if lines else "the server closed the connection")
