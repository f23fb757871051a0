"""The manager's end of the pools in one folder. There is one client at a time.

New tasks go to one pool. There may be others, which earlier managers left: dead, or out of reach. A task that
is adopted is asked of them all, and is `unsent` only when each has said that it never had it.
"""

from __future__ import annotations

import errno
import os
import selectors
import threading
import time
from contextlib import suppress
from typing import Callable, Iterable, Sequence

from ..pool import records
from ..pool.records import Records
from ..protocol import VERSION, Config, Task, line
from ..reports import (
    LAST,
    InterruptedReport,
    LendingReport,
    RefusedReport,
    Report,
    UnknownReport,
    WaitingReport,
    from_message,
)
from . import links, recovery
from .links import Attached, Followed

POLL_SECONDS = 1.0  # for pools that are followed, and for room on a full disk
_FORGET_BATCH = 256
_CLOSE_SECONDS = 10.0
_SHORTAGE_SECONDS = 60.0  # how long a pool is tried for, while processes, memory or descriptors are lacking
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


class PoolClient:
    def __init__(self, folder: str, run_id: str, config: Config) -> None:
        self._folder = folder
        self._run_id = run_id
        self._config = config
        self._selector = selectors.DefaultSelector()
        self._woken, self._wake = os.pipe()
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._calls: list[Callable[[], None]] = []  # for `receive` to make, from any thread
        self._lock = threading.Lock()
        self._pool: Attached | None = None
        self._followed: list[Followed] = []
        self._settling: list[threading.Thread] = []
        # The records of dead pools, and the tasks that still need them.
        self._settled: dict[str, set[str]] = {}
        self._asked: dict[str, int] = {}  # the open tasks, and how many pools may yet have each
        self._unplaced: list[Task] = []  # while no pool can be started
        self._unplaced_since = 0.0
        self._unforgotten: set[str] = set()  # the tasks whose last report is out, but not yet safe
        self._to_forget: list[str] = []  # to go to the pool with some other message
        self._reports: list[Report] = []
        self._timer: threading.Timer | None = None
        self._has_looked = False

    def fileno(self) -> int:
        """Readable when `receive` should be called."""
        return self._selector.fileno()

    def configure(self, config: Config) -> None:
        self._config = config
        self._send(line(("configure", config)))

    def adopt(self, tags: Sequence[str]) -> None:
        """Report on these tasks of an earlier client, and end any other. Raises `NewerRecords`."""
        pools = [Records(path) for path in records.paths_in(self._folder)]
        self._has_looked = True
        self._asked.update(dict.fromkeys(tags, 1))
        for found in pools:
            asked = tags if found.header.get("run", self._run_id) == self._run_id else []
            for tag in asked:
                self._asked[tag] += 1
            self._ask(found, asked)
        self._tell(UnknownReport(time.time(), tag) for tag in tags)

    def run(self, tasks: Sequence[Task]) -> None:
        if not self._has_looked:
            self.adopt([])
        for task in tasks:
            self._asked[task.tag] = 1
        self._place(tasks)

    def end(self, report: Report) -> None:
        """Have `receive` give this last report, of a task that goes to no pool."""
        self._asked[report.tag] = 1
        self._tell([report])

    def cancel(self, tags: Sequence[str]) -> None:
        self._take_back("cancel", tags, "cancelled")

    def withdraw(self, tags: Sequence[str]) -> None:
        self._take_back("withdraw", tags, "unsent")

    def _take_back(self, kind: str, tags: Sequence[str], how: str) -> None:
        unplaced = set(tags).intersection(task.tag for task in self._unplaced)
        if unplaced:
            self._unplaced = [task for task in self._unplaced if task.tag not in unplaced]
            self._tell(InterruptedReport(time.time(), tag, how) for tag in unplaced)
        message = line((kind, list(tags)))
        self._send(message)
        for followed in self._followed:
            followed.unsent += message

    def forget(self, tags: Sequence[str]) -> None:
        """The last reports of these tasks are safe, and need never be told again."""
        self._unforgotten.difference_update(tags)
        if self._pool:
            self._to_forget += tags
            if len(self._to_forget) >= _FORGET_BATCH:
                self._send(b"")
        for path, needed in list(self._settled.items()):
            needed.difference_update(tags)
            self._keep_while_needed(path, needed)

    def receive(self) -> list[Report]:
        with self._lock:
            calls, self._calls = self._calls, []
            if calls:
                os.read(self._woken, 1)
        for call in calls:
            call()
        if self._pool:
            self._read(self._pool)
        reports, self._reports = self._reports, []
        return reports

    def close(self) -> None:
        """Let go. With no task open, wait for the pool to end, and leave nothing behind."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for thread in self._settling:
            thread.join()
        for followed in self._followed:
            followed.look()
        is_over = not (self._asked or self._unforgotten)
        if self._pool:
            self._send(b"")
            self._pool.channel.finish(_CLOSE_SECONDS if is_over else 1, await_end=is_over)
            if is_over:
                if self._pool.child:
                    links.reap(self._pool.child, wait=self._pool.channel.ended)
                records.remove(self._pool.path)
        if is_over:
            for path in (*self._settled, *(followed.path for followed in self._followed)):
                records.remove(path)
            with suppress(OSError):
                os.rmdir(self._folder)
        self._selector.close()
        os.close(self._woken)
        os.close(self._wake)

    # The pool that takes new tasks

    def _place(self, tasks: Sequence[Task]) -> None:
        if not self._pool:
            try:
                self._use(links.start(self._folder, self._run_id))
            except OSError as error:
                self._wait_or_refuse(tasks, error)
                return
        assert self._pool
        if self._unplaced:
            self._tell(WaitingReport(time.time(), task.tag, "") for task in self._unplaced)
            tasks, self._unplaced = [*self._unplaced, *tasks], []
        self._pool.tags.update([task.tag for task in tasks])
        self._send(self._pool.encoder.encode(tasks))

    def _wait_or_refuse(self, tasks: Sequence[Task], error: OSError) -> None:
        reason = f"cannot start the pool: {error.filename or self._folder}: {error.strerror}"
        if not self._unplaced:
            self._unplaced_since = time.monotonic()
        self._unplaced += tasks
        is_short = error.errno in _SHORTAGES
        if error.errno in _FULL_DISK or (
            is_short and time.monotonic() < self._unplaced_since + _SHORTAGE_SECONDS
        ):
            self._tell(WaitingReport(time.time(), task.tag, reason) for task in tasks)
            self._poll_later()
            return
        if is_short:
            reason += '. End other programs of yours, or raise the limits that "ulimit -a" shows'
        self._tell(RefusedReport(time.time(), task.tag, reason) for task in self._unplaced)
        self._unplaced = []

    def _use(self, pool: Attached) -> None:
        self._pool, self._to_forget = pool, []
        self._selector.register(pool.channel.fileno, selectors.EVENT_READ)
        self.configure(self._config)

    def _send(self, data: bytes) -> None:
        if not self._pool:
            return
        channel = self._pool.channel
        if self._to_forget and (not data or len(self._to_forget) > 16):
            channel.unsent += line(("forget", self._to_forget))
            self._to_forget = []
        channel.unsent += data
        if channel.write():
            writing = selectors.EVENT_WRITE if channel.is_blocked else 0
            self._selector.modify(channel.fileno, selectors.EVENT_READ | writing)

    def _read(self, pool: Attached) -> None:
        messages = pool.channel.read() or []
        if pool.adopting:
            kinds = [kind for kind, *_ in messages]
            pool.adopting = "adopted" not in kinds
            messages = [] if pool.adopting else messages[kinds.index("adopted") + 1 :]
        reports = [from_message(message) for message in messages]
        for report in reports:
            if isinstance(report, (*LAST, UnknownReport)):
                pool.tags.discard(report.tag)
        self._take(reports)
        if pool.channel.ended:
            self._selector.unregister(pool.channel.fileno)
            pool.channel.close()
            self._pool = None
            self._settle(pool.path, pool.tags, pool.child)
        elif pool.channel.is_blocked:
            self._send(b"")

    def _take(self, reports: Iterable[Report]) -> None:
        asked = self._asked
        for report in reports:
            tag = report.tag
            if tag not in asked and not isinstance(report, LendingReport):
                continue
            if isinstance(report, UnknownReport):
                asked[tag] -= 1
                if asked[tag]:
                    continue
                report = InterruptedReport(report.time, tag, "unsent")
            if isinstance(report, LAST):
                del asked[tag]
                self._unforgotten.add(tag)
            self._reports.append(report)

    # Other pools

    def _ask(self, found: Records, tags: Sequence[str]) -> None:
        here = bool(found.header) and links.is_here(found)
        is_usable = here and found.version == VERSION  # an older pool could not read today's tasks
        pool = links.attach(found) if is_usable and not self._pool else None
        message = line(("adopt", list(tags)))
        if pool and found.header["run"] == self._run_id:
            pool.tags, pool.adopting = set(tags), True
            self._use(pool)
            self._send(message)
        elif pool:
            pool.channel.unsent += message
            pool.channel.finish(_CLOSE_SECONDS, await_end=False)
            self._settle(found.path, set())
        elif found.header and not found.closed and (not here or links.is_alive(found)):
            followed = Followed(found)
            followed.tags, followed.unsent = set(tags), b"\n" + message
            self._followed.append(followed)
            self._soon(self._poll)
            reason = f"following the pool on {followed.host} through its records"
            self._tell(WaitingReport(time.time(), tag, reason) for tag in tags if tag not in found.started)
        else:
            self._settle(found.path, set(tags))

    def _settle(self, path: str, tags: set[str], child: int = 0) -> None:
        """Find out what became of `tags`. The records stay until all that they may have told is safe."""

        def work() -> None:
            reports = recovery.settle(path, tags, child)
            self._soon(lambda: done(reports))

        def done(reports: list[Report]) -> None:
            needed.difference_update(report.tag for report in reports if isinstance(report, UnknownReport))
            needed.discard("")
            self._take(reports)
            self._keep_while_needed(path, needed)

        needed = self._settled[path] = {
            "",
            *tags,
            *self._unforgotten,
        }  # no tag is empty, so it stays until `done`
        self._settling = [thread for thread in self._settling if thread.is_alive()]
        thread = threading.Thread(target=work, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # no thread is to be had, so the manager waits
            work()
        else:
            self._settling.append(thread)

    def _keep_while_needed(self, path: str, needed: set[str]) -> None:
        if not needed:
            del self._settled[path]
            records.remove(path)

    def _poll(self) -> None:
        for followed in list(self._followed):
            found = followed.look()
            self._take(followed.news(found))
            if followed.is_over(found):
                self._followed.remove(followed)
                self._settle(followed.path, followed.tags)
        if self._unplaced:
            self._place([])
        if self._followed:
            self._poll_later()

    def _poll_later(self) -> None:
        def due() -> None:
            self._timer = None
            self._poll()

        if not self._timer:
            self._timer = threading.Timer(POLL_SECONDS, self._soon, [due])
            self._timer.daemon = True
            try:
                self._timer.start()
            except RuntimeError:  # no thread is to be had, so the manager waits
                self._timer = None
                time.sleep(POLL_SECONDS)
                self._soon(due)

    def _tell(self, reports: Iterable[Report]) -> None:
        listed = list(reports)
        if listed:
            self._soon(lambda: self._take(listed))

    def _soon(self, call: Callable[[], None]) -> None:
        with self._lock:
            if not self._calls:
                os.write(self._wake, b".")
            self._calls.append(call)
