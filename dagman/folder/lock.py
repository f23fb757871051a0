"""One manager to a DAG, on any host that shares its folder, with no unlock step.

The holder is whoever made the highest-numbered file `lock.N`; making one is atomic, on NFS too. On its own
host the holder is alive while the kernel holds its flock or, on a file system without flock, while the very
process that it names is there. From another host it is alive while it keeps touching the file.
"""

import fcntl
import json
import math
import os
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from dagman.common.problems import DagmanError, printable
from dagman.folder.layout import RunFolder, typed

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 300.0
_BEATS_TO_WATCH = 2.5  # where the file's time says that its holder is long dead, which a wrong clock says too
_PREFIX = "lock."
_LONGEST_TEXT = 4096

# By lock file: its time when we last looked, and when, by our own monotonic clock, we last saw that change.
_beats_seen: dict[str, tuple[float, float]] = {}


class Holder(NamedTuple):
    host: str
    pid: int
    since: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {time.strftime('%Y-%m-%d %H:%M', time.localtime(self.since))}"


class Busy(DagmanError):
    """Another manager has the DAG."""


def holder_of(folder: RunFolder, *, certain: bool = False) -> Holder | None:
    """The live manager, if there is one. Being `certain` that one on another host is dead can take half a minute."""
    while number := newest_lock(folder):
        with suppress(FileNotFoundError):  # a newer lock has just replaced it
            return _live_holder(_path(folder, number), certain)
    return None


def newest_lock(folder: RunFolder) -> int:
    """Its number, which no other manager of this DAG has had or will have. 0 if there is none."""
    try:
        endings = [name.removeprefix(_PREFIX) for name in os.listdir(folder.path) if name.startswith(_PREFIX)]
    except FileNotFoundError:
        return 0
    return max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def refuse_if_held(folder: RunFolder) -> None:
    if holder := holder_of(folder, certain=True):
        name = typed(folder.dag_file)
        next_step = f'See "dag status {name}", or end it with "dag stop {name}".'
        raise Busy(printable(f"error: {name} is already running: {holder}. {next_step}"))


class Lock:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._number, self._descriptor = self._take()
        self._text = os.pread(self._descriptor, _LONGEST_TEXT, 0)
        self._confirmed = time.monotonic()
        self._released = threading.Event()
        self._beater = threading.Thread(target=self._beat, name="lock", daemon=True)
        try:
            self._beater.start()
        except BaseException:
            _let_go(self._descriptor)
            raise

    def confirm(self) -> None:
        """Raise if another host took over while we were suspended or cut off. Costs a system call now and then."""
        if (now := time.monotonic()) - self._confirmed > BEAT_SECONDS:
            if newest_lock(self._folder) != self._number or self._is_replaced():
                raise Busy(
                    "error: another manager has taken over this DAG, or its run folder is gone. This one ends."
                )
            self._confirmed = now

    def release(self) -> None:
        self._released.set()
        self._beater.join()
        _let_go(self._descriptor)

    def _is_replaced(self) -> bool:
        """Once the run's folder is deleted, the numbers begin again."""
        with suppress(OSError), open(_path(self._folder, self._number), "rb") as file:
            return file.read(_LONGEST_TEXT) != self._text
        return False

    def _take(self) -> tuple[int, int]:
        folder = self._folder
        while True:
            newest = newest_lock(folder)
            refuse_if_held(folder)
            if (descriptor := _make(folder, newest + 1)) is None:
                continue
            if newest_lock(folder) == newest + 1:
                with suppress(OSError):
                    os.unlink(_path(folder, newest))
                return newest + 1, descriptor
            _let_go(descriptor)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)


def _path(folder: RunFolder, number: int) -> str:
    return os.path.join(folder.path, f"{_PREFIX}{number}")


def _make(folder: RunFolder, number: int) -> int | None:
    """None if a rival was quicker. Rivals that find the new file empty wait for its text."""
    os.makedirs(folder.path, exist_ok=True)
    holder = Holder(os.uname().nodename, os.getpid(), time.time())
    fields: dict[str, Any] = {"version": 2, **holder._asdict()}
    began, path = time.monotonic(), _path(folder, number)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        fields |= {"flock": False, "processes": _process_table(), "born": _birth(holder.pid)}
    try:
        os.write(descriptor, json.dumps(fields).encode())
        os.fsync(descriptor)
    except OSError:
        os.close(descriptor)
        os.unlink(path)
        raise
    if time.monotonic() - began > BEAT_SECONDS:
        time.sleep(BEAT_SECONDS)  # a rival may have given up waiting: let its lock appear before we look
    return descriptor


def _let_go(descriptor: int) -> None:
    """The file stays, so that its number is never used again. One byte tells it from a file that is being made."""
    with suppress(OSError):
        os.ftruncate(descriptor, 1)
    os.close(descriptor)


def _live_holder(path: str, certain: bool) -> Holder | None:
    if certain:
        _await_text(path)
    with open(path, "rb") as file:
        try:
            fields = json.load(file)
            holder = Holder(fields["host"], fields["pid"], fields["since"])
        except (ValueError, KeyError, TypeError):
            return None  # released
        is_alive = _is_alive_here(file, fields) if holder.host == os.uname().nodename else None
        beat = os.fstat(file.fileno()).st_mtime
    if is_alive is None:
        is_alive = _is_beating(path, beat, certain)
    return holder if is_alive else None


def _await_text(path: str) -> None:
    """A lock stays empty if its maker died at once."""
    deadline = time.monotonic() + 2 * BEAT_SECONDS
    while not _status(path).st_size and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 100)


def _is_alive_here(file: BinaryIO, fields: dict[str, Any]) -> bool | None:
    """None if this host cannot tell."""
    if fields.get("flock", True):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return True if isinstance(error, BlockingIOError) else None
        return False
    if fields["processes"] != _process_table():
        return None
    if (born := _birth(fields["pid"])) is not None:
        return bool(born == fields["born"])
    try:
        os.kill(fields["pid"], 0)
    except OSError as error:
        return False if isinstance(error, ProcessLookupError) else None
    return None


def _process_table() -> str | None:
    """Names the boot and the container in which process ids mean what they mean to us."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _birth(pid: int) -> str | None:
    """When the process began, which tells it from a later one with its id. None if that cannot be seen."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        state, *fields = file.read().rpartition(b")")[2].decode().split()
        return "ended" if state in ("Z", "X") else fields[18]
    return None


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
