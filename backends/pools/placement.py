"""The launches that have no host yet, and the choice of one.

A launch goes to the host that it ranks highest among those with room. The first launch that finds no room has
its share put by on one host, so that smaller ones cannot keep it out for ever.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from dagman._backends.pools.host import Host
from dagman._backends.pools.machine import Amount, Machine, Offer, in_one_reason
from dagman._backends.pools.room import Room
from dagman.backend import Event, Launch, Refused, Waiting


class _Unplaced:
    __slots__ = ("launch", "needs", "offers", "reason", "verdicts")

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.reason = ""  # why it waits, as last told
        self.verdicts: dict[Machine, Offer | str] = {}
        self.offers: list[tuple[Host, Offer]] = []
        self.needs: frozenset[tuple[Host, Amount]] = (
            frozenset()
        )  # alike for launches that fit the same places


class UnplacedLaunches:
    def __init__(self, hosts: Sequence[Host], emit: Callable[[Event], None]) -> None:
        self.hosts = hosts
        self._emit = emit
        self._entries: dict[str, _Unplaced] = {}
        self._is_sorted = True
        self._last_order = (0, 0)  # no launch here comes after it

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            entry = self._entries[launch.tag] = _Unplaced(launch)
            self._vet(entry)
            self._is_sorted &= launch.order >= self._last_order
            self._last_order = max(self._last_order, launch.order)

    def remove(self, tags: Iterable[str]) -> list[str]:
        return [tag for tag in tags if self._entries.pop(tag, None)]

    def review(self) -> None:
        """A host has come or gone."""
        for entry in list(self._entries.values()):
            self._vet(entry)

    def choose(self, now: float) -> list[tuple[Launch, Host, Amount]]:
        """Take out the launches that a host has room for."""
        rooms = {host: host.room(now) for host in self.hosts if host.connection.is_up}
        open_hosts = {host for host, room in rooms.items() if room.is_open}
        if open_hosts and not self._is_sorted:
            self._entries = dict(sorted(self._entries.items(), key=lambda item: item[1].launch.order))
            self._is_sorted = True
        chosen = []
        blocked: set[frozenset[tuple[Host, Amount]]] = set()
        for entry in self._entries.values():
            if not open_hosts:
                break
            if entry.needs in blocked:
                continue
            host, need = _best(entry, rooms, now)
            if host and rooms[host].takes(need):
                rooms[host].take(need)
                chosen.append((entry.launch, host, need))
            else:
                if host:
                    rooms[host].put_by(need)
                if not any(each.health.has_let_down(entry.launch) for each, _ in entry.offers):
                    blocked.add(entry.needs)  # its like will fare no better
            if host and not rooms[host].is_open:
                open_hosts.discard(host)
        for launch, _, _ in chosen:
            self._explain(self._entries.pop(launch.tag), "")
        return chosen

    def _vet(self, entry: _Unplaced) -> None:
        """Find the hosts that suit it, and refuse it if there will never be one."""
        launch, known = entry.launch, entry.verdicts
        entry.verdicts = {
            host.machine: known.get(host.machine) or host.machine.offer(launch)
            for host in self.hosts
            if host.machine
        }
        entry.offers = []
        awaited, reasons = [], []
        for host in self.hosts:
            verdict = entry.verdicts[host.machine] if host.machine else None
            if isinstance(verdict, str):
                reasons.append(verdict)
            elif reason := host.why_barred():
                reasons.append(reason)
            else:
                awaited.append(host)
                entry.offers += [(host, verdict)] if verdict else []
        entry.needs = frozenset((host, offer.need) for host, offer in entry.offers)
        if not awaited:
            del self._entries[launch.tag]
            self._emit(Refused(time.time(), launch.tag, in_one_reason(reasons)))
        elif all(host.connection.fault for host in awaited):
            others = f" (and {len(awaited) - 1} more that might suit it)" if awaited[1:] else ""
            self._explain(entry, f"{awaited[0].connection.fault}{others}")
        else:
            self._explain(entry, "")

    def _explain(self, entry: _Unplaced, reason: str) -> None:
        if reason != entry.reason:
            entry.reason = reason
            self._emit(Waiting(time.time(), entry.launch.tag, reason))


def _best(entry: _Unplaced, rooms: dict[Host, Room], now: float) -> tuple[Host | None, Amount]:
    offers = [(host, offer) for host, offer in _least_doubted(entry, rooms, now) if host in rooms]
    if not offers:
        return None, (0, 0, 0)
    host, offer = max(offers, key=partial(_appeal, entry.launch, rooms)) if offers[1:] else offers[0]
    return host, offer.need


def _least_doubted(entry: _Unplaced, rooms: dict[Host, Room], now: float) -> list[tuple[Host, Offer]]:
    if len(entry.offers) == 1:
        return entry.offers
    doubts = {
        host: host.health.doubt(entry.launch, host in rooms and rooms[host].is_empty, now)
        for host, _ in entry.offers
        if host.is_around(now)
    }
    least = min(doubts.values(), default=0)
    return [(host, offer) for host, offer in entry.offers if doubts.get(host) == least]


def _appeal(launch: Launch, rooms: dict[Host, Room], option: tuple[Host, Offer]) -> tuple[float, ...]:
    host, offer = option
    room, is_untried = rooms[host], not host.health.has_let_down(launch)
    return room.fits(offer.need), room.takes(offer.need), is_untried, offer.rank, room.free_share
