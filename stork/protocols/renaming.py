"""Stores in which a file is written under a partial name and then renamed, and their uploads."""

import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress

from dagman.common.transfer_errors import (
    NotFound,
    PermanentError,
    TransferError,
    TransientError,
)
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import Info, ProtocolDriver, Token, Upload
from stork.protocols.errors import file_in_the_way
from stork.urls import Url

_SMALLEST_PART, _LARGEST_PART = 2 << 20, 32 << 20
_PARTIAL_NAME = re.compile(r"stork-[0-9a-f]{20}\.part(?:ial)?")
FORMAT_1_TAG = "1:"  # starts the tag of a transfer that began in a queue of format 1


class RenamingDriver(ProtocolDriver):
    """A store in which a file is written under another name in its folder, and then renamed."""

    can_resume = True
    can_rename = True  # if not, every file is written in place
    can_write_ranges = False

    @abstractmethod
    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        """Make missing folders, and return once the server has confirmed that it holds every byte.
        Times and modes are as in `Upload.write`."""

    def write_range(self, url: Url, chunks: Chunks, start: int) -> None:
        """If it `can_write_ranges`: write into a file that exists, at any place and while other connections
        do, and leave the rest as it is. Return once the server has confirmed every byte."""
        raise NotImplementedError

    @abstractmethod
    def rename(self, old: Url, new: Url, replace: bool) -> None:
        """Raises `cannot_rename(...)` if the server takes files, but does not rename them."""

    def rename_and_find(self, old: Url, new: Url, replace: bool) -> Info | None:
        """What stands under the new name afterwards. A driver may ask both in one round trip."""
        self.rename(old, new, replace)
        return self.find(new)

    @abstractmethod
    def make_folder(self, url: Url) -> None:
        """Its parent exists. It is no error if another transfer has made it meanwhile."""

    def replace_in_steps(self, old: Url, new: Url, rename: Callable[[Url, Url], object]) -> None:
        """For a server that renames onto no file: the older one steps aside, and returns if need be."""
        aside = old.with_path(old.written_path + ".old")
        rename(new, aside)
        try:
            rename(old, new)
        except TransferError:
            rename(aside, new)
            raise
        self.remove(aside)

    def removes_own_file(self, url: Url) -> bool:
        """For a server that writes over no file: delete `url` if it is a partial one. Whether it was."""
        if is_own := is_partial(url.name) and self.find(url) is not None:
            self.remove(url)
        return is_own

    def may_be_link(self, url: Url) -> bool:
        return True

    def make_folders(self, folder: Url) -> None:
        for missing in self.missing_folders(folder)[1]:
            self.make_folder(missing)

    def missing_folders(self, folder: Url) -> tuple[Url, list[Url]]:
        """The deepest folder that exists on the way to `folder`, and those to make below it."""
        missing: list[Url] = []
        while folder.name and not (found := self.find(folder)):
            missing.insert(0, folder)
            folder = folder.parent
        if folder.name and found and not found.is_folder:
            raise file_in_the_way(folder.name)
        if missing and self._is_file(missing[0]):
            raise file_in_the_way(missing[0].name)
        return folder, missing

    def why_no_folder(self, folder: Url) -> PermanentError | None:
        """For a file that has the name of this folder, or of one above it."""
        while folder.name:
            with suppress(PermanentError):  # as some servers answer for a path through a file
                if found := self.find(folder):
                    return None if found.is_folder else file_in_the_way(folder.name)
            if self._is_file(folder):
                return file_in_the_way(folder.name)
            folder = folder.parent
        return None

    def _is_file(self, folder: Url) -> bool:
        """Of a folder that was not found. Most stores do not find a file by its name with a slash."""
        with suppress(PermanentError):
            found = self.find(folder.with_path(folder.written_path.rstrip("/")))
            return found is not None and not found.is_folder
        return False

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return RenamedUpload(self, url, tag) if self.can_rename else InPlaceUpload(self, url, token, save)

    def upload_in_place(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return InPlaceUpload(self, url, token, save)


class FileUpload(Upload):
    """Writes one file, at `written`, through a RenamingDriver."""

    def __init__(self, driver: RenamingDriver, url: Url, written: Url) -> None:
        self._driver = driver
        self._url = url
        self._written = written
        self._size: int | None = None

    def held(self) -> int:
        info = self._driver.find(self._written) if self._driver.can_resume else None
        return (info and info.size) or 0

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        self._size = source.size
        self._driver.write(self._written, chunks, offset, source)

    def part_size(self, size: int) -> int | None:
        return _part_size(size) if self._driver.can_write_ranges else None

    def begin_parts(self, source: Info, stored: set[int]) -> set[int]:
        self._size = source.size
        there = self._driver.find(self._written) if stored else None
        length, part = (there and there.size) or 0, _part_size(source.size or 0)
        if standing := {start for start in stored if min(start + part, source.size or 0) <= length}:
            return standing
        self._driver.write(self._written, iter(()), 0, source._replace(size=0))
        return set()

    def write_part(self, driver: ProtocolDriver, chunks: Chunks, start: int, size: int) -> None:
        assert isinstance(driver, RenamingDriver)
        driver.write_range(self._written, chunks, start)

    def end_parts(self, source: Info) -> None:
        if source.modified is not None:
            self._driver.set_modified(self._written, source.modified)

    def discard(self) -> None:
        with suppress(NotFound):
            self._driver.remove(self._written)

    def read_back(self, offset: int) -> Chunks:
        version = self._driver.stat(self._written).version
        download = self._driver.read(self._written, offset, version)
        return download.chunks if download.offset == offset else iter(())

    def digest(self, algorithm: str) -> str:
        return self._driver.digest(self._written, algorithm)

    def _check_published(self, there: Info | None) -> None:
        """A server may answer that all went well, and have put the file elsewhere or nowhere."""
        if there is None or there.is_folder:
            raise TransientError("the server reported success, but has no file of this name")
        if self._size is not None and there.size not in (None, self._size):
            raise TransientError(f"the server reported success, but holds {there.size} of {self._size} bytes")


class RenamedUpload(FileUpload):
    def __init__(self, driver: RenamingDriver, url: Url, tag: str) -> None:
        super().__init__(driver, url, partial_of(url, tag))

    def publish(self, replace: bool) -> None:
        self._check_published(self._driver.rename_and_find(self._written, self._url, replace))


class InPlaceUpload(FileUpload):
    """Writes under the final name. The token says whether the file there is ours, to resume or delete."""

    def __init__(self, driver: RenamingDriver, url: Url, token: Token, save: Callable[[], None]) -> None:
        super().__init__(driver, url, url)
        self._token = token
        self._save = save

    def held(self) -> int:
        return super().held() if "in_place" in self._token and self._is_ours() else 0

    def part_size(self, size: int) -> int | None:
        """A file with holes would have the length of a whole one."""
        return None

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        if "in_place" not in self._token:
            self._token["in_place"] = self._state()
            self._save()
        super().write(chunks, offset, source)

    def publish(self, replace: bool) -> None:
        self._check_published(self._driver.find(self._url))

    def discard(self) -> None:
        """An older file that the server never let us write over is not ours."""
        if "in_place" in self._token and "verified" not in self._token and self._is_ours():
            super().discard()

    def _is_ours(self) -> bool:
        return bool(self._state() != self._token["in_place"])

    def _state(self) -> str:
        with suppress(PermanentError):  # there is none, or we may only write
            there = self._driver.stat(self._url)
            return f"{there.size} {there.modified} {there.version}"
        return ""


def _part_size(size: int) -> int:
    """A kill loses the parts that are on their way, so they are a small share of the file."""
    return min(max(size // 64 // CHUNK * CHUNK, _SMALLEST_PART), _LARGEST_PART)


def is_partial(name: str) -> bool:
    return name.startswith("stork-") and _PARTIAL_NAME.fullmatch(name) is not None


def partial_of(url: Url, tag: str) -> Url:
    """The name follows from the tag, so even a partial file that no token mentions can be found.
    It has no leading dot, which FTP servers refuse, and does not end in .part, which Nextcloud refuses."""
    folder, _, name = url.written_path.rpartition("/")
    unique = hashlib.blake2s(os.fsencode(f"{tag.removeprefix(FORMAT_1_TAG)}/{name}"), digest_size=10)
    suffix = "part" if tag.startswith(FORMAT_1_TAG) else "partial"
    return url.with_path(f"{folder}/stork-{unique.hexdigest()}.{suffix}")
