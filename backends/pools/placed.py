"""A launch that has been given to a host, and whom the host tells about it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dagman._backends.base.launches import LaunchEntry, LaunchTable
from dagman._backends.worker.pool.packing import NOTHING, Amount, minus, plus
from dagman.backend import Ended, Event, Launch
from dagman.job import Job


class Owner(Protocol):
    def emit(self, *events: Event) -> None: ...

    def call_soon(self, call: Callable[[], object]) -> None: ...

    def emit_when_synced(self, ended: Ended, job: Job) -> None: ...

    def host_changed(self, unsent: list[Launch]) -> None:
        """It has come or gone, and gives these launches back."""

    def ad_changed(self) -> None:
        """A lent host has told its state anew."""


@dataclass(eq=False, slots=True)
class Placed(LaunchEntry):
    need: Amount
    travels: bool  # whether its files are staged
    placed_at: float
    is_sent: bool = False  # the pool may have it
    is_reported: bool = False  # the pool is done with it, though its files may still be there
    is_given_up: bool = False
    started_at: float = 0.0
    recall: str = ""  # "cancel" or "withdraw", to be said again to each new link
    recalled_at: float = 0.0


class PoolLaunches(LaunchTable[Placed]):
    """The launches of one pool, and the room that they take there."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__(emit)
        self.used = NOTHING
        self.unstarted: dict[str, Placed] = {}

    def add(self, entry: Placed) -> None:
        self.live[entry.tag] = self.unstarted[entry.tag] = entry
        self.used = plus(self.used, entry.need)

    def note_started(self, placed: Placed, at: float) -> bool:
        """False if that was known."""
        if placed.started_at:
            return False
        placed.started_at, placed.waiting = at, None
        del self.unstarted[placed.tag]
        return True

    def release(self, placed: Placed) -> None:
        """The pool is done with it."""
        if not placed.is_reported:
            placed.is_reported = True
            self.unstarted.pop(placed.tag, None)
            self.used = minus(self.used, placed.need)


def deadline_words(since: float, seconds: float) -> str:
    """For a message about a wait that began then, by the monotonic clock, and may last so long."""
    left = seconds - (time.monotonic() - since)
    return time.strftime(", or until %b %d %H:%M", time.localtime(time.time() + left)) if left < 1e9 else ""
