"""Going through a folder, or through what a pattern matches, and passing over nothing in silence."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Literal, NamedTuple

from dagman.common.transfer_errors import NotFound, NothingMatches, PermanentError
from stork.protocols.driver import FOLDER, Info, ProtocolDriver
from stork.protocols.renaming import RenamingDriver, is_partial
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache
from stork.transfer.patterns import Filters, Positions, Wildcards, fixed_part
from stork.urls import Url

MAX_DEPTH = 100  # of folders: a server can make them up without end

# "follow" takes a link for its target. "refuse" does so for files only. "list" takes a link for a file.
Links = Literal["follow", "refuse", "list"]


class WalkEntry(NamedTuple):
    """A folder comes before what is in it. A circle is a link to a folder that the walk is inside."""

    kind: Literal["file", "folder", "empty folder", "circle", "problem"]
    path: str  # below the top, which is ""
    info: Info
    problem: PermanentError | None = None


class _OpenFolder(NamedTuple):
    url: Url
    path: str
    info: Info
    takes_all: bool
    positions: Positions
    parent: "_OpenFolder | None" = None
    depth: int = 0


class Walk:
    """`avoid` is the other end of the transfer. It is not entered, so that a copy within its source is not
    copied into itself. With `looks_for_hidden`, a server that may leave names out of its listings is asked
    for those that the other end has."""

    def __init__(
        self,
        drivers: DriverCache,
        source: Url,
        recursive: bool,
        filters: Filters | None = None,
        *,
        links: Links = "follow",
        avoid: Url | None = None,
        looks_for_hidden: bool = False,
    ) -> None:
        self._looks_for_hidden = looks_for_hidden
        self._may_hide, self._shows_dot_files = False, False
        self.doubt = ""  # what the listings so far may lack
        self.left_out: list[str] = []  # wanted paths that the source has, though its listings lack them
        self._found_by_name: set[str] = set()
        self._drivers, self._source, self._recursive = drivers, source, recursive
        self._filters, self._links, self._avoid = filters or Filters(), links, avoid
        self._wildcards = Wildcards(source) if source.has_wildcard else None
        self._real_paths: dict[Url, str | None] = {}
        self._has_matched_folder = self._has_filtered = False
        self._needs_real_folders = avoid is not None and avoid.scheme != source.scheme

    def __iter__(self) -> Iterator[WalkEntry]:
        """Raises what keeps the top from being listed, or any folder for a while; and NothingMatches."""
        is_any = False
        folders = [self._top()]
        while folders:
            for entry in self._visit(folders.pop(), folders):
                is_any = is_any or entry.kind in ("file", "problem")
                yield entry
        if is_any:
            return
        if self._filters.include:
            raise NothingMatches(f"nothing matches include {', '.join(self._filters.include)}", self._source)
        if self._wildcards and not self._has_filtered:
            only = ", but for folders that hold no file to copy" if self._has_matched_folder else ""
            raise NothingMatches(f"nothing matches{only}", self._source)

    @property
    def may_miss_dot_files(self) -> bool:
        return self._may_hide and not self._shows_dot_files

    def _entries(self, folder: _OpenFolder) -> list[tuple[str, Info]]:
        with BorrowedDrivers(self._drivers) as loan, loan.borrow(folder.url) as driver:
            listed = _in_order(all_entries(driver, folder.url, bool(folder.parent), self._links != "follow"))
            _note_times(self._drivers, driver, folder.url, listed)
            self._may_hide = driver.hides_dot_files()
            # What is found by its name may be a link, through which nothing may be deleted.
            may_lack_any = driver.may_list_short() and self._links == "follow"
            self.doubt = self.doubt or driver.doubt_of_listing()
        self._shows_dot_files = self._shows_dot_files or any(name.startswith(".") for name, _ in listed)
        if not ((may_lack_any or self.may_miss_dot_files) and self._looks_for_hidden and self._avoid):
            return listed
        theirs = []
        with suppress(PermanentError):  # the files that go there will say what is wrong with it
            theirs = entries_of(self._drivers, self._avoid.below(folder.path))
        shown = {name for name, _ in listed}
        in_any_case = {name.casefold() for name in shown}  # some servers answer to any spelling
        with BorrowedDrivers(self._drivers) as loan, loan.borrow(folder.url) as driver:
            for name, _ in theirs:
                # Many servers refuse every name with a leading dot, whether they have it or not.
                with suppress(PermanentError):
                    if name not in shown and (may_lack_any or name.startswith(".")):
                        listed.append((name, driver.stat(folder.url.child(name))))
                        if may_lack_any and name.casefold() not in in_any_case:
                            self._found_by_name.add(posixpath.join(folder.path, name))
        return _in_order(listed)

    def _top(self) -> _OpenFolder:
        if self._wildcards:
            return _OpenFolder(fixed_part(self._source), "", FOLDER, False, self._wildcards.start)
        with BorrowedDrivers(self._drivers) as loan, loan.borrow(self._source) as driver:
            info = driver.stat(self._source) if driver.has_modes else FOLDER
        return _OpenFolder(self._source, "", info, True, frozenset())

    def _visit(self, folder: _OpenFolder, folders: list[_OpenFolder]) -> Iterator[WalkEntry]:
        check_depth(folder.url, folder.depth)
        try:
            listed = self._entries(folder)
        except PermanentError as error:
            if not folder.parent:
                raise
            yield WalkEntry("problem", folder.path, folder.info, error)
            return
        yield WalkEntry(
            "empty folder" if folder.takes_all and not listed else "folder", folder.path, folder.info
        )
        prefix = folder.path and f"{folder.path}/"
        wildcards, filters = self._wildcards, self._filters or None
        subfolders = {name for name, info in listed if info.is_folder}
        for name, info in listed:
            path = prefix + name
            is_folder = info.is_folder and not info.problem and not (info.is_link and self._links == "list")
            is_wanted = folder.takes_all and (self._recursive or not is_folder)
            positions = folder.positions
            if wildcards and not is_wanted:
                positions = wildcards.step(positions, name)
                if wildcards.is_match(positions):
                    self._has_matched_folder |= is_folder
                    is_wanted = is_folder if self._source.is_folder else self._recursive or not is_folder
            if not (is_wanted or (is_folder and wildcards and wildcards.goes_deeper(positions))):
                continue
            if filters and not (filters.enters(path) if is_folder else filters.takes(path)):
                self._has_filtered = True
                continue
            if path in self._found_by_name:
                self.left_out.append(path)
            try:
                if info.problem and self._links != "list":
                    raise PermanentError(info.problem, folder.url.below(name))
                folder.url.checked(name)
                if not info.is_folder and name in subfolders and self._needs_real_folders:
                    if info.size == 0:  # how some tools mark a folder in a bucket
                        continue
                    raise PermanentError(
                        "has the name of a folder beside it. Copy it alone.", folder.url.below(name)
                    )
                if not is_folder:
                    yield WalkEntry("file", path, info)
                    continue
                inner = _OpenFolder(
                    folder.url.below(name), path, info, is_wanted, positions, folder, folder.depth + 1
                )
                if self._is_circle(inner):
                    yield WalkEntry("circle", path, info)
                elif not self._is_avoided(inner.url):
                    folders.append(inner)
            except PermanentError as error:
                yield WalkEntry("problem", path, info, error)

    def _is_circle(self, folder: _OpenFolder) -> bool:
        outer: list[_OpenFolder] = []
        while parent := (outer[-1] if outer else folder).parent:
            outer.append(parent)
        if not any(one.info.is_link for one in (folder, *outer)):
            return False
        if self._links == "refuse":
            raise PermanentError(
                "is a link to a folder, and a move deletes nothing through a link. Copy it, or exclude it.",
                folder.url,
            )
        if (real := self._real_path(folder.url)) is None:
            raise PermanentError("is a link to a folder, and the server does not tell to which", folder.url)
        return any(real == self._real_path(one.url) for one in outer)

    def _is_avoided(self, folder: Url) -> bool:
        avoid = self._avoid
        if avoid and avoid.is_local and folder.is_local:
            return posixpath.realpath(folder.path) == self._real_path(avoid)
        return avoid is not None and folder == avoid.with_path(avoid.written_path.rstrip("/"))

    def _real_path(self, folder: Url) -> str | None:
        if folder not in self._real_paths:
            self._real_paths[folder] = real_path(self._drivers, folder)
        return self._real_paths[folder]


def real_path(drivers: DriverCache, url: Url) -> str | None:
    with BorrowedDrivers(drivers) as loan, loan.borrow(url) as driver:
        return driver.real_path(url)


def entries_of(
    drivers: DriverCache, folder: Url, was_listed: bool = False, to_delete: bool = False
) -> list[tuple[str, Info]]:
    with BorrowedDrivers(drivers) as loan, loan.borrow(folder) as driver:
        listed = _in_order(all_entries(driver, folder, was_listed, to_delete))
        _note_times(drivers, driver, folder, listed)
        return listed


def _note_times(
    drivers: DriverCache, driver: ProtocolDriver, folder: Url, entries: list[tuple[str, Info]]
) -> None:
    """So that the files settle together, and not each as its turn comes."""
    for _, info in entries:
        drivers.seen_times.note(driver, folder, info)


def _in_order(entries: list[tuple[str, Info]]) -> list[tuple[str, Info]]:
    """And without the partial files of transfers."""
    return sorted((entry for entry in entries if not is_partial(entry[0])), key=itemgetter(0))


def all_entries(
    driver: ProtocolDriver, folder: Url, was_listed: bool, to_delete: bool = False
) -> list[tuple[str, Info]]:
    try:
        found = list(driver.entries(folder))
    except NotFound:
        # Some object stores list an empty folder in its parent, and then have nothing under its name.
        if was_listed and not isinstance(driver, RenamingDriver):
            return []
        raise
    if to_delete and driver.hides_links():
        for place, (name, info) in enumerate(found):
            if info.is_folder and driver.is_link(folder.child(name)):
                found[place] = name, info._replace(is_link=True)
    return found


def check_depth(folder: Url, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise PermanentError(f"folders are nested more than {MAX_DEPTH} deep; is there a loop?", folder)
