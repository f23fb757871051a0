"""The keys of a batch system's table in dagman.toml that concern packing."""

import math
from typing import Any, NamedTuple

from dagman._backends.base.host_settings import READERS
from dagman.common.tables import Reader, Readers, required, whole_number
from dagman.common.units import parse_duration


class PackSettings(NamedTuple):
    pack: str = "auto"
    pack_short: float = 300  # a job is short up to so many seconds
    # The most that one allocation may have.
    pack_cpus: int = 8
    pack_memory: int = 32 * 1024  # MiB
    pack_time: float = 3600
    pack_idle: float = 20
    pack_allocations: int = 50  # queued and running


def _duration(value: Any) -> float:
    seconds = parse_duration(required(value, isinstance(value, str) and value.strip()[-1:].isalpha()))
    return float(required(seconds, 0 < seconds < math.inf))


# A bare number is refused: it is minutes in `time`, and seconds in the keys beside these.
_DURATION: Reader = (_duration, 'a time with its unit, such as "30s" or "2h"')
#: This one can stand in the table of a category too.
PACK: Reader = (
    lambda value: required(value, value in ("auto", "always", "never")),
    '"auto", "always" or "never"',
)
PACK_READERS: Readers = {
    "pack": PACK,
    **dict.fromkeys(("pack_cpus", "pack_allocations"), whole_number(1)),
    **dict.fromkeys(("pack_short", "pack_time", "pack_idle"), _DURATION),
    "pack_memory": READERS["memory"],
}
