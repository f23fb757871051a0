"""Regular expressions must mean the same on every Python that we support."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A character set is passed over, since the same signs are plain text there.
SET_OR_POSSESSIVE_GROUP = re.compile(r"\\.|\[\^(?:\\.|[^]])*\]|(\)[*+?]\+)")


def test_no_group_has_a_possessive_quantifier():
    """Before 3.11.5, as on Debian 12, `(?:ab?c)*+` matches "a" (CPython's gh-106052). Write `(?>(?:ab?c)*)`."""
    assert not [
        f"{path}: {line.strip()}"
        for package in ("dagman", "backends", "stork")
        for path in (ROOT / package).rglob("*.py")
        for line in path.read_text().splitlines()
        if any(SET_OR_POSSESSIVE_GROUP.findall(line))
    ]
