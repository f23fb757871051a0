"""Sites, which are the settings that requests were made with, and the connections of each."""

import json

from dagman.common.site import Site
from stork.scheduler.transaction import Transaction
from stork.transfer.driver_cache import DriverCache
from stork.transfer.options import CopyOptions


class Sites:
    """For the scheduler's main thread."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._caches: dict[str, DriverCache] = {}  # by text: a failed transaction gives its numbers up again
        self._stall_seconds = CopyOptions().stall_seconds

    def number_of(self, tables: Site) -> int:
        text = json.dumps(tables, sort_keys=True)
        self._transaction.run("INSERT OR IGNORE INTO sites (tables) VALUES (?)", text)
        return int(self._transaction.value("SELECT id FROM sites WHERE tables = ?", text))

    def tables(self, site: int) -> Site:
        return dict(json.loads(self._text(site)))

    def of(self, site: int) -> DriverCache:
        if (text := self._text(site)) not in self._caches:
            self._caches[text] = DriverCache(json.loads(text))
            self._caches[text].stall_seconds = self._stall_seconds
        return self._caches[text]

    def limit_silence(self, seconds: float) -> None:
        self._stall_seconds = seconds
        for drivers in self._caches.values():
            drivers.stall_seconds = seconds

    def close(self) -> None:
        for drivers in self._caches.values():
            drivers.close()

    def _text(self, site: int) -> str:
        return str(self._transaction.value("SELECT tables FROM sites WHERE id = ?", site))
