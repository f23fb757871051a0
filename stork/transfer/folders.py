"""Looking at a store, and deleting from it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from operator import itemgetter
from typing import NamedTuple

from stork.errors import NotFound, PermanentError
from stork.protocols.driver import FOLDER, Info, is_partial
from stork.transfer.pool import Lease, Pool
from stork.urls import Url

MAX_DEPTH = 100  # of folders: a server can make them up without end


# A path below the source and the destination, empty for the source itself; the size, if the listing tells it.
Listed = tuple[str, int | None]


class Pair(NamedTuple):
    source: Url
    destination: Url
    size: int | None  # where the listing tells it


def stat(pool: Pool, url: Url) -> Info:
    """Fresh facts about a file or folder. Raises NotFound, and never for a server that is down."""
    with Lease(pool) as lease, lease.borrow(url) as driver:
        return driver.stat(url)


def free_space(pool: Pool, folder: Url) -> int | None:
    """The bytes free in a folder, which need not exist yet, or None where the protocol cannot tell."""
    with Lease(pool) as lease, lease.borrow(folder) as driver:
        return driver.free_space(folder)


def list_files(pool: Pool, source: Url, destination: Url, recursive: bool = False) -> Iterator[Listed]:
    """The single files that a request stands for, one folder's listing at a time.

    - One file goes to `destination`, or into it if that ends in `/`. No server is asked, unless `recursive`.
    - The files of a folder (it ends in `/`, or `recursive` finds it to be one) go into `destination`;
      with `recursive`, its subfolders too. Empty folders are not made.
    - What `*` matches goes into `destination`, keeping its path from the first part that has a `*`.
      Raises NotFound if nothing matches. As in a shell, `*` does not match a leading dot.
    """
    if source.has_wildcard:
        for url, names, info in _matches(pool, source):
            if not info.is_folder:
                yield "/".join(names), info.size
            elif (recursive or source.is_folder) and not _is_same_folder(url, destination):
                yield from _files(pool, url, "/".join(names), destination, recursive)
    elif source.is_folder or (recursive and stat(pool, source).is_folder):
        yield from _files(pool, source, "", destination, recursive)
    else:
        yield "", None


def source_of(source: Url, name: str) -> Url:
    """Where to read a file from `list_files`. A `*` in the answer is part of a name."""
    return (_fixed_part(source) if source.has_wildcard else source).below(name) if name else source


def expand(pool: Pool, source: Url, destination: Url, recursive: bool = False) -> Iterator[Pair]:
    """Both ends of each file from `list_files`, to give to `Attempt`."""
    for name, size in list_files(pool, source, destination, recursive):
        if name:
            yield Pair(source_of(source, name), destination.below(name), size)
        else:
            yield Pair(source, destination.child(source.name) if destination.is_folder else destination, None)


def remove(pool: Pool, url: Url, recursive: bool = False) -> None:
    """Delete a file, or what `*` matches; a folder and all in it only if `recursive`. What is not there
    counts as deleted, so it is safe to repeat. Links are deleted, not followed."""
    with suppress(NotFound):
        for one in [match[0] for match in _matches(pool, url)] if url.has_wildcard else [url]:
            with suppress(NotFound):
                _remove(pool, one, recursive)


def _remove(pool: Pool, url: Url, recursive: bool) -> None:
    with Lease(pool) as lease, lease.borrow(url) as driver:
        if driver.is_link(url) or not driver.stat(url).is_folder:
            driver.remove(url)
            return
        if not recursive:
            raise PermanentError("is a folder. Ask for a recursive removal to delete all that is in it.")
        if not url.path.strip("/.~"):
            raise PermanentError("refused to delete everything. Name a folder, or its entries with *.")
        if url.name in (".", ".."):  # as rm does: the way there would be deleted before the end
            raise PermanentError(f"refused to delete a folder by the name {url.name}. Give its own name.")
        folders = [(url, 0)]
        for folder, depth in folders:
            _check_depth(folder, depth)
            for name, info in list(driver.entries(folder)):
                if info.is_folder and not info.is_link:
                    folders.append((folder.child(name), depth + 1))
                else:
                    with suppress(NotFound):
                        driver.remove(folder.child(name))
        for folder, _ in reversed(folders):
            for name in driver.unlisted(folder):
                driver.remove(folder.child(name))
            with suppress(NotFound):
                driver.remove_folder(folder)


def _entries(pool: Pool, folder: Url) -> list[tuple[str, Info]]:
    with Lease(pool) as lease, lease.borrow(folder) as driver:
        found = [entry for entry in driver.entries(folder) if not is_partial(entry[0])]
    return sorted(found, key=itemgetter(0))


def _files(pool: Pool, top: Url, path: str, destination: Url, recursive: bool) -> Iterator[Listed]:
    folders = [(top, path and f"{path}/", 0)]
    inside = destination.below(path) if path else destination
    while folders:
        folder, prefix, depth = folders.pop()
        _check_depth(folder, depth)
        for name, info in _entries(pool, folder):
            if not info.is_folder:
                yield prefix + folder.checked(name), info.size
            elif recursive and not _is_same_folder(folder.child(name), inside):
                folders.append((folder.child(name), f"{prefix}{name}/", depth + 1))


def _is_same_folder(one: Url, other: Url) -> bool:
    """So that a copy which lies within its source is not copied into itself by the next run."""
    return one == other.with_path(other.written_path.rstrip("/"))


def _matches(pool: Pool, pattern: Url) -> list[tuple[Url, tuple[str, ...], Info]]:
    """Each match, with its names from the first part that has a wildcard."""
    base = _fixed_part(pattern).written_path
    found: list[tuple[Url, tuple[str, ...], Info]] = [(pattern.with_path(base), (), FOLDER)]
    for part in filter(None, pattern.written_path[len(base) :].split("/")):
        pieces = (pattern.with_path(piece).path for piece in part.split("*"))
        glob = "*".join(re.sub(r"[*?[]", r"[\g<0>]", piece) for piece in pieces)
        found = [
            (folder.child(name), (*names, name), info)
            for folder, names, kind in found
            if kind.is_folder
            for name, info in _entries(pool, folder)
            if fnmatchcase(name, glob) and not (name.startswith(".") and part.startswith("*"))
        ]
    found = [match for match in found if match[2].is_folder or not pattern.is_folder]
    if not found:
        raise NotFound("nothing matches", pattern)
    return found


def _fixed_part(pattern: Url) -> Url:
    return pattern.with_path(pattern.written_path.partition("*")[0].rpartition("/")[0] + "/")


def _check_depth(folder: Url, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise PermanentError(f"folders are nested more than {MAX_DEPTH} deep; is there a loop?", folder)
