"""Noticing that dagman was upgraded or removed under a running scheduler."""

import os

import stork


def _stamp() -> tuple[int, int] | None:
    try:
        found = os.stat(stork.__file__)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


_AT_START = _stamp()


def has_changed() -> bool:
    """If so, a module that is imported now may be missing, or not fit those that were imported before."""
    return _stamp() != _AT_START
