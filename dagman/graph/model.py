"""A DAG as arrays: a node is an integer, and what nodes share is stored once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dagman.graph.spec import Inline, NodeSpec, Variable
from dagman.problems import Place, Problem


class Graph:
    """Nodes are numbered from 0 in the order of their declaration.

    Numbers from `len(names)` up are junctions. A junction stands between the m parents and n children of
    one PARENT line, so that the line costs m + n edges. It has no name, and passes as soon as it may start.
    An edge that is stated twice may be stored twice, and then counts twice in `parent_counts`.
    """

    names: list[str]
    index: Mapping[str, int]
    specs: Sequence[NodeSpec]
    sources: Sequence[str | Inline]  # each node's submit, Stork or DAG file, relative to its folder
    parent_counts: Sequence[int]  # by node or junction: the edges into it, strong and weak
    weak_children: Mapping[int, Sequence[int]]  # by node, for the few that have any

    def children(self, vertex: int) -> Sequence[int]:
        """The nodes and junctions that need this one to succeed, in the order in which they get ready."""
        raise NotImplementedError

    def parents(self, node: int) -> list[int]:
        """The nodes that it waits for, strong or weak, through junctions, each once."""
        raise NotImplementedError

    def variables(self, node: int) -> list[Variable]:
        """Its VARS, those of ALL_NODES included, in the order in which they take effect."""
        raise NotImplementedError

    def place(self, node: int) -> Place:
        """Where it is declared."""
        raise NotImplementedError


class DotFile(NamedTuple):
    path: str
    update: bool = False
    overwrite: bool = True
    include: str | None = None


class StatusFile(NamedTuple):
    path: str
    min_seconds: int = 60
    always_update: bool = False
    compact: bool = False


@dataclass(slots=True)
class Dag:
    """One or more DAG files, read as one workflow."""

    files: tuple[str, ...]  # absolute; the first gives its name to the rescue files
    folder: str  # absolute: the working folder, from which relative paths start
    graph: Graph
    category_limits: dict[str, int] = field(default_factory=dict)
    config: str | None = None  # absolute, like the three files below
    dot: DotFile | None = None
    status_file: StatusFile | None = None
    jobstate_log: str | None = None
    env_get: list[str] = field(default_factory=list)
    env_set: dict[str, str] = field(default_factory=dict)
    warnings: list[Problem] = field(default_factory=list)
