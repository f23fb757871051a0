"""Lists of words in one string, as the attributes Arguments and Environment hold them."""

import re
from collections.abc import Sequence

_TO_QUOTE = re.compile(r"[ \t\n\r']+")


def join_words(words: Sequence[str]) -> str:
    """As HTCondor writes them: only the blanks and quotes within a word stand in single quotes."""
    if all(words) and not _TO_QUOTE.search("".join(words)):
        return " ".join(words)
    return " ".join(_TO_QUOTE.sub(_quoted, word) or "''" for word in words)


def split_words(text: str) -> list[str] | None:
    """The words again, or None if a quote is never closed."""
    if text.count("'") % 2:
        return None
    words = re.findall(r"(?>(?:[^ \t\n\r']++|'[^']*+')+)", text)
    return [
        re.sub(r"'((?>(?:[^']|'')*))'", lambda found: found[1].replace("''", "'"), word) for word in words
    ]


def _quoted(found: re.Match[str]) -> str:
    return "'" + found[0].replace("'", "''") + "'"
