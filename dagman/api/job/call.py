"""Makes one call of a Python node, and stores its outcome:

    python call.py PACK OFFSET

A pack is a row of pickles, which refer to each other by their offsets. This file also holds the format of stored
values, which dagman reads with `read_outcome`.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, MutableMapping, Sequence
from importlib.machinery import ModuleSpec
from typing import IO, Any, NamedTuple

VERSION = 1
HEADER = b"dagman %s %d\n"  # "value" or "error", and the version

Classes = MutableMapping[str, type]  # those that no import can find, by their fingerprints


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


class Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: Classes, values: Callable[[int], Any] | None = None) -> None:
        super().__init__(file)
        self._classes = classes
        self._stand_ins = {"value_of_node": values, "class_of_script": self._class}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("__main__", "dagman.api.job.call") and name in self._stand_ins:
            return self._stand_ins[name]
        return super().find_class(module, name)

    def _class(self, fingerprint: str, copy: bytes) -> type:
        return self._classes.get(fingerprint) or self._classes.setdefault(fingerprint, pickle.loads(copy))


def read_outcome(file: IO[bytes], classes: Classes) -> Any:
    """The value, or `Raised`."""
    _, kind, version = file.readline(100).split()
    if int(version) > VERSION:
        raise NewerFormat(f"it has format {int(version)}, and this dagman reads up to {VERSION}")
    if kind == b"value":
        return Reader(file, classes).load()
    traceback = pickle.load(file)
    try:
        return Raised(traceback, Reader(file, classes).load())
    except Exception:  # many exceptions cannot be made again from their arguments
        return Raised(traceback, None)


def read_value(how: str, what: Any, classes: Classes) -> Any:
    if how == "constant":
        return what
    with open(what, "rb") as file:
        value = os.fsdecode(file.read()) if how == "text" else read_outcome(file, classes)
    if isinstance(value, Raised):  # its POST script has forgiven that
        raise ValueError(f"{os.path.basename(what)} has no value, because it raised an exception")
    return value


def _dump(value: object, file: IO[bytes], classes: Classes) -> None:
    import cloudpickle

    fingerprints = {id(each): fingerprint for fingerprint, each in classes.items()}

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if obj is class_of_script:
                return NotImplemented
            if id(obj) in fingerprints:
                return class_of_script, (fingerprints[id(obj)], cloudpickle.dumps(obj))
            return super().reducer_override(obj)

    Writer(file).dump(value)


class _Pack:
    """Also imports the user's modules, as they were when the workflow was written."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self.modules: dict[str, tuple[str | None, list[str] | None, int]] = {}
        self.classes: Classes = {}

    def read(self, offset: int) -> Any:
        with open(self._path, "rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def piece(self, offset: int, sources: Sequence[tuple[str, Any]]) -> Any:
        def value(number: int) -> Any:
            return read_value(*sources[number], self.classes)

        classes, data = self.read(offset)
        if classes:
            self.classes.update(Reader(io.BytesIO(classes), self.classes, value).load())
        return Reader(io.BytesIO(data), self.classes, value).load()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        origin, folders, _offset = self.modules[name]
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location, spec.submodule_search_locations = origin is not None, folders
        return spec

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        origin, _, offset = self.modules[module.__name__]
        exec(compile(self.read(offset), origin or module.__name__, "exec", dont_inherit=True), vars(module))


def _prepare(pack: _Pack, context: dict[str, Any]) -> None:
    if sys.version_info[:2] != context["python"]:
        wanted = ".".join(map(str, context["python"]))
        sys.exit(
            f"This function needs Python {wanted}, not {sys.executable}. Name one with Workflow(python=...)."
        )
    sys.path[:1] = context["path"]
    pack.modules = context["modules"]
    sys.meta_path.insert(0, pack)
    try:
        __import__("cloudpickle")
    except ImportError:
        pack.modules.update(context["spare modules"])


def _store(path: str, kind: bytes, write: Callable[[IO[bytes]], object]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(f"{path}.tmp", "wb") as file:
        file.write(HEADER % (kind, VERSION))
        write(file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.tmp", path)


def _store_error(path: str, error: BaseException, pack: _Pack, context: dict[str, Any]) -> None:
    import linecache
    import traceback

    for name, offset in context["texts"].items():  # the files may have changed, and cells have none
        linecache.cache[name] = 0, None, pack.read(offset).splitlines(keepends=True), name
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    text = "".join(report.format())
    sys.stderr.write(text)
    stored = io.BytesIO()
    try:
        _dump(error, stored, pack.classes)
    except Exception:
        stored.truncate(0)
    _store(path, b"error", lambda file: file.write(pickle.dumps(text) + stored.getvalue()))


def main(path: str, offset: str) -> int:
    pack = _Pack(path)
    context_offset, target, function, arguments, pieces = pack.read(int(offset))
    context, target = pack.read(context_offset), os.path.abspath(target)
    if os.path.exists(target):  # from an earlier attempt
        os.unlink(target)
    _prepare(pack, context)
    try:
        called = pack.piece(*function)
        positional, named = pickle.loads(arguments)
        for slot, *piece in pieces:
            (named if isinstance(slot, str) else positional)[slot] = pack.piece(*piece)
        value = called(*positional, **named)
        _store(target, b"value", lambda file: _dump_value(value, file, pack.classes))
    except SystemExit as error:
        _store_error(target, error, pack, context)
        return error.code if isinstance(error.code, int) and error.code % 256 else 1
    except Exception as error:
        _store_error(target, error, pack, context)
        return 1
    return 0


def _dump_value(value: object, file: IO[bytes], classes: Classes) -> None:
    try:
        _dump(value, file, classes)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"the function returned a value that cannot be stored: {error}") from None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
