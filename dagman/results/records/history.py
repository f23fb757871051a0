"""Which result each node has, and in what order they came about: one pass over the journal.

Places in the journal serve as the clock, since nobody can set them back. Only they are kept in memory, and a
record is read when it is asked for.
"""

import json
import mmap
import os
import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from math import inf
from typing import Any, BinaryIO

from dagman.engine import facts
from dagman.folder.layout import RunFolder
from dagman.graph.model import Graph
from dagman.journal.records import decode, decode_last_field, opening_of
from dagman.results.records.record import ABSENT, Result, Stamp, read_result

NEVER_BEGAN, BEGAN, FAILED, DROPPED, STANDS = range(5)
NOOP = Result(parameters="noop=1")
RERUN = '"dag rerun" asked for it'
# In the reasons of a node that has not changed, and runs only to make a deleted file again.
NEEDS_TEMPORARY_FILE, IS_ASKED_FOR = "needs the temporary file", "is asked for"

# Quotes inside a string are escaped, so a user's text cannot pass for any of this.
_LINE = re.compile(
    rb'\{"e":"(?:(NodeBegan|NodeDone|NodeFailed|ResultTaken)","time":[\d.]++,"dag":(\d++),'
    rb'"node":"((?>(?:[^"\\]++|\\.)*))"(?:,"(kept|same|noop|as_begun)":true)?'
    rb'|(DagOpened|DagClosed|NodesReset|ResultsDropped|NodesAbsent|FilesChanged|DigestsTaken)")'
)
_FORCED = b',"forced":true'
_NO_RECORD = -1  # the place of the record of a NOOP node
_BLOCK = 1 << 20


@dataclass(slots=True)
class LastOpening:
    """The latest time that a DAG or sub-DAG ran."""

    id: int
    offset: int
    closed: facts.DagClosed | None = None
    # A sub-DAG that succeeded runs from its start the next time, unless its node succeeded too. That makes loops.
    starts_over: bool = False

    @property
    def finished(self) -> bool:
        return self.closed is not None and not (self.closed.code or self.closed.rescue_file)


@dataclass(slots=True)
class Absence:
    """A run, or a taking of results without one, for which some finished nodes were out of their DAG."""

    offset: int
    time: float
    end_offset: float = inf
    end_time: float = inf


