"""Deleting: what is named, the source of a move, and what a sync finds only at its destination."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from dagman.common.transfer_errors import NotFound, NothingMatches, PermanentError
from stork.transfer.backups import back_up
from stork.transfer.compare import state_of
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache
from stork.transfer.durable import sync_folders
from stork.transfer.folders import find, folded, probe_in
from stork.transfer.patterns import Filters, Wildcards, fixed_part
from stork.transfer.uploads import Uploads
from stork.transfer.walk import Links, Walk, all_entries, check_depth, entries_of, real_path
from stork.urls import WEB_SCHEMES, Url


def remove(drivers: DriverCache, url: Url, recursive: bool = False) -> None:
    """Delete a file, or what `*` matches; a folder and all in it only if `recursive`. What is not there
    counts as deleted, so it is safe to repeat. Links are deleted, not followed."""
    with suppress(NotFound):
        to_delete = list(_matches(drivers, url)) if url.has_wildcard else [url]
        for one in to_delete:
            with suppress(NotFound):
                _remove(drivers, one, recursive)
        sync_folders(one.parent for one in to_delete)


def _matches(drivers: DriverCache, pattern: Url) -> Iterator[Url]:
    wildcards = Wildcards(pattern)
    folders = [(fixed_part(pattern), wildcards.start, 0)]
    for folder, before, depth in folders:
        check_depth(folder, depth)
        for name, info in entries_of(drivers, folder, was_listed=depth > 0, to_delete=True):
            positions = wildcards.step(before, name)
            is_folder = info.is_folder and not info.is_link
            if wildcards.is_match(positions) and (is_folder or not pattern.is_folder):
                yield folder.child(name)
            elif is_folder and wildcards.goes_deeper(positions):
                folders.append((folder.child(name), positions, depth + 1))


def _remove(drivers: DriverCache, url: Url, recursive: bool) -> None:
    with BorrowedDrivers(drivers) as loan, loan.borrow(url) as driver:
        if driver.is_link(url) or not driver.stat(url).is_folder:
            driver.remove(url)
            return
        if not recursive:
            raise PermanentError("is a folder. Set recursive_copy = true to delete all that is in it.")
        if not url.path.strip("/.~"):
            raise PermanentError("refused to delete everything. Name a folder, or its entries with *.")
        if url.name in (".", ".."):  # as rm does: the way there would be deleted before the end
            raise PermanentError(f"refused to delete a folder by the name {url.name}. Give its own name.")
        folders = [(url, 0)]
        for folder, depth in folders:
            check_depth(folder, depth)
            for name, info in all_entries(driver, folder, was_listed=depth > 0, to_delete=True):
                if info.is_folder and not info.is_link:
                    folders.append((folder.child(name), depth + 1))
                elif name:  # an object under the folder's own key goes with the folder
                    with suppress(NotFound):
                        driver.remove(folder.child(name))
        for folder, _ in reversed(folders):
            for name in driver.unlisted(folder):
                driver.remove(folder.child(name))
            with suppress(NotFound):
                driver.remove_folder(folder)


def delete_source(drivers: DriverCache, source: Url, destination: Url, state: str, size: int) -> None:
    """End a move. `state` is that of the source before it was copied. It is safe to repeat."""
    if not (now := find(drivers, source)):
        return
    if state_of(now) != state:
        raise PermanentError("has changed since it was copied, and was kept. Move it again.", source)
    if not (copy := find(drivers, destination)) or copy.size not in (None, size):
        raise PermanentError("was kept, since its copy has gone or changed. Move it again.", source)
    with suppress(NotFound), BorrowedDrivers(drivers) as loan, loan.borrow(source) as driver:
        driver.remove(source)


def extras(
    drivers: DriverCache, source: Url, destination: Url, filters: Filters, links: Links = "list"
) -> list[str]:
    """The paths that only the destination has. Those of folders end in a slash, and come after their files.
    What the filters leave out is no extra. Raises unless the source can be listed whole."""
    return _compare_trees(drivers, source, destination, filters, links).extras


class _Trees(NamedTuple):
    extras: list[str]
    linked: list[str]  # the source's links
    sample: str | None  # one of its files


def _compare_trees(
    drivers: DriverCache, source: Url, destination: Url, filters: Filters, links: Links
) -> _Trees:
    if not find(drivers, destination):
        return _Trees([], [], None)
    wanted, linked, sample = set(), [], None
    with suppress(NothingMatches):
        for entry in Walk(drivers, source, True, filters, avoid=destination, looks_for_hidden=True):
            if entry.problem and entry.info.is_folder:
                raise entry.problem
            wanted.add(entry.path)
            if entry.info.is_link:
                linked.append(entry.path)
            elif entry.kind == "file":
                sample = sample or entry.path
    there = {}
    # A WebDAV server deletes a folder with all that is in it, and may hide some of that from its listings.
    with_folders = not filters and destination.scheme not in WEB_SCHEMES
    with suppress(NothingMatches):
        for entry in Walk(drivers, destination, True, filters, links=links, avoid=source):
            if entry.problem and entry.info.is_folder:
                raise entry.problem
            if not entry.problem and (entry.kind == "file" or with_folders):
                there[entry.path] = entry.kind != "file"
    unlisted = defaultdict(list)
    for path in wanted - there.keys():
        unlisted[_loosely(path)].append(path)
    found, holding_copies = [], set[str]()
    for path in sorted(there.keys() - wanted, reverse=True):
        if any(find(drivers, destination.below(twin)) for twin in unlisted.get(_loosely(path), ())):
            holding_copies.update(_with_folders_above(path))
        elif path in holding_copies:
            continue
        elif not find(drivers, source.below(path)):  # some servers leave hidden files out of their listings
            found.append(path + "/" * there[path])
    found.sort(key=lambda path: (path.endswith("/"), -path.count("/") * path.endswith("/"), path))
    return _Trees(found, linked, sample)


def _loosely(path: str) -> str:
    """A store may list a copy in another spelling than it was given: in an older file's letter case, with
    a slash for a backslash (SeaweedFS), or without its last dots and spaces (Windows)."""
    return "/".join(name.rstrip(". ") for name in folded(path).replace("\\", "/").split("/"))


def _with_folders_above(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), "{}/{}".format)


def _spare_source(
    drivers: DriverCache, source: Url, destination: Url, trees: _Trees, to_delete: list[str]
) -> None:
    """Raises if the extras are the source's own files, reached by another protocol or through a link."""
    if trees.sample:
        own_folder = source.below(trees.sample).parent
        for path in to_delete:
            if not path.endswith(f"/{trees.sample}"):
                continue
            folder = destination.below(path).parent
            with (
                BorrowedDrivers(drivers) as loan,
                loan.borrow(folder) as driver,
                probe_in(driver, folder) as name,
            ):
                is_source = name and find(drivers, own_folder.child(name))
            if is_source:
                raise PermanentError(
                    "lies within the destination, so nothing was deleted. Sync it into another folder.",
                    source,
                )
    if not (trees.linked and to_delete) or source.host_key != destination.host_key:
        return
    top = (real_path(drivers, destination) or destination.path).rstrip("/") + "/"
    losing = {above for path in to_delete for above in _with_folders_above(path.removesuffix("/"))}
    for link in trees.linked:
        target = ""
        with suppress(PermanentError):  # FTP resolves only folders
            target = real_path(drivers, source.below(link)) or ""
        if target.startswith(top) and target.removeprefix(top) in losing:
            raise PermanentError(
                f"is a link to {target}, which the sync would delete from, so nothing was deleted. "
                "Exclude that, or replace the link with a copy.",
                source.below(link),
            )


def prune(
    drivers: DriverCache,
    source: Url,
    destination: Url,
    filters: Filters,
    only: Collection[str] | None,
    backups: Sequence[str] = (),
    uploads_folder: str = "",
) -> Iterator[str]:
    """Delete the `extras`, or those of them that are in `only`, and yield each file that has gone."""
    trees = _compare_trees(drivers, source, destination, filters, "list")
    to_delete = [path for path in trees.extras if only is None or path in only]
    _spare_source(drivers, source, destination, trees, to_delete)
    for path in to_delete:
        url = destination.below(path.removesuffix("/"))
        with suppress(NotFound), BorrowedDrivers(drivers) as loan, (end := loan.borrow(url)) as driver:
            if not path.endswith("/"):
                back_up(url, backups)
                if uploads_folder and not url.is_local:
                    uploads = Uploads(uploads_folder, end)
                    if there := uploads.look():
                        uploads.keep(there)
                driver.remove(url)
            elif not all_entries(driver, url, was_listed=True):
                driver.remove_folder(url)
        if not path.endswith("/"):
            yield path
    sync_folders(destination.below(path).parent for path in to_delete)
