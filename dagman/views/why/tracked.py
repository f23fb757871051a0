"""What the result of a finished node depends on, and why it last ran."""

import json
import mmap
from collections.abc import Iterator
from typing import TypedDict

from dagman.engine.facts import Fact, NodeBegan, NodeDone, ResultTaken
from dagman.folder.layout import RunFolder
from dagman.journal.attempts import AttemptHistory
from dagman.journal.file import LastRun
from dagman.journal.past_runs import RunSpan, earlier_runs
from dagman.journal.records import records_backwards
from dagman.results.files.remote import shown_key
from dagman.results.records.record import ABSENT, Result, parts_of, read_result
from dagman.views.words import abridged

_MOST_FILES = 12


class Tracked(TypedDict):
    ran_again_because: str
    parameters: list[str]
    inputs: list[str]
    programs: list[str]
    outputs: list[str]


def tracked(folder: RunFolder, run: LastRun, name: str, success: AttemptHistory | None) -> Tracked | None:
    """`success` is the node's latest. None if its result has no record."""
    if (result := _latest_result(folder, run, name, success)) is None:
        return None
    return Tracked(
        ran_again_because=result.why,
        parameters=[
            part for part in parts_of(result.parameters) if part not in ("noop", "inputs", "sub-DAG")
        ],
        inputs=list(map(shown_key, result.inputs)),
        programs=list(result.programs),
        outputs=[shown_key(key) for key, stamp in result.outputs.items() if stamp != ABSENT],
    )


def tracked_lines(found: Tracked | None) -> Iterator[str]:
    if found is None:
        return
    yield ""
    if why := found["ran_again_because"]:
        yield f"It ran again because {why}."
    yield "Its result depends on:"
    for kind in ("parameters", "inputs", "programs", "outputs"):
        yield f"  {kind:<11} {', '.join(abridged(found[kind], _MOST_FILES)) or 'none'}"


def _latest_result(
    folder: RunFolder, run: LastRun, name: str, success: AttemptHistory | None
) -> Result | None:
    """Only the runs that may have it are searched, so that the others cost nothing."""
    with open(folder.journal, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        runs = earlier_runs(folder, run) | {run.started.run_id: RunSpan(run.offset, len(text), True)}
        for run_id, span in reversed(runs.items()):
            taken = _records_about(text, span, 0, name) if span.takes_results else iter(())
            found = [next(taken, (0, None))]
            if success and success.run.run_id == run_id:
                found.append(_success(_records_about(text, span, success.dag, name.rpartition("/")[2])))
            place, fact = max(found, key=lambda each: each[0])
            if place:
                stored = fact.result if isinstance(fact, NodeBegan | NodeDone | ResultTaken) else None
                return None if stored is None else read_result(stored)
    return None


def _success(records: Iterator[tuple[int, Fact | None]]) -> tuple[int, Fact | None]:
    """The place of the node's last success, and the fact that has its record."""
    for place, fact in records:
        if isinstance(fact, NodeDone) and not fact.kept:
            began = (each for _, each in records if isinstance(each, NodeBegan))
            return place, next(began, None) if fact.as_begun else fact
    return 0, None


def _records_about(text: mmap.mmap, span: RunSpan, dag: int, node: str) -> Iterator[tuple[int, Fact | None]]:
    """With their places, the latest first."""
    return records_backwards(text, f',"dag":{dag},"node":{json.dumps(node)},'.encode(), span.start, span.end)
