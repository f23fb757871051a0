"""The claim of one process to a folder, among all the hosts that share it, with no unlock step.

Leases are numbered files, and the highest counts. To take over from a dead holder is to create the next number
exclusively, which succeeds for exactly one process, on NFS too. It needs no lock and no hard link.

A holder shows that it lives by a *sign of life* that the kernel takes away when it ends. Where the file system
has none, its process is looked up. To other hosts it shows it by touching its file.
"""

import errno
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple


@dataclass(frozen=True)
class Holder:
    host: str
    pid: int
    path: str
    touched: float = field(compare=False)  # it is the same holder after each renewal
    fields: dict[str, Any]  # all that its file says

    def __str__(self) -> str:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.fields.get("since", self.touched)))
        return f"process {self.pid} on {self.host}, since {since}"

    @property
    def is_on_this_host(self) -> bool:
        return self.host == os.uname().nodename


class LeaseFolder(NamedTuple):
    path: str
    prefix: str = ""  # of the files' names
    mode: int = 0o600

    def numbers(self) -> list[int]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        endings = (name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix))
        return [int(ending) for ending in endings if ending.isdecimal()]

    def newest(self) -> int:
        """0 if there is none."""
        return max(self.numbers(), default=0)

    def file(self, number: int) -> str:
        return os.path.join(self.path, f"{self.prefix}{number}")

    def live_holder(self, number: int, is_alive: Callable[[Holder, BinaryIO], bool]) -> Holder | None:
        """Raises FileNotFoundError if a later lease has replaced this one."""
        # Opening makes NFS fetch the file's times afresh, which `stat` would take from its cache.
        with open(path := self.file(number), "rb") as file:
            try:
                fields = json.load(file)
                holder = Holder(fields["host"], fields["pid"], path, os.fstat(file.fileno()).st_mtime, fields)
            except (ValueError, KeyError, TypeError):
                return None  # released, or not written yet
            return holder if is_alive(holder, file) else None


class Lease(ABC):
    """A subclass gives the sign of life, and claims a number once it has found the holder before it dead."""

    def __init__(self, leases: LeaseFolder, number: int) -> None:
        self._leases, self._number, self._path = leases, number, leases.file(number)
        self._text = b""
        self.renewal_error: OSError | None = None  # other than the file being gone

    @abstractmethod
    def _open_sign_of_life(self, file: BinaryIO) -> dict[str, Any]:
        """Returns the fields by which others can find it."""

    @abstractmethod
    def _close_sign_of_life(self) -> None: ...

    def _has_rival(self) -> bool:
        """A file is empty for a moment, and may then be taken for a dead holder's. This is asked once ours is
        written, so that of two claimants at least one sees the other."""
        return self._leases.newest() != self._number

    def claim(self) -> bool:
        """False if a rival was quicker."""
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._leases.mode)
        except FileExistsError:
            return False
        is_ours = False
        try:
            with open(descriptor, "wb") as file:  # closing it sends the text to an NFS server
                fields = {"host": os.uname().nodename, "pid": os.getpid(), **self._open_sign_of_life(file)}
                file.write(text := json.dumps(fields).encode())
            self._text = text
            is_ours = not self._has_rival()
        finally:
            if not is_ours:
                self._remove(self._number)
                self._close_sign_of_life()
        for number in self._leases.numbers() if is_ours else ():
            if number < self._number:
                self._remove(number)
        return is_ours

    def renew(self) -> bool:
        """Show that we live. False if another host has taken us for dead, or the folder is gone."""
        try:
            os.utime(self._path)
        except OSError as error:
            self.renewal_error = None if error.errno in (errno.ENOENT, errno.ESTALE) else error
            return False
        return True

    def is_taken_over(self) -> bool:
        """Once a folder is deleted its numbers begin again, so the text must be ours too."""
        with suppress(OSError), open(self._path, "rb") as file:
            if file.read() != self._text:
                return True
        return self._leases.newest() != self._number

    def release(self) -> None:
        """The file stays, so that its number is never used again. One byte tells it from one that is being made."""
        with suppress(OSError), open(self._path, "r+b") as file:
            if file.read() == self._text:
                file.truncate(1)
        self._close_sign_of_life()

    def _remove(self, number: int) -> None:
        with suppress(OSError):
            os.unlink(self._leases.file(number))


def pid_space() -> str | None:
    """Names the boot and the container in which process ids mean what they mean to us."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def start_of(pid: int) -> str | None:
    """When a process began, which tells it from a later one with its id. None if that cannot be seen."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
        return "ended" if not fields or fields[0] in "ZX" else fields[19]
    return None


def is_running(pid: int, its_pid_space: str | None, its_start: str | None) -> bool | None:
    """For a holder on this host that has no sign of life. None if we cannot tell."""
    if its_pid_space != pid_space():
        return None
    if (start := start_of(pid)) is not None:
        return start == its_start
    try:
        os.kill(pid, 0)
    except OSError as error:
        return False if isinstance(error, ProcessLookupError) else None
    return None
