"""Finding what the script has changed in its own modules, such as `settings.THRESHOLD = 5`.

A job imports those modules afresh, and is then given the attributes that differ from a fresh import's. The others
stay the job's own, which matters for a lock, a path beside `__file__` or an unseeded generator.

Most attributes can be compared with the module's source. For the others, a second interpreter imports it once.
"""

import ast
import linecache
import logging
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import EnumType
from functools import lru_cache
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from dagman.api.functions.fingerprint import SCALARS, Fingerprinter, is_found_by_name
from dagman.api.functions.modules import Source, has_drifted, is_installed, source_of, with_imports
from dagman.api.functions.script_state import texts_of_script

_PROBE_VARIABLE = "_DAGMAN_FRESH_IMPORT"
_PROBE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import probe; probe()"
_PROBE_SECONDS = 600

Key = tuple[str, str, str]  # the module, the qualified name of a class or function in it or "", the attribute

_were_changed: set[Key] = set()


class Attribute(NamedTuple):
    """Of a module of the user's, or of a class or function that a job would find in one."""

    owner: Any
    name: str

    @property
    def key(self) -> Key:
        if isinstance(self.owner, ModuleType):
            return self.owner.__name__, "", self.name
        return self.owner.__module__, self.owner.__qualname__, self.name

    @property
    def value(self) -> Any:
        if self.name in ("__defaults__", "__kwdefaults__"):
            return getattr(self.owner, self.name)
        return vars(self.owner)[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling it sets it."""
        return setattr, (self.owner, self.name, self.value)


def changed_attributes(fingerprinter: Fingerprinter) -> list[Attribute]:
    """Of those that the digested values use. Their values are digested too, as they may lead to further ones."""
    changed: list[Attribute] = []
    seen: set[Key] = set()
    while _PROBE_VARIABLE not in os.environ:
        used = {
            each.key: each for owner, name in fingerprinter.attributes for each in _attributes(owner, name)
        }
        doubtful = [each for key, each in used.items() if key not in seen and not _is_as_written(each)]
        seen.update(used)
        found = [each for each in doubtful if _has_changed(each)]
        if not found:
            break
        for each in found:
            fingerprinter.digest(each.value)
        changed += found
    _were_changed.update(each.key for each in changed)
    return sorted(changed, key=lambda each: each.key)


def _attributes(owner: Any, only: str | None = None) -> Iterator[Attribute]:
    """Without `only`, all that it has, and all of the classes and functions that are defined in it."""
    if only:
        yield Attribute(owner, only)
    elif isinstance(owner, FunctionType):
        names = [name for name in ("__defaults__", "__kwdefaults__") if getattr(owner, name)]
        names += [name for name, value in vars(owner).items() if type(value) in SCALARS]
        yield from (Attribute(owner, name) for name in names)
    elif not isinstance(owner, EnumType):
        module, prefix, _ = Attribute(owner, "").key
        for name, value in list(vars(owner).items()):
            if not (name.startswith("__") or name == "_abc_impl"):
                yield Attribute(owner, name)
            qualified = f"{prefix}.{name}" if prefix else name
            if isinstance(value, type | FunctionType) and Attribute(value, "").key == (module, qualified, ""):
                yield from _attributes(value)


def _is_as_written(attribute: Attribute) -> bool:
    """True if the module's source shows that an import gives this value. False if it does not tell."""
    module, qualified, name = attribute.key
    source, value = source_of(module), attribute.value
    if source is None or source.text is None or name == "__file__":
        return True
    if isinstance(value, logging.Logger) or getattr(value, "__name__", None) == f"{module}.{name}":
        return True  # a logger is found by its name, and a package has its modules as attributes
    match _bindings(source).get((qualified, name)):
        case None:  # what a dataclass or a named tuple makes for itself
            is_class = isinstance(attribute.owner, type)
            is_generated = name.startswith("_") or hasattr(value, "__get__")
            return is_class and is_generated and getattr(value, "__module__", None) != "__main__"
        case ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]):
            is_own = type(value) is FunctionType and value.__code__.co_filename == source.origin
            return is_own and value.__code__.co_name == name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            inner = getattr(value, "fget", None) or getattr(value, "func", None) or value
            return (getattr(inner, "__module__", None), getattr(inner, "__name__", None)) == (module, name)
        case (str(imported), None):
            return value is sys.modules.get(imported)
        case (str(imported), str(member)):
            home = sys.modules.get(imported)
            is_code = is_installed(imported) or isinstance(value, type | FunctionType | ModuleType)
            is_original = is_installed(imported) or getattr(value, "__module__", imported) == imported
            return is_code and is_original and value is getattr(home, member, None)
        case ast.expr() as expression:
            with suppress(ValueError, TypeError):  # it is no literal
                return _digest(ast.literal_eval(expression)) == _digest(value)
    return False


