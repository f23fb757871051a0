"""The files in which a machine's owners state their conditions, where the pools of every user find them.

    /etc/dagman/lend.toml               an administrator's
    /var/tmp/dagman-lend-USER.toml      any user's, unless the first has `owners = [NAME, ...]` and leaves USER out

They are TOML as far as they need to be, since a host's Python may have no reader for it.
"""

from __future__ import annotations

import codecs
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any, Callable, Iterator, NamedTuple

from ..system.users import user_name
from .conditions import READERS

FOLDER_VARIABLE = "DAGMAN_LEND_FOLDER"  # holds both kinds of file instead
_PREFIX, _SUFFIX = "dagman-lend-", ".toml"
_MOST_BYTES = 1 << 16
_SETTLE_SECONDS = 2  # a folder that has changed so lately may change again under the same time
_PAIR = r"""\s*([\w-]+)\s*=\s*("[^"]*"|'[^']*'|\[[^\]]*\]|[^\s"'\[,{}#][^"',{}#]*)\s*,?"""
_WRAPPING = r"^\s*(?:\[lend\]|lend\s*=\s*\{)"
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')  # as mail and editors bend them
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **READERS,
    "closed": (lambda text: bool(("false", "true").index(text.lower())), "true or false"),
    "owners": (lambda text: re.findall(r"""[^\s,"'\[\]]+""", text), 'names, such as ["ana"]'),
}


class OwnerFile(NamedTuple):
    path: str
    user: str
    values: dict[str, Any]
    fault: str = ""  # why it cannot be understood, and what to do about it


def administrators_path() -> str:
    return os.path.join(os.environ.get(FOLDER_VARIABLE) or "/etc/dagman", "lend.toml")


def own_path() -> str:
    return os.path.join(_users_folder(), _PREFIX + user_name(os.getuid()) + _SUFFIX)


def may_be_stated_by_us() -> bool:
    return _counts(user_name(os.getuid()), read_file(administrators_path()))


def _counts(user: str, administrators: OwnerFile | None) -> bool:
    return not administrators or user in administrators.values.get("owners", [user])


def _users_folder() -> str:
    # /var/tmp is each machine's own, and outlasts a restart.
    return os.environ.get(FOLDER_VARIABLE) or "/var/tmp"


class OwnerFiles:
    """Made to be asked twice a second."""

    def __init__(self) -> None:
        self._listed_at: int | None = None  # the time of the folder
        self._paths: list[str] = []

    def read(self) -> list[OwnerFile]:
        """Those that count."""
        first = read_file(administrators_path())
        users = (file for file in map(read_file, self._users_paths()) if file)
        return [*([first] if first else []), *(file for file in users if _counts(file.user, first))]

    def _users_paths(self) -> list[str]:
        folder = _users_folder()
        with suppress(OSError):  # what was found before stands
            status = os.stat(folder)
            if status.st_mtime_ns != self._listed_at or time.time() - status.st_mtime < _SETTLE_SECONDS:
                names = (name for name in os.listdir(folder) if name.startswith(_PREFIX))
                self._paths = sorted(os.path.join(folder, name) for name in names if name.endswith(_SUFFIX))
                self._listed_at = status.st_mtime_ns
        return self._paths


def read_file(path: str) -> OwnerFile | None:
    """None only if there is no such file."""
    user = "root"
    try:
        status = os.stat(path) if path == administrators_path() else os.lstat(path)
        user = user_name(status.st_uid)
        if not stat.S_ISREG(status.st_mode):
            return OwnerFile(path, user, {}, f"{path} is no plain file. Ask {user} to make it one")
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(_MOST_BYTES) or b""
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        return OwnerFile(
            path, user, {}, f"cannot read {path}: {error.strerror}. Ask {user} to let all read it"
        )
    try:
        return OwnerFile(path, user, _parse(data))
    except ValueError as error:
        return OwnerFile(path, user, {}, f"{path}{error}. Ask {user} to mend the file")


def _parse(data: bytes) -> dict[str, Any]:
    """The message of its ValueError goes after the file's name."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    values: dict[str, Any] = {}
    for number, row in enumerate(
        data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines(), 1
    ):
        for key, text in _pairs(row, number):
            if key not in _READERS:
                raise ValueError(f':{number}: there is no setting "{key[:40]}", only {", ".join(_READERS)}')
            if key in values:
                raise ValueError(f":{number}: {key} is given twice")
            read, wanted = _READERS[key]
            try:
                values[key] = read(text)
            except ValueError:
                raise ValueError(f":{number}: {key} must be {wanted}") from None
    if not values:
        raise ValueError(" states no condition")
    return values


def _pairs(row: str, number: int) -> Iterator[tuple[str, str]]:
    """The line `lend = { ... }` of a borrower's settings may be pasted as it is, and a key spelled as its flag is."""
    rest = re.sub(_WRAPPING, "", row.translate(_STRAIGHT_QUOTES))
    while pair := re.match(_PAIR, rest):
        yield pair[1].lower().replace("-", "_"), pair[2].strip().strip("\"'")
        rest = rest[pair.end() :]
    if rest.partition("#")[0].strip() not in ("", "}"):
        raise ValueError(f':{number}: a line must look like keyboard_idle = "15 min"')
