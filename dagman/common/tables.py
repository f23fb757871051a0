"""Checking one table of `dagman.toml`, so that every part refuses a bad setting in the same words."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dagman.common.problems import InvalidInput, Place, Problem, did_you_mean
from dagman.common.setting_places import place_of
from dagman.common.site import FILE_NAME, TOP_SETTINGS
from dagman.common.transfer_errors import PermanentError
from dagman.common.units import parse_duration

#: For each key: what reads its value or raises ValueError, and what the value should be, in words.
#: Without those words, the ValueError's own are used, and the value is not repeated: it may be a secret.
Reader = tuple[Callable[[Any], Any], str]
Readers = Mapping[str, Reader]


def table_in(outer: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """An empty one, if it is left out."""
    table = outer.get(key, {})
    if not isinstance(table, Mapping):
        place = place_of(outer, key) or Place(FILE_NAME)
        raise InvalidInput(Problem(f'"{key}" must be a table', place, f"Write its keys under [{key}]."))
    return table


def read_table(
    table: Mapping[str, Any], where: str, readers: Readers, place: Place | None = None
) -> dict[str, Any]:
    """The checked values of a table, which `where` names in messages. `place` is for a key whose own is unknown."""
    values, problems = {}, []

    def note(key: str, message: str, hint: str = "") -> None:
        problems.append(Problem(message, place_of(table, key) or place, hint))

    for key, value in table.items():
        if key not in readers:
            hint = did_you_mean(key, readers, f"The settings are {', '.join(readers)}.")
            if key in TOP_SETTINGS:  # TOML gives a line to the last heading above it
                hint = f"Move that line to the top of {FILE_NAME}, above the first heading in brackets."
            note(key, f'{where} has no setting "{key}"', hint)
            continue
        read, wanted = readers[key]
        try:
            values[key] = read(value)
        except (ValueError, OverflowError) as error:
            if wanted:
                note(key, f"{key} in {where} cannot be {value!r}", f"Give {wanted}.")
            else:
                note(key, f"{key} under {where} {error}")
    if problems:
        raise InvalidInput(*problems)
    return values


def required(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError(value)
    return value


def table_of_tables(value: Any) -> Any:
    return required(value, isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()))


def whole_number(least: int) -> Reader:
    return (
        lambda value: required(value, type(value) is int and value >= least),
        f"a whole number, {least} or more",
    )


def duration(least: float = 0, *, may_be_least: bool = True) -> Reader:
    """A length of time, with a unit or as a number of seconds."""

    def read(value: Any) -> float:
        is_number = type(value) in (int, float)
        amount: float = value if is_number else parse_duration(required(value, isinstance(value, str)))
        return float(required(amount, least < amount < math.inf or (may_be_least and amount == least)))

    bound = f"{least:g} or more" if may_be_least else f"above {least:g}"
    return read, f'a number of seconds, {bound}, or a time such as "5 min"'


SWITCH: Reader = (lambda value: required(value, isinstance(value, bool)), "true or false")


@contextmanager
def failing_the_transfer() -> Iterator[None]:
    """For a table that is read only when a transfer or a login needs it."""
    try:
        yield
    except InvalidInput as error:
        problem = error.problems[0]
        where = "" if FILE_NAME in problem.message else f"{FILE_NAME}: "
        if problem.place and problem.place.line:
            where = f"{problem.place}: "
        raise PermanentError(where + ". ".join(filter(None, (problem.message, problem.hint)))) from None
