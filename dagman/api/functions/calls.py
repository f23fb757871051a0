"""A Python function with its arguments, frozen at the moment that its node is added."""

import dis
import functools
import gc
import linecache
import marshal
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import filterfalse
from operator import is_, itemgetter, methodcaller
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle

from dagman.api.errors import refusal, users_frame
from dagman.api.functions.attributes import changed_attributes
from dagman.api.functions.data_files import DataFiles, PackageData
from dagman.api.functions.deferred import (
    FORWARD_REFERENCE,
    LAZY_IMPORT,
    TYPE_ALIAS,
    settle_annotations,
    text_of_reference,
    through_lazy_import,
    value_of_alias,
)
from dagman.api.functions.fingerprint import (
    CACHED_FUNCTION,
    SCALARS,
    Fingerprinter,
    digest_of_plain,
    is_found_by_name,
    is_single_dispatch,
    make_lazy_imports_of,
    references,
)
from dagman.api.functions.generators import SentGenerator, not_seeded_anew, sent_generators, ways_of_seeding
from dagman.api.functions.modules import Source, home_of_method, is_installed, with_imports
from dagman.api.functions.script_state import (
    ProcessUse,
    Setup,
    arithmetic_settings,
    maker_of_unseeded,
    subclasses_of,
)
from dagman.api.functions.segments import Segments, SegmentStore, SegmentWriter
from dagman.api.functions.side_files import side_files
from dagman.api.job.call import Arithmetic, cached, register_all, value_of_node
from dagman.api.nodes import Node, NodeItem

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_MOST_REMEMBERED = 1000
_LONGEST_INLINE = 1000  # a longer text is stored once, however many nodes get it
_SETS_VARIABLES = re.compile(
    rb"environ(\[.*\]\s*=(?!=)|\.(update|setdefault|pop|clear)\b)|del +\S*environ|putenv|load_dotenv"
)
# Two copies of one of these do as well as one.
_CONSTANTS = (str, bytes, tuple, frozenset, slice, type, Enum, PurePath, Node, NodeItem)
_CODE = (FunctionType, BuiltinFunctionType, CodeType, ModuleType)

Slot = int | str | None  # the position or keyword of an argument, or None for the function

# The classes that no import can find, by fingerprint, so that stored values come back as instances of them.
script_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


class Piece(NamedTuple):
    """A function, or one argument."""

    data: Segments
    classes: bytes
    digest: bytes
    nodes: tuple[Node, ...]  # whose values belong in it
    modules: Mapping[str, Source]
    texts: Mapping[str, str]  # of the files and cells that define its functions, for tracebacks
    paths: tuple[str, ...] = ()  # the `Path` objects in it, and the files that it finds by `__file__`
    #: The installed modules that a fork server may import for it. None if it sets variables that they may read.
    libraries: tuple[str, ...] | None = ()
    data_files: Mapping[str, PackageData] = _NOTHING
    is_settled: bool = True  # by its plain pickle. If not, it rests on what the script may yet change or set.
    versions: Mapping[str, str] = _NOTHING  # of the user's code that a returned value may name
    # Those that the script inherited and the function names; None for a secret.
    variables: Mapping[str, str | None] = _NOTHING
    generators: tuple[SentGenerator, ...] = ()
    seeding: frozenset[str] = frozenset()  # the ways in which its code seeds generators
    has_setups: bool = False  # to unpickle it sets what the script has set, such as an attribute of a module


