"""Nodes, and the kinds of work that they do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import getitem
from types import CodeType
from typing import NamedTuple, Protocol, TypeAlias

from dagman.api.errors import place_at, refusal
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.spec import Inline, NodeSpec, Variable

Pairs = tuple[tuple[str, str], ...]


class NodeSettings(NamedTuple):
    """How a node is run, apart from its work. Nodes with equal options share one."""

    spec: NodeSpec = NodeSpec()
    environment: Pairs = ()
    commands: Pairs = ()  # in the submit language
    strict: bool = True  # a shell line runs under bash with -euo pipefail, and else under /bin/sh
    conda: str = ""  # an environment's name, its folder (which has a slash), or its file
    expands: bool = False  # it is the `writer` of an `Expansion`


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


class Expansion(NamedTuple):
    """A sub-DAG that exists only once the node `writer` has called the user's function and written it."""

    writer: "Node"


class WorkWithNodes(Protocol):
    """Work that refers to other nodes: a `Call` takes their values, and a `Wiring` runs them as a sub-DAG."""

    @property
    def nodes(self) -> Sequence["Node"]: ...


# A text is a shell line, and a list is a program with its arguments.
Work: TypeAlias = str | list[str] | WorkFromFile | StorkWork | Expansion | WorkWithNodes


class Node:
    """One step of a workflow, as its methods return it. Give it to `after=`, pass it to a Python function, which
    then receives its value, or look it up in a run. `node[key]` stands for that item of its value.

    `name`, `inputs` and `outputs` may be read.
    """

    __slots__ = (
        "after",
        "code",
        "has_case_twin",
        "index",
        "inputs",
        "name",
        "offset",
        "outputs",
        "passes_values_on",
        "settings",
        "temporary",
        "work",
    )

    # Filled in by the workflow, since a constructor would add a tenth to the time of building.
    name: str
    index: int
    work: Work
    settings: NodeSettings
    after: tuple["Node", ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    temporary: tuple[str, ...]  # among the outputs
    passes_values_on: bool  # set only on the nodes that do nothing else, as the list of a map
    code: CodeType  # with `offset`, the place in the user's code that added the node
    offset: int
    has_case_twin: bool  # set only if another node's name differs from its own only in case

    __iter__ = None  # or Python would iterate with __getitem__, for ever

    def __getitem__(self, key: object) -> "NodeItem":
        return NodeItem(self, key)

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


class NodeItem:
    """`node[key]`. In a pickle it becomes the node and a look-up, so a function receives the item itself."""

    __slots__ = ("key", "node", "whole")
    __iter__ = None

    def __init__(self, whole: "Node | NodeItem", key: object) -> None:
        self.whole, self.key = whole, key
        self.node: Node = whole if isinstance(whole, Node) else whole.node

    def __getitem__(self, key: object) -> "NodeItem":
        return NodeItem(self, key)

    def __reduce__(self) -> tuple[object, ...]:
        return getitem, (self.whole, self.key)

    def __repr__(self) -> str:
        return f"{self.whole!r}[{self.key!r}]"

    def __format__(self, spec: str) -> str:
        return format(self.node, spec)

    def __bool__(self) -> bool:
        hint = "Its value exists only when it has run: decide in a Python function, or in that of expand()."
        raise refusal(f"{self!r} is neither true nor false yet", hint)


def place_of(node: Node) -> Place:
    line = next((line for start, end, line in node.code.co_lines() if start <= node.offset < end), 0)
    return place_at(node.code.co_filename, line or 0)


def refusal_at(node: Node, message: str, hint: str = "") -> InvalidInput:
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


After: TypeAlias = Node | NodeItem | Iterable["After"]


class Edges(NamedTuple):
    """Every child waits for every parent."""

    parents: tuple[Node, ...]
    children: tuple[Node, ...]
    weak: bool = False
