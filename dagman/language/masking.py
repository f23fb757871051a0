"""Hiding values in the lines that messages quote. Messages reach files that others may read."""

import re

# Blanks, quotes, references to macros and later names in `a="1" b="2"` stay, since a mistake is usually among them.
_KEPT = re.compile(
    r"""(\$[A-Z]*\([\w.]*\)|(?<=\s)\#|(?<=["']\s)\+?[\w.]+=(?=["'])|[\s"'\\\u2018\u2019\u201c\u201d])|.""",
    re.S,
)
_LONGEST_LINE = 10_000


def masked(line: str, start: int) -> str:
    """The line with stars for its values from `start` on. Columns stay where they were."""
    return line[:start] + _KEPT.sub(lambda found: found[1] or "*", line[start:_LONGEST_LINE])
