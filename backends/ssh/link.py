"""An SSH host as the endpoint of a pool, and the login that links us to that pool."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from dagman._backends.base.tasks import event_of
from dagman._backends.pools.link import Greeting, News, out_of_resources
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import Target
from dagman._backends.worker.files.file_stream import StreamEnded
from dagman._backends.worker.reports import LendingReport, from_message
from dagman.backend import Context
from dagman.common.transfer_errors import HostDown, TransferError

UNKNOWN_NAME_SECONDS = 10.0  # for which a name that has never been resolved is tried
_UNKNOWN_NAME = re.compile(
    r"resolve host|name resolution|Name or service|nodename nor|No address associated", re.I
)
_SKEW_SECONDS = 2.0  # a host's clock that differs by less is taken to be right


class SshEndpoint:
    session_word = "login"

    def __init__(self, target: Target, context: Context) -> None:
        self.name, self.folder, self.lost_after = target.name, target.folder, target.lost_after
        self.power = target.power
        self._target, self._context = target, context

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SshEndpoint) and other._target == self._target

    def connect(
        self, own_name: str | None, stages: tuple[str, ...], tell: Callable[[News], None]
    ) -> "SshLink":
        return SshLink(self.new_session(own_name), stages, tell)

    def new_session(self, own_name: str | None) -> SshSession:
        return SshSession(self._target, self._context, own_name)

    def why_hopeless(self, fault: str, seconds: float) -> str:
        is_unknown = seconds >= UNKNOWN_NAME_SECONDS and _UNKNOWN_NAME.search(fault)
        return "Check the host's name in dagman.toml." if is_unknown else ""


class SshLink:
    def __init__(self, session: SshSession, stages: tuple[str, ...], tell: Callable[[News], None]) -> None:
        self.heard_at = time.monotonic()
        self._session = session
        self._tell = tell
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[stages], daemon=True)
        try:
            self._reader.start()
        except RuntimeError as error:
            tell(out_of_resources(error))

    def send(self, data: bytes) -> None:
        self._unsent.put(data)

    def let_go(self) -> None:
        self._unsent.put(None)

    def finish(self, deadline: float) -> None:
        self._reader.join(max(0, deadline - time.monotonic()))
        self.close()

    def close(self) -> None:
        self.let_go()
        self._session.close()

    def _read(self, stages: tuple[str, ...]) -> None:
        session = self._session
        try:
            facts = session.open("pool")
            skew = time.time() - facts["time"]
            session.wire.say(*stages)  # it drops every other
            session.wire.hear()  # the relay's hello
            threading.Thread(target=self._write, daemon=True).start()
            self._tell(Greeting(session.machine(facts), facts["survey"]["name"], facts["sleep_fault"]))
            while True:
                reports = [from_message(each) for each in session.wire.hear_many() if each != ["alive"]]
                self.heard_at = time.monotonic()
                if abs(skew) > _SKEW_SECONDS:
                    reports = [report._replace(time=report.time + skew) for report in reports]
                self._tell([event_of(report) for report in reports if not isinstance(report, LendingReport)])
                for report in reports:
                    if isinstance(report, LendingReport):
                        self._tell(report)
        except TransferError as error:
            self._tell(error)
        except (RuntimeError, OSError, MemoryError) as error:
            self._tell(out_of_resources(error))
        except StreamEnded:
            self._tell(HostDown(session.last_words() or "the connection was lost"))
        finally:
            self.close()

    def _write(self) -> None:
        channel = self._session.channel
        with suppress(OSError, EOFError):  # the reader finds out too
            parts: list[bytes | None] = []
            while None not in parts:
                parts = [self._unsent.get()]
                parts += [self._unsent.get() for _ in range(self._unsent.qsize())]
                channel.sendall(b"".join(filter(None, parts)))
            channel.close_input()
