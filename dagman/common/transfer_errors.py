"""Why a transfer or a login did not happen, classed by what would help. No message holds a secret."""

from typing import Protocol

from dagman.common.problems import DagmanError, printable


class RemoteEnd(Protocol):
    """A URL, whose text holds no secret."""

    @property
    def host_key(self) -> str: ...


class TransferError(DagmanError):
    """The base of the classes below. Its text is one printable line: `URL: reason`."""

    def __init__(self, reason: str, url: RemoteEnd | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.url = url  # the end at fault, where one is

    def __str__(self) -> str:
        return printable(f"{self.url}: {self.reason}" if self.url else self.reason)


class PermanentError(TransferError):
    """Waiting will not help: a refused login, a bad certificate, a checksum that is not the user's."""


class NotFound(PermanentError):
    """The server answered, and has no such file or folder."""

    def __init__(self, reason: str = "no such file or folder", url: RemoteEnd | None = None) -> None:
        super().__init__(reason, url)


class NothingMatches(NotFound):
    """A folder was listed, and no file in it fits the pattern."""


class TransientError(TransferError):
    """Worth another attempt, but not before `retry_after` seconds if the server named a time."""

    def __init__(self, reason: str, url: RemoteEnd | None = None, retry_after: float | None = None) -> None:
        super().__init__(reason, url)
        self.retry_after = retry_after


class HostDown(TransientError):
    """No connection could be opened to `url.host_key`, so its other transfers would fail too."""


class NoThread(TransientError):
    """This process may not start another thread."""

    def __init__(self) -> None:
        super().__init__("no thread can be started: see ulimit -u and ulimit -v, and end some processes")


class NoSpace(TransferError):
    """The destination's disk or quota is full. What has arrived is kept for the next attempt."""


class Cancelled(TransferError):
    """`FileCopy.cancel` was called. What has arrived is kept until `discard`."""


def reason_of(error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return reason[0].lower() + reason[1:] if reason[1:2].islower() else reason
