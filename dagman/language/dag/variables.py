"""VARS lines. They are checked when read, and kept as text until their node starts."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection
from functools import cached_property

from dagman.graph.groups import grouped
from dagman.graph.spec import Variable
from dagman.language.dag.words import DagLine

_NAME = r"""(?![Qq][Uu][Ee][Uu][Ee])\+?[^\s="'+]++"""
_QUOTED = r""""[^"\\]*+(?>(?:\\.[^"\\]*+)*)"|'[^'\\]*+(?>(?:\\.[^'\\]*+)*)'"""
_VALUE = rf"""(?:{_QUOTED}|[^\s"']++(?>(?:{_QUOTED}|[^\s"']++)*))"""
_SIDE = re.compile(r"(PREPEND|APPEND)\s++(?!=)", re.IGNORECASE)
_PAIR = re.compile(rf"({_NAME})\s*+=\s*+({_VALUE})(?:\s++|\Z)")
_ESCAPE = re.compile(r"\\(.)")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_LINES_PER_BUNDLE = 16

is_sound = re.compile(rf"(?>(?:(?i:{_SIDE.pattern}))?)(?>(?:{_NAME}\s*+=\s*+{_VALUE}(?:\s++|\Z))+)").fullmatch
NO_OWNER = 0


def read_assignments(line: DagLine) -> str:
    """The rest of a VARS line."""
    text = line.rest()
    if is_sound(text):
        return text
    position = side.end() if (side := _SIDE.match(text)) else 0
    while (pair := _PAIR.match(text, position)) and pair[2][0] not in _CURLY_QUOTES:
        position = pair.end()
    line.narrow(position)
    fault = text[position:]
    if fault.lower().startswith("queue"):
        raise line.error('the name of a variable cannot begin with "queue"', "Choose another name.")
    if fault.startswith("#"):
        raise line.error("a comment cannot follow a command", "Give the comment a line of its own.")
    if re.match(rf"{_NAME}\s*=\s*(?:{_QUOTED})[,;]", fault):
        raise line.error("only blanks separate variables", "Remove the mark after this value.")
    if re.match(rf"{_NAME}\s*=\s*[{_CURLY_QUOTES}]", fault):
        raise line.error("these are a word processor's curly quotes", 'Write plain ones: name="value".')
    if re.match(rf'{_NAME}\s*=\s*"', fault):
        hint = 'End it with a quote and a blank. Inside it, write \\" for a quote and \\\\ for a backslash.'
        raise line.error("this value's quotes do not match", hint)
    raise line.error('expected name="value"')


class VariableTable:
    """Lines are numbered in the order of reading, and stored in bundles: a string each would triple the memory."""

    def __init__(self) -> None:
        self.recent: list[str] = []
        self.owners = array("i")  # by line: one more than its node
        self._bundles: list[str] = []
        self._starts: list[int] = []
        self._shared: list[tuple[range, Collection[int]]] = []
        self._from_the_start: list[tuple[range, Collection[int]]] = []
        self.exempt: Collection[int] = ()  # from ALL_NODES
        self._last_asked: tuple[int, list[str]] = -1, []  # a node that starts is asked about twice in a row

    def add(self, text: str) -> int:
        self.recent.append(text)
        self.owners.append(NO_OWNER)
        return len(self.owners) - 1

    def assign(self, number: int, node: int) -> None:
        self.owners[number] = node + 1

    def share(self, nodes: range, numbers: Collection[int]) -> None:
        """Give these lines to all of these nodes. A range starts at 0, or after all those before it."""
        if numbers and nodes and not nodes.start:
            self._from_the_start.append((nodes, numbers))
        elif numbers and nodes:
            self._starts.append(nodes.start)
            self._shared.append((nodes, numbers))

    def pack(self) -> None:
        recent, whole = self.recent, len(self.recent) - len(self.recent) % _LINES_PER_BUNDLE
        starts = range(0, whole, _LINES_PER_BUNDLE)
        self._bundles += ["\n".join(recent[start : start + _LINES_PER_BUNDLE]) for start in starts]
        del recent[:whole]

    def of(self, node: int) -> list[Variable]:
        return [variable for line in self.lines_of(node) for variable in _parse(line)]

    def lines_of(self, node: int) -> list[str]:
        """Ask only when the whole DAG has been read."""
        asked, lines = self._last_asked
        if asked != node:
            lines = self._look_up(node)
            self._last_asked = node, lines
        return lines

    def _look_up(self, node: int) -> list[str]:
        numbers = self._by_owner(node + 1) if node < self._last_owner else []
        if self._from_the_start or self._shared:
            stretch = bisect_right(self._starts, node)
            for nodes, shared in self._from_the_start + self._shared[max(stretch - 1, 0) : stretch]:
                if node in nodes and node not in self.exempt:
                    numbers = sorted([*numbers, *shared])
        lines = []
        for number in numbers:
            bundle, offset = divmod(number, _LINES_PER_BUNDLE)
            if bundle < len(self._bundles):
                lines.append(self._bundles[bundle].split("\n", offset + 1)[offset])
            else:
                lines.append(self.recent[number - len(self._bundles) * _LINES_PER_BUNDLE])
        return lines

    @cached_property
    def _last_owner(self) -> int:
        return max(self.owners, default=NO_OWNER)

    @cached_property
    def _by_owner(self) -> Callable[[int], list[int]]:
        return grouped(self.owners, range(len(self.owners)), self._last_owner + 1)


def _parse(text: str) -> list[Variable]:
    side = _SIDE.match(text)
    append = side[1].upper() == "APPEND" if side else None
    return [
        Variable(f"My.{name[1:]}" if name[0] == "+" else name, _unquoted(value), append)
        for name, value in _PAIR.findall(text, side.end() if side else 0)
    ]


def _unquoted(value: str) -> str:
    if value[0] not in "\"'":
        return value
    return _ESCAPE.sub(r"\1", value[1:-1]) if "\\" in value else value[1:-1]
