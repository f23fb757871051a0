"""Getting finished files safely onto the disk and under their names, many for the price of one."""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

from dagman.common.transfer_errors import TransferError, TransientError
from dagman.common.whole_files import sync
from stork.protocols.errors import explain_os_error
from stork.protocols.local import rename
from stork.transfer.options import CopyResult
from stork.urls import Url

_MANY = 16  # files, from which one sync of their whole file system is cheaper than one each


def make_durable(results: Sequence[CopyResult]) -> dict[int, TransferError]:
    """Call this on a group of results before recording them as done: they then survive a power cut.
    It is free for remote destinations. Returns why some must be attempted again, by their index.

    Contents reach the disk first and names after them, so that no cut leaves a torn file under its name."""
    local = {index: result.unsynced for index, result in enumerate(results) if result.unsynced}
    failures: dict[int, TransferError] = {}
    unsynced = _sync_all([file.partial or file.path for file in local.values()])
    for index, file in local.items():
        try:
            if error := unsynced.get(file.partial or file.path):
                raise error
            if file.partial:
                rename(file.partial, file.path, file.replace)
        except (OSError, TransferError) as error:
            failures[index] = _explained(error, file.path)
            if file.partial:
                with suppress(OSError):  # after a failed sync it may read back well, and not be on the disk
                    os.unlink(file.partial)
    named = {index: _folders_above(os.path.dirname(file.path)) for index, file in local.items()}
    if unsynced := _sync_all({folder for folders in set(named.values()) for folder in folders}):
        for index, folders in named.items():
            for folder in unsynced.keys() & folders:
                failures.setdefault(index, _explained(unsynced[folder], folder))
    return failures


def sync_folders(folders: Iterable[Url]) -> None:
    """Have the deletions in those that are local survive a power cut."""
    for path, error in _sync_all({folder.path for folder in folders if folder.is_local}).items():
        raise _explained(error, path)


@lru_cache(maxsize=1024)
def _folders_above(folder: str) -> tuple[str, ...]:
    """The folder and its parents on the same file system, any of which a transfer may have made."""
    parent = os.path.dirname(folder)
    return (folder,) if parent == folder or os.path.ismount(folder) else (folder, *_folders_above(parent))


def _sync_all(paths: Collection[str]) -> dict[str, OSError]:
    """The paths that could not be synced."""
    if len(paths) >= _MANY and sys.platform == "linux":
        with suppress(OSError):  # one by one, then, which also tells which file it is
            folders = {os.path.dirname(path) for path in paths}
            for folder in {os.stat(folder).st_dev: folder for folder in folders}.values():
                _sync_file_system(folder)
            return {}
    failures = {}
    for path in paths:
        try:
            # A file that its user has moved on already, or a folder that may only be written to.
            with suppress(FileNotFoundError, PermissionError):
                sync(path)
        except OSError as error:
            failures[path] = error
    return failures


def _explained(error: OSError | TransferError, path: str) -> TransferError:
    if isinstance(error, FileNotFoundError):
        error = TransientError("its partial file was deleted by another program")
    explained = explain_os_error(error) if isinstance(error, OSError) else error
    explained.url = Url("file", path)
    return explained


def _sync_file_system(folder: str) -> None:
    import ctypes

    handle = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(handle):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(handle)
