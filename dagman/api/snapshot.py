"""What a script can ask about a run, gathered from its facts: as they come about, or from a replay."""

from collections.abc import Mapping

from dagman.engine.engine import Subject
from dagman.engine.facts import (
    DagClosed,
    DagOpened,
    Fact,
    NodeBegan,
    NodeDone,
    NodeFailed,
    NodeRetried,
    ScriptLaunched,
    Submitted,
)
from dagman.engine.state.dag import DagState
from dagman.results.comparing.assessment import NEW


def start_of(fact: Fact) -> tuple[int, str] | None:
    """The DAG and the node that this fact sets to work."""
    if type(fact) is Submitted or (type(fact) is ScriptLaunched and fact.kind == "pre"):
        return fact.dag, fact.node
    return (fact.parent, fact.node) if type(fact) is DagOpened and fact.parent else None


class Snapshot:
    """The run as it stood when its journal had this `length`. The tables are by the names of top-level nodes."""

    dag: DagState

    def __init__(self, planned_reasons: Mapping[str, str]) -> None:
        self.length = 0
        self.code: int | None = None
        self.attempts: dict[str, int] = {}
        self.streams: dict[str, tuple[str, str]] = {}
        self.end_times: dict[str, float] = {}
        self.reasons = dict(planned_reasons)
        self._retries: dict[str, int] = {}
        self._root: int | None = None  # of a run that was seen from its beginning
        self._is_unplanned = False

    def note(self, fact: Fact, subject: Subject) -> None:
        root = self._root
        if (start := start_of(fact)) and start[0] == root:
            self.attempts[start[1]] = self._retries.get(start[1], 0) + 1
            if type(fact) is Submitted:
                self.streams[fact.node] = fact.output, fact.error
        elif getattr(fact, "dag", 0) != root:
            if type(fact) is DagOpened and not fact.parent:
                self._root, self._is_unplanned = fact.dag, not (self.reasons or fact.done)
        elif type(fact) is NodeRetried:
            self._retries[fact.node] = self._retries.get(fact.node, 0) + 1
        elif isinstance(fact, NodeDone | NodeFailed):
            self.end_times[fact.node] = fact.time
            if type(fact) is NodeDone and fact.kept:
                self.reasons.pop(fact.node, None)
        elif type(fact) is NodeBegan and self._is_unplanned:
            self.reasons[fact.node] = NEW  # the first run of a DAG file needs no plan
        elif type(fact) is DagClosed and isinstance(subject, DagState):
            self.dag, self.code = subject, fact.code
