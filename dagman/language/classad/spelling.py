"""Expressions and values as text."""

import math
import re
from collections.abc import Callable, Mapping

from dagman.language.classad import tree
from dagman.language.classad.parser import KEYWORDS, WORD_OPERATORS
from dagman.language.classad.tree import Expr
from dagman.language.classad.values import UNDEFINED, Scalar, Special

_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | str.maketrans(
    {"\\": "\\\\", "\a": "\\a", "\b": "\\b", "\f": "\\f", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\v": "\\v"}
)


def unparse(expr: Expr) -> str:
    """The canonical text, on one line, which `parse` reads back."""
    return _spell(expr, _canonical)


def unparse_for_ad_file(expr: Expr) -> str:
    """As HTCondor writes it in the file of a job's or machine's ad."""
    return _spell(expr, _in_ad_file)


def unparse_for_string(expr: Expr) -> str:
    """As the function string() gives it."""
    return _spell(expr, _in_string)


def literal(value: object) -> str:
    """The canonical text of a value. None is undefined, a tuple is a list and a mapping is a record."""
    if isinstance(value, (str, int, float)):
        return _canonical(value)
    return unparse(expression_of(value))


def expression_of(value: object) -> Expr:
    from dagman.language.classad.evaluator import Ad  # which imports this module

    if value is None:
        return tree.Constant(UNDEFINED)
    if isinstance(value, (str, int, float, Special)):
        return tree.Constant(value)
    if isinstance(value, (list, tuple)):
        return tree.ListOf([*map(expression_of, value)])
    if isinstance(value, Mapping):
        return tree.RecordOf({name.lower(): (name, expression_of(item)) for name, item in value.items()})
    if isinstance(value, Ad):
        return value.as_record()
    raise TypeError(f"a ClassAd cannot hold a {type(value).__name__}")


def string_in_ad_file(text: str) -> str:
    """Backslashes stand as they are. Line breaks do not, because they would forge an attribute."""
    return '"' + text.replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'


def _canonical(value: Scalar) -> str:
    if isinstance(value, str):
        return _quoted(value, '"')
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Special):
        return value.value
    if isinstance(value, float) and not math.isfinite(value):
        return 'real("NaN")' if math.isnan(value) else f'real("{value:F}")'
    return str(value)


def _in_ad_file(value: Scalar) -> str:
    if isinstance(value, str):
        return string_in_ad_file(value)
    if isinstance(value, float) and math.isfinite(value):
        text = f"{value:.16G}"
        return text if "." in text or "E" in text else text + ".0"
    return _canonical(value)


def _in_string(value: Scalar) -> str:
    if isinstance(value, float) and math.isfinite(value) and value:
        return f"{value:.15E}"
    return _canonical(value)


def _quoted(text: str, quote: str) -> str:
    if not text.isprintable() or "\\" in text:
        text = text.translate(_ESCAPES)
    return quote + text.replace(quote, "\\" + quote) + quote


def _name(name: str) -> str:
    plain = re.fullmatch(r"(?a)[A-Za-z_]\w*", name) and name.lower() not in (*KEYWORDS, *WORD_OPERATORS)
    return name if plain else _quoted(name, "'")


def _spell(expr: Expr, constant: Callable[[Scalar], str]) -> str:
    written = []
    pending: list[Expr | str] = [expr]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            written.append(item)
        elif isinstance(item, tree.Constant):
            written.append(constant(item.value))
        else:
            pending += reversed(_layout(item))
    return "".join(written)


def _layout(expr: Expr) -> list[Expr | str]:
    """The punctuation and the parts of one node, in order."""
    pieces: list[Expr | str] = []
    match expr:
        case tree.Name():
            pieces += [_name(expr.name)]
        case tree.Parentheses():
            pieces += ["(", expr.inner, ")"]
        case tree.Unary():
            pieces += [expr.operator, expr.operand]
        case tree.Select():
            pieces += [expr.base, ".", _name(expr.name)]
        case tree.Subscript():
            pieces += [expr.base, "[", expr.index, "]"]
        case tree.Chain():
            pieces += [expr.first]
            for operator, operand in expr.rest:
                pieces += [f" {operator} ", operand]
        case tree.Conditional():
            for condition, result in expr.arms:
                pieces += [condition, " ? ", result, " : "]
            pieces += [expr.otherwise]
        case tree.FunctionCall():
            pieces += [_name(expr.name), "(", *_with_commas(expr), ")"]
        case tree.ListOf():
            pieces += ["{ ", *_with_commas(expr), " }"]
        case tree.RecordOf():
            for name, value in expr.entries.values():
                pieces += ["; ", _name(name), " = ", value]
            pieces = ["[ ", *pieces[1:], " ]"]
    return pieces


def _with_commas(expr: Expr) -> list[Expr | str]:
    pieces: list[Expr | str] = []
    for part in expr.parts():
        pieces += [",", part]
    return pieces[1:]
