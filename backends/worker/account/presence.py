"""One pool's presence in the account: its files, which it makes again when they go, and what it sees of others."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Callable

from ..system import machine
from ..system.loop import Loop, read_available
from .entry import Bounds, Entry, PastUse, clock
from .folder import AccountFolder, AccountPlace, EntryFiles
from .members import KILLED, AccountMember, Members

_MOST_IDLE_WAKES, _DEAF_SECONDS = 50, 0.5  # anyone may wake a pool, but not keep it busy


def own_bounds() -> Bounds:
    def by_inode(limits: dict[str, int]) -> dict[str, int]:
        return {str(os.stat(group).st_ino): limit for group, limit in limits.items()}

    mask, memory_mib = sum(1 << cpu for cpu in machine.allowed_cpus()), machine.installed_memory_mib()
    memory_limits = {group: mib for group, mib in machine.memory_limits_mib().items() if mib < memory_mib}
    return Bounds(mask, memory_mib, by_inode(machine.cpu_limits()), by_inode(memory_limits))


class Presence:
    """Every method but `leave` raises OSError if the folder cannot be used."""

    def __init__(self, place: AccountPlace, pool: str, loop: Loop, woken: Callable[[], None]) -> None:
        self.place = place
        self._loop, self._on_wake = loop, woken
        self._folder = AccountFolder(place)
        self._folder.sweep()
        self._members = Members(self._folder)
        self._files = EntryFiles(self._folder, pool)
        self.name = self._files.name
        self._idle_wakes, self._counted_since = 0, 0.0
        self._is_deaf = self._has_left = False
        loop.watch(self._files.woken, self._woken)

    @property
    def is_intact(self) -> bool:
        return self._files.are_there()

    def write(self, entry: Entry, now: float) -> None:
        if self.place.is_lab:  # `ps` shows the name of a local pool's DAG, but not that of an SSH host's
            entry = entry._replace(run_name=entry.run_name if entry.run_folder else "", run_folder="")
        self._files.write(entry, now)

    def others(self, now: float) -> list[AccountMember]:
        return self._members.read(now, but=self.name)

    def inherit(self, past: PastUse, others: list[AccountMember], run_id: str) -> PastUse:
        """Remove the entries of this user's pools that are wholly gone, and add their past use to this."""
        for member in others:
            is_gone = member.state == KILLED and not any(member.entry.claim)
            if is_gone and member.uid == os.getuid() and self._folder.remove(member.name):
                past = past.at(clock())
                theirs = member.entry.past.at(past.time)
                own = theirs.seconds if member.entry.run_id == run_id else 0.0
                earlier = theirs.earlier_seconds + theirs.seconds - own
                past = past._replace(
                    seconds=past.seconds + own, earlier_seconds=past.earlier_seconds + earlier
                )
        return past

    def wake(self, member: AccountMember) -> None:
        self._folder.is_listening(member.name, member.uid, wake=True)

    def note_progress(self) -> None:
        self._idle_wakes = 0

    def leave(self, last: Entry | None = None) -> None:
        """In a lab, a `last` entry stays, so that the user's past use outlasts the run."""
        is_kept = False
        if last and self.place.is_lab:
            with suppress(OSError):
                self.write(last, clock())
                is_kept = True
        if not self._is_deaf:
            self._loop.unwatch(self._files.woken)
        self._has_left = True
        self._files.close(keep_entry=is_kept)

    def _woken(self) -> None:
        read_available(self._files.woken)
        if (now := clock()) > self._counted_since + _DEAF_SECONDS:
            self._idle_wakes, self._counted_since = 0, now
        self._idle_wakes += 1
        if self._idle_wakes > _MOST_IDLE_WAKES:
            self._is_deaf = True
            self._loop.unwatch(self._files.woken)
            self._loop.after(_DEAF_SECONDS, self._listen_again)
        self._on_wake()

    def _listen_again(self) -> None:
        if not self._has_left:
            self._is_deaf = False
            self._loop.watch(self._files.woken, self._woken)
