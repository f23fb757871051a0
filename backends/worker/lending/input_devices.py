"""Whether a keyboard, mouse or touchpad has been touched, by counters that every user may read.

A USB device counts its requests, one for each report, in `urbnum`. A built-in one has an interrupt that is named
after a folder in its path, such as i8042. Neither tells what was typed.
"""

from __future__ import annotations

import os
import re

from ..system.processes import read_text


class InputDevices:
    def __init__(self, root: str = "") -> None:
        self._root = root
        self._listing: str | None = None
        self._request_counts: set[str] = set()  # paths
        self._interrupts: set[str] = set()  # names
        #: There is a device, and none lacks a counter.
        self.are_all_seen = False
        self._counts = self._read_counts()

    def were_touched(self) -> bool:
        """Since the last call. Plugging one in counts too."""
        before, self._counts = self._counts, self._read_counts()
        return self._counts != before

    def _read_counts(self) -> dict[str, object]:
        listing = read_text(f"{self._root}/proc/bus/input/devices")
        if listing != self._listing:
            self._listing = listing
            self._find_counters(listing)
        interrupts = self._interrupt_rows() if self._interrupts else []
        return {
            **{path: read_text(path) for path in self._request_counts},
            **{row[0]: row for row in interrupts if row[-1] in self._interrupts},
        }

    def _find_counters(self, listing: str) -> None:
        self._request_counts, self._interrupts = set(), set()
        names = {row[-1] for row in self._interrupt_rows()}
        paths = _paths_of_keyboards_and_mice(listing)
        self.are_all_seen = bool(paths)
        for path in paths:
            parts = path.split("/")
            above = (
                f"{self._root}/sys{'/'.join(parts[:depth])}/urbnum" for depth in range(len(parts), 1, -1)
            )
            if count := next(filter(os.path.exists, above), None):
                self._request_counts.add(count)
            elif own := names.intersection(
                re.sub("^i2c-", "", part) for part in parts if _names_a_device(part)
            ):
                self._interrupts |= own
            else:
                self.are_all_seen = False

    def _interrupt_rows(self) -> list[list[str]]:
        return [
            row.split() for row in read_text(f"{self._root}/proc/interrupts").splitlines()[1:] if row.strip()
        ]


def _names_a_device(part: str) -> bool:
    """The interrupt of a bus would also count the reports of sensors on it."""
    return part == "i8042" or part.startswith("i2c-")


def _paths_of_keyboards_and_mice(listing: str) -> list[str]:
    """Power buttons and the like have the handler `kbd` too, but only keyboards have `sysrq` or `leds`."""
    paths = []
    for device in listing.split("\n\n"):
        path = re.search(r"^S: Sysfs=(.*)", device, re.M)
        if path and re.search(r"^H: Handlers=.*\b(sysrq|leds|mouse\d+)\b", device, re.M):
            paths.append(path[1])
    return paths
