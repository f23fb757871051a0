"""The names of nodes: checking those that users give, and making the others."""

import json
import linecache
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from glob import glob
from types import FunctionType
from typing import Any
from zlib import crc32

from dagman.api.errors import refusal, users_frame
from dagman.api.functions.calls import Call
from dagman.api.functions.fingerprint import SCALARS
from dagman.api.nodes import Expansion, Node, NodeItem, NodeSettings, StorkWork, Work, WorkFromFile
from dagman.common.problems import Place
from dagman.common.versions import refuse_newer
from dagman.folder.layout import shown

NAMES_FILE = "names.json"
VERSION = 1
RESERVED = frozenset({"PARENT", "CHILD", "ALL_NODES"})
LONGEST_NAME = 200  # in bytes: it becomes part of the names of files
_LONGEST_DEFAULT_NAME = 48
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|(\b|_)(PASS|KEY|APIKEY))(_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 8
_ENOUGH_OF_A_SECRET = 24
_LONGEST_SOURCE_OF_A_NAME = 1000
_SECRETS_OF_A_URL = re.compile(r"(?<=://)[^/\s]{0,2000}@|\?\S+")
_NAME = re.compile(r"\w[\w.-]*")
_NO_PART_OF_A_NAME = re.compile(r"[^\w.-]+")


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name.upper() in RESERVED:
        hint = "Use letters, digits and _ . -, and none of the words PARENT, CHILD and ALL_NODES."
        raise refusal(f"{name!r:.80} cannot be the name of a {what}", hint)
    if len(name.encode()) > LONGEST_NAME:
        raise refusal(f"the name of a {what} may be at most {LONGEST_NAME} bytes long", "Shorten it.")


class Namer:
    """Makes default names, such that adding or moving a node does not rename the others and make them run again.

    A name is a text about the node's work, with a digest of the data that the text leaves out. Where two nodes get
    the same one all the same, the later gains a digest of what differs. NAME.files/names.json remembers which of
    them had the plain name, for when the script adds them in another order. For a call that has no such twin yet, it
    remembers the line that added it: while the script still has that line, another line does not get the name.
    """

    def __init__(self, taken: Mapping[str, Node], prefix: str | None = None) -> None:
        """`prefix` is the workflow's folder and name, if it may have run."""
        self._taken, self._prefix = taken, prefix
        self._repeats: dict[str, int] = {}
        self._has_seen_data = False
        # By plain name, digests of the line and the traits of the first call that each line has added.
        self._lines: dict[str, tuple[str, dict[str, str]]] = {}
        self._places: set[tuple[str, int]] = set()

    @cached_property
    def _stored(self) -> dict[str, Any]:
        path = f"{self._prefix}.files/{NAMES_FILE}"
        if self._prefix:
            with suppress(OSError, ValueError, TypeError, KeyError), open(path, "rb") as file:
                stored = json.load(file)
                refuse_newer("list of names", stored["version"], VERSION, Place(shown(path)))
                names = {"plain": dict(stored["plain"]), "lines": dict(stored.get("lines", {}))}
                return {"without digests": bool(stored["without digests"]), **names}
        return {"without digests": self._was_run_by_first_release(), "plain": {}, "lines": {}}

    def _was_run_by_first_release(self) -> bool:
        """Its results are stored under names without the digest of data. A workflow that has never run by itself
        may be a splice or sub-DAG of any other in its folder."""
        if self._prefix is None:
            return False
        if os.path.isdir(f"{self._prefix}.dag.run"):
            return os.path.exists(f"{self._prefix}.dag.run/python")
        return bool(glob("*.dag.run/python", root_dir=os.path.dirname(self._prefix)))

    def to_store(self) -> bytes:
        """The content of NAMES_FILE, or nothing if no name depends on it."""
        is_needed = self._has_seen_data or self._stored["plain"] or self._lines
        stored = {"version": VERSION, **self._stored, "lines": self._lines}
        return json.dumps(stored).encode() if is_needed else b""

    def forget_repeats(self) -> None:
        """For when nodes have been taken away, and their numbers are free."""
        self._repeats.clear()

    @cached_property
    def _secrets(self) -> re.Pattern[str] | None:
        """Finds the values of the script's secret variables, also where they were cut short.
        A batch system shows a node's name to everyone who lists its queue."""
        patterns = [
            rf"{re.escape(value)}|{re.escape(value[:_ENOUGH_OF_A_SECRET])}\S*"
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET and value[0] != "/"
        ]
        return re.compile("|".join(patterns)) if patterns else None

    def name(
        self, text: str, work: Work | None = None, settings: NodeSettings | None = None, data: object = None
    ) -> str:
        """`data` is whatever the work is given and the text does not show. Only equal nodes are numbered."""
        stem = self.stem(text, settings, data)
        if work and settings:
            stem = self._told_apart(stem, work, settings)
        name = stem
        while name in self._taken or name.upper() in RESERVED:
            self._repeats[stem] = number = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{number}"
        return name

    def stem(self, text: str, settings: NodeSettings | None = None, data: object = None) -> str:
        """The name that follows from the node alone."""
        if "://" in text:
            text = _SECRETS_OF_A_URL.sub("", text)
        if self._secrets:
            text = self._secrets.sub("", text)
        stem = _NO_PART_OF_A_NAME.sub("_", text).strip("_.-") or "node"
        if len(stem) > _LONGEST_DEFAULT_NAME:
            stem = f"{stem[: _LONGEST_DEFAULT_NAME - 9]}_{crc32(stem.encode()):08x}"
        environment = settings and settings.environment
        if data or environment:
            self._has_seen_data = True
            if not self._stored["without digests"]:
                stem += f"_{_digest((data, environment or None))}"
        return stem

    def _told_apart(self, stem: str, work: Work, settings: NodeSettings) -> str:
        # By name, a digest of each trait in which others have differed from the node that had the plain name.
        remembered: dict[str, dict[str, str]] = self._stored["plain"]
        first = self._taken.get(stem)
        if isinstance(work, Call) and not (first or stem in remembered):
            self._note_line(stem, work, settings)
        if not (first or stem in remembered):
            return stem
        traits, plain = _traits(work, settings), remembered.get(stem, {})
        for kind, trait in _traits(first.work, first.settings).items() if first else ():
            if trait != traits[kind]:
                plain[kind], remembered[stem] = _digest(trait), plain
        different = [
            trait for kind, trait in traits.items() if kind in plain and plain[kind] != _digest(trait)
        ]
        return f"{stem}_{_digest(different)}" if different else stem

    def _note_line(self, stem: str, work: Call, settings: NodeSettings) -> None:
        """If another line had this name and is still there, this call is its twin, though it comes first."""
        frame = users_frame()
        file = frame.f_code.co_filename
        place = file, frame.f_lasti
        if place in self._places and stem not in self._stored["lines"]:
            return
        self._places.add(place)
        lines = linecache.getlines(file)
        line = _digest(linecache.getline(file, frame.f_lineno).strip())
        traits = {kind: _digest(trait) for kind, trait in _traits(work, settings).items()}
        owner, its_traits = self._stored["lines"].get(stem, (line, traits))
        differing = {kind: digest for kind, digest in its_traits.items() if digest != traits.get(kind)}
        if owner != line and differing and owner in (_digest(each.strip()) for each in lines):
            self._stored["plain"][stem] = differing
        else:
            self._lines[stem] = line, traits


def _digest(value: object) -> str:
    return f"{crc32(ascii(value).encode()):08x}"


def _traits(work: Work, settings: NodeSettings) -> dict[str, object]:
    if isinstance(work, Expansion):
        work = work.writer.work
    what: object = work if isinstance(work, str | list | WorkFromFile) else None
    arguments: object = None
    if isinstance(work, Call):
        what, arguments = work.function.digest, (work.digest, [piece.digest for _, piece in work.pieces])
    elif isinstance(work, StorkWork):
        what, arguments = work.value, work.removes
    software = settings.conda, dict(settings.commands).get("container_image")
    return {"work": what, "arguments": arguments, "environment": settings.environment, "software": software}


def describe_call(
    label: str, function: object, arguments: Iterable[object], call: Call
) -> tuple[str, object]:
    """A text of the label and the short arguments, and the data that this leaves out.

    Lists of nodes are no such data, so that `sum` keeps its name when it gains a term.
    """
    words = [label]
    is_all_shown = True
    for each in arguments:
        if (word := _word_for(each)) is not None:
            words.append(word)
        elif each is not None:
            is_all_shown = False
    data: list[object] = [] if is_all_shown else [each.digest for _, each in call.pieces if not each.nodes]
    return " ".join(words), data + _bound_values(function)


def adds_nothing_to_a_name(arguments: Iterable[object]) -> bool:
    words = (_word_for(each) or "" for each in arguments)
    return not any(_NO_PART_OF_A_NAME.sub("", word).strip("_.-") for word in words)


def function_name(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _word_for(value: object) -> str | None:
    """How an argument is shown in a name, if it is."""
    if isinstance(value, Node):
        return value.name
    if isinstance(value, NodeItem):
        return f"{_word_for(value.whole)} {_word_for(value.key) or ''}"
    if isinstance(value, str | float | os.PathLike) or (isinstance(value, int) and abs(value) < 2**64):
        return str(value)[:_LONGEST_SOURCE_OF_A_NAME]
    return None


def _bound_values(function: object) -> list[object]:
    """The texts and numbers that a loop gives to each of its lambdas or partial functions."""
    values: list[object] = []
    if isinstance(function, partial):
        values += (*function.args, *function.keywords.values())
    elif isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        values += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                values.append(cell.cell_contents)
    return [each for each in values if type(each) in SCALARS]
