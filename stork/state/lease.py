"""Which process is the scheduler of a queue.

Leases are numbered files, and the highest counts. To take over from a dead holder is to create the next
number exclusively, which succeeds for exactly one process, on NFS too. It needs no lock and no hard link.
On its own machine a holder lives as long as its bell is open or, where there are no named pipes, as long as
its process does. Elsewhere it lives as long as it touches its file, by the file server's clock.
"""

import errno
import json
import os
from contextlib import suppress
from typing import NamedTuple

from stork.state import wakeup
from stork.state.files import discard, names_in, open_private, this_host

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


class Holder(NamedTuple):
    host: str
    pid: int
    bell: str
    # Only where the bell is no named pipe:
    pid_space: str = ""  # the boot and the namespace in which `pid` has its meaning
    started: str = ""  # tells the process from a later one with the same id


class Lease:
    """Held by the scheduler."""

    def __init__(self, path: str, bell: wakeup.WakeupPipe) -> None:
        self._path = path
        self.bell = bell
        self.trouble: OSError | None = None  # why it was not renewed, other than being gone

    def renew(self) -> bool:
        """Show that we live. False if another machine has taken us for dead, or the folder is gone."""
        try:
            os.utime(self._path)
        except OSError as error:
            self.trouble = None if error.errno in (errno.ENOENT, errno.ESTALE) else error
            return False
        return True

    def release(self) -> None:
        """The file stays, empty, so that its number is never used again."""
        if self.renew():
            os.truncate(self._path, 0)
        self.bell.close()


def holder(folder: str, *, wake: bool = False) -> Holder | None:
    """The live scheduler, if there is one."""
    return _live_holder(folder, max(_numbers(folder), default=0), wake)


def acquire(folder: str) -> Lease | None:
    """Become the scheduler, unless a live process is."""
    last = max(_numbers(folder), default=0)
    if _live_holder(folder, last, wake=True):
        return None
    bell = wakeup.WakeupPipe(folder)
    try:
        is_ours = _claim(folder, last + 1, bell)
    except BaseException:
        bell.close()
        raise
    if not is_ours:
        bell.close()
        return None
    wakeup.ring_all(folder)
    return Lease(os.path.join(folder, str(last + 1)), bell)


def _claim(folder: str, number: int, bell: wakeup.WakeupPipe) -> bool:
    path = os.path.join(folder, str(number))
    claimant = {"host": this_host(), "pid": os.getpid(), "bell": bell.name}
    if not bell.is_named_pipe:
        claimant |= {"pid_space": _pid_space(), "started": _start_of(os.getpid())}
    try:
        with open(path, "x", opener=open_private) as file:
            json.dump(claimant, file)
    except FileExistsError:
        return False
    # A file is empty for a moment, and then passes for a released one. So each claimant first writes its
    # own and then looks at the others: of two, at least one sees the other and withdraws.
    numbers = _numbers(folder)
    others = [other for other in numbers if other != number]
    if max(numbers, default=0) != number or any(_live_holder(folder, other, True) for other in others):
        discard(path)
        return False
    for other in others:
        discard(os.path.join(folder, str(other)))
    return True


def _numbers(folder: str) -> list[int]:
    return [int(name) for name in names_in(folder) if name.isdigit()]


def _live_holder(folder: str, number: int, wake: bool) -> Holder | None:
    try:
        # Opening makes NFS fetch the file's times afresh, which `stat` would take from its cache.
        with open(os.path.join(folder, str(number)), "rb") as file:
            touched = os.fstat(file.fileno()).st_mtime
            named = Holder(**json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    if wakeup.has_listener(os.path.join(folder, named.bell), ring=wake):
        return named
    if named.host == this_host():
        if not named.pid_space:
            return None
        if named.started and named.pid_space == _pid_space():
            return named if _start_of(named.pid) == named.started else None
    # A heartbeat that lies in the future was made before the server's clock was set back.
    return named if abs(_server_time(folder) - touched) < SILENCE_SECONDS else None


def _pid_space() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return "unknown"


def _start_of(pid: int) -> str:
    """In ticks since the boot. Empty for a process that has ended, and on a system without /proc."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
        return "" if not fields or fields[0] in "ZX" else fields[19]
    return ""


def _server_time(folder: str) -> float:
    """Two machines' clocks may differ by more than the silence that we allow."""
    descriptor = open_private(os.path.join(folder, ".clock"), os.O_WRONLY | os.O_CREAT)
    try:
        os.utime(descriptor)
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
