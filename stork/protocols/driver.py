"""What the copy loop asks of a protocol."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from dagman.common.site import Site
from dagman.common.transfer_errors import (
    NotFound,
    PermanentError,
    TransferError,
    TransientError,
)
from stork.protocols.chunks import Chunks, digest_of
from stork.protocols.errors import (
    RangesRefused,
    explain_os_error,
)
from stork.urls import Url

Token = dict[str, Any]
_SLOWEST_DISK = 5 << 20  # bytes a second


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
    weak_version: str | None = None  # a weak ETag: it can show a change, but does not vouch for the bytes
    stated_md5: str | None = None  # of a whole download: what its server says that it sends


FOLDER = Info(is_folder=True)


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
    server_time: float | None = None  # what the server's clock showed at its last answer, if it tells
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

    def read_unless(self, url: Url, is_too_soon: Callable[[Info], bool]) -> Download | Info:
        """From the start, or only the file's facts if they say to wait. The driver is then ready for more.
        As it stands, it suits a `read` whose chunks may be left untaken."""
        download = self.read(url)
        return download.info if self.can_wait_for(url) and is_too_soon(download.info) else download

    def can_wait_for(self, url: Url) -> bool:
        """Whether a file may be looked at first, and read only once it has settled."""
        return True

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        """The bytes from `start` up to `end`, of a file that `has_ranges`. Once they are all taken the
        driver is ready for more. Raises `SourceChanged` unless the file is still that `version`, and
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

    def may_list_short(self) -> bool:
        """Whether the last listing came from a kind of server that can leave out any name, and not say so."""
        return False

    def doubt_of_listing(self) -> str:
        """For the user: what the last listing may lack, if its server gave cause to think so."""
        return ""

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


def start_of(info: Info, offset: int, version: str | None) -> int:
    """Where a read starts that was asked to go on from `offset` of `version`."""
    return offset if version and info.version == version and offset <= (info.size or 0) else 0


@lru_cache(maxsize=256)  # the files of a folder often share their second
def seconds_of(date: str) -> float | None:
    """The time that a date in an HTTP header stands for."""
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        return mktime_tz(parts) if (parts := parsedate_tz(date)) else None
    return None
