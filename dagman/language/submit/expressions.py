"""Values that are ClassAd expressions. The plain ones are read here, so most jobs never load ClassAds."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from dagman.job import NOTHING
from dagman.language.submit.bad_value import BadValue

if TYPE_CHECKING:
    from dagman.language.classad import Expr, Value

_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")
_STRING = re.compile(r'"[ !#-\[\]-~]*"')  # printable ASCII, with nothing to escape
_WORDS = {"true": True, "t": True, "yes": True, "false": False, "f": False, "no": False}
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})[ \t]*(?:([KMGT])(?:i?B)?)?", re.I | re.A)

KIB, MIB = 1 << 10, 1 << 20


def canonical(text: str) -> str:
    if _INTEGER.fullmatch(text) or _STRING.fullmatch(text):
        return text
    if text.lower() in ("true", "false", "undefined"):
        return text.lower()
    from dagman.language.classad import unparse

    return unparse(_parse(text))


def quoted(text: str) -> str:
    """The canonical text of a string."""
    if _STRING.fullmatch(f'"{text}"'):
        return f'"{text}"'
    from dagman.language.classad import literal

    return literal(text)


def either(*clauses: str) -> str:
    """Canonical expressions joined by `||`."""
    from dagman.language.classad import parse, tree

    looser = [isinstance(parse(clause), tree.Conditional) for clause in clauses]
    return " || ".join(f"({one})" if loose else one for one, loose in zip(clauses, looser, strict=True))


@lru_cache(maxsize=1024)
def references(canonical_text: str) -> frozenset[str]:
    """The lower-case names of the attributes that an expression reads."""
    if _INTEGER.fullmatch(canonical_text) or _STRING.fullmatch(canonical_text) or canonical_text in _WORDS:
        return frozenset()
    from dagman.language import classad

    return frozenset(classad.references(classad.parse(canonical_text)))


def number(text: str) -> float:
    value = int(text) if _INTEGER.fullmatch(text) else _evaluate(text)
    if not isinstance(value, (int, float)) or not math.isfinite(value):
        raise BadValue.quoting(text, "is not a number", "Give a number, or arithmetic on numbers.")
    return value


def integer(text: str) -> int:
    return int(number(text))


def seconds(text: str) -> float:
    if (value := number(text)) < 0:
        raise BadValue.quoting(text, "is negative", "Give a number of seconds.")
    return value


def is_integer(text: str) -> bool:
    return type(_evaluate(text)) is int


def boolean(text: str) -> bool:
    if (truth := maybe_boolean(text)) is None:
        raise BadValue.quoting(text, "is neither true nor false", "Write true or false.")
    return truth


def maybe_boolean(text: str) -> bool | None:
    if (word := _WORDS.get(text.lower())) is not None:
        return word
    try:
        return bool(number(text))
    except BadValue:
        return None


def string(text: str) -> str | None:
    """The value of an expression, if it is one and gives a string."""
    try:
        value = text[1:-1] if _STRING.fullmatch(text) else _evaluate(text)
    except BadValue:
        return None
    return value if isinstance(value, str) else None


def shown(text: str) -> str:
    """The value of an expression as a macro gives it: a string has no quotes."""
    from dagman.language.classad import literal

    value = _evaluate(text)
    return value if isinstance(value, str) else literal(value)


def settled(text: str, now: float, seed: bytes) -> str:
    """The value of an expression as a literal, for this time() and these draws of random(). Other text stays."""
    from dagman.language.classad import evaluate, literal

    try:
        return literal(evaluate(_parse(text), now=now, seed=seed))
    except BadValue:
        return text


def size(text: str, unit: int) -> int | None:
    """A number with or without a suffix, in `unit` bytes and rounded up; None for anything else."""
    found = _SIZE.fullmatch(text)
    if not found:
        return None
    whole, _, fraction = found[1].partition(".")
    scale = 1 << 10 * ("KMGT".index(found[2].upper()) + 1) if found[2] else unit
    return -(-int(whole + fraction) * scale // int(unit * 10 ** len(fraction)))


def amount(canonical_text: str, attributes: Mapping[str, str] = NOTHING) -> int | None:
    """The value of an expression among a job's attributes, rounded up, if it is a number."""
    from dagman.language.classad import Ad, evaluate, parse

    value = evaluate(parse(canonical_text), Ad(attributes))
    return math.ceil(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def _evaluate(text: str) -> "Value":
    from dagman.language.classad import evaluate

    return evaluate(_parse(text))


def _parse(text: str) -> "Expr":
    from dagman.language.classad import ClassAdSyntaxError, parse

    try:
        return parse(text, submit_strings=True)
    except ClassAdSyntaxError as error:
        hint = "Write a ClassAd expression. A string needs double quotes."
        message = f'cannot read the expression "{text[:100]}": {error}'
        without_value = f"cannot read the expression from its character {error.offset + 1} on"
        raise BadValue(message, hint, without_value=without_value) from None
