"""Looking at a store, and turning a folder or a pattern into the single files to copy."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from dagman.common.transfer_errors import NotFound, PermanentError
from stork.protocols.driver import Info, ProtocolDriver
from stork.protocols.renaming import RenamingDriver, partial_of
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache
from stork.transfer.patterns import Filters, fixed_part
from stork.transfer.walk import Links, Walk, WalkEntry
from stork.urls import Url

ANY_MODE = 0o777
_BYTES_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}  # of those that `os.fsdecode` escapes


class ListedFile(NamedTuple):
    name: str  # a path below the source and the destination, empty for the source itself
    size: int | None = None  # where the listing tells it
    widest_mode: int = ANY_MODE  # see `FileCopy`
    problem: PermanentError | None = None  # why it cannot be copied


class Pair(NamedTuple):
    source: Url
    destination: Url
    size: int | None
    widest_mode: int = ANY_MODE


def stat(drivers: DriverCache, url: Url) -> Info:
    """Fresh facts about a file or folder. Raises NotFound, and never for a server that is down."""
    with BorrowedDrivers(drivers) as loan, loan.borrow(url) as driver:
        info = driver.stat(url)
        drivers.seen_times.note(driver, url, info)
        return info


def find(drivers: DriverCache, url: Url) -> Info | None:
    with BorrowedDrivers(drivers) as loan, loan.borrow(url) as driver:
        return driver.find(url)


def free_space(drivers: DriverCache, folder: Url) -> int | None:
    """The bytes free in a folder, which need not exist yet, or None where the protocol cannot tell."""
    with BorrowedDrivers(drivers) as loan, loan.borrow(folder) as driver:
        return driver.free_space(folder)


def why_no_folder(drivers: DriverCache, folder: Url) -> PermanentError | None:
    """For a file that stands where this folder is needed. In a bucket, the two can share a name."""
    with BorrowedDrivers(drivers) as loan, loan.borrow(folder) as driver:
        cause = driver.why_no_folder(folder) if isinstance(driver, RenamingDriver) else None
    return PermanentError(cause.reason, folder) if cause else None


def is_tree(drivers: DriverCache, source: Url, recursive: bool) -> bool:
    """Whether it is a folder or a pattern. No server is asked, unless `recursive`."""
    return source.has_wildcard or source.is_folder or (recursive and stat(drivers, source).is_folder)


class Listing:
    """The single files that a request stands for, one folder's listing at a time.

    - One file goes to `destination`, or into it if that ends in `/`.
    - The files of a folder go into `destination`; with `recursive`, its subfolders too.
    - What `*` matches goes into `destination`, keeping its path from the first part that has a `*`.

    With `make_folders` it makes those that no file would: the empty ones, and the private ones, which must
    be so before a file goes in.
    """

    def __init__(
        self,
        drivers: DriverCache,
        source: Url,
        destination: Url,
        recursive: bool = False,
        filters: Filters | None = None,
        *,
        links: Links = "follow",
        make_folders: bool = True,
        looks_for_hidden: bool = False,
    ) -> None:
        self._drivers, self._source, self._destination = drivers, source, destination
        self._recursive, self._filters, self._make_folders = recursive, filters or Filters(), make_folders
        self._walk = Walk(
            drivers,
            source,
            recursive,
            filters,
            links=links,
            avoid=destination,
            looks_for_hidden=looks_for_hidden,
        )
        self._widest: dict[str, int] = {}  # by folder, where it is not ANY_MODE
        self._folders: dict[str, str] = {}  # their paths, by the `folded` ones
        self._files: dict[str, str] = {}  # the same, of the folder at hand
        self._twin_folder: str | None = None  # an earlier one that differs from it only in case
        self._circles: list[str] = []  # links that were not followed

    def __iter__(self) -> Iterator[ListedFile]:
        if not is_tree(self._drivers, self._source, self._recursive):
            if self._filters.takes(self._source.name):
                yield ListedFile("")
            elif self._filters.include:
                raise NotFound("does not match include", self._source)
            return
        widest = ANY_MODE
        for entry in self._walk:
            if entry.kind == "file":
                problem = self._lands_in_source(entry.path) or self._clash(entry.path)
                yield ListedFile(entry.path, entry.info.size, widest, problem)
            elif entry.kind == "problem":
                yield ListedFile(entry.path, problem=entry.problem)
            elif entry.kind == "circle":
                self._circles.append(entry.path)
            elif entry.kind == "empty folder" and (problem := self._why_no_empty_folder(entry.path)):
                yield ListedFile(entry.path, problem=problem)
            elif self._make_folders:
                widest = self._prepare(entry)
                first = self._folders.setdefault(folded(entry.path), entry.path)
                self._files, self._twin_folder = {}, None if first == entry.path else first
        if self._walk.left_out:
            yield ListedFile("", problem=self._short_listing())

    def _why_no_empty_folder(self, path: str) -> PermanentError | None:
        """No file's copy would find this out."""
        is_made = path and not self._filters
        return why_no_folder(self._drivers, self._destination.below(path)) if is_made else None

    def _short_listing(self) -> PermanentError:
        first, *others = self._walk.left_out
        names = f"{first} and {len(others)} more" if others else first
        return PermanentError(
            f"its server's listing is incomplete: it lacks {names}, which the server has, so other files may have "
            "been missed. Try again, or by another protocol. If nothing else is missing, exclude what the listing "
            "lacks, and copy that by name.",
            self._source,
        )

    def note(self) -> str:
        """Once it is over: what it has left out, or may have."""
        notes = []
        if self._circles:
            others = f" and {len(self._circles) - 1} more" if len(self._circles) > 1 else ""
            notes.append(
                f"not followed, since it leads back to a folder that holds it: the link {self._circles[0]}{others}"
            )
        if self._walk.may_miss_dot_files:
            notes.append(
                "nginx lists no names that begin with a dot: if the source has such files, name them"
            )
        if self._walk.doubt:
            notes.append(self._walk.doubt)
        return "; ".join(notes)

    def _lands_in_source(self, path: str) -> PermanentError | None:
        """As `run/run/a` does, from `run/` into the folder above: on top of `run/a`."""
        if not (self._source_within and path.startswith(self._source_within)):
            return None
        return PermanentError(
            "would be written into its own source folder, which lies within the destination. "
            "Rename the source folder first.",
            source_of(self._source, path),
        )

    @cached_property
    def _source_within(self) -> str:
        """The source folder's path below the destination, with its slash; or nothing."""
        top = fixed_part(self._source) if self._source.has_wildcard else self._source
        if top.archive or top.host_key != self._destination.host_key:
            return ""
        inner, outer = (
            (os.path.realpath if url.is_local else os.path.normpath)(url.path or "/").rstrip("/") + "/"
            for url in (top, self._destination)
        )
        return inner.removeprefix(outer) if inner.startswith(outer) else ""

    def _prepare(self, entry: WalkEntry) -> int:
        """Returns the widest mode for the files in the folder."""
        widest = self._widest.get(entry.path.rpartition("/")[0], ANY_MODE)
        mode = ANY_MODE if entry.info.mode is None else entry.info.mode | 0o700
        is_private = mode & 0o055 != 0o055
        is_left_out = entry.kind == "empty folder" and not self._filters
        if is_private or is_left_out:
            folder = self._destination.below(entry.path) if entry.path else self._destination
            with BorrowedDrivers(self._drivers) as loan, loan.borrow(folder) as driver:
                if is_private and driver.has_modes:
                    # If this folder is more open than the source's, the files' own modes must keep the same people out.
                    widest &= _who_may_enter(mode) | ~_who_may_enter(_make_private(driver, folder, mode))
                elif is_left_out:
                    driver.make_folders(folder)
        if widest != ANY_MODE:
            self._widest[entry.path] = widest
        return widest

    def _clash(self, path: str) -> PermanentError | None:
        """Two names that differ only in case are one file on macOS and Windows. So are two ways to encode
        an accent, on macOS and Nextcloud."""
        if not self._make_folders:
            return None
        other = self._twin_folder or self._files.setdefault(folded(path), path)
        if other == path:
            return None
        if _composed(other) == _composed(path.rpartition("/")[0] if self._twin_folder else path):
            ignored = self._destination_folds_accents and "how accents are encoded"
        else:
            ignored = self._destination_folds_case and "case"
        if not ignored:
            return None
        return PermanentError(
            f"would clash with {other}, since the destination ignores {ignored}. Copy it to another name.",
            source_of(self._source, path),
        )

    @cached_property
    def _destination_folds_case(self) -> bool:
        return self._finds_probe(str.upper)

    @cached_property
    def _destination_folds_accents(self) -> bool:
        return self._finds_probe(_composed, ending="-e\N{COMBINING ACUTE ACCENT}")

    def _finds_probe(self, respell: Callable[[str], str], ending: str = "") -> bool:
        with (
            BorrowedDrivers(self._drivers) as loan,
            loan.borrow(self._destination) as driver,
            probe_in(driver, self._destination, ending) as name,
        ):
            return bool(name and driver.find(self._destination.child(respell(name))))