class History:
    """Nodes go by their full names. A run that started over voids all before it, so that is read only if `whole`."""

    def __init__(
        self, folder: RunFolder, *, whole: bool = False, until: int = sys.maxsize, graph: Graph | None = None
    ) -> None:
        """`until` is the place of the first record to leave out. The names in `graph` are not stored twice."""
        self._path, self._until, self._graph = folder.journal, until, graph
        self._file: BinaryIO | None = None
        self._offset = 0 if whole else _last_start_over(folder.journal)
        self._rows: dict[str, int] = {}
        self._states = bytearray()
        self._began, self._ended, self._differed, self._records = (array("q") for _ in range(4))
        self._ended_before_remaking: dict[int, int] = {}  # by row
        self._has_only_remade: dict[str, bool] = {}  # by the path of a sub-DAG: since its node last ended
        self._paths: dict[bytes, str] = {b"0": ""}  # of the DAGs, by id
        self._void_before: dict[str, int] = {}  # by the path of a DAG that started over
        self._runs = [(0, 0.0)]  # where and when each began
        self._run_ends: dict[int, float] = {}  # by the place in `_runs`
        self.openings: dict[str, LastOpening] = {}  # by path
        self.dropped_for: dict[str, str] = {}  # by node: why it has to run
        self._dropped_at: dict[str, int] = {}  # by node, until it succeeds
        self.absences: dict[str, list[Absence]] = {}  # by node, since it last ran
        self._open_absences: list[Absence] = []
        self._became: dict[tuple[str, int, int], Stamp] = {}
        self._with_digests: dict[str, Stamp] = {}  # of large temporary files
        self.altered: dict[str, Stamp] = {}  # the files that a run has changed or deleted, as it left them
        self.temporary: set[str] = set()  # those of them that it deleted as temporary files
        self.catch_up()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def catch_up(self) -> None:
        """Take in what the journal has gained."""
        if self._file is None:
            try:
                self._file = open(self._path, "rb", buffering=1 << 15)  # noqa: SIM115 - until `close`
            except (FileNotFoundError, NotADirectoryError):
                return
        self._file.seek(self._offset)
        size = os.fstat(self._file.fileno()).st_size  # making room for a whole block costs as much as a job
        while self._offset < size and (block := self._read_lines(min(_BLOCK, size - self._offset))):
            length = min(block.rfind(b"\n") + 1, self._until - self._offset)
            self._fold(block, length)
            self._offset += length
            if length < len(block):
                return

    def _read_lines(self, least: int) -> bytes:
        assert self._file
        block = self._file.read(least)
        return block if block.endswith(b"\n") else block + self._file.readline()

    @property
    def is_empty(self) -> bool:
        return not self._rows

    @property
    def has_started_over(self) -> bool:
        """Whether any DAG has, so that results from before it are void."""
        return bool(self._void_before)

    def names(self) -> Iterator[str]:
        return iter(self._rows)

    def names_with_records(self) -> Iterator[str]:
        """Leaves out NOOP nodes, which may be millions, and those that have never succeeded."""
        return (name for name, row in self._rows.items() if self._records[row] > 0)

    def absent_from(self, path: str, own_names: Mapping[str, int]) -> list[str]:
        """The nodes that may have left files, and that the DAG with this path no longer has, at any depth."""
        former = (name for name in self.former_nodes(path, own_names) if self.state(name) != NEVER_BEGAN)
        return sorted(name for name in former if self._records[self._rows[name]] or self.unmade_outputs(name))

    def former_nodes(self, path: str, own_names: Mapping[str, int]) -> Iterator[str]:
        """As `absent_from`, whether or not they have succeeded since a run started over."""
        names = (
            self._inner_names.get(path, ()) if path else [*filterfalse(own_names.__contains__, self._rows)]
        )
        owns = ((name, name.removeprefix(path)) for name in names)
        return (name for name, own in owns if own not in own_names and own.partition("/")[0] not in own_names)

    @cached_property
    def _inner_names(self) -> dict[str, list[str]]:
        """By the path of each sub-DAG around them. Those that come later are of this run, and so not absent."""
        names: dict[str, list[str]] = {}
        for name in self._rows:
            end = 0
            while end := name.find("/", end) + 1:
                names.setdefault(name[:end], []).append(name)
        return names

    def state(self, name: str) -> int:
        row = self._rows.get(name)
        if row is None:
            return NEVER_BEGAN
        if self._void_before and self._began[row] < self._start_over_around(name):
            return NEVER_BEGAN
        return self._states[row]

    def stands(self, name: str) -> bool:
        """Whether the node succeeded, and has neither begun again nor been told to."""
        return self.state(name) == STANDS

    def result(self, name: str) -> Result | None:
        """Its latest, whether or not that stands. None also for one of the first release, which has no record."""
        row = self._rows.get(name)
        return self._read_result(self._records[row]) if row is not None and self._records[row] else None

    def stored_result(self, name: str) -> Any:
        """As `result`, but as the journal has it, and None for a NOOP node."""
        offset = self._records[self._rows[name]]
        return self._read_stored(offset) if offset > 0 else None

    def was_noop(self, name: str) -> bool:
        """Whether it last succeeded with nothing to run."""
        return self._records[self._rows[name]] == _NO_RECORD

    def attempt(self, name: str) -> Result | None:
        """What was known when it last began."""
        row = self._rows.get(name)
        return self._read_result(self._began[row]) if row is not None and self._began[row] else None

    def unmade_outputs(self, name: str) -> Sequence[str]:
        """Those that it declared when it last began, if it did not succeed then."""
        attempt = self.attempt(name) if self.began(name) > self.ended(name) else None
        return attempt.declared if attempt else ()

    def began(self, name: str) -> int:
        return self._began[row] if (row := self._rows.get(name)) is not None else 0

    def ended(self, name: str) -> int:
        return self._ended[row] if (row := self._rows.get(name)) is not None else 0

    def is_unfinished_since(self, name: str, offset: int) -> bool:
        """Whether it has neither succeeded since that place, nor been told to start over, alone or with its sub-DAG."""
        around = (name[:end] for end, letter in enumerate(f"{name}/") if letter == "/")
        dropped = max(self._dropped_at.get(each, 0) for each in around)
        is_unfinished = self.state(name) in (BEGAN, FAILED)
        return is_unfinished and max(dropped, self.ended(name), self._start_over_around(name)) < offset

    def ended_anew(self, name: str) -> int:
        """As `ended`, but for the times that it only made its temporary files again, and all came out the same."""
        return self._ended_before_remaking.get(self._rows.get(name, -1)) or self.ended(name)

    def time_of_run(self, name: str) -> float:
        """When the run began in which the node last did."""
        return self._runs[bisect_left(self._runs, (self.began(name), 0.0)) - 1][1]

    def was_running(self, time: float) -> bool:
        """Whether a run was going on then. One whose manager died counts as going on until the next began."""
        begun = [place for place, (_, began) in enumerate(self._runs) if place and began <= time]
        return bool(begun) and time <= self._run_ends.get(begun[-1], inf)

    def times(self, name: str) -> tuple[float, float] | None:
        """When its latest job began and when the node ended, by the clock. None if its result was only taken."""
        began, ended = self._read(self.began(name)), self._read(self.ended(name))
        if isinstance(began, facts.NodeBegan) and isinstance(ended, facts.NodeDone):
            return began.time, ended.time
        return None

    def spans(self, names: Iterable[str]) -> tuple["array[int]", "array[int]"]:
        """`began` and `ended`, for many."""
        rows = list(map(self._rows.get, names))
        began, ended = self._began, self._ended
        return (
            array("q", (0 if row is None else began[row] for row in rows)),
            array("q", (0 if row is None else ended[row] for row in rows)),
        )

    def differed(self, name: str) -> int:
        """When it last ended with other outputs than the time before."""
        return self._differed[self._rows[name]]

    def fact_of(self, opening: LastOpening) -> facts.DagOpened:
        opened = self._read(opening.offset)
        return opened if isinstance(opened, facts.DagOpened) else facts.DagOpened(0, opening.id, (), "", 0)

    def later_stamps(self, key: str, stamp: Stamp) -> list[Stamp]:
        """What runs have since made of a file that looked so, in order."""
        stamps: list[Stamp] = []
        while stamp != ABSENT and (later := self._became.get((key, *stamp[:2]))) and later not in stamps:
            stamps.append(stamp := later)
        return stamps

    def with_digest(self, key: str, stamp: Stamp) -> Stamp:
        """The stamp with the digest that was taken later, if any was."""
        later = self._with_digests.get(key)
        return later if later and later[:2] == stamp[:2] and later.changed_ns >= stamp.changed_ns else stamp

    def valid_stamps(self, key: str, stamp: Stamp) -> list[Stamp]:
        """It and the later ones, but of those with one size and time only the last to be taken."""
        by_age = sorted([stamp, *self.later_stamps(key, stamp)], key=lambda each: each.changed_ns)
        return [*{each[:2]: each for each in by_age}.values()]

    def take_in(self, changed: facts.FilesChanged) -> None:
        for key, size, modified_ns, stamp in changed.files:
            self._became[key, size, modified_ns] = Stamp(*stamp)
            if not changed.same_content:
                self.altered[key] = Stamp(*stamp)
            if changed.temporary:
                self.temporary.add(key)

    def _start_over_around(self, name: str) -> int:
        latest, end = self._void_before.get("", 0), 0
        while end := name.find("/", end) + 1:
            latest = max(latest, self._void_before.get(name[:end], 0))
        return latest

    def _read(self, offset: int) -> facts.Fact | None:
        assert self._file
        self._file.seek(offset)
        return decode(self._file.readline())

    def _read_result(self, offset: int) -> Result | None:
        if offset == _NO_RECORD:
            return NOOP
        stored = self._read_stored(offset)
        return None if stored is None else read_result(stored)

    def _read_stored(self, offset: int) -> Any:
        assert self._file
        self._file.seek(offset)
        return decode_last_field(self._file.readline(), b"result")

    def _add_row(self, name: str) -> int:
        if self._graph and (node := self._graph.index.get(name)) is not None:
            name = self._graph.names[node]
        row = self._rows[name] = len(self._states)
        self._states.append(NEVER_BEGAN)
        for column in (self._began, self._ended, self._differed, self._records):
            column.append(0)
        return row

    def _fold(self, block: bytes, length: int) -> None:
        rows, states, paths = self._rows, self._states, self._paths
        for found in _LINE.finditer(block, 0, length):
            kind, dag, node, remark, other = found.groups()
            offset = self._offset + found.start()
            if other:
                self._fold_other(other, block[found.start() : block.find(b"\n", found.end()) + 1], offset)
                continue
            if remark == b"kept" or dag not in paths:
                continue
            name = paths[dag] + (json.loads(b'"%b"' % node) if b"\\" in node else node.decode())
            row = rows.get(name)
            if row is None:
                row = self._add_row(name)
            if kind == b"NodeBegan":
                states[row], self._began[row] = BEGAN, offset
            elif kind == b"NodeFailed":
                states[row], self._began[row] = FAILED, self._began[row] or offset
            else:
                if states[row] != BEGAN or kind == b"ResultTaken":
                    self._began[row] = offset
                if kind == b"NodeDone":
                    if self.temporary:
                        self._fold_remaking(name, paths[dag], is_same=remark == b"same")
                    self._ended[row] = offset
                    self._differed[row] = self._differed[row] if remark == b"same" else offset
                states[row] = STANDS
                self._records[row] = (
                    _NO_RECORD if remark == b"noop" else self._began[row] if remark == b"as_begun" else offset
                )
                if self.absences:
                    self.absences.pop(name, None)
                if self.dropped_for:
                    self.dropped_for.pop(name, None)
                    self._dropped_at.pop(name, None)
                if len(self.openings) > 1 and (inner := self.openings.get(f"{name}/")):
                    inner.starts_over = False

    def _fold_remaking(self, name: str, path: str, *, is_same: bool) -> None:
        """Of a node that has just succeeded. A sub-DAG has only made files again if all that ran in it did."""
        row, inside = self._rows[name], self._has_only_remade.pop(f"{name}/", None)
        is_remaking = is_same and _is_remaking(self.dropped_for.get(name, "")) if inside is None else inside
        is_remaking &= name not in self.absences  # the readers that ran meanwhile have gone without its files
        self._has_only_remade[path] = is_remaking and self._has_only_remade.get(path, True)
        if is_remaking:
            self._ended_before_remaking.setdefault(row, self._ended[row])
        else:
            self._ended_before_remaking.pop(row, None)

    def _fold_other(self, kind: bytes, line: bytes, offset: int) -> None:
        if kind == b"DagOpened" and b',"parent":' not in line:  # which spares reading a million names
            if found := re.search(rb'"time":([\d.]+),"dag":(\d+)', line):
                self._runs.append((offset, float(found[1])))
                self._end_absences(offset, float(found[1]))
                self._open(int(found[2]), "", offset, forced=_FORCED in line)
            return
        match fact := decode(line):
            case facts.DagOpened():
                path = f"{self._paths.get(b'%d' % fact.parent, '')}{fact.node}/"
                self._open(fact.dag, path, offset, forced=fact.forced)
            case facts.DagClosed() if (path_of := self._paths.get(b"%d" % fact.dag)) is not None:
                opening = self.openings[path_of]
                opening.closed = fact
                opening.starts_over = bool(path_of) and opening.finished
                if not path_of:
                    self._run_ends[len(self._runs) - 1] = fact.time
                    self._end_absences(offset, fact.time)
            case facts.NodesAbsent():
                is_running = (root := self.openings.get("")) and not root.closed
                absence = Absence(offset, fact.time, end_time=inf if is_running else fact.time)
                self._open_absences.append(absence)
                for name in fact.nodes:
                    if name not in self.absences:
                        self._has_only_remade[name[: name.rfind("/") + 1]] = False
                    self.absences.setdefault(name, []).append(absence)
            case facts.NodesReset(if_changed=False) if b"%d" % fact.dag in self._paths:
                for node in fact.nodes:
                    self._drop(self._paths[b"%d" % fact.dag] + node, RERUN, offset)
            case facts.ResultsDropped():
                for name, why in fact.nodes.items():
                    self._drop(name, why, offset)
            case facts.FilesChanged():
                self.take_in(fact)
            case facts.DigestsTaken():
                self._with_digests |= {key: Stamp(*stamp) for key, stamp in fact.files.items()}

    def _end_absences(self, offset: int, time: float) -> None:
        for absence in self._open_absences:
            absence.end_offset, absence.end_time = offset, min(absence.end_time, time)
        self._open_absences.clear()

    def _open(self, number: int, path: str, offset: int, *, forced: bool) -> None:
        self._paths[b"%d" % number] = path
        self.openings[path] = LastOpening(number, offset)
        if forced:
            self._void_before[path] = offset

    def _drop(self, name: str, why: str, offset: int) -> None:
        row = self._rows[name] if name in self._rows else self._add_row(name)
        self._began[row] = self._began[row] or offset
        self._states[row], self.dropped_for[name], self._dropped_at[name] = DROPPED, why, offset
        if inner := self.openings.get(f"{name}/"):
            inner.starts_over = inner.finished


def _is_remaking(why: str) -> bool:
    return NEEDS_TEMPORARY_FILE in why or why.endswith(IS_ASKED_FOR)


def _last_start_over(journal: str) -> int:
    with (
        suppress(OSError, ValueError),
        open(journal, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        end = len(text)
        while (end := text.rfind(_FORCED, 0, end)) >= 0:
            start = text.rfind(b"\n", 0, end) + 1
            line = text[start:end]
            if line.startswith(opening_of(facts.DagOpened)) and b',"parent":' not in line:
                return start
    return 0
