"""Telling the user's own modules from installed ones, and taking their source along."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import BuiltinMethodType, MethodType, ModuleType
from typing import NamedTuple

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_first_seen: dict[str, tuple[ModuleSpec, bytes]] = {}


class Source(NamedTuple):
    """A module as it is on disk."""

    name: str
    origin: str | None
    folders: tuple[str, ...] | None  # of a package
    text: bytes | None  # None for compiled code
    digest: bytes  # blind to comments and layout
    imports: tuple[str, ...]
    imports_at_once: tuple[str, ...] = ()  # those that are made whenever it is imported


def is_installed(name: str | None) -> bool:
    """Whether a module belongs to Python or to a library. Code in these is known by its name alone."""
    if name is None or name == "__main__":
        return False
    spec = _spec_of(name) if name in sys.modules else None
    if spec is None:
        return name.partition(".")[0] in sys.stdlib_module_names
    return _is_installed(spec)


def home_of_method(value: object) -> ModuleType | None:
    """The library that offers this method as a function. `random.gauss` is one: sending its object along would
    give every job the same numbers."""
    if isinstance(value, MethodType | BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
        home = sys.modules.get(name := type(value.__self__).__module__)
        if getattr(home, value.__name__, None) is value and is_installed(name):
            return home
    return None


def _is_installed(spec: ModuleSpec) -> bool:
    path = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    if path is None or spec.name.partition(".")[0] in ("dagman", "stork"):
        return True
    return is_installed_file(path)


def is_installed_file(path: str) -> bool:
    if path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path:
        return True
    return f"{path}/".startswith(_compiled_libraries(tuple(sys.path)))


@lru_cache(maxsize=1)
def _compiled_libraries(_sys_path: object) -> tuple[str, ...]:
    """The packages with compiled code that `pip install --target` has put among the user's folders.
    They cannot travel as source. Each path ends with a slash."""
    found: set[str] = set()
    for folder in search_path():
        for wheel in Path(folder).glob("*.dist-info/WHEEL"):
            with suppress(OSError):
                if b"root-is-purelib: false" in wheel.read_bytes().lower():
                    files = os.fsdecode(wheel.with_name("RECORD").read_bytes()).splitlines()
                    found.update(f"{folder}/{each.partition(',')[0].partition('/')[0]}/" for each in files)
    return tuple(found)


def _spec_of(name: str) -> ModuleSpec | None:
    """Found without running anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package = name.rpartition(".")[0]
    if not package:
        return find_spec(name)
    outer = _spec_of(package)
    if not (outer and outer.submodule_search_locations) or _is_installed(outer):
        return None
    homes = list(outer.submodule_search_locations)
    try:
        return PathFinder.find_spec(name, homes)
    except (KeyError, ModuleNotFoundError):  # a folder without __init__.py, in a package that is not imported
        spec = ModuleSpec(name, None)
        folders = (os.path.join(home, name.rpartition(".")[2]) for home in homes)
        spec.submodule_search_locations = list(filter(os.path.isdir, folders))
        return spec


def source_of_library(name: str) -> Source | None:
    """Without a digest or its imports, which take time to find."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if not (spec and os.path.isfile(spec.origin)):
        return None
    folders = spec.submodule_search_locations
    with open(spec.origin, "rb") as file:
        return Source(name, spec.origin, folders and tuple(folders), file.read(), b"", ())


def source_of(name: str) -> Source | None:
    """None if there is no such module, or if it is installed."""
    spec = _spec_of(name) if name != "__main__" else None
    if spec is None or _is_installed(spec):
        return None
    locations = spec.submodule_search_locations
    folders = None if locations is None else tuple(locations)
    if not (spec.has_location and spec.origin):
        return Source(name, None, folders, b"", b"", ())
    try:
        status = os.stat(spec.origin)
        return _read(name, spec.origin, folders, (status.st_size, status.st_ctime_ns))
    except OSError:  # in an archive, or deleted
        return None


@lru_cache(maxsize=1024)
def _read(name: str, origin: str, folders: tuple[str, ...] | None, _version: object) -> Source:
    with open(origin, "rb") as file:
        text = file.read()
    if not origin.endswith(".py"):
        return Source(name, origin, folders, None, sha256(text).digest(), ())
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the job that imports it will say so
        return Source(name, origin, folders, text, sha256(text).digest(), ())
    package = name if folders is not None else name.rpartition(".")[0]
    imports = tuple(dict.fromkeys(_imports(ast.walk(tree), package)))
    at_once = tuple(_imports(_unconditional(tree.body), package))
    return Source(name, origin, folders, text, sha256(ast.dump(tree).encode()).digest(), imports, at_once)


def _unconditional(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for each in statements:
        yield from _unconditional(each.body) if isinstance(each, ast.Try | ast.With) else [each]


def _imports(statements: Iterable[ast.AST], package: str) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (each.name for each in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            names = [each.name for each in statement.names]
            yield from imported_by(statement.module or "", statement.level, names, package)


def imported_by(module: str, level: int, names: Iterable[str], package: str | None) -> list[str]:
    """The modules that `from module import names` may mean."""
    try:
        module = resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [module, *(f"{module}.{name}" for name in names)]


def modules_in(package: str) -> list[str]:
    """A package of the user's, and all that is directly in it."""
    source = source_of(package)
    return (
        [package, *(f"{package}.{each.name}" for each in iter_modules(source.folders or ()))]
        if source
        else []
    )


def with_imports(names: Iterable[str]) -> dict[str, Source]:
    """Those of these modules that are the user's, with all of the user's that they import."""
    found: dict[str, Source] = {}
    unseen, seen = list(names), set()
    while unseen:
        if (name := unseen.pop()) and name not in seen:
            seen.add(name)
            unseen.append(name.rpartition(".")[0])
            if source := source_of(name):
                found[name] = source
                unseen += source.imports
    return found


def has_drifted(source: Source) -> bool:
    """Whether its file was edited while this process holds the old code, as happens in a notebook."""
    spec = getattr(sys.modules.get(source.name), "__spec__", None)
    if spec is None:
        return False
    if _first_seen.get(source.name, (None,))[0] is not spec:  # a reload makes a new one
        _first_seen[source.name] = spec, source.digest
    return _first_seen[source.name][1] != source.digest


def search_path() -> list[str]:
    """Where this process finds the user's modules."""
    folders = (os.path.join(os.path.abspath(entry), "") for entry in sys.path)
    own = (each for each in folders if os.path.isdir(each) and not each.startswith(_STANDARD_LIBRARY))
    return [each[:-1] for each in own if "/site-packages/" not in each and "/dist-packages/" not in each]
