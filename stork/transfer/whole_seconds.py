"""Servers whose file times are whole seconds: a file that is written twice within one second shows no change.

A file has *settled* once its server's clock has left the second of the file's time. Any later write shows, so only
what is read from then on is known to go with that time. Our own time of day is no guide, as a server's clock may be
years wrong. So a file has settled if its server tells a clearly later time, or else a second after we first saw a
file of that time there.
"""

import math
import time
from dataclasses import dataclass, field

from stork.protocols.driver import Info, ProtocolDriver
from stork.urls import Url

_CLEARLY_LATER = 60.0  # seconds, since a web server's files may be dated by another machine's clock
_FAT_STEP = 2.0  # seconds, for a server that has shown only even ones
_SECONDS_PER_STEP = 1.02  # with the tick by which file times can lag behind their clock
_MOST_REMEMBERED = 100_000  # for each server
_MOMENT = 1e-4  # seconds
LONG_AGO = -math.inf


@dataclass(slots=True)
class _ServerTimes:
    step: float
    first_seen: dict[float, float] = field(default_factory=dict)  # by file time, on the monotonic clock


class SeenTimes:
    """The file times that servers have shown. One wait serves all that were seen before it. Thread-safe."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str, str], _ServerTimes] = {}

    def note(self, driver: ProtocolDriver, url: Url, info: Info) -> float:
        """For what the driver has just told of this file, or of one in this folder. Returns `settled_at`."""
        if driver.time_step < 1 or (second := _whole_second(info)) is None:
            return LONG_AGO
        key = url.scheme, url.host_key
        server = self._servers.get(key) or self._servers.setdefault(key, _ServerTimes(_FAT_STEP))
        if second % 2:
            server.step = driver.time_step
        if len(server.first_seen) >= _MOST_REMEMBERED:
            server.first_seen.clear()
        is_past = driver.server_time is not None and driver.server_time >= second + _CLEARLY_LATER
        first_seen = server.first_seen.setdefault(second, LONG_AGO if is_past else time.monotonic())
        return first_seen + server.step * _SECONDS_PER_STEP

    def settled_at(self, url: Url, info: Info) -> float:
        """By the monotonic clock, for facts that were noted."""
        server = self._servers.get((url.scheme, url.host_key))
        if server is None or (second := _whole_second(info)) is None:
            return LONG_AGO
        return server.first_seen.get(second, time.monotonic()) + server.step * _SECONDS_PER_STEP


def _whole_second(info: Info) -> float | None:
    """None for a file that is known by its content, or by a finer time."""
    return None if info.md5 or info.modified is None or info.modified % 1 else info.modified


def dated_earlier(info: Info) -> Info:
    """For the copy of a file that had not settled. As its time is not its source's, a later sync compares contents."""
    return info if info.modified is None else info._replace(modified=info.modified - _MOMENT)
