"""The queue's limits, for the processes of one user and machine that move jobs' files without a scheduler.

Each limit is a row of slots, and each slot a lease, so that it is free again however its holder ends.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dagman.common.back_off import back_off
from stork.settings import StorkSettings
from stork.state import lease
from stork.state.files import names_in, own_temporary_folder, this_host
from stork.transfer.bandwidth import Bandwidth
from stork.urls import Url

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_RECOUNT_SECONDS = 0.25
_ALL = "all"


class MachineLimits:
    """The `Slots` of one transfer at a time."""

    def __init__(self, settings: StorkSettings) -> None:
        self._settings = settings
        self._bandwidth = Bandwidth()
        self._lock = threading.Lock()
        self._rows: list[tuple[str, int]] = []  # names and lengths
        self._held: list[list[lease.PipeLease]] = []  # for each stream
        self._share, self._counted_at = 1.0, 0.0
        self._folder: str | None = None
        with suppress(OSError):  # on a machine with nowhere to write, each job keeps the limits by itself
            self._folder = os.path.join(own_temporary_folder("/tmp"), f"limits-{this_host()}")

    @contextmanager
    def turn(self, source: Url, destination: Url) -> Iterator[None]:
        """Wait until the limits allow a transfer. All take their slots in one order, so none deadlock."""
        limits = self._settings
        hosts = sorted({url.host_key for url in (source, destination) if not url.is_local})
        rows = [
            (hashlib.blake2s(os.fsencode(host), digest_size=8).hexdigest(), limits.max_per_host)
            for host in hosts
        ]
        rows += [] if source.is_local else [("downloads", limits.max_downloads)]
        rows += [] if destination.is_local else [("uploads", limits.max_uploads)]
        self._rows = [row for row in (*rows, (_ALL, limits.max_transfers)) if row[1]]
        self._held = [first := list[lease.PipeLease]()]
        try:
            for row in self._rows:
                waits = 0
                while not self._take_slot(*row, first):
                    time.sleep(back_off(_FIRST_PAUSE, waits, _LONGEST_PAUSE))
                    waits += 1
            yield
        finally:
            while self._held:
                self.give_back()

    def take(self) -> bool:
        slots: list[lease.PipeLease] = []
        is_granted = all(self._take_slot(*row, slots) for row in self._rows)
        with self._lock:
            self._held.append(slots)
            if not is_granted:
                self._release_last()
        return is_granted

    def give_back(self) -> None:
        with self._lock:
            self._release_last()

    def spend(self, size: int) -> None:
        """Wait as long as these bytes take at this process's share of the bandwidth."""
        if not (size and self._settings.bandwidth):
            return
        if self._folder and time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at = time.monotonic()
            with suppress(OSError):
                row = os.path.join(self._folder, _ALL)
                holders = filter(None, (lease.holder(os.path.join(row, slot)) for slot in names_in(row)))
                self._share = 1 / len({holder.pid for holder in holders} | {os.getpid()})
        self._bandwidth.spend(size, max(1, int(self._settings.bandwidth * self._share)), lambda: False)

    def _release_last(self) -> None:
        for slot in self._held.pop():
            with suppress(OSError):
                slot.release()

    def _take_slot(self, name: str, length: int, slots: list[lease.PipeLease]) -> bool:
        if not self._folder:
            return True
        try:
            for number in range(length):
                os.makedirs(folder := os.path.join(self._folder, name, str(number)), 0o700, exist_ok=True)
                if slot := lease.acquire(folder):
                    slots.append(slot)
                    return True
        except OSError:  # a full /tmp must not fail the job
            return True
        return False
