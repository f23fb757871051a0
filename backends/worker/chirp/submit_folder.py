"""What a job may do to files through Chirp. No call depends on an earlier one, so a new manager can take over."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

from ..protocol import Shape
from ..system.disks import write_all

_PERMISSIONS = 0o777  # never set-user-id


class SubmitFolder:
    """Relative paths start at the job's folder. No path or link leads out of the folders that the job may reach."""

    def __init__(self, shape: Shape) -> None:
        self._folder = shape.folder
        own = [shape.folder, *([shape.site_folder] if shape.site_folder != "/" else [])]
        allowed = [os.path.join(shape.folder, name) for name in shape.chirp_folders] or own
        self._allowed = [os.path.join(os.path.realpath(folder), "") for folder in allowed]

    def call(self, operation: str, arguments: Sequence[Any], data: bytes = b"") -> bytes:
        """Raises OSError. The arguments may come from another host, so nothing about them is taken on trust."""
        try:
            answer = _OPERATIONS[operation](self, *arguments, *([data] if operation == "write" else []))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL)) from None
        return answer if isinstance(answer, bytes) else b""

    def _target(self, name: str) -> str:
        """Where the name leads."""
        return self._checked(os.path.realpath(os.path.join(self._folder, name)))

    def _entry(self, name: str) -> str:
        """The name itself, even if it is a link. An allowed folder is no entry of an allowed one."""
        folder, last = os.path.split(os.path.join(self._folder, name).rstrip("/"))
        if last in ("", ".", ".."):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return os.path.join(self._checked(os.path.realpath(folder)), last)

    def _checked(self, path: str) -> str:
        if not os.path.join(path, "").startswith(tuple(self._allowed)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return path

    @contextmanager
    def _opened(self, name: str, flags: int, mode: int = 0) -> Iterator[int]:
        descriptor = os.open(self._target(name), flags | os.O_NONBLOCK, mode)  # a named pipe must not block
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _open(self, name: str, letters: str, mode: int) -> bytes:
        """Returns its status, after a line that says whether it is new. The owner may write to a new file."""
        flags = os.O_RDONLY if "w" not in letters else os.O_RDWR if "r" in letters else os.O_WRONLY
        for letter, flag in (("c", os.O_CREAT), ("t", os.O_TRUNC), ("x", os.O_EXCL)):
            flags |= flag if letter in letters else 0
        is_new = not os.path.exists(self._target(name))
        with self._opened(name, flags, mode & _PERMISSIONS | 0o600) as descriptor:
            status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        return b"%d\n%b" % (is_new, _status_line(status))

    def _read(self, name: str, offset: int, length: int) -> bytes:
        with self._opened(name, os.O_RDONLY) as descriptor:
            return os.pread(descriptor, length, offset)

    def _write(self, name: str, offset: int | None, data: bytes) -> None:
        """With no offset, at the end."""
        with self._opened(name, os.O_WRONLY | (os.O_APPEND if offset is None else 0)) as descriptor:
            os.lseek(descriptor, offset or 0, os.SEEK_SET)
            write_all(descriptor, data)

    def _fsync(self, name: str) -> None:
        with self._opened(name, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)

    def _list(self, name: str, with_status: bool) -> bytes:
        folder, lines = self._target(name), []
        for entry in sorted(os.listdir(folder)):
            lines.append(os.fsencode(entry) + b"\n")
            if with_status:
                lines.append(_status_line(os.lstat(os.path.join(folder, entry))))
        return b"".join(lines) + b"\n"

    def _statfs(self, name: str) -> bytes:
        found = os.statvfs(self._target(name))
        sizes = found.f_frsize, found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree
        return b"0 %d %d %d %d %d %d\n" % sizes

    def _access(self, name: str, mode: int) -> None:
        os.stat(path := self._target(name))
        if not os.access(path, mode):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _remove_all(self, name: str) -> None:
        path = self._entry(name)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def _symlink(self, text: str, name: str) -> None:
        """An output that is delivered later would follow a link to anywhere."""
        path = self._entry(name)
        self._target(os.path.join(os.path.dirname(path), text))
        os.symlink(text, path)


_OPERATIONS: dict[str, Any] = {
    "open": SubmitFolder._open,
    "read": SubmitFolder._read,
    "write": SubmitFolder._write,
    "fsync": SubmitFolder._fsync,
    "getdir": lambda self, name: self._list(name, False),
    "getlongdir": lambda self, name: self._list(name, True),
    "stat": lambda self, name: _status_line(os.stat(self._target(name))),
    "lstat": lambda self, name: _status_line(os.lstat(self._entry(name))),
    "statfs": SubmitFolder._statfs,
    "access": SubmitFolder._access,
    "readlink": lambda self, name, length: os.fsencode(os.readlink(self._entry(name)))[:length],
    "unlink": lambda self, name: os.unlink(self._entry(name)),
    "rmdir": lambda self, name: os.rmdir(self._entry(name)),
    "rmall": SubmitFolder._remove_all,
    "mkdir": lambda self, name, mode: os.mkdir(self._entry(name), mode & _PERMISSIONS),
    "rename": lambda self, old, new: os.rename(self._entry(old), self._entry(new)),
    "link": lambda self, old, new: os.link(self._target(old), self._entry(new)),
    "symlink": SubmitFolder._symlink,
    "chmod": lambda self, name, mode: os.chmod(self._target(name), mode & _PERMISSIONS),
    "chown": lambda self, name, user, group: os.chown(self._target(name), user, group),
    "lchown": lambda self, name, user, group: os.lchown(self._entry(name), user, group),
    "truncate": lambda self, name, length: os.truncate(self._target(name), length),
    "utime": lambda self, name, read, changed: os.utime(self._target(name), (read, changed)),
}


def _status_line(status: os.stat_result) -> bytes:
    names = [
        "dev",
        "ino",
        "mode",
        "nlink",
        "uid",
        "gid",
        "rdev",
        "size",
        "blksize",
        "blocks",
        "atime",
        "mtime",
        "ctime",
    ]
    return b" ".join(b"%d" % getattr(status, f"st_{name}") for name in names) + b"\n"
