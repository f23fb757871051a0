"""An index of all but the latest run of a DAG, so that a view costs the same however many there were.

It is a cache of the journal: whatever it lacks is read from there, and one that is damaged, or of another journal
or version, is made again. It quotes jobs' stderr, so each user has their own, in two files of the run's folder:

    index.UID.json      where each indexed run is; by node, its duration and its latest line in:
    index.UID.attempts  a line for each attempt, with the place of the node's line before it

The lines follow from the journal alone, so two processes that write them at once write the same bytes.
"""

import json
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from itertools import chain, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from dagman.common.problems import DagmanError
from dagman.common.whole_files import replace_file
from dagman.engine.facts import ResultTaken, RunStarted, Submitted
from dagman.folder.layout import RunFolder
from dagman.journal.attempts import AttemptHistory, Step, attempts_in
from dagman.journal.durations import Durations, Timing
from dagman.journal.file import LastRun, read_facts, run_id_at, survey
from dagman.journal.records import opening_of

_STEP_FIELDS = [each.name for each in fields(Step)]
_FORMAT = [2, _STEP_FIELDS, list(Submitted._fields), list(Timing._fields)]  # a new field outdates the index
_NO_LINE = -1
_MOST_BYTES_TO_AWAIT = 30_000_000  # of journal: a few seconds' work
_step_values = attrgetter(*_STEP_FIELDS)
_dump = json.JSONEncoder(separators=(",", ":")).encode


class RunSpan(NamedTuple):
    """Where a run is in the journal."""

    start: int
    end: int
    takes_results: bool  # whether it has a `ResultTaken`


@dataclass
class _PastRunsIndex:
    offset: int = 0  # in the journal, of the first run that is not indexed
    length: int = 0  # of the file of attempts
    lines: dict[str, int] = field(default_factory=dict)  # by node: where its latest line begins
    durations: Durations = field(default_factory=Durations)
    runs: dict[str, RunSpan] = field(default_factory=dict)  # by id


def earlier_attempts(folder: RunFolder, run: LastRun, node: str) -> list[AttemptHistory]:
    """Those of a node in the runs before `run`, the oldest first."""
    if not run.offset:
        return []
    index = _caught_up(folder, run)
    try:
        indexed = _read_attempts(folder, index, node)
    except (OSError, ValueError, TypeError):
        with suppress(OSError):
            os.unlink(_path(folder, "json"))
        index, indexed = _PastRunsIndex(), []
    return indexed + [each for each in _attempts_between(folder, index.offset, run) if each.node == node]


def earlier_runs(folder: RunFolder, run: LastRun) -> dict[str, RunSpan]:
    """By their ids, the oldest first."""
    index = _caught_up(folder, run) if run.offset else _PastRunsIndex()
    return index.runs | _runs_between(folder, index.offset, run.offset)


