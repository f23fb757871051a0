"""The data files in a package of the user's, which count as a part of its code and travel with it."""

import os
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

from dagman.api.functions.fingerprint import digest_of_plain
from dagman.api.functions.modules import Source
from dagman.api.functions.segments import LargeSegment, Segments, SegmentStore

_MOST_BYTES = 64 * 2**20  # of one package; larger files stay where they are, and count by size and time
_FINDS_OWN_FILES = re.compile(rb"__file__|__path__|resources|pkgutil")
_NO_DATA = (".py", ".pyc", ".pyi", ".so", "~")


class PackageData(NamedTuple):
    files: Mapping[str, tuple[int, Segments]]  # the mode and the contents, by the name below its folder
    digest: bytes


class DataFiles:
    def __init__(self, store: SegmentStore) -> None:
        self._store = store
        self._read: dict[tuple[str, tuple[bytes, ...]], PackageData] = {}

    def of(self, modules: Mapping[str, Source]) -> dict[str, PackageData]:
        """By folder, for those of the top-level packages that have any."""
        found = {}
        for package in (each for name, each in modules.items() if "." not in name and each.origin):
            for folder in package.folders or ():
                inside = [each for name, each in modules.items() if name.partition(".")[0] == package.name]
                if (key := (folder, tuple(each.digest for each in inside))) not in self._read:
                    self._read[key] = self._data(folder, b"".join(each.text or b"" for each in inside))
                if self._read[key].digest:
                    found[folder] = self._read[key]
        return found

    def _data(self, folder: str, code: bytes) -> PackageData:
        holds_the_results = f"{os.getcwd()}/".startswith(f"{folder}/")
        if holds_the_results or not _FINDS_OWN_FILES.search(code):
            return PackageData({}, b"")
        files: dict[str, tuple[int, Segments]] = {}
        digests: list[object] = []
        room = _MOST_BYTES
        for name in sorted(_named_files(folder, os.fsdecode(code))):
            status = os.stat(path := os.path.join(folder, name))
            if status.st_size > room:
                digests.append((name, status.st_size, status.st_mtime_ns))
                continue
            room -= status.st_size
            with open(path, "rb") as file:
                (data,) = self._store.cut(file.read())
            files[name] = status.st_mode & 0o777, (data,)
            digests.append((name, data.digest if isinstance(data, LargeSegment) else sha256(data).digest()))
        return PackageData(files, digest_of_plain(digests) if digests else b"")


def _named_files(folder: str, code: str) -> Iterator[str]:
    """Those whose name, ending or folder the code mentions. So a new README makes nothing run again."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each != "__pycache__" and not each.startswith(".")]
        below = os.path.relpath(parent, folder)
        is_named = (
            below != "." and "__init__.py" not in names and any(each in code for each in below.split("/"))
        )
        for name in names:
            stem, ending = os.path.splitext(name)
            is_mentioned = is_named or (ending or stem) in code or f'"{stem}' in code or f"'{stem}" in code
            path = os.path.join(parent, name)
            is_data = not (name.startswith(".") or name.endswith(_NO_DATA))
            if is_mentioned and is_data and os.path.isfile(path) and os.access(path, os.R_OK):
                yield os.path.normpath(os.path.join(below, name))
