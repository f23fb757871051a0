"""What a backend supplies for each of its pools: the way there. A way that fails is a `TransferError`, and a
`PermanentError` if waiting will not mend it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from dagman._backends.pools.machine import Machine
from dagman._backends.worker.files.file_stream import Wire
from dagman._backends.worker.reports import LendingReport
from dagman.backend import Event
from dagman.common.transfer_errors import HostDown, TransferError


class Greeting(NamedTuple):
    machine: Machine
    own_name: str = ""  # what the machine calls itself, since one name can lead to several
    sleep_fault: str = ""  # the last words of its `sleep` command, if that has failed since the last login


class Power(NamedTuple):
    """The shell commands that wake a host and put it to sleep."""

    wake: str = ""  # runs on this machine
    sleep: str = ""  # runs there, if we woke it
    sleep_after: float = 600.0  # seconds for which nobody must have used it


#: What a link tells, from any thread: a greeting, then the pool's events and state, and in the end a fault.
News = Greeting | list[Event] | LendingReport | TransferError


class Link(Protocol):
    """One spell of contact with a pool, which takes the messages of `worker.protocol`. Only `finish` waits."""

    heard_at: float  # by the monotonic clock

    def send(self, data: bytes) -> None: ...

    def let_go(self) -> None:
        """Have the other end take all that was sent, and then leave."""

    def finish(self, deadline: float) -> None:
        """Wait for that, and close."""

    def close(self) -> None: ...


class Session(Protocol):
    """A stream to a part of the worker on the host."""

    wire: Wire

    def open_for_files(self) -> None:
        """Wait until `wire` leads to the host's `stage_server`."""

    def close(self) -> None:
        """From any thread. It ends every call that waits."""


class Endpoint(Protocol):
    """Where a pool is. Endpoints are equal if their settings are."""

    name: str
    folder: str  # the setting under which the pool's records lie
    lost_after: float  # seconds out of reach, after which its launches are given up
    power: Power
    session_word: str  # what users call a session, in messages

    def connect(self, own_name: str | None, stages: tuple[str, ...], tell: Callable[[News], None]) -> Link:
        """With `own_name`, that machine has launches of ours, and no other will do. It keeps only these stages."""

    def new_session(self, own_name: str) -> Session: ...

    def why_hopeless(self, fault: str, seconds: float) -> str:
        """The advice for a pool that has never answered, if this fault, after so long, shows that it never will."""


def out_of_resources(error: BaseException) -> HostDown:
    """For a thread, process or descriptor that this machine would not give us. That passes, so we try again."""
    return HostDown(f"this machine cannot start the connection now: {str(error) or 'no memory'}")