@lru_cache(maxsize=1024)
def _bindings(source: Source) -> dict[tuple[str, str], Any]:
    """What the plain statements of a module bind each name to last. The keys are as the end of a `Key`."""
    found: dict[tuple[str, str], Any] = {}
    package = source.name if source.folders is not None else source.name.rpartition(".")[0]

    def read(statements: list[ast.stmt], owner: str) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    found[owner, name] = value
                case ast.Import(names):
                    for each in names:
                        top = each.name.partition(".")[0]
                        found[owner, each.asname or top] = each.name if each.asname else top, None
                case ast.ImportFrom(module, names, level):
                    base = package.rsplit(".", level - 1)[0] if level else ""
                    imported = ".".join(filter(None, (base, module)))
                    found.update({(owner, each.asname or each.name): (imported, each.name) for each in names})
                case ast.ClassDef(name):
                    found[owner, name] = statement
                    read(statement.body, f"{owner}.{name}".lstrip("."))
                case ast.FunctionDef(name, arguments) | ast.AsyncFunctionDef(name, arguments):
                    found[owner, name], inner = statement, f"{owner}.{name}".lstrip(".")
                    found[inner, "__defaults__"] = ast.Tuple(arguments.defaults)
                    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
                    named = {ast.Constant(each.arg): default for each, default in pairs if default}
                    found[inner, "__kwdefaults__"] = ast.Dict(list(named), list(named.values()))

    with suppress(SyntaxError, ValueError):  # the job that imports it will say so
        read(ast.parse(source.text or b"").body, "")
    return found


def _has_changed(attribute: Attribute) -> bool:
    key, module = attribute.key, attribute.key[0]
    sources = with_imports([module])
    if any(map(has_drifted, sources.values())):  # this process holds old values, and jobs run what is on disk
        return key in _were_changed or _script_assigns(attribute)
    version = tuple(each.digest for each in sources.values())
    fresh = _fresh_import(module, version, 1)
    if fresh is None:
        return _script_assigns(attribute)
    if fresh.get(key) == _digest(attribute.value):
        return False
    if fresh.get(key) == _digest(None) and not _can_be_sent(attribute.value):
        return _script_assigns(attribute)  # else it is a connection or the like that is made at its first use
    is_constant = isinstance(_bindings(sources[module]).get(key[1:]), ast.Constant)
    if is_constant or (_fresh_import(module, version, 2) or {}).get(key) == fresh.get(key):
        return True
    return _script_assigns(attribute)  # each import gives another value, such as the time


def _script_assigns(attribute: Attribute) -> bool:
    """A guess from the text of the script or of the notebook's cells, where no comparison can tell."""
    name = attribute.name
    setters = [
        each.__name__
        for each in vars(attribute.owner).values()
        if type(each) is FunctionType and re.search(rf"\bglobal\b.*\b{name}\b", _text_of(each))
    ]
    pattern = re.compile(
        "|".join([rf"\.{name}\s*=(?!=)", rf"\.{name}\.seed\(", *(rf"\b{each}\(" for each in setters)])
    )
    return any(map(pattern.search, texts_of_script()))


def _text_of(function: FunctionType) -> str:
    code = function.__code__
    last = max(line or 0 for _, _, line in code.co_lines())
    return "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last])


def _can_be_sent(value: object) -> bool:
    import cloudpickle

    try:
        cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError):
        return False
    return True


class _ByNameFingerprinter(Fingerprinter):
    """Code that a job would import counts by its name. What was changed inside it are attributes of their own."""

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if (
            isinstance(value, type | FunctionType)
            and value.__module__ != "__main__"
            and is_found_by_name(value)
        ):
            wrapper = getattr(value, "__code__", None) if hasattr(value, "__wrapped__") else None
            return value.__module__, value.__qualname__, wrapper
        return super()._parts(value)


def _digest(value: object) -> bytes:
    return _ByNameFingerprinter().digest(value)


@lru_cache(maxsize=256)
def _fresh_import(module: str, _version: object, _try: int) -> dict[Key, bytes] | None:
    """The digests of its attributes in another interpreter. None if it cannot be imported there."""
    import subprocess

    try:
        done = subprocess.run(
            [sys.executable, "-B", "-c", _PROBE, *sys.path],
            env=os.environ | {_PROBE_VARIABLE: module},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return pickle.loads(done.stdout) if done.stdout and not done.returncode else None


def probe() -> None:
    """The other interpreter's side of `_fresh_import`."""
    answer = os.dup(1)
    os.dup2(2, 1)
    del sys.argv[1:]
    digests = {}
    for each in _attributes(import_module(os.environ[_PROBE_VARIABLE])):
        with suppress(Exception):  # then the script cannot digest it either, and says so if it is used
            digests[each.key] = _digest(each.value)
    with open(answer, "wb") as file:
        pickle.dump(digests, file)
    os._exit(0)  # the module may have started a thread
