"""The macros in a text, found once so that expanding it is a short loop."""

import re
from functools import lru_cache
from typing import NamedTuple

from dagman.language.submit import limits
from dagman.language.submit.bad_value import BadValue


class RunawayExpansion(BadValue):
    """An expansion would not end, or passes a limit."""


class Reference(NamedTuple):
    """`$(name)` or `$(name:default)`."""

    name: str  # in lower case
    default: str = ""


class MacroCall(NamedTuple):
    """`$FUNCTION(...)`; or, with no function, a `$(...)` that has macros inside it."""

    function: str
    inside: "Template"


Template = tuple[str | Reference | MacroCall, ...]

_FUNCTIONS = "ENV|INT|REAL|STRING|EVAL|SUBSTR|CHOICE|RANDOM_CHOICE|RANDOM_INTEGER|DIRNAME|BASENAME"
_TOKEN = re.compile(rf"\$\$\(?|\$({_FUNCTIONS}|F(?i:[fpdnxbqauw]*)|)\(|[()]")
_NAME = r"[A-Za-z0-9_./]*"
# HTCondor takes no other characters in a default, and leaves the whole reference as text if it meets one.
_DEFAULT = r"(?>(?:[A-Za-z0-9_./$ ,\\:]|\([^()]*\))*)"
_INSIDE = re.compile(rf"({_NAME})(?::({_DEFAULT}))?")
_NAME_AND_COLON = re.compile(rf"{_NAME}:")
_PLAIN_REFERENCE = re.compile(rf"(?<!\$)\$\((?={_INSIDE.pattern}(\)))")
_ODD_DEFAULT = re.compile(rf"(?<!\$)\$(?:ENV)?\({_NAME}:{_DEFAULT}[^()][^()]*\)")
_CACHED_LENGTH = 2_000


def compile_template(text: str) -> Template:
    return (_compile_short if len(text) <= _CACHED_LENGTH else _compile)(text)


def _compile(text: str) -> Template:
    pieces: list[str | Reference | MacroCall] = []
    opened: list[tuple[str | None, int]] = []  # each open parenthesis: its function, and its place in pieces
    end = depth = 0
    for token in _TOKEN.finditer(text):
        if token.start() > end:
            pieces.append(text[end : token.start()])
        end = token.end()
        if token[0][-1] == "(":
            opened.append((token[1], len(pieces)))
            depth += token[1] is not None
            if depth > limits.MACRO_DEPTH:
                raise too_deep()
        elif token[0] == ")" and opened:
            function, start = opened.pop()
            if function is not None:
                depth -= 1
                pieces[start:] = [_macro(function, _joined(pieces[start + 1 :]))]
                continue
        pieces.append(token[0])
    return _joined([*pieces, text[end:]])


_compile_short = lru_cache(maxsize=2048)(_compile)


def _macro(function: str, inside: Template) -> str | Reference | MacroCall:
    if function or not all(isinstance(piece, str) for piece in inside):
        return MacroCall(function, inside)
    text = "".join(map(str, inside))
    return reference(text) or f"$({text})"


def _joined(pieces: list[str | Reference | MacroCall]) -> Template:
    template: list[str | Reference | MacroCall] = []
    run: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            run.append(piece)
            continue
        template += ["".join(run), piece]
        run.clear()
    return tuple(piece for piece in [*template, "".join(run)] if piece)


def reference(inside: str) -> Reference | None:
    """What `$(inside)` refers to, if it is a macro at all: `$(date +%s)` is not."""
    found = _INSIDE.fullmatch(inside)
    return Reference(found[1].lower(), found[2] or "") if found else None


def name_before_default(inside: Template) -> str | None:
    """The name in `$(name:...)`, whose default need not be expanded if the name has a value."""
    if not (isinstance(inside[0], str) and _NAME_AND_COLON.match(inside[0])):
        return None
    target = reference("".join(piece for piece in inside if isinstance(piece, str)))
    return target.name if target else None


def odd_default(text: str) -> str | None:
    """The first `$(name:default)` that stays as text because of a character in its default."""
    found = _ODD_DEFAULT.search(text)
    return found[0] if found else None


def with_earlier_value(name: str, text: str, earlier: str) -> str:
    """A new definition of `name`, in which its own name stands for the text that it had."""

    pieces: list[str] = []
    end = 0
    for found in _PLAIN_REFERENCE.finditer(text):
        if found.start() >= end and found[1].lower() == name.lower():
            pieces += [text[end : found.start()], earlier or found[2] or ""]
            end = found.end(3)
    if len(text) + len(earlier) * len(pieces) // 2 > limits.MACRO_CHARACTERS:
        raise too_long()
    return "".join([*pieces, text[end:]])


def too_deep() -> RunawayExpansion:
    return RunawayExpansion(
        f"macros are nested more than {limits.MACRO_DEPTH} deep", "Define them in fewer steps."
    )


def too_long() -> RunawayExpansion:
    message = (
        f"macros expand without end: past {limits.MACRO_CHARACTERS:,} characters "
        f"or {limits.MACRO_STEPS:,} references"
    )
    return RunawayExpansion(message, "Look for macros that each repeat the one before.")
