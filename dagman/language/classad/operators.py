"""The operators that need the values of all their operands."""

import math
import operator
from collections.abc import Callable
from typing import Any

from dagman.language.classad.values import ERROR, UNDEFINED, Special, Value, to_bytes, truth, wrapped

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
IDENTITY_TESTS = {"=?=": True, "is": True, "=!=": False, "isnt": False}


def unary(symbol: str, value: Value) -> Value:
    if symbol == "!":
        value = truth(value)
    if isinstance(value, Special):
        return value
    if symbol == "!":
        return not value
    if type(value) is int:
        return wrapped(-value if symbol == "-" else ~value if symbol == "~" else value)
    if type(value) is float and symbol != "~":
        return -value if symbol == "-" else value
    return ERROR


def binary(symbol: str, left: Value, right: Value) -> Value:
    if symbol in IDENTITY_TESTS:
        if type(left) is type(right) and not isinstance(left, (int, float, str, Special)):
            return ERROR
        return (type(left) is type(right) and left == right) == IDENTITY_TESTS[symbol]
    if left is ERROR or right is ERROR:
        return ERROR
    if left is UNDEFINED or right is UNDEFINED:
        return UNDEFINED
    if isinstance(left, str) and isinstance(right, str) and symbol in COMPARISONS:
        return COMPARISONS[symbol](to_bytes(left).lower(), to_bytes(right).lower())
    if not (isinstance(left, (int, float)) and isinstance(right, (int, float))):
        return ERROR
    if isinstance(left, float) or isinstance(right, float):
        return _on_reals(symbol, float(left), float(right))
    if symbol in COMPARISONS:
        return COMPARISONS[symbol](left, right)
    if symbol in _ON_BITS:
        return wrapped(_ON_BITS[symbol](left, right)) if type(left) is type(right) is int else ERROR
    if right == 0 and symbol in ("/", "%"):
        return ERROR
    return wrapped(_ON_INTEGERS[symbol](left, right))


def _on_reals(symbol: str, left: float, right: float) -> Value:
    if symbol in COMPARISONS:
        return COMPARISONS[symbol](left, right)
    if symbol not in _ON_REALS:
        return ERROR
    result = _ON_REALS[symbol](left, right)
    return ERROR if result == math.inf else result  # HTCondor lets -inf and NaN through


def _real_quotient(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def quotient(left: int, right: int) -> int:
    """Rounded towards zero."""
    magnitude = abs(left) // abs(right)
    return magnitude if (left < 0) == (right < 0) else -magnitude


def _shifted_right(number: int, places: int) -> int:
    return number >> (max(places, 0) if number < 0 else places % 64)


def _shifted_right_unsigned(number: int, places: int) -> int:
    return number >> places % 64 if number >= 0 else number % 2**64 >> 1 >> (places - 1) % 64


_ON_REALS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _real_quotient,
}
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": lambda left, right: left - right * quotient(left, right),
}
_ON_BITS: dict[str, Callable[[int, int], int]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda number, places: number << places % 64,
    ">>": _shifted_right,
    ">>>": _shifted_right_unsigned,
}
