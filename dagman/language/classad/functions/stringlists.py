"""Functions of strings that hold a list, such as "a, b, c"."""

from dagman.language.classad.functions.lists import extreme
from dagman.language.classad.functions.numbers import leading_number, whole
from dagman.language.classad.functions.table import CallSite, a_string, builtin, defined, sound
from dagman.language.classad.values import UNDEFINED, Value, from_bytes, to_bytes

DELIMITERS = ", "
_BLANKS = " \t\n\r\f\v"


def items_of(site: CallSite, value: Value, delimiters: Value) -> list[str]:
    breaks = dict.fromkeys(map(ord, a_string(delimiters)), "\0")
    pieces = a_string(value).translate(breaks).split("\0")
    site.evaluation.spend(len(pieces))
    return [item for piece in pieces if (item := piece.strip(_BLANKS))]


builtin("stringListSize")(lambda site, text, delimiters=DELIMITERS: len(items_of(site, text, delimiters)))


def _numbers(site: CallSite, text: Value, delimiters: Value) -> list[int | float]:
    """All integers, or all reals."""
    items = items_of(site, text, delimiters)
    numbers = [*map(leading_number, items)]
    return numbers if any(item.strip("+-0123456789") for item in items) else [*map(whole, numbers)]


def _total(numbers: list[int | float], *, average: bool = False) -> Value:
    """An integer if they are."""
    if not numbers:
        return 0.0
    result = sum(numbers) / len(numbers) if average else sum(numbers)
    return whole(result) if isinstance(numbers[0], int) else result


builtin("stringListSum")(lambda site, text, marks=DELIMITERS: _total(_numbers(site, text, marks)))
builtin("stringListAvg")(
    lambda site, text, marks=DELIMITERS: _total(_numbers(site, text, marks), average=True)
)
builtin("stringListMin")(lambda site, text, marks=DELIMITERS: extreme(min, _numbers(site, text, marks)))
builtin("stringListMax")(lambda site, text, marks=DELIMITERS: extreme(max, _numbers(site, text, marks)))


def _strings(first: Value, second: Value, delimiters: Value, fold: bool) -> tuple[str, str, str]:
    """One undefined argument counts as empty."""
    one, other = ("" if value is UNDEFINED else a_string(value) for value in (first, second))
    marks = DELIMITERS if delimiters is UNDEFINED else a_string(delimiters)
    if first is UNDEFINED:
        defined(second)
    if fold:
        one, other = (from_bytes(to_bytes(text).lower()) for text in (one, other))
    return one, other, marks


def _enter_set_tests(infix: str, fold: bool) -> None:
    @builtin(f"stringList{infix}Member")
    def member(site: CallSite, item: Value, text: Value, delimiters: Value = DELIMITERS) -> Value:
        one, other, marks = _strings(item, text, delimiters, fold)
        return one in items_of(site, other, marks)

    @builtin(f"stringList{infix}SubsetMatch")
    def subset(site: CallSite, part: Value, text: Value, delimiters: Value = DELIMITERS) -> Value:
        one, other, marks = _strings(part, text, delimiters, fold)
        return not one or set() < set(items_of(site, one, marks)) <= set(items_of(site, other, marks))


_enter_set_tests("", fold=False)
_enter_set_tests("I", fold=True)


@builtin("stringListsIntersect")
def intersect(site: CallSite, one: Value, other: Value, delimiters: Value = DELIMITERS) -> Value:
    sound(one, other, delimiters)
    return not set(items_of(site, one, delimiters)).isdisjoint(items_of(site, other, delimiters))
