"""Makes one call of a Python node, and stores its outcome:

    python call.py PACK CONTEXT [PART:]OFFSET
    python call.py PACK CONTEXT serve           see fork_server.py

A pack is a row of pickles, which refer to each other by their offsets; `dagman.api.writing.pack` has the layout.
This file also holds the format of stored values, which dagman reads with `read_outcome`.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, MutableMapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import islice
from types import CodeType, FunctionType
from typing import IO, Any, NamedTuple

VERSION = 1
HEADER = b"dagman %s %d\n"  # "value" or "error", and the version
_MOST_BYTES_READ = 16 << 20  # of the files that one value names; the others go by size and time
_MOST_TEXTS_TRIED = 10_000
_CALL_VARIABLE = "_DAGMAN_CALL"  # tells the children of a call where it is stored

Versions = dict[str, str]  # by "MODULE", "MODULE:NAME" or "file PATH"
Classes = MutableMapping[str, type]  # those that no import can find, by their fingerprints
Objects = dict[str, list[object]]  # by the file of the value that has them
Arithmetic = tuple[tuple[str, tuple[Any, ...]], ...]  # "numpy" or "decimal", each with its settings


class Raised(NamedTuple):
    traceback: str
    error: BaseException | None  # None if it could not be stored or restored


class NewerFormat(Exception):
    pass


def value_of_node(number: int) -> Any:
    """Stands in a pickle for the value of another node. `Reader` puts the right function in its place."""
    raise NotImplementedError


def class_of_script(fingerprint: str, copy: bytes) -> type:
    """Likewise for a class that the script defined, so that a stored value is an instance of the very class that
    its reader knows, and not of a copy."""
    raise NotImplementedError


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Remakes a function of the script that has `functools.lru_cache`."""
    from functools import lru_cache

    return lru_cache(**parameters)(function)


def register_all(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    """Likewise for `functools.singledispatch`."""
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def add_variables(variables: dict[str, str]) -> None:
    """Those that the script has set. The node's `env`, and what the backend has set for the job, stand."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _inherit(variables: dict[str, str | None]) -> None:
    """None stands for a secret, which was not stored. To read one that the job lacks must not give the default."""
    add_variables({name: value for name, value in variables.items() if value is not None})
    if withheld := [name for name in variables if name not in os.environ]:

        class EnvironmentWithoutSecrets(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                if name in withheld and name not in list(self):
                    raise RuntimeError(
                        f"the variable {name} looks like a secret, so it was not stored with the call. "
                        f'Pass it on with run(include_env=["{name}"]).'
                    )
                return super().__getitem__(name)

        os.environ.__class__ = EnvironmentWithoutSecrets


def _set_arithmetic(settings: Arithmetic) -> None:
    for library, values in settings:
        try:
            module = __import__(library)
        except ModuleNotFoundError:  # so the function does not use it
            continue
        if library == "numpy":
            module.seterr(**dict(values))
        else:
            traps = [getattr(module, name) for name in values[-1]]
            module.setcontext(module.Context(*values[:-1], flags=[], traps=traps))


def _left_at_home(pack: "_Pack") -> set[str]:
    """The paths that the call knows of and that exist in the workflow's folder, but not in this sandbox."""
    of_parents = (name[len("file ") :] for name in pack.versions_of_parents if name.startswith("file "))
    paths = [path for path in (*pack.context["folders"], *of_parents) if not os.path.isabs(path)]
    if not paths or os.path.exists(pack.context["dag"]):
        return set()
    return {os.path.abspath(path) for path in paths if not os.path.lexists(path)}


class Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: Classes, values: Callable[[int], Any] | None = None) -> None:
        super().__init__(file)
        self._classes = classes
        self.has_met_generators = False
        self._stand_ins: dict[str, Any] = {"value_of_node": values, "class_of_script": self._class}
        self._stand_ins |= {"cached": cached, "register_all": register_all, "add_variables": add_variables}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("__main__", "dagman.api.job.call") and name in self._stand_ins:
            return self._stand_ins[name]
        self.has_met_generators |= module.startswith(("random", "numpy.random"))
        return super().find_class(module, name)

    def _class(self, fingerprint: str, copy: bytes) -> type:
        return self._classes.get(fingerprint) or self._classes.setdefault(fingerprint, pickle.loads(copy))