class Call(NamedTuple):
    function: Piece
    arguments: bytes  # a list and a dict, with None in the place of each piece
    digest: bytes  # of those
    pieces: tuple[tuple[int | str, Piece], ...]
    together: tuple[Slot, ...] = ()  # the pieces that share objects, in the order in which they were pickled
    arithmetic: Arithmetic = ()
    generators: tuple[SentGenerator, ...] = ()  # whose numbers it would get from its copy

    @property
    def variables(self) -> dict[str, str | None]:
        pieces = (self.function, *(piece for _, piece in self.pieces))
        return {name: value for piece in pieces for name, value in piece.variables.items()}

    @property
    def nodes(self) -> list[Node]:
        return [*self.function.nodes, *(node for _, piece in self.pieces for node in piece.nodes)]

    def with_nodes(self, replace: Callable[[Node], Node]) -> "Call":
        def replaced(piece: Piece) -> Piece:
            if not piece.nodes:
                return piece
            # The digest has the old names, which the nodes of two splices may share.
            old = sorted(piece.nodes, key=lambda node: node.name)
            names = [replace(node).name for node in old]
            is_renamed = names != [node.name for node in old]
            digest = digest_of_plain((piece.digest, names)) if is_renamed else piece.digest
            return piece._replace(nodes=tuple(map(replace, piece.nodes)), digest=digest)

        pieces = tuple((slot, replaced(piece)) for slot, piece in self.pieces)
        return self._replace(function=replaced(self.function), pieces=pieces)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: SegmentWriter, nodes: dict[Node, int], script: str) -> None:
        super().__init__(file)
        self.nodes, self._script = nodes, script
        self.classes: list[type] = []
        self._aliases: set[object] = set()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Node:
            return value_of_node, (self.nodes.setdefault(obj, len(self.nodes)),)
        if type(obj) is CodeType:
            return _recipe_of_code(obj)
        if type(obj) is LAZY_IMPORT:
            if (value := through_lazy_import(obj)) is obj:
                raise TypeError(
                    f"{obj!r} fails in the script. If only jobs can import it, do so in the function"
                )
            return _Last([value]).__reduce__()
        if type(obj) is FORWARD_REFERENCE:
            return type(obj), (text_of_reference(obj),)
        if type(obj) is TYPE_ALIAS and obj.__module__ in ("__main__", self._script):
            # Pickle would name it. It is met a second time only if it contains itself, as no pickle can.
            value = Any if obj in self._aliases else value_of_alias(obj)
            self._aliases.add(obj)
            return _Last([value]).__reduce__()
        if isinstance(obj, type | FunctionType) and not self._is_importable(obj):
            settle_annotations(obj)
            if isinstance(obj, FunctionType):
                make_lazy_imports_of(obj)
        if home := home_of_method(obj):
            return getattr, (home, obj.__name__)
        if maker := maker_of_unseeded(obj):
            return maker, ()
        # Pickle would name a cached function, and the job has no script to look it up in.
        if type(obj) is CACHED_FUNCTION and not self._is_importable(obj):
            own = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
            return cached, (obj.__wrapped__, obj.cache_parameters()), own
        if is_single_dispatch(obj) and not self._is_importable(obj):
            return (
                functools.singledispatch,
                (obj.registry[object],),
                dict(obj.registry),
                None,
                None,
                register_all,
            )
        if type(obj) is functools.cached_property:  # which holds a lock up to Python 3.11
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        recipe = super().reducer_override(obj)
        if recipe is not NotImplemented and isinstance(obj, type) and obj.__module__ != "builtins":
            self.classes.append(obj)
        return recipe

    def _is_importable(self, function: Any) -> bool:
        return function.__module__ not in ("__main__", self._script) and is_found_by_name(function)


def _recipe_of_code(code: CodeType) -> tuple[Any, ...]:
    """cloudpickle would drop its file, which tracebacks need. Later versions of marshal than 2 give bytes that
    vary with reference counts."""
    try:
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # it knows no slices, which are constants since Python 3.14
        return methodcaller("replace", co_consts=code.co_consts), (code.replace(co_consts=()),)


class _Last(list[object]):
    """Unpickles as its last item, after the others."""

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(-1), (list(self),)


class _Pickled(NamedTuple):
    value: object
    data: Segments
    pickler: _Pickler


