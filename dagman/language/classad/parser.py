"""Tokens to an expression."""

from functools import lru_cache

from dagman.language.classad import tree
from dagman.language.classad.lexer import ClassAdSyntaxError, Token, tokenize, unquoted
from dagman.language.classad.tree import Expr
from dagman.language.classad.values import ERROR, MAX_LENGTH, SMALLEST_INTEGER, UNDEFINED, Scalar

MAX_NESTING = 150
KEYWORDS: dict[str, Scalar] = {"true": True, "false": False, "undefined": UNDEFINED, "error": ERROR}
WORD_OPERATORS = {"is": "=?=", "isnt": "=!="}

_LOOSEST_FIRST = (
    "||",
    "&&",
    "|",
    "^",
    "&",
    "== != =?= =!= is isnt",
    "< <= > >=",
    "<< >> >>>",
    "+ -",
    "* / %",
)
_PRECEDENCE = {operator: level for level, row in enumerate(_LOOSEST_FIRST) for operator in row.split()}
_MEANT = {"=": "==", "and": "&&", "or": "||"}
_TOO_DEEP = f"the expression is nested more than {MAX_NESTING} levels deep"
_SHORT_TEXT = 1000


def parse(text: str, *, submit_strings: bool = False) -> Expr:
    """Read one expression. With `submit_strings`, a backslash is ordinary unless a quote follows it."""
    return (_parse_short if len(text) <= _SHORT_TEXT else _parse_long)(text, submit_strings)


def _parse(text: str, submit_strings: bool) -> Expr:
    if len(text) > MAX_LENGTH:
        raise ClassAdSyntaxError(f"the expression is longer than {MAX_LENGTH:,} characters", 0)
    parser = _Parser(text, submit_strings)
    try:
        return parser.whole()
    except RecursionError:  # the caller had little stack left
        raise ClassAdSyntaxError("the expression is nested too deeply", parser.token.offset) from None


# Two caches, so that long texts cannot fill the memory.
_parse_short = lru_cache(maxsize=2048)(_parse)
_parse_long = lru_cache(maxsize=16)(_parse)


def attribute_name(token: Token) -> str:
    if token.kind == "quoted_name" and len(token.text) > len("''"):
        return unquoted(token)
    if token.kind != "name" or token.text.lower() in (*KEYWORDS, *WORD_OPERATORS):
        raise token.unexpected("the name of an attribute")
    return token.text


class _Parser:
    def __init__(self, text: str, submit_strings: bool) -> None:
        self.submit_strings = submit_strings
        self.tokens = tokenize(text, submit_strings)
        self.token = next(self.tokens)
        self.depth = 0

    def whole(self) -> Expr:
        expr = self.expression()
        if self.token.kind != "end":
            raise self.unexpected("an operator")
        return expr

    def expression(self) -> Expr:
        arms = []
        last = self.binary(0)
        while self.accept("?"):
            self.descend()
            result = self.expression()
            self.depth -= 1
            self.expect(":")
            arms.append((last, result))
            last = self.binary(0)
        return tree.Conditional(arms, last) if arms else last

    def binary(self, loosest: int) -> Expr:
        self.descend()
        left = self.operand()
        while (level := self.precedence()) >= loosest:
            rest = []
            while self.precedence() == level:
                operator = self.advance().text.lower()
                rest.append((WORD_OPERATORS.get(operator, operator), self.binary(level + 1)))
            left = tree.Chain(left, rest)
        self.depth -= 1
        return left

    def operand(self) -> Expr:
        """Prefixes, then values joined by ?:, which binds tighter than any other operator."""
        depth = self.depth
        prefixes = []
        while self.token.text in ("-", "+", "!", "~"):
            self.descend()
            prefixes.append(self.advance().text)
        if prefixes[-1:] == ["-"] and self.token.kind == "number":
            expr: Expr = tree.Constant(_number(prefixes.pop() + self.advance().text))
        else:
            expr = self.primary()
        expr = self.suffixed(expr)
        fallbacks = []
        while self.accept("?:"):
            signed = self.token.text in ("-", "+", "!", "~")
            fallbacks.append(("?:", self.operand() if signed else self.suffixed(self.primary())))
        if fallbacks:
            expr = tree.Chain(expr, fallbacks)
        for prefix in reversed(prefixes):
            expr = tree.Unary(prefix, expr)
        self.depth = depth
        return expr

    def suffixed(self, expr: Expr) -> Expr:
        depth = self.depth
        while self.token.text in (".", "["):
            self.descend()
            if self.advance().text == ".":
                expr = tree.Select(expr, attribute_name(self.advance()))
            else:
                expr = tree.Subscript(expr, self.expression())
                self.expect("]")
        self.depth = depth
        return expr

    def primary(self) -> Expr:
        token = self.advance()
        if token.kind == "number":
            return tree.Constant(_number(token.text))
        if token.kind == "string":
            pieces = [token]
            while self.token.kind == "string":
                pieces.append(self.advance())
            return tree.Constant("".join(unquoted(piece, self.submit_strings) for piece in pieces))
        if token.text.lower() in KEYWORDS:
            return tree.Constant(KEYWORDS[token.text.lower()])
        if token.kind in ("name", "quoted_name"):
            name = attribute_name(token)
            return tree.FunctionCall(name, self.items(")")) if self.accept("(") else tree.Name(name)
        if token.text == "(":
            inner = self.expression()
            self.expect(")")
            return tree.Parentheses(inner)
        if token.text == "{":
            return tree.ListOf(self.items("}"))
        if token.text == "[":
            return self.record()
        if token.text == ".":
            return tree.Select(tree.Name("toplevel"), attribute_name(self.advance()))
        raise token.unexpected("a value")

    def items(self, closing: str) -> list[Expr]:
        if self.accept(closing):
            return []
        items = [self.expression()]
        while self.accept(","):
            items.append(self.expression())
        self.expect(closing)
        return items

    def record(self) -> Expr:
        entries = {}
        while not self.accept("]"):
            if self.accept(";"):
                continue
            name = attribute_name(self.advance())
            self.expect("=")
            entries[name.lower()] = (name, self.expression())
            if self.token.text not in (";", "]"):
                raise self.unexpected('";" or "]"')
        return tree.RecordOf(entries)

    def precedence(self) -> int:
        return _PRECEDENCE.get(self.token.text.lower(), -1)

    def descend(self) -> None:
        if self.depth > MAX_NESTING:
            raise ClassAdSyntaxError(_TOO_DEEP, self.token.offset)
        self.depth += 1

    def advance(self) -> Token:
        token, self.token = self.token, next(self.tokens)
        return token

    def accept(self, symbol: str) -> bool:
        found = self.token.text == symbol
        if found:
            self.advance()
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.unexpected(f'"{symbol}"')

    def unexpected(self, wanted: str) -> ClassAdSyntaxError:
        meant = _MEANT.get(self.token.text.lower())
        return self.token.unexpected(f'an operator such as "{meant}"' if meant else wanted)


def _number(text: str) -> int | float:
    """HTCondor reads an integer that is hexadecimal, or too large, as 0."""
    digits = text.removeprefix("-")
    if not digits.isdigit():
        return 0 if "x" in text.lower() else float(text)
    magnitude = int(digits.lstrip("0")[: len(str(SMALLEST_INTEGER))] or 0)
    number = magnitude if digits == text else -magnitude
    return number if SMALLEST_INTEGER <= number < -SMALLEST_INTEGER else 0
