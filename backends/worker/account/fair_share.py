"""Whose turn it is, and how much room that leaves a pool. It is reckoned from the entries alone.

Among users, and then among a user's runs, whoever has used least of late comes first. Each second that a want has
waited takes a second of the whole machine off that use, so that every want comes first in the end. Room is kept for
the wants ahead, also for one that does not fit yet. As within a pool, none is kept while the jobs that ran before it
came to the front would keep it out anyway.

The owner comes first: the CPUs of a lent pool do not count against a pool that is not, whose load then suspends it.

A job that runs `dag submit` lends its slot to that NESTED run. To other runs it counts for its request or for what the
nested run has, whichever is more. To nested runs no such job counts, and one that has nothing running comes first,
so no circle of them can wait for one another.
"""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Container, Iterable, Iterator, NamedTuple, Sequence

from .entry import Bounds, Portion, RunningJob, Want
from .members import ACTIVE, AccountMember, total

_DEEPEST_NESTING = 16


class FreeRoom(NamedTuple):
    """What a pool may take besides what it holds. The numbers may be negative."""

    cpus: int
    memory_mib: int
    taken_cards: frozenset[str]

    def jobs_that_fit(self, want: Want) -> int:
        free_cards = sum(card not in self.taken_cards for card in want.cards)
        pairs = (self.cpus, want.cpus), (self.memory_mib, want.memory_mib), (free_cards, want.gpus)
        return max(0, min([want.jobs, *(room // need for room, need in pairs if need)]))


class Turn(NamedTuple):
    room: FreeRoom
    ahead: list[AccountMember]  # those for whom room is kept
    served: list[AccountMember]  # those of them whose jobs can start now


class _Holding(NamedTuple):
    member: AccountMember
    portion: Portion


class FairShare:
    def __init__(self, members: Sequence[AccountMember], now: float) -> None:
        self._members = members
        self._now = now
        self._holders = [member for member in members if any(member.entry.claim)]
        self._stated: dict[tuple[int, str], Portion] = {}  # by run
        for member in members:
            if member.state == ACTIVE and any(member.entry.stated):
                run = member.uid, member.entry.run_id
                self._stated[run] = total([self._stated.get(run, Portion()), member.entry.stated])
        # By nested pool, the nearest first.
        self._parents: dict[str, list[tuple[AccountMember, RunningJob]]] = {}
        self._borrowed: dict[tuple[str, str], Portion] = {}  # by pool and tag: what a job's nested runs claim
        if any(member.entry.parent for member in members):
            self._find_nested_runs()

    def free_for(self, member: AccountMember) -> FreeRoom:
        """What nobody has claimed."""
        return self._room(member, self._holdings(member), self._least_size(member))

    def turn_of(self, member: AccountMember, passed_over: Container[str] = ()) -> Turn:
        """The room that is left at the first of its wants that fits, or else after all of them."""
        size, holdings = self._least_size(member), self._holdings(member)
        kept: list[_Holding] = []
        turn = Turn(self._room(member, holdings, size), [], [])
        own_left = len(member.entry.wants)
        for other, want in self._in_order():
            if other is member:
                own_left -= 1
                if not own_left or turn.room.jobs_that_fit(want):
                    break
            elif other.name not in passed_over and not self.is_kept_out(other, want):
                if self._keep_room(other, want, kept):
                    turn.served.append(other)
                turn.ahead.append(other)
                # One that takes the machine to be smaller would never see room in what this pool leaves.
                theirs = self._least_size(other)
                shares_cpus = want.cpus and other.entry.bounds.cpu_mask & member.entry.bounds.cpu_mask
                size = Portion(
                    min(size.cpus, theirs.cpus) if shares_cpus else size.cpus,
                    min(size.memory_mib, theirs.memory_mib) if want.memory_mib else size.memory_mib,
                )
                turn = turn._replace(room=self._room(member, holdings + kept, size))
                if member.entry.wants and not any(map(turn.room.jobs_that_fit, member.entry.wants)):
                    break
        return turn

    def served(self) -> Iterator[AccountMember]:
        """Those whose jobs can start now."""
        kept: list[_Holding] = []
        for member, want in self._in_order():
            if self.free_for(member).jobs_that_fit(want) and self._keep_room(member, want, kept):
                yield member

    def is_kept_out(self, member: AccountMember, want: Want) -> bool:
        """Whether the jobs that ran before it came to the front leave no room for it."""
        older = self._holdings(member, started_by=want.since)
        return not self._room(member, older, self._least_size(member)).jobs_that_fit(want)

    def lent_by(self, member: AccountMember) -> Portion:
        """What its jobs hold that their nested runs count for."""
        loans = (
            (job.holds, self._borrowed.get((member.name, job.tag), Portion())) for job in member.entry.jobs
        )
        return total(
            Portion(min(own.cpus, loan.cpus), min(own.memory_mib, loan.memory_mib)) for own, loan in loans
        )

    def _keep_room(self, member: AccountMember, want: Want, kept: list[_Holding]) -> bool:
        """Add to `kept` what its jobs would take now, or else what the first one needs. True if any can start."""
        room = self._room(member, self._holdings(member) + kept, self._least_size(member))
        fitting = room.jobs_that_fit(want)
        jobs = max(1, fitting)
        cards = [card for card in want.cards if card not in room.taken_cards][: jobs * want.gpus]
        kept.append(_Holding(member, Portion(jobs * want.cpus, jobs * want.memory_mib, cards)))
        return bool(fitting)

    # The order

    def _in_order(self) -> Iterator[tuple[AccountMember, Want]]:
        waiting = [member for member in self._members if member.entry.wants]
        if len(waiting) <= 1:
            return ((member, want) for member in waiting for want in member.entry.wants)
        by_user: Counter[int] = Counter()
        by_run: Counter[tuple[int, str]] = Counter()
        for member in self._members:
            past = member.entry.past.at(self._now)
            by_user[member.uid] += round(1000 * (past.seconds + past.earlier_seconds))
            by_run[member.uid, member.entry.run_id] += round(1000 * past.seconds)

        def rank(used_ms: int, member: AccountMember, want: Want) -> tuple[bool, float, str]:
            is_idle_nested = member.name in self._parents and not member.entry.jobs
            return not is_idle_nested, used_ms / 1000 - max(0.0, self._now - want.since), member.name

        def of_user(uid: int) -> Iterable[tuple[AccountMember, Want]]:
            lines = [[(each, want) for want in each.entry.wants] for each in waiting if each.uid == uid]
            return heapq.merge(*lines, key=lambda pair: rank(by_run[uid, pair[0].entry.run_id], *pair))

        users = sorted({member.uid for member in waiting})
        return iter(heapq.merge(*map(of_user, users), key=lambda pair: rank(by_user[pair[0].uid], *pair)))

    # The room

    def _least_size(self, member: AccountMember) -> Portion:
        """Settings may make a machine larger than it is: by one pool's size, or by naming it as several hosts."""
        size, stated = member.entry.size, self._stated.get((member.uid, member.entry.run_id), Portion())
        return Portion(max(size.cpus, stated.cpus), max(size.memory_mib, stated.memory_mib))

    def _holdings(self, viewer: AccountMember, started_by: float | None = None) -> list[_Holding]:
        """What each pool holds, as it counts for `viewer`."""
        holdings = []
        for member in self._holders:
            entry = member.entry
            jobs = (
                entry.jobs if started_by is None else [job for job in entry.jobs if job.started <= started_by]
            )
            portion = entry.claim if started_by is None else total(job.holds for job in jobs)
            for job in jobs if self._borrowed else ():
                if (member.name, job.tag) in self._borrowed:
                    portion = self._without_loan(portion, member, job, viewer)
            holdings.append(_Holding(member, portion))
        return holdings

    def _room(self, member: AccountMember, holdings: list[_Holding], least: Portion) -> FreeRoom:
        own = member.entry.bounds
        rivals = (
            holdings if member.entry.is_lent else [each for each in holdings if not each.member.entry.is_lent]
        )
        cpus = [(each.member.entry.bounds, each.portion.cpus) for each in rivals]
        memory = [(each.member.entry.bounds, each.portion.memory_mib) for each in holdings]
        free_cpus = [
            max(bin(mask).count("1"), least.cpus)
            - sum(n for bounds, n in cpus if not bounds.cpu_mask & ~mask)
            for mask in _masks_around(own, [bounds for bounds, _ in cpus])
        ]
        free_cpus += (
            max(limit, least.cpus) - sum(n for bounds, n in cpus if group in bounds.cpu_limits)
            for group, limit in own.cpu_limits.items()
        )
        free_memory = [max(own.memory_mib, least.memory_mib) - sum(n for _, n in memory)]
        free_memory += (
            max(limit, least.memory_mib) - sum(n for bounds, n in memory if group in bounds.memory_limits)
            for group, limit in own.memory_limits.items()
        )
        cards = frozenset(card for each in holdings for card in each.portion.cards)
        return FreeRoom(min(free_cpus), min(free_memory), cards)

    # Nested runs

    def _find_nested_runs(self) -> None:
        pools = {(member.uid, member.entry.pool): member for member in self._members}
        for member in self._members:
            parents, inner = [], member
            for _ in range(_DEEPEST_NESTING):
                pool, _, tag = inner.entry.parent.rpartition("-")
                if (member.uid, pool) not in pools:
                    break
                inner = pools[member.uid, pool]
                # A script holds nothing.
                parents += [(inner, job) for job in inner.entry.jobs if job.tag == tag]
            if parents:
                self._parents[member.name] = parents
                for outer, job in parents:
                    self._borrowed.setdefault((outer.name, job.tag), Portion())
                nearest = parents[0][0].name, parents[0][1].tag
                self._borrowed[nearest] = total([self._borrowed[nearest], member.entry.claim])

    def _without_loan(
        self, portion: Portion, member: AccountMember, job: RunningJob, viewer: AccountMember
    ) -> Portion:
        parents = self._parents.get(viewer.name, [])
        loan = job.holds if parents else self._borrowed[member.name, job.tag]
        is_own_parent = any(outer is member and each is job for outer, each in parents)
        return Portion(
            portion.cpus - min(loan.cpus, job.holds.cpus, portion.cpus),
            portion.memory_mib - min(loan.memory_mib, job.holds.memory_mib, portion.memory_mib),
            [card for card in portion.cards if not (is_own_parent and card in job.holds.cards)],
        )


def _masks_around(own: Bounds, others: Iterable[Bounds]) -> set[int]:
    """The sets of CPUs that a job within `own` can make too full. Each must hold all the jobs confined to it."""
    masks = {own.cpu_mask | each.cpu_mask for each in others if each.cpu_mask & own.cpu_mask}
    union = own.cpu_mask
    for mask in masks:
        union |= mask
    return {own.cpu_mask, union, *masks}
