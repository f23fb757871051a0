"""Flags as HTCondor's tools read them: after one dash or two, and shortened at will."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from dagman.common.problems import InvalidInput, Problem

if TYPE_CHECKING:
    from dagman.language.classad import Expr

NO_SCHEDD = "There is no other schedd or pool: jobs go to the backend that dagman.toml names."


class ToolFlag(NamedTuple):
    name: str
    shortest: int  # how many letters must be given. Where two flags fit a word, the earlier one wins
    takes: int | Literal["words"] = 0  # how many words follow; "words": all up to the next flag
    has_suffix: bool = False  # as in -af:jh
    refusal: str = ""  # for a real flag that is not built: what to do instead


class Given(NamedTuple):
    name: str  # the flag's whole name, or "" for a word that is no flag
    values: tuple[str, ...] = ()
    suffix: str = ""

    @property
    def value(self) -> str:
        return self.values[0]


class HelpShown(Exception):
    """The command has nothing more to do, and has succeeded."""


def read_flags(command: str, flags: Sequence[ToolFlag], words: Sequence[str]) -> Iterator[Given]:
    """The words in their order. A flag that is not built is refused by name, and -help lists those that are."""
    position = 0
    while position < len(words):
        word = words[position]
        position += 1
        if not _is_flag(word):
            yield Given("", (word,))
            continue
        flag, suffix = _find(command, flags, word)
        end = position + flag.takes if flag.takes != "words" else _next_flag(words, position)
        if end > len(words):
            wanted = "a value" if flag.takes == 1 else f"{flag.takes} values"
            raise InvalidInput(Problem(f"{word} needs {wanted}", hint=f"Write it after {word}."))
        yield Given(flag.name, tuple(words[position:end]), suffix)
        position = end


def whole_number(given: Given) -> int:
    if not (given.value.isascii() and given.value.isdecimal() and len(given.value) < 19):
        raise InvalidInput(Problem(f'-{given.name} needs a whole number, not "{given.value}"'))
    return int(given.value)


def expression(text: str) -> "Expr":
    from dagman.language.classad import ClassAdSyntaxError, parse

    try:
        return parse(text)
    except ClassAdSyntaxError as error:
        hint = "A string needs double quotes, and those need single ones around them in a shell."
        raise InvalidInput(Problem(f"{text[:200]} is no ClassAd expression: {error}", hint=hint)) from None


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _next_flag(words: Sequence[str], start: int) -> int:
    return next((index for index in range(start, len(words)) if _is_flag(words[index])), len(words))


def _find(command: str, flags: Sequence[ToolFlag], word: str) -> tuple[ToolFlag, str]:
    typed, colon, suffix = word.removeprefix("-").removeprefix("-").partition(":")
    for flag in flags:
        if flag.name.startswith(typed) and len(typed) >= flag.shortest and (flag.has_suffix or not colon):
            if flag.refusal:
                raise InvalidInput(Problem(f"this {command} has no flag -{flag.name}", hint=flag.refusal))
            return flag, suffix
    built = " ".join(sorted(f"-{flag.name}" for flag in flags if not flag.refusal))
    summary = f"It is dagman's stand-in, and takes: {built}"
    if typed and "help".startswith(typed):
        print(f"Usage: as HTCondor's {command}. {summary}")
        raise HelpShown
    raise InvalidInput(Problem(f"this {command} has no flag {word}", hint=summary))
