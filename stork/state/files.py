"""Files that are their owner's alone, and that appear whole or not at all."""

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
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # a file system with no such call
            raise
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
