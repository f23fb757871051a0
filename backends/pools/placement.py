"""The launches that have no host yet, and the choice of one.

A launch goes to the host that it ranks highest among those with room, and of equals to the one whose cache has
most of its inputs. The first launch that finds no room has
its share reserved on one host, so that smaller ones cannot keep it out for ever.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from dagman._backends.base.launches import LaunchEntry, LaunchTable
from dagman._backends.pools.host import Host
from dagman._backends.pools.machine import Machine, Offer, in_one_reason, reads_state
from dagman._backends.worker.pool.packing import NOTHING, Amount, fits, minus
from dagman.backend import Event, Interrupted, Launch, Refused
from dagman.common.units import plural


class _Room:
    """What a host can still take, while one round of launches is shared out."""

    def __init__(self, host: Host, now: float) -> None:
        self.size, self.free, self.backlog = host.size, host.free, host.room_in_backlog(now)
        self.is_crowded = host.is_crowded(now)  # then `free` is not all free
        self.has_reserved = False

    @property
    def is_open(self) -> bool:
        return self.free[0] > 0 or self.backlog > 0

    def takes(self, need: Amount) -> bool:
        return self.backlog > 0 or fits(need, self.free)


@dataclass(eq=False, slots=True)
class _Unplaced(LaunchEntry):
    verdicts: dict[Machine, Offer | str] = field(default_factory=dict)
    offers: list[tuple[Host, Offer]] = field(default_factory=list)
    awaited: list[Host] = field(default_factory=list)  # those that suit it, or may yet
    needs: frozenset[tuple[Host, Amount]] = frozenset()  # alike for launches that fit the same places


class UnplacedLaunches:
    def __init__(self, hosts: Sequence[Host], emit: Callable[[Event], None]) -> None:
        self.hosts = hosts
        self._table: LaunchTable[_Unplaced] = LaunchTable(emit)
        self.may_read_state = False  # some launch has asked about the state of lent hosts
        self._is_sorted = True
        self._last_order = (0, 0)  # no launch here comes after it

    def __len__(self) -> int:
        return len(self._table.live)

    def add(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            entry = self._table.live[launch.tag] = _Unplaced(launch)
            self._find_hosts(entry)
            self._is_sorted &= launch.order >= self._last_order
            self._last_order = max(self._last_order, launch.order)

    def take_back(self, tags: Iterable[str], how: Literal["cancelled", "unsent"]) -> None:
        for entry in self._table.named(tags):
            del self._table.live[entry.tag]
            self._table.emit(Interrupted(time.time(), entry.tag, how))

    def review(self) -> None:
        """A host has come or gone."""
        for entry in list(self._table.live.values()):
            self._find_hosts(entry)

    def choose(self, now: float) -> list[tuple[Launch, Host, Amount]]:
        """Take out the launches that a host has room for."""
        rooms = {host: _Room(host, now) for host in self.hosts if host.takes_launches}
        open_hosts = {host for host, room in rooms.items() if room.is_open}
        if open_hosts and not self._is_sorted:
            self._table.live = dict(sorted(self._table.live.items(), key=lambda item: item[1].launch.order))
            self._is_sorted = True
        chosen = []
        blocked: set[frozenset[tuple[Host, Amount]]] = set()
        for entry in self._table.live.values():
            if not open_hosts:
                break
            if entry.needs in blocked:
                continue
            host, need = _best(entry, rooms, now)
            room = rooms[host] if host else None
            if host and room and room.takes(need):
                room.free, room.backlog = minus(room.free, need), room.backlog - 1
                chosen.append((entry.launch, host, need))
            else:
                if room and not room.has_reserved:
                    room.free, room.has_reserved = minus(room.free, need), True
                if not any(each.health.has_failed_node(entry.launch) for each, _ in entry.offers):
                    blocked.add(entry.needs)  # its like will fare no better
            if host and not rooms[host].is_open:
                open_hosts.discard(host)
        for launch, _, _ in chosen:
            self._table.tell_waiting(self._table.live[launch.tag], "")
            del self._table.live[launch.tag]
        return chosen

    def hosts_to_keep_awake(self) -> set[Host]:
        """Of those that can be woken: the awake ones that launches wait for, and as many others as these need."""
        hosts = {host for host in self.hosts if host.can_be_woken and not host.is_out_of_hours}
        coming = [
            host for host in self.hosts if host.is_untried or (host in hosts and not host.connection.is_up)
        ]
        coming.sort(key=lambda host: not (host.is_untried or host.power.tries))  # first those on their way
        room = {host: host.size[0] or 1 for host in coming}
        wanted: set[Host] = set()
        for entry in self._table.live.values():
            if hosts <= wanted:
                break
            wanted.update(host for host in entry.awaited if host.connection.is_up)
            for host in (host for host in coming if room[host] > 0 and host in entry.awaited):
                wanted.add(host)
                if host.power.tries <= 1:  # or it may never come, and the next is woken too
                    room[host] -= max(entry.launch.job.resources.cpus, 1)
                    break
        return wanted & hosts

    def _find_hosts(self, entry: _Unplaced) -> None:
        """Find the hosts that suit it, and refuse it if there will never be one."""
        launch, known = entry.launch, entry.verdicts
        if launch.job.attributes and reads_state(launch.job):
            known, self.may_read_state = {}, True
        entry.verdicts = {
            host.machine: known.get(host.machine) or host.machine.offer(launch)
            for host in self.hosts
            if host.machine
        }
        entry.offers = []
        awaited = entry.awaited = []
        reasons, delays = [], []
        for host in self.hosts:
            verdict = entry.verdicts[host.machine] if host.machine else None
            is_unmatched = isinstance(verdict, str)
            if isinstance(verdict, str) and not (host.machine and host.machine.may_come_to_suit(launch)):
                reasons.append(verdict)
            elif reason := host.why_barred():
                reasons.append(reason)
            else:
                awaited.append(host)
                entry.offers += [(host, verdict)] if isinstance(verdict, Offer) else []
                unmatched = f"its requirements do not match the present state of {host.name}" * is_unmatched
                delays.append(host.why_unavailable() or unmatched)
        entry.needs = frozenset((host, offer.need) for host, offer in entry.offers)
        if not awaited:
            del self._table.live[launch.tag]
            self._table.emit(Refused(time.time(), launch.tag, in_one_reason(reasons)))
        elif all(delays):
            others = f" (nor can {plural(len(awaited) - 1, 'other host')} take it now)" if awaited[1:] else ""
            self._table.tell_waiting(entry, f"{delays[0]}{others}")
        else:
            self._table.tell_waiting(entry, "")


def _best(entry: _Unplaced, rooms: dict[Host, _Room], now: float) -> tuple[Host | None, Amount]:
    offers = [(host, offer) for host, offer in _least_doubted(entry, rooms, now) if host in rooms]
    if not offers:
        return None, NOTHING
    host, offer = max(offers, key=partial(_preference, entry.launch, rooms)) if offers[1:] else offers[0]
    return host, offer.need


def _least_doubted(entry: _Unplaced, rooms: dict[Host, _Room], now: float) -> list[tuple[Host, Offer]]:
    if len(entry.offers) == 1:
        return entry.offers
    doubts = {
        host: host.health.doubt(entry.launch, host in rooms and rooms[host].free == host.size, now)
        for host, _ in entry.offers
        if host.is_worth_waiting_for(now)
    }
    least = min(doubts.values(), default=0)
    return [(host, offer) for host, offer in entry.offers if doubts.get(host) == least]


def _preference(launch: Launch, rooms: dict[Host, _Room], option: tuple[Host, Offer]) -> tuple[float, ...]:
    host, offer = option
    room, is_untried = rooms[host], not host.health.has_failed_node(launch)
    return (
        fits(offer.need, room.free) and not room.is_crowded,
        fits(offer.need, room.free),
        room.takes(offer.need),
        is_untried,
        offer.rank,
        host.machine.holdings.bytes_for(launch.job) if host.machine else 0,
        room.free[0] / room.size[0],
    )
