"""Writing a file so that readers, and a crash, find the old one or the whole new one."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(
    path: str, *, durable: bool = False, mode: int = 0o666, many_writers: bool = False
) -> Iterator[BinaryIO]:
    """A draft, which takes the place of `path` if the block ends well. The umask narrows `mode`.

    A `durable` file is whole after a power cut too. The draft is `PATH.tmp`, so that crashes leave at most one.
    With `many_writers`, each has a draft of its own, whose name starts with a dot.
    """
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".{os.urandom(8).hex()}") if many_writers else f"{path}.tmp"
    with suppress(FileNotFoundError):
        os.unlink(draft)  # one that a crash left would keep its mode and its owner
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.filename in (None, draft):
            error.filename = path
        raise
    if durable:
        sync_folder(folder)


def replace_file(
    path: str,
    parts: Iterable[str | bytes],
    *,
    durable: bool = False,
    mode: int = 0o666,
    many_writers: bool = False,
) -> None:
    """`replacing`, for content that is at hand. Text is written as UTF-8."""
    with replacing(path, durable=durable, mode=mode, many_writers=many_writers) as file:
        file.writelines(
            part.encode(errors="surrogateescape") if isinstance(part, str) else part for part in parts
        )


def sync(path: str) -> None:
    """Put a file, or the names in a folder, on the disk."""
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # a file system with no such call
            raise
    finally:
        os.close(descriptor)


def sync_folder(path: str) -> None:
    """`sync` for a folder that we may be unable to open. Only a failing disk is an error."""
    try:
        sync(path)
    except OSError as error:
        if error.errno == errno.EIO:
            raise
