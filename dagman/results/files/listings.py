"""Finding the names that fit a pattern, without listing a folder of samples anew for the node of each."""

import glob
import os
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

_SETTLED_NS = 2_000_000_000  # some file systems keep the time of a folder only to the second
_MOST_FOLDERS = 100


class _FolderNames(NamedTuple):
    version: tuple[int, int, int] | None  # the folder's inode and times, unless it had only just changed
    names: str  # each between two slashes. One text is searched far quicker than a list.


class Listings:
    def __init__(self, base: str) -> None:
        self._base = base
        self._listings: dict[str, _FolderNames] = {}
        self.names_read: Counter[str] = Counter()  # by folder

    def fitting(self, key: str, *, may_be_old: bool = False) -> list[str]:
        """The keys that fit one in which only `*` is special."""
        folder, last = os.path.split(key)
        if "*" in folder or last == "**":
            self.names_read[folder_of(key)] += self._names(folder_of(key), may_be_old=True).count("/")
            return glob.glob(_escaped(key), root_dir=self._base, recursive=True)
        names, pattern = self._names(folder or ".", may_be_old=may_be_old), _escaped(last)
        piece, found, end = max(last.split("*"), key=len), [], 0
        while end + 1 < len(names) and (place := names.find(piece, end + 1)) >= 0:
            end = names.index("/", place)
            name = names[names.rindex("/", 0, place) + 1 : end]
            if fnmatchcase(name, pattern) and (name[0] != "." or last[0] == "."):
                found.append(os.path.join(folder, name))
        return found

    def _names(self, folder: str, *, may_be_old: bool) -> str:
        known, path = self._listings.get(folder), os.path.join(self._base, folder)
        if known and may_be_old:
            return known.names
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))  # which makes NFS ask its server
            found = os.stat(path)
            version = found.st_ino, found.st_mtime_ns, found.st_ctime_ns
            if known and known.version == version:
                return known.names
            is_settled = time.time_ns() - found.st_ctime_ns > _SETTLED_NS
            names = os.listdir(path)
        except (OSError, ValueError):
            return ""
        self.names_read[folder] += len(names)
        if not known and len(self._listings) >= _MOST_FOLDERS:
            self._listings.clear()
        listing = self._listings[folder] = _FolderNames(
            version if is_settled else None, "/".join(["", *names, ""])
        )
        return listing.names


def folder_of(pattern: str) -> str:
    """The deepest that holds all which fits it."""
    return os.path.dirname(pattern.partition("*")[0]) or "."


def within(key: str, in_order: Sequence[str]) -> Iterator[str]:
    """Those that lie in this folder, or fit this pattern."""
    start = key.partition("*")[0] if "*" in key else f"{key}/"
    later = (in_order[place] for place in range(bisect_left(in_order, start), len(in_order)))
    for each in takewhile(lambda each: each.startswith(start), later):
        if "*" not in key or fnmatchcase(each, key) or fnmatchcase(each, f"{key}/*"):
            yield each


def _escaped(key: str) -> str:
    return "*".join(map(glob.escape, key.split("*")))
