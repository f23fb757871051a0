"""Telling the manager why the jobs in a pool's queue do not start, where that is not the pool's own size."""

from __future__ import annotations

import time
from typing import Callable, Mapping

from ..protocol import Task
from ..reports import Report, WaitingReport

ROOM_IS_TAKEN = "other runs have the room"  # begins the reason that the machine's account gives


class WaitingReasons:
    def __init__(self, waiting: Mapping[str, Task], report: Callable[[Report], None]) -> None:
        self._waiting = waiting
        self._report = report
        self._told: dict[str, str] = {}

    def tell(self, reason: str) -> None:
        """Give this reason to each waiting job that does not have it yet. An empty one takes the last back."""
        if not (reason or self._told):
            return
        tags = [tag for tag, task in self._waiting.items() if task.shape.universe == "vanilla"]
        for tag in tags:
            if self._told.get(tag, "") != reason:
                self._report(WaitingReport(time.time(), tag, reason))
        self._told = dict.fromkeys(tags, reason) if reason else {}

    def take_back(self, tag: str) -> None:
        if self._told.pop(tag, None):
            self._report(WaitingReport(time.time(), tag, ""))

    def tell_afresh(self) -> None:
        """A new client may have missed some."""
        self._told = dict.fromkeys(self._told, "unknown")
