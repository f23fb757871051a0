"""Regular expressions in PCRE's syntax, matched by the `regex` package. Unlike `re` it can be stopped, and a
pattern such as (a+)+$ would keep the manager busy for years."""

import re
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from dagman.language.classad.values import LimitPassed

if TYPE_CHECKING:
    from regex import Pattern

Regex: TypeAlias = "Pattern[bytes]"
Groups: TypeAlias = tuple[int, ...]  # the start and end of the match and of each group, or -1

_SECONDS = 1.0  # of processor time for one match
_STEPS_PER_SECOND = 500_000  # so that all the matches of an evaluation get no more
_LARGEST_UNROLLED = 100_000  # the compiler copies what is repeated, at some 300 bytes for each piece
_PIECE = re.compile(
    rb"(?s)\\Q(?P<quoted>.*?)(?:\\E|\Z)|\\[pP]\{\w*+\}|\\.|\[\^?+\]?+(?>(?:\[:\^?[a-z]++:\]|\\.|[^\]])*)\]?"
    rb"|\{(?=,?\d)(?P<fewest>\d*+),?\d*+\}|(?P<recursion>\(\?(?:[R&]|P[>&]|[-+]?\d))|."
)
# What `regex` reads otherwise than PCRE does. To it, a{e} is an approximate match.
_SPELLINGS = {rb"\Z": rb"(?=\n?\Z)", b"{": rb"\{"}


@lru_cache(maxsize=16)
def compile_regex(pattern: bytes, options: str) -> "Regex | None":
    """None if the pattern is not valid."""
    import regex

    flags = sum(regex.RegexFlag[letter.upper()] for letter in "imsx" if letter in options)
    pieces = list(_PIECE.finditer(pattern))
    try:
        if any(piece["recursion"] for piece in pieces) or _unrolled_size(pieces) > _LARGEST_UNROLLED:
            return None
        return regex.compile(b"".join(map(_respelled, pieces)), flags, cache_pattern=False)
    except (regex.error, OverflowError, RecursionError, ValueError):
        return None


def search(regex: Regex, text: bytes, spend: Callable[[int], None], start: int = 0) -> Groups | None:
    """The time that it takes is paid for in steps of the evaluation."""
    began = time.thread_time()
    try:
        found = regex.search(text, start, timeout=_SECONDS)
    except (TimeoutError, MemoryError):
        raise LimitPassed from None
    spend(1 + int((time.thread_time() - began) * _STEPS_PER_SECOND))
    return tuple(position for span in found.regs for position in span) if found else None


def _respelled(piece: re.Match[bytes]) -> bytes:
    return _SPELLINGS.get(piece[0], piece[0]) if piece["quoted"] is None else re.escape(piece["quoted"])


def _unrolled_size(pieces: list[re.Match[bytes]]) -> int:
    """How many pieces there are once each repeat is written out for its fewest turns, and one more."""
    open_groups, repeatable = [0], 0  # the size of each so far, and of what a repeat would apply to
    for piece in pieces:
        if piece[0] == b"(":
            open_groups.append(0)
        elif piece[0] == b")" and len(open_groups) > 1:
            repeatable = open_groups.pop()
            open_groups[-1] += repeatable
        elif piece[0] == b"+" or piece["fewest"]:
            open_groups[-1] += repeatable * int(piece["fewest"] or 1)
        else:
            repeatable = 1
            open_groups[-1] += 1
        if open_groups[-1] > _LARGEST_UNROLLED:
            break
    return sum(open_groups)
