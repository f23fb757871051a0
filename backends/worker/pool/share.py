"""A pool's share of its machine: it claims room in the account, starts jobs within that, and gives back the rest.

A pool that is alone claims the whole machine, and so pays nothing for each job. Another that wants room wakes it.
Where the account cannot be used, the pool goes on as if it were alone, and keeps trying.

A pool that is stopped just as it starts a job starts it when it is continued, though others may have taken the room
since. Only keeping its claim for it could prevent that, and then a Ctrl-Z would block the machine. It is one job at
most, and never a card, since those are kept for a stopped pool.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable, Sequence

from ..account.doubt import UntakenRoom, UnusedClaims
from ..account.entry import Entry, PastUse, Portion, Want, clock
from ..account.fair_share import FairShare, FreeRoom
from ..account.folder import find_place, follow_parent
from ..account.members import ACTIVE, CLAIM_SECONDS, AccountMember, run_folder_of
from ..account.presence import Presence, own_bounds
from ..lending.priority import is_lowest
from ..protocol import Config, Sharing, Task
from ..system import processes
from ..system.loop import Loop, Timer
from .demand import PoolDemand
from .packing import NOTHING, Packer
from .room_reason import RoomReason

_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.5, 5.0  # between two looks at the account, when nothing happens
_LOOK_SHARE = 0.002  # of a core goes into the first half of those, at most
_REUSE_SECONDS = 0.05  # for which a pool whose turn it was may give a freed slot to its next job unasked
_FIRST_RETRY_SECONDS = 0.01
_CAUTION_GAP_SECONDS = 60.0


class PoolShare:
    def __init__(self, name: str, loop: Loop, packer: Packer[Task], demand: PoolDemand) -> None:
        self._loop, self._packer, self.demand = loop, packer, demand
        pid = os.getpid()
        identity = processes.identity(pid) or ""
        self._entry = Entry(name, pid, identity, processes.pid_space(), "", "", "", own_bounds(), Portion())
        self._written, self._written_at = self._entry, 0.0  # which for a moment may claim more than `_entry`
        self._presence: Presence | None = None
        self._others: list[AccountMember] = []
        self._reckoning: tuple[FairShare, AccountMember] | None = None
        self._past = PastUse()
        self._untaken_room, self._unused_claims = UntakenRoom(), UnusedClaims()
        self.reason = RoomReason()
        self._is_open = True
        self._is_due = True
        self._timer: Timer | None = None
        self._seen: object = None  # the packer's state at the last look
        self._good_until = 0.0  # for starting jobs on the claim without a look
        self._place_checked_at = 0.0
        self._cautious_until = -_CAUTION_GAP_SECONDS
        self._retry_seconds = _FIRST_RETRY_SECONDS
        packer.is_kept_out_elsewhere = self._is_kept_out

    def configure(self, config: Config, cards: Sequence[str]) -> None:
        sharing = Sharing(*config.sharing or ())
        self.demand.has_own_budget = sharing.has_own_budget
        self.demand.set_cards(cards)
        if sharing.parent:
            follow_parent()
        self._entry = self._entry._replace(
            run_id=sharing.run_id,
            run_name=sharing.run_name,
            run_folder=run_folder_of(os.getpid(), sharing.run_name),
            parent=sharing.parent,
            size=Portion(config.cpus, config.memory_mib),
            stated=self.demand.counted(Portion(sharing.stated_cpus, sharing.stated_memory_mib)),
            has_own_budget=sharing.has_own_budget,
        )
        self.look_again()

    def look_again(self) -> None:
        self._is_due, self._good_until = True, 0.0

    def may_use(self, card: str) -> bool:
        return not self._presence or self.demand.true_names[card] in self._entry.claim.cards

    def start_within(self, start: Callable[[], None], is_open: bool) -> bool:
        """Call `start`, while the packer gives out only what this pool may take. A pool that is not open wants none.
        True if it has looked at the account."""
        if is_open is not self._is_open:
            self._is_open = is_open
            self.look_again()
        if clock() < self._good_until:
            start()
            if self._entry.is_alone or self._is_entry_true():
                return False
        elif not self._is_due and self._packer.state == self._seen:
            start()
            return False
        self._look(start)
        return True

    def leave(self) -> None:
        if self._timer:
            self._timer.cancel()
        if presence := self._presence:
            self._presence, nothing = None, Portion()
            past = self._past.at(clock())._replace(rate=0.0)
            presence.leave(self._entry._replace(claim=nothing, using=nothing, jobs=(), wants=(), past=past))
            with suppress(OSError):
                for member in self._others:
                    if member.entry.wants:
                        presence.wake(member)

    def _is_entry_true(self) -> bool:
        """Whether others still find in it all that they need to know."""
        demand, entry = self.demand, self._entry
        return demand.counted(demand.used()) == entry.claim and bool(self._wants()) == bool(entry.wants)

    def _look(self, start: Callable[[], None]) -> None:
        self._is_due, self._good_until = False, 0.0
        self._packer.reconsider()  # cards may have come free
        before, began = self._entry, time.process_time()
        may_reuse = self._carefully(self._claim)
        cost, state = time.process_time() - began, self._packer.state
        start()
        if self._presence and self._packer.state != state:
            self._presence.note_progress()
            self._retry_seconds = _FIRST_RETRY_SECONDS
        self._carefully(lambda presence: self._settle(presence, before, may_reuse))
        seen, self._seen = self._seen, self._packer.state
        self.demand.note_use()
        is_at_rest = not self._packer.has_work or (self._presence and seen == self._seen)
        if is_at_rest and not (any(self._entry.claim) or self._entry.wants):
            self._good_until = 0.0  # nobody depends on its entry, so it looks again only when its jobs change
        else:
            self._look_in(min(max(_LOOK_SECONDS, cost / _LOOK_SHARE), _LONGEST_LOOK_SECONDS))

    def _carefully(self, step: Callable[[Presence], bool]) -> bool:
        try:
            if presence := self._present():
                return step(presence)
        except OSError:
            if self._presence:
                self._presence.leave()
        self._presence, self._others, self._reckoning = None, [], None
        self._entry, self._written_at = self._entry._replace(claim=Portion(), wants=(), is_alone=True), 0.0
        self._good_until = clock() + _LONGEST_LOOK_SECONDS
        self._packer.withheld = None
        self.reason.update([], clock(), is_kept_waiting=False)
        return False

    def _present(self) -> Presence | None:
        """Join the account, or join it again: a lab's folder may have been made, or a cleaner may have come by."""
        presence, now = self._presence, clock()
        is_intact = bool(presence and presence.is_intact)
        if (is_intact or not presence) and now < self._place_checked_at + _LOOK_SECONDS:
            return presence
        self._place_checked_at, place = now, find_place()
        if presence and is_intact and place == presence.place:
            return presence
        if presence:
            self._presence, self._written_at = None, 0.0
            presence.leave()
            if now > self._cautious_until + _CAUTION_GAP_SECONDS:  # the others have to come back too
                self._cautious_until = now + CLAIM_SECONDS
        self._presence = place and Presence(place, self._entry.pool, self._loop, self.look_again)
        return self._presence

    # Before jobs start

    def _claim(self, presence: Presence) -> bool:
        """True if it is this pool's turn, whatever its jobs free."""
        now = clock()
        entry = self._present_entry(now)
        self._read(presence, now)
        fair, own = self._reckon(presence, entry, now)
        turn = fair.turn_of(own, self._untaken_room.passed_over(self._others, now))
        is_alone = self._is_alone(entry)
        # The first job of a size may need cards that are taken, and the next one not.
        wants = [want._replace(cards=self._own_cards()) if want.gpus else want for want in entry.wants]
        is_served = any(map(turn.room.jobs_that_fit, wants))
        if (is_alone or is_served) and now >= self._cautious_until:
            self._write(presence, entry._replace(claim=self._with_room(entry, turn.room)), now)
            self._read(presence, now)  # another pool may have claimed the same meanwhile
            fair, own = self._reckon(presence, entry, now)
            claim, left = self._entry.claim, self._with_room(entry, fair.free_for(own))
            cards = tuple(card for card in claim.cards if card in left.cards)
            if clock() < now + CLAIM_SECONDS:
                kept = Portion(min(claim.cpus, left.cpus), min(claim.memory_mib, left.memory_mib), cards)
                entry = entry._replace(claim=kept, is_alone=is_alone)
        gives_way = not is_served and any(map(fair.free_for(own).jobs_that_fit, entry.wants))
        self._untaken_room.note(turn.served if gives_way else (), now)
        self._entry = entry
        self._withhold_all_but(entry.claim)
        return not turn.ahead

    def _is_alone(self, entry: Entry) -> bool:
        """Cards are claimed one by one, so that a card in an entry is always one in use."""
        if not (self._is_open and self._packer.has_work) or any(size[2] for size in self._packer.sizes()):
            return False
        return entry.has_own_budget or not any(
            any(each.entry.claim) or each.entry.wants for each in self._others
        )

    def _own_cards(self) -> tuple[str, ...]:
        return tuple(self.demand.true_names.values())

    def _with_room(self, entry: Entry, room: FreeRoom) -> Portion:
        held, size = entry.claim, entry.size
        cards = self._own_cards() if any(want.gpus for want in entry.wants) else ()
        whole = Portion(
            max(held.cpus, min(size.cpus, held.cpus + room.cpus)),
            max(held.memory_mib, min(size.memory_mib, held.memory_mib + room.memory_mib)),
            (*held.cards, *(card for card in cards if card not in room.taken_cards)),
        )
        return self.demand.counted(whole)

    def _withhold_all_but(self, claim: Portion) -> None:
        cpus, memory_mib, gpus, _ = self._packer.size
        if self._entry.has_own_budget:
            claim = claim._replace(cpus=cpus, memory_mib=memory_mib)
        parts = (
            max(0, cpus - claim.cpus),
            max(0, memory_mib - claim.memory_mib),
            max(0, gpus - len(claim.cards)),
        )
        self._packer.withheld = None if (*parts, 0) == NOTHING else (*parts, 0)

    # After they have started

    def _settle(self, presence: Presence, before: Entry, may_reuse: bool) -> bool:
        """Give back what was not used, say what is wanted, and wake those whom that concerns."""
        now, claimed = clock(), self._entry
        entry = self._present_entry(now)
        has_jobs_in_line = bool(entry.wants)
        if claimed.is_alone and now < self._written_at + CLAIM_SECONDS and self._is_alone(entry):
            entry = entry._replace(claim=claimed.claim, is_alone=not entry.wants)
        elif self._is_open and not entry.wants and self._others:
            entry = entry._replace(wants=self.demand.lingering_wants(now))
        is_news = entry.wants != before.wants or not (entry.claim == before.claim == self._written.claim)
        self._write(presence, entry, now)
        self._withhold_all_but(entry.claim)
        if is_news or entry.is_alone != before.is_alone:
            self._read(presence, now)  # a want may have come since, from a pool that found no room
        fair, own = self._reckon(presence, entry, now)
        self._wake_others(presence, fair, own, is_news)
        if entry.is_alone and not self._is_alone(entry):
            self._look_in(0)
        elif entry.is_alone:
            self._good_until = now + CLAIM_SECONDS
        elif (may_reuse or not any(entry.claim)) and not entry.claim.cards:
            self._good_until = now + _REUSE_SECONDS
        if entry.wants and not has_jobs_in_line:
            self._look_in(self.demand.lingers_until - now)
        elif any(map(fair.free_for(own).jobs_that_fit, entry.wants)):  # it gave way, or met another's claim
            self._look_in(self._retry_seconds * (1 + os.urandom(1)[0] / 255))
            self._retry_seconds = min(2 * self._retry_seconds, _LOOK_SECONDS)
        self.reason.update(self._others, now, is_kept_waiting=has_jobs_in_line)
        return True

    def _wake_others(self, presence: Presence, fair: FairShare, own: AccountMember, is_news: bool) -> None:
        concerned = list(fair.served()) if is_news else []
        if own.entry.wants:
            concerned += [each for each in self._others if each.entry.is_alone and any(each.entry.claim)]
        for member in concerned:
            if member is not own and member.state == ACTIVE:
                presence.wake(member)

    # The entry, and what it comes to beside the others

    def _wants(self) -> tuple[Want, ...]:
        return self.demand.wants() if self._is_open else ()

    def _present_entry(self, now: float) -> Entry:
        """It claims just what it uses."""
        demand, entry = self.demand, self._entry
        using = demand.used()
        claim = demand.counted(using)
        cards = len(claim.cards) / len(demand.true_names) if claim.cards and demand.true_names else 0.0
        cpus = claim.cpus / max(bin(entry.bounds.cpu_mask).count("1"), entry.size.cpus, os.cpu_count() or 1)
        rate = max(cpus, claim.memory_mib / max(entry.bounds.memory_mib, entry.size.memory_mib), cards)
        if rate != self._past.rate:
            self._past = self._past.at(now)._replace(rate=rate)
        return entry._replace(
            claim=claim,
            using=using,
            widest=demand.widest(),
            jobs=demand.jobs(now),
            wants=self._wants(),
            queued=len(self._packer.waiting),
            past=self._past,
            is_alone=False,
            is_lent=is_lowest(entry.pid),
            is_suspended=demand.are_suspended and self._packer.free != self._packer.size,
        )

    def _write(self, presence: Presence, entry: Entry, now: float) -> None:
        self._entry = self._written = entry
        self._written_at = now
        presence.write(entry, now)

    def _read(self, presence: Presence, now: float) -> None:
        others = presence.others(now)
        self._past = presence.inherit(self._past, others, self._entry.run_id)
        self._others = self._unused_claims.set_aside(others, now, self._entry.using.cpus, bool(self._wants()))

    def _reckon(self, presence: Presence, entry: Entry, now: float) -> tuple[FairShare, AccountMember]:
        own = AccountMember(presence.name, os.getuid(), ACTIVE, entry)
        self._reckoning = FairShare([own, *self._others], now), own
        return self._reckoning

    def _is_kept_out(self, task: Task) -> bool:
        if not (self._reckoning and self._others) or self._entry.is_alone:
            return False
        fair, own = self._reckoning
        return fair.is_kept_out(own, self.demand.want_of(task))

    def _look_in(self, seconds: float) -> None:
        timer = self._timer
        if not (timer and timer.callback and timer.due <= time.monotonic() + seconds):
            if timer:
                timer.cancel()
            self._timer = self._loop.after(seconds, self.look_again)