def read_outcome(file: IO[bytes], classes: Classes, objects: Objects | None = None) -> Any:
    """The value, or `Raised`. `objects` gains those of a value that may hold a random generator."""
    _, kind, version = file.readline(100).split()
    if int(version) > VERSION:
        raise NewerFormat(f"it has format {int(version)}, and this dagman reads up to {VERSION}")
    if kind == b"value":
        value = (reader := Reader(file, classes)).load()
        if reader.has_met_generators and objects is not None:
            objects[file.name] = [*reader.memo.copy().values()]
        return value
    traceback = pickle.load(file)
    try:
        return Raised(traceback, Reader(file, classes).load())
    except Exception:  # many exceptions cannot be made again from their arguments
        return Raised(traceback, None)


def read_value(
    how: str, path: str, classes: Classes, versions: Versions, objects: Objects | None = None
) -> Any:
    """`versions` gains those that were stored with it."""
    with open(path, "rb") as file:
        value = os.fsdecode(file.read()) if how == "text" else read_outcome(file, classes, objects)
        if isinstance(value, Raised):  # its POST script has forgiven that
            raise ValueError(f"{os.path.basename(path)} has no value, because it raised an exception")
        if rest := file.read():
            versions.update(pickle.loads(rest))
    return value


class _PlainWriter(pickle.Pickler):
    note: Callable[[object], None]

    def reducer_override(self, obj: object) -> Any:
        self.note(obj)
        return NotImplemented


def _dump(value: object, file: IO[bytes], classes: Classes, note: Callable[[object], None]) -> None:
    """`note` is shown each object in it that is more than plain data."""
    # Without cloudpickle no code of the script is here, and the import would take longer than a short call.
    if "cloudpickle" not in sys.modules:
        start, writer = file.tell(), _PlainWriter(file, pickle.HIGHEST_PROTOCOL)
        writer.note = note
        try:
            writer.dump(value)
            return
        except Exception:
            file.seek(start)
            file.truncate()
    import cloudpickle

    fingerprints = {id(each): fingerprint for fingerprint, each in classes.items()}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if obj is class_of_script:
                return NotImplemented
            if id(obj) in fingerprints:
                return class_of_script, (fingerprints[id(obj)], cloudpickle.dumps(obj))
            note(obj)
            return super().reducer_override(obj)

    Writer(file).dump(value)


class _Named:
    """The code and the files that a value only names. Their versions are stored after its pickle.

    The nodes that get a value stay done if it comes out the same. But an instance of an edited class, or the path of
    a file with new contents, is not the same."""

    def __init__(self, of_code: Versions, of_parents: Versions) -> None:
        self._of_code, self._of_parents = of_code, of_parents
        self.versions: Versions = {}
        self._bytes_left = _MOST_BYTES_READ

    def note(self, obj: Any) -> None:
        if isinstance(obj, type | FunctionType):
            name = f"{obj.__module__}:{obj.__qualname__}"
            exact = self._of_code.get(name) or self._of_parents.get(name)
            if version := exact or self._of_code.get(obj.__module__):
                self.versions[name] = version
        elif type(obj).__module__ in ("pathlib", "pathlib._local") and hasattr(obj, "__fspath__"):
            self._note_file(os.fspath(obj), may_be_folder=True)

    def note_texts(self, value: Any) -> None:
        """A text may be a path too, if it is the value or directly in it."""
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for each in islice(items, _MOST_TEXTS_TRIED):
            if type(each) is str and len(each) < 1024:
                self._note_file(each, may_be_folder=False)

    def _note_file(self, path: str, *, may_be_folder: bool) -> None:
        name = f"file {path}"
        if os.path.isfile(path) and os.access(path, os.R_OK):
            if (status := os.stat(path)).st_size > self._bytes_left:
                self.versions[name] = f"{status.st_size} {status.st_mtime_ns}"
            else:
                from hashlib import sha256

                self._bytes_left -= max(status.st_size, 4096)
                with open(path, "rb") as file:
                    self.versions[name] = sha256(file.read()).hexdigest()
        elif name in self._of_parents:  # which may have run on another host
            self.versions[name] = self._of_parents[name]
        elif may_be_folder and os.path.isdir(path):  # many calls may fill one, so it is not walked
            self.versions[name] = os.urandom(8).hex()


