"""The graphical sessions on this machine, and since when each says that it is idle."""

from __future__ import annotations

import glob
import os
import subprocess
import time
from typing import NamedTuple

_PROPERTIES = ("Name", "Type", "Class", "State", "Seat", "IdleHint", "IdleSinceHint")
_ANSWER_SECONDS = 5.0
_FRESH_SECONDS = 1.0


class Desktop(NamedTuple):
    user: str
    is_at_the_machine: bool  # and not a remote desktop, whose input passes no device here
    idle_since: float | None = None  # None: it is in use, or is of a kind that never tells


class Desktops:
    def __init__(self, root: str = "") -> None:
        self._folder = f"{root}/run/systemd/sessions"
        self._listed_at: int | None = None  # the time of that folder
        self._asked_at = 0.0
        # Without logind. Looked for only once, since a later display may be a job's own.
        self._found = [Desktop("an X display", True) for _ in glob.glob(f"{root}/tmp/.X11-unix/X*")]

    def list(self, is_fresh: bool) -> tuple[Desktop, ...]:
        """Asking takes two processes. Without `is_fresh`, that is done only after a login or a logout."""
        if os.path.isdir(self._folder):
            changed = os.stat(self._folder).st_mtime_ns
            if changed != self._listed_at or (
                is_fresh and time.monotonic() - self._asked_at >= _FRESH_SECONDS
            ):
                try:
                    self._found, self._listed_at = _ask_logind(), changed
                except (OSError, subprocess.SubprocessError):
                    if self._listed_at is None:
                        self._found, self._listed_at = (
                            [Desktop("a user that loginctl does not name", False)],
                            0,
                        )
                self._asked_at = time.monotonic()
        return tuple(self._found)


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
            desktops.append(Desktop(session.get("Name", ""), bool(session.get("Seat")), since))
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
