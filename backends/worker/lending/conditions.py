"""The conditions on which a machine is lent, and how they are written in dagman.toml and in an owner's file."""

from __future__ import annotations

import math
import re
import time
from typing import Any, Callable, Mapping, NamedTuple, Sequence

USUAL = {"keyboard_idle": 900.0, "other_load": 0.5}  # what `lend = true` stands for

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SPAN = r"(\d\d?)(?::([0-5]\d))?\s*[-\u2013]\s*(\d\d?)(?::([0-5]\d))?"
_UNITS = {"days": 86400, "hours": 3600, "hrs": 3600, "minutes": 60, "mins": 60, "seconds": 1, "secs": 1}
_DAY_MINUTES = 24 * 60


class Conditions(NamedTuple):
    """None stands for one that nobody has stated. Times are in seconds."""

    keyboard_idle: float | None = None
    other_load: float | None = None  # in CPUs
    hours: Sequence[str] | None = None  # each as `is_within` takes it; all must hold
    vacate_after: float | None = None

    def spelled(self) -> dict[str, str]:
        """Those that are stated, as a user would write them."""
        texts = {
            "keyboard_idle": None if self.keyboard_idle is None else spell_time(self.keyboard_idle),
            "other_load": None if self.other_load is None else f"{self.other_load:g}",
            "hours": " and ".join(self.hours) if self.hours else None,
            "vacate_after": None if self.vacate_after is None else spell_time(self.vacate_after),
        }
        return {key: text for key, text in texts.items() if text}

    def why_out_of_hours(self, now: time.struct_time) -> str:
        missed = [hours for hours in self.hours or () if not is_within(hours, now)]
        return f"it is lent only at {missed[0]}" if missed else ""


def with_owners(borrowers: Mapping[str, Any], owners: Sequence[Mapping[str, Any]]) -> Conditions:
    """What an owner states takes the place of what the borrower does. Among several owners the strictest counts."""
    strictest: dict[str, Callable[[list[Any]], Any]] = {
        "keyboard_idle": max,
        "other_load": min,
        "hours": lambda stated: [hours for each in stated for hours in each],
        "vacate_after": min,
    }
    values = dict(borrowers)
    for key, choose in strictest.items():
        if stated := [owner[key] for owner in owners if key in owner]:
            values[key] = choose(stated)
    return Conditions(**values)


def is_within(hours: str, now: time.struct_time) -> bool:
    """`hours` lists spans of any day and whole days, as in "19:00-07:00, Sat, Sun". Raises ValueError."""
    # A list, so that all of them are checked.
    verdicts = [_is_within_part(part.strip().lower(), now) for part in hours.split(",")]
    return any(verdicts)


def _is_within_part(part: str, now: time.struct_time) -> bool:
    if span := re.fullmatch(_SPAN, part):
        start, end = (int(span[first]) * 60 + int(span[first + 1] or 0) for first in (1, 3))
        if start == end or max(start, end) > _DAY_MINUTES:
            raise ValueError(part)
        minute = now.tm_hour * 60 + now.tm_min
        return start <= minute < end if start < end else minute >= start or minute < end
    (day,) = (number for number, name in enumerate(_DAYS) if part in (name, name[:3]))
    return day == now.tm_wday


def spell_time(seconds: float) -> str:
    if seconds == math.inf:
        return "never"
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds and seconds % length == 0:
            return f"{seconds / length:g} {unit}"
    return f"{seconds:g} s"


def _time(value: Any) -> float:
    found = re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?)\s*([a-z]*)\s*", str(value).lower())
    lengths = [length for name, length in _UNITS.items() if found and name.startswith(found[2] or "s")]
    if not (found and lengths):
        raise ValueError(value)
    return float(found[1]) * lengths[0]


def _load(value: Any) -> float:
    if not 0 <= (load := float(str(value))) < math.inf:
        raise ValueError(value)
    return load


def _hours(value: Any) -> list[str]:
    is_within(str(value), time.localtime())
    return [" ".join(str(value).split())]


#: For each key: what reads its value or raises ValueError, and what the value should be, in words.
READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "keyboard_idle": (_time, 'a time such as "15 min"'),
    "other_load": (_load, "a number of CPUs, such as 0.5"),
    "hours": (_hours, 'times of day and whole days, such as "19:00-07:00, Sat, Sun"'),
    "vacate_after": (
        lambda value: math.inf if str(value).lower() == "never" else _time(value),
        'a time such as "10 min", or "never"',
    ),
}


def machine_attributes(state: str, keyboard_idle: float | None, load: float | None) -> dict[str, str]:
    """As ClassAd text, under HTCondor's names. Unlike there, LoadAvg leaves out the jobs."""
    return {
        "State": f'"{state}"',
        "KeyboardIdle": "undefined" if keyboard_idle is None else str(int(keyboard_idle)),
        "LoadAvg": "undefined" if load is None else repr(float(load)),
    }
