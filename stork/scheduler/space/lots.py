"""Lots: which one a request means, and what the files in each have claimed of it.

A lot is `waiting`, `held`, `expired` or `released`. Its owner is the DAG that reserved it, across all its
runs, or nobody for a shell's. One that waits to grow keeps what it was `granted` before.
`space` decides when one is granted.
"""

import os
import re

from dagman.common.problems import printable
from dagman.common.units import spell_size
from stork.places import place_of
from stork.scheduler.tasks import QueueTask, Work
from stork.scheduler.transaction import Transaction
from stork.state.database import Row
from stork.urls import Url

_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*"}
_NOT_CLOSING = "NOT EXISTS (SELECT 1 FROM tasks WHERE lot = lots.id AND state = 'releasing')"


class Lots:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def named(self, name: str, owner: str) -> list[Row]:
        """The lots that an owner can mean by a name. A DAG sees a shell's, and a shell anyone's."""
        # A reserve that comes while its lot is being released starts another, which then stands for both.
        query = f"SELECT * FROM lots WHERE name = ? AND {_NOT_CLOSING} ORDER BY state != 'released', id"
        lots = {
            (lot["owner"], lot["place"]): lot for lot in self._transaction.run(query, printable(name))
        }.values()
        own = [lot for lot in lots if lot["owner"] == owner]
        others = [lot for lot in lots if "" in (owner, lot["owner"]) and lot["state"] != "released"]
        return own if any(lot["state"] != "released" for lot in own) else own + others

    def claim(self, task: QueueTask, needed: int, wished: int) -> tuple[int, str]:
        """How much of its lot the task's file may fill, at least `needed`; or else 0 and why not."""
        transaction, place = self._transaction, place_of(task.destination())
        lot = transaction.run("SELECT name, granted AS size, claimed FROM lots WHERE id = ?", task.lot)[0]
        own, landed = self._claim(task.lot, place)
        left = max(lot["size"] - lot["claimed"] + own, 0)
        if needed > left:
            return 0, (
                f'needs {spell_size(needed)}, and the lot "{lot["name"]}" of {spell_size(lot["size"])} '
                f"has {spell_size(left)} left. Reserve more."
            )
        self._set_claim(task.lot, place, max(min(wished, left), landed), landed)
        return min(wished, left), ""

    def land(self, task: QueueTask, size: int) -> None:
        self._set_claim(task.lot, place_of(task.destination()), size, size)

    def unclaim(self, lot: int, destination: Url) -> None:
        """The file will not come. One that came to the same name earlier still counts."""
        place = place_of(destination)
        landed = self._claim(lot, place)[1]
        self._set_claim(lot, place, landed, landed)

    def refund(self, removed: Url) -> None:
        """What has been deleted no longer fills a lot."""
        place = place_of(removed)
        start = place.partition("*")[0]
        pieces = re.split(r"((?<=/)\*\*/|\*\*|\*)", place)
        pattern = re.compile("".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces))
        query = "SELECT lot, place FROM claims WHERE place >= ?1 AND place < ?1 || char(1114111)"
        for lot, claimed in self._transaction.run(query, start):
            if pattern.match(claimed):
                self._set_claim(lot, claimed, 0, 0)

    def abandon(self, work: Work, tasks: list[Row]) -> None:
        """These tasks of a removed request are about to go."""
        for lot, name, action in tasks:
            self._transaction.touched_lots.add(lot)
            if action == "copy":
                self.unclaim(lot, work.destination(work.routes[0], os.fsdecode(name)))

    def _claim(self, lot: int | None, place: str) -> tuple[int, int]:
        found = self._transaction.first(
            "SELECT size, landed FROM claims WHERE lot = ? AND place = ?", lot, place
        )
        return (found[0], found[1]) if found else (0, 0)

    def _set_claim(self, lot: int | None, place: str, size: int, landed: int) -> None:
        self._transaction.run("DELETE FROM claims WHERE lot = ? AND place = ?", lot, place)
        if size:
            self._transaction.run("INSERT INTO claims VALUES (?, ?, ?, ?)", place, lot, size, landed)
