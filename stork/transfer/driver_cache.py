"""Connections that are kept for the next transfer, and the watchdog over those in use."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from dagman.common.site import Site
from dagman.common.transfer_errors import (
    Cancelled,
    HostDown,
    NotFound,
    NoThread,
    TransferError,
    TransientError,
)
from stork.protocols import new_driver
from stork.protocols.driver import ProtocolDriver
from stork.transfer.options import CopyOptions
from stork.transfer.whole_seconds import SeenTimes
from stork.urls import Url

_IDLE_SECONDS = 60  # after which a firewall may have forgotten the connection
_FRESH_SECONDS = 0.05  # within which it is not worth asking whether it is still open
_WATCH_SECONDS = 0.1

_Server = tuple[str, str, int | None, str]

_is_unwanted: ContextVar[Callable[[], bool]] = ContextVar("is_unwanted", default=lambda: False)


@contextmanager
def cancelling_when(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """Have this thread's listings and deletions raise Cancelled soon after the condition comes true."""
    before = _is_unwanted.set(is_unwanted)
    try:
        yield
    finally:
        _is_unwanted.reset(before)


class DriverCache:
    """Thread-safe. It sets no limit: it holds as many connections as were lately in use at once."""

    def __init__(self, site: Site | None = None, seen_times: SeenTimes | None = None) -> None:
        self.seen_times = seen_times or SeenTimes()
        self.stall_seconds = CopyOptions().stall_seconds  # for work without options: listing and deleting
        self._site = site or {}
        self._lock = threading.Lock()
        self._idle: dict[_Server, list[tuple[ProtocolDriver, float]]] = {}
        self._loans: set[BorrowedDrivers] = set()
        self._closed = threading.Event()
        self._has_watchdog = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every connection. Calls in progress fail with a TransientError."""
        self._closed.set()
        for loan in self._loans.copy():
            loan.end(TransientError("the transfers were stopped"))
        self._close_idle(before=float("inf"))

    def _watch(self, loan: "BorrowedDrivers") -> None:
        if not self._has_watchdog:
            with self._lock:
                if not self._has_watchdog:
                    try:
                        threading.Thread(target=self._watch_loans, name="stork watchdog", daemon=True).start()
                    except RuntimeError:
                        raise NoThread from None
                    self._has_watchdog = True
        self._loans.add(loan)

    def _take(self, url: Url) -> ProtocolDriver:
        while True:
            with self._lock:
                if not (idle := self._idle.get(_server(url))):
                    break
                driver, since = idle.pop()
            if time.monotonic() - since < _FRESH_SECONDS or driver.is_alive():
                return driver
            driver.close()
        return new_driver(url, self._site)

    def _keep(self, url: Url, driver: ProtocolDriver) -> None:
        driver.silent_until = 0
        with self._lock:
            if not self._closed.is_set():
                self._idle.setdefault(_server(url), []).append((driver, time.monotonic()))
                return
        driver.close()

    def _close_idle(self, before: float) -> None:
        with self._lock:
            old = [driver for idle in self._idle.values() for driver, since in idle if since < before]
            if old:
                kept = {key: [one for one in idle if one[1] >= before] for key, idle in self._idle.items()}
                self._idle = {key: idle for key, idle in kept.items() if idle}
        for driver in old:
            driver.close()

    def _watch_loans(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            now = time.monotonic()
            for loan in self._loans.copy():
                loan.inspect(now)
            self._close_idle(before=now - _IDLE_SECONDS)


class BorrowedDrivers:
    """Drivers on loan for one piece of work, under the watchdog. On leaving its `with` block they go back
    to the cache, or are closed if the work failed."""

    def __init__(self, drivers: DriverCache, options: CopyOptions | None = None) -> None:
        self._drivers = drivers
        self._options = options or CopyOptions(
            stall_seconds=drivers.stall_seconds,
            trickle_seconds=max(CopyOptions().trickle_seconds, drivers.stall_seconds),
        )
        self._is_unwanted = _is_unwanted.get()
        self._lock = threading.Lock()
        self._ends: list[End] = []
        self.interruption: TransferError | None = None  # why it was ended from outside
        self.paused = False  # while the caller, not a server, is taking the time
        self._traffic = self._traffic_at_mark = 0
        self._silent = self._since_mark = 0.0

    def __enter__(self) -> Self:
        self._began = self._inspected = time.monotonic()
        self._drivers._watch(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._drivers._loans.discard(self)
        with self._lock:
            ends, self._ends = self._ends, []
        is_sound = error is None or (isinstance(error, NotFound) and len(ends) == 1)
        for end in ends:
            if is_sound and self.interruption is None:
                self._drivers._keep(end.url, end.driver)
            else:
                end.driver.close()
        if self.interruption and isinstance(error, Exception):
            raise self.interruption from None

    def borrow(self, url: Url) -> "End":
        self.paused = True  # a driver's first import can take seconds, from a busy NFS home
        try:
            end = End(url, self._drivers._take(url))
        except TransferError as error:
            error.url = error.url or url
            raise
        finally:
            self.paused = False
        with self._lock:
            self._ends.append(end)
        self._cancel_if_unwanted()
        if self.interruption:
            raise self.interruption
        return end

    def renew(self, end: "End") -> None:
        """Swap a driver that was left in the middle of a read for another."""
        with self._lock:
            used, end.driver = end.driver, new_driver(end.url, self._drivers._site)
        used.close()

    def end(self, interruption: TransferError) -> None:
        """Make the work fail with `interruption`, from any thread."""
        with self._lock:
            self.interruption = self.interruption or interruption
            for end in self._ends:
                end.driver.interrupt()

    def inspect(self, now: float) -> None:
        # A long gap since the last look means that this process was stopped or starved, not that a server was silent.
        passed, self._inspected = min(now - self._inspected, 5 * _WATCH_SECONDS), now
        options, ends = self._options, self._ends
        traffic = sum(end.driver.traffic for end in ends)
        if traffic != self._traffic:
            self._traffic, self._silent = traffic, 0
        elif self.paused or any(now < end.driver.silent_until for end in ends):
            passed = 0
        else:
            self._silent += passed
        if traffic - self._traffic_at_mark >= options.trickle_bytes:
            self._traffic_at_mark, self._since_mark = traffic, 0
        elif not self.paused:
            self._since_mark += passed

        self._cancel_if_unwanted()
        if self.interruption:
            self.end(self.interruption)  # again, for a connection that was opened since
        elif self._silent > options.stall_seconds:
            self._give_up(f"no answer for {options.stall_seconds:g} s")
        elif self._since_mark > options.trickle_seconds:
            self._give_up(f"under {options.trickle_bytes} bytes moved in {options.trickle_seconds:g} s")
        elif options.restart_in and now - self._began > options.restart_in:
            self.end(TransientError(f"not finished within restart_in, {options.restart_in:g} s"))

    def _cancel_if_unwanted(self) -> None:
        if self._is_unwanted():
            self.end(Cancelled("removed"))

    def _give_up(self, reason: str) -> None:
        waited_for = max(self._ends, key=lambda end: end.depth, default=None)
        kind = HostDown if waited_for and waited_for.driver.connecting else TransientError
        self.end(kind(reason, waited_for.url if waited_for else None))


class End:
    """One end of a transfer. `with end as driver` classes what goes wrong inside, and names this end."""

    def __init__(self, url: Url, driver: ProtocolDriver) -> None:
        self.url = url
        self.driver = driver
        self.depth = 0  # of `with` blocks; the watchdog blames the first of the deepest

    def __enter__(self) -> ProtocolDriver:
        self.depth += 1
        return self.driver

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.depth -= 1
        if error is None:
            return
        if isinstance(error, TransferError):
            error.url = error.url or self.url
        elif isinstance(error, Exception) and (explained := self.driver.explain(error)):
            if self.driver.connecting and type(explained) is TransientError:
                explained = HostDown(f"cannot connect: {explained.reason}")
            explained.url = self.url
            raise explained from None  # a library's own text may hold a secret


def _server(url: Url) -> _Server:
    return url.scheme, url.host, url.port, url.login
