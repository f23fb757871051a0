"""Seeing that two sources are not sent to one destination, where the later would silently replace the other."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from dagman.common.problems import printable
from dagman.common.transfer_errors import PermanentError
from stork.places import key_of
from stork.scheduler.tasks import Work
from stork.scheduler.transaction import Transaction
from stork.transfer.folders import source_of


def group_by_folder(transaction: Transaction, works: Sequence[Work], run: str) -> None:
    """Of new requests that came in one order, and so in no sequence, mark those that copy into a folder into
    which another of them copies many files. The retry of a DAG's node joins the group in which it failed."""
    writers = [work for work in works if work.request.replaces_files]
    listings = Counter(next(_folders_around(work)) for work in writers if work.needs_listing)
    if not listings:
        return
    within = Counter(folder for work in writers for folder in _folders_around(work) if folder in listings)
    for work in writers:
        if any(within[folder] > 1 for folder in _folders_around(work)):
            work.request = work.request._replace(shares_folder=writers[0].key)
        if run and (group := _group_that_failed(transaction, work, run)):
            work.request = work.request._replace(shares_folder=group)


def _group_that_failed(transaction: Transaction, work: Work, run: str) -> str | None:
    if not transaction.first("SELECT 1 FROM targets"):
        return None
    group: str | None = transaction.value(
        "SELECT json_extract(spec, '$.shares_folder') FROM requests "
        "WHERE state = 'failed' AND run = ? AND source = ? AND destination = ?",
        *(run, *map(printable, work.request.shown())),
    )
    return group


def _folders_around(work: Work) -> Iterator[tuple[str, str]]:
    destination = work.routes[0].destination
    names = destination.path.rstrip("/").split("/")
    for length in range(len(names), 0, -1):
        yield destination.host_key, "/".join(names[:length])


def claim(transaction: Transaction, work: Work, name: bytes) -> str | None:
    """For a request that `shares_folder`: why this file of it may not be copied, if another has its place."""
    route, path = work.routes[0], os.fsdecode(name)
    assert route.source
    source, destination = source_of(route.source, path), work.destination(route, path)
    mine = work.request.shares_folder, key_of(destination)
    transaction.run("INSERT OR IGNORE INTO targets VALUES (?, ?, ?, ?)", *mine, key_of(source), work.id)
    first = transaction.run("SELECT source, request FROM targets WHERE key = ? AND target = ?", *mine)[0]
    if first["source"] == key_of(source):
        return None
    reason = f"was not copied, since request {first['request']} has another source for {destination}"
    return str(PermanentError(f"{reason}. Copy it to another name.", source))


def rival_of(transaction: Transaction, work: Work) -> int | None:
    """For a new request for one file: the earlier one whose file it must not replace.

    That is one from the same program or run, when both only named the folder, since neither then meant the
    name to be the same. Raises PermanentError if another request is still on its way there."""
    route = work.routes[0]
    assert route.source
    destination = work.destination(route, "")
    mine = key_of(destination), key_of(route.source)
    earlier = transaction.first(
        "SELECT id, key, state, origin, destination FROM requests INDEXED BY requests_by_target "
        "WHERE target = ? AND state IN ('queued', 'done') ORDER BY id DESC LIMIT 1",
        mine[0],
    )
    transaction.update(work.id, "target = ?, origin = ?", *mine)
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
