"""Paths as text, with no look at the disk."""

import re
from collections.abc import Iterator

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*://")


def is_url(text: str) -> bool:
    return "://" in text and _URL.match(text) is not None


def is_device(path: str) -> bool:
    """Such as /dev/null. The files in /dev/shm are ordinary ones, and many keep their data there."""
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def folders_above(path: str) -> Iterator[str]:
    """The innermost first, and not the root."""
    while path := path.rpartition("/")[0]:
        yield path
