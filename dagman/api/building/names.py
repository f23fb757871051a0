"""The names of nodes: checking those that users give, and making the others."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from zlib import crc32

from dagman.api.errors import refusal
from dagman.api.functions.calls import Call
from dagman.api.nodes import Node, NodeSettings, StorkWork, Work, WorkFromFile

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
    """Default names follow from what a node does, so that adding one node does not rename the others."""

    def __init__(self, taken: Mapping[str, Node]) -> None:
        self._taken = taken
        self._repeats: dict[str, int] = {}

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

    def name(self, text: str, work: "Work | None" = None, settings: NodeSettings | None = None) -> str:
        """Nodes with one text are told apart by what differs in their work, and only then by their order."""
        if "://" in text:
            text = _SECRETS_OF_A_URL.sub("", text)
        if self._secrets:
            text = self._secrets.sub("", text)
        stem = _NO_PART_OF_A_NAME.sub("_", text).strip("_.-") or "node"
        if len(stem) > _LONGEST_DEFAULT_NAME:
            stem = f"{stem[: _LONGEST_DEFAULT_NAME - 9]}_{crc32(stem.encode()):08x}"
        if work and settings and (first := self._taken.get(stem)):
            pairs = zip(_traits(work, settings), _traits(first.work, first.settings), strict=True)
            if different := [own for own, other in pairs if own != other]:
                stem += f"_{crc32(ascii(different).encode()):08x}"
        name = stem
        while name in self._taken or name.upper() in RESERVED:
            self._repeats[stem] = number = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{number}"
        return name


def _traits(work: Work, settings: NodeSettings) -> tuple[object, object, object]:
    if isinstance(work, Call):
        arguments = work.digest, [piece.digest for _, piece in work.pieces]
        return work.function.digest, arguments, settings.environment
    if isinstance(work, StorkWork):
        return work.value, work.removes, settings.environment
    return work if isinstance(work, str | list | WorkFromFile) else None, None, settings.environment


def name_of_call(function: object, arguments: Iterable[object]) -> str:
    """From the function's name, and those arguments that are short enough to tell calls apart."""
    function = getattr(function, "func", function)
    words = [getattr(function, "__name__", type(function).__name__)]
    for each in arguments:
        if isinstance(each, Node):
            words.append(each.name)
        elif isinstance(each, str | float | os.PathLike) or (isinstance(each, int) and abs(each) < 2**64):
            words.append(str(each)[:_LONGEST_SOURCE_OF_A_NAME])
    return " ".join(words)
