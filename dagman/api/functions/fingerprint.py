"""A digest of a function or value that changes when its meaning may have, and only then.

It covers a function's code, defaults and closure, and the globals that it uses, through all of the user's own
functions, classes and modules. Installed code counts by its name. Unlike a pickle, it is blind to line numbers,
file names, comments, the hash seed, and which equal objects happen to be the same one.
"""

import dis
import inspect
import marshal
import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, cached_property, lru_cache, reduce, singledispatch
from hashlib import sha256
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle

from dagman.api.functions.deferred import (
    FORWARD_REFERENCE,
    LAZY_IMPORT,
    TYPE_ALIAS,
    deferred_annotations,
    make_lazy_imports,
    text_of_reference,
    through_lazy_import,
    value_of_alias,
)
from dagman.api.functions.generators import may_be_generator
from dagman.api.functions.modules import (
    has_drifted,
    home_of_method,
    imported_by,
    is_installed,
    modules_in,
    source_of,
    with_imports,
)
from dagman.api.functions.script_state import maker_of_unseeded
from dagman.api.functions.segments import LARGE, SegmentStore
from dagman.api.nodes import Node

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
CACHED_FUNCTION = type(cache(len))
_WITHOUT_SHARING = 2  # the last version of marshal that does not look at the identity of objects
_MEANINGFUL_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
) | inspect.CO_ASYNC_GENERATOR
_SINGLE_DISPATCH = cast(FunctionType, singledispatch(len)).__code__
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
    | {"_value2member_map_", "__annotations_cache__", "__annotate_func__", "__static_attributes__"}
    | {"__classdictcell__"}  # in a named tuple since Python 3.14, with the number of its first line
)
_IMPORTERS = frozenset(("import_module", "__import__"))
# A module's name or its start, as in f"models.{name}".
_IS_MODULE_NAME = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:[A-Za-z_]\w*\.?)").fullmatch
_REACH_ANY_GLOBAL = ("globals", "eval", "exec")
_UNBOUND = "not bound to anything"


def digest_of_plain(value: Any) -> bytes:
    """For scalars, and lists, tuples and dicts of them."""
    return sha256(marshal.dumps(value, _WITHOUT_SHARING)).digest()


class _CodeSummary(NamedTuple):
    """What a code object does, with the code inside it."""

    digest: bytes
    globals: tuple[tuple[str, ...], ...]  # each with the attributes that are taken from it at once: a.b.c
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]


@lru_cache(maxsize=4096)
def _read(code: CodeType) -> _CodeSummary:
    steps: list[Any] = []
    chains: list[list[str]] = []
    imports: list[Any] = []
    loaded: list[Any] = []
    in_chain = follows_importer = False
    for step in dis.get_instructions(code):
        name, meaning = step.opname, step.argval
        if name == "EXTENDED_ARG":
            continue
        if step.opcode in dis.hasconst:
            meaning = code.co_consts[step.arg or 0]
            if isinstance(meaning, CodeType):
                inner = _read(meaning)
                chains += map(list, inner.globals)
                imports += inner.imports
            steps.append((name, Fingerprinter().digest(meaning)))
        elif name == "STORE_NAME" and meaning == "__firstlineno__":
            steps.pop()
        else:
            steps.append((name, step.arg))
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            chains.append([meaning])
            in_chain = True
        elif in_chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(meaning)
        else:
            in_chain = False
        if name == "IMPORT_NAME":
            imports.append((meaning, loaded[-2], loaded[-1] or ()))
        elif follows_importer and name == "LOAD_CONST" and type(meaning) is str and _IS_MODULE_NAME(meaning):
            imports.append((meaning, 0, ()))
        if name != "PUSH_NULL":
            follows_importer = step.opcode in dis.hasname and meaning in _IMPORTERS
        loaded.append(meaning)
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    shape = steps, names, counts, code.co_flags & _MEANINGFUL_FLAGS, code.co_exceptiontable
    return _CodeSummary(digest_of_plain(shape), tuple(dict.fromkeys(map(tuple, chains))), tuple(imports))


def make_lazy_imports_of(function: FunctionType) -> None:
    if LAZY_IMPORT and not is_installed(function.__globals__.get("__name__")):
        for chain in _read(function.__code__).globals:
            make_lazy_imports(function.__globals__, chain)


