"""Files and folders that are their owner's alone."""

import errno
import os
import stat
from contextlib import suppress


def token() -> str:
    """A name that no other process, on any machine, will think of."""
    return os.urandom(8).hex()


def this_host() -> str:
    return os.uname().nodename


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def own_temporary_folder(parent: str) -> str:
    """A folder for this user alone, the same for all of their processes, in one that everybody can write."""
    if not os.access(parent, os.W_OK | os.X_OK):
        import tempfile

        parent = tempfile.gettempdir()
    path = os.path.join(parent, f"stork-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "Another user made it, or can write to it", path)
    return path


def discard(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    """The whole files of a folder, in order. A folder that is not there has none."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except FileNotFoundError:
        return []
