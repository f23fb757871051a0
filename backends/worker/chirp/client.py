"""The command condor_chirp. It is copied alone into a job's scratch folder, and so imports nothing of the worker.

It prints what HTCondor's does, and has its exit codes: some commands exit with the number of bytes that they got.
"""

from __future__ import annotations

import errno
import io
import os
import re
import socket
import sys
import time
from contextlib import nullcontext
from typing import BinaryIO, Callable, ContextManager, Sequence

_CHUNK = 1 << 20
_ABORTED, _FAILED = 1, 255
_ERRORS = {
    -1: errno.EACCES,
    -2: errno.EACCES,
    -3: errno.ENOENT,
    -4: errno.EEXIST,
    -5: errno.EFBIG,
    -6: errno.ENOSPC,
    -7: errno.ENOMEM,
    -9: errno.EMFILE,
    -10: errno.EBUSY,
    -11: errno.EAGAIN,
    -12: errno.EBADF,
    -13: errno.EISDIR,
    -14: errno.ENOTDIR,
    -15: errno.ENOTEMPTY,
    -16: errno.EXDEV,
}
_ADVICE = {
    errno.EACCES: "Chirp reaches the folders of the job and its DAG, or those that +LimitDirectoryAccess lists.",
    errno.EINVAL: "Files need want_io_proxy = true. Attributes and ulog need that, or +WantRemoteUpdates = true.",
}
_STATUS = [
    "device",
    "inode",
    "mode",
    "nlink",
    "uid",
    "gid",
    "rdevice",
    "size",
    "blksize",
    "blocks",
    "atime",
    "mtime",
    "ctime",
]
_FILE_SYSTEM = ["f_type", "f_bsize", "f_blocks", "f_bfree", "f_bavail", "f_files", "f_ffree"]
_FLAG_WORDS = {"-mode": 1, "-perm": 1, "-offset": 1, "-stride": 2, "-r": 0, "-l": 0, "-s": 0}
_ACCESS = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK, "f": os.F_OK}


class RequestRefused(OSError):
    """The server has answered with an error."""


