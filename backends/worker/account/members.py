"""What each entry counts for. A pool at work counts for its claim. One that is stopped or killed counts for
those of its jobs that live on, since they still use the machine, and wants nothing."""

from __future__ import annotations

import os
import time
from typing import Iterable, NamedTuple, Sequence

from ..system import processes
from .entry import Entry, Portion, RunningJob, clock
from .folder import AccountFolder, Filed

ACTIVE, STOPPED, KILLED = "active", "stopped", "killed"
CLAIM_SECONDS = 1.0  # for which a pool may start jobs on a claim that it has written
_STOPPED_SECONDS = CLAIM_SECONDS + 0.5
_SILENT_SECONDS = 15.0  # for a pool that hangs, is frozen, or cannot be seen to be stopped
_START_SLACK_SECONDS = 0.05  # the system tells a process's age only so well
_SCAN_SHARE = 0.003  # of a core, at most, goes into listing the machine's processes


class AccountMember(NamedTuple):
    name: str  # of its files
    uid: int
    state: str
    entry: Entry  # as it counts


def total(portions: Iterable[Portion]) -> Portion:
    cpus = memory_mib = 0
    cards: list[str] = []
    for each in portions:
        cpus += each.cpus
        memory_mib += each.memory_mib
        cards += each.cards
    return Portion(cpus, memory_mib, tuple(cards))


def run_folder_of(pid: int, run_name: str) -> str:
    """The folder of the DAG file, from the command line of a local pool."""
    last_word = os.fsdecode(processes.read_proc(f"{pid}/cmdline")).rstrip("\0").rpartition("\0")[2]
    return last_word.rpartition(f"/{run_name}.run/")[0]


class Members:
    def __init__(self, folder: AccountFolder) -> None:
        self._folder = folder
        self._pid_space = processes.pid_space()
        self._table: list[processes.Process] = []
        self._scanned_at = self._next_scan = 0.0
        # Those not at work, with when they last wrote.
        self._counted: dict[str, tuple[float, AccountMember]] = {}

    def read(self, now: float, but: str = "") -> list[AccountMember]:
        """Raises OSError if it cannot tell."""
        states = [(filed, self._state_of(filed, now)) for filed in self._folder.read(but)]
        absent = [(filed, state) for filed, state in states if state != ACTIVE]
        self._count(absent, now)
        active = [
            AccountMember(each.name, each.uid, state, each.entry) for each, state in states if state == ACTIVE
        ]
        return active + [member for _, member in self._counted.values()]

    def _state_of(self, filed: Filed, now: float) -> str:
        entry, silence = filed.entry, abs(now - filed.written)
        is_listening = self._folder.is_listening(filed.name, filed.uid)
        if is_listening is False or (is_listening is None and silence > _SILENT_SECONDS):
            return KILLED
        # An idle pool does not write.
        if silence <= _STOPPED_SECONDS or not (any(entry.claim) or entry.wants):
            return ACTIVE
        is_stopped = entry.pid_space == self._pid_space and processes.is_stopped(entry.pid)
        return STOPPED if is_stopped or silence > _SILENT_SECONDS else ACTIVE

    def _count(self, absent: list[tuple[Filed, str]], now: float) -> None:
        known, self._counted, is_scanned = self._counted, {}, False
        is_due = now >= self._next_scan
        for filed, state in absent:
            written, member = known.get(filed.name, (0.0, None))
            is_new = not member or (written, member.state) != (filed.written, state)
            may_hold = any((member.entry if member and not is_new and state == KILLED else filed.entry).claim)
            if is_new or (is_due and may_hold):
                if may_hold and not is_scanned:
                    self._scan(now)
                    is_scanned = True
                member = AccountMember(filed.name, filed.uid, state, self._what_lives_on(filed, state))
            assert member
            self._counted[filed.name] = filed.written, member

    def _scan(self, now: float) -> None:
        before = time.process_time()
        self._scanned_at, self._table = clock(), processes.table()
        self._next_scan = now + (time.process_time() - before) / _SCAN_SHARE

    def _what_lives_on(self, filed: Filed, state: str) -> Entry:
        entry = filed.entry
        groups = self._groups_of(entry) if any(entry.claim) else {}
        jobs = [job for job in entry.jobs if job.group in groups]
        listed = {job.group for job in entry.jobs}
        for group, members in groups.items():
            started = self._scanned_at - max(process.age for process in members)
            if group not in listed and -_START_SLACK_SECONDS < started - filed.written < _SILENT_SECONDS:
                jobs.append(RunningJob("", group, started, entry.widest))
        jobs = [_standing_still(job) if _are_stopped(groups[job.group]) else job for job in jobs]
        held = total(job.holds for job in jobs)
        # A card that is claimed may be that of a job which is about to start, or has started unlisted.
        given_back = {
            card for job in entry.jobs if job.group and job.group not in groups for card in job.holds.cards
        }
        may_be_used = state == STOPPED or any(not job.tag for job in jobs)
        cards = [card for card in entry.claim.cards if card not in given_back] if may_be_used else held.cards
        claim = Portion(min(held.cpus, entry.claim.cpus), min(held.memory_mib, entry.claim.memory_mib), cards)
        past = entry.past.at(filed.written)._replace(rate=0.0)
        return entry._replace(claim=claim, using=claim, jobs=jobs, wants=(), past=past)

    def _groups_of(self, entry: Entry) -> dict[int, list[processes.Process]]:
        """A pool leads a session, and its id goes to no other process while anything is left in that."""
        groups: dict[int, list[processes.Process]] = {}
        if entry.pid_space == self._pid_space and processes.identity(entry.pid) in (None, entry.identity):
            for process in self._table:
                if process.session == entry.pid != process.group:
                    groups.setdefault(process.group, []).append(process)
        return groups


def _are_stopped(members: Sequence[processes.Process]) -> bool:
    return all(processes.is_stopped(process.pid) for process in members)


def _standing_still(job: RunningJob) -> RunningJob:
    """It keeps its memory and its cards."""
    return job._replace(holds=job.holds._replace(cpus=0))
