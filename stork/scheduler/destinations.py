"""Seeing that two sources are not sent to one destination, where the later would silently replace the other."""

import os
from collections.abc import Iterator, Sequence

from stork.errors import PermanentError
from stork.places import key_of
from stork.scheduler.books import Books
from stork.scheduler.tasks import Work
from stork.transfer import source_of


def sharing_folders(works: Sequence[Work]) -> set[Work]:
    """Those of one batch that copy into a folder into which another of them copies many files."""
    writers = [work for work in works if work.replaces_files]
    folders: dict[tuple[str, str], list[Work]] = {}
    for work in writers:
        if work.needs_listing:
            folders.setdefault(next(_folders_around(work)), []).append(work)
    sharing = set()
    for work in writers if folders else ():
        for folder in _folders_around(work):
            if (others := folders.get(folder)) and others != [work]:
                sharing.update([work] if others[0] in sharing and others[-1] in sharing else [work, *others])
    return sharing


def _folders_around(work: Work) -> Iterator[tuple[str, str]]:
    destination = work.routes[0].destination
    names = destination.path.rstrip("/").split("/")
    for length in range(len(names), 0, -1):
        yield destination.host_key, "/".join(names[:length])


def claim(books: Books, work: Work, name: bytes) -> str | None:
    """For a request that `shares_folder`: why this file of it may not be copied, if another has its place."""
    route, path = work.routes[0], os.fsdecode(name)
    assert route.source
    source, destination = source_of(route.source, path), work.destination(route, path)
    mine = work.key, key_of(destination)
    books.run("INSERT OR IGNORE INTO targets VALUES (?, ?, ?, ?)", *mine, key_of(source), work.id)
    first = books.run("SELECT source, request FROM targets WHERE key = ? AND target = ?", *mine)[0]
    if first["source"] == key_of(source):
        return None
    reason = f"was not copied, since request {first['request']} has another source for {destination}"
    return str(PermanentError(f"{reason}. Copy it to another name.", source))


def rival_of(books: Books, work: Work) -> int | None:
    """For a new request for one file: the earlier one whose file it must not replace.

    That is one from the same program or run, when both only named the folder, since neither then meant the
    name to be the same. Raises PermanentError if another request is still on its way there."""
    route = work.routes[0]
    assert route.source
    destination = work.destination(route, "")
    mine = key_of(destination), key_of(route.source)
    earlier = books.first(
        "SELECT id, key, state, origin, destination FROM requests INDEXED BY requests_by_target "
        "WHERE target = ? AND state IN ('queued', 'done') ORDER BY id DESC LIMIT 1",
        mine[0],
    )
    books.update(work.id, "target = ?, origin = ?", *mine)
    if not earlier or earlier["origin"] == mine[1]:
        return None
    if earlier["state"] == "queued":
        raise PermanentError(
            f"request {earlier['id']} is copying another source to this name. Copy this one to another name, "
            "or retry it once that request is over, to replace its file.",
            destination,
        )
    is_by_chance = route.destination.is_folder and earlier["destination"].endswith("/")
    is_same_author = earlier["key"].partition("/")[0] == work.key.partition("/")[0]
    return earlier["id"] if is_by_chance and is_same_author else None
