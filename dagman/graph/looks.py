"""How a box reads and looks, the same in every format. A mark and a word say all that a colour does."""

from typing import NamedTuple

from dagman.common.problems import printable
from dagman.graph.folding import Box


class Look(NamedTuple):
    mark: str
    fill: str
    line: str


# The most pressing first: a box of many nodes takes the look of the first state that any of them is in.
LOOKS = {
    "failed": Look("✕", "#fde7e5", "#c9372c"),
    "held": Look("‖", "#fdf0d3", "#a86b00"),
    "stopping": Look("▸", "#fdf0d3", "#a86b00"),
    "running": Look("▸", "#e0edff", "#1f6bd6"),
    "retrying": Look("↻", "#fdf0d3", "#a86b00"),
    "queued": Look("◔", "#eee8fc", "#7554c7"),
    "ready": Look("◔", "#eee8fc", "#7554c7"),
    "blocked": Look("⊘", "#eeeff1", "#6b7380"),
    "waiting": Look("○", "#f8f9fa", "#8b93a1"),
    "done": Look("✓", "#e1f5e8", "#1d8048"),
}
_NOT_RUN = Look("", "#f1f5fb", "#5b6f8e")
_KINDS = {"data": "transfer", "subdag": "sub-DAG"}
_MOST_STATES = 3


def state_of(box: Box) -> str:
    return next((state for state in LOOKS if state in box.states), "")


def look_of(box: Box) -> Look:
    return LOOKS.get(state_of(box), _NOT_RUN)


def lines_of(box: Box) -> list[str]:
    """Its name, then its kind, size and states, if there is anything to say of them."""
    notes = [_KINDS[box.kind]] if box.kind in _KINDS else []
    if len(box.nodes) == 1:
        notes += box.states
    elif box.states:
        counts = [f"{box.states[state]:,} {state}" for state in LOOKS if state in box.states]
        notes += counts if len(counts) <= _MOST_STATES else [*counts[: _MOST_STATES - 1], "...", counts[-1]]
    else:
        notes.append(f"{len(box.nodes):,} nodes")
    return [printable(box.label), ", ".join(notes)] if notes else [printable(box.label)]
