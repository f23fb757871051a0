"""Functions of lists."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

from dagman.language.classad import operators
from dagman.language.classad.evaluator import Ad
from dagman.language.classad.functions.table import BadArgument, CallSite, a_list, a_string, builtin, defined
from dagman.language.classad.values import ERROR, UNDEFINED, Value, to_bytes


@builtin("size")
def size(value: Value) -> Value:
    defined(value)
    if isinstance(value, Ad):
        return len(value.as_record().entries)
    return len(to_bytes(value) if isinstance(value, str) else a_list(value))


@builtin("member")
def member(site: CallSite, wanted: Value, items: Value) -> Value:
    defined(wanted, items)
    if wanted is ERROR:
        return ERROR
    return _has(site, "==", items, wanted)


@builtin("identicalMember")
def identical_member(site: CallSite, wanted: Value, items: Value) -> Value:
    defined(items)
    return _has(site, "is", items, wanted)


def _has(site: CallSite, symbol: str, items: Value, wanted: Value) -> bool:
    if isinstance(wanted, (list, Ad)):
        raise BadArgument
    return any(result is True for result in _compared(site, symbol, items, wanted))


def _compared(site: CallSite, symbol: str, items: Value, other: Value) -> Iterator[Value]:
    for item in a_list(items):
        site.evaluation.spend_on_text(len(other) if isinstance(other, str) else 0)
        yield operators.binary(symbol, item, other)


def _comparisons(site: CallSite, symbol: Value, items: Value, other: Value) -> Iterator[bool]:
    defined(symbol)
    name = a_string(symbol)
    if name not in operators.COMPARISONS and name not in operators.IDENTITY_TESTS:
        raise BadArgument
    defined(items)
    for result in _compared(site, name, items, other):
        if result is ERROR:
            raise BadArgument
        yield result is True


builtin("anyCompare")(lambda site, symbol, items, other: any(_comparisons(site, symbol, items, other)))
builtin("allCompare")(lambda site, symbol, items, other: all(_comparisons(site, symbol, items, other)))


def _numbers(items: Value) -> list[int | float]:
    defined(items)
    numbers = [item for item in a_list(items) if isinstance(item, (int, float))]
    if len(numbers) + a_list(items).count(UNDEFINED) < len(a_list(items)):
        raise BadArgument
    return numbers


@builtin("sum")
def total(items: Value) -> Value:
    numbers: list[Value] = [*_numbers(items)]
    return reduce(partial(operators.binary, "+"), numbers or [0])


@builtin("avg")
def average(items: Value) -> Value:
    count = len(_numbers(items))
    return operators.binary("/", total(items), float(count)) if count else 0


def extreme(choose: Callable[[list[int | float]], int | float], numbers: list[int | float]) -> Value:
    if len(numbers) < 2:
        return numbers[0] if numbers else UNDEFINED
    kind = float if any(isinstance(number, float) for number in numbers) else int
    return kind(choose(numbers))


builtin("min")(lambda items: extreme(min, _numbers(items)))
builtin("max")(lambda items: extreme(max, _numbers(items)))
