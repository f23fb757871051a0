"""The `queue` statement: how many jobs, and the variables of each."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from dagman.common.problems import Problem
from dagman.language.submit import expressions, limits
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.queue.rows import (
    NAME,
    ItemRow,
    MacrosInUse,
    read_table,
    refuse_misread_lines,
    refuse_rows_that_are_no_jobs,
    split_line,
)
from dagman.language.submit.reading import FilesAndPrograms
from dagman.language.submit.sources import read_text
from dagman.language.submit.syntax import (
    BLANKS,
    QueueStatement,
    logical_lines,
    mentioned_names,
    standard_name,
)
from dagman.language.text import shown

_KEYWORD = re.compile(r"(?:^|(?<=[\s,]))(in|from|matching)(?=[\s(\[]|$)", re.I)
_KIND = re.compile(r"\s*(?:(files?|dirs?|any|table)(?=[\s(\[]))?\s*", re.I)
_BOUND = r"\s*+(-?[0-9]{1,18})?\s*+"
_SLICE = re.compile(rf"\[{_BOUND}(?::{_BOUND})?(?::{_BOUND})?\]\s*")
_ITEM = re.compile(r"[^, \t\n]+")
_PLAIN_REFERENCE = re.compile(r"(?<!\$)\$(?:F[a-z]*)?\(([A-Za-z_][\w.]*)\)", re.A)
_NO_ROW = ItemRow(0, ())


class Items(NamedTuple):
    repeats: int  # jobs for each row
    names: tuple[str, ...] = ()
    rows: Sequence[tuple[int, ItemRow]] = ((0, _NO_ROW),)  # each with its place in the whole list
    file: str = ""  # in which the rows have their lines
    path: str = ""  # of that file, if it is not the description itself

    def variables(self, row: ItemRow) -> dict[str, str]:
        """Names that are left over are empty."""
        return dict.fromkeys(self.names, "") | dict(zip(self.names, row.fields, strict=False))


class _ItemText(NamedTuple):
    """The text of a list, and where it comes from."""

    text: str
    file: str
    first_line: int = 1
    path: str = ""


def queued_items(queue: QueueStatement, scope: MacroScope, external: FilesAndPrograms) -> Items:
    try:
        return _items(queue, scope, external)
    except BadValue as error:
        raise error.expanded_from(queue.text).at(queue.place) from None


def _items(queue: QueueStatement, scope: MacroScope, external: FilesAndPrograms) -> Items:
    def warn_of_none() -> None:
        message = "this asks for no job, but a node always has one, so one runs, as under DAGMan"
        external.warn(Problem(message, queue.place, "To run nothing, set noop_job = true.", warning=True))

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
    listed = _listed(rest, keyword, queue, scope, external)
    if listed is None:
        return Items(1, names or ("item",))
    if kind == "table":
        names, rows = read_table(*listed[:3], names, _macros(scope), external.warn)
        if selection == slice(None):
            refuse_rows_that_are_no_jobs(rows[0], rows[-1], listed.file)
    else:
        names = names or ("item",)
        lines = logical_lines(listed.text, listed.first_line, comments=False)
        if keyword == "from":
            numbered = [(number, line) for number, line in lines if line.strip(",;" + BLANKS)]
            refuse_misread_lines(numbered[selection], names, listed.file)
        else:
            words: Iterator[str] = (found[0] for _, line in lines for found in _ITEM.finditer(line))
            if keyword == "matching":
                words = _matches(words, kind, scope.context.folder)
            numbered = [
                (0, word) for word in islice(words, limits.JOBS + 1 if selection == slice(None) else None)
            ]
        _within_limit(len(numbered[selection]))
        rows = [ItemRow(number, split_line(line, len(names))) for number, line in numbered]
    chosen = range(len(rows))[selection]
    _within_limit(len(chosen) * repeats or repeats)
    if not chosen:
        external.found_no_items = True
        warn_of_none()
    return Items(
        repeats, names, [(row, rows[row]) for row in chosen] or [(0, _NO_ROW)], listed.file, listed.path
    )


def _macros(scope: MacroScope) -> MacrosInUse:
    text = "\n".join(scope.raw(definition) for definition in scope.table.values())
    plain = {name.lower() for name in _PLAIN_REFERENCE.findall(text)}
    undefined = {name for name in plain if name not in scope.table and not scope.is_automatic(name)}
    return MacrosInUse(mentioned_names(text), undefined)


def _count_and_names(head: str) -> tuple[str, tuple[str, ...]]:
    """The names are the words at the end, and the count is whatever stands before them."""
    names: list[str] = []
    end = len(head)
    for word in reversed(list(_ITEM.finditer(head))):
        if not NAME.fullmatch(word[0]):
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
        raise BadValue.quoting(count, "is not a number of jobs", hint)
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


def _listed(
    rest: str, keyword: str, queue: QueueStatement, scope: MacroScope, external: FilesAndPrograms
) -> _ItemText | None:
    """None if the list would come from a program that is not to be run."""
    file, line = queue.place[:2]
    if rest.startswith("("):
        if queue.rows is None and not rest.endswith(")"):
            raise BadValue("text follows the list", 'End the line with the ")".')
        lines = [rest[1:-1] if queue.rows is None else rest[1:]]
        for number, text in queue.rows or ():
            lines += [*[""] * (number - line - len(lines)), text]
        return _ItemText("\n".join(lines), file, line)
    if not rest:
        raise BadValue(f'nothing follows "{keyword}"', "Give a list in parentheses, or a file or pattern.")
    if keyword != "from":
        return _ItemText(rest, file, line)
    if rest.endswith("|"):
        printed = external.output_of(rest[:-1], scope.context, queue.place)
        return None if printed is None else _ItemText(printed, f"the output of {rest.split()[0]}")
    path = os.path.join(scope.context.folder, rest)
    return _ItemText(read_text(path, queue.place), shown(path), 1, path)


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
