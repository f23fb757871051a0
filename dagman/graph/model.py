"""A DAG as arrays: a node is an integer, and what nodes share is stored once."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import lt
from typing import NamedTuple

from dagman.common.problems import Place, Problem
from dagman.graph.groups import count, grouped
from dagman.graph.spec import Inline, NodeSpec, Role, Variable


class Graph:
    """Nodes are numbered from 0 in the order of their declaration.

    Numbers from `len(names)` up are junctions. A junction stands between the m parents and n children of
    one PARENT line, so that the line costs m + n edges. It has no name, and passes as soon as it may start.
    An edge that is stated twice may be stored twice, and then counts twice in `parent_counts`.

    The reader fills it in and calls `seal`. What is derived from the edges is worked out when first needed.
    """

    def __init__(
        self,
        variables: Callable[[int], list[Variable]],
        variable_lines: Callable[[int], list[str]] = lambda _: [],
    ) -> None:
        self.names: list[str] = []
        self.index: dict[str, int] = {}
        self.specs: list[NodeSpec] = []
        self.sources: list[str | Inline] = []  # each node's submit, Stork or DAG file, relative to its folder
        self.variables = variables  # a node's VARS, those of ALL_NODES included, in the order of their lines
        self.variable_lines = variable_lines  # the same as they are written, which is quicker
        self.special: list[int] = []  # FINAL, SERVICE and PROVISIONER nodes
        self.lines = array("I")  # of each node's declaration
        self.files: list[tuple[int, str]] = []  # the first node of each stretch, and the file that has it
        self.tails, self.heads = array("i"), array("i")  # of every edge, weak ones too
        self.weak_edges: set[int] = set()
        self.junctions = 0

    def connect(self, parents: Sequence[int], children: Sequence[int], *, weak: bool = False) -> None:
        if len(parents) > 1 and len(children) > 1:
            self.junctions += 1
            junction = [-self.junctions]  # counted from the end, until `seal` knows where that is
            self.connect(parents, junction, weak=weak)
            self.connect(junction, children)
            return
        first = len(self.tails)
        for parent in parents:
            for child in children:
                self.tails.append(parent)
                self.heads.append(child)
        if weak:
            self.weak_edges.update(range(first, len(self.tails)))

    def seal(self) -> None:
        if self.junctions:
            from_the_end = self.vertices.__rmod__
            self.tails = array("i", map(from_the_end, self.tails))
            self.heads = array("i", map(from_the_end, self.heads))

    @property
    def vertices(self) -> int:
        return len(self.names) + self.junctions

    @cached_property
    def is_in_order(self) -> bool:
        """Whether parents are declared before their children. Generated DAGs mostly are, and then need no search."""
        return all(map(lt, self.tails, self.heads))

    @cached_property
    def parent_counts(self) -> Sequence[int]:
        """By node or junction: the edges into it, strong and weak."""
        return count(self.heads, self.vertices)

    @cached_property
    def children(self) -> Callable[[int], Sequence[int]]:
        """The nodes and junctions that need this one to succeed, in the order in which they get ready."""
        tails, heads = self.tails, self.heads
        if self.weak_edges:
            strong = [edge for edge in range(len(tails)) if edge not in self.weak_edges]
            tails, heads = (array("i", map(ends.__getitem__, strong)) for ends in (tails, heads))
        return grouped(tails, heads, self.vertices)

    @cached_property
    def weak_children(self) -> dict[int, list[int]]:
        """By node, for the few that have any."""
        weak: dict[int, list[int]] = {}
        for edge in sorted(self.weak_edges, key=self.heads.__getitem__):
            weak.setdefault(self.tails[edge], []).append(self.heads[edge])
        return weak

    def successors(self, vertex: int) -> Sequence[int]:
        """Its children, strong and weak."""
        weak = self.weak_children.get(vertex)
        return [*self.children(vertex), *weak] if weak else self.children(vertex)

    @cached_property
    def predecessors(self) -> Callable[[int], Sequence[int]]:
        """The nodes and junctions that it waits for, strong or weak."""
        return grouped(self.heads, self.tails, self.vertices)

    def parents(self, node: int) -> list[int]:
        """The nodes that it waits for, strong or weak, through junctions, each once."""
        size, parents = len(self.names), set()
        for vertex in self.predecessors(node):
            if vertex < size:
                parents.add(vertex)
            else:
                parents.update(self.predecessors(vertex))
        return sorted(parents)

    @cached_property
    def samples(self) -> list[int]:
        """One node for each of the specs, which are few where nodes are many."""
        last_to_first = range(len(self.specs) - 1, -1, -1)
        return sorted(dict(zip(map(id, reversed(self.specs)), last_to_first, strict=True)).values())

    def with_role(self, role: Role) -> list[int]:
        return [node for node in self.special if self.specs[node].role is role]

    def place(self, node: int) -> Place:
        """Where it is declared."""
        stretch = bisect_right(self.files, node, key=lambda each: each[0]) - 1
        return Place(self.files[stretch][1], self.lines[node])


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
    attributes: dict[str, str] = field(default_factory=dict)  # of SET_JOB_ATTR, by lower-case name
    warnings: list[Problem] = field(default_factory=list)
    # Of a lone submit file, by node: which of the file's clusters its job is in, and its $(Process).
    job_ids: Sequence[tuple[int, int]] = ()
    is_queue: bool = False  # each node is a cluster that condor_submit has added

    def lone_job_id(self, dag_id: int, node: int) -> tuple[int, int]:
        """The file's first cluster has the id of the DAG."""
        cluster, process = self.job_ids[node]
        return dag_id + cluster, process
