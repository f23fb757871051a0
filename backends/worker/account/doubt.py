"""What a pool does about entries that would keep it waiting for ever, be they lies or a deadlock."""

from __future__ import annotations

import os
from typing import Sequence

from ..system import processes
from .entry import Portion
from .members import AccountMember

DOUBT_SECONDS = 1800.0
_IDLE_LOAD = 0.5
_STALL_SECONDS, _PASSED_OVER_SECONDS = 3.0, 30.0


class UntakenRoom:
    """A pool that does not take the room which is kept for it is passed over for a while."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._passed_over: dict[object, float] = {}  # until when, by `_culprit`

    def note(self, awaited: Sequence[AccountMember], now: float) -> None:
        """`awaited` could start jobs now, and only their turn keeps this pool from the same room."""
        if not awaited:
            self._since = None
        elif self._since is None:
            self._since = now
        elif now > self._since + _STALL_SECONDS:
            self._passed_over.update(dict.fromkeys(map(_culprit, awaited), now + _PASSED_OVER_SECONDS))
            self._since = None

    def passed_over(self, members: Sequence[AccountMember], now: float) -> set[str]:
        self._passed_over = {key: until for key, until in self._passed_over.items() if until > now}
        return {member.name for member in members if _culprit(member) in self._passed_over}


def _culprit(member: AccountMember) -> object:
    """Another user could give a pool a new name at any time."""
    return member.name if member.uid == os.getuid() else member.uid


class UnusedClaims:
    """Another user's entry may claim the machine with nothing behind it, and a job may hold it while it waits for
    this very run. Once a pool has run nothing for long on a machine that is idle, such claims count only for what
    can be seen to be used, until the machine gets busy."""

    def __init__(self) -> None:
        self._since: float | None = None

    def set_aside(
        self, members: list[AccountMember], now: float, own_cpus: int, is_waiting: bool
    ) -> list[AccountMember]:
        since = now if self._since is None else self._since
        is_in_doubt, is_starved = now - since >= DOUBT_SECONDS, is_waiting and not own_cpus
        if not (members and (is_starved or is_in_doubt)) or os.getloadavg()[1] - own_cpus >= _IDLE_LOAD:
            self._since = None
            return members
        self._since = since
        if not is_in_doubt:
            return members
        doubted = {
            member.name
            for member in members
            if member.uid != os.getuid() or any(job.started <= since for job in member.entry.jobs)
        }
        each_mib = _memory_in_use_mib() // max(1, len(doubted))
        return [_as_seen(member, each_mib) if member.name in doubted else member for member in members]


def _as_seen(member: AccountMember, most_mib: int) -> AccountMember:
    """Its cards stay taken, since two jobs must never get the same, and one may only be fetching its inputs."""
    entry = member.entry
    claim = Portion(0, min(entry.claim.memory_mib, most_mib), entry.claim.cards)
    return member._replace(entry=entry._replace(claim=claim, using=claim, jobs=(), wants=()))


def _memory_in_use_mib() -> int:
    rows = (row.split() for row in processes.read_proc("meminfo").splitlines())
    kib = {row[0]: int(row[1]) for row in rows}
    return (kib.get(b"MemTotal:", 0) - kib.get(b"MemAvailable:", 0)) // 1024
