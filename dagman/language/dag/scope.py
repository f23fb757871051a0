"""One DAG file, or one copy of a splice: the names that it knows, and the lines that wait for a name."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from dagman.common.problems import InvalidInput, Problem, nearest
from dagman.graph.model import Graph
from dagman.graph.spec import NodeSpec, Role, category_named
from dagman.language.dag.settings import ONE_NODE_ONLY, SpecChange, check_role
from dagman.language.dag.variables import VariableTable
from dagman.language.dag.words import DagLine

ALL_NODES = "ALL_NODES"
RESERVED = {"PARENT", "CHILD", ALL_NODES}

_MOST_CACHED = 10_000
_MOST_CANDIDATES = 500

Fields = tuple[tuple[str, Any], ...]


class _ForAll(NamedTuple):
    fields: Fields
    turn: int
    overridden: set[int]  # by a later line of their own


class DagScope:
    """Its own nodes are numbered first, then those of its splices. Lines that name what is not declared yet
    wait in `deferred` until all of them are read."""

    def __init__(
        self, graph: Graph, variables: VariableTable, file: str, folder: str, prefix: str = ""
    ) -> None:
        self.graph, self.variables = graph, variables
        self.file, self.folder, self.prefix = file, folder, prefix
        self.category_prefix = ""
        self.outer: DagScope | None = None
        self.opener: DagLine | None = None  # its SPLICE line
        self.nodes: dict[str, int] = {} if prefix else graph.index  # the ordinary ones, by their plain names
        self.others: dict[str, int | DagScope] = {}  # splices, and nodes with a special role
        self.own = range(0)
        self.limits: dict[str, int] = {}
        self._categories: set[str] = set()  # that its CATEGORY lines give
        self.pins: dict[str, dict[int, list[int]]] = {"PIN_IN": {}, "PIN_OUT": {}}
        self.shared_variables: dict[str, int] = {}  # the number of each VARS ALL_NODES line, by its text
        self.deferred: list[Callable[[], object]] = []
        self.edges: list[range] = []
        self.entries: list[int] = []  # what an edge into the splice leads to
        self.exits: list[int] = []
        self._awaited: set[str] = set()
        self._for_all: dict[str, _ForAll] = {}
        self._turn = 0  # counts ALL_NODES lines, to tell which came before a node's own
        self._changed: dict[tuple[int, int], tuple[NodeSpec, NodeSpec, Fields]] = {}

    @property
    def splices(self) -> list["DagScope"]:
        return [each for each in self.others.values() if isinstance(each, DagScope)]

    @property
    def all_nodes(self) -> range:
        """What ALL_NODES means: as under DAGMan, those of earlier DAG files too, but never those of its splices."""
        return self.own if self.outer else range(self.own.stop)

    # Names

    def check_new(self, line: DagLine, name: str) -> None:
        if name.upper() in RESERVED:
            raise line.error(
                f"{name.upper()} is a word of the language, and cannot be a name", "Choose another."
            )
        if "+" in name:
            raise line.error('a name cannot hold "+", which joins a splice to its nodes', "Choose another.")
        if (first := self.nodes.get(name, self.others.get(name))) is not None:
            place = self.graph.place(first) if isinstance(first, int) else first.opener and first.opener.place
            where = f"{place.file}:{place.line}" if place else self.file
            raise line.error(f'"{name}" is declared already, at {where}', "Give one of them another name.")

    def node(self, line: DagLine, name: str) -> int:
        found = self._find(line, name)
        if isinstance(found, DagScope):
            hint = "Put the line in the splice's file, with ALL_NODES, or make it a SUBDAG EXTERNAL."
            raise line.error(f'"{name}" is a splice, and this command needs a node', hint, at=name)
        return found

    def splice(self, line: DagLine, name: str) -> "DagScope":
        found = self._find(line, name)
        if not isinstance(found, DagScope):
            raise line.error(f'"{name}" is a node, and this command needs a splice', at=name)
        return found

    def _find(self, line: DagLine, name: str) -> "int | DagScope":
        found = self.nodes.get(name, self.others.get(name))
        if "+" in name and isinstance(self.others.get(name.partition("+")[0]), DagScope):
            hint = "Name the whole splice, move the line into its file, or use PIN_IN and PIN_OUT."
            raise line.error("a node of a splice cannot be named from outside", hint, at=name)
        if found is None:
            raise line.error(f'no node is named "{name[:100]}"', self._guess(name), at=name)
        return found

    def _guess(self, name: str) -> str:
        if name.startswith("#"):
            return "Give a comment a line of its own."
        names = islice(chain(self.others, self.nodes), 200 * _MOST_CANDIDATES)
        if guess := nearest(
            name, islice((each for each in names if abs(len(each) - len(name)) < 4), _MOST_CANDIDATES)
        ):
            node = self.nodes.get(guess)
            return f'Did you mean "{guess}"' + ("?" if node is None else f" (line {self.graph.lines[node]})?")
        return "Declare it with a JOB line. Names are case sensitive."

    # Settings

    def change(self, line: DagLine, change: SpecChange) -> None:
        name, fields, turn = *change, self._turn
        if line.command == "CATEGORY":
            self._categories.add(fields[0][1])
        if name.upper() == ALL_NODES:
            if line.command in ONE_NODE_ONLY:
                raise line.error(f"{line.command} cannot take ALL_NODES", "Name the node.")
            self._turn += 1
            self._for_all[fields[0][0]] = _ForAll(fields, self._turn, set())
        elif not self.change_at_once(name, fields):
            self._awaited.add(name)
            self.deferred.append(lambda: self._change_late(line, name, fields, turn))

    def change_at_once(self, name: str, fields: Fields) -> bool:
        """False if the name is not yet that of an ordinary node, or an earlier line about it is still waiting."""
        node = self.nodes.get(name)
        if node is None or name in self._awaited:
            return False
        self._apply((node,), fields)
        if self._for_all and (shared := self._for_all.get(fields[0][0])):
            shared.overridden.add(node)
        return True

    def _change_late(self, line: DagLine, name: str, fields: Fields, turn: int) -> None:
        if line.command == "CATEGORY" and self._takes_as_limit(line, name):
            return
        node = self.node(line, name)
        check_role(line, name, self.graph.specs[node].role)
        self._apply((node,), fields)
        if (shared := self._for_all.get(fields[0][0])) and turn >= shared.turn:
            shared.overridden.add(node)

    def _takes_as_limit(self, line: DagLine, name: str) -> bool:
        """htcondor2.dags writes `CATEGORY name 2` where it means MAXJOBS."""
        category, limit = category_named(name, self.category_prefix), line.text.split()[-1]
        is_a_node = name in self.nodes or name in self.others
        if is_a_node or category not in self._categories or not limit.isdecimal():
            return False
        self.limits.setdefault(category, line.as_integer(limit, "the limit", 0))
        return True

    def _apply(self, nodes: Iterable[int], fields: Fields) -> None:
        """Nodes that were alike stay one object. The cache holds what it has the ids of, so none is reused."""
        specs, cache = self.graph.specs, self._changed
        for node in nodes:
            spec = specs[node]
            known = cache.get(key := (id(spec), id(fields)))
            if known is None:
                if len(cache) >= _MOST_CACHED:
                    cache.clear()
                known = cache[key] = (spec._replace(**dict(fields)), spec, fields)
            specs[node] = known[0]

    # Edges

    def connect(self, line: DagLine, parents: Sequence[str], children: Sequence[str], *, weak: bool) -> None:
        problems: list[Problem] = []
        ends = []
        for names, side in ((parents, "exits"), (children, "entries")):
            nodes: list[int] = []
            for name in names:
                try:
                    nodes += self._ends_of(line, name, side)
                except InvalidInput as error:
                    problems += error.problems
                    if len(problems) >= 10:
                        break
            ends.append(nodes)
        if problems:
            raise InvalidInput(*problems)
        self.graph.connect(*ends, weak=weak)

    def _ends_of(self, line: DagLine, name: str, side: str) -> Sequence[int]:
        found = self._find(line, name)
        if isinstance(found, DagScope):
            return found.exits if side == "exits" else found.entries
        if (role := self.graph.specs[found].role) is not Role.NORMAL:
            raise line.error(
                f'the {role.name} node "{name}" cannot have edges', "Take it off this line.", at=name
            )
        return (found,)

    def connect_pins(self, line: DagLine, first: str, second: str) -> None:
        above, below = self.splice(line, first), self.splice(line, second)
        outs, ins = above.pins["PIN_OUT"], below.pins["PIN_IN"]
        if not outs or sorted(outs) != sorted(ins) or max(outs) != len(outs):
            message = f'the PIN_OUT numbers of "{first}" are {sorted(outs)}, and the PIN_IN of "{second}" {sorted(ins)}'
            raise line.error(message, "Both must run from 1 to the same number.")
        if loose := sorted(set(below.entries).difference(*ins.values())):
            name = self.graph.names[loose[0]]
            raise line.error(f'"{name}" has no parent and is on no pin', "Give it a PIN_IN line.")
        for pin, parents in outs.items():
            self.graph.connect(parents, ins[pin])

    # When its splices are finished, and its deferred lines have run

    def finish(self) -> None:
        graph = self.graph
        special = set(graph.special[bisect_left(graph.special, self.all_nodes.start) :])
        for fields, _, overridden in self._for_all.values():
            self._apply(
                (node for node in self.all_nodes if node not in overridden and node not in special), fields
            )
        if self.outer:
            ordinary = [node for node in self.own if node not in special]
            tails, heads = (
                {end for at in self.edges for end in ends[at.start : at.stop]}
                for ends in (graph.tails, graph.heads)
            )
            inner = self.splices
            self.entries = [
                node for node in chain(ordinary, *(each.entries for each in inner)) if node not in heads
            ]
            self.exits = [
                node for node in chain(ordinary, *(each.exits for each in inner)) if node not in tails
            ]
        self.others.clear()
