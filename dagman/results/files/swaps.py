"""Telling that a large file or a folder is another, though its sizes, its times and its samples are as they were.

Only a ctime shows that. But a change of mode or owner, a new link and a copy of the project move the ctime too.
"""

import os
from contextlib import suppress

from dagman.results.records.record import digest_of

_SAME_COMMAND_NS = 60 * 10**9
_PRIME = 2**61 - 1
_FACTOR = 1_000_003


class FileIdentities:
    """What the file system says of one file, or of all in a folder, that no copy can keep."""

    __slots__ = ("_attributes", "_ctimes", "_inodes", "_last_changed", "changed_ns")

    def __init__(self) -> None:
        self._inodes = self._attributes = self._ctimes = 0  # each a hash over the files, in their order
        self._last_changed, self.changed_ns = "", 0

    def add(self, path: str, found: os.stat_result) -> None:
        attributes = found.st_mode ^ found.st_uid << 16 ^ found.st_gid << 48 ^ found.st_nlink << 80
        self._inodes = (self._inodes * _FACTOR + found.st_ino) % _PRIME
        self._attributes = (self._attributes * _FACTOR + attributes) % _PRIME
        self._ctimes = (self._ctimes * _FACTOR + found.st_ctime_ns) % _PRIME
        if found.st_ctime_ns > self.changed_ns:
            self._last_changed, self.changed_ns = path, found.st_ctime_ns

    def spelled(self, project: str) -> str:
        """For a record. The other methods take that text."""
        return ".".join([project, *map(_short, (self._inodes, self._attributes, self._ctimes))])

    def are_untouched_since(self, then: str) -> bool:
        return then.endswith(f".{_short(self._ctimes)}")

    def were_swapped_since(self, then: str, project: str, *, during_a_run: bool) -> bool:
        """A job may link to its input, or set its mode."""
        if self.are_untouched_since(then) or not then.startswith(f"{project}."):
            return False
        _, inodes, attributes, _ = then.split(".")
        if inodes != _short(self._inodes):
            return True
        return attributes == _short(self._attributes) and not (during_a_run or self._changed_with_folder())

    def _changed_with_folder(self) -> bool:
        """As by `chmod -R`, which also moves the ctime of a file that has that mode already."""
        try:
            folder = os.stat(os.path.dirname(os.path.realpath(self._last_changed)))
        except OSError:
            return False
        is_close = abs(folder.st_ctime_ns - self.changed_ns) < _SAME_COMMAND_NS
        return is_close and folder.st_ctime_ns > folder.st_mtime_ns


def project_identity(journal: str) -> str:
    """It differs once the project has been copied, or unpacked over itself."""
    inodes = []
    with suppress(OSError):
        inodes = [os.stat(path).st_ino for path in (os.path.dirname(journal), journal)]
    return digest_of(inodes)[:8]


def _short(number: int) -> str:
    return digest_of(number)[:8]
