"""What the copy loop asks of a protocol."""

import errno
import hashlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from dagman.common.site import Site
from dagman.common.transfer_errors import (
    NoSpace,
    NotFound,
    PermanentError,
    TransferError,
    TransientError,
    reason_of,
)
from stork.urls import Url

CHUNK = 1 << 20
Chunks = Iterator[bytes]
Token = dict[str, Any]

_SLOWEST_DISK = 5 << 20  # bytes a second
_SMALLEST_PART, _LARGEST_PART = 2 << 20, 32 << 20
_PARTIAL_NAME = re.compile(r"stork-[0-9a-f]{20}\.part(?:ial)?")
FORMAT_1_TAG = "1:"  # starts the tag of a transfer that began in a queue of format 1
_LASTING = {
    errno.EACCES,
    errno.EEXIST,
    errno.EFBIG,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.EMLINK,
    errno.ENAMETOOLONG,
    errno.ENOSYS,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.ENOTSUP,
    errno.EPERM,
    errno.EROFS,
    errno.EXDEV,
}


class Info(NamedTuple):
    """Fresh facts about a file or folder. None is what the server does not tell."""

    size: int | None = None
    modified: float | None = None
    version: str | None = None  # differs once the content does; without it nothing is resumed
    is_folder: bool = False
    md5: str | None = None
    mode: int | None = None  # permission bits, of a folder too
    open_ended: bool = False  # of a download: a cut connection would look like its end
    has_ranges: bool = False  # of a download: `read_range` works on this file, given its `version`
    is_link: bool = False  # in a listing: a symbolic link. The other facts are those of its target.
    problem: str | None = None  # in a listing: why this entry cannot be copied, as "is a link to nothing"
    group: int | None = None  # of a local file: whom the group's bits of `mode` are for
    changed: float | None = None  # of a local file: its ctime, which no program can set back


FOLDER = Info(is_folder=True)


class RangesRefused(TransientError):
    """The file has to be read as one stream after all."""

    def __init__(self) -> None:
        super().__init__("the server does not send parts of a file")


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class Unsynced(NamedTuple):
    """A local file that a power cut could still take."""

    path: str
    partial: str | None = None  # the name that it has until its content is on the disk
    replace: bool = True


class Download(NamedTuple):
    info: Info
    offset: int  # where the chunks start
    chunks: Chunks


