"""Reading the large outputs of a node that makes temporary files, to tell later whether it has made the same again."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from dagman.engine import facts
from dagman.results.files.stamps import LARGEST_READ, Stamper
from dagman.results.records.history import History
from dagman.results.records.record import Stamp, Stamps

# The manager may run on a login node, through which all of a cluster's data must not pass.
BYTES_PER_HOUR = 64 << 30


class Digester:
    """One thread reads, mostly while the files' readers run. A small file has its digest in its node's record."""

    def __init__(self, stamper: Stamper, history: History, record: Callable[[facts.Fact], object]) -> None:
        """The thread gets `stamper` for its own."""
        self._stamper, self._history, self._record = stamper, history, record
        self._to_read: SimpleQueue[tuple[str, Stamp] | None] = SimpleQueue()
        self._read: deque[tuple[str, Stamp]] = deque()
        self._unread: dict[str, threading.Event] = {}
        self._has_thread = False
        self._allowance, self._allowed_at = float(BYTES_PER_HOUR), time.monotonic()

    def ask(self, files: Stamps) -> None:
        for key, stamp in files.items():
            is_wanted = stamp.size > LARGEST_READ and not self._history.with_digest(key, stamp).digest
            if is_wanted and key not in self._unread and self._may_read(stamp.size) and self._start():
                self._unread[key] = threading.Event()
                self._to_read.put((key, stamp))

    def is_reading(self, keys: Iterable[str]) -> bool:
        return bool(self._unread) and any(key in self._unread for key in keys)

    def collect(self, now: float, seconds: float = 0) -> None:
        """Tell the journal what has been read, after waiting so long for the next file."""
        if seconds and self._unread:
            next(iter(self._unread.values())).wait(seconds)
        read = dict(self._read.popleft() for _ in range(len(self._read)))
        for key in read:
            del self._unread[key]
        if taken := {key: stamp for key, stamp in read.items() if stamp.digest}:
            self._record(facts.DigestsTaken(now, taken))

    def close(self) -> None:
        self._unread = {}
        self._to_read.put(None)

    def _may_read(self, size: int) -> bool:
        now = time.monotonic()
        gained = (now - self._allowed_at) / 3600 * BYTES_PER_HOUR
        self._allowance, self._allowed_at = min(self._allowance + gained, BYTES_PER_HOUR), now
        if size > self._allowance:
            return False
        self._allowance -= size
        return True

    def _start(self) -> bool:
        if not self._has_thread:
            try:
                threading.Thread(target=self._work, name="digests", daemon=True).start()
            except RuntimeError:  # no thread is to be had, which at worst costs a rerun
                return False
        self._has_thread = True
        return True

    def _work(self) -> None:
        while (asked := self._to_read.get()) and (is_read := self._unread.get(asked[0])):
            key, made = asked
            found = self._stamper.stamp(key, largest=made.size)
            is_unchanged = found[:2] == made[:2] == self._stamper.glance(key)[:2]
            self._read.append((key, found if is_unchanged else made._replace(digest="")))
            is_read.set()