def references(
    function: FunctionType, attributes: list[tuple[Any, str | None]] | None = None
) -> list[object]:
    """All that a function's behaviour rests on. Those that it takes from modules are added to `attributes`."""
    make_lazy_imports_of(function)
    found: list[object] = [function.__code__, function.__defaults__]
    for mapping in (function.__kwdefaults__, function.__dict__):
        for pair in mapping.items() if mapping else ():
            found += pair
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            found.append(_UNBOUND)
    if (chains := _read(function.__code__).globals) and not is_installed(
        function.__globals__.get("__name__")
    ):
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        for first, *chain in chains:
            value = function.__globals__.get(first, _UNBOUND)
            if (
                attributes is not None
                and value is not _UNBOUND
                and getattr(home, "__dict__", None) is function.__globals__
            ):
                attributes.append((home, first))
            for attribute in chain:
                if (
                    type(value) is not ModuleType
                    or is_installed(value.__name__)
                    or attribute not in vars(value)
                ):
                    break
                if attributes is not None:
                    attributes.append((value, attribute))
                value = vars(value)[attribute]
            # __file__ does not count: a folder that has moved is the same work.
            found.append(_UNBOUND if first == "__file__" else value)
    return found


class Fingerprinter:
    """Digests values, and notes what it has met on the way."""

    def __init__(self, script: str = "__main__", store: SegmentStore | None = None) -> None:
        self._script = script  # the module whose code is sent whole, and is not imported by the job
        # By id. Holding the object keeps its id from being reused.
        self._digests: dict[int, tuple[bytes, object]] = {}
        self._depth = 0
        self._store = store  # which has hashed large values before
        self.modules: set[str] = set()  # the user's, which the job will import
        #: Of those modules, and of their classes and functions. Without a name, all of that owner's.
        self.attributes: list[tuple[Any, str | None]] = []
        self.libraries: dict[str, None] = {}  # the installed modules that unpickling the value imports
        self.imported_by_functions: dict[str, None] = {}
        self.functions: list[FunctionType] = []
        self.classes: list[type] = []
        self.paths: list[str] = []  # of the `Path` objects
        self.generators: list[object] = []  # the objects that may be random generators
        self.met_mutable = False

    def digest(self, value: object) -> bytes:
        if type(value) is LAZY_IMPORT:
            value = through_lazy_import(value)
        if type(value) is bytes and len(value) >= LARGE and self._store:
            return self._store.segment(value).digest
        if type(value) in SCALARS:
            return digest_of_plain(value)
        if known := self._digests.get(id(value)):
            return known[0]
        self._digests[id(value)] = digest_of_plain(("cycle", self._depth)), value
        self._depth += 1
        total = sha256()
        for part in self._parts(value):
            total.update(self.digest(part))
        self._depth -= 1
        self._digests[id(value)] = total.digest(), value
        return total.digest()

    def of_drifted_modules(self) -> bytes:
        """Jobs run what is on disk. Where that is no longer what was digested, all of it counts."""
        drifted = [each for each in with_imports(self.modules).values() if has_drifted(each)]
        return b"".join(sorted(each.digest for each in drifted))

    def _parts(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is tuple or kind is list:
            self.met_mutable |= kind is list
            plain = SCALARS.issuperset(map(type, value))
            return [digest_of_plain(value)] if plain else [kind.__name__, *value]
        if kind is dict:
            self.met_mutable = True
            return "dict", list(value), list(value.values())
        if isinstance(value, set | frozenset):
            self.met_mutable |= kind is not frozenset
            return kind, getattr(value, "__dict__", None), *sorted(map(self.digest, value))
        if kind is CodeType:
            return "code", _read(value).digest
        if kind is Node:
            return "node", value.name
        if isinstance(value, Enum):  # some versions of Python pickle it by its name alone
            return (
                kind,
                value.name,
                value.value,
                {key: each for key, each in vars(value).items() if key[0] != "_"},
            )
        if kind is cached_property:
            return "cached property", value.func
        if kind is TypeVar:
            return "type variable", value.__name__
        if kind is TYPE_ALIAS and not is_installed(value.__module__):
            return "type alias", value_of_alias(value)
        if kind is FORWARD_REFERENCE:
            return "forward reference", text_of_reference(value)
        if (
            kind is LAZY_IMPORT
        ):  # which has failed here, so only the text of its module tells what it leads to
            return "lazy import", *self._of_sources(sorted(self.modules))
        if isinstance(value, ModuleType):
            return self._of_module(value)
        if kind is FunctionType or isinstance(value, type):
            if is_installed(value.__module__) and is_found_by_name(value):
                self.libraries[value.__module__] = None
                return "installed", value.__module__, value.__qualname__
            if self._note_module(value.__module__) and is_found_by_name(value):
                self.attributes.append((value, None))
            return self._of_function(value) if kind is FunctionType else self._of_class(value)
        if home := home_of_method(value):
            self.libraries[home.__name__] = None
            return "installed", home.__name__, value.__name__
        if maker := maker_of_unseeded(value):
            self.met_mutable = True  # the script may yet seed it
            return "unseeded", maker
        if may_be_generator(value):
            self.generators.append(value)
        if isinstance(value, Path):
            self.paths.append(str(value))
        return self._of_object(value)

    def _note_module(self, name: str | None) -> bool:
        """Whether it is one that the job imports from the user's source."""
        if name and name not in ("__main__", self._script) and not is_installed(name):
            self.modules.add(name)
        return name in self.modules and name not in ("__main__", self._script)

    def _of_function(self, function: FunctionType) -> Iterator[object]:
        self.functions.append(function)
        if is_single_dispatch(function):  # its closure holds a cache of the types that it has met
            self.met_mutable = True
            yield from ("single dispatch", dict(vars(function)["registry"]))
            return
        yield "function"
        attributes: list[tuple[Any, str | None]] = []
        found = references(function, attributes)
        self.attributes += [pair for pair in attributes if self._note_module(pair[0].__name__)]
        yield from found
        if not is_installed(function.__globals__.get("__name__")):
            package = function.__globals__.get("__package__")
            if any(chain[0] in _REACH_ANY_GLOBAL for chain in _read(function.__code__).globals):
                yield from self._of_sources(
                    [function.__module__] if function.__module__ in self.modules else []
                )
            for module, level, names in _read(function.__code__).imports:
                imported = (
                    modules_in(module[:-1])
                    if module.endswith(".")
                    else imported_by(module, level, names, package)
                )
                self.imported_by_functions |= dict.fromkeys(imported)
                yield from self._of_sources(imported)

    def _of_sources(self, names: list[str]) -> Iterator[object]:
        """Modules that may not be imported here are known by their text."""
        for name, source in sorted(with_imports(names).items()):
            self.modules.add(name)
            if name in sys.modules and self._note_module(name):  # the script may have changed it, or may yet
                self.attributes.append((sys.modules[name], None))
                self.met_mutable = True
            yield source.digest

    def _of_class(self, kind: type) -> Iterator[object]:
        self.met_mutable = True
        self.classes.append(kind)
        yield from ("class", kind.__qualname__, type(kind), kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            if name not in _BOOKKEEPING:
                yield from (name, member)
        if annotations := deferred_annotations(kind):
            yield annotations

    def _of_module(self, module: ModuleType) -> Iterator[object]:
        """For one that is used in some other way than `module.name`."""
        yield from ("module", module.__name__)
        if is_installed(module.__name__):
            self.libraries[module.__name__] = None
        else:
            self.met_mutable = True
            if self._note_module(module.__name__):
                self.attributes.append((module, None))
            for name, member in sorted(vars(module).items()):
                if not name.startswith("__"):
                    yield from (name, member)

    def _of_object(self, value: Any) -> Iterable[object]:
        """By the recipe that pickle would follow."""
        kind = type(value)
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as a lock in a module, which the job makes anew when it imports that
            self.met_mutable = True
            return "opaque", kind, getattr(value, "__dict__", None)
        if not isinstance(recipe, str):
            self.met_mutable |= kind.__module__.partition(".")[0] != "pathlib"
            maker, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
            return "object", maker, arguments, state, items and tuple(items), pairs and tuple(pairs)
        module = getattr(value, "__module__", None)
        if module is None or is_installed(module):
            self.libraries[module or "builtins"] = None
            return "installed", module, recipe
        if module in ("__main__", self._script) and type(value) is not CACHED_FUNCTION:
            raise TypeError(f"{recipe} can only be found by its name, and a job has no script to look in")
        self._note_module(module)
        compiled = (
            source_of(module) if kind is BuiltinFunctionType or not hasattr(value, "__wrapped__") else None
        )
        if type(value) is CACHED_FUNCTION and value.cache_parameters()["typed"]:
            recipe += ", typed"
        return "named", recipe, compiled.digest if compiled else getattr(value, "__wrapped__", None)


def is_single_dispatch(value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is _SINGLE_DISPATCH


def is_found_by_name(value: Any) -> bool:
    try:
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return False
