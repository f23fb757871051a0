"""Where the account is, and the files in it.

    BOOT-POOL.entry   written by that pool alone
    BOOT-POOL.wake    a named pipe that it reads. Anyone may write to it, to make the pool look at the account.
                      Once nobody reads it, the pool is known to be gone, whatever has become of its process id.

BOOT keeps hosts apart that share the folder, and a host from what it was before a restart. In a lab's folder any
file may be anything, so none is followed, waited for, or read without a bound, and its owner says whose it is.
"""

from __future__ import annotations

import errno
import os
import stat
import time
import zlib
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import islice
from typing import NamedTuple

from ..system import processes
from .entry import Entry, body_of, entry_of, with_header, without_header

VARIABLE = "DAGMAN_ACCOUNT"  # names the folder to use instead of all these
LAB_FOLDERS = (
    "/var/lib/dagman-lab",
    "/var/tmp/dagman-lab",
)  # an administrator's, and one that anyone can make
OWN_FOLDERS = ("/tmp/dagman-account-{uid}", "/var/tmp/dagman-account-{uid}")
_ENTRY, _WAKE = ".entry", ".wake"
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MOST_NAMES = 10_000
_MOST_ENTRIES, _MOST_BYTES = 256, 1 << 20  # that are read of each other user
_OUT_OF_MEANS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_REREADS, _REREAD_SECONDS = 3, 0.001
_OTHER_BOOT_SECONDS = 86400  # after which a file of another boot is not that of another host at work


class AccountPlace(NamedTuple):
    path: str
    is_lab: bool  # other users can write there


def follow_parent() -> None:
    """For the pool of a nested run, which belongs in its parent's account although a job inherits no variables."""
    os.environ[VARIABLE] = processes.nearest_variable(VARIABLE)


def find_place() -> AccountPlace | None:
    """The first folder that this user can use. It depends on nothing that differs from shell to shell."""
    named, uid = os.environ.get(VARIABLE), os.getuid()
    for path in [os.path.realpath(named)] if named else LAB_FOLDERS:
        with suppress(OSError):
            if named and not os.path.lexists(path):
                os.makedirs(path, 0o700, exist_ok=True)
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode) and os.access(path, os.R_OK | os.W_OK | os.X_OK):
                is_lab = bool(mode & 0o022)
                if is_lab or named:
                    return AccountPlace(path, is_lab)
    for path in () if named else (pattern.format(uid=uid) for pattern in OWN_FOLDERS):
        with suppress(OSError):
            if not os.path.lexists(path):
                with suppress(FileExistsError):
                    os.mkdir(path, 0o700)
            found = os.lstat(path)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == uid and not found.st_mode & 0o077:
                return AccountPlace(path, False)
    return None


class Filed(NamedTuple):
    """An entry as it stands in the folder."""

    name: str  # of its two files, without their endings
    uid: int
    written: float
    entry: Entry


