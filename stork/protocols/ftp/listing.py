"""The lines in which FTP servers describe files: MLSD's facts, and the listings of Unix and of Windows."""

import calendar
import re
from contextlib import suppress

from stork.protocols.driver import FOLDER, Info

LINK = Info(is_link=True)  # whose target is yet to be looked at
_DEVICE = Info(problem="is a device or a pipe")
_UNIX = re.compile(
    r"([-dlbcps])([-rwxsStTlL]{9})\S? .*? ([0-9]+) "
    r"(?:\w{3} +[0-9]{1,2} +[0-9:]{4,5}|[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:]{5}) (.+)"
)
_WINDOWS = re.compile(r"[0-9]{2}-[0-9]{2}-[0-9]{2,4} +[0-9:]{5}(?: ?[AP]M)? +(?:<DIR> +|([0-9]{1,19}) )(.+)")
_FACTS = re.compile(r"((?:[^ ;=]+=[^;]*;)*?) (.+)")

Entry = tuple[str, Info | None]  # None where the line does not tell what it is


def entry_in(line: str) -> Entry | None:
    """From a line of LIST; None if it is of no form that we know."""
    if found := _UNIX.fullmatch(line):
        kind, permissions, size, name = found.groups()
        mode = _usable(sum(0o400 >> place for place, flag in enumerate(permissions) if flag in "rwxst"))
        if kind == "l":
            return name.partition(" -> ")[0], LINK
        kinds = {"d": Info(is_folder=True, mode=mode), "-": Info(number_in(size), mode=mode)}
        return name, kinds.get(kind, _DEVICE)
    if found := _WINDOWS.fullmatch(line):
        return found[2], Info(int(found[1])) if found[1] else FOLDER
    return None


def entry_in_facts(line: str) -> Entry | None:
    """From a line of MLSD or MLST. The folder itself and its parent are named `.`."""
    if not (found := _FACTS.fullmatch(line)):
        return None
    facts = dict(fact.partition("=")[::2] for fact in found[1].lower().split(";"))
    kind, name, digits = facts.get("type", ""), found[2], facts.get("unix.mode", "")
    mode = _usable(int(digits, 8) & 0o777) if re.fullmatch("(?:0o)?[0-7]{3,7}", digits) else None
    if kind in ("dir", "cdir", "pdir"):
        return name if kind == "dir" else ".", Info(is_folder=True, mode=mode)
    if kind == "file":
        return name, Info(number_in(facts.get("size", "")), seconds_in(facts.get("modify", "")), mode=mode)
    if kind.startswith("os.unix="):
        return name, LINK if "link" in kind else _DEVICE
    return name, None


def number_in(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and len(text) < 20 else None


def seconds_in(stamp: str) -> float | None:
    if found := re.match("([0-9]{4})" + "([0-9]{2})" * 5, stamp):
        with suppress(ValueError):
            return calendar.timegm(tuple(map(int, found.groups())))
    return None


def _usable(mode: int) -> int | None:
    """Servers without modes show all of the bits, or none."""
    return None if mode in (0, 0o777) else mode