class _Pack:
    """Also finds the user's modules, as they were when the workflow was written."""

    def __init__(self, path: str, context_offset: int) -> None:
        self.path = os.path.abspath(path)
        self.context_offset, self.context = context_offset, self.read("", context_offset)
        self.modules: dict[str, tuple[str | None, list[str] | None, int]] = self.context["modules"]
        self.classes: Classes = {}
        self.versions_of_parents: Versions = {}
        self.objects_of_parents: Objects = {}
        self._values: dict[str, Any] = {}  # by file, so that `node[0]` and `node[1]` can share objects
        self._code: dict[str, CodeType] = {}
        self._unpacked: dict[str, str] = {}

    def read(self, part: str, offset: int) -> Any:
        with open(self._beside(part) if part else self.path, "rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def load(self, own_part: str, group: dict[Any, tuple[str | None, int, Any]]) -> dict[Any, Any]:
        """With one unpickler, so that each piece may refer to the objects of those before it."""
        pieces = [(own_part if part is None else part, at, sources) for part, at, sources in group.values()]
        records = [self.read(part, offset) for part, offset, _ in pieces]
        loaded: list[Any] = []

        def value(number: int) -> Any:
            how, what = pieces[len(loaded)][2][number]
            if how == "constant":
                return what
            if what not in self._values:
                self._values[what] = read_value(
                    how, what, self.classes, self.versions_of_parents, self.objects_of_parents
                )
            return self._values[what]

        data = self._joined([segment for _, segments in records for segment in segments])
        reader = Reader(io.BytesIO(data), self.classes, value)
        for classes, _ in records:
            if classes:
                self.classes.update(Reader(io.BytesIO(classes), self.classes, value).load())
            loaded.append(reader.load())
        return dict(zip(group, loaded, strict=True))

    def helper(self, name: str) -> dict[str, Any]:
        """The globals of one of the files beside this one, which only some calls need and so must compile."""
        found: dict[str, Any] = {"__name__": f"dagman_{name}"}
        exec(compile(self.read("", self.context["helpers"][name]), f"{name}.py", "exec"), found)
        return found

    def _beside(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.path), name)

    def _joined(self, segments: Sequence[bytes | str]) -> bytes:
        """A text is the name of a file that holds that segment."""
        parts = []
        for segment in segments:
            if isinstance(segment, str):
                with open(self._beside(segment), "rb") as file:
                    segment = file.read()
            parts.append(segment)
        return b"".join(parts)

    def code_of(self, name: str) -> CodeType:
        if name not in self._code:
            origin, _, offset = self.modules[name]
            self._code[name] = compile(self.read("", offset), origin or name, "exec", dont_inherit=True)
        return self._code[name]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        origin, folders, _offset = self.modules[name]
        if origin is None and all(map(os.path.isdir, folders or ())):
            return None  # a folder without __init__.py, which Python finds as usual
        origin = origin and self._here(origin)
        spec = ModuleSpec(name, _PackLoader(name, origin, self) if origin else None, origin=origin)
        spec.has_location = origin is not None
        spec.submodule_search_locations = folders and list(map(self._here, folders))
        return spec

    def _here(self, path: str) -> str:
        """On a host that lacks a package's folder, its data files are unpacked into a temporary one."""
        for folder, files in self.context["data files"].items():
            if f"{path}/".startswith(f"{folder}/") and not os.path.isdir(folder):
                if folder not in self._unpacked:
                    import tempfile

                    self._unpacked[folder] = os.path.join(tempfile.mkdtemp(), os.path.basename(folder))
                    for name, (mode, offset) in files.items():
                        os.makedirs(
                            os.path.dirname(copy := f"{self._unpacked[folder]}/{name}"), exist_ok=True
                        )
                        with open(os.open(copy, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                            file.write(self._joined(self.read("", offset)))
                return self._unpacked[folder] + path.removeprefix(folder)
        return path


class _PackLoader(SourceFileLoader):
    """Its base class serves `importlib.resources` and `pkgutil.get_data`."""

    def __init__(self, name: str, path: str, pack: _Pack) -> None:
        super().__init__(name, path)
        self._pack = pack

    def get_code(self, fullname: str) -> CodeType:
        return self._pack.code_of(fullname)


def _prepare(pack: _Pack) -> None:
    context = pack.context
    sys.path[:1] = context["path"]
    sys.meta_path.insert(0, pack)
    _inherit(context["variables"])  # before a fork server imports the libraries, which may read them
    if not PathFinder.find_spec("cloudpickle"):
        pack.modules.update(context["spare modules"])
    if cells := [name for name in context["texts"] if not os.path.exists(name)]:
        _remember_texts(pack, cells)


def _remember_texts(pack: _Pack, names: Sequence[str]) -> None:
    """For tracebacks and `inspect.getsource`. The files may have changed, and cells have none."""
    import linecache

    for name in names:
        lines = pack.read("", pack.context["texts"][name]).splitlines(keepends=True)
        linecache.cache[name] = 0, None, lines, name


def _store(path: str, kind: bytes, write: Callable[[IO[bytes]], object]) -> None:
    """No fsync: a backend gets the files of many jobs onto the disk at once, before their ends count."""
    draft = f"{path}~"  # which is the name of no node
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    with open(draft, "wb") as file:
        file.write(HEADER % (kind, VERSION))
        write(file)
    os.replace(draft, path)


def _store_error(path: str, error: BaseException, pack: _Pack) -> None:
    import traceback

    _remember_texts(pack, list(pack.context["texts"]))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != main.__code__.co_filename]
    text = "".join(report.format())
    sys.stderr.write(text)
    stored = io.BytesIO()
    try:
        _dump(error, stored, pack.classes, lambda _: None)
    except Exception:
        stored.truncate(0)
    _store(path, b"error", lambda file: file.write(pickle.dumps(text) + stored.getvalue()))


def main(path: str, context_offset: str, place: str) -> int:
    pack = _Pack(path, int(context_offset))
    _prepare(pack)
    if place != "serve":
        return _call(pack, place)
    own_modules = pack.modules.keys() - pack.context["spare modules"].keys()
    for name in own_modules:
        pack.code_of(name)

    def forked_call(place: str) -> int:
        sys.argv[-1], pack.path = place, os.path.join(os.getcwd(), path)
        return _call(pack, place)

    serve: Callable[..., int] = pack.helper("fork_server")["serve"]
    return serve(pack.context["libraries"], own_modules, forked_call)


def _call(pack: _Pack, place: str) -> int:
    part, _, offset = place.rpartition(":")
    target, arguments, groups, _, *generators = pack.read(part, int(offset))
    os.environ[_CALL_VARIABLE] = pickle.dumps((os.getcwd(), pack.path, pack.context_offset, place)).hex()
    if os.path.exists(target := os.path.abspath(target)):  # from an earlier attempt
        os.unlink(target)
    if sys.version_info[:2] != pack.context["python"]:
        wanted = ".".join(map(str, pack.context["python"]))
        advice = "Name one with Workflow(python=...)."
        print(f"This function needs Python {wanted}, not {sys.executable}. {advice}", file=sys.stderr)
        return 1

    try:
        loaded: dict[Any, Any] = {}  # by position or keyword, and the function by None
        for group in groups:
            loaded |= pack.load(part, group)
        called = loaded.pop(None)
        positional, named = pickle.loads(arguments)
        for slot in loaded:
            (named if isinstance(slot, str) else positional)[slot] = loaded[slot]
        _set_arithmetic(pack.context["arithmetic"])
        watch = _watch_draws(pack, target, generators) if generators or pack.objects_of_parents else None
        if absent := _left_at_home(pack):
            pack.helper("unsent_paths")["refuse_looks_at"](absent)
        try:
            value = called(*positional, **named)
        finally:
            absent.clear()
        if watch:
            watch.check()
        _store(target, b"value", lambda file: _dump_value(value, file, pack))
    except SystemExit as error:
        _store_error(target, error, pack)
        return error.code if isinstance(error.code, int) and error.code % 256 else 1
    except Exception as error:
        _store_error(target, error, pack)
        return 1
    return 0


def _prepare_child() -> None:
    """A process that `multiprocessing` starts afresh, as it does by default on macOS and since Python 3.14, runs
    this file in the script's place. It must get the call's modules, with what the script has set in them."""
    from contextlib import chdir

    folder, path, context_offset, place = pickle.loads(bytes.fromhex(os.environ[_CALL_VARIABLE]))
    pack = _Pack(path, context_offset)
    _prepare(pack)
    part, _, offset = place.rpartition(":")
    _, _, groups, with_setups, *_ = pack.read(part, int(offset))
    with chdir(folder):  # which the call may have left
        for group in groups:
            if not group.keys().isdisjoint(with_setups):
                pack.load(part, group)
    _set_arithmetic(pack.context["arithmetic"])


def _watch_draws(pack: _Pack, target: str, generators: Sequence[Any]) -> Any:
    watch = pack.helper("draws")["DrawWatch"](pack.context["dag"])
    if generators:
        watch.add_sent(*generators, lambda offset: pack.read("", offset))
    watch.add_returned(target, pack.objects_of_parents)
    pack.objects_of_parents.clear()
    return watch


def _dump_value(value: object, file: IO[bytes], pack: _Pack) -> None:
    named = _Named(pack.context["versions"], pack.versions_of_parents)
    try:
        _dump(value, file, pack.classes, named.note)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"the function returned a value that cannot be stored: {error}") from None
    named.note_texts(value)
    if named.versions:
        pickle.dump(sorted(named.versions.items()), file)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
elif __name__ == "__mp_main__" and _CALL_VARIABLE in os.environ:
    _prepare_child()