class AccountFolder:
    def __init__(self, place: AccountPlace) -> None:
        self.place = place
        self.prefix = f"{zlib.crc32(processes.boot_id().encode()):08x}-"
        self._known: dict[str, tuple[bytes, Filed | None]] = {}  # with the body that it was read from

    def read(self, but: str = "") -> list[Filed]:
        """The entries of this boot. Raises OSError if it cannot tell."""
        with os.scandir(self.place.path) as listing:
            names = [each.name for each in islice(listing, _MOST_NAMES) if each.name.startswith(self.prefix)]
        entries: Counter[int] = Counter()
        sizes: Counter[int] = Counter()
        known, own_uid = {}, os.getuid()
        for name in sorted(each[: -len(_ENTRY)] for each in names if each.endswith(_ENTRY)):
            if name == but:
                continue
            try:
                descriptor = os.open(self.path_of(name, _ENTRY), os.O_RDONLY | _SAFELY)
            except OSError as error:
                if error.errno in _OUT_OF_MEANS:
                    raise
                continue
            try:
                found = os.fstat(descriptor)
                uid = found.st_uid
                entries[uid] += 1
                sizes[uid] += found.st_size
                is_modest = entries[uid] <= _MOST_ENTRIES and sizes[uid] <= _MOST_BYTES
                is_own = uid == own_uid and found.st_size <= _MOST_BYTES  # a stranger can link to our files
                if stat.S_ISREG(found.st_mode) and (is_modest or is_own):
                    known[name] = self._read_entry(name, descriptor, found)
            finally:
                os.close(descriptor)
        self._known = known
        return [filed for _, filed in known.values() if filed]

    def _read_entry(self, name: str, descriptor: int, found: os.stat_result) -> tuple[bytes, Filed | None]:
        """One that is being written is read again. If that does not help, it stays what it was."""
        last_body, last = self._known.get(name, (b"", None))
        for _ in range(_REREADS):
            try:
                body, written = without_header(name, os.pread(descriptor, 2 * found.st_size + 4096, 0))
                entry = last.entry if last and body == last_body else entry_of(body)
                return body, Filed(name, found.st_uid, written, entry)
            except (ValueError, OSError):
                if not (last and last_body):
                    break
                time.sleep(_REREAD_SECONDS)
        return b"", last

    def path_of(self, name: str, ending: str) -> str:
        return f"{self.place.path}/{name}{ending}"

    def is_listening(self, name: str, uid: int, *, wake: bool = False) -> bool | None:
        """Whether that pool lives. None if its pipe is missing."""
        path = self.path_of(name, _WAKE)
        try:
            descriptor = os.open(path, os.O_WRONLY | _SAFELY)
        except OSError as error:
            if error.errno in _OUT_OF_MEANS:
                raise
            return False if error.errno == errno.ENXIO else None
        try:
            found = os.fstat(descriptor)
            if not (stat.S_ISFIFO(found.st_mode) and found.st_uid == uid and found.st_nlink == 1):
                return None
            if wake:
                with suppress(OSError):  # it has been woken enough
                    os.write(descriptor, b".")
            return True
        finally:
            os.close(descriptor)

    def remove(self, name: str) -> bool:
        """True for the one process that has removed the entry."""
        with suppress(OSError):
            os.unlink(self.path_of(name, _WAKE))
        with suppress(OSError):
            os.unlink(self.path_of(name, _ENTRY))
            return True
        return False

    def sweep(self) -> None:
        """Remove this user's files that no pool will come back to, and that `read` does not show."""
        with suppress(OSError), os.scandir(self.place.path) as listing:
            for each in islice(listing, _MOST_NAMES):
                endings = (_WAKE,) if each.name.startswith(self.prefix) else (_WAKE, _ENTRY)
                if each.name.endswith(endings) and each.name[8:].startswith("-dagman-"):
                    with suppress(OSError):
                        found, name = each.stat(follow_symlinks=False), each.name.rpartition(".")[0]
                        is_old = time.time() - found.st_mtime > _OTHER_BOOT_SECONDS
                        if (
                            found.st_uid == os.getuid()
                            and is_old
                            and not self.is_listening(name, found.st_uid)
                        ):
                            os.unlink(each.path)


class EntryFiles:
    """The two files of this pool. Raises OSError, and then leaves none."""

    def __init__(self, folder: AccountFolder, pool: str) -> None:
        self._folder = folder
        self.name = f"{folder.prefix}{pool}-{os.urandom(4).hex()}"  # which nobody can have taken beforehand
        self._written: tuple[Entry | None, bytes] = None, b""
        with ExitStack() as undo:
            undo.callback(folder.remove, self.name)
            os.mkfifo(folder.path_of(self.name, _WAKE), 0o600)
            self.woken = os.open(folder.path_of(self.name, _WAKE), os.O_RDWR | _SAFELY)
            undo.callback(os.close, self.woken)
            found = os.fstat(self.woken)
            # If it is no such pipe, the folder's owner has swapped it.
            if not (stat.S_ISFIFO(found.st_mode) and found.st_nlink == 1):
                raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
            os.fchmod(self.woken, 0o622)
            self._entry = os.open(
                folder.path_of(self.name, _ENTRY), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600
            )
            undo.callback(os.close, self._entry)
            os.fchmod(self._entry, 0o644)
            undo.pop_all()

    def are_there(self) -> bool:
        return bool(os.fstat(self._entry).st_nlink and os.fstat(self.woken).st_nlink)

    def write(self, entry: Entry, now: float) -> None:
        if entry != self._written[0]:
            self._written = entry, body_of(entry)
        text = with_header(self.name, self._written[1], now)
        if os.pwrite(self._entry, text, 0) < len(text):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def close(self, *, keep_entry: bool) -> None:
        if not keep_entry:
            self._folder.remove(self.name)
        os.close(self.woken)
        os.close(self._entry)
