"""How long nobody has used this machine's keyboard, mouse or terminals. What cannot be seen counts as in use."""

from __future__ import annotations

import os
import time

from ..system.processes import LINUX
from .desktops import Desktops
from .input_devices import InputDevices
from .terminals import Terminals


class Keyboard:
    def __init__(self, root: str = "") -> None:
        self._terminals, self._devices, self._desktops = Terminals(root), InputDevices(root), Desktops(root)
        self._is_new = True
        self._has_unseen_desktop = False
        self._latest = 0.0
        #: As of the last `idle_seconds`: why the answer is 0 whether or not anybody types.
        self.why_unseen = ""

    def idle_seconds(self) -> float:
        now = time.time()
        self.why_unseen = ""
        if not LINUX or "microsoft" in os.uname().release.lower():
            self.why_unseen = "the keyboard can be watched only on Linux, outside WSL"
        else:
            try:
                self._latest = min(
                    max(self._latest, self._terminals.last_input(now), self._at_desktop(now)), now
                )
            except OSError as error:
                self.why_unseen = f"the terminals cannot be watched: {error.filename}: {error.strerror}"
        return 0 if self.why_unseen else now - self._latest

    def _at_desktop(self, now: float) -> float:
        """Counters say nothing of the time before we began to watch. For that, and for a desktop whose devices
        have no counters, there is only the session's own word."""
        latest = now if self._devices.were_touched() else 0
        desktops = self._desktops.find(is_fresh=self._has_unseen_desktop)
        unseen = [each for each in desktops if not (each.is_at_the_machine and self._devices.are_all_seen)]
        for desktop in desktops if self._is_new else unseen:
            latest = max(latest, now if desktop.idle_since is None else desktop.idle_since)
        if silent := [desktop.name for desktop in unseen if desktop.idle_since is None]:
            self.why_unseen = f"{silent[0]} does not say that it is idle, and its input cannot be seen"
        self._is_new, self._has_unseen_desktop = False, bool(unseen)
        return latest
