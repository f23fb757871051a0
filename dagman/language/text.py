"""Opening the files that users name. A pipe among them must not make the manager wait."""

import errno
import os
import stat
from typing import BinaryIO, TextIO


def open_text(path: str) -> TextIO:
    if stat.S_ISFIFO(os.stat(path).st_mode):
        raise OSError(errno.ESPIPE, "it is a pipe, which can be read only once", path)
    return open(path, encoding="utf-8-sig", errors="surrogateescape")


def open_to_append(path: str) -> BinaryIO:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o666))


def shown(path: str) -> str:
    """A path as the user would type it."""
    try:
        return path.removeprefix(os.getcwd() + "/")
    except OSError:
        return path
