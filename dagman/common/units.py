"""Counts, sizes and lengths of time, as people write and read them."""

import re

KIB, MIB = 2**10, 2**20

_AMOUNT = re.compile(r"\s*(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})\s*([a-z]*)\s*", re.ASCII)
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + ending: KIB**power for power, letter in enumerate("kmgtp", 1) for ending in ("", "b", "ib")
}
_SECONDS = {
    name: seconds
    for seconds, names in [
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    ]
    for name in names.split()
}
_LARGEST = 2**62  # what the database can still add up


def parse_size(text: str, bare: int = 1) -> int:
    """Bytes. KB and KiB both mean 1024, as in HTCondor; a number without a unit counts in `bare`."""
    return round(_amount(text, _BYTES, bare, 'a size such as "100 MB"'))


def parse_duration(text: str, bare: int = 1) -> float:
    """Seconds. A number without a unit counts in `bare`."""
    return _amount(text, _SECONDS, bare, 'a time such as "2 hours"')


def _amount(text: str, units: dict[str, int], bare: int, wanted: str) -> float:
    found = _AMOUNT.fullmatch(text.lower())
    if found and (not found[2] or found[2] in units):
        amount = float(found[1]) * units.get(found[2], bare)
        if amount < _LARGEST:
            return amount
    raise ValueError(f"must be {wanted}")


def spell_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < KIB:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= KIB
    return f"{size:.1f} PiB"


def spell_duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    if hours:
        return f"{hours}h {minute}m"
    return f"{minute}m {second}s" if minute else f"{second}s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
