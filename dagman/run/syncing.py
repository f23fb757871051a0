"""Getting the files of ended jobs onto the disk, many jobs at a time, and marking that in the journal.

A job's children on this machine need not wait for it: a power cut takes them too, and `power_cut` then drops
both from the journal. Whatever would outlive the cut does wait: a launch to a cluster, a rescue file, the run's end.
So does all that follows a long job, where the wait costs little, and a child might delete what it takes to repeat it.
"""

import os
import threading
import time
from collections.abc import Callable

from dagman.backend import Backend
from dagman.common.problems import DagmanError
from dagman.engine.facts import FilesSynced
from dagman.journal.file import JournalWriter

_GAP_SECONDS = 1.0
_GAP_WHEN_AWAITED_SECONDS = 0.1
_SLOW_SECONDS = 10.0
_LONG_JOB_SECONDS = 30.0
_NEXT_STEP = 'The same "dag submit" goes on with the run.'


class _Sync:
    """One sync, which covers the journal up to `length`. It writes a byte to `wakeup` when it is over."""

    def __init__(self, backends: set[Backend], length: int, wakeup: int) -> None:
        self.length = length
        self.began = time.time()
        self.error: OSError | None = None
        self.is_over = threading.Event()
        arguments = backends, os.dup(wakeup)
        try:
            threading.Thread(target=self._run, args=arguments, name="sync", daemon=True).start()
        except RuntimeError:  # no thread is to be had, so the manager waits
            self._run(*arguments)

    def _run(self, backends: set[Backend], wakeup: int) -> None:
        try:
            for backend in backends:
                backend.sync_files()
        except OSError as error:
            self.error = error
        self.is_over.set()
        try:
            os.write(wakeup, b".")
        except BrokenPipeError:
            pass  # the manager has left
        finally:
            os.close(wakeup)


class FileSyncer:
    """One sync runs at a time, in a thread. `rounds_done` counts them, for those who wait for one."""

    def __init__(
        self, journal: JournalWriter, say: Callable[[str], None], is_interrupted: Callable[[], bool]
    ) -> None:
        self._journal = journal
        self._say = say
        self._is_interrupted = is_interrupted
        self.descriptor, self._wakeup = os.pipe()  # readable when a sync is over
        self._unsynced: set[Backend] = set()
        self._sync: _Sync | None = None
        self._last_end = time.monotonic() - _GAP_SECONDS
        self.rounds_done = 0
        self.round_for_long_jobs = 0  # as `round_needed`, for the long ones alone

    def job_ended(self, backend: Backend, seconds: float = 0) -> None:
        self._unsynced.add(backend)
        if seconds >= _LONG_JOB_SECONDS:
            self.round_for_long_jobs = self.round_needed

    @property
    def round_needed(self) -> int:
        """The value of `rounds_done` at which the files of all the jobs that have ended so far are safe."""
        return self.rounds_done + (self._sync is not None) + bool(self._unsynced)

    def begin_if_due(self, *, is_awaited: bool) -> float | None:
        """Call it with the journal flushed. Returns the seconds until a sync is due, if one is put off."""
        if self._sync or not self._unsynced:
            return None
        left = self._last_end + (_GAP_WHEN_AWAITED_SECONDS if is_awaited else _GAP_SECONDS) - time.monotonic()
        if left > 0:
            return left
        self._begin()
        return None

    def finish(self) -> None:
        """Take the outcome of the sync that is over."""
        sync = self._sync
        if not (sync and sync.is_over.is_set()):
            return
        os.read(self.descriptor, 1)
        if sync.error:
            raise DagmanError(
                f"error: the disk under {sync.error.filename} has failed to store files: {sync.error.strerror}."
                f' Have it checked, and look at the latest jobs\' outputs: "dag rerun" makes them again. {_NEXT_STEP}'
            )
        self._sync, self._last_end = None, time.monotonic()
        self.rounds_done += 1
        self._journal.add(FilesSynced(sync.began, sync.length))

    def sync_now(self) -> None:
        """Wait until the files of all the jobs that have ended are safe. Call it with the journal flushed."""
        while self._sync or self._unsynced:
            sync = self._sync or self._begin()
            if not sync.is_over.wait(_SLOW_SECONDS):
                self._say("Waiting for the jobs' files to reach the disk.")
                while not sync.is_over.wait(0.1):
                    if self._is_interrupted():
                        raise DagmanError(
                            f"error: the jobs' files have not reached the disk yet. {_NEXT_STEP}"
                        )
            self.finish()

    def close(self) -> None:
        os.close(self.descriptor)
        os.close(self._wakeup)

    def _begin(self) -> _Sync:
        backends, self._unsynced = self._unsynced, set()
        self._sync = _Sync(backends, self._journal.length, self._wakeup)
        return self._sync
