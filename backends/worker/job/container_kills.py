"""Noticing a kill for memory in a container of Podman or Docker, which has a control group of its own.

That group goes with the container, so it is read whenever the whole host's count of kills has risen. A kill that
comes too late for that is laid on the container: a needless hold is better than a false success.
"""

from __future__ import annotations

import os

from ..system.kill_counter import kills_in
from ..system.loop import Loop, Timer
from ..system.processes import read_text

_LOOK_SECONDS = 1.0
_MOST_SEARCHES = 10  # without a group by then, it runs in ours, whose kills are counted anyway


class ContainerKills:
    def __init__(self, id_file: str, root: str = "") -> None:
        """The runtime writes the container's id to `id_file`."""
        self._id_file, self._root = id_file, root
        self._on_host = self._kills_on_host()
        self._counter = ""
        self._searches = 0
        self._was_hit = False
        self._timer: Timer | None = None

    def watch(self, loop: Loop) -> None:
        self.look()
        if self._on_host is not None and (self._counter or self._searches < _MOST_SEARCHES):
            self._timer = loop.after(_LOOK_SECONDS, lambda: self.watch(loop))

    def look(self) -> None:
        on_host = self._kills_on_host()
        if not self._counter and (container := read_text(self._id_file).strip()):
            self._searches += 1
            self._counter = _counter_of(container, f"{self._root}/sys/fs/cgroup")
        if on_host != self._on_host and self._counter:
            self._was_hit = self._was_hit or kills_in(read_text(self._counter)) != 0
        if self._counter or not self._searches:  # until its group is found, a kill stays in doubt
            self._on_host = on_host

    def may_have_hit(self) -> bool:
        """Ask once the container has ended."""
        self.close()
        has_own_group = self._counter or self._searches < _MOST_SEARCHES
        return self._was_hit or bool(has_own_group and self._kills_on_host() != self._on_host)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _kills_on_host(self) -> int | None:
        return kills_in(read_text(f"{self._root}/proc/vmstat"))


def _counter_of(container: str, mount: str) -> str:
    top = f"{mount}/memory" if os.path.isdir(f"{mount}/memory") else mount  # in version 1, and in version 2
    for folder, _, names in os.walk(top):
        if container in os.path.basename(folder) and "conmon" not in folder:  # which is Podman's own monitor
            for name in {"memory.events", "memory.oom_control"}.intersection(names):
                return os.path.join(folder, name)
    return ""
