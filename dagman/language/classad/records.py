"""Files of records, `[ name = value; ... ]` one after another, as Stork reads them."""

from collections.abc import Iterator
from typing import NamedTuple

from dagman.language.classad.lexer import ClassAdSyntaxError, Token, tokenize
from dagman.language.classad.parser import attribute_name, parse
from dagman.language.classad.tree import Expr

_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Field(NamedTuple):
    name: str
    offset: int  # of the name
    text: str  # the value as it was written
    expr: Expr | None  # None if that is no expression, as with an unquoted 100 MB


class RecordValue(NamedTuple):
    offset: int
    fields: dict[str, Field]  # by lower-case name; of two with one name, the later


def parse_records(text: str) -> Iterator[RecordValue]:
    tokens = tokenize(text)
    while (opening := next(tokens)).kind != "end":
        if opening.text != "[":
            raise opening.unexpected('"[" to begin a record')
        yield RecordValue(opening.offset, _fields(text, tokens, opening))


def _fields(text: str, tokens: Iterator[Token], opening: Token) -> dict[str, Field]:
    fields = {}
    last = opening
    while last.text != "]":
        last = first = next(tokens)
        if first.kind == "end":
            raise ClassAdSyntaxError('this record is never closed with "]"', opening.offset)
        if first.text in (";", "]"):
            continue
        name = attribute_name(first)
        if (equals := next(tokens)).text != "=":
            raise equals.unexpected('"=" after the name')
        value, last = _value(text, tokens)
        fields[name.lower()] = Field(name, first.offset, value, _expression(value))
    return fields


def _value(text: str, tokens: Iterator[Token]) -> tuple[str, Token]:
    """The source of one value, and the token that ends it."""
    token = next(tokens)
    start = end = token.offset
    awaited: list[str] = []
    while token.kind != "end" and (awaited or token.text not in (";", "]")):
        if token.text == "=" and not awaited:
            raise ClassAdSyntaxError('expected ";" between this value and the next name', start)
        if token.text == ":" and text.startswith("://", token.offset):  # the rest would be a comment
            raise ClassAdSyntaxError("a URL must stand in double quotes", start)
        if token.text in _CLOSING:
            awaited.append(_CLOSING[token.text])
        elif awaited and token.text in _CLOSING.values() and token.text != (wanted := awaited.pop()):
            raise token.unexpected(f'"{wanted}"')
        end = token.offset + len(token.text)
        token = next(tokens)
    if start == end:
        raise token.unexpected("a value")
    return text[start:end], token


def _expression(text: str) -> Expr | None:
    try:
        return parse(text)
    except ClassAdSyntaxError:
        return None
