"""Where files go that are in an output's way: `NAME.files/kept/` and `NAME.files/failed/`."""

import os
import time
from contextlib import suppress
from functools import cached_property
from urllib.parse import quote
from zlib import crc32

from dagman.common import kept_files
from dagman.common.kept_files import Keeper
from dagman.folder.layout import RunFolder

_LONGEST_NAME = 200


class Places:
    """What is put here may come from a private folder, so each run's and each node's folder is private."""

    def __init__(self, run: RunFolder) -> None:
        self._base = os.path.join(os.path.dirname(run.dag_file), "")
        self._files = f"{run.dag_file.removesuffix('.dag')}.files"
        self._kept = ""  # this run's folder

    def key(self, path: str) -> str:
        """From the DAG's folder, if it lies there."""
        return path.removeprefix(self._base)

    def is_or_holds_own_files(self, path: str) -> bool:
        return self._files.startswith(os.path.join(path, "")) or path == self._files

    def is_among_own_files(self, path: str) -> bool:
        return path.startswith(f"{self._files}/")

    def keep(self, path: str, how: Keeper, nearby: str, source: str | None = None) -> str:
        """For good. `source` is where the file is now, if it has left `path`. Returns the folder."""
        name = self.key(path).lstrip("/")
        while not self._kept or os.path.lexists(os.path.join(self._kept, name)):
            self._kept = _new_private_folder(f"{self._files}/kept/{time.strftime('%Y-%m-%d_%H%M%S')}")
        kept_files.keep(source or path, os.path.join(self._kept, name), how, nearby)
        return self._kept

    def is_kept(self, path: str) -> bool:
        """Whether an earlier run has kept a copy of the file as it is now."""
        now, name = os.stat(path), self.key(path).lstrip("/")
        for folder in self._of_earlier_runs:
            with suppress(OSError):
                then = os.stat(os.path.join(folder, name))
                if (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns):
                    return True
        return False

    @cached_property
    def _of_earlier_runs(self) -> list[str]:
        try:
            return [f"{self._files}/kept/{name}" for name in os.listdir(f"{self._files}/kept")]
        except OSError:
            return []

    def keep_leftover(self, node: str, path: str, nearby: str) -> str:
        """Until the node fails again or succeeds. Returns the folder."""
        name = self._failed_name(node)
        folder = f"{self._files}/failed/{name}"
        self._failed.setdefault(name.casefold(), name)
        os.makedirs(folder, 0o700, exist_ok=True)
        place = os.path.join(folder, self.key(path).lstrip("/"))
        if os.path.lexists(place):
            discard_tree(place)
        kept_files.keep(path, place, os.rename, nearby)
        return folder

    def discard_leftovers(self, node: str) -> None:
        if self._failed and (name := self._failed_name(node)).casefold() in self._failed:
            discard_tree(f"{self._files}/failed/{name}")

    def backups(self, node: str) -> str:
        """Where a DATA node's transfers put what they replace, until the node ends."""
        return f"{self._files}/.replaced-{_short(quote(node, safe=''))}.{crc32(node.encode()):08x}"

    def tidy(self) -> None:
        for folder in (f"{self._files}/failed", self._files):
            with suppress(OSError):
                os.rmdir(folder)

    @cached_property
    def _failed(self) -> dict[str, str]:
        """The names in `failed/`, by their spelling without case."""
        try:
            return {name.casefold(): name for name in os.listdir(f"{self._files}/failed")}
        except OSError:
            return {}

    def _failed_name(self, node: str) -> str:
        """Distinct nodes get distinct folders, also where the file system ignores case."""
        name = quote(node, safe="+")
        is_plain = (
            len(name) <= _LONGEST_NAME and name.strip(".") and self._failed.get(name.casefold(), name) == name
        )
        return name if is_plain else f"{_short(name)}.{crc32(node.encode()):08x}"


def discard_tree(top: str) -> None:
    with suppress(OSError):
        if os.path.islink(top) or not os.path.isdir(top):
            kept_files.discard(top)
            return
    for folder, inner, names in os.walk(top, topdown=False):
        for name in (*names, *inner):
            with suppress(OSError):  # a colleague's
                kept_files.discard(os.path.join(folder, name))
        with suppress(OSError):
            os.rmdir(folder)


def _short(name: str) -> str:
    return name[:_LONGEST_NAME]


def _new_private_folder(path: str) -> str:
    while True:
        try:
            os.makedirs(path, 0o700)
        except FileExistsError:  # of the same second, or of one that a clock set back has brought again
            if not os.path.lexists(path):
                raise
            path += "+"
        else:
            return path
