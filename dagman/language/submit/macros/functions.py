"""`$ENV()`, `$INT()`, `$F()` and the other functions of the macro language."""

import math
import os
import random
import re
from collections.abc import Callable

from dagman.language.submit import expressions
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.macros.predefined import JobMacros
from dagman.language.submit.macros.templates import RunawayExpansion, reference

# Text, one printf conversion of a bounded width, and text.
_FORMAT = re.compile(
    r"((?>(?:[^%]|%%)*))(%[-+ #0]{0,5}\d{0,3}(?:\.\d{0,3})?)[lh]{0,2}([a-zA-Z])((?>(?:[^%]|%%)*))"
)
_READS_CLOCK_OR_DICE = re.compile(r"(?:time|random)\s*\(|currenttime", re.I)


def call(function: str, inside: str, scope: JobMacros) -> str:
    try:
        if function.startswith("F"):
            return _path_parts(function[1:].lower(), _named(inside, scope), scope.context.folder)
        return _FUNCTIONS[function](inside, scope)
    except RunawayExpansion:
        raise
    except BadValue as error:
        raise error.about(f"${function}()") from None


def _named(word: str, scope: JobMacros) -> str:
    """An argument is the name of a macro or, if there is none, stands for itself."""
    text = scope.macro(word.strip().lower())
    if text is not None:
        return text
    return "" if word.strip().lower() in scope.table else word.strip()


def _expression(word: str, scope: JobMacros) -> str:
    text = _named(word, scope)
    if _READS_CLOCK_OR_DICE.search(text):  # a job must get the same value whenever it is expanded
        return expressions.settled(text, scope.submitted_at, _seed(scope))
    return text


def _integer(word: str, scope: JobMacros) -> int:
    return expressions.integer(_expression(word, scope))


def _environment(inside: str, scope: JobMacros) -> str:
    if not reference(inside):
        return f"$ENV({inside})"
    name, colon, default = inside.partition(":")
    return scope.context.environment.get(name, default if colon else "UNDEFINED")


def _with_format(inside: str) -> tuple[str, str]:
    """Split at the first comma outside brackets and strings."""
    depth = 0
    for token in re.finditer(r'"(?>(?:[^"\\]|\\.)*)"?|[][(){},]', inside):
        if token[0] == "," and not depth:
            return inside[: token.start()], inside[token.end() :]
        depth += (token[0] in "([{") - (token[0] in ")]}")
    return inside, ""


def _printf(pattern: str, conversions: str, value: float | str) -> str:
    found = _FORMAT.fullmatch(pattern)
    if not found or found[3] not in conversions:
        hint = f"Give one printf conversion, such as %{conversions[0]}."
        raise BadValue("what follows the comma is not a format for this function", hint)
    if isinstance(value, int) and value < 0 and found[3] in "uxXo":
        value %= 1 << 32
    return "".join(found.groups()) % value


def _int(inside: str, scope: JobMacros) -> str:
    word, pattern = _with_format(inside)
    return _printf(pattern or "%d", "diuxXo", _integer(word, scope))


def _real(inside: str, scope: JobMacros) -> str:
    word, pattern = _with_format(inside)
    number = float(expressions.number(_expression(word, scope)))
    text = _printf(pattern or "%.16G", "feEgG", number)
    return f"{text}.0" if pattern and "." not in text and math.isfinite(number) else text


def _string(inside: str, scope: JobMacros) -> str:
    word, pattern = _with_format(inside)
    text = _expression(word, scope)
    string = expressions.string(text)
    return _printf(pattern or "%s", "s", text if string is None else string)


def _substring(inside: str, scope: JobMacros) -> str:
    name, *bounds = inside.split(",")
    if not 1 <= len(bounds) <= 2:
        raise BadValue(
            "wrong number of arguments", "Write $SUBSTR(name,start) or $SUBSTR(name,start,length)."
        )
    rest = (scope.macro(name.strip().lower()) or "")[_integer(bounds[0], scope) :]
    return rest[: _integer(bounds[1], scope)] if bounds[1:] else rest


def _choices(listed: str, scope: JobMacros) -> list[str]:
    return [choice.strip() for choice in (listed if "," in listed else _named(listed, scope)).split(",")]


def _choice(inside: str, scope: JobMacros) -> str:
    word, _, listed = inside.partition(",")
    index, choices = _integer(word, scope), _choices(listed, scope)
    if not 0 <= index < len(choices):
        raise BadValue("there is no choice of that number", f"They count from 0 to {len(choices) - 1}.")
    return choices[index]


def _random_integer(inside: str, scope: JobMacros) -> str:
    numbers = [_integer(word, scope) for word in inside.split(",")]
    low, high, step = [*numbers, 1][:3] if len(numbers) in (2, 3) else (0, 0, 0)
    if low > high or step < 1:
        hint = "Write $RANDOM_INTEGER(min,max) or $RANDOM_INTEGER(min,max,step)."
        raise BadValue("this is not a range of integers", hint)
    return str(random.Random(_seed(scope)).randrange(low, high + 1, step))


def _seed(scope: JobMacros) -> bytes:
    return os.fsencode(scope.random_seed())


def _basename(inside: str, scope: JobMacros) -> str:
    word, _, suffix = inside.partition(",")
    return _path_parts("nx", _named(word, scope), "").removesuffix(suffix.strip())


def _path_parts(letters: str, path: str, folder: str) -> str:
    if len(path) > 1 and path[0] == path[-1] and path[0] in "\"'":
        path = path[1:-1]
    if "f" in letters:
        path = os.path.join(folder, path)
    if "u" in letters:
        path = path.replace("\\", "/")
    if set(letters) & set("pdnx"):
        path = _selected(letters, path)
    if "w" in letters:
        path = path.replace("/", "\\")
    quote = "" if "q" not in letters else "'" if "a" in letters else '"'
    return f"{quote}{path}{quote}"


def _selected(letters: str, path: str) -> str:
    """The stretch of a path from the first part that the letters name to the last."""
    cut = path.rfind("/") + 1
    folders, file = path[:cut], path[cut:]
    dot = file.rfind(".")
    name, extension = (file[:dot], file[dot:]) if dot > 0 else (file, "")
    if "d" in letters:
        folders = "/".join(folders.split("/")[-letters.count("d") - 1 :])
    elif "p" not in letters:
        if "n" not in letters:
            return extension[1:] if "b" in letters else extension
        folders = ""
    if "x" in letters:
        return folders + file
    if "n" in letters:
        return folders + name
    return folders[:-1] if "b" in letters else folders


_FUNCTIONS: dict[str, Callable[[str, JobMacros], str]] = {
    "ENV": _environment,
    "INT": _int,
    "REAL": _real,
    "STRING": _string,
    "EVAL": lambda inside, scope: expressions.shown(_expression(inside, scope)),
    "SUBSTR": _substring,
    "CHOICE": _choice,
    "RANDOM_CHOICE": lambda inside, scope: random.Random(_seed(scope)).choice(_choices(inside, scope)),
    "RANDOM_INTEGER": _random_integer,
    "DIRNAME": lambda inside, scope: _path_parts("p", _named(inside, scope), ""),
    "BASENAME": _basename,
}
