"""Which process is the scheduler of a queue.

Leases are numbered files, and the highest counts. To take over from a dead holder is to create the next
number with `link`, which succeeds for exactly one process, on NFS too. On its own machine a holder lives as
long as its bell is open. Elsewhere it lives as long as it touches its file, by the file server's clock.
"""

import json
import os
from typing import NamedTuple

from stork.state import bells
from stork.state.files import discard, names_in, open_private, this_host, token

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


class Holder(NamedTuple):
    host: str
    pid: int
    bell: str


class Lease:
    """Held by the scheduler."""

    def __init__(self, path: str, bell: bells.Bell) -> None:
        self._path = path
        self.bell = bell

    def renew(self) -> bool:
        """Show that we live. False if another machine has taken us for dead, or the folder is gone."""
        try:
            os.utime(self._path)
        except OSError:
            return False
        return True

    def release(self) -> None:
        """The file stays, empty, so that its number is never used again."""
        if self.renew():
            os.truncate(self._path, 0)
        self.bell.close()


def holder(folder: str, *, wake: bool = False) -> Holder | None:
    """The live scheduler, if there is one."""
    return _live_holder(folder, _highest(folder), wake)


def acquire(folder: str) -> Lease | None:
    """Become the scheduler, unless a live process is."""
    last = _highest(folder)
    if _live_holder(folder, last, wake=True):
        return None
    bell = bells.Bell(folder)
    path = os.path.join(folder, str(last + 1))
    # Old numbers are deleted, so a slow process may create one again: the second look catches that.
    if not _create(path, Holder(this_host(), os.getpid(), bell.name)) or _highest(folder) != last + 1:
        bell.close()
        return None
    for name in names_in(folder):
        if name.isdigit() and int(name) <= last:
            discard(os.path.join(folder, name))
    bells.ring_all(folder)
    return Lease(path, bell)


def _highest(folder: str) -> int:
    return max((int(name) for name in names_in(folder) if name.isdigit()), default=0)


def _create(path: str, claimant: Holder) -> bool:
    draft = os.path.join(os.path.dirname(path), f".{token()}")
    try:
        with open(draft, "w", opener=open_private) as file:
            json.dump(claimant._asdict(), file)
        try:
            os.link(draft, path)
        except FileExistsError:
            return os.stat(draft).st_nlink == 2  # NFS repeats a call whose answer was lost
        return True
    finally:
        discard(draft)


def _live_holder(folder: str, number: int, wake: bool) -> Holder | None:
    try:
        # Opening makes NFS fetch the file's times afresh, which `stat` would take from its cache.
        with open(os.path.join(folder, str(number)), "rb") as file:
            touched = os.fstat(file.fileno()).st_mtime
            named = Holder(**json.load(file))
    except (FileNotFoundError, ValueError):
        return None
    if bells.has_listener(os.path.join(folder, named.bell), ring=wake):
        return named
    if named.host == this_host():
        return None
    return named if _server_time(folder) - touched < SILENCE_SECONDS else None


def _server_time(folder: str) -> float:
    """Two machines' clocks may differ by more than the silence that we allow."""
    descriptor = open_private(os.path.join(folder, ".clock"), os.O_WRONLY | os.O_CREAT)
    try:
        os.utime(descriptor)
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
