"""The user's own modules that a Python script imports, found without running anything."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import ast

_LARGEST_SCRIPT = 4 << 20
_IMPORTERS = ("import_module", "__import__")
_Import = tuple[int, str]  # the number of leading dots, and the name after them


class _ParsedSource(NamedTuple):
    imports: Sequence[_Import] = ()
    paths: Sequence[str] = ()  # that it may add to sys.path


def own_modules(
    scripts: Iterable[str], modules: Iterable[str], code: Iterable[str], roots: Sequence[str]
) -> Iterator[str]:
    """The files of all that these import, in turn. A module is the user's own if it lies beside its script or in
    one of the `roots`: the working folder and PYTHONPATH, or one that a script adds to `sys.path`."""
    scripts = list(scripts)
    homes = [os.path.dirname(os.path.realpath(script)) for script in scripts]
    added = [
        os.path.normpath(os.path.join(start, path))
        for script, home in zip(scripts, homes, strict=True)
        for path in _source_of(script).paths
        for start in (home, *roots)
    ]
    roots = [root for root in dict.fromkeys((*homes, *added, *roots)) if _is_own(root)]
    unseen = [(each, "") for text in code for each in _parsed(text).imports]
    unseen += [((0, f"{name}.__main__"), "") for name in modules]
    unseen += [(each, script) for script in scripts for each in _source_of(script).imports]
    seen, tried = set(scripts), set()
    while unseen:
        (dots, name), importer = unseen.pop()
        places = (os.path.normpath(os.path.join(importer, *[".."] * dots)),) if dots else tuple(roots)
        if (places, name) not in tried:
            tried.add((places, name))
            for path in _files_of(name, places):
                if path not in seen:
                    seen.add(path)
                    unseen += [(each, path) for each in _source_of(path).imports]
                    yield path


def is_python_script(path: str, version: object) -> bool:
    return path.endswith(".py") or _begins_as_python(path, version)


@lru_cache(maxsize=1024)
def _begins_as_python(path: str, _version: object) -> bool:
    try:
        with open(path, "rb") as file:
            line = file.readline(200)
    except OSError:
        return False
    return line.startswith(b"#!") and b"python" in line


def _is_own(root: str) -> bool:
    return "/site-packages" not in root and "/dist-packages" not in root


def _files_of(name: str, homes: Iterable[str]) -> list[str]:
    """Those that importing it runs: each package's on the way, and its own."""
    for home in homes:
        files, path = [], home
        for part in name.split("."):
            if part == "*" and name.index("*") > 1 and os.path.isdir(path):
                files += sorted(f"{path}/{each}" for each in os.listdir(path) if each.endswith(".py"))
                break
            path = os.path.join(path, part)
            if os.path.isfile(package := f"{path}/__init__.py"):
                files.append(package)
            elif os.path.isfile(f"{path}.py"):
                return [*files, f"{path}.py"]
            elif not os.path.isdir(path):
                break
        if files:
            return files
    return []


def _source_of(path: str) -> _ParsedSource:
    try:
        found = os.stat(path)
        return (
            _read(path, (found.st_size, found.st_ctime_ns))
            if found.st_size < _LARGEST_SCRIPT
            else _ParsedSource()
        )
    except OSError:
        return _ParsedSource()


@lru_cache(maxsize=1024)
def _read(path: str, _version: object) -> _ParsedSource:
    with open(path, "rb") as file:
        return _parsed(file.read())


def _parsed(code: str | bytes) -> _ParsedSource:
    import ast
    import warnings

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):  # the job will say so
        return _ParsedSource()
    found: list[_Import] = []
    paths: list[str] = []
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import):
            found += [(0, each.name) for each in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            package = f"{statement.module}." if statement.module else ""
            found += [(statement.level, package + each.name.rstrip("*")) for each in statement.names]
        elif (
            isinstance(statement, ast.Call)
            and isinstance(method := statement.func, ast.Attribute)
            and method.attr in ("append", "insert")
            and ast.unparse(method.value) == "sys.path"
        ):
            paths += _folders_meant_by(statement)
        elif isinstance(statement, ast.Call) and ast.unparse(statement.func).endswith(_IMPORTERS):
            found += [(0, name) for name in _module_meant_by(statement)]
    return _ParsedSource(found, paths)


def _module_meant_by(call: "ast.Call") -> list[str]:
    """Of `import_module("a")`, or `a.*` for a name that is put together as in `f"a.{name}"`."""
    import ast

    first = call.args[0] if call.args else None
    start = first.values[0] if isinstance(first, ast.JoinedStr) and first.values else first
    start = start.left if isinstance(start, ast.BinOp) else start
    if not (isinstance(start, ast.Constant) and isinstance(start.value, str)):
        return []
    return [start.value if start is first else f"{start.value.rpartition('.')[0]}.*"]


def _folders_meant_by(call: "ast.Call") -> list[str]:
    """Guesses, since it may be computed: its texts joined, from the script's folder or one of the two above."""
    import ast

    texts = [
        each for each in ast.walk(call) if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    texts.sort(key=lambda text: (text.lineno, text.col_offset))
    path = "/".join(str(text.value) for text in texts) or "."
    if call.args and isinstance(call.args[-1], ast.Constant):
        return [path]
    return [path, *(f"{up}/{path}" for up in (".", "..", "../.."))]