class CallFreezer:
    """One for each workflow. What many nodes have in common is worked out and kept once."""

    def __init__(self) -> None:
        self._store = SegmentStore()
        self._data_files = DataFiles(self._store)
        self._pieces: dict[tuple[Segments, tuple[Node, ...]], Piece] = {}
        self._unchanging: dict[int, tuple[object, Piece, list[tuple[FunctionType, list[object]]]]] = {}
        self._changeable: set[int] = set()
        self._texts: dict[str, str] = {}
        self._shared_data: dict[Segments, Segments] = {}

    def call(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Call:
        if not callable(function):
            hint = "Write wf.python(f, x), and not wf.python(f(x))."
            raise refusal(f"{function!r:.60} is not a function", hint)
        if not isinstance(kwargs, Mapping):
            raise refusal("kwargs must be a dict of names and values")
        positional, named = list(args), dict(kwargs)
        pieces: list[tuple[int | str, Piece]] = []
        pickled: dict[Slot, _Pickled] = {}
        slots: Any
        for slots, keys in ((positional, range(len(args))), (named, kwargs)):
            for key in keys:
                value = slots[key]
                if type(value) is Node:
                    slots[key] = None
                    pieces.append((key, _of_node(value)))
                elif type(value) not in SCALARS or (
                    isinstance(value, str | bytes) and len(value) > _LONGEST_INLINE
                ):
                    slots[key] = None
                    piece, pickled[key] = self._piece(value, "an argument")
                    pieces.append((key, piece))
        plain = positional, named
        piece, pickled_function = self._function(function)
        if pickled_function:
            pickled[None] = pickled_function
        call = Call(
            piece, pickle.dumps(plain), digest_of_plain(plain), tuple(pieces), (), arithmetic_settings()
        )
        if piece.generators or (pieces and any(each.generators for _, each in pieces)):
            every = [piece, *(each for _, each in pieces)]
            generators = (generator for each in every for generator in each.generators)
            seeding = (way for each in every for way in each.seeding)
            call = call._replace(generators=not_seeded_anew(generators, seeding))
        sharing = _sharing_objects(pickled) if len(pickled) > 1 else None
        return self._pickled_together(call, sharing) if sharing else call

    def _pickled_together(self, call: Call, sharing: Mapping[Slot, _Pickled]) -> Call:
        """In `train(model, optimizer)`, the optimizer must hold that very model, and not a copy.

        The largest piece comes first, since its pickle is then the same as in other calls, and is stored once."""
        pieces: dict[Any, Piece] = {None: call.function, **dict(call.pieces)}
        order = sorted(sharing, key=lambda slot: -_length(sharing[slot].data))
        script, file = _script(), SegmentWriter(self._store)
        pickler = _Pickler(file, {}, script)
        with _sent_whole(script):
            for slot in order:
                pickler.nodes = {node: number for number, node in enumerate(pieces[slot].nodes)}
                pickler.dump(sharing[slot].value)
                data = file.take()
                pieces[slot] = pieces[slot]._replace(data=self._shared_data.setdefault(data, data))
        return call._replace(function=pieces.pop(None), pieces=tuple(pieces.items()), together=tuple(order))

    def _function(self, function: object) -> tuple[Piece, _Pickled | None]:
        if known := self._unchanging.get(id(function)):
            _, piece, bindings = known
            if all(_are_identical(references(each), then) for each, then in bindings):
                return piece, None
        # Its pickle tells whether it has changed, in a third of the time that a fingerprint takes.
        if id(function) in self._changeable:
            return self._piece(function, "the function")
        fingerprinter = Fingerprinter(_script(), self._store)
        piece, pickled = self._piece(function, "the function", fingerprinter)
        if fingerprinter.met_mutable:
            self._changeable.add(id(function))
        else:
            if len(self._unchanging) > _MOST_REMEMBERED:
                self._unchanging.clear()
            bindings = [(each, references(each)) for each in fingerprinter.functions]
            self._unchanging[id(function)] = function, piece, bindings
        return piece, pickled

    def _piece(
        self, value: object, what: str, fingerprinter: Fingerprinter | None = None
    ) -> tuple[Piece, _Pickled]:
        script = _script()
        nodes: dict[Node, int] = {}
        try:
            with _sent_whole(script):
                pickled = _pickled(value, nodes, self._store, script)
                known = self._pieces.get((pickled.data, tuple(nodes)))
                if known and known.is_settled and not fingerprinter:
                    return known, pickled
                fingerprinter = fingerprinter or Fingerprinter(script, self._store)
                digest = fingerprinter.digest(value)
                registered = _registered(fingerprinter)
                changed = changed_attributes(fingerprinter)
                modules = with_imports(fingerprinter.modules)
                use = ProcessUse(fingerprinter.functions, modules)
                use.refuse_hidden_globals(script)
                variables = use.variables()
                setups = [*variables, *use.command_line(), *registered]
                if counted := [each.counted for each in setups if each.counted]:
                    digest += fingerprinter.digest(counted)
                if changed:
                    names = ", ".join(".".join(filter(None, each.key)) for each in changed)
                    what = f"{what} uses what the script has changed ({names}), which"
                    digest += fingerprinter.digest([(each.key, each.value) for each in changed])
                if setups or changed:
                    pickled = _pickled(_Last([*setups, *changed, value]), nodes, self._store, script)
                    known = self._pieces.get((pickled.data, tuple(nodes)))
                classes = pickled.pickler.classes
                table = {Fingerprinter(script, self._store).digest(each).hex(): each for each in classes}
                class_data = _joined(_pickled(table, nodes, self._store, script).data) if table else b""
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
            hint = (
                "Make files, locks and connections inside the function, and look at the globals that it uses."
            )
            raise refusal(f"{what} cannot be sent to a job: {error}", hint) from None
        script_classes.update(table)
        files = {each.__code__.co_filename for each in fingerprinter.functions}
        texts = {name: self._text(name) for name in sorted(files)}
        data_files = self._data_files.of(modules)
        digest += fingerprinter.of_drifted_modules() + b"".join(
            each.digest for _, each in sorted(data_files.items())
        )
        libraries = None if variables else _libraries(fingerprinter, modules)
        beside = side_files(fingerprinter.functions, texts, modules)
        unpackaged = (
            path for path in beside if not path.startswith(tuple(f"{each}/" for each in data_files))
        )
        data = known.data if known else pickled.data
        paths = tuple(dict.fromkeys((*fingerprinter.paths, *filterfalse(os.path.isdir, unpackaged))))
        fingerprinter.met_mutable |= use.is_any
        generators = sent_generators(fingerprinter.generators, modules)
        is_settled = not (modules or use.is_any or registered or generators)
        piece = Piece(data, class_data, digest, tuple(nodes), modules, texts, paths, libraries, data_files)
        piece = piece._replace(
            is_settled=is_settled,
            versions=_versions(fingerprinter, modules),
            variables=use.inherited_variables(references),
            generators=generators,
            seeding=ways_of_seeding(fingerprinter.functions),
            has_setups=bool(setups or changed),
        )
        self._pieces[piece.data, piece.nodes] = piece
        return piece, pickled

    def _text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = "".join(linecache.getlines(file))
        return self._texts[file]


def _pickled(value: object, nodes: dict[Node, int], store: SegmentStore, script: str) -> _Pickled:
    file = SegmentWriter(store)
    pickler = _Pickler(file, nodes, script)
    pickler.dump(value)
    return _Pickled(value, file.take(), pickler)


def _sharing_objects(pickled: Mapping[Slot, _Pickled]) -> dict[Slot, _Pickled]:
    """Those that hold an object which another holds too, and which could be changed or compared with `is`."""
    sharing: set[Slot] = set()
    memos = {slot: each.pickler.memo.copy() for slot, each in pickled.items()}  # by the ids of the objects
    largest = max(memos, key=lambda slot: len(memos[slot]))
    holders: dict[int, Slot] = {}
    for slot in memos.keys() - {largest}:
        for key, (_, value) in memos[slot].items():
            holder = largest if key in memos[largest] else holders.setdefault(key, slot)
            if holder != slot and not isinstance(value, _CONSTANTS + _CODE):
                sharing |= {slot, holder}
    return {slot: each for slot, each in pickled.items() if slot in sharing}


def _registered(fingerprinter: Fingerprinter) -> list[Setup]:
    """What other modules, or the script, have added to the functions and classes that a job would import."""
    setups = []
    if ProcessUse(fingerprinter.functions, {}).functions_use("__subclasses__"):
        below = (each for kind in list(fingerprinter.classes) for each in subclasses_of(kind))
        subclasses = tuple(dict.fromkeys(below))
        fingerprinter.digest(subclasses)
        setups.append(Setup(len, (subclasses,), subclasses))  # to unpickle them is to define them
        setups.append(Setup(gc.collect, ()))  # cloudpickle makes a second copy of each, and drops it
    for function in filter(is_single_dispatch, fingerprinter.functions):
        registry = vars(function)["registry"]
        added = {kind: each for kind, each in registry.items() if each.__module__ != function.__module__}
        if added and function.__module__ in fingerprinter.modules and is_found_by_name(function):
            setups.append(Setup(register_all, (function, added)))
    return setups


def _versions(fingerprinter: Fingerprinter, modules: Mapping[str, Source]) -> Mapping[str, str]:
    """Of each class and function in these modules that was digested, and of each module for its other ones."""
    if not modules:
        return _NOTHING
    of_all = digest_of_plain(sorted(each.digest for each in modules.values()))[:8].hex()
    digested: list[type | FunctionType] = [*fingerprinter.classes, *fingerprinter.functions]
    return dict.fromkeys(modules, of_all) | {
        f"{each.__module__}:{each.__qualname__}": fingerprinter.digest(each)[:8].hex()
        for each in digested
        if each.__module__ in modules
    }


def _length(segments: Segments) -> int:
    return sum(len(each if isinstance(each, bytes) else each.data) for each in segments)


def _joined(segments: Segments) -> bytes:
    return b"".join(each if isinstance(each, bytes) else each.data for each in segments)


def _libraries(fingerprinter: Fingerprinter, modules: Mapping[str, Source]) -> tuple[str, ...] | None:
    """A library may read a variable as it is imported, so none is imported ahead of code that sets one."""
    if any(_SETS_VARIABLES.search(each.text or b"") for each in modules.values()):
        return None
    names = [name for _, each in sorted(modules.items()) for name in each.imports_at_once]
    names += fingerprinter.libraries
    if not any(map(_may_set_variables, (each.__code__ for each in fingerprinter.functions))):
        names += fingerprinter.imported_by_functions
    own = {name.partition(".")[0] for name in modules} | {"__main__", "builtins", "dagman"}
    return tuple(name for name in dict.fromkeys(names) if name.partition(".")[0] not in own)


@functools.lru_cache(maxsize=4096)
def _may_set_variables(code: CodeType) -> bool:
    """Any use of `environ` counts, but `environ[name]`, `environ.get`, `in environ` and `dict(environ)`."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for step, first, second in zip(steps, steps[1:], steps[2:], strict=False):
        if step.argval in ("environ", "putenv", "load_dotenv") and step.opname.startswith("LOAD_"):
            is_read = first.argval == "get" or first.opname in ("CONTAINS_OP", "PRECALL", "CALL")
            is_looked_up = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
            if step.argval != "environ" or not (is_read or is_looked_up):
                return True
    return any(_may_set_variables(each) for each in code.co_consts if isinstance(each, CodeType))


_JUST_A_NODE = _pickled(Node(), {}, SegmentStore(), "__main__").data


def _of_node(node: Node) -> Piece:
    """The commonest argument, without the cost of pickling it."""
    return Piece(_JUST_A_NODE, b"", node.name.encode(), (node,), _NOTHING, _NOTHING)


def _are_identical(now: list[object], then: list[object]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


def _script() -> str:
    """The module that builds the workflow. A job that imported it might build and run the workflow again."""
    name = users_frame().f_globals.get("__name__")
    return name if name in sys.modules and not is_installed(name) else "__main__"


@contextmanager
def _sent_whole(script: str) -> Iterator[None]:
    if script == "__main__" or script in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(sys.modules[script])
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[script])
