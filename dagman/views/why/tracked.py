"""What the result of a finished node depends on, and why it last ran."""

import json
import mmap
from collections.abc import Iterator
from typing import TypedDict

from dagman.engine.facts import Fact, NodeBegan, NodeDone, ResultTaken
from dagman.folder.layout import RunFolder
from dagman.journal.attempts import AttemptHistory
from dagman.journal.records import decode
from dagman.results.record import ABSENT, Result, parts_of, read_result
from dagman.results.remote import shown_key
from dagman.views.words import abridged

_MOST_FILES = 12


class Tracked(TypedDict):
    ran_again_because: str
    parameters: list[str]
    inputs: list[str]
    programs: list[str]
    outputs: list[str]


def tracked(folder: RunFolder, name: str, success: AttemptHistory | None) -> Tracked | None:
    """`success` is the node's latest. None if its result has no record."""
    if (result := _latest_result(folder, name, success)) is None:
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


def _latest_result(folder: RunFolder, name: str, success: AttemptHistory | None) -> Result | None:
    """The journal is searched from its end, so that the runs before the node's last cost nothing."""
    with open(folder.journal, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start, stored = 0, None
        for place, fact in _facts_about(text, success.dag, name.rpartition("/")[2], 0) if success else ():
            if (isinstance(fact, NodeDone) and not fact.kept) or (isinstance(fact, NodeBegan) and start):
                start, stored = start or place, fact.result
                if not (isinstance(fact, NodeDone) and fact.as_begun):
                    break
        taken = (
            fact.result for _, fact in _facts_about(text, 0, name, start) if isinstance(fact, ResultTaken)
        )
        stored = next(taken, stored)
    return None if stored is None else read_result(stored)


def _facts_about(text: mmap.mmap, dag: int, node: str, start: int) -> Iterator[tuple[int, Fact | None]]:
    """With their places, the latest first."""
    mark, end = f',"dag":{dag},"node":{json.dumps(node)},'.encode(), len(text)
    while (end := text.rfind(mark, start, end)) >= 0:
        yield end, decode(text[text.rfind(b"\n", 0, end) + 1 : text.find(b"\n", end) + 1])
