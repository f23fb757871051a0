"""The user's own modules that a Python script imports, found without running anything."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

_LARGEST_SCRIPT = 4 << 20
_Import = tuple[int, str]  # the number of leading dots, and the name after them


def own_modules(
    scripts: Iterable[str], modules: Iterable[str], code: Iterable[str], roots: Sequence[str]
) -> Iterator[str]:
    """The files of all that these import, in turn. A module is the user's own if it lies beside its script or in
    one of the `roots`: the working folder and PYTHONPATH."""
    scripts = list(scripts)
    roots = [
        root for root in (*map(os.path.dirname, map(os.path.realpath, scripts)), *roots) if _is_own(root)
    ]
    unseen = [(each, "") for text in code for each in _imports_in(text)]
    unseen += [((0, f"{name}.__main__"), "") for name in modules]
    unseen += [(each, script) for script in scripts for each in _imports_of(script)]
    seen, tried = set(scripts), set()
    while unseen:
        (dots, name), importer = unseen.pop()
        homes = (os.path.normpath(os.path.join(importer, *[".."] * dots)),) if dots else tuple(roots)
        if (homes, name) not in tried:
            tried.add((homes, name))
            for path in _files_of(name, homes):
                if path not in seen:
                    seen.add(path)
                    unseen += [(each, path) for each in _imports_of(path)]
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


def _imports_of(path: str) -> Sequence[_Import]:
    try:
        found = os.stat(path)
        return (
            _read_imports(path, (found.st_size, found.st_ctime_ns)) if found.st_size < _LARGEST_SCRIPT else ()
        )
    except OSError:
        return ()


@lru_cache(maxsize=1024)
def _read_imports(path: str, _version: object) -> Sequence[_Import]:
    with open(path, "rb") as file:
        return _imports_in(file.read())


def _imports_in(code: str | bytes) -> Sequence[_Import]:
    import ast
    import warnings

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):  # the job will say so
        return ()
    found: list[_Import] = []
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import):
            found += [(0, each.name) for each in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            package = f"{statement.module}." if statement.module else ""
            found += [(statement.level, package + each.name) for each in statement.names]
    return found
