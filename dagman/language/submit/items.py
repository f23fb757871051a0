"""The `queue` statement: how many jobs, and the variables of each."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from dagman.language.submit import expressions, limits
from dagman.language.submit.reading import Outside
from dagman.language.submit.scope import Scope
from dagman.language.submit.sources import read_text
from dagman.language.submit.syntax import BLANKS, Queue, logical_lines, standard_name
from dagman.language.submit.templates import BadValue
from dagman.problems import Problem

_KEYWORD = re.compile(r"(?:^|(?<=[\s,]))(in|from|matching)(?=[\s(\[]|$)", re.I)
_NAME = re.compile(r"\+?[A-Za-z_][\w.]*", re.A)
_KIND = re.compile(r"\s*(?:(files?|dirs?|any|table)(?=[\s(\[]))?\s*", re.I)
_BOUND = r"\s*+(-?[0-9]{1,18})?\s*+"
_SLICE = re.compile(rf"\[{_BOUND}(?::{_BOUND})?(?::{_BOUND})?\]\s*")
_ITEM = re.compile(r"[^, \t\n]+")
_FIELD_GAP = re.compile(r"[ \t]*+,[ \t]*|[ \t]+")
_COMMA = re.compile(",")
_UNIT_SEPARATOR = "\x1f"


class Items(NamedTuple):
    repeats: int  # jobs for each row
    names: tuple[str, ...] = ()
    rows: Sequence[tuple[int, str]] = ((0, ""),)  # each with its place in the whole list
    separator: re.Pattern[str] = _FIELD_GAP

    def variables(self, row: str) -> dict[str, str]:
        """The last name takes the rest of the row, and names that are left over are empty."""
        if len(self.names) < 2:
            return dict.fromkeys(self.names, row)
        if _UNIT_SEPARATOR in row:
            fields = row.split(_UNIT_SEPARATOR)
        else:
            fields = self.separator.split(row, len(self.names) - 1)
        given = {name: field.strip(BLANKS) for name, field in zip(self.names, fields, strict=False)}
        return dict.fromkeys(self.names, "") | given


def queued_items(queue: Queue, scope: Scope, outside: Outside) -> Items:
    try:
        return _items(queue, scope, outside)
    except BadValue as error:
        raise error.at(queue.place) from None


def _items(queue: Queue, scope: Scope, outside: Outside) -> Items:
    def warn_of_none() -> None:
        message = "this asks for no job, but a node always has one, so one runs, as under DAGMan"
        outside.warn(Problem(message, queue.place, "To run nothing, set noop_job = true.", warning=True))

    head, *tail = _KEYWORD.split(scope.expand(queue.text, queue.place).strip(BLANKS), 1)
    count, names = _count_and_names(head) if tail else (head, ())
    repeats = _repeats(count)
    if not repeats:
        warn_of_none()
        repeats = 1
    if not tail:
        return Items(_within_limit(repeats))
    keyword = tail[0].lower()
    kind, selection, rest = _options(tail[1], keyword)
    lines = _lines(rest, keyword, queue, scope, outside)
    if lines is None:
        return Items(1, names or ("item",))
    separator = _FIELD_GAP
    if kind == "table":
        separator = _COMMA
        header = next(lines, "")
        names = names or _count_and_names(header)[1]
    if keyword != "from":
        lines = (found[0] for line in lines for found in _ITEM.finditer(line))
    if keyword == "matching":
        lines = _matches(lines, kind, scope.context.folder)
    rows = list(lines if selection != slice(None) else islice(lines, limits.JOBS + 1))
    chosen = range(len(rows))[selection]
    _within_limit(len(chosen) * repeats or repeats)
    if not chosen:
        warn_of_none()
    return Items(repeats, names or ("item",), [(row, rows[row]) for row in chosen] or [(0, "")], separator)


def _count_and_names(head: str) -> tuple[str, tuple[str, ...]]:
    """The names are the words at the end, and the count is whatever stands before them."""
    names: list[str] = []
    end = len(head)
    for word in reversed(list(_ITEM.finditer(head))):
        if not _NAME.fullmatch(word[0]):
            break
        names.append(standard_name(word[0]))
        end = word.start()
    return head[:end].strip(BLANKS), tuple(reversed(names))


def _repeats(count: str) -> int:
    try:
        repeats = expressions.integer(count or "1")
    except BadValue:
        repeats = -1
    if repeats < 0:
        hint = 'Write "queue", "queue N", or "queue [N] [NAMES] in|from|matching ...".'
        raise BadValue(f'"{count[:60]}" is not a number of jobs', hint)
    return repeats


def _within_limit(jobs: int) -> int:
    if jobs > limits.JOBS:
        raise BadValue(f"this queues more than {limits.JOBS:,} jobs", "Share them among several nodes.")
    return jobs


def _options(text: str, keyword: str) -> tuple[str, slice, str]:
    """What may follow the keyword, in either order: a kind of list and a slice. Then the rest."""
    kind, selection = "", slice(None)
    for _ in range(2):
        found = _KIND.match(text)
        if found and found[1] and keyword == ("from" if found[1].lower() == "table" else "matching"):
            kind, text = found[1].lower().removesuffix("s"), text[found.end() :]
        if found := _SLICE.match(text := text.lstrip(BLANKS)):
            start, stop, step = (int(bound) if bound else None for bound in found.groups())
            if step is not None and step < 1:
                raise BadValue("the step of a slice must be 1 or more", "Put the list in the order wanted.")
            selection, text = slice(start, stop, step), text[found.end() :]
    return kind, selection, text


def _lines(rest: str, keyword: str, queue: Queue, scope: Scope, outside: Outside) -> Iterator[str] | None:
    """The lines of the list, or None if they would come from a program that is not to be run."""
    if rest.startswith("("):
        if queue.rows is None and not rest.endswith(")"):
            raise BadValue("text follows the list", 'End the line with the ")".')
        first = (rest[1:-1] if queue.rows is None else rest[1:]).strip(BLANKS)
        return filter(None, [first, *(queue.rows or ())])
    if not rest:
        raise BadValue(f'nothing follows "{keyword}"', "Give a list in parentheses, or a file or pattern.")
    if keyword != "from":
        return iter([rest])
    if rest.endswith("|"):
        text = outside.output_of(rest[:-1], scope.context, queue.place)
    else:
        text = read_text(os.path.join(scope.context.folder, rest), queue.place)
    return None if text is None else (line for _, line in logical_lines(text, comments=False))


def _matches(patterns: Iterable[str], kind: str, folder: str) -> Iterator[str]:
    import glob

    found: dict[str, None] = {}
    for pattern in patterns:
        marked = [
            os.path.join(path, "") if os.path.isdir(os.path.join(folder, path)) else path
            for path in glob.glob(pattern, root_dir=folder)
        ]
        found |= dict.fromkeys(sorted(marked, key=os.fsencode))
    return (path for path in found if kind != ("file" if path.endswith("/") else "dir"))
