"""What a run itself did to the files of its finished nodes, as by a clean-up node or a shared log. That is no change.

Nothing tells who changed a file, so the user's edits during a run are told apart by the kind of file. A change is
the run's own if the file is gone, if the workflow made it, or if a node that names it saw it change.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain

from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE
from dagman.graph.analysis import relatives_of
from dagman.results.comparing.assessment import Assessor
from dagman.results.files.remote import as_it_was_read, is_same_version
from dagman.results.nodes.edited_meanwhile import is_like_an_output
from dagman.results.programs.command_words import is_source_code
from dagman.results.records.history import BEGAN, FAILED, History
from dagman.results.records.record import ABSENT, NOT_ASKED, REPLACED, TICK_NS, Stamp, is_remote

Became = tuple[str, int, int, Stamp]  # as in `FilesChanged`


def done_in(root: DagState, history: History) -> Callable[[str], bool]:
    """Tells by a node's full name whether the latest run has it as done."""
    opened = history.openings[""].offset

    def is_done(name: str) -> bool:
        if (absences := history.absences.get(name)) and absences[-1].offset > opened:
            return False  # it has left its sub-DAG
        node = _outermost(root, name)
        return node is not None and (root.nodes.states[node] == DONE or history.ended(name) > opened)

    return is_done


def _outermost(root: DagState, name: str) -> int | None:
    index = root.graph.index
    return index.get(name, index.get(name.partition("/")[0]))