def folded(path: str) -> str:
    return _composed(path).casefold()


def _composed(path: str) -> str:
    """As Nextcloud would list it, which reads a name that is not UTF-8 as Latin-1."""
    return path if path.isascii() else unicodedata.normalize("NFC", path.translate(_BYTES_AS_LATIN_1))


@contextmanager
def probe_in(driver: ProtocolDriver, folder: Url, ending: str = "") -> Iterator[str | None]:
    """The name of an empty file that stands in the folder meanwhile. None in a store without folders."""
    if not isinstance(driver, RenamingDriver):
        yield None
        return
    probe = folder.child(partial_of(folder.child("probe"), os.urandom(8).hex()).name + ending)
    driver.write(probe, iter(()), 0, Info(size=0))
    yield probe.name
    with suppress(NotFound):
        driver.remove(probe)


def _make_private(driver: ProtocolDriver, folder: Url, mode: int) -> int:
    """Make the folder, no wider than `mode`. One that exists is left as it is. Returns its mode."""
    if not (there := driver.find(folder)):
        driver.make_folders(folder)
        made = driver.stat(folder).mode
        with suppress(PermanentError, PermissionError):  # the files' own modes then do the work
            driver.set_mode(folder, mode & (0o755 if made is None else made))
        there = driver.stat(folder)
    return ANY_MODE if there.mode is None else there.mode


def _who_may_enter(mode: int) -> int:
    """All the bits of each class of users that may enter a folder."""
    return 0o700 | (0o070 if mode & 0o010 else 0) | (0o007 if mode & 0o001 else 0)


def source_of(source: Url, name: str) -> Url:
    """Where to read a file from a `Listing`. A `*` in the answer is part of a name."""
    return (fixed_part(source) if source.has_wildcard else source).below(name) if name else source


def pair_of(source: Url, destination: Url, listed: ListedFile) -> Pair:
    if listed.name:
        return Pair(source_of(source, listed.name), destination.below(listed.name), *listed[1:3])
    return Pair(source, destination.child(source.name) if destination.is_folder else destination, None)


def expand(drivers: DriverCache, source: Url, destination: Url, recursive: bool = False) -> Iterator[Pair]:
    """Both ends of each file of a `Listing`, to give to `Attempt`. The first problem is raised at the end."""
    problem = None
    for listed in Listing(drivers, source, destination, recursive):
        if listed.problem:
            problem = problem or listed.problem
        else:
            yield pair_of(source, destination, listed)
    if problem:
        raise problem
