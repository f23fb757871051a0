"""A DAG that can do nothing until it gets a lot: whether one may skip the line, or none can ever be granted.

A lot that the DAG holds is never taken away, since it may have files that a rerun needs.
"""

import os
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from dagman.units import spell_size
from stork.scheduler.books import Books
from stork.state.database import Row

_MOST_NAMED = 3


class Stall(NamedTuple):
    owner: str
    keys: list[str]  # of all the requests that its run has left
    most_failures: int  # how many lots to refuse at once
    patience: float | None  # the seconds to wait for its own lots to expire; None for however long


class Room(NamedTuple):
    """Of one area, in bytes."""

    left: float
    most: float  # were there no lots
    is_quota: bool

    def lacking(self, lot: Row) -> int:
        has: int = lot["granted"] if self.is_quota else max(lot["granted"], lot["landed"])
        return int(lot["size"]) - has


def stalled_lots(books: Books, stall: Stall) -> list[Row]:
    """The lots that its requests wait for, in turn. Empty if any has moved on since the DAG last heard."""
    lots: dict[int, Row] = {}
    query = (
        "SELECT lots.* FROM requests JOIN tasks ON request = requests.id LEFT JOIN lots ON lot = lots.id "
        "WHERE key = ? AND tasks.state != 'failed'"
    )
    for key in stall.keys:
        theirs = books.run(query, key)
        if not theirs or any(lot["state"] != "waiting" for lot in theirs):
            return []
        lots.update((lot["id"], lot) for lot in theirs)
    return sorted(lots.values(), key=lambda lot: (-lot["priority"], lot["id"]))


def may_go_first(books: Books, stall: Stall, lots: list[Row], rooms: Mapping[str, Room]) -> Row | None:
    """One that fits, if the DAG holds a lot: those before it in the line may be waiting for that."""
    if not books.first("SELECT 1 FROM lots WHERE granted AND owner = ?", stall.owner):
        return None
    return next((lot for lot in lots if rooms[lot["area"]].lacking(lot) <= rooms[lot["area"]].left), None)


def refusals(books: Books, stall: Stall, lots: list[Row], rooms: Mapping[str, Room]) -> list[tuple[Row, str]]:
    """The last in turn, each with the reason, if all lack room because of lots that only the DAG could release."""
    kept = {area: _kept_lots(books, stall, area) for area in {lot["area"] for lot in lots}}
    kept_bytes = {area: sum(lot["granted"] for lot in theirs) for area, theirs in kept.items()}
    kept_ids = {lot["id"] for theirs in kept.values() for lot in theirs}
    for lot in lots:
        room = rooms[lot["area"]]
        in_the_way = kept_bytes[lot["area"]] - (lot["granted"] if lot["id"] in kept_ids else 0)
        # A disk's free space is less the files that jobs wrote into those lots, which may have filled them.
        if not room.most - in_the_way < lot["size"] <= room.most + in_the_way:
            return []
    reserves = dict(map(tuple, books.run(_LATEST_RESERVES, stall.owner))) if lots else {}
    queue = os.path.dirname(books.run("PRAGMA database_list")[0]["file"])
    return [
        (lot, _reason(lot, kept[lot["area"]], rooms[lot["area"]], reserves, queue))
        for lot in lots[-stall.most_failures :]
    ]


_LATEST_RESERVES = (
    "SELECT destination || reserve_id, max(id) FROM requests "
    "WHERE state = 'done' AND kind = 'reserve' AND owner = ? GROUP BY 1"
)


def _kept_lots(books: Books, stall: Stall, area: str) -> list[Row]:
    latest = float("inf") if stall.patience is None else books.now + stall.patience
    query = "SELECT * FROM lots WHERE granted AND area = ? AND owner = ? AND coalesce(expires > ?, true) ORDER BY id"
    return books.run(query, area, stall.owner, latest)


def _reason(lot: Row, kept: list[Row], room: Room, reserves: Mapping[str, int], queue: str) -> str:
    others = [each for each in kept[: _MOST_NAMED + 1] if each["id"] != lot["id"]][:_MOST_NAMED]
    names = ", ".join(f'"{each["name"]}" ({spell_size(each["granted"])})' for each in others)
    more = " and others" * (len(kept) - bool(lot["granted"]) > len(others))
    limit = f"the quota of {spell_size(int(room.most))}" if room.is_quota else "the free space"
    remedy = "raise the quota in [stork.quotas]" if room.is_quota else "make room on the disk"
    reason = (
        f'no room for the lot "{lot["name"]}" ({spell_size(lot["size"])}) in {lot["area"]}: this DAG holds {limit} '
        f"with {names}{more}, and no node that can still run releases any. Those lots are kept, with their "
        f"files, for the next run. Mend the nodes that come before their release, or {remedy}."
    )
    if ids := [str(reserves[key]) for each in others if (key := each["place"] + each["name"]) in reserves]:
        reason += f' If they are needed no more, "stork rm --queue {shlex.quote(queue)} {" ".join(ids)}" frees them.'
    return reason
