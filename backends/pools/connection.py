"""Keeping in touch with one host: one link after another, with pauses between them. In the backend's thread."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from dagman._backends.pools.link import Greeting, Link, News
from dagman._backends.worker.client.relay import ALIVE_SECONDS
from dagman._backends.worker.protocol import Encoder, Task, line
from dagman._backends.worker.reports import LendingReport
from dagman.backend import Event
from dagman.common.back_off import back_off, jittered
from dagman.common.transfer_errors import HostDown, PermanentError, TransferError
from dagman.common.units import spell_duration

SILENCE_SECONDS = 6 * ALIVE_SECONDS
_QUIET_TRIES = 3  # a busy host turns some connections away


def pause_after(tries: int, fault: Exception) -> float:
    if isinstance(fault, PermanentError):
        return 300.0  # refusals, many in a row, get a user banned
    return jittered(back_off(0.125, tries, 30.0))


class Listener(Protocol):
    def connect(self, tell: Callable[[News], None]) -> Link: ...

    def greeted(self, greeting: Greeting) -> None: ...

    def reported(self, events: list[Event]) -> None: ...

    def reported_lending(self, report: LendingReport) -> None: ...

    def lost(self) -> None:
        """The link has ended, or could not be made."""


class PoolConnection:
    def __init__(
        self, name: str, call_soon: Callable[[Callable[[], object]], None], listener: Listener
    ) -> None:
        self.is_up = False
        self.down_since = time.monotonic()
        self.fault = ""  # why the host is out of reach, once a try to connect has failed
        self.is_refused = False  # waiting will not mend the fault
        self.is_resting = False  # we have let go of the host, so that it can sleep
        self._name = name
        self._call_soon = call_soon
        self._listener = listener
        self._link: Link | None = None
        self._encoder = Encoder()  # a new one for each link
        self._connect_at = 0.0
        self._tries = 0  # since a pool last spoke

    @property
    def is_worth_a_notice(self) -> bool:
        return self.is_refused or self._tries >= _QUIET_TRIES

    def keep_up(self, now: float) -> float:
        """Connect if it is time to, and return when to be called again."""
        if self._link and now - self._link.heard_at > SILENCE_SECONDS:
            self._lose(HostDown(f"it has been silent for {spell_duration(SILENCE_SECONDS)}"))
        if not self._link and now >= self._connect_at:
            encoder = self._encoder = Encoder()
            self._link = self._listener.connect(
                lambda news: self._call_soon(partial(self._hear, encoder, news))
            )
        return math.inf if self._link else self._connect_at

    def start_over(self) -> None:
        """Drop the link, forget past faults, and connect at the next chance. Jobs run on meanwhile."""
        if self._link:
            self._link.close()
        if self.is_up:
            self.down_since = time.monotonic()
        self._link, self._tries, self._connect_at = None, 0, 0.0
        self.is_up, self.fault, self.is_refused, self.is_resting = False, "", False, False
        self._listener.lost()

    def rest(self) -> None:
        """Leave in good order, and stay away until `end_rest`."""
        self.let_go()
        self._link, self._connect_at, self.down_since = None, math.inf, time.monotonic()
        self.is_up, self.is_resting = False, True
        self._listener.lost()

    def end_rest(self) -> None:
        self.is_resting, self._tries, self._connect_at, self.down_since = False, 0, 0.0, time.monotonic()

    def connect_by(self, time_due: float) -> None:
        if not self.is_refused:
            self._connect_at = min(self._connect_at, time_due)

    def say(self, kind: str, body: object) -> None:
        """While the host is away, it goes unsaid."""
        if self.is_up and self._link:
            self._link.send(line((kind, body)))

    def run(self, tasks: list[Task]) -> None:
        assert self._link
        self._link.send(self._encoder.encode(tasks))

    def let_go(self) -> None:
        if self._link and self.is_up:
            self._link.let_go()
        elif self._link:
            self._link.close()

    def finish(self, deadline: float) -> None:
        """Wait until the host has taken our last messages."""
        if self._link and self.is_up:
            self._link.finish(deadline)

    def _hear(self, encoder: Encoder, news: News) -> None:
        if not self._link or encoder is not self._encoder:  # it is from a link that has been closed
            return
        if isinstance(news, list):
            self._tries = 0
            self._listener.reported(news)
        elif isinstance(news, LendingReport):
            self._listener.reported_lending(news)
        elif isinstance(news, Greeting):
            self.is_up, self.fault, self.is_refused = True, "", False
            self._listener.greeted(news)
        else:
            self._lose(news)

    def _lose(self, error: TransferError) -> None:
        assert self._link
        self._link.close()
        self._link, now = None, time.monotonic()
        self._tries += 1
        self._connect_at = now + pause_after(self._tries, error)
        self.is_refused = isinstance(error, PermanentError)
        if self.is_up and self._tries == 1:  # one drop is no fault yet
            self.down_since = now
        else:
            self.fault = f"cannot {'use' if self.is_refused else 'reach'} {self._name}: {error}"
        self.is_up = False
        self._listener.lost()
