"""Reserving and releasing lots.

Lots compete within an area: the place of a quota, or else one disk or host, whose free space is measured.
They are granted by priority and then in order, so that small ones cannot starve a large one. Lots that a DAG
waits for in vain are the matter of `deadlocks`.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dagman.common.problems import printable
from dagman.common.transfer_errors import NoThread, PermanentError, TransferError
from dagman.common.units import spell_size
from dagman.common.whole_files import sync
from dagman.condor import eventlog
from stork.places import place_of
from stork.scheduler.dispatcher import WaitReasons
from stork.scheduler.log import describe_fault
from stork.scheduler.space.deadlocks import AreaSpace, Stall, may_go_first, refusals, stalled_lots
from stork.scheduler.space.lots import Lots
from stork.scheduler.tasks import Work
from stork.scheduler.transaction import Transaction
from stork.state.database import Row
from stork.state.files import this_host
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import free_space
from stork.urls import Url

_READING_SECONDS = 2.0  # how long a figure for free space is good
_STALL_SECONDS = 15.0  # a DAG that stays stalled says so again sooner than this
_WAITING_FOR_LOT = "lot = ? AND state IN ('held', 'reserving')"
_WAITING_IN_AREA = "state = 'waiting' AND area = ?"
_IN_TURN = "ORDER BY priority DESC, id LIMIT 1"
_UNDER_WAY = "'ready', 'loaded', 'later', 'listed'"


class SpaceReading(NamedTuple):
    time: float
    free: int | TransferError
    landed: int  # of the lots in the area, before it was taken


class Space:
    def __init__(
        self,
        transaction: Transaction,
        lots: Lots,
        drivers: Callable[[int], DriverCache],
        wake: Callable[[], None],
    ) -> None:
        self._transaction, self._lots, self._drivers, self._wake = transaction, lots, drivers, wake
        self.quotas: Mapping[str, int] = {}
        self._readings: dict[str, SpaceReading] = {}
        self._measuring: set[str] = set()
        self._reasons: dict[str, str] = {}  # by area: why its lots wait
        self._rooms: dict[str, AreaSpace] = {}  # by area, as the last round of grants left it
        self._stalls: dict[str, Stall] = {}  # by owner, until they are decided
        self._recent_stalls: dict[str, tuple[float, Stall]] = {}

    def redraw_areas(self) -> None:
        """After a change of quotas."""
        for (place,) in self._transaction.run("SELECT DISTINCT place FROM lots"):
            self._transaction.run("UPDATE lots SET area = ? WHERE place = ?", self._area(place), place)

    def reserve(self, work: Work, owner: str, site: int) -> int:
        """The lot to wait for. To reserve one again is to renew it, as a node that is run again does."""
        transaction, request = self._transaction, work.request
        name, place = request.reserve_id or str(work.id), request.dest_host
        area = self._area(place)
        if refusal := self._over_quota(request.reserve_size, area):
            raise PermanentError(refusal)
        if area not in self.quotas and request.dest_url:
            _require_large_disk(Url.parse(request.dest_url), request.reserve_size)
        same = (
            one for one in self._lots.named(name, owner) if (one["owner"], one["place"]) == (owner, place)
        )
        lot = next(same, None)
        number: int = (
            lot["id"] if lot else transaction.insert("lots", owner=owner, name=printable(name), place=place)
        )
        transaction.run(
            "UPDATE lots SET url = ?, site = ?, area = ?, size = ?, duration = ?, priority = ?, "
            "state = 'waiting', expires = NULL WHERE id = ?",
            *(os.fsencode(request.dest_url), site, area, request.reserve_size, request.duration),
            *(request.priority, number),
        )
        if lot and lot["granted"] >= max(request.reserve_size, 1):
            self._hold(number)
        return number

    def lot_to_release(self, name: str, place: str, owner: str) -> int | None:
        """None if it is free already. Raises PermanentError unless one lot is meant."""
        if not self._transaction.first("SELECT 1 FROM lots WHERE name = ?", printable(name)):
            raise PermanentError(f'no lot was ever named "{name}". Give the reserve_id of its reserve.')
        lots = [lot for lot in self._lots.named(name, owner) if lot["state"] != "released"]
        if len(lots) > 1 and place:
            within = [lot for lot in lots if lot["place"].startswith(place)]
            lots = [lot for lot in within if lot["place"] == place] or within
        if len(lots) > 1:
            raise PermanentError(f'several lots are named "{name}". Say which one with dest_host.')
        return lots[0]["id"] if lots else None

    def lot_to_fill(self, work: Work, owner: str, run: str) -> int | None:
        """The lot that a transfer names, or None if it only reads from it. One that has expired, or that an
        earlier run of the DAG released, is reserved again."""
        name, (source, destination, *_) = work.request.reserve_id or "", work.routes[0]
        lots = [
            one
            for one in self._lots.named(name, owner)
            if one["state"] != "released" or one["released_in"] != run
        ]
        if not lots:
            raise PermanentError(f'there is no lot "{name}". Reserve it first, and release it last.')
        around = [lot for lot in lots if place_of(destination).startswith(lot["place"])]
        if not around:
            if source and any(place_of(source).startswith(lot["place"]) for lot in lots):
                return None
            raise PermanentError(f'is outside the lot "{name}", which is in {lots[0]["place"]}', destination)
        lot = max(around, key=lambda one: len(one["place"]))
        if lot["state"] in ("expired", "released"):
            self._transaction.run("UPDATE lots SET state = 'waiting' WHERE id = ?", lot["id"])
        return int(lot["id"])

    def give_back(self, reserve: Row) -> None:
        """A reserve is removed. If it was granted, its lot goes once no transfer is writing into it."""
        name, home = reserve["reserve_id"], (reserve["owner"], reserve["destination"])
        for lot in self._lots.named(name, reserve["owner"]):
            if (lot["owner"], lot["place"]) != home or lot["state"] not in ("waiting", "held"):
                continue
            if reserve["state"] != "done" and (lot["granted"] or self._has_tasks(lot["id"], "'reserving'")):
                continue  # the lot is another reserve's
            self._transaction.fail_tasks(f'the lot "{name}" was removed', _WAITING_FOR_LOT, lot["id"])
            if self._has_tasks(lot["id"], _UNDER_WAY):
                self._transaction.change("lots", lot["id"], expires=self._transaction.now)
            else:
                self._free(lot, run="")

    def expire(self) -> None:
        for (number,) in self._transaction.run(
            "SELECT id FROM lots WHERE expires <= ?", self._transaction.now
        ):
            if not self._has_tasks(number, f"{_UNDER_WAY}, 'held', 'reserving'"):
                self._transaction.change("lots", number, state="expired", granted=0, expires=None)

    def unblock(self, stall: Stall) -> None:
        """`grant` decides what becomes of it, once it has fresh figures."""
        self._stalls[stall.owner] = stall
        self._recent_stalls[stall.owner] = time.monotonic(), stall
        for lot in stalled_lots(self._transaction, stall):
            self._readings.pop(lot["area"], None)

    def grant(self) -> WaitReasons:
        """Free what can be freed, grant what fits, and say why the rest waits."""
        transaction = self._transaction
        while True:
            while transaction.touched_lots:
                self._attend_to(transaction.touched_lots.pop())
            areas = transaction.distinct("lots", "area", "state = 'waiting'")
            self._rooms = {}
            self._reasons = {area: self._grant_in(area) for area in areas}
            for stall in list(self._stalls.values()):
                if not transaction.touched_lots:
                    self._resolve(stall)
            if not transaction.touched_lots:
                return {_lane(area): (reason, None) for area, reason in self._reasons.items() if reason}

    def _resolve(self, stall: Stall) -> None:
        lots = stalled_lots(self._transaction, stall)
        if unknown := {lot["area"] for lot in lots} - self._rooms.keys():
            if unknown <= self._readings.keys():
                del self._stalls[stall.owner]  # the free space cannot be learned just now
            return
        del self._stalls[stall.owner]
        if lot := may_go_first(self._transaction, stall, lots, self._rooms):
            self._hold(lot["id"])
        else:
            oldest = time.monotonic() - _STALL_SECONDS
            self._recent_stalls = {
                owner: each for owner, each in self._recent_stalls.items() if each[0] > oldest
            }
            others = [each for owner, (_, each) in self._recent_stalls.items() if owner != stall.owner]
            for hopeless, reason in refusals(self._transaction, stall, others, self._rooms):
                self._refuse(hopeless, reason)

    def _attend_to(self, number: int) -> None:
        transaction = self._transaction
        if not (lot := transaction.first("SELECT * FROM lots WHERE id = ?", number)):
            return
        if lot["state"] == "held":
            for (request,) in transaction.run(
                "SELECT request FROM tasks WHERE lot = ? AND state = 'reserving'", number
            ):
                self._confirm(Work.of(transaction.request(request)), lot)
            transaction.make_ready("lot = ? AND state = 'held'", number)
        elif lot["state"] == "waiting":
            query = f"SELECT DISTINCT request FROM tasks WHERE {_WAITING_FOR_LOT}"
            waiting = transaction.run(query, number)
            for (request,) in waiting:
                transaction.update(request, "lane = ?", _lane(lot["area"]))
            if not waiting:
                self._stop_waiting(lot)
        releases = transaction.run("SELECT request FROM tasks WHERE lot = ? AND state = 'releasing'", number)
        for (request,) in releases:  # one waits for room too, behind the requests that do
            transaction.update(request, "lane = ?", _lane(lot["area"]) if lot["state"] == "waiting" else "")
        if releases and not self._has_tasks(number, f"{_UNDER_WAY}, 'held', 'reserving'"):
            row = transaction.request(releases[0][0])
            self._complete(Work.of(row))
            self._free(lot, row["run"])

    def _confirm(self, work: Work, lot: Row) -> None:
        try:
            if path := work.request.output_file:
                _describe(lot, path)
        except OSError as error:
            self._transaction.fail_tasks(f"cannot write {path}: {error.strerror}", "request = ?", work.id)
        else:
            self._complete(work)

    def _complete(self, work: Work) -> None:
        self._transaction.run("DELETE FROM tasks WHERE request = ?", work.id)
        self._transaction.update(work.id, "started = ?, attempts = 1", self._transaction.now)
        self._transaction.note(os.fsencode(work.request.log or ""), work.id, eventlog.executing(this_host()))

    def _free(self, lot: Row, run: str) -> None:
        transaction, number = self._transaction, lot["id"]
        transaction.run("DELETE FROM claims WHERE lot = ?", number)
        transaction.run("UPDATE tasks SET lot = NULL WHERE lot = ? AND state = 'failed'", number)
        transaction.change("lots", number, state="released", granted=0, expires=None, released_in=run)
        if not lot["owner"]:  # only a DAG's can be wanted again, and the URL may hold a password
            transaction.run("UPDATE lots SET url = x'' WHERE id = ?", number)
        transaction.touched_lots.add(number)
        self._readings.pop(lot["area"], None)

    def _grant_in(self, area: str) -> str:
        """The text does not name amounts that change: each change is told to everyone who waits."""
        transaction = self._transaction
        query = "SELECT total(granted), total(landed) FROM lots WHERE granted AND area = ?"
        promised, landed = transaction.run(query, area)[0]
        if (quota := self.quotas.get(area)) is not None:
            left = self._fill(area, quota - promised, "size - granted", float("inf"))
            self._rooms[area] = AreaSpace(left, quota, is_quota=True)
            return f"no room in {area}: other lots hold its quota of {spell_size(quota)}"
        head = transaction.run(f"SELECT * FROM lots WHERE {_WAITING_IN_AREA} {_IN_TURN}", area)[0]
        if not (reading := self._reading(head, int(landed))):
            return self._reasons.get(area, "")
        if isinstance(reading.free, TransferError):
            if isinstance(reading.free, PermanentError):
                del self._readings[area]
                self._refuse(head, str(reading.free))
            return f"cannot learn the free space: {reading.free}"
        most = reading.free + min(landed, reading.landed)
        left = self._fill(area, most - promised, "size - max(granted, landed)", most)
        self._rooms[area] = AreaSpace(left, most, is_quota=False)
        return f"no room in {area}: its free space, less what other lots have yet to use, is too small"

    def _fill(self, area: str, room: float, lacking: str, most: float) -> float:
        """Grant lots in turn, and return the room that is left. One that lacks more than `most` would not fit even
        alone, and holds up no other. One that grows skips the line, since those before it may be waiting for what
        it has."""
        transaction, columns = self._transaction, f"*, {lacking} AS lacking"
        for grower in transaction.run(
            f"SELECT {columns} FROM lots INDEXED BY lots_granted WHERE granted AND {_WAITING_IN_AREA}", area
        ):
            if grower["lacking"] <= room:
                room -= grower["lacking"]
                self._hold(grower["id"])
        in_turn = f"SELECT {columns} FROM lots WHERE {_WAITING_IN_AREA} AND lacking <= ? {_IN_TURN}"
        while lot := transaction.first(in_turn, area, most):
            if refusal := self._over_quota(lot["size"], area):  # which has shrunk since
                self._refuse(lot, refusal)
            elif lot["lacking"] <= room:
                room -= lot["lacking"]
                self._hold(lot["id"])
            else:
                break
        return room

    def _over_quota(self, size: int, area: str) -> str:
        quota = self.quotas.get(area, size)
        return (
            f"{spell_size(size)} is over the quota of {spell_size(quota)} on {area}" if size > quota else ""
        )

    def _hold(self, lot: int) -> None:
        statement = "UPDATE lots SET state = 'held', granted = size, expires = ? + duration WHERE id = ?"
        self._transaction.run(statement, self._transaction.now, lot)
        self._transaction.touched_lots.add(lot)

    def _refuse(self, lot: Row, reason: str) -> None:
        self._transaction.fail_tasks(reason, _WAITING_FOR_LOT, lot["id"])
        self._stop_waiting(lot)

    def _stop_waiting(self, lot: Row) -> None:
        if lot["granted"]:
            self._transaction.run("UPDATE lots SET size = granted WHERE id = ?", lot["id"])
            self._hold(lot["id"])
        else:
            self._transaction.run("UPDATE lots SET state = 'expired' WHERE id = ?", lot["id"])
            self._transaction.touched_lots.add(lot["id"])

    def _has_tasks(self, lot: int, states: str) -> bool:
        return bool(
            self._transaction.first(f"SELECT 1 FROM tasks WHERE lot = ? AND state IN ({states})", lot)
        )

    def _area(self, place: str) -> str:
        if quotas := [area for area in self.quotas if place.startswith(area)]:
            return max(quotas, key=len)
        if not place.startswith("/"):
            return f"{place.partition('/')[0]}:"
        disk = os.path.normpath(place)
        while not os.path.ismount(disk):
            disk = os.path.dirname(disk)
        return f"the disk at {disk}"

    def _reading(self, lot: Row, landed: int) -> SpaceReading | None:
        """The last figure for the area. A server may be slow to give the next, so a thread asks for it."""
        area = lot["area"]
        reading = self._readings.get(area)
        age = time.monotonic() - reading.time if reading else float("inf")
        if age > _READING_SECONDS and area not in self._measuring:
            self._measuring.add(area)
            arguments = [self._drivers(lot["site"]), lot, landed]
            try:
                threading.Thread(target=self._measure, args=arguments, daemon=True).start()
            except RuntimeError:
                self._note_reading(area, NoThread(), landed)
        return reading if age < 3 * _READING_SECONDS else None

    def _measure(self, drivers: DriverCache, lot: Row, landed: int) -> None:
        free: int | TransferError | None
        try:
            free = free_space(drivers, Url.parse(os.fsdecode(lot["url"]))) if lot["url"] else None
        except TransferError as error:
            free = error
        except Exception as error:  # or the area would wait for ever
            free = PermanentError(f"cannot learn the free space: {describe_fault(error)}")
        if free is None:
            free = PermanentError(
                f"{lot['place']} cannot tell its free space. Give it a quota in [stork.quotas]."
            )
        self._note_reading(lot["area"], free, landed)

    def _note_reading(self, area: str, free: int | TransferError, landed: int) -> None:
        self._readings[area] = SpaceReading(time.monotonic(), free, landed)
        self._measuring.discard(area)
        self._wake()


def _require_large_disk(folder: Url, size: int) -> None:
    if not folder.is_local:
        return
    path = folder.path
    while not os.path.exists(path):
        path = os.path.dirname(path.rstrip("/")) or "/"
    if 0 < (total := shutil.disk_usage(path).total) < size:
        raise PermanentError(
            f"there can never be room for {spell_size(size)}: the whole disk of {printable(path)} holds "
            f"{spell_size(total)}. Lower reserve_size, or reserve the space on another disk."
        )


def _lane(area: str) -> str:
    return f"space {area}"


def _describe(lot: Row, path: str) -> None:
    """A record that `$read_from_file` can take the lot's name from."""
    from dagman.language.classad import literal

    name, place = literal(lot["name"]), literal(lot["place"])
    with open(path, "w", encoding="utf-8") as file:
        file.write(f"[ lot_id = {name}; reserve_id = {name}; place = {place}; bytes = {lot['size']}; ]\n")
    sync(path)
    sync(os.path.dirname(path))
