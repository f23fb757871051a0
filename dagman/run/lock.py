"""One manager to a DAG, on any host that shares its folder, with no unlock step.

The holder is whoever made the highest-numbered file `lock.N`; making one is atomic, on NFS too. On its own
host the holder is alive while the kernel holds its flock, whatever has become of its process id. From another
host it is alive while it keeps touching the file.
"""

import fcntl
import json
import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from dagman.problems import DagmanError, printable
from dagman.run.folder import RunFolder, typed

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 300.0
_PREFIX = "lock."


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
    while number := _newest(folder):
        with suppress(FileNotFoundError):  # a newer lock has just replaced it
            return _live_holder(_path(folder, number), certain)
    return None


def refuse_if_held(folder: RunFolder) -> None:
    if holder := holder_of(folder, certain=True):
        name = typed(folder.dag_file)
        next_step = f'See "dag status {name}", or end it with "dag stop {name}".'
        raise Busy(printable(f"error: {name} is already running: {holder}. {next_step}"))


class Lock:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._number, self._descriptor = self._take()
        self._confirmed = time.monotonic()
        self._released = threading.Event()
        self._beater = threading.Thread(target=self._beat, name="lock", daemon=True)
        self._beater.start()

    def confirm(self) -> None:
        """Raise if another host took over while we were suspended or cut off. Costs a system call now and then."""
        if (now := time.monotonic()) - self._confirmed > BEAT_SECONDS:
            if _newest(self._folder) != self._number:
                raise Busy(
                    "error: another manager has taken over this DAG, or its run folder is gone. This one ends."
                )
            self._confirmed = now

    def release(self) -> None:
        self._released.set()
        self._beater.join()
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)  # the file stays, so that its number is never used again
        os.close(self._descriptor)

    def _take(self) -> tuple[int, int]:
        folder = self._folder
        while True:
            newest = _newest(folder)
            refuse_if_held(folder)
            if (descriptor := _make(folder, newest + 1)) is None:
                continue
            if _newest(folder) == newest + 1:
                with suppress(FileNotFoundError):
                    os.unlink(_path(folder, newest))
                return newest + 1, descriptor
            os.close(descriptor)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)


def _path(folder: RunFolder, number: int) -> str:
    return os.path.join(folder.path, f"{_PREFIX}{number}")


def _newest(folder: RunFolder) -> int:
    try:
        endings = [name.removeprefix(_PREFIX) for name in os.listdir(folder.path) if name.startswith(_PREFIX)]
    except FileNotFoundError:
        return 0
    return max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def _make(folder: RunFolder, number: int) -> int | None:
    """The lock appears under its name whole and already held. None if a rival was quicker."""
    os.makedirs(folder.path, exist_ok=True)
    holder = Holder(os.uname().nodename, os.getpid(), time.time())
    draft = os.path.join(folder.path, f"{_PREFIX}new.{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, json.dumps({"version": 1, **holder._asdict()}).encode())
        os.fsync(descriptor)
        os.link(draft, _path(folder, number))
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, FileExistsError):
            return None
        raise
    finally:
        os.unlink(draft)
    return descriptor


def _live_holder(path: str, certain: bool) -> Holder | None:
    with open(path, "rb") as file:
        try:
            fields = json.load(file)
            holder = Holder(fields["host"], fields["pid"], fields["since"])
        except (ValueError, KeyError, TypeError):
            return None  # released
        if holder.host == os.uname().nodename:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return holder
            return None
        beat = os.fstat(file.fileno()).st_mtime
    silence = time.time() - beat
    if not certain or silence > _CLOCK_SKEW_SECONDS:
        return holder if silence < SILENCE_SECONDS else None
    return _await_beat(path, beat, holder)


def _await_beat(path: str, last_beat: float, holder: Holder) -> Holder | None:
    """Clocks differ between hosts, so we watch for a change instead of trusting the time."""
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        with open(path, "rb") as file:  # opening makes NFS ask the server
            status = os.fstat(file.fileno())
        if not status.st_size:
            break
        if status.st_mtime != last_beat:
            return holder
    return None