class ChirpCommand:
    """Each public method is a command, with its words as arguments, and returns the exit code."""

    def __init__(self, config: str, flags: dict[str, list[str]]) -> None:
        host, port, cookie = config.split()
        self._flags = flags
        self._socket = socket.create_connection((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming = self._socket.makefile("rb")
        self._ask("cookie", cookie)

    def fetch(self, remote: str, local: str) -> int:
        left = self._ask("getfile", remote)
        with _opened(local, "wb") as file:
            while left:
                left -= file.write(self._data(min(left, _CHUNK)))
        return 0

    def put(self, local: str, remote: str) -> int:
        (letters,), (permissions,) = self._flags.get("-mode", [""]), self._flags.get("-perm", ["777"])
        with _opened(local, "rb") as file:
            # Like HTCondor's, it does not shorten a file that it writes from its standard input.
            number = self._open(remote, letters or ("cw" if local == "-" else "cwt"), int(permissions, 8))
            while data := file.read(_CHUNK):
                self._ask("write", number, len(data), data=data)
        return self._ask("close", number)

    def read(self, remote: str, length: str) -> int:
        size = self._ask(*self._placed("read", self._open(remote, "r", 0), int(length)))
        _show(self._data(size) + b"\n")
        return size

    def write(self, remote: str, local: str, length: str = "") -> int:
        with _opened(local, "rb") as file:
            data = file.read(int(length or -1))
        return self._ask(*self._placed("write", self._open(remote, "w", 0), len(data)), data=data)

    def remove(self, remote: str) -> int:
        return self._ask("unlink", remote)

    def get_job_attr(self, name: str) -> int:
        self._show_answer("get_job_attr", name)
        return 0

    def get_job_attr_delayed(self, name: str) -> int:
        self._show_answer("get_job_attr_delayed", name)
        return 0

    def set_job_attr(self, name: str, value: str) -> int:
        return self._ask("set_job_attr", name, value)

    def set_job_attr_delayed(self, name: str, value: str) -> int:
        return self._ask("set_job_attr_delayed", name, value)

    def ulog(self, text: str) -> int:
        return self._ask("ulog", text)

    def rmdir(self, remote: str) -> int:
        return self._ask("rmall" if "-r" in self._flags else "rmdir", remote)

    def getdir(self, remote: str) -> int:
        listing = self._data(self._ask("getlongdir" if "-l" in self._flags else "getdir", remote))
        if "-l" not in self._flags:
            _show(listing)
            return 0
        lines = io.BytesIO(listing[:-1])
        for name in lines:
            _show(name + _described(_STATUS, lines.readline(), "\t"))
        return 0

    def whoami(self) -> int:
        return self._show_answer("whoami", 1024)

    def whoareyou(self, remote: str) -> int:
        return self._show_answer("whoareyou", remote, 1024)

    def link(self, old: str, new: str) -> int:
        return self._ask("symlink" if "-s" in self._flags else "link", old, new)

    def readlink(self, remote: str, length: str) -> int:
        return self._show_answer("readlink", remote, int(length))

    def stat(self, remote: str) -> int:
        return self._show_status("stat", remote, _STATUS)

    def lstat(self, remote: str) -> int:
        return self._show_status("lstat", remote, _STATUS)

    def statfs(self, remote: str) -> int:
        return self._show_status("statfs", remote, _FILE_SYSTEM)

    def access(self, remote: str, letters: str) -> int:
        return self._ask("access", remote, sum(_ACCESS[letter] for letter in set(letters)))

    def chmod(self, remote: str, mode: str) -> int:
        return self._ask("chmod", remote, int(mode, 8))

    def chown(self, remote: str, user: str, group: str) -> int:
        return self._ask("chown", remote, int(user), int(group))

    def lchown(self, remote: str, user: str, group: str) -> int:
        return self._ask("lchown", remote, int(user), int(group))

    def truncate(self, remote: str, length: str) -> int:
        return self._ask("truncate", remote, int(length))

    def utime(self, remote: str, read: str, changed: str) -> int:
        return self._ask("utime", remote, int(read), int(changed))

    def _ask(self, *words: object, data: bytes = b"") -> int:
        escaped = (re.sub(r"([\s\\])", r"\\\1", str(word), flags=re.A) for word in words)
        self._socket.sendall(os.fsencode(" ".join(escaped)) + b"\n" + data)
        answer = self._incoming.readline()
        if not answer:
            raise OSError(errno.ECONNRESET, "the server has closed the connection")
        if (number := int(answer)) < 0:
            cause = _ERRORS.get(number, errno.EINVAL)
            raise RequestRefused(cause, os.strerror(cause))
        return number

    def _data(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) != size:
            raise OSError(errno.ECONNRESET, "the server has closed the connection")
        return data

    def _open(self, remote: str, letters: str, permissions: int) -> int:
        number = self._ask("open", remote, letters, permissions)
        self._incoming.readline()  # its status
        return number

    def _placed(self, verb: str, number: int, length: int) -> list[object]:
        stride = self._flags.get("-stride", [])
        place = map(int, [*self._flags.get("-offset", ["0"]), *stride])
        return [f"s{verb}" if stride else f"p{verb}", number, length, *place]

    def _show_answer(self, *words: object) -> int:
        size = self._ask(*words)
        _show(self._data(size) + b"\n")
        return size

    def _show_status(self, verb: str, remote: str, names: Sequence[str]) -> int:
        self._ask(verb, remote)
        _show(_described(names, self._incoming.readline()))
        return 0


USAGE = {
    "fetch": "remote_file local_file",
    "put": "[-mode mode] [-perm perm] local_file remote_file",
    "remove": "remote_file",
    **dict.fromkeys(("get_job_attr", "get_job_attr_delayed"), "job_attribute"),
    **dict.fromkeys(("set_job_attr", "set_job_attr_delayed"), "job_attribute attribute_value"),
    "ulog": "text",
    "read": "[-offset offset] [-stride length skip] remote_file length",
    "write": "[-offset offset] [-stride length skip] remote_file local_file [length]",
    "rmdir": "[-r] remote_path",
    "getdir": "[-l] remote_path",
    "whoami": "",
    "link": "[-s] old_path new_path",
    **dict.fromkeys(("whoareyou", "stat", "lstat", "statfs"), "remote_path"),
    **dict.fromkeys(("readlink", "truncate"), "remote_path length"),
    **dict.fromkeys(("access", "chmod"), "remote_path mode"),
    **dict.fromkeys(("chown", "lchown"), "remote_path uid gid"),
    "utime": "remote_path actime mtime",
}


def main(arguments: Sequence[str]) -> int:
    name, *words = arguments or [""]
    if name not in USAGE:
        print("Usage:", *(f"condor_chirp {each} {form}" for each, form in USAGE.items()), sep="\n")
        return _FAILED
    flags = {}
    while words and words[0] in _FLAG_WORDS and f"[{words[0]}" in USAGE[name]:
        flag = words.pop(0)
        flags[flag], words = words[: _FLAG_WORDS[flag]], words[_FLAG_WORDS[flag] :]
    scratch = os.environ.get("_CONDOR_SCRATCH_DIR", ".")
    path = os.environ.get("_CONDOR_CHIRP_CONFIG", f"{scratch}/.chirp.config")
    if not os.path.exists(path):
        advice = (
            "Chirp serves only a job whose submit file has want_io_proxy = true or +WantRemoteUpdates = true."
        )
        print(f"Can't open {path} file. {advice}", file=sys.stderr)
        return _FAILED
    try:
        with open(path, encoding="ascii") as config:
            command: Callable[..., int] = getattr(ChirpCommand(config.read(), flags), name)
        return command(*words) % 256
    except (TypeError, ValueError, KeyError):
        print(f"condor_chirp {name} {USAGE[name]}")
        return _FAILED
    except OSError as error:
        is_refusal = isinstance(error, RequestRefused)
        advice = _ADVICE.get(error.errno or 0, "") if is_refusal else str(error.filename or "")
        print(f"chirp: couldn't {name}: {error.strerror}. {advice}".rstrip(), file=sys.stderr)
        if is_refusal and (
            name in ("fetch", "getdir") or name.startswith("get_") or (name == "put" and not flags)
        ):
            return _ABORTED
        print(f"\tError: {error.errno} ({error.strerror})")
        return _FAILED


def _opened(path: str, mode: str) -> ContextManager[BinaryIO]:
    if path == "-":
        return nullcontext(sys.stdin.buffer if mode == "rb" else sys.stdout.buffer)
    return open(path, "rb") if mode == "rb" else open(path, "wb")


def _show(data: bytes) -> None:
    sys.stdout.buffer.write(data)


def _described(names: Sequence[str], status: bytes, lead: str = "") -> bytes:
    numbers = [int(word) for word in status.split()]
    values = {
        name: time.ctime(numbers[at]) if "time" in name else numbers[at] for at, name in enumerate(names)
    }
    return "".join(f"{lead}{name}: {value}\n" for name, value in values.items()).encode()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
