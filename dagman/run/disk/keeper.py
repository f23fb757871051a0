"""Keeping a run within its disk: admitting nodes, deleting spent files when that is safe, and telling the journal.

A file goes in three steps. The journal says that it is gone. Then the outputs of its readers, and the journal, reach
the disk. Only then is it deleted. So no kill or power cut leaves it missing without a record, or takes back the
success of a reader. One that is still there after a kill is found spent again.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

from dagman.common.paths import folders_above
from dagman.common.problems import Problem
from dagman.common.units import spell_size
from dagman.disk.deleting import Deleter, Deletion
from dagman.disk.gate import DiskGate
from dagman.disk.model import NodeFiles, PlanStep, StepProgress, TemporaryFile
from dagman.disk.readers import named_in_value
from dagman.disk.workspace import LocalWorkspace
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.engine.stall import stands_still
from dagman.engine.state.dag import DagState
from dagman.job import Job
from dagman.results.comparing.own_changes import Became
from dagman.results.files.stamps import Stamper
from dagman.results.recording.recorder import Recorder
from dagman.run.disk.digests import Digester
from dagman.run.disk.free_space import free_bytes
from dagman.run.disk.growth import GrowthWatch
from dagman.run.disk.remaking import Remaker
from dagman.run.syncing import FileSyncer

_LOOK_SECONDS = 1.0  # between two looks at the free space, and between two reports to the journal
_LONGEST_DELETING_SECONDS = 0.2  # of one turn of the manager
_FILES_PER_FACT = 1000
_MOST_WARNINGS = 5


class DiskKeeper:
    def __init__(
        self,
        engine: Engine,
        workspace: LocalWorkspace,
        results: Recorder,
        syncer: FileSyncer,
        record: Callable[[facts.Fact], object],
        write_journal: Callable[[bool], None],
        say: Callable[[str | Problem], None],
    ) -> None:
        """`write_journal` is told whether the journal has to reach the disk."""
        self._workspace, self._syncer = workspace, syncer
        self._record, self._write_journal, self._say = record, write_journal, say
        self._catch_up()
        cpus = results.assessor.loader.options.backend_settings.get("local", {}).get("cpus")
        self._gate = DiskGate(
            engine, workspace, time.monotonic, 2 * (cpus or os.cpu_count() or 1) if workspace.runs_here else 0
        )
        self._remaker = Remaker(self._gate, workspace, results, record)
        self._deleter = Deleter(workspace.history, workspace.stamper)
        self._digester = Digester(Stamper(results.assessor.folder), workspace.history, record)
        self._growth = GrowthWatch(self._gate, workspace, record, self._warn)
        # Each with the round of syncing that it waits for.
        self._pending: deque[tuple[int, Deletion]] = deque()
        self._prepared: set[TemporaryFile] = set()
        self._linked_to: list[str] = []  # the keys of files that stay while a temporary link leads to them
        self._warned: set[str] = set()
        self._recorded_order: Sequence[str] = ()
        self._look_due = 0.0
        self._peak = self._deleted = 0  # bytes, since the last report
        self._reported: tuple[object, ...] = ()
        self._look_at_free_space()
        self._report(time.time())

    @property
    def awaits_sync(self) -> bool:
        return bool(self._pending)

    def close(self) -> None:
        self._digester.close()
        self._workspace.close()

    # Before and after a node

    def admits(self, dag: DagState, node: int, now: float) -> bool:
        """If not, the node has been taken out of the engine's queue."""
        says = self._workspace.files_of(dag, node)
        return self._remaker.has_its_files(dag, node, says, now) and self._gate.admits(dag, node)

    def admits_jobs(self, dag: DagState, node: int, jobs: Sequence[Job], now: float) -> bool:
        """For a node that is admitted. Its description may be another by now."""
        plan, says = self._gate.plan, self._workspace.described(dag, node, jobs)
        step = plan.steps.get(dag.path + dag.graph.names[node])
        if step and not self._is_planned_as(step, says):
            self._gate.outdate()
            return self._remaker.has_its_files(dag, node, says, now)
        return True

    def note(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.NodeDone | facts.NodeFailed):
            self._catch_up()
            self._remaker.note(fact)
            self._node_ended(fact)
        elif isinstance(fact, facts.DagOpened):
            self._workspace.forget_inside(self._gate.engine.dags[fact.dag])
        elif isinstance(fact, facts.DagReloaded | facts.NodesEdited):
            self._workspace.forget()
            self._gate.outdate()
        self._peak = max(self._peak, self._gate.plan.budget.used)
        self._gate.note(fact)

    def follow_reload(self, engine: Engine) -> None:
        self._workspace.forget()
        self._gate.follow(engine)

    # Each turn of the manager

    def advance(self, now: float) -> None:
        gate = self._gate
        self._digester.collect(now)
        self._catch_up()
        self._remaker.advance(now)
        if gate.is_outdated:
            self._catch_up()
        self._delete_what_is_safe(time.monotonic() + _LONGEST_DELETING_SECONDS)
        if is_look_due := time.monotonic() >= self._look_due:
            self._look_due = time.monotonic() + _LOOK_SECONDS
            self._look_at_free_space()
        if gate.plan.max_disk:
            self._growth.look()
        gate.advance()
        self._growth.take_back_recalled(now)
        self._prepare_deletions(now)
        if is_look_due and not gate.engine.busy and stands_still(gate.engine, now):
            self._remaker.wake()
        for fact in gate.end_stall(now):
            self._record(fact)
        if (order := self._workspace.unusual_order) is not self._recorded_order and order:
            self._recorded_order = order
            self._record(facts.DiskOrderChosen(now, order))
        if is_look_due or bool(gate.why_waiting()) > bool(self._reported[-1]):
            self._report(now)
        self._warn_of_plan()

    def finish(self, now: float) -> None:
        """Before the run ends. One that is stopped leaves a file that is still being read to the next."""
        gate = self._gate
        self._catch_up()
        if gate.is_outdated:
            gate.replan()
        while gate.spent:
            self._prepare_deletions(now)
            self._write_journal(False)
            self._syncer.sync_now()
            self._digester.collect(now, _LOOK_SECONDS)
            self._delete_what_is_safe(float("inf"))
            if gate.engine.root and gate.engine.root.stop and self._prepared.issuperset(gate.spent.values()):
                break
        self._report(now, is_last=True)

    def _prepare_deletions(self, now: float) -> None:
        gate = self._gate
        if self._prepared.issuperset(gate.spent.values()):
            return
        self._catch_up()
        declared = gate.plan.readers.declared
        new = [
            self._deleter.prepare(file, declared)
            for file in gate.spent.values()
            if file not in self._prepared
        ]
        self._prepared.update(each.file for each in new)
        for each in (each for each in new if each.file.maker.children):
            self._digester.ask(each.files)  # an earlier manager may not have got to it
        self._note_changes([*chain.from_iterable(each.changes for each in new)], now)
        self._pending.extend((self._syncer.round_needed, each) for each in new)

    def _delete_what_is_safe(self, deadline: float) -> None:
        gate, pending = self._gate, self._pending
        being_read, is_journal_safe = [], False
        while pending and pending[0][0] <= self._syncer.rounds_done and time.monotonic() < deadline:
            deletion = pending.popleft()[1]
            if self._digester.is_reading(deletion.files):
                being_read.append((0, deletion))
                continue
            if not is_journal_safe:
                self._write_journal(True)
                is_journal_safe = True
            self._prepared.discard(file := deletion.file)
            if gate.spent.get(file.key) is not file:  # a command has changed the plan meanwhile
                continue
            changes, kept = self._deleter.carry_out(deletion)
            self._note_changes(changes, time.time())
            self._deleted += sum(stamp.size for stamp in deletion.files.values())
            gate.release(file)
            if deletion.link in gate.plan.readers.files:
                self._linked_to.append(deletion.link)
                continue
            for sentence in kept:
                self._warn(
                    f"a temporary file is not deleted: {sentence}", "It no longer counts as temporary."
                )
            if file.key in self._linked_to and not kept:  # what it led to is found spent again
                self._linked_to.remove(file.key)
                gate.replan()
        pending.extendleft(reversed(being_read))

    def _note_changes(self, changes: list[Became], now: float) -> None:
        for start in range(0, len(changes), _FILES_PER_FACT):
            self._record(facts.FilesChanged(now, changes[start : start + _FILES_PER_FACT], temporary=True))

    def _catch_up(self) -> None:
        self._write_journal(False)
        self._workspace.history.catch_up()

    def _node_ended(self, fact: facts.NodeDone | facts.NodeFailed) -> None:
        gate = self._gate
        step = gate.plan.steps.get(gate.engine.dags[fact.dag].path + fact.node)
        if not (step and isinstance(fact, facts.NodeDone)) or fact.kept:
            return
        if gate.plan.max_disk and step.progress is StepProgress.ADMITTED:
            self._growth.measure(step)
        if step.files and step.children and fact.result:
            tops, outputs = {file.key for file in step.files}, fact.result.get("outputs", {})
            # Making one file again makes all. Those that stay are read first, since a deletion waits only for its own.
            keys = sorted(outputs, key=lambda key: not tops.isdisjoint((key, *folders_above(key))))
            self._digester.ask({key: outputs[key] for key in keys})
        if named_in_value(step):  # a function that returns a file's name makes its children readers
            gate.outdate()

    def _is_planned_as(self, step: PlanStep, says: NodeFiles) -> bool:
        then, keys_read = step.says, self._gate.plan.readers.keys_read
        has_same_files = (then.temporary, then.size) == (says.temporary, says.size)
        return has_same_files and not then.is_open and keys_read(then) == keys_read(says)

    def _look_at_free_space(self) -> None:
        """What running nodes have written so far counts twice, which errs on the safe side."""
        plan = self._gate.plan
        if not plan.max_disk:
            place = self._workspace.stamper.path(next(iter(plan.readers.files), "."))
            plan.budget.limit = free_bytes(place) + plan.budget.finished_bytes

    def _report(self, now: float, *, is_last: bool = False) -> None:
        plan = self._gate.plan
        used, waiting = plan.budget.used, "" if is_last else self._gate.why_waiting()
        peak, has_files = max(self._peak, used), bool(plan.readers.files)
        # The free space changes all the time, and a run that only waits must add nothing to its journal.
        if (state := (used, has_files, bool(waiting))) != self._reported or self._deleted:
            self._reported = state
            self._record(facts.DiskUsed(now, used, peak, self._deleted, plan.max_disk, has_files, waiting))
            self._peak = self._deleted = 0

    def _warn_of_plan(self) -> None:
        plan = self._gate.plan
        for key in plan.readers.shared[:_MOST_WARNINGS]:
            self._warn(
                f"{key} is an output of several nodes, so it is not deleted", "Give each its own file."
            )
        if (
            not plan.max_disk
            and plan.readers.files
            and plan.peak.size > plan.budget.limit
            and "" not in self._warned
        ):
            self._warned.add("")
            message = f'"{plan.peak.step}" needs {spell_size(plan.peak.size)} of disk, with the files kept meanwhile'
            hint = f"Only {spell_size(plan.budget.limit)} is free. Make room meanwhile, or it will fail."
            self._say(Problem(message, hint=hint, warning=True))

    def _warn(self, message: str, hint: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            self._say(Problem(message, hint=hint, warning=True))
