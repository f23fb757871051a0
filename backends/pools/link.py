"""The connection to a host's pool, from its login to its loss. No method but `finish` waits."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from dagman._backends.ssh.session import SshSession, out_of_resources
from dagman._backends.worker.files.staging import Broken
from dagman._backends.worker.protocol import Encoder
from dagman._backends.worker.reports import Report, from_message
from stork.errors import HostDown, TransferError

# What a link tells, from its own thread: the host's facts once, then reports, and in the end a fault.
News = dict[str, Any] | list[Report] | TransferError


class Link:
    def __init__(
        self, session: SshSession, stages: tuple[str, ...], tell: Callable[["Link", News], None]
    ) -> None:
        self.encoder = Encoder()
        self.heard_at = time.monotonic()
        self._session = session
        self._tell = tell
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[stages], daemon=True)
        try:
            self._reader.start()
        except RuntimeError as error:
            tell(self, out_of_resources(error))

    def send(self, data: bytes) -> None:
        self._unsent.put(data)

    def let_go(self) -> None:
        """Have the other end take all that was sent, and then leave."""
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
            session.wire.say(*stages)  # it drops every other
            session.wire.hear()  # the relay's hello
            threading.Thread(target=self._write, daemon=True).start()
            self._tell(self, facts)
            while True:
                messages = session.wire.hear_many()
                self.heard_at = time.monotonic()
                self._tell(self, [from_message(message) for message in messages if message != ["alive"]])
        except TransferError as error:
            self._tell(self, error)
        except (RuntimeError, OSError, MemoryError) as error:
            self._tell(self, out_of_resources(error))
        except Broken:
            self._tell(self, HostDown(session.last_words() or "the connection was lost"))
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
