"""What a machine ad says of the processor, under HTCondor's names."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile

_ADVERTISED = ("avx", "avx2", "avx512_vnni", "avx512dq", "avx512f", "sse4_1", "sse4_2", "ssse3")
# What x86_64-v2, v3 and v4 each add to the level before.
_LEVELS = (
    "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
    "avx512bw avx512cd avx512dq avx512f avx512vl",
)
_NUMBERS = {"CpuFamily": "cpu family", "CpuModelNumber": "model", "CpuCacheSize": "cache size"}


def features(machine: str, path: str = "/proc/cpuinfo") -> dict[str, object]:
    """`machine` is as uname gives it. Only the first core is read: the kernel is slow to describe hundreds."""
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            rows = [row.partition(":") for row in takewhile(str.strip, file)]
    except OSError:
        return {}
    fields = {name.strip(): value.split() for name, _, value in rows}
    flags = set(fields.get("flags", ()))
    found: dict[str, object] = {f"has_{flag}": True for flag in _ADVERTISED if flag in flags}
    if machine == "x86_64":
        reached = list(takewhile(flags.issuperset, map(str.split, _LEVELS)))
        found["Microarch"] = f"x86_64-v{1 + len(reached)}"
    for attribute, name in _NUMBERS.items():
        with suppress(LookupError, ValueError):
            found[attribute] = int(fields[name][0])
    return found
