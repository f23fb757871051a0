"""The manager's end of the files that link it to its allocations. See `worker.batch.allocation_files`."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dagman._backends.batch.submit_host import SubmitHost
from dagman._backends.worker.batch import allocation_files
from dagman._backends.worker.protocol import Encoder, Task, line


class FileLink:
    """What is still to be written to one allocation, and how far its reports have been read."""

    def __init__(self, manager: int, has_files: bool) -> None:
        self.offset = 0 if has_files else -1
        self.bytes_sent = 0
        self._manager = manager
        self._encoder = Encoder()
        self._messages: list[bytes] = []
        self._lines = 0
        self._unconfirmed = ""  # the lines that may not have been written

    @property
    def has_orders(self) -> bool:
        return bool(self._messages or self._unconfirmed)

    def say(self, kind: str, body: object = None) -> None:
        self._messages.append(line((kind, body)))

    def run(self, tasks: Sequence[Task], first_id: int) -> None:
        self.say("ids", first_id)
        self._messages.append(self._encoder.encode(tasks))

    def visit(self, is_final: bool) -> tuple[str, int, bool]:
        if self._messages:
            self._lines += 1
            messages = b",".join(message[:-1] for message in self._messages).decode()
            self._unconfirmed += f"[{self._manager},{self._lines},[{messages}]]\n"
            self.bytes_sent += len(messages)
            self._messages = []
        return "" if is_final else self._unconfirmed, self.offset, is_final

    def visited(self, text: str, has_failed: bool) -> list[Any]:
        """Take the answer to `visit`, and return the new messages."""
        if not has_failed:
            self._unconfirmed, self.offset = "", max(self.offset, 0)
        self.offset += len(text)
        return allocation_files.messages_in(text) if text else []


class Exchanged(NamedTuple):
    answers: Mapping[str, Sequence[Any]]
    error: str = ""  # why no file could be reached


class Exchanges:
    """One exchange at a time with all allocations, in a thread, since a file server or a login may hang."""

    def __init__(self, host: SubmitHost, wake: Callable[[], None]) -> None:
        self.is_busy = False
        self.ended_at = 0.0
        self.seconds = 0.0  # that the last one took
        self._host, self._wake = host, wake
        self._finish: Callable[[], None] | None = None

    def start(self, arguments: Sequence[object], done: Callable[[Exchanged], None]) -> None:
        """`done` is called by `collect`."""

        def work() -> None:
            began = time.monotonic()
            try:
                outcome = Exchanged(self._host.call_if_up(allocation_files.exchange, *arguments))
            except OSError as error:
                outcome = Exchanged({}, error.strerror or str(error) or "the connection was lost")
            except Exception as error:
                self._finish = partial(_raise, error)
                self._wake()
                return
            self.ended_at = time.monotonic()
            self.seconds, self._finish = self.ended_at - began, partial(done, outcome)
            self._wake()

        self.is_busy = True
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:  # no thread is to be had
            work()

    def collect(self) -> None:
        if finish := self._finish:
            self._finish, self.is_busy = None, False
            finish()


def _raise(error: Exception) -> None:
    raise error
