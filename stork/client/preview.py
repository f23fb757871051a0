"""What a client finds out by itself, with no scheduler: listings, and what a request would do."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from dagman.common.transfer_errors import NotFound, PermanentError
from stork.requests import Request
from stork.settings import StorkSettings
from stork.transfer import compare, deleting, folders
from stork.transfer.driver_cache import DriverCache
from stork.transfer.patterns import Filters
from stork.transfer.walk import Walk
from stork.urls import Url


class File(NamedTuple):
    """An entry of a listing. None is what the server does not tell."""

    path: str  # below the folder that was listed
    size: int | None
    modified: float | None
    error: str = ""  # why it could not be copied


class Change(NamedTuple):
    """What a request would do to one file. URLs are without their secrets."""

    action: str  # copy, move, skip, delete or fail
    source: str
    destination: str
    size: int | None = None
    error: str = ""


def files_in(drivers: DriverCache, url: Url, filters: Filters) -> Iterator[File]:
    if not (url.is_folder or url.has_wildcard) and not (info := folders.stat(drivers, url)).is_folder:
        if filters.takes(url.name):
            yield File(url.name, info.size, info.modified)
        return
    for entry in Walk(drivers, url, True, filters):
        info, problem = entry.info, entry.problem
        is_described = info.size is not None and (info.size or info.modified is not None)
        if entry.kind == "file" and not is_described:
            try:
                info = folders.stat(drivers, folders.source_of(url, entry.path))
            except PermanentError as error:
                problem = error
        if entry.kind in ("file", "problem"):
            yield File(entry.path, info.size, info.modified, str(problem or ""))


def changes_of(
    drivers: DriverCache, request: Request, settings: StorkSettings, known: Callable[[Url], bytes | None]
) -> Iterator[Change]:
    """`known` gives the stamp that the queue has for a destination. Mirrors are not asked."""
    source, destination = Url.parse(request.src_url), Url.parse(request.dest_url)
    options, is_move = request.options(settings), request.dap_type == "move"
    links = request.links()
    why_no_folder = cache(partial(folders.why_no_folder, drivers))
    for listed in folders.Listing(
        drivers,
        source,
        destination,
        request.recursive_copy,
        request.filters(),
        links=links,
        make_folders=False,
        looks_for_hidden=options.sync_only,
    ):
        if listed.problem:
            yield Change("fail", str(listed.problem.url), "", None, str(listed.problem))
            continue
        one, other, size, _ = folders.pair_of(source, destination, listed)
        try:
            if not listed.name:
                size = _size_of_file(drivers, one)
            if not other.query and (cause := why_no_folder(other.parent)):
                raise PermanentError(cause.reason, other)
            is_copied = compare.would_copy(
                drivers, one, other, options, known(other) if options.sync_only else None
            )
        except PermanentError as error:
            yield Change("fail", str(one), str(other), size, str(error))
        else:
            is_moved = is_move and (is_copied or (options.if_exists != "skip" and options.if_newer != "keep"))
            yield Change("move" if is_moved else "copy" if is_copied else "skip", str(one), str(other), size)
    if request.dap_type == "sync":
        for path in deletions_of(drivers, request):
            yield Change("delete", "", str(destination.below(path)))


def deletions_of(drivers: DriverCache, request: Request) -> list[str]:
    source = Url.parse(request.src_url)
    if not folders.stat(drivers, source).is_folder:
        raise NotFound("is a file, not a folder. To copy it, use stork copy --sync-only.", source)
    return deleting.extras(drivers, source, Url.parse(request.dest_url), request.filters())


def _size_of_file(drivers: DriverCache, url: Url) -> int | None:
    if (info := folders.stat(drivers, url)).is_folder:
        raise PermanentError("is a folder, not a file. End its name with / to copy the files in it.", url)
    return info.size
