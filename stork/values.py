"""One attribute or setting, typed or given as text. A ValueError says what it must be, and never repeats
the value, which may be a secret."""

import os
import re

from dagman.common.units import parse_duration, parse_size

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, (str, int, float)):
        raise ValueError("must be text in double quotes, or a number")
    return str(value)


def flag(value: object) -> bool:
    if (known := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError("must be true or false")
    return known


def integer(value: object) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", str(value).strip()):
        raise ValueError("must be a whole number of at most 9 digits")
    return int(str(value))


def count(value: object) -> int:
    if (number := integer(value)) < 0:
        raise ValueError("cannot be negative")
    return number


def size(value: object, bare: int = 1) -> int:
    return parse_size(str(value), bare)


def duration(value: object, bare: int = 1) -> float:
    return parse_duration(str(value), bare)
