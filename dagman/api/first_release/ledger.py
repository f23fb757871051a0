"""NAME.dag.run/python: a line of JSON for the whole, and one for each node as it was when it last ran.

It was saved before and after each run, with the place where the journal then ended. What the journal gained from
there on, because the script died or `dag submit` did the work, is about the same nodes.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from dagman.api.first_release.stamps import UNKNOWN, LedgerStamp, LedgerStamper
from dagman.api.snapshot import start_of
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.engine import facts
from dagman.folder.layout import RunFolder, shown
from dagman.journal.file import read_facts

VERSION = 1
_ROUNDING_SECONDS = 0.01  # of the journal's times and the file system's
_LONGEST_CLOCK_LEAD = 60  # seconds; a journal that is newer than its last record by more has been copied


@dataclass(slots=True)
class LedgerEntry:
    definition: str  # digests of its work, its arguments and its settings
    kind: Literal["job", "noop", "subdag"]
    inputs: dict[str, LedgerStamp]
    outputs: list[str]
    turn: int  # 0 until it begins; a node that began later has a higher one
    done: bool
    why: str  # it has to run


def ledger_path(run_folder: RunFolder) -> str:
    return os.path.join(run_folder.path, "python")


def refuse_newer_ledger(run_folder: RunFolder) -> None:
    try:
        next(_lines(ledger_path(run_folder)), None)
    except (OSError, ValueError, TypeError, KeyError):
        return


class PythonLedger:
    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder, self._path = run_folder, ledger_path(run_folder)
        self.entries: dict[str, LedgerEntry] = {}
        lines = _lines(self._path)
        try:
            head = next(lines)
            self._offset, self._turns, self._root = head["journal"], head["turns"], head["root"]
            self._dag_stamp = head["dag"]
            for name, *fields in lines:
                entry = self.entries[name] = LedgerEntry(*fields)
                entry.inputs = {path: LedgerStamp(*stamp) for path, stamp in entry.inputs.items()}
        except (ValueError, TypeError, KeyError, AttributeError):
            hint = "Nothing was changed. run(force=True) starts over."
            raise InvalidInput(
                Problem("the record of earlier runs is damaged", Place(shown(self._path)), hint)
            ) from None

    def catch_up(self, stamper: LedgerStamper) -> None:
        """Take in what the journal has gained since the ledger was saved."""
        dag_file, journal = self._run_folder.dag_file, os.stat(self._run_folder.journal)
        is_our_dag = self._dag_stamp == list(stamper.quick(dag_file)[:2])
        ran_since = stamper.quick(f"{dag_file}.dagman.out").modified_ns >= os.stat(self._path).st_mtime_ns
        if journal.st_size < self._offset or (ran_since and not is_our_dag):
            self.entries.clear()  # its journal was replaced, or some other version of the DAG has run
            return
        began: dict[str, float] = {}
        last_time, set_back_by = 0.0, 0.0
        for fact in read_facts(self._run_folder.journal, self._offset, lambda _: None):
            last_time = getattr(fact, "time", last_time)
            if type(fact) is facts.ClockStepped:
                set_back_by -= min(fact.seconds, 0)  # which makes a file that changes seem that much older
            self._follow(fact, began)
        lead = journal.st_mtime - last_time  # of the file server's clock
        leeway = _ROUNDING_SECONDS + (lead if 0 < lead < _LONGEST_CLOCK_LEAD else 0) - set_back_by
        self._stamp_inputs(began, stamper, leeway)
        for name in () if is_our_dag else began:
            self._forget(name, "it last ran from a DAG file that was changed")

    def _follow(self, fact: facts.Fact, began: dict[str, float]) -> None:
        if start := start_of(fact):
            entry = self.entries.get(start[1]) if start[0] == self._root else None
            # A sub-DAG goes on from its rescue file, so its work dates from its first start.
            if entry and not (entry.kind == "subdag" and entry.turn and not entry.done):
                self._begin(entry)
                began[start[1]] = fact.time
        elif type(fact) is facts.DagOpened:
            self._root = fact.dag
        elif type(fact) is facts.NodesReset and fact.dag == self._root:
            for name in self.entries.keys() & fact.nodes:
                self._forget(name, '"dag rerun" asked for it')
        elif isinstance(fact, facts.NodeDone | facts.NodeFailed) and fact.dag == self._root:
            if (entry := self.entries.get(fact.node)) is None:
                return
            if type(fact) is facts.NodeFailed:
                entry.why = "it failed last time"
                return
            if entry.kind == "noop":
                self._begin(entry)
                began[fact.node] = fact.time
            entry.done = bool(entry.turn)

    def _begin(self, entry: LedgerEntry) -> None:
        self._turns += 1
        entry.turn, entry.done, entry.why = self._turns, False, "it did not finish last time"

    def _forget(self, name: str, why: str) -> None:
        entry = self.entries[name]
        entry.turn, entry.done, entry.why = 0, False, why

    def _stamp_inputs(self, began: Mapping[str, float], stamper: LedgerStamper, leeway: float) -> None:
        """A file is what the node saw if it has not changed since the node began."""
        for name, when in began.items():
            inputs = self.entries[name].inputs
            for path in inputs:
                now = stamper.full(path)
                inputs[path] = now if now.changed_ns / 1e9 <= when + leeway else UNKNOWN


def _lines(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        head = json.loads(file.readline())
        refuse_newer("record of earlier runs", head["version"], VERSION, Place(shown(path)))
        yield head
        yield from map(json.loads, file)
