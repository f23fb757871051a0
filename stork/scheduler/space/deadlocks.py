"""A DAG that can do nothing until it gets a lot: whether one may skip the line, or none can ever be granted.

A lot that the DAG holds is never taken away, since it may have files that a rerun needs.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dagman.common.units import spell_size
from stork.scheduler.transaction import Transaction
from stork.state.database import Row

_MOST_NAMED = 3
_RESERVES = (
    "SELECT owner, destination, reserve_id, max(id) FROM requests "
    "WHERE state = 'done' AND kind = 'reserve' GROUP BY 1, 2, 3"
)


class Stall(NamedTuple):
    owner: str
    keys: list[str]  # of all the requests that its run has left
    most_failures: int  # how many lots to refuse at once
    expiry_wait: float | None  # the seconds to wait for its own lots to expire; None for however long
    abandoned: list[str]  # other owners, who have no run that could release their lots


class AreaSpace(NamedTuple):
    """Of one area, in bytes."""

    left: float
    most: float  # were there no lots
    is_quota: bool

    def lacking(self, lot: Row) -> int:
        has: int = lot["granted"] if self.is_quota else max(lot["granted"], lot["landed"])
        return int(lot["size"]) - has


def stalled_lots(transaction: Transaction, stall: Stall) -> list[Row]:
    """The lots that its requests wait for, in turn. Empty if any has moved on since the DAG last heard."""
    lots: dict[int, Row] = {}
    query = (
        "SELECT lots.* FROM requests JOIN tasks ON request = requests.id LEFT JOIN lots ON lot = lots.id "
        "WHERE key = ? AND tasks.state != 'failed'"
    )
    for key in stall.keys:
        theirs = transaction.run(query, key)
        if not theirs or any(lot["state"] != "waiting" for lot in theirs):
            return []
        lots.update((lot["id"], lot) for lot in theirs)
    return sorted(lots.values(), key=lambda lot: (-lot["priority"], lot["id"]))


def may_go_first(
    transaction: Transaction, stall: Stall, lots: list[Row], rooms: Mapping[str, AreaSpace]
) -> Row | None:
    """One that fits, if the DAG holds a lot: those before it in the line may be waiting for that."""
    if not transaction.first("SELECT 1 FROM lots WHERE granted AND owner = ?", stall.owner):
        return None
    return next((lot for lot in lots if rooms[lot["area"]].lacking(lot) <= rooms[lot["area"]].left), None)


def refusals(
    transaction: Transaction, stall: Stall, others: Iterable[Stall], rooms: Mapping[str, AreaSpace]
) -> list[tuple[Row, str]]:
    """The last of its lots in turn, each with the reason, if all lack room because of lots that nobody will release.
    `others` are the other DAGs that were stalled a moment ago: two can each wait for the other's lot."""
    stuck = {each.owner: lots for each in (*others, stall) if (lots := stalled_lots(transaction, each))}
    stuck = {owner: lots for owner, lots in stuck.items() if all(lot["area"] in rooms for lot in lots)}
    while stall.owner in stuck:
        kept = _kept_lots(transaction, {*stuck, *stall.abandoned}, stall.expiry_wait)
        hopeful = [owner for owner, lots in stuck.items() if not _are_hopeless(lots, kept, rooms)]
        if not hopeful:
            reserves = {
                (owner, place, name): number for owner, place, name, number in transaction.run(_RESERVES)
            }
            queue = os.path.dirname(transaction.run("PRAGMA database_list")[0]["file"])
            return [
                (lot, _reason(lot, kept[lot["area"]], rooms[lot["area"]], reserves, queue))
                for lot in stuck[stall.owner][-stall.most_failures :]
            ]
        for owner in hopeful:
            del stuck[owner]
    return []


def _kept_lots(transaction: Transaction, owners: set[str], expiry_wait: float | None) -> dict[str, list[Row]]:
    """By area, those of these owners that do not expire in time."""
    latest = float("inf") if expiry_wait is None else transaction.now + expiry_wait
    kept = defaultdict(list)
    for lot in transaction.run("SELECT * FROM lots WHERE granted AND coalesce(expires > ?, true)", latest):
        if lot["owner"] in owners:
            kept[lot["area"]].append(lot)
    return kept


def _are_hopeless(lots: list[Row], kept: Mapping[str, list[Row]], rooms: Mapping[str, AreaSpace]) -> bool:
    kept_bytes = {area: sum(lot["granted"] for lot in theirs) for area, theirs in kept.items()}
    kept_ids = {lot["id"] for theirs in kept.values() for lot in theirs}
    for lot in lots:
        most = rooms[lot["area"]].most
        in_the_way = kept_bytes.get(lot["area"], 0) - (lot["granted"] if lot["id"] in kept_ids else 0)
        # A disk's free space is less the files that jobs wrote into those lots, which may have filled them.
        if not most - in_the_way < lot["size"] <= most + in_the_way:
            return False
    return True


def _reason(
    lot: Row, kept: list[Row], room: AreaSpace, reserves: Mapping[tuple[str, str, str], int], queue: str
) -> str:
    others = [each for each in kept[: _MOST_NAMED + 2] if each["id"] != lot["id"]]
    named = others[:_MOST_NAMED]
    names = ", ".join(
        f'"{each["name"]}" ({spell_size(each["granted"])})'
        + (f" of {os.path.dirname(each['owner'])}" if each["owner"] != lot["owner"] else "")
        for each in named
    )
    limit = f"the quota of {spell_size(int(room.most))}" if room.is_quota else "the free space"
    remedy = "raise the quota in [stork.quotas]" if room.is_quota else "make room on the disk"
    reason = (
        f'no room for the lot "{lot["name"]}" ({spell_size(lot["size"])}) in {lot["area"]}: {limit} is held by '
        f"{names}{' and others' * (others != named)}, and no node that can still run releases any. Those lots are "
        f"kept, with their files, for the next run. Mend the nodes that come before their release, or {remedy}."
    )
    keys = [(each["owner"], each["place"], each["name"]) for each in named]
    if ids := " ".join(str(reserves[key]) for key in keys if key in reserves):
        reason += f' If they are needed no more, "stork rm --queue {shlex.quote(queue)} {ids}" frees them.'
    return reason
