"""Paths as text, with no look at the disk."""

from collections.abc import Iterator


def folders_above(path: str) -> Iterator[str]:
    """The innermost first, and not the root."""
    while path := path.rpartition("/")[0]:
        yield path
