"""Nodes, the kinds of work that they do, and their names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import CodeType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from zlib import crc32

from dagman.api.errors import place_at, refusal
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.spec import Inline, NodeSpec, Variable

if TYPE_CHECKING:
    from dagman.api.building.wiring import Wiring
    from dagman.api.functions.calls import Call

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

Pairs = tuple[tuple[str, str], ...]


class Setup(NamedTuple):
    """How a node is run, apart from its work. Nodes with equal options share one."""

    spec: NodeSpec = NodeSpec()
    environment: Pairs = ()
    commands: Pairs = ()  # in the submit language


class WorkFromFile(NamedTuple):
    """Work that a file of the user's describes: a submit, Stork or DAG file, as the node's spec says."""

    source: str | Inline
    variables: tuple[Variable, ...] = ()


class StorkWork(NamedTuple):
    """Work for Stork."""

    kind: str
    attributes: Pairs
    value: str | None = None
    lot: "Node | None" = None  # the reserve node whose space it fills or releases
    removes: str | None = None


# A text is a shell line, a list is a program with its arguments, and a Wiring is a sub-DAG.
Work: TypeAlias = "str | list[str] | Call | WorkFromFile | StorkWork | Wiring"


class Node:
    """One step of a workflow, as its methods return it. Give it to `after=`, pass it to a Python function, which
    then receives its value, or look it up in a run.

    `name`, `inputs` and `outputs` may be read.
    """

    __slots__ = ("after", "code", "index", "inputs", "name", "offset", "outputs", "setup", "work")

    # Filled in by the workflow, since a constructor would add a tenth to the time of building.
    name: str
    index: int
    work: Work
    setup: Setup
    after: tuple["Node", ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    code: CodeType  # this and the offset in it: the call that made the node
    offset: int

    def __repr__(self) -> str:
        return f"<Node {self.name}>"

    def __format__(self, _: str) -> str:
        hint = (
            "Its value exists only when it has run: pass it to a Python function, or use its name or outputs."
        )
        raise refusal(f'the node "{self.name}" cannot be part of a text', hint)

    def __dir__(self) -> list[str]:
        """What a notebook offers to complete. The other attributes are this package's own."""
        return ["inputs", "name", "outputs"]


def place_of(node: Node) -> Place:
    line = next((line for start, end, line in node.code.co_lines() if start <= node.offset < end), 0)
    return place_at(node.code.co_filename, line or 0)


def fault(node: Node, message: str, hint: str = "") -> InvalidInput:
    """An error about the call that made the node."""
    return InvalidInput(Problem(message, place_of(node), hint))


class Part:
    """The nodes that one `Workflow.splice` has added. It can stand in `after=`, and `part[node]` gives the copy of
    a node of the spliced workflow, by that node or by its name."""

    def __init__(self, copies: Mapping[str, Node]) -> None:
        self._copies = copies

    def __getitem__(self, node: Node | str) -> Node:
        return self._copies[node.name if isinstance(node, Node) else node]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._copies.values())


After: TypeAlias = Node | Iterable["After"]


class Edges(NamedTuple):
    """Every child waits for every parent."""

    parents: tuple[Node, ...]
    children: tuple[Node, ...]
    weak: bool = False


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

    def name(self, text: str, work: "Work | None" = None, setup: Setup | None = None) -> str:
        """Nodes with one text are told apart by what differs in their work, and only then by their order."""
        if "://" in text:
            text = _SECRETS_OF_A_URL.sub("", text)
        if self._secrets:
            text = self._secrets.sub("", text)
        stem = _NO_PART_OF_A_NAME.sub("_", text).strip("_.-") or "node"
        if len(stem) > _LONGEST_DEFAULT_NAME:
            stem = f"{stem[: _LONGEST_DEFAULT_NAME - 9]}_{crc32(stem.encode()):08x}"
        if work and setup and (first := self._taken.get(stem)):
            pairs = zip(_traits(work, setup), _traits(first.work, first.setup), strict=True)
            if different := [own for own, other in pairs if own != other]:
                stem += f"_{crc32(ascii(different).encode()):08x}"
        name = stem
        while name in self._taken or name.upper() in RESERVED:
            self._repeats[stem] = number = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{number}"
        return name


def _traits(work: Work, setup: Setup) -> tuple[object, object, object]:
    from dagman.api.functions.calls import Call

    if isinstance(work, Call):
        arguments = work.digest, [piece.digest for _, piece in work.pieces]
        return work.function.digest, arguments, setup.environment
    if isinstance(work, StorkWork):
        return work.value, work.removes, setup.environment
    return work if isinstance(work, str | list | WorkFromFile) else None, None, setup.environment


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
