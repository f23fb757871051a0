"""Conversions to numbers, and arithmetic."""

import math
import random
import re
from collections.abc import Callable

from dagman.language.classad.functions.table import BadArgument, CallSite, builtin
from dagman.language.classad.operators import quotient
from dagman.language.classad.values import ERROR, SMALLEST_INTEGER, UNDEFINED, Special, Value, truth, wrapped

_LEADING_NUMBER = re.compile(
    r"\s*+[-+]?(?:(0x[0-9a-f]++)|(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf|nan)", re.ASCII | re.IGNORECASE
)


def leading_number(text: str) -> float:
    """The number that a string begins with, as C's strtod reads it."""
    found = _LEADING_NUMBER.match(text)
    if not found:
        raise BadArgument
    try:
        return float.fromhex(found[0]) if found[1] else float(found[0])
    except OverflowError:
        return math.inf


def as_real(value: Value) -> float:
    if isinstance(value, str):
        return leading_number(value)
    if not isinstance(value, (int, float)):
        raise BadArgument
    return float(value)


def whole(number: float, rounding: Callable[[float], int] = int) -> int:
    """A real that does not fit in 64 bits gives the smallest integer, as it does in HTCondor."""
    return rounding(number) if abs(number) < -SMALLEST_INTEGER else SMALLEST_INTEGER


@builtin("int")
def to_integer(value: Value) -> Value:
    if isinstance(value, Special):
        return value
    return int(value) if isinstance(value, int) else whole(as_real(value))


@builtin("real")
def to_real(value: Value) -> Value:
    return value if isinstance(value, Special) else as_real(value)


@builtin("bool")
def to_boolean(value: Value) -> Value:
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower(), UNDEFINED)
    return truth(value)


def _rounded(value: Value, rounding: Callable[[float], int]) -> int:
    return value if type(value) is int else whole(as_real(value), rounding)


builtin("floor")(lambda value: _rounded(value, math.floor))
builtin("ceiling")(lambda value: _rounded(value, math.ceil))
builtin("ceil")(lambda value: _rounded(value, math.ceil))
builtin("round")(lambda value: _rounded(value, round))


@builtin("pow")
def power(base: Value, exponent: Value) -> Value:
    result = _real_power(as_real(base), as_real(exponent))
    if type(base) is int and type(exponent) is int and exponent >= 0:
        return whole(result + math.copysign(0.5, result)) if abs(result) < 2**52 else whole(result)
    return result


def _real_power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        if base < 0 and not exponent.is_integer():
            return math.nan
        return math.copysign(math.inf, base) if exponent % 2 == 1 else math.inf


@builtin("quantize")
def quantize(value: Value, steps: Value) -> Value:
    number = as_real(value)
    if not isinstance(steps, list):
        return _next_multiple(value, steps)
    for step in steps:
        if as_real(step) >= number:
            return step
    return _next_multiple(value, steps[-1]) if steps else value


def _next_multiple(value: Value, step: Value) -> Value:
    size = as_real(step)
    if abs(size) <= 1e-8:
        return value
    if type(value) is int and type(step) is int:
        return wrapped(quotient(wrapped(value + step - 1), step) * step)
    times = as_real(value) / size
    return (math.copysign(math.ceil(times), times) if math.isfinite(times) else times) * size


@builtin("random")
def random_below(site: CallSite, limit: Value = 1.0) -> Value:
    draws = random.Random(site.evaluation.next_seed())
    if type(limit) is int and limit > 0:
        return draws.randrange(limit)
    return draws.random() * limit if type(limit) is float and limit > 0 else ERROR
