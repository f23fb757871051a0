"""What an expression can evaluate to."""

from enum import Enum
from typing import TYPE_CHECKING, Final, TypeAlias, Union

if TYPE_CHECKING:
    from dagman.language.classad.evaluator import Ad

MAX_LENGTH = 1_000_000  # characters in an expression, and in a string that one computes
SMALLEST_INTEGER = -(2**63)


class Special(Enum):
    UNDEFINED = "undefined"
    ERROR = "error"

    def __repr__(self) -> str:
        return self.name


UNDEFINED: Final = Special.UNDEFINED
ERROR: Final = Special.ERROR

Scalar: TypeAlias = bool | int | float | str | Special
Value: TypeAlias = Union[Scalar, list["Value"], "Ad"]


class LimitPassed(Exception):
    """An evaluation has grown too long, deep or large. The whole of it gives ERROR."""


def is_true(value: Value) -> bool:
    """Whether a policy or requirement with this value holds: true, or any number but zero."""
    return isinstance(value, (int, float)) and value != 0


def truth(value: Value) -> bool | Special:
    """A value as the logical operators see it."""
    if isinstance(value, (int, float)):
        return value != 0
    return UNDEFINED if value is UNDEFINED else ERROR


def wrapped(number: int) -> int:
    """Integers have 64 bits, and overflow as they do in HTCondor."""
    return (number - SMALLEST_INTEGER) % 2**64 + SMALLEST_INTEGER


def to_bytes(text: str) -> bytes:
    """HTCondor counts, cuts and compares bytes, and knows letter case in ASCII only."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
