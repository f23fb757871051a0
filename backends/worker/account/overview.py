"""The account as `dag pool` shows it."""

from __future__ import annotations

import math
import os
from typing import Any

from ..system.users import user_name
from .entry import HALF_LIFE_SECONDS, Portion, clock
from .fair_share import FairShare
from .folder import LAB_FOLDERS, VARIABLE, AccountFolder, find_place
from .members import ACTIVE, KILLED, AccountMember, Members, run_folder_of


def overview() -> dict[str, Any]:
    """Its `account` is None if no folder can be used."""
    place, now = find_place(), clock()
    try:
        members = Members(AccountFolder(place)).read(now) if place else []
    except OSError:
        place, members = None, []
    fair = FairShare(members, now)
    runs = [
        _row(each, fair.lent_by(each), now)
        for each in members
        if each.state != KILLED or any(each.entry.claim)
    ]
    is_lab = bool(place and place.is_lab)
    labs = [] if is_lab or os.environ.get(VARIABLE) else LAB_FOLDERS
    runs.sort(key=lambda run: (run["user"], -run["cpus"], run["name"]))
    return {
        "account": place and place.path,
        "is_lab": is_lab,
        "unusable_lab": next(filter(os.path.lexists, labs), None),
        "runs": runs,
    }


def run_of(member: AccountMember) -> str:
    """One of the user's own is named by its path, since many DAGs have the same name."""
    entry = member.entry
    is_own = member.uid == os.getuid()
    folder = (entry.run_folder or run_folder_of(entry.pid, entry.run_name)) if is_own else ""
    return os.path.join(folder, entry.run_name) if entry.run_name else f"run {entry.run_id}"


def _row(member: AccountMember, lent: Portion, now: float) -> dict[str, Any]:
    entry = member.entry
    state = "running" if any(entry.using) else "waiting" if entry.queued else "idle"
    if entry.is_suspended:
        state = "suspended"
    return {
        "name": run_of(member),
        "run_id": entry.run_id,
        "user": user_name(member.uid),
        "pid": entry.pid,
        "state": state if member.state == ACTIVE else member.state,
        "has_own_budget": entry.has_own_budget,
        "cpus": max(0, entry.using.cpus - lent.cpus),
        "memory_mib": max(0, entry.using.memory_mib - lent.memory_mib),
        "gpus": list(entry.using.cards),
        "queued": entry.queued if member.state != KILLED else 0,
        "recent_use": round(entry.past.at(now).seconds * math.log(2) / HALF_LIFE_SECONDS, 4),
    }
