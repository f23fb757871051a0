"""Regular expressions, matched in counted steps.

`re` cannot be stopped, and a pattern such as (a+)+$ would keep the manager busy for years. So `re` only
parses the pattern, and a small backtracking matcher, which pays for each step, runs it.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias

Groups: TypeAlias = tuple[int, ...]  # the start and end of the match and of each group, or -1
Spend: TypeAlias = Callable[[int], None]
Node: TypeAlias = tuple[str, Any]
Remainder: TypeAlias = "tuple[Node, Remainder] | None"  # what is left to match, as a linked list
State: TypeAlias = tuple[Remainder, int, Groups]
# Loops that were tried at a position, by the identity of what follows, which the value keeps alive.
Failures: TypeAlias = dict[tuple[int, int, int], Remainder]

_OPTIONS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
# PCRE's spellings that `re` lacks, or reads otherwise.
_SPELLINGS = {
    b"[:alnum:]": b"0-9A-Za-z",
    b"[:alpha:]": b"A-Za-z",
    b"[:blank:]": rb" \t",
    b"[:cntrl:]": rb"\x00-\x1f\x7f",
    b"[:digit:]": b"0-9",
    b"[:graph:]": b"!-~",
    b"[:lower:]": b"a-z",
    b"[:print:]": b" -~",
    b"[:punct:]": rb"!-/:-@\[-`{-~",
    b"[:space:]": rb"\s",
    b"[:upper:]": b"A-Z",
    b"[:word:]": rb"\w",
    b"[:xdigit:]": b"0-9A-Fa-f",
    rb"\z": rb"\Z",
    rb"\Z": rb"(?=\n?\Z)",
    rb"\h": rb"[ \t]",
    b"(?<": b"(?P<",
}
_SPELLING = re.compile(rb"(?s)\\Q(.*?)(?:\\E|\Z)|\\.|\[:[a-z]++:\]|\(\?<(?![=!])")
_OPEN_ENDED = 10**8  # turns of a loop: more than any string has bytes
_WITHOUT_CHOICE = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT")


@lru_cache(maxsize=128)
def compile_regex(pattern: bytes, options: str) -> "Regex | None":
    """None if the pattern is not valid."""
    flags = sum(flag for letter, flag in _OPTIONS.items() if letter in options)
    try:
        with warnings.catch_warnings(action="ignore"):
            return Regex(_parser.parse(_SPELLING.sub(_respelled, pattern), flags))
    except (re.error, OverflowError, ValueError):
        return None


def _respelled(found: re.Match[bytes]) -> bytes:
    return _SPELLINGS.get(found[0], found[0]) if found[1] is None else re.escape(found[1])


class Regex:
    def __init__(self, parsed: Any) -> None:
        self._unmatched: Groups = (-1,) * (2 * parsed.state.groups)
        self._refers_back = False
        self._program = _linked([("mark", 0), *self._nodes(parsed, parsed.state.flags), ("mark", 1)], None)

    def search(self, text: bytes, spend: Spend, start: int = 0) -> Groups | None:
        matcher = _Matcher(text, spend)
        failed: Failures | None = None if self._refers_back else {}
        for position in range(start, len(text) + 1):
            if end := matcher.run((self._program, position, self._unmatched), failed):
                return end[2]
        return None

    def _nodes(self, parsed: Any, flags: int) -> list[Node]:
        """A run of characters and anchors leaves nothing to try again, so `re` matches it in one step."""
        nodes: list[Node] = []
        run: list[Any] = []
        for item in [*parsed, None]:
            if item and item[0].name in _WITHOUT_CHOICE:
                run.append(item)
                continue
            if run:
                state = _parser.State()
                state.flags = flags
                nodes.append(
                    ("run", (_compiler.compile(_parser.SubPattern(state, run), flags).match, len(run)))
                )
                run = []
            if item:
                nodes += self._compound(item[0].name, item[1], flags)
        return nodes

    def _compound(self, kind: str, parts: Any, flags: int) -> list[Node]:
        match kind:
            case "SUBPATTERN":
                group, added, removed, body = parts
                nodes = self._nodes(body, (flags | added) & ~removed)
                return [("mark", 2 * group), *nodes, ("mark", 2 * group + 1)] if group else nodes
            case "BRANCH":
                return [("either", [self._nodes(branch, flags) for branch in parts[1]])]
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                fewest, most, body = parts
                repeat = ("repeat", (self._nodes(body, flags), fewest, most, kind != "MIN_REPEAT", -1))
                return [("atomic", [repeat]) if kind == "POSSESSIVE_REPEAT" else repeat]
            case "ATOMIC_GROUP":
                return [("atomic", self._nodes(parts, flags))]
            case "ASSERT" | "ASSERT_NOT":
                direction, body = parts
                shortest, longest = body.getwidth() if direction < 0 else (0, 0)
                if shortest == longest:
                    return [("look", (self._nodes(body, flags), shortest, kind == "ASSERT"))]
            case "GROUPREF":
                self._refers_back = True
                return [("again", (parts, flags & re.IGNORECASE))]
            case "FAILURE":
                return [("either", [])]
        raise re.error(f"{kind} is not supported")


def _linked(nodes: Sequence[Node], rest: Remainder) -> Remainder:
    for node in reversed(nodes):
        rest = (node, rest)
    return rest


def _tried_before(node: Node, rest: Remainder, position: int, failed: Failures) -> bool:
    """An open-ended loop that failed here fails again. Knowing so keeps .*a.*b linear."""
    if node[0] != "repeat":
        return False
    body, fewest, most, _, last_position = node[1]
    if fewest > 0 or most < _OPEN_ENDED or position == last_position:
        return False
    key = (id(body), id(rest), position)
    known = key in failed
    failed[key] = rest
    return known


class _Matcher:
    def __init__(self, text: bytes, spend: Spend) -> None:
        self.text, self.spend = text, spend

    def run(self, first: State, failed: Failures | None = None) -> State | None:
        """The first state that has nothing left to match."""
        untried = [first]
        while untried:
            remainder, position, groups = state = untried.pop()
            if remainder is None:
                return state
            self.spend(1)
            if failed is None or not _tried_before(*remainder, position, failed):
                untried += reversed([*self.successors(*remainder, position, groups)])
        return None

    def successors(self, node: Node, rest: Remainder, position: int, groups: Groups) -> Iterator[State]:
        """The ways to get past one node, the preferred one first."""
        kind, parts = node
        match kind:
            case "run":
                match, length = parts
                self.spend(length // 100)
                if found := match(self.text, position):
                    yield rest, found.end(), groups
            case "mark":
                self.spend(len(groups) // 20)
                yield rest, position, (*groups[:parts], position, *groups[parts + 1 :])
            case "either":
                yield from ((self.then(branch, rest), position, groups) for branch in parts)
            case "repeat":
                yield from (
                    (remainder, position, groups) for remainder in self.repeats(parts, rest, position)
                )
            case "atomic":
                if end := self.run((self.then(parts, None), position, groups)):
                    yield rest, end[1], end[2]
            case "look":
                body, behind, wanted = parts
                end = (
                    self.run((self.then(body, None), position - behind, groups))
                    if behind <= position
                    else None
                )
                if bool(end) == wanted:
                    yield rest, position, end[2] if end else groups
            case "again":
                group, any_case = parts
                begin, stop = groups[2 * group : 2 * group + 2]
                earlier, here = self.text[begin:stop], self.text[position : position + stop - begin]
                self.spend(len(earlier) // 100)
                if stop >= 0 and (earlier.lower() == here.lower() if any_case else earlier == here):
                    yield rest, position + len(here), groups

    def repeats(self, parts: Any, rest: Remainder, position: int) -> list[Remainder]:
        body, fewest, most, greedy, last_position = parts
        if most == 0 or (fewest <= 0 and position == last_position):  # an empty turn ends the loop
            return [rest]
        again = ("repeat", (body, fewest - 1, most - 1, greedy, position))
        once_more = self.then(body, (again, rest))
        return [once_more] if fewest > 0 else [once_more, rest] if greedy else [rest, once_more]

    def then(self, nodes: Sequence[Node], rest: Remainder) -> Remainder:
        self.spend(len(nodes) // 4 + 1)
        return _linked(nodes, rest)
