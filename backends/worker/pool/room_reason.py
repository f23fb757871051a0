"""The words for a job that waits because other runs have the machine. Each change of them is a line of the journal
for every job in the queue, so they name no amounts, and stand for as long as they are roughly true."""

from __future__ import annotations

from typing import Sequence

from ..account.members import ACTIVE, AccountMember
from ..account.overview import run_of
from ..system.users import user_name
from .waiting_reasons import ROOM_IS_TAKEN

_WORTH_TELLING_SECONDS = 1.0
_OVER_SECONDS = 10.0
_MOST_NAMED = 3


class RoomReason:
    def __init__(self) -> None:
        self.text = ""
        self._named: dict[str, str] = {}  # the states of the pools in it, by name
        self._first_kept = self._last_kept = -_OVER_SECONDS

    def update(self, others: Sequence[AccountMember], now: float, *, is_kept_waiting: bool) -> None:
        at_work = [member for member in others if any(member.entry.claim) or member.entry.wants]
        if is_kept_waiting and at_work:
            if now > self._last_kept + _OVER_SECONDS:
                self._first_kept = now
            self._last_kept = now
        is_stale = not self._named.items() <= {member.name: member.state for member in at_work}.items()
        if is_stale or now > self._last_kept + _OVER_SECONDS:
            self.text, self._named = "", {}
        if is_kept_waiting and at_work and not self.text and now >= self._first_kept + _WORTH_TELLING_SECONDS:
            holders = [member for member in at_work if any(member.entry.claim)] or at_work
            holders.sort(key=lambda member: (-member.entry.claim.cpus, member.name))
            named, more = holders[:_MOST_NAMED], len(holders) - _MOST_NAMED
            self._named = {member.name: member.state for member in named}
            listed = ", ".join(dict.fromkeys(map(_described, named)))
            self.text = f"{ROOM_IS_TAKEN}: {listed}" + (f" and {more} more" if more > 0 else "")


def _described(member: AccountMember) -> str:
    state = "" if member.state == ACTIVE else f" (its pool is {member.state}, but jobs of it live on)"
    return f"{run_of(member)} of {user_name(member.uid)}{state}"
