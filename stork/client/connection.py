"""One process's access to a queue: it posts orders, reads, listens, and sees that a scheduler runs."""

import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from dagman.common.lease import Holder
from dagman.common.site import Site
from stork import access
from stork.requests import Request
from stork.state import database, inbox, lease, reports
from stork.state.database import Connection, Row
from stork.state.files import open_private
from stork.state.folder import FORMAT, QueueError, QueueFolder, SchedulerCannotRun
from stork.state.wakeup import WakeupPipe

if TYPE_CHECKING:
    from subprocess import Popen

T = TypeVar("T")

POLL_SECONDS = 0.25  # for news that no wake-up brings: a scheduler that has died, or is on another machine
_LOG_LIMIT = 2**20
_UNWRITABLE_SECONDS = 30  # how long a client waits in silence for a scheduler whose disk is full
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS)
_MOST_CRASHES = 3
_UPGRADE_SECONDS = 15


class QueueClient:
    """Making one touches nothing. `settings` are the stated fields of `Settings`."""

    def __init__(
        self, queue: str, site: Mapping[str, Any], settings: dict[str, Any], working_folder: str
    ) -> None:
        self.folder = QueueFolder(queue)
        self._site, self._settings, self._working_folder = site, settings, working_folder
        self._lock = threading.Lock()
        self._wakeup: WakeupPipe | None = None
        self._child: Popen[bytes] | None = None
        self._crashes = 0
        self._needs_upgrade_since: float | None = None  # when we posted what an older scheduler cannot read
        self._unwritable_since: float | None = None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise QueueError(f"cannot use the queue {self.folder.path}: {error.strerror}") from None

    def check(self) -> None:
        """Raises QueueError for a queue that this version must leave alone."""
        with self.explaining():
            self.folder.header()

    def listen(self) -> WakeupPipe:
        """A pipe that the scheduler writes to after each commit. It stays a little longer while one is open."""
        with self._lock, self.explaining():
            if self._wakeup is None:
                self.folder.create()
                self._wakeup = WakeupPipe(self.folder.listeners)
            return self._wakeup

    def close(self) -> None:
        with self._lock:
            pipe, self._wakeup = self._wakeup, None
        if pipe:
            pipe.close()
            self.scheduler(wake=True)

    def submit(
        self, batches: dict[str, list[Request]], owner: str = "", run: str = "", missing: Sequence[str] = ()
    ) -> str:
        """Post requests by key. A key that the queue knows already adds nothing. The keys of one program
        or run share their part before a slash. Requests whose source is among `missing` fail untried."""
        stored = {key: [request.stored() for request in requests] for key, requests in batches.items()}
        format = max((request.format for requests in batches.values() for request in requests), default=1)
        details = {"batches": stored, "owner": owner, "run": run, "missing": missing}
        return self.post("submit", format, **details, **self._circumstances())

    def retry(self, ids: list[int]) -> str:
        return self.post("retry", 1, ids=ids, **self._circumstances())

    def configure(self) -> str:
        return self.post("configure", 1, **self._circumstances())

    def tables(self) -> Site:
        return access.tables_of(self._site, self._working_folder)

    def _circumstances(self) -> dict[str, object]:
        return {"settings": self._settings, "site": self.tables(), "credentials": access.credentials()}

    def post(self, action: str, format: int = 1, /, **details: object) -> str:
        self.listen()
        with self.explaining():
            path = inbox.post(self.folder, {"action": action, **details}, format)
            if 0 < self.folder.format() < format:
                self._needs_upgrade_since = self._needs_upgrade_since or time.monotonic()
        self.scheduler(wake=True)
        return path

    def await_orders(self, paths: Sequence[str]) -> None:
        for path in paths:
            while inbox.is_pending(path):
                self.ensure_scheduler()
                self.listen().wait(POLL_SECONDS)

    def pending_orders(self) -> list[str]:
        with self.explaining():
            return inbox.pending(self.folder)

    def scheduler(self, *, wake: bool = False) -> Holder | None:
        with self.explaining():
            return lease.holder(self.folder.leases, wake=wake)

    def ensure_scheduler(self) -> None:
        """Start a scheduler unless one lives. Raises SchedulerCannotRun if the last that we started gave
        up, or the one that lives has long been unable to write."""
        if holder := self.scheduler():
            self._check_writable()
            self._check_version(holder)
            return
        with self._lock, self.explaining():
            child = self._child
            if child and child.poll() is None:
                return
            self._child = None
            if child and (cause := self._why_it_failed(child.returncode)):
                raise self._cannot_run(cause)
            self._needs_upgrade_since = self._needs_upgrade_since and time.monotonic()
            self._child = self._spawn()

    def _why_it_failed(self, code: int) -> str | None:
        """None for a scheduler that left in good order or was killed, which the next one makes good."""
        if code > 0:
            words = self._last_words()
            if any(sign in words for sign in ("No module named", "ImportError")):
                words += ". The installation of dagman has changed or is incomplete: install it again"
            return f"{words} (see {self.folder.log})"
        self._crashes = self._crashes + 1 if -code in _CRASHES else 0
        if self._crashes >= _MOST_CRASHES:
            return f"it crashed {self._crashes} times in a row, with {signal.Signals(-code).name}"
        return None

    def _check_writable(self) -> None:
        if not os.path.exists(self.folder.unwritable):
            self._unwritable_since = None
        elif self._unwritable_since is None:
            self._unwritable_since = time.monotonic()
        elif time.monotonic() - self._unwritable_since > _UNWRITABLE_SECONDS:
            raise QueueError(
                f"{self.folder.database} cannot be written: its disk is full or failing. "
                "The requests are kept, and go on by themselves once there is room."
            )

    def _check_version(self, holder: Holder) -> None:
        """A scheduler of this version upgrades the database as it starts."""
        if self._needs_upgrade_since and self.folder.format() == FORMAT:
            self._needs_upgrade_since = None
        elif self._needs_upgrade_since and time.monotonic() - self._needs_upgrade_since > _UPGRADE_SECONDS:
            raise self._cannot_run(
                f'one from before the upgrade is in the way. End it with "kill {holder.pid}" on {holder.host}, '
                "which loses nothing"
            )

    def _cannot_run(self, cause: str) -> SchedulerCannotRun:
        command = f"stork status --queue {shlex.quote(self.folder.path)}"
        return SchedulerCannotRun(
            f'the scheduler cannot run: {cause}. Then "{command}" sets its requests going.'
        )

    def await_exit(self, seconds: float) -> None:
        """Give a scheduler that we started the time to end, as it does once idle and alone."""
        deadline = time.monotonic() + seconds
        while self._child and self._child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def _spawn(self) -> "Popen[bytes]":
        import subprocess

        if not os.path.isdir(self.folder.path):
            raise QueueError(f"the queue {self.folder.path} has been deleted, with its requests")
        self.folder.create()
        with open(self.folder.log, "ab", opener=open_private) as log:
            if log.tell() > _LOG_LIMIT:
                log.truncate(0)
            try:
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "stork.scheduler", self.folder.path],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._working_folder if os.path.isdir(self._working_folder) else "/",
                    env=access.scheduler_environment(),
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise self._cannot_run(f"{sys.executable} is gone: install dagman again") from None
            except OSError as error:
                cause = f"no process can be started: {error.strerror}. See ulimit -u, and end some others"
                raise self._cannot_run(cause) from None
        with suppress(RuntimeError):  # with no thread to spare, it is a zombie until `ensure_scheduler` looks
            threading.Thread(target=child.wait, daemon=True).start()
        return child

    def _last_words(self) -> str:
        with open(self.folder.log, encoding="utf-8", errors="replace") as log:
            return log.read().strip().rpartition("\n")[2]

    def read(self, query: Callable[[Connection], T]) -> T | None:
        """Run a short query on one committed state. None if the queue has no database yet."""
        pause = 0.0005
        while True:
            try:
                with self.explaining():
                    return database.read(self.folder, query)
            except database.Torn:
                if pause > 0.01:
                    self.ensure_scheduler()  # only a scheduler may undo the commit of one that was killed
                time.sleep(pause)
                pause = min(pause * 1.5, 0.02)

    def rows(self, column: str, wanted: Sequence[object]) -> list[Row]:
        found: list[Row] = []
        for start in range(0, len(wanted), reports.PAGE):
            found += self.read(_among(column, wanted[start : start + reports.PAGE])) or []
        return found

    def scan(self, column: str, after: int, condition: str = "true") -> Iterator[Row]:
        """The requests whose `column`, which no two share, is greater than `after`, a page at a time."""
        where = f"{column} > ? AND {condition} ORDER BY {column} LIMIT {reports.PAGE}"
        while page := self.read(_select(where, after)):
            yield from page
            after = page[-1][column]

    def last_change(self) -> int:
        query = "SELECT max(changed) FROM requests"
        return self.read(lambda connection: connection.execute(query).fetchone()[0]) or 0

    def live(self) -> reports.Live:
        return reports.read_live(self.folder) if self.scheduler() else {}


