"""The table of a backend's launches, from their arrival until the journal has their last event."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dagman.backend import Ended, Event, Interrupted, Launch, Notice, Refused, Stopped, Waiting

LastEvent = Ended | Stopped | Interrupted | Refused

_NOTICE_SECONDS = 3600  # before the same notice is given again


@dataclass(eq=False, slots=True)
class LaunchEntry:
    """What every backend knows of a launch. A subclass adds the rest."""

    launch: Launch
    #: The `Waiting` event that the manager was told last. Set it to None with `Started`, which takes that back.
    waiting: Waiting | None = field(default=None, kw_only=True)

    @property
    def tag(self) -> str:
        return self.launch.tag


Entry = TypeVar("Entry", bound=LaunchEntry)


class LaunchTable(Generic[Entry]):
    """It keeps the contract's rules: one last event for each launch, nothing after it, and no news told twice."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self.emit = emit
        self.live: dict[str, Entry] = {}
        self.concluded: dict[str, Entry] = {}  # until the journal has their last event
        self._noticed_at: dict[str, float] = {}

    def add(self, entry: Entry) -> None:
        self.live[entry.tag] = entry

    def named(self, tags: Iterable[str]) -> list[Entry]:
        """The live launches among these, each once."""
        return [self.live[tag] for tag in dict.fromkeys(tags) if tag in self.live]

    def tell_waiting(self, entry: Entry, reason: str, backend_id: str = "", **flags: bool) -> None:
        """Say why a launch does not get on, if that is news. `flags` holds the further fields of `Waiting`."""
        event, told = Waiting(time.time(), entry.tag, reason, backend_id, **flags), entry.waiting
        is_news = event[1:] != told[1:] if told else bool(reason)
        if is_news and entry.tag in self.live:
            entry.waiting = event if reason else None
            self.emit(event)

    def notice(self, text: str) -> None:
        now = time.monotonic()
        if text not in self._noticed_at or now - self._noticed_at[text] > _NOTICE_SECONDS:
            self._noticed_at[text] = now
            self.emit(Notice(time.time(), text))

    def conclude(self, last: LastEvent) -> None:
        self.concluded[last.tag] = self.live.pop(last.tag)
        self.emit(last)

    def journalled(self, events: Iterable[Event]) -> list[Entry]:
        """Drop and return the launches that these events ended. No later manager will ask for their records."""
        tags = [event.tag for event in events if isinstance(event, LastEvent)]
        return [self.concluded.pop(tag) for tag in tags if tag in self.concluded]
