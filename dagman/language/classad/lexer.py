"""ClassAd text as tokens."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dagman.common.problems import DagmanError, printable
from dagman.language.classad.values import from_bytes, to_bytes

_STRING = r'"(?>(?:[^"\\]++|\\.)*)"'
# In a submit file \" is a quote, except at the very end, so that "C:\dir\" is whole.
_SUBMIT_STRING = r'"(?>(?:[^"\\]++|\\"(?!\s*+\Z)|\\)*)"'
_TOKEN = r"""(?>(?:\s++|//[^\n]*+|/\*.*?\*/)*)(?:
    (?P<name>[A-Za-z_]\w*+)
  | (?P<number>0[xX][0-9a-fA-F]++|(?:\d*+\.)?\d++(?:[eE][-+]?\d++)?)
  | (?P<string>%s)
  | (?P<quoted_name>'(?>(?:[^'\\]++|\\.)*)')
  | (?P<unclosed>["']|/\*)
  | (?P<symbol>=[?!]=|>>>|<<|>>|[<>=!]=|&&|\|\||\?\s*+:|.)
  | (?P<end>\Z))"""
_ESCAPED = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}
_SHOWN_LENGTH = 40


class ClassAdSyntaxError(DagmanError):
    """Text that is not ClassAd syntax. `offset` counts characters from its start."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message, offset)
        self.message, self.offset = message, offset

    def __str__(self) -> str:
        return self.message


class Token(NamedTuple):
    kind: str  # a group of _TOKEN
    text: str
    offset: int

    def unexpected(self, wanted: str) -> ClassAdSyntaxError:
        found = "the end" if self.kind == "end" else f'"{printable(self.text[:_SHOWN_LENGTH])}"'
        if self.kind == "symbol" and not self.text.isascii():  # such as a no-break space or a curly quote
            found += f" (U+{ord(self.text):04X})"
        return ClassAdSyntaxError(f"expected {wanted}, but found {found}", self.offset)


def tokenize(text: str, submit_strings: bool = False) -> Iterator[Token]:
    """The tokens of `text`, and then tokens of the kind "end" for ever."""
    match = _token_pattern(submit_strings).match
    position = 0
    while found := match(text, position):
        kind = str(found.lastgroup)
        offset, position = found.span(kind)
        if kind == "unclosed":
            what = "comment" if found[kind] == "/*" else "quote"
            raise ClassAdSyntaxError(f"this {what} is never closed", offset)
        spelled = found[kind]
        yield Token(kind, "?:" if spelled[:1] == "?" and len(spelled) > 1 else spelled, offset)


def unquoted(token: Token, submit_strings: bool = False) -> str:
    """The text that a string or a quoted name stands for."""
    body = token.text[1:-1]
    if submit_strings:
        body = body.replace('\\"', '"')
    elif "\\" in body:
        body = from_bytes(re.sub(rb"(?s)\\(?:([0-3][0-7]{0,2}|[4-7][0-7]?)|(.))", _unescaped, to_bytes(body)))
    if "\0" in body:
        raise ClassAdSyntaxError("a string cannot hold a NUL character", token.offset)
    return body


def _unescaped(escape: re.Match[bytes]) -> bytes:
    octal, character = escape.groups()
    return bytes([int(octal, 8)]) if octal else _ESCAPED.get(character, character)


@cache
def _token_pattern(submit_strings: bool) -> re.Pattern[str]:
    string = _SUBMIT_STRING if submit_strings else _STRING
    return re.compile(_TOKEN % string, re.VERBOSE | re.DOTALL | re.ASCII)