def _among(column: str, wanted: Sequence[object]) -> Callable[[Connection], list[Row]]:
    return lambda connection: reports.among(connection, column, wanted)


def _select(where: str, *arguments: object) -> Callable[[Connection], list[Row]]:
    return lambda connection: reports.select(connection, where, arguments)


class Watch:
    """Follows some requests, at a cost that goes with what happens and not with their number."""

    def __init__(self, client: QueueClient) -> None:
        self._client = client
        self._seen = client.last_change()
        self._wait_reasons: set[tuple[str, str]] = set()
        self._running: set[int] = set()
        self._rows: dict[int, Row] = {}

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, rows: list[Row]) -> list[reports.Status]:
        """Follow these, which were read since the last `poll`, until they finish."""
        return self._update(rows, self._client.live())

    def forget(self, number: int) -> None:
        self._rows.pop(number, None)

    def poll(self) -> list[reports.Status]:
        """The requests that may have changed."""
        live = self._client.live()
        fresh = {}
        for row in self._client.scan("changed", self._seen):
            self._seen = row["changed"]
            fresh[row["id"]] = row
        query = "SELECT lane, reason FROM holds"
        wait_reasons = (
            self._client.read(lambda connection: set(map(tuple, connection.execute(query)))) or set()
        )
        if hosts_keys := {hosts_key for hosts_key, _ in wait_reasons ^ self._wait_reasons}:
            held = [number for number, row in self._rows.items() if row["lane"] in hosts_keys]
            fresh.update((row["id"], row) for row in self._client.rows("id", held))
        running = set(map(int, live))
        rows = {number: self._rows[number] for number in running | self._running if number in self._rows}
        rows.update((number, row) for number, row in fresh.items() if number in self._rows)
        self._wait_reasons, self._running = wait_reasons, running
        return self._update(list(rows.values()), live)

    def _update(self, rows: list[Row], live: reports.Live) -> list[reports.Status]:
        statuses = [reports.status_of(row, live) for row in rows]
        for row, status in zip(rows, statuses, strict=True):
            self._rows[status.id] = row
            if row["hold"]:
                self._wait_reasons.add((row["lane"], row["hold"]))
            if status.finished:
                self.forget(status.id)
        return statuses
