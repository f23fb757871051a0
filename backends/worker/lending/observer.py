"""Whether a lent machine is free: its conditions, held against what its owner does."""

from __future__ import annotations

import math
import time
from typing import Any, Mapping, NamedTuple

from . import load
from .conditions import Conditions, spell_time, with_owners
from .keyboard import Keyboard
from .load import OtherLoad
from .owner_files import OwnerFile, OwnerFiles

FIRST_LOOK_SECONDS = 0.25  # for a first sample of the load
LOOK_SECONDS = 0.5  # a load shows in two whole samples after three looks at most
# Suspended jobs go on after so long without input at the latest, as under HTCondor's usual policy. Otherwise they
# could never go on where `vacate_after` is shorter than `keyboard_idle`.
_RESUME_SECONDS = 300.0
_CALM_SECONDS = 3.0  # for which the load must have been low


class Availability(NamedTuple):
    """Its reason holds no measured value, so that it stays the same while the owner is there."""

    reason: str = ""  # why no job may start
    must_suspend: bool = False
    is_fault: bool = False  # somebody may have to act before the reason passes
    vacate_after: float | None = None


class OwnerObserver:
    def __init__(self, keyboard: Keyboard, other_load: OtherLoad) -> None:
        self._keyboard, self._load = keyboard, other_load
        self._why_load_unseen = load.why_unseen()
        self._owner_files = OwnerFiles()
        self._loaded_at = -math.inf
        # As of the last look
        self.files: list[OwnerFile] = []
        self.conditions = Conditions()
        self.keyboard_idle = 0.0
        self.load: float | None = None

    def look(self, borrowers: Mapping[str, Any]) -> Availability:
        self.files = self._owner_files.read()
        conditions = self.conditions = with_owners(borrowers, [file.values for file in self.files])
        self.keyboard_idle = self._keyboard.idle_seconds()
        self._load.look()
        self.load = None if self._why_load_unseen else round(self._load.average, 2)
        for file in self.files:
            if file.values.get("closed"):
                return Availability(f"{file.user} has closed it ({file.path})", True, True, 0)
        by_condition = [
            *(Availability(file.fault, True, True) for file in self.files if file.fault),
            self._of("hours", conditions.why_out_of_hours(time.localtime())),
            self._of_keyboard(conditions.keyboard_idle),
            self._of_load(conditions.other_load),
        ]
        gravest = max(
            by_condition, key=lambda availability: (availability.must_suspend, bool(availability.reason))
        )
        return gravest._replace(vacate_after=conditions.vacate_after)

    def _of_keyboard(self, seconds: float | None) -> Availability:
        if not seconds or self.keyboard_idle >= seconds:
            return Availability()
        if cause := self._keyboard.why_unseen:
            return self._of("keyboard_idle", f"{cause}. To do without, take out keyboard_idle", is_fault=True)
        availability = self._of(
            "keyboard_idle", f"its keyboard has been used in the last {spell_time(seconds)}"
        )
        return availability._replace(must_suspend=self.keyboard_idle < _RESUME_SECONDS)

    def _of_load(self, limit: float | None) -> Availability:
        if limit is None:
            return Availability()
        if cause := self._why_load_unseen:
            return self._of("other_load", f"{cause}. To do without, take out other_load", is_fault=True)
        if self._load.exceeds(limit):
            self._loaded_at = time.monotonic()
        is_loaded = time.monotonic() - self._loaded_at < _CALM_SECONDS
        return self._of(
            "other_load", f"other programs use more than {limit:g} of its CPUs" if is_loaded else ""
        )

    def _of(self, key: str, reason: str, is_fault: bool = False) -> Availability:
        if not reason:
            return Availability()
        paths = [file.path for file in self.files if key in file.values]
        return Availability(f"{reason} ({key} in {', '.join(paths)})" if paths else reason, True, is_fault)
