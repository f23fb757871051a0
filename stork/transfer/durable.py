"""Getting finished files safely onto the disk, many for the price of one."""

import errno
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from stork.protocols.driver import explain_os_error
from stork.state.files import sync
from stork.transfer.attempt import Result
from stork.urls import Url

_MANY = 16  # files, from which one sync of their whole file system is cheaper than one each


def make_durable(results: Iterable[Result]) -> None:
    """Call this on a group of results before recording them as done: they then survive a power cut.
    It is free for remote destinations. If it raises, attempt the whole group again."""
    files = [result.unsynced for result in results if result.unsynced]
    folders = {file.rpartition("/")[0] or "/" for file in files}
    at_once = len(files) >= _MANY and sys.platform == "linux"
    synced: set[int] = set()
    for path in folders if at_once else (*files, *folders):
        try:
            # A file that its user has moved on already, or a folder that may only be written to.
            with suppress(FileNotFoundError, PermissionError):
                if not at_once:
                    sync(path)
                elif (device := os.stat(path).st_dev) not in synced:
                    _sync_file_system(path)
                    synced.add(device)
        except OSError as error:
            if error.errno != errno.EINVAL:  # a file system that has no sync for folders
                explained = explain_os_error(error)
                explained.url = Url("file", path)
                raise explained from None


def _sync_file_system(folder: str) -> None:
    import ctypes

    handle = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(handle):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(handle)
