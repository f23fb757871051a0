"""The graphical sessions on this machine, and since when each says that it is idle."""

from __future__ import annotations

import glob
import math
import os
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

_PROPERTIES = ("Name", "Type", "Class", "State", "Seat", "IdleHint", "IdleSinceHint")
_ANSWER_SECONDS = 5.0
_FRESH_SECONDS = 1.0


class Desktop(NamedTuple):
    name: str  # for messages
    is_at_the_machine: bool  # and not a remote desktop, whose input passes no device here
    idle_since: float | None = None  # None: it is in use, or is of a kind that never tells


class Desktops:
    def __init__(self, root: str = "") -> None:
        self._folder = f"{root}/run/systemd/sessions"
        self._sessions: set[str] = set()  # the names in that folder, when logind last answered
        self._found: list[Desktop] | None = None
        self._asked_at = -math.inf
        # For a machine without logind. Looked for only once, since a later display may be a job's own.
        self._displays = [Desktop("an X display", True) for _ in glob.glob(f"{root}/tmp/.X11-unix/X*")]

    def find(self, is_fresh: bool) -> list[Desktop]:
        """Asking takes two processes. Without `is_fresh`, that is done only after a login or a logout."""
        sessions = set(os.listdir(self._folder)) if os.path.isdir(self._folder) else set()
        if not sessions:
            return self._displays
        if (is_fresh or sessions != self._sessions) and time.monotonic() - self._asked_at >= _FRESH_SECONDS:
            with suppress(OSError, subprocess.SubprocessError):  # as when a session has just ended
                self._found, self._sessions = _ask_logind(), sessions
            self._asked_at = time.monotonic()
        return (
            [Desktop("a session about which loginctl gives no answer", False)]
            if self._found is None
            else self._found
        )


def _ask_logind() -> list[Desktop]:
    names = [row.split()[0] for row in _loginctl("list-sessions", "--no-legend").splitlines() if row.strip()]
    shown = (
        _loginctl("show-session", *(f"--property={name}" for name in _PROPERTIES), *names) if names else ""
    )
    desktops = []
    for block in shown.split("\n\n"):
        session = {key: value for key, _, value in (row.partition("=") for row in block.splitlines())}
        is_graphical = session.get("Type") in ("x11", "wayland", "mir")
        if is_graphical and session.get("Class") == "user" and session.get("State") != "closing":
            since = int(session.get("IdleSinceHint") or 0) / 1e6 if session.get("IdleHint") == "yes" else None
            desktops.append(
                Desktop(f"the desktop of {session.get('Name')}", bool(session.get("Seat")), since)
            )
    return desktops


def _loginctl(*words: str) -> str:
    return subprocess.run(
        ["loginctl", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_ANSWER_SECONDS,
        check=True,
    ).stdout
