"""One manager to a DAG: the lease `lock.N` in its run folder.

Its sign of life is an flock. A holder on another host is watched for a change of its file's time, which
needs no right to write and no clock that agrees.
"""

import fcntl
import math
import os
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO

from dagman.common.lease import Holder, Lease, LeaseFolder, is_running, pid_space, start_of
from dagman.common.problems import DagmanError, printable
from dagman.common.whole_files import sync
from dagman.folder.layout import RunFolder, typed

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 300.0
_BEATS_TO_WATCH = 2.5  # where the file's time says that its holder is long dead, which a wrong clock says too

# By lock file: its time when we last looked, and when, by our own monotonic clock, we last saw that change.
_beats_seen: dict[str, tuple[float, float]] = {}


class Busy(DagmanError):
    """Another manager has the DAG."""


def holder_of(folder: RunFolder, *, certain: bool = False) -> Holder | None:
    """The live manager, if there is one. Being `certain` that one on another host is dead can take half a minute."""
    leases = _leases(folder)
    while number := leases.newest():
        with suppress(FileNotFoundError):  # a newer lock has just replaced it
            if certain:
                _await_text(leases.file(number))
            return leases.live_holder(number, lambda holder, file: _is_alive(holder, file, certain))
    return None


def newest_lock(folder: RunFolder) -> int:
    """Its number, which no other manager of this DAG has had or will have. 0 if there is none."""
    return _leases(folder).newest()


def refuse_if_held(folder: RunFolder) -> None:
    if holder := holder_of(folder, certain=True):
        name = typed(folder.dag_file)
        next_step = f'See "dag status {name}", or end it with "dag stop {name}".'
        raise Busy(printable(f"error: {name} is already running: {holder}. {next_step}"))


class Lock(Lease):
    """Held from its making until `release`. Raises Busy."""

    def __init__(self, folder: RunFolder) -> None:
        self._flocked: int | None = None  # a descriptor
        while True:
            super().__init__(_leases(folder), newest_lock(folder) + 1)
            refuse_if_held(folder)
            os.makedirs(folder.path, exist_ok=True)
            self._claim_began = time.monotonic()
            if self.claim():
                break
        self._confirmed = time.monotonic()
        self._released = threading.Event()
        self._beater = threading.Thread(target=self._beat, name="lock", daemon=True)
        try:
            sync(self._path)  # after a power cut, an empty file would make the next manager wait for its text
            self._beater.start()
        except BaseException:
            super().release()
            raise

    def confirm(self) -> None:
        """Raise if another host took over while we were suspended or cut off. Costs a system call now and then."""
        if (now := time.monotonic()) - self._confirmed > BEAT_SECONDS:
            if self.is_taken_over():
                raise Busy(
                    "error: another manager has taken over this DAG, or its run folder is gone. This one ends."
                )
            self._confirmed = now

    def release(self) -> None:
        self._released.set()
        self._beater.join()
        super().release()

    def _open_sign_of_life(self, file: BinaryIO) -> dict[str, Any]:
        fields = {"version": 2, "since": time.time()}
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return {**fields, "flock": False, "processes": pid_space(), "born": start_of(os.getpid())}
        self._flocked = os.dup(file.fileno())
        return fields

    def _close_sign_of_life(self) -> None:
        if self._flocked is not None:
            os.close(self._flocked)
            self._flocked = None

    def _has_rival(self) -> bool:
        """Rivals wait for the text. If we were so slow that one may have given up, let its lock appear."""
        if time.monotonic() - self._claim_began > BEAT_SECONDS:
            time.sleep(BEAT_SECONDS)
        return super()._has_rival()

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            self.renew()


def _leases(folder: RunFolder) -> LeaseFolder:
    return LeaseFolder(folder.path, "lock.", 0o666)


def _await_text(path: str) -> None:
    """A lock stays empty if its maker died at once."""
    deadline = time.monotonic() + 2 * BEAT_SECONDS
    while not _status(path).st_size and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 100)


def _is_alive(holder: Holder, file: BinaryIO, certain: bool) -> bool:
    answer = _is_alive_here(holder, file) if holder.is_on_this_host else None
    return _is_beating(holder.path, holder.touched, certain) if answer is None else answer


def _is_alive_here(holder: Holder, file: BinaryIO) -> bool | None:
    """None if this host cannot tell."""
    if not holder.fields.get("flock", True):
        return is_running(holder.pid, holder.fields["processes"], holder.fields["born"])
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _is_beating(path: str, beat: float, certain: bool) -> bool:
    """Clocks differ between hosts, and get set. So nobody counts as dead by the time alone: we watch for a change."""
    silence = abs(time.time() - beat)
    if certain and silence <= _CLOCK_SKEW_SECONDS:
        return _await_beat(path, beat, SILENCE_SECONDS)
    if not certain and silence < SILENCE_SECONDS:
        return True
    if not certain and path in _beats_seen:
        last_beat, changed = _beats_seen[path]
        changed = changed if beat == last_beat else time.monotonic()
    else:
        has_changed = _await_beat(path, beat, _BEATS_TO_WATCH * BEAT_SECONDS)
        changed = time.monotonic() if has_changed else -math.inf
    _beats_seen[path] = beat, changed
    return time.monotonic() - changed < SILENCE_SECONDS


def _await_beat(path: str, last_beat: float, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        status = _status(path)
        if status.st_size <= 1:
            break
        if status.st_mtime != last_beat:
            return True
    return False


def _status(path: str) -> os.stat_result:
    with open(path, "rb") as file:  # opening makes NFS ask the server
        return os.fstat(file.fileno())
