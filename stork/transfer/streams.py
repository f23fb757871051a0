"""One large file over several connections, each of which takes the next part when it has done its last."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from dagman.common.transfer_errors import Cancelled, TransientError
from stork.protocols.chunks import Chunks, Cutter
from stork.protocols.driver import Info, Upload
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache, End, cancelling_when
from stork.transfer.options import CopyOptions

_SAVE_SECONDS = 0.5  # between notes of the stored parts, each of which costs a sync and a commit
_AFTER_A_FAILURE_SECONDS = 30  # without a new stream: the server may allow no more


class Slots(Protocol):
    """The caller's limits, against which each further stream counts as one more transfer. Thread-safe."""

    def take(self) -> bool:
        """Does not wait."""

    def give_back(self) -> None: ...


class Streams:
    """The calling thread is the first stream. A further one that fails hands its part back and ends, so
    that only what fails on the first ends the attempt.

    `opened` is the whole file, from a link that may be good for one request. The first stream goes on with it
    until another has been given a range.

    `save(starts)` is told which parts are stored for good, and `progress(loan, position, moved)` of each chunk.
    """

    def __init__(
        self,
        drivers: DriverCache,
        options: CopyOptions,
        upload: Upload,
        info: Info,
        part_size: int,
        stored: set[int],
        *,
        opened: Chunks | None,
        slots: Slots | None,
        save: Callable[[BorrowedDrivers, set[int]], None],
        progress: Callable[[BorrowedDrivers, int, int], None],
    ) -> None:
        self._drivers, self._options, self._upload, self._info = drivers, options, upload, info
        self._size, self._part_size, self._stored = info.size or 0, part_size, set(stored)
        self._slots, self._save, self._progress = slots, save, progress
        self._left = [start for start in reversed(range(0, self._size, part_size)) if start not in stored]
        self.position = sum(min(part_size, self._size - start) for start in stored)
        self._changed = threading.Condition()
        self._saving = threading.Lock()
        self._saved_parts, self._saved_at = len(stored), 0.0
        self._helpers = 0
        self._no_helper_before = 0.0
        self._is_over = False
        self._opened = opened
        self._gets_ranges = opened is None
        self._failed_sync: Exception | None = None

    def run(self, loan: BorrowedDrivers, source: End, destination: End) -> None:
        try:
            if self._opened:
                self._copy_opened(loan, source, destination, Cutter(self._opened))
            while (start := self._await_part(loan)) is not None:
                self._start_helpers(source, destination)
                self._copy(loan, source, destination, start)
        finally:
            self._is_over = loan.paused = True
            with self._changed:
                self._changed.wait_for(lambda: not self._helpers)
            loan.paused = False
            if len(self._stored) * self._part_size < self._size:
                self._note_stored(loan, destination)

    def _copy_opened(self, loan: BorrowedDrivers, source: End, destination: End, opened: Cutter) -> None:
        for start in range(0, self._size, self._part_size):
            with self._changed:
                if not (is_shared := self._gets_ranges):
                    self._left.remove(start)
            if is_shared:
                self._try_a_range(source)  # in place of the checks that the source makes at its end
                return
            self._start_helpers(source, destination)
            is_last = start + self._part_size >= self._size
            self._copy(
                loan, source, destination, start, opened.rest() if is_last else opened.take(self._part_size)
            )

    def _try_a_range(self, source: End) -> None:
        with source as driver:
            for _ in driver.read_range(source.url, 0, 1, self._info.version or ""):
                pass

    def _await_part(self, loan: BorrowedDrivers) -> int | None:
        """None once every part is stored."""
        with self._changed:
            while self._helpers and not self._left and not loan.interruption:
                loan.paused = True  # each helper has a watchdog of its own
                self._changed.wait(0.1)
            loan.paused = False
            if failure := loan.interruption or self._failed_sync:
                raise failure
            return self._left.pop() if self._left else None

    def _start_helpers(self, source: End, destination: End) -> None:
        with self._changed:
            wanted = min(self._options.streams - 1 - self._helpers, len(self._left))
            for _ in range(wanted if time.monotonic() >= self._no_helper_before else 0):
                if self._slots and not self._slots.take():
                    return
                self._helpers += 1
                try:
                    threading.Thread(target=self._help, args=[source, destination], daemon=True).start()
                except RuntimeError:
                    self._helper_ends(has_slot=True)
                    return

    def _help(self, first_source: End, first_destination: End) -> None:
        has_slot = True
        try:
            with (
                cancelling_when(lambda: self._is_over),
                BorrowedDrivers(self._drivers, self._options) as loan,
            ):
                source, destination = loan.borrow(first_source.url), loan.borrow(first_destination.url)
                if not self._gets_ranges:
                    self._try_a_range(source)
                    self._gets_ranges = True
                while has_slot and (start := self._next_part()) is not None:
                    self._copy(loan, source, destination, start)
                    if self._slots:  # a transfer that waits for the slot gets it now
                        self._slots.give_back()
                        has_slot = self._slots.take()
        except BaseException:  # the first stream meets it too, if it lasts, and reports it
            self._no_helper_before = time.monotonic() + _AFTER_A_FAILURE_SECONDS
        finally:
            self._helper_ends(has_slot)

    def _helper_ends(self, has_slot: bool) -> None:
        if has_slot and self._slots:
            self._slots.give_back()
        with self._changed:
            self._helpers -= 1
            self._changed.notify_all()

    def _next_part(self) -> int | None:
        with self._changed:
            return self._left.pop() if self._left and not self._is_over else None

    def _copy(
        self, loan: BorrowedDrivers, source: End, destination: End, start: int, part: Chunks | None = None
    ) -> None:
        size, taken = min(self._part_size, self._size - start), 0

        def counted(chunks: Chunks) -> Chunks:
            nonlocal taken
            while True:
                with source:
                    chunk = next(chunks, None)
                    if taken + len(chunk or b"") > size or (chunk is None and taken < size):
                        raise TransientError(f"the server sent a part that is not {size} bytes long")
                if chunk is None:
                    return
                with self._changed:
                    taken += len(chunk)
                    self.position = position = self.position + len(chunk)
                self._progress(loan, position, len(chunk))
                if loan.interruption or self._is_over:
                    raise loan.interruption or Cancelled("the transfer has ended")
                yield chunk

        try:
            with source as driver:
                chunks = part or driver.read_range(source.url, start, start + size, self._info.version or "")
            stream = counted(in_steps(iter(chunks), self._options.step))
            with destination as driver:
                self._upload.write_part(driver, stream, start, size)
            for _ in stream:  # the source has checks of its own to make at its end
                pass
        except BaseException:
            with self._changed:
                self.position -= taken
                self._left.append(start)
            raise
        with self._changed:
            self._stored.add(start)
        is_last = len(self._stored) * self._part_size >= self._size
        if not is_last and (not self._left or time.monotonic() - self._saved_at >= _SAVE_SECONDS):
            self._note_stored(loan, destination)

    def _note_stored(self, loan: BorrowedDrivers, destination: End) -> None:
        # Near the end no later part would make up for a note that is left out.
        loan.paused = True
        if not self._saving.acquire(blocking=not self._left):
            loan.paused = False
            return
        try:
            with self._changed:
                stored = set(self._stored)
            if len(stored) > self._saved_parts and not self._failed_sync:
                try:
                    with destination:
                        self._upload.sync_parts()
                except Exception as error:
                    self._failed_sync = error  # a disk tells of it only once, and to whichever thread asks
                    raise
                self._save(loan, stored)
                self._saved_parts, self._saved_at = len(stored), time.monotonic()
        finally:
            loan.paused = False
            self._saving.release()


def in_steps(chunks: Chunks, step: int | None) -> Chunks:
    if not step:
        return chunks
    return (whole[at : at + step] for whole in chunks for at in range(0, len(whole), step))
