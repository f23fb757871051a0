"""The table of functions, how one is called, and checks of arguments that they share."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dagman.language.classad import tree
from dagman.language.classad.evaluator import AdScope, Evaluation
from dagman.language.classad.spelling import expression_of, unparse_for_string
from dagman.language.classad.values import ERROR, MAX_LENGTH, UNDEFINED, LimitPassed, Special, Value

Function = TypeVar("Function", bound=Callable[..., object])
_HAS_STAR_ARGUMENTS = 0x04  # in co_flags


class CallSite(NamedTuple):
    """Where a function is called. One that needs this takes it as a first parameter named `site`."""

    evaluation: Evaluation
    scope: AdScope

    def value(self, expr: tree.Expr) -> Value:
        return self.evaluation.value(expr, self.scope)


class BadArgument(Exception):
    """An argument that a function cannot work with, and what the call then gives."""

    def __init__(self, result: Special = ERROR) -> None:
        self.result = result


class _Builtin(NamedTuple):
    function: Callable[..., Value]
    fewest: int
    most: float
    takes_site: bool
    lazy: bool


_TABLE: dict[str, _Builtin] = {}


def builtin(name: str, *, lazy: bool = False) -> Callable[[Function], Function]:
    """Enter a function, whose parameters say how many arguments it takes. A lazy one gets expressions."""

    def enter(function: Function) -> Function:
        code = function.__code__
        takes_site = code.co_varnames[:1] == ("site",)
        count = code.co_argcount - takes_site
        most = float("inf") if code.co_flags & _HAS_STAR_ARGUMENTS else count
        fewest = count - len(function.__defaults__ or ())
        _TABLE[name.lower()] = _Builtin(function, fewest, most, takes_site, lazy)  # type: ignore[arg-type]
        return function

    return enter


def call(evaluation: Evaluation, expr: tree.FunctionCall, scope: AdScope) -> Value:
    entry = _TABLE.get(expr.key)
    if not entry or not entry.fewest <= len(expr.arguments) <= entry.most:
        return ERROR
    arguments: list[object] = [CallSite(evaluation, scope)] if entry.takes_site else []
    for argument in expr.arguments:
        arguments.append(argument if entry.lazy else evaluation.whole_value(argument, scope))
    try:
        result = entry.function(*arguments)
    except BadArgument as unusable:
        return unusable.result
    if isinstance(result, str):
        check_length(len(result))
        evaluation.spend_on_text(len(result))
    elif isinstance(result, list):
        evaluation.spend(len(result))
    return result


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise LimitPassed


def defined(*values: Value) -> None:
    """The call is undefined if any of these is."""
    if any(value is UNDEFINED for value in values):
        raise BadArgument(UNDEFINED)


def sound(*values: Value) -> None:
    """As `defined`, but an error among them comes first."""
    if any(value is ERROR for value in values):
        raise BadArgument
    defined(*values)


def a_string(value: Value) -> str:
    if not isinstance(value, str):
        raise BadArgument
    return value


def a_list(value: Value) -> list[Value]:
    if not isinstance(value, list):
        raise BadArgument
    return value


def an_integer(value: Value) -> int:
    if type(value) is not int:
        raise BadArgument
    return value


def as_string(value: Value) -> str:
    """What string() makes of a value."""
    if isinstance(value, Special):
        raise BadArgument(value)
    return value if isinstance(value, str) else unparse_for_string(expression_of(value))
