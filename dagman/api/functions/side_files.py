"""The files that code finds beside its own, as in `Path(__file__).parent / "table.csv"`."""

import ast
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FunctionType

from dagman.api.functions.modules import Source, is_installed_file

_JOINING = ("Path", "PurePath", "str", "abspath", "realpath", "normpath", "join")


def side_files(
    functions: Sequence[FunctionType], texts: Mapping[str, str], modules: Mapping[str, Source]
) -> Iterator[str]:
    """Those that the functions spell out. A module in which no function is known is read as a whole."""
    for code in (each.__code__ for each in functions):
        if "__file__" in (text := texts[code.co_filename]) and not is_installed_file(code.co_filename):
            yield from _of_function(code, code.co_filename, text)
    for each in modules.values():
        if each.origin and each.origin not in texts and each.text and b"__file__" in each.text:
            yield from (path for _, path in _paths_in(each.origin, each.text))


@lru_cache(maxsize=4096)
def _of_function(code: CodeType, file: str, text: str) -> list[str]:
    last = max(line or 0 for _, line, _, _ in code.co_positions())
    return [
        path
        for part, path in _paths_in(file, text)
        if code.co_firstlineno <= part.lineno <= last
        and not (isinstance(part, ast.Name) and part.id in code.co_varnames)
    ]


@lru_cache(maxsize=256)
def _paths_in(file: str, text: str | bytes) -> list[tuple[ast.expr, str]]:
    """Each with the expression that gives it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parts = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # the job that imports it will say so
        return []
    names = {"__file__": (file := os.path.abspath(file))}
    for part in parts:
        match part:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if path := _path_of(value, names):
                    names[name] = path
    found = ((part, _path_of(part, names)) for part in parts if isinstance(part, ast.expr))
    return [
        (part, os.path.normpath(path)) for part, path in found if path and not _is_at_or_above(path, file)
    ]


def _is_at_or_above(path: str, file: str) -> bool:
    return f"{file}/".startswith(os.path.join(os.path.normpath(path), ""))


def _path_of(expression: ast.expr, names: Mapping[str, str]) -> str | None:
    """None unless it is made of `__file__` and constant texts."""
    steps: Sequence[ast.expr]
    match expression:
        case ast.Name(name):
            return names.get(name)
        case ast.Attribute(start, "parent") | ast.Call(
            ast.Attribute(_, "dirname") | ast.Name("dirname"), [start]
        ):
            steps = [ast.Constant("..")]
        case ast.Subscript(ast.Attribute(start, "parents"), ast.Constant(int(level))) if level < 100:
            steps = [ast.Constant("..")] * (level + 1)
        case ast.BinOp(start, ast.Div(), step):
            steps = [step]
        case ast.BinOp(start, ast.Add(), ast.Constant(str(rest))) if rest.startswith("/"):
            steps = [ast.Constant(rest[1:])]
        case ast.Call(ast.Attribute(start, "with_name"), [step]):
            steps = [ast.Constant(".."), step]
        case ast.Call(ast.Attribute(start, "resolve" | "absolute" | "joinpath"), arguments):
            steps = arguments
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [start, *arguments]) if name in _JOINING:
            steps = arguments
        case _:
            return None
    texts = [each.value for each in steps if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    path = _path_of(start, names) if len(texts) == len(steps) else None
    return path and os.path.join(path, *texts)
