"""One copy's wait for its source to settle. `whole_seconds` says what that is."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from dagman.common.transfer_errors import NotFound, TransferError
from stork.protocols.driver import Info
from stork.transfer.driver_cache import BorrowedDrivers, End
from stork.transfer.whole_seconds import SeenTimes
from stork.urls import Url


class Settling:
    """While it waits, it looks at the sources that `upcoming` gives, so that those need no wait of their own."""

    def __init__(
        self, seen: SeenTimes, loan: BorrowedDrivers, source: End, upcoming: Callable[[], Iterable[Url]]
    ) -> None:
        self._seen, self._loan, self._source, self._upcoming = seen, loan, source, upcoming

    def ends_at(self, info: Info) -> float:
        """By the monotonic clock."""
        return self._seen.note(self._source.driver, self._source.url, info)

    def wait(self, info: Info) -> None:
        if self._seconds_left(info):
            self._look_ahead(info)
        if seconds := self._seconds_left(info):
            self._loan.paused = True
            time.sleep(seconds)
            self._loan.paused = False

    def wait_if_shared(self, info: Info) -> bool:
        """Not if each of many files would have a wait of its own. Returns whether the source has settled."""
        if self._source.driver.can_wait_for(self._source.url):
            self.wait(info)
        return not self._seconds_left(info)

    def _seconds_left(self, info: Info) -> float:
        return max(self.ends_at(info) - time.monotonic(), 0)

    def _look_ahead(self, awaited: Info) -> None:
        for url in self._upcoming():
            if _connection_of(url) != _connection_of(
                self._source.url
            ) or not self._source.driver.can_wait_for(url):
                continue
            try:
                with suppress(NotFound), self._source as driver:
                    self._seen.note(driver, url, driver.stat(url))
            except TransferError:  # its own transfer will report it
                if self._loan.interruption:
                    raise
                self._loan.renew(self._source)
                return
            if not self._seconds_left(awaited):
                return


def _connection_of(url: Url) -> tuple[object, ...]:
    return url.scheme, url.host_key, url.login, url.archive
