"""Errors that a user can mend: where, what, and what to do next."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_CONTROL = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_URL_SECRETS = r"""(?<=://)(?:[^\s/"']*@)?([^\s?"']*)(\?[^\s"']*[^\s"':,;.)])?"""
_EXCERPT_WIDTH = 100


class Place(NamedTuple):
    """A spot in a file. Lines and columns count from 1, and 0 means unknown."""

    file: str
    line: int = 0
    column: int = 0
    width: int = 0
    text: str = ""  # the whole line

    def __str__(self) -> str:
        return ":".join([self.file, *(str(number) for number in (self.line, self.column) if number)])


class Problem(NamedTuple):
    """One fault in the user's input."""

    message: str
    place: Place | None = None
    hint: str = ""  # the next step, as a sentence
    warning: bool = False

    def __str__(self) -> str:
        where = f"{self.place}: " if self.place else ""
        lines = [f"{where}{'warning' if self.warning else 'error'}: {self.message}"]
        if self.place and self.place.text:
            lines += _excerpt(self.place)
        if self.hint:
            lines.append(f"  {self.hint}")
        return "\n".join(map(printable, lines))


class DagmanError(Exception):
    """The base of every expected error. Commands print its text, and no traceback."""


class Declined(DagmanError):
    """Nothing is wrong, but the command did not do what it usually does. The text is shown as it is."""


class InvalidInput(DagmanError):
    """A file or setting cannot be used. `problems` lists all that is wrong with it."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal or forge a line."""
    return text if text.isprintable() else re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], text)


def without_passwords(text: str) -> str:
    """The login and the query of a URL may hold a password, a token or a signature."""
    if "://" not in text:
        return text
    return re.sub(_URL_SECRETS, lambda found: found[1] + ("?..." if found[2] else ""), text)


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower()[:_EXCERPT_WIDTH], by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str], otherwise: str = "") -> str:
    guess = nearest(word, candidates)
    return f'Did you mean "{guess}"?' if guess else otherwise


def _excerpt(place: Place) -> list[str]:
    column = max(place.column - 1, 0)
    start = max(0, column - _EXCERPT_WIDTH // 2) if len(place.text) > _EXCERPT_WIDTH else 0
    shown = place.text[start : start + _EXCERPT_WIDTH].replace("\t", " ").rstrip()
    lines = [f"  {place.line} | {shown}"]
    if place.column:
        indent = len(printable(shown[: column - start]))
        carets = max(1, min(place.width, len(shown) - (column - start)))
        lines.append(f"  {' ' * len(str(place.line))} | {' ' * indent}{'^' * carets}")
    return lines