class OwnChanges:
    def __init__(self, assessor: Assessor, began: float, last_sign_of_life: float | None = None) -> None:
        """For a run that `began` then. If its manager died, what came after its last sign of life is the user's."""
        self._history, self._stamper = assessor.history, assessor.observer.stamper
        self._remote = assessor.observer.remote
        self._began_ns = int(began * 1e9)
        self._until_ns = None if last_sign_of_life is None else int(last_sign_of_life * 1e9) + TICK_NS
        self._now = time.time()
        self._written = {"."}  # with the folders above them
        self._touched: set[str] = set()
        self.edited: set[str] = set()  # after `find`: what nodes read, and others changed during the run

    def find(
        self, is_done: Callable[[str], bool], seconds_to_ask: float, root: DagState | None = None
    ) -> Iterator[Became]:
        history = self._history
        differing: dict[tuple[str, Stamp], Stamp] = {}
        made: set[tuple[str, Stamp]] = set()  # those of them that came about during the run that read them
        read: set[tuple[str, Stamp]] = set()  # those that a node surely did not write
        there_before: set[str] = set()  # which a later reader may have seen after its user's edit
        earlier_readers: list[tuple[str, str, Stamp]] = []  # of those files: nodes that this run left alone
        remote: set[tuple[str, Stamp]] = set()
        looked_at: set[tuple[str, Stamp]] = set()  # only of the files that nodes share
        for name in filter(is_done, filter(history.stands, history.names_with_records())):
            if (result := history.result(name)) is None:
                continue
            shared = {*result.description.items(), *result.programs.items()} - looked_at
            looked_at = looked_at | shared if shared and len(looked_at) < 1000 else looked_at
            for key, then in chain(shared, result.inputs.items(), result.outputs.items()):
                if is_remote(key):
                    remote.add((key, then))
                elif now := self._if_different(key, then):
                    differing[key, then] = now
                    if (key in result.inputs or key in result.programs) and key not in result.perhaps_written:
                        read.add((key, then))
                    if (
                        now != ABSENT
                        and key not in result.outputs
                        and history.ended(name) < history.openings[""].offset
                    ):
                        earlier_readers.append((name, key, then))
                    if then.changed_ns < history.time_of_run(name) * 1e9:
                        there_before.add(key)
                    elif not is_source_code(key) or "scripts=" in result.parameters:  # PRE may write code
                        made.add((key, then))
        if differing or remote:
            self._note_what_nodes_write()
        for file in self._made_anew_by_strangers(root, earlier_readers) if root and earlier_readers else ():
            differing.pop(file, None)
        for (key, then), now in differing.items():
            if self._is_own(key, then, now, was_made=(key, then) in made and key not in there_before):
                yield key, *self._latest(key, then)[:2], self._stamper.stamp_of_input(key)
            elif (key, then) in read and now.changed_ns > self._began_ns:
                self.edited.add(key)
        yield from self._of_remote_files(remote, seconds_to_ask)

    def _made_anew_by_strangers(
        self, root: DagState, readers: list[tuple[str, str, Stamp]]
    ) -> Iterator[tuple[str, Stamp]]:
        """An output that its node made anew is a change for a reader that no edge joins to that node."""
        history, graph, keys = self._history, root.graph, {key for _, key, _ in readers}
        opened, makers = history.openings[""].offset, dict[str, int | None]()
        for name in history.names():
            if history.ended(name) > opened and (result := history.result(name)):
                makers |= dict.fromkeys(keys.intersection(result.outputs), _outermost(root, name))
        relatives = lru_cache(maxsize=8)(partial(relatives_of, graph))
        for name, key, then in readers:
            reader, maker = _outermost(root, name), makers.get(key)
            if reader is None or maker is None or maker in graph.special or maker in graph.successors(reader):
                continue
            if reader not in relatives(maker):
                yield key, then

    def _latest(self, key: str, then: Stamp) -> Stamp:
        return [then, *self._history.later_stamps(key, then)][-1]

    def _if_different(self, key: str, then: Stamp) -> Stamp | None:
        if then.size < 0:
            return None if then == ABSENT or self._stamper.exists(key) else ABSENT
        now = self._stamper.glance(key, self._now)
        is_as = partial(self._stamper.is_same_input, key, now, was_running=self._history.was_running)
        return None if is_as(then) or is_as(self._latest(key, then)) else now

    def _note_what_nodes_write(self) -> None:
        history = self._history
        for name in history.names():
            has_ended_badly = history.state(name) in (BEGAN, FAILED)
            if result := history.attempt(name) if has_ended_badly else history.result(name):
                # Of a node that did not finish, it is not known which of the files that it names it changed.
                programs = result.programs.items() if has_ended_badly else ()
                named = [key for key, then in programs if self._may_be_written(key, then)]
                self._touched.update(result.touched, named)
                for key in chain(result.outputs, result.touched, named):
                    while key and key not in self._written:
                        self._written.add(key)
                        key = "" if is_remote(key) or key in (".", "/") else os.path.dirname(key) or "."

    def _may_be_written(self, key: str, then: Stamp) -> bool:
        """Any other file is more likely what its user has edited, to mend the failure."""
        if is_source_code(key):
            return False
        return "*" in key or is_like_an_output(key, then) or not self._stamper.exists(key)

    def _is_own(self, key: str, then: Stamp, now: Stamp, *, was_made: bool) -> bool:
        if self._latest(key, then) == ABSENT:
            return False
        is_written = key in self._written or (
            "*" in key and (os.path.dirname(key.partition("*")[0]) or ".") in self._written
        )
        if now == ABSENT:
            return self._until_ns is None or self._was_deleted_in_time(key)
        is_in_time = self._until_ns is None or now.changed_ns <= self._until_ns
        is_of_folder = now.changed_ns <= then.changed_ns  # whose files were only deleted
        if not is_in_time or (now.changed_ns < self._began_ns - TICK_NS and not is_of_folder):
            return False
        return is_written or was_made

    def _was_deleted_in_time(self, key: str) -> bool:
        assert self._until_ns
        folder = os.path.dirname(self._stamper.path(key))
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        return os.stat(folder).st_ctime_ns <= self._until_ns or key in self._touched

    def _of_remote_files(self, files: set[tuple[str, Stamp]], seconds: float) -> Iterator[Became]:
        """Those of this run are asked about once more, since a later node may have written or deleted them."""
        self._written |= self._remote.folders_holding(self._written)
        of_this_run = {
            (key, then)
            for key, then in files
            if then.size == NOT_ASKED and then.modified_ns >= self._began_ns
        }
        rewritten = {(key, then) for key, then in of_this_run if key in self._written}
        latest = rewritten | {(key, self._latest(key, then)) for key, then in files - rewritten}
        may_be_gone = self._touched | {key for key, _ in of_this_run}
        unsure = [(key, then) for key, then in latest if then.size == NOT_ASKED or key in may_be_gone]
        for key, _ in unsure:
            self._remote.answers.pop(key, None)
        self._remote.ask((key for key, _ in unsure), seconds)
        for key, then in unsure:
            now = self._remote.answers.get(key)
            if not isinstance(now, Stamp) or then in (ABSENT, REPLACED) or is_same_version(now, then):
                continue
            if then.size == NOT_ASKED:
                yield key, *then[:2], now if key in self._written else as_it_was_read(now, then)
            elif now == ABSENT and self._until_ns is None:
                yield key, *then[:2], now
