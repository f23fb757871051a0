"""The settings that describe one host to the worker: the `[local]` table of dagman.toml."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dagman.language.classad import literal
from dagman.problems import InvalidInput, Problem, nearest
from stork.units import parse_size

_MIB = 1 << 20
_MOST_GPUS = 1024


class HostSettings(NamedTuple):
    """None stands for whatever the host turns out to have."""

    cpus: int | None = None
    memory: int | None = None  # MiB
    gpus: int | list[str] | None = None  # a count, or the cards' ids
    scratch: str | None = None
    kill_grace: float = 10.0
    enforce_memory: bool = False
    attributes: Mapping[str, str] = {}  # as ClassAd text


def read_host_settings(table: Mapping[str, Any], where: str) -> HostSettings:
    """`where` names the table in messages."""
    values, problems = {}, []
    for key, value in table.items():
        if key not in _READERS:
            guess = nearest(key, _READERS)
            hint = f'Did you mean "{guess}"?' if guess else f"The settings are {', '.join(_READERS)}."
            problems.append(Problem(f'{where} has no setting "{key}"', hint=hint))
            continue
        read, wanted = _READERS[key]
        try:
            values[key] = read(value)
        except (ValueError, OverflowError):
            problems.append(Problem(f"{key} in {where} cannot be {value!r}", hint=f"Give {wanted}."))
    if problems:
        raise InvalidInput(*problems)
    return HostSettings(**values)


def gpu_ids(setting: int | list[str] | None, found: Callable[[], list[str]]) -> list[str]:
    """The cards to use. A count takes the first of those found, or where too few are found, numbers them."""
    if setting is None:
        return found()
    if isinstance(setting, list):
        return setting
    cards = found()[:setting] if setting else []
    return cards if len(cards) == setting else [str(number) for number in range(setting)]


def _required(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError(value)
    return value


def _memory(value: Any) -> int:
    mib = parse_size(str(_required(value, type(value) in (int, float, str))), bare=_MIB) // _MIB
    return int(_required(mib, mib > 0))


def _gpus(value: Any) -> int | list[str]:
    if isinstance(value, list):
        return [*dict.fromkeys(str(_required(card, type(card) in (int, str))) for card in value)]
    return int(_required(value, type(value) is int and 0 <= value <= _MOST_GPUS))


def _attributes(table: Any) -> dict[str, str]:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return "{" + ", ".join(literal(scalar(item)) for item in value) + "}"
        return literal(scalar(value))

    def scalar(value: Any) -> Any:
        return _required(value, isinstance(value, (str, int, float)))

    items = _required(table, isinstance(table, Mapping)).items()
    return {_required(name, name.isascii() and name.isidentifier()): text(value) for name, value in items}


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "cpus": (lambda value: _required(value, type(value) is int and value > 0), "a whole number, 1 or more"),
    "memory": (_memory, 'a number of MiB, or a size such as "16G"'),
    "gpus": (_gpus, f"a count up to {_MOST_GPUS}, or a list of ids such as [0, 2]"),
    "scratch": (
        lambda value: os.path.normpath(_required(value, isinstance(value, str) and value[:1] in ("/", "~"))),
        "the full path of a folder",
    ),
    "kill_grace": (
        lambda value: _required(value, type(value) in (int, float) and 0 <= value < math.inf),
        "a number of seconds",
    ),
    "enforce_memory": (lambda value: _required(value, isinstance(value, bool)), "true or false"),
    "attributes": (
        _attributes,
        'a table of names with numbers, strings or booleans, such as { Site = "lab" }',
    ),
}
