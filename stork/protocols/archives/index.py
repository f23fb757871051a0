"""The members of a zip or tar archive, as a tree of folders."""

import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from dagman.common.transfer_errors import PermanentError
from stork.protocols.driver import FOLDER, Info

_DEEPEST = 200


class Member(NamedTuple):
    info: Info
    open: Callable[[], IO[bytes] | None] = lambda: None


class ArchiveIndex:
    def __init__(self, scheme: str, file: Any) -> None:
        self.members = {"": Member(FOLDER)}  # by path, with no slash at either end
        self.names: dict[str, dict[str, None]] = {"": {}}  # in each folder
        for name, member in (_zip_members if scheme == "zip" else _tar_members)(file):
            parts = [part for part in name.split("/") if part not in ("", ".")]
            if len(parts) > _DEEPEST:
                parts = [*parts[: _DEEPEST - 1], "..."]
                member = Member(Info(problem=f"holds folders that are nested more than {_DEEPEST} deep"))
            for depth, part in enumerate(parts):
                self.names.setdefault("/".join(parts[:depth]), {})[part] = None
            if parts:
                self.members["/".join(parts)] = member  # as in unpacking, the last of a name counts
        for folder in self.names:
            if not self.members.get(folder, Member(Info())).info.is_folder:
                self.members[folder] = Member(FOLDER)


def _zip_members(file: Any) -> Iterator[tuple[str, Member]]:
    archive = zipfile.ZipFile(file)
    for entry in archive.infolist():
        mode, modified = entry.external_attr >> 16, None
        with suppress(ValueError, OverflowError):
            modified = time.mktime((*entry.date_time, 0, 0, -1))  # zip stores local time
        # No version: a member is read from its start, since only the whole has a checksum.
        info = Info(entry.file_size, modified, mode=mode & 0o777 or None)
        if entry.filename.endswith("/"):
            info = Info(is_folder=True, mode=info.mode)
        elif stat.S_ISLNK(mode):
            info = Info(problem="is a link. Copy the member that it leads to.")
        elif entry.flag_bits & 1:
            info = Info(problem="is encrypted. Copy the archive itself, and unpack it with its password.")
        yield entry.filename, Member(info, partial(archive.open, entry))


def _tar_members(file: Any) -> Iterator[tuple[str, Member]]:
    archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
    entries = archive.getmembers()
    # tarfile takes a cut or damaged header for the end.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise PermanentError(f"the archive is cut short or damaged, after {len(entries)} members")
    for entry in entries:
        opener = partial(archive.extractfile, entry)
        if entry.isdir():
            info = Info(is_folder=True, mode=entry.mode & 0o777 or None)
        elif entry.isfile():
            info = Info(entry.size, entry.mtime, str(entry.offset), mode=entry.mode & 0o777 or None)
        elif entry.issym() or entry.islnk():
            info = Info(problem="is a link to no file in the archive")
            with suppress(KeyError, RecursionError):
                if target := opener():
                    mode = entry.mode & 0o777 if entry.islnk() else 0o600  # a symlink has no real mode
                    info = Info(target.seek(0, 2), entry.mtime, mode=mode)
        else:
            info = Info(problem="is a device or a pipe")
        yield entry.name, Member(info, opener)