class ProtocolDriver(ABC):
    """One connection to one server, used by one thread at a time; only `interrupt` comes from another.

    Methods raise a TransferError, or whatever their library raises, for `explain` to class. A driver that
    has raised is closed, unless the error was NotFound."""

    time_step = 1.0  # seconds: how finely `modified` is told and kept
    has_modes = False  # whether `stat` tells permission bits, and uploads and `set_mode` apply them

    def __init__(self, url: Url, site: Site) -> None:
        self.traffic = 0  # bytes sent and received, which the watchdog reads
        self.silent_until = 0.0  # on the monotonic clock
        self.connecting = False  # so that silence means the host is down

    @abstractmethod
    def stat(self, url: Url) -> Info:
        """Raises NotFound only on the server's own word."""

    @abstractmethod
    def entries(self, folder: Url) -> Iterable[tuple[str, Info]]:
        """Every name in a folder, unchecked, or else an error: never a part of the listing.

        An Info may be empty but for `is_folder`. Links are listed with `is_link`, those to folders too.
        What is neither a file nor a folder is listed with its `problem`, and fails alone."""

    @abstractmethod
    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        """From `offset` if the file is still that `version` and the server can; otherwise from the start."""

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        """The bytes from `start` up to `end`, of a file that `has_ranges`. Once they are all taken the
        driver is ready for more. Raises `source_changed()` unless the file is still that `version`, and
        RangesRefused if the server sends something other than the range."""
        raise RangesRefused

    @abstractmethod
    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> "Upload":
        """The way to the name `url`. It may keep notes in `token`, which last once it calls `save`."""

    def upload_in_place(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> "Upload":
        """Like `upload`, with no rename. It is the same thing in a store that needs none."""
        return self.upload(url, tag, token, save)

    @abstractmethod
    def remove(self, url: Url) -> None:
        """Delete one file, or a link but not its target. It may or may not raise NotFound if there is none."""

    @abstractmethod
    def remove_folder(self, url: Url) -> None:
        """Delete a folder that is empty."""

    def is_link(self, url: Url) -> bool:
        return False

    def may_be_link(self, url: Url) -> bool:
        """True also where the server shows a link to a file as the file."""
        return self.is_link(url)

    def hides_links(self) -> bool:
        """Whether the last listing shows a linked folder as a plain one, so that only `is_link` knows."""
        return False

    def hides_dot_files(self) -> bool:
        """Whether the last listing came from a kind of server that leaves out names with a leading dot."""
        return False

    def real_path(self, folder: Url) -> str | None:
        """The folder's path with every link resolved, by which a walk sees that it goes in a circle."""
        return None

    def set_modified(self, url: Url, seconds: float) -> None:  # noqa: B027
        """Give a file its time. It is no error if the store cannot, or will not."""

    def set_mode(self, url: Url, mode: int) -> None:  # noqa: B027
        """Give a file or folder these permission bits, in a store that `has_modes`."""

    def make_folders(self, folder: Url) -> None:  # noqa: B027
        """Make a folder and those above it, in a store that has folders."""

    def unlisted(self, folder: Url) -> Iterable[str]:
        """What is left in a folder once its `entries` are deleted."""
        return ()

    def free_space(self, folder: Url) -> int | None:
        return None

    def digest(self, url: Url, algorithm: str) -> str:
        return digest_of(self.read(url).chunks, algorithm)

    def find(self, url: Url) -> Info | None:
        try:
            return self.stat(url)
        except NotFound:
            return None

    def expect_silence(self, size: int) -> None:
        """Tell the watchdog that a disk is about to work through `size` bytes; 0 when it has."""
        self.silent_until = time.monotonic() + size / _SLOWEST_DISK

    def then_silence(self, chunks: Chunks) -> Chunks:
        """The same chunks, for a server that may copy or sync them all before it answers."""
        size = 0
        for chunk in chunks:
            size += len(chunk)
            yield chunk
        self.expect_silence(size)

    def explain(self, error: Exception) -> TransferError | None:
        """Class a library's error by its remedy. None means a fault of ours, which is passed on."""
        if isinstance(error, EOFError):
            return TransientError("the server closed the connection")
        if isinstance(error, UnicodeError):
            return PermanentError("the name cannot be written in the encoding that this protocol needs")
        return explain_os_error(error) if isinstance(error, OSError) else None

    def is_alive(self) -> bool:
        """Whether it is worth using after lying idle. Does not wait."""
        return True

    def interrupt(self) -> None:  # noqa: B027
        """Make the call in progress, and every later one, fail soon."""

    def close(self) -> None:  # noqa: B027
        """Let go of the connection, without waiting for the server."""


class Upload(ABC):
    """A file on its way, which nobody sees under its final name before `publish`."""

    unsynced: Unsynced | None = None  # what `publish` left for `make_durable`
    may_defer = False  # whether that may include the rename

    @abstractmethod
    def held(self) -> int:
        """How many bytes of an earlier attempt can be built on."""

    @abstractmethod
    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        """Store all of `chunks` from `offset`, which is 0 or at most `held()`. Where the store can, the
        file gets `source.modified`, and from its first byte is no more readable than `source.mode`."""

    def part_size(self, size: int) -> int | None:
        """The length of the parts in which a file of `size` bytes can be written over several connections
        at once; the same for every attempt. None if it cannot. The three methods below then take the place
        of `held` and `write`."""
        return None

    def begin_parts(self, source: Info, stored: set[int]) -> set[int]:
        """`stored` holds the starts of the parts that earlier attempts wrote. Return those that still
        stand. If there are none, begin a new file."""
        raise NotImplementedError

    def write_part(self, driver: ProtocolDriver, chunks: Chunks, start: int, size: int) -> None:
        """Store one part, for good. Called from several threads at once and in any order, each thread with
        a `driver` of its own for the same server."""
        raise NotImplementedError

    def sync_parts(self) -> None:  # noqa: B027
        """Where `write_part` leaves it to this: have the parts written so far survive a power cut."""

    def end_parts(self, source: Info) -> None:
        """Every part is stored. Verifying and `publish` follow, as after `write`."""
        raise NotImplementedError

    @abstractmethod
    def publish(self, replace: bool) -> None:
        """Without `replace`, a store that can do so atomically refuses a file that has turned up."""

    @abstractmethod
    def discard(self) -> None: ...

    def read_back(self, offset: int) -> Chunks | None:
        """None, here and in `digest`, from a store that hides unfinished files and checks each part."""
        return None

    def digest(self, algorithm: str) -> str | None:
        return None

    def is_copy_of(self, chunks: Chunks) -> bool:
        """Where there is no `digest`: whether the stored parts agree with `chunks`, all of which it takes."""
        raise NotImplementedError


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
            raise PermanentError(f"{folder.name} is a file, not a folder")
        return folder, missing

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


class Cutter:
    """Chunks, dealt out in runs of a given size."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._left_over = b""

    def take(self, size: int) -> Chunks:
        """The next `size` bytes, or all that remain."""
        while size and (chunk := self._left_over or next(self._chunks, b"")):
            chunk, self._left_over = chunk[:size], chunk[size:]
            size -= len(chunk)
            yield chunk

    def rest(self) -> Chunks:
        if self._left_over:
            yield self._left_over
        yield from self._chunks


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


def start_of(info: Info, offset: int, version: str | None) -> int:
    """Where a read starts that was asked to go on from `offset` of `version`."""
    return offset if version and info.version == version and offset <= (info.size or 0) else 0


def source_changed() -> TransientError:
    return TransientError("the file changed while it was being read")


def not_a_file() -> PermanentError:
    return PermanentError("is a folder, not a file. End its name with / to copy the files in it.")


def folder_in_the_way() -> PermanentError:
    return PermanentError("is a folder, not a file. End its name with / to copy into it.")


def cannot_rename(said: str) -> PermanentError:
    return PermanentError(
        f"the server took the file, and does not rename it: {said}. To write under the final name, "
        "copy again with --inplace (inplace = true in a submit file)."
    )


def already_there() -> PermanentError:
    return PermanentError("a different file is already there. Remove it, or let the transfer replace it.")


def hashed(chunks: Chunks, digest: Hash) -> Chunks:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk


def digest_of(chunks: Chunks, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@lru_cache(maxsize=256)  # the files of a folder often share their second
def seconds_of(date: str) -> float | None:
    """The time that a date in an HTTP header stands for."""
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(date)) else None
    return None


def explain_os_error(error: OSError) -> TransferError:
    if type(error).__module__ == "ssl":  # its numbers are not the system's
        return TransientError(f"the secure connection broke: {reason_of(error)}")
    if isinstance(error, FileNotFoundError):
        return NotFound()
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NoSpace(reason_of(error))
    if error.errno in _LASTING or isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError):
        return PermanentError(reason_of(error))
    return TransientError(reason_of(error))