def _runs_between(folder: RunFolder, start: int, end: int) -> dict[str, RunSpan]:
    runs = {}
    with open(folder.journal, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while start < end:
            following = text.find(opening_of(RunStarted), start + 1, end)
            following = end if following < 0 else following
            takes_results = text.find(opening_of(ResultTaken), start, following) >= 0
            runs[run_id_at(folder.journal, start) or ""] = RunSpan(start, following, takes_results)
            start = following
    return runs


def latest_attempts(
    folder: RunFolder, run: LastRun, is_wanted: Callable[[str], bool]
) -> dict[str, list[AttemptHistory]]:
    """By node: its attempts in the latest run before `run` in which it did any work."""
    if not run.offset:
        return {}
    index = _caught_up(folder, run)
    try:
        indexed = [_read_attempts(folder, index, node) for node in index.lines if is_wanted(node)]
    except (OSError, ValueError, TypeError):
        index, indexed = _PastRunsIndex(), []
    latest: dict[str, list[AttemptHistory]] = {}
    for attempt in chain(*indexed, _attempts_between(folder, index.offset, run)):
        if attempt.steps and is_wanted(attempt.node):
            known = latest.setdefault(attempt.node, [])
            if known and known[0].run.run_id != attempt.run.run_id:
                known.clear()
            known.append(attempt)
    return latest


def earlier_durations(folder: RunFolder, run: LastRun) -> Durations:
    """What the runs before `run` took."""
    index = _caught_up(folder, run)
    for attempt in _attempts_between(folder, index.offset, run):
        index.durations.add(attempt)
    return index.durations


def all_durations(folder: RunFolder) -> Durations:
    if (run := survey(folder.journal).last_run) is None:
        return Durations()
    durations = earlier_durations(folder, run)
    for attempt in attempts_in(read_facts(folder.journal, run.offset, lambda _: None)):
        durations.add(attempt)
    return durations


@contextmanager
def indexing(folder: RunFolder) -> Iterator[None]:
    """For a manager whose new run is in the journal: index the last one meanwhile. If that was very large and this
    one is short, the work is left to the first view that needs it."""
    run = survey(folder.journal).last_run
    if run is None or not run.offset:
        yield
        return
    may_exit = threading.Event()

    def work() -> None:
        try:
            with suppress(OSError, DagmanError):
                index = _read_index(folder, run)
                if run.offset - index.offset > _MOST_BYTES_TO_AWAIT:
                    may_exit.set()
                _extend(folder, index, run)
        finally:
            may_exit.set()

    threading.Thread(target=work, name="index", daemon=True).start()
    yield
    may_exit.wait()


def _caught_up(folder: RunFolder, run: LastRun) -> _PastRunsIndex:
    """As far as it goes, where it cannot be written."""
    index = _read_index(folder, run)
    try:
        _extend(folder, index, run)
    except OSError:
        return _read_index(folder, run)
    return index


def _attempts_between(folder: RunFolder, offset: int, run: LastRun) -> Iterator[AttemptHistory]:
    facts = read_facts(folder.journal, offset, lambda _: None) if offset < run.offset else ()
    return attempts_in(
        takewhile(lambda fact: type(fact) is not RunStarted or fact.run_id != run.started.run_id, facts)
    )


def _path(folder: RunFolder, ending: str) -> str:
    return os.path.join(folder.path, f"index.{os.geteuid()}.{ending}")


def _read_index(folder: RunFolder, run: LastRun) -> _PastRunsIndex:
    with suppress(OSError, ValueError, KeyError, TypeError), open(_path(folder, "json"), "rb") as file:
        stored = json.load(file)
        offset, length = stored["offset"], stored["length"]
        if (
            stored["format"] == _FORMAT
            and offset <= run.offset
            and run_id_at(folder.journal, offset) == stored["run_id"]
            and length <= os.path.getsize(_path(folder, "attempts"))
        ):
            durations = Durations()
            durations.latency = stored["latency"]
            durations.seen = {
                node: Timing(pre, tuple(jobs), *rest)
                for node, (pre, jobs, *rest) in stored["timings"].items()
            }
            runs = {run_id: RunSpan(*span) for run_id, span in stored["runs"].items()}
            return _PastRunsIndex(offset, length, stored["lines"], durations, runs)
    return _PastRunsIndex()


def _extend(folder: RunFolder, index: _PastRunsIndex, run: LastRun) -> None:
    if index.offset == run.offset:
        return
    with open(_path(folder, "attempts"), "wb", opener=_open_privately) as file:
        file.seek(index.length)
        for attempt in _attempts_between(folder, index.offset, run):
            line = _encode(attempt, index.lines.get(attempt.node, _NO_LINE))
            index.lines[attempt.node] = index.length
            index.length += file.write(line)
            index.durations.add(attempt)
    index.runs |= _runs_between(folder, index.offset, run.offset)
    index.offset = run.offset
    stored = {
        "format": _FORMAT,
        "offset": index.offset,
        "run_id": run.started.run_id,
        "length": index.length,
        "latency": index.durations.latency,
        "timings": index.durations.seen,
        "lines": index.lines,
        "runs": index.runs,
    }
    replace_file(_path(folder, "json"), [_dump(stored)], mode=0o600, many_writers=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _encode(attempt: AttemptHistory, previous: int) -> bytes:
    values = (
        *(previous, attempt.node, attempt.dag, attempt.run.time, attempt.run.run_id, attempt.number),
        *(attempt.began, attempt.ended, attempt.verdict, attempt.reason, attempt.stderr, attempt.inner),
        *(attempt.submitted, list(map(_step_values, attempt.steps)), attempt.notes),
    )
    return f"{_dump(values)}\n".encode()


def _decode(line: bytes) -> tuple[AttemptHistory, int]:
    values: list[Any] = json.loads(line)
    previous, node, dag, run_time, run_id, *outcome, inner, submitted, steps, notes = values
    attempt = AttemptHistory(node, dag, RunStarted(run_time, 0, run_id, "", {}), *outcome)
    attempt.inner, attempt.submitted = inner, submitted and Submitted(*submitted)
    attempt.steps, attempt.notes = [Step(*step) for step in steps], tuple(map(tuple, notes))
    return attempt, previous


def _read_attempts(folder: RunFolder, index: _PastRunsIndex, node: str) -> list[AttemptHistory]:
    """Raises `ValueError` or `TypeError` if the file is damaged, as it can be after a power cut."""
    attempts: list[AttemptHistory] = []
    if (place := index.lines.get(node)) is None:
        return attempts
    with open(_path(folder, "attempts"), "rb") as file:
        while place != _NO_LINE:
            file.seek(place)
            attempt, previous = _decode(file.readline())
            if attempt.node != node or previous >= place:
                raise ValueError("this line is of another index")
            attempts.append(attempt)
            place = previous
    return attempts[::-1]
