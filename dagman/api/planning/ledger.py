"""What each node was when it last ran: NAME.dag.run/python, a line of JSON for the whole and one for each node.

Whether a node has run is the journal's to say, since `dag submit` and `dag rerun` work on the run as well. So the
ledger is saved before a run, with the nodes as the DAG file now has them and the place where the journal ends, and
all that the journal gains from there on is about those nodes. `settle` takes that in, after the run or, if the
script died, before the next.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dagman.api.planning.stamps import ABSENT, UNKNOWN, Stamp, Stamper, glance
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file
from dagman.engine import facts
from dagman.folder.layout import RunFolder, shown
from dagman.journal.file import read_facts, survey

VERSION = 1
_ROUNDING_SECONDS = 0.01  # of the journal's times and the file system's

Seen = Mapping[str, Mapping[str, Stamp | None]]  # by node and input: as it was when the node began


@dataclass(slots=True)
class LedgerEntry:
    definition: str  # digests of its work, its arguments and its settings
    kind: Literal["job", "noop", "subdag"] = "job"
    inputs: dict[str, Stamp] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    turn: int = 0  # 0 until it begins; a node that began later has a higher one
    done: bool = False
    why: str = ""  # it has to run


def start_of(fact: facts.Fact) -> tuple[int, str] | None:
    """The DAG and the node that this fact sets to work."""
    if type(fact) is facts.Submitted or (type(fact) is facts.ScriptLaunched and fact.kind == "pre"):
        return fact.dag, fact.node
    return (fact.parent, fact.node) if type(fact) is facts.DagOpened and fact.parent else None


class PythonLedger:
    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        self._path = os.path.join(run_folder.path, "python")
        self.records: dict[str, LedgerEntry] = {}
        self.root = 0  # the id of the DAG, in the run that the journal ends with
        self._offset = self._turns = 0
        self._dag_stamp: list[int] = []
        self._set_back_by = 0.0  # seconds, for the clock during the part of the journal that was followed

    def refuse_newer(self) -> None:
        next(self._lines(lenient=True), None)

    def read(self) -> "PythonLedger":
        lines = self._lines()
        try:
            if head := next(lines, None):
                self._offset, self._turns, self.root = head["journal"], head["turns"], head["root"]
                self._dag_stamp = head["dag"]
            for name, *fields in lines:
                record = self.records[name] = LedgerEntry(*fields)
                record.inputs = {path: Stamp(*stamp) for path, stamp in record.inputs.items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            hint = "Nothing was changed. run(force=True) starts over."
            raise InvalidInput(
                Problem("the record of earlier runs is damaged", Place(shown(self._path)), hint)
            ) from None
        return self

    def save(self) -> None:
        """The caller holds the lock, and the DAG file is as the records say."""
        found = survey(self._run_folder.journal)
        self._offset, self.root = found.sound_length, found.last_run.opened.dag if found.last_run else 0
        self._dag_stamp = self._stamp_of_dag()
        self._write()

    def settle(self, folder: str, seen: Seen) -> None:
        """Take in what the journal has gained, and save that. Inputs are relative to `folder`."""
        if not self.records:
            return
        end = survey(self._run_folder.journal).sound_length
        is_our_dag = self._dag_stamp == self._stamp_of_dag()
        if end < self._offset or not (
            is_our_dag or self._is_newer_than(f"{self._run_folder.dag_file}.dagman.out")
        ):
            self.records.clear()  # its journal was replaced, or HTCondor's DAGMan has run some other version
        elif end > self._offset:
            began = self._follow_journal()
            self._stamp_inputs(began, Stamper(folder), seen)
            for name in () if is_our_dag else began:
                self._forget(name, "it last ran from a DAG file that was changed")
            self._offset = end
            self._write()

    def _follow_journal(self) -> dict[str, float]:
        began: dict[str, float] = {}
        for fact in read_facts(self._run_folder.journal, self._offset, lambda _: None):
            if start := start_of(fact):
                record = self.records.get(start[1]) if start[0] == self.root else None
                # A sub-DAG goes on from its rescue file, so its work dates from its first start.
                if record and not (record.kind == "subdag" and record.turn and not record.done):
                    self._begin(record)
                    began[start[1]] = fact.time
            elif type(fact) is facts.DagOpened:
                self.root = fact.dag
            elif type(fact) is facts.ClockStepped:
                self._set_back_by -= min(fact.seconds, 0)
            elif (
                type(fact) is facts.NodeDone
                and fact.dag == self.root
                and (record := self.records.get(fact.node))
            ):
                if record.kind == "noop":
                    self._begin(record)
                    began[fact.node] = fact.time
                record.done = bool(record.turn)
            elif (
                type(fact) is facts.NodeFailed
                and fact.dag == self.root
                and (record := self.records.get(fact.node))
            ):
                record.why = "it failed last time"
            elif type(fact) is facts.NodesReset and fact.dag == self.root:
                for name in self.records.keys() & fact.nodes:
                    self._forget(name, '"dag rerun" asked for it')
        return began

    def _begin(self, record: LedgerEntry) -> None:
        self._turns += 1
        record.turn, record.done, record.why = self._turns, False, "it did not finish last time"

    def _forget(self, name: str, why: str) -> None:
        record = self.records[name]
        record.turn, record.done, record.why = 0, False, why

    def _stamp_inputs(self, began: Mapping[str, float], stamper: Stamper, seen: Seen) -> None:
        """A file is what the node saw if it looks as it did then or, with nobody to look, if it is older."""
        # After the clock is set back, a file that changes seems that much older than it is.
        set_back_by = self._set_back_by + max(
            0, max(began.values(), default=0) - time.time() - _ROUNDING_SECONDS
        )
        leeway = self._lead_of_file_clock() + _ROUNDING_SECONDS - set_back_by
        for name, when in began.items():
            inputs = self.records[name].inputs
            for path in inputs:
                now, then = stamper.full(path), seen.get(name, {}).get(path)
                is_same = now[:2] == then[:2] if then else now.changed_ns / 1e9 <= when + leeway
                inputs[path] = now if is_same else UNKNOWN

    def _lead_of_file_clock(self) -> float:
        """A file server has a clock of its own."""
        before = time.time()
        os.utime(self._path)
        return max(0, os.stat(self._path).st_ctime - before)

    def _stamp_of_dag(self) -> list[int]:
        stamp = glance(self._run_folder.dag_file) or ABSENT
        return [stamp.size, stamp.modified_ns]

    def _is_newer_than(self, path: str) -> bool:
        return not os.path.exists(path) or os.path.getmtime(path) < os.path.getmtime(self._path)

    def _lines(self, *, lenient: bool = False) -> Iterator[Any]:
        try:
            with open(self._path, "rb") as file:
                head = json.loads(file.readline())
                refuse_newer("record of earlier runs", head["version"], VERSION, Place(shown(self._path)))
                yield head
                yield from map(json.loads, file)
        except (FileNotFoundError, NotADirectoryError):
            return
        except (ValueError, TypeError, KeyError):
            if not lenient:
                raise

    def _write(self) -> None:
        head = {"version": VERSION, "journal": self._offset, "turns": self._turns, "root": self.root}
        rows = (
            [
                name,
                each.definition,
                each.kind,
                each.inputs,
                each.outputs,
                each.turn,
                each.done,
                each.why * (not each.done),
            ]
            for name, each in self.records.items()
        )
        encode = json.JSONEncoder(separators=(",", ":")).encode
        lines = (f"{encode(row)}\n" for part in ([{**head, "dag": self._dag_stamp}], rows) for row in part)
        replace_file(self._path, lines, durable=True)
