"""Files that are their owner's alone, and that appear whole or not at all."""

import os
from contextlib import suppress


def token() -> str:
    """A name that no other process, on any machine, will think of."""
    return os.urandom(8).hex()


def this_host() -> str:
    return os.uname().nodename


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_whole(path: str, data: bytes, *, durable: bool) -> None:
    """Replace the file in one step. Until then it has a name that starts with a dot."""
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".{token()}")
    try:
        with open(draft, "wb", opener=open_private) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        discard(draft)
        raise
    if durable:
        sync(folder)


def sync(path: str) -> None:
    """Put a file, or the names in a folder, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def discard(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    """The whole files of a folder, in order. A folder that is not there has none."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []
