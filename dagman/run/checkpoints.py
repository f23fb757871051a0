"""Which checkpoint a job may go on from, and removing those that no job will. A job that exits removes its own."""

import glob
import os
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from dagman.backend import Notice, checkpoint_name
from dagman.engine import facts
from dagman.engine.state.dag import JobState
from dagman.folder.layout import RunFolder, shown
from dagman.journal.file import records_since
from dagman.journal.private import is_unreadable, reveal
from dagman.loading.jobs import RunNumbers
from dagman.results.planning.checkpoint_changes import change_since_checkpoint
from dagman.results.recording.recorder import Recorder
from dagman.results.records.history import BEGAN, FAILED
from dagman.results.records.record import digest_of, read_result
from dagman.results.records.salts import Salt
from dagman.transfers import CheckpointPlace

_SILENCE_SECONDS = 5.0  # of a server. The next run tries again.
_EDITED = "its command, environment or list of inputs has changed"
_GOES_ON = "goes on from any checkpoint that it saved in an earlier run"


class _Kept(NamedTuple):
    """The checkpoint of a job that an earlier run has interrupted."""

    chosen: facts.CheckpointChosen
    offset: int  # of `fact`, in the journal
    fact: facts.CheckpointsKept


class CheckpointKeeper:
    """A job has a checkpoint for each set of parameters that it was launched with, so an edit can be undone.

    If the job does not get to exit, its last checkpoint outlasts the run. The next job of that node and process
    inherits it or ends it, so that there is never more than one for each."""

    def __init__(
        self, folder: RunFolder, run_id: str, results: Recorder, record: Callable[[facts.Fact], object]
    ) -> None:
        self._folder, self._run_id, self._results, self._record = folder, run_id, results, record
        self._observer = results.assessor.observer
        # By run, cluster and process, the latest last.
        self._chosen: dict[tuple[str, int, int], list[facts.CheckpointChosen]] = {}
        self._kept: dict[tuple[str, int], _Kept] = {}  # by node and process
        self._changes: dict[tuple[int, int], str] = {}  # by cluster and `_Kept.offset`
        self._told: set[str] = set()  # the jobs of a node mostly fare alike
        cleared = dict(records_since(folder.journal, facts.CheckpointsRemoved, 0))
        last = max(cleared, default=0)
        left = {*cleared[last].left} if cleared else set()
        keeping = {
            name: (offset, fact)
            for offset, fact in records_since(folder.journal, facts.CheckpointsKept, 0)
            for name in left.intersection(fact.names)
        }
        for offset, fact in records_since(folder.journal, facts.CheckpointChosen, 0):
            self._kept.pop((fact.node, fact.process), None)
            if offset >= last or _name_of(fact) in left:
                job, chosen = (fact.run, fact.cluster, fact.process), reveal(fact, folder.journal)
                self._chosen.setdefault(job, []).append(chosen)
                if (kept := keeping.get(_name_of(fact))) and kept[0] > offset:
                    self._kept[fact.node, fact.process] = _Kept(chosen, *kept)

    def choose(self, job: JobState, backend: str, now: float) -> None:
        """Before each launch."""
        description, (_, cluster, process) = job.description, job.stamp(now)
        name, destination = job.cluster.node_name, description.transfer.checkpoint_destination or ""
        if destination and "://" not in destination:
            destination = os.path.join(description.folder, destination)
        earlier = self._chosen.setdefault((self._run_id, cluster, process), [])
        kept = self._kept.pop((name, process), None)
        known = {each.parameters: each for each in ([kept.chosen] if kept else earlier)}
        parameters = self._parameters_of(job)
        if known and parameters not in known:  # a chmod of its submit file may have changed its salt
            with_each_salt = (self._parameters_of(job, salt) for salt in self._observer.salts.readable())
            parameters = next(filter(known.__contains__, with_each_salt), parameters)
        chosen = facts.CheckpointChosen(now, self._run_id, cluster, process, parameters, 0, destination, name)
        if kept:
            chosen = self._heir_of(kept, chosen, job, backend)
        elif same := known.get(parameters):
            chosen = chosen._replace(number=same.number, inherited=same.inherited)
        else:
            chosen = chosen._replace(number=len(known))
            if job.has_checkpoint:
                advice = "Undo that to go on from there."
                self._record(Notice(now, f"{name} starts afresh: {_EDITED} since its checkpoint. {advice}"))
        if not earlier or _place_of(earlier[-1]) != _place_of(chosen):
            earlier.append(chosen)
            self._record(chosen)

    def _heir_of(
        self, kept: _Kept, fresh: facts.CheckpointChosen, job: JobState, backend: str
    ) -> facts.CheckpointChosen:
        """`fresh`, with the kept checkpoint if the job may go on from that."""
        name = _name_of(kept.chosen)
        why = self._change_since(kept, fresh, job) or self._bring_to(backend, name)
        outcome = f"starts afresh, and not from its checkpoint: {why}" if why else _GOES_ON
        if (text := f"{fresh.node} {outcome}.") not in self._told:
            self._told.add(text)
            self._record(Notice(fresh.time, text))
        return fresh if why else fresh._replace(inherited=name)

    def _change_since(self, kept: _Kept, fresh: facts.CheckpointChosen, job: JobState) -> str:
        if not self._results.history.is_unfinished_since(fresh.node, kept.offset):
            return "it was told to start over"
        if fresh.parameters != kept.chosen.parameters:
            return _EDITED
        if fresh.destination != kept.chosen.destination:
            return "its checkpoint_destination has changed"
        if (key := (fresh.cluster, kept.offset)) not in self._changes:
            attempt, cluster = read_result(deepcopy(kept.fact.attempt)), job.cluster
            self._changes[key] = change_since_checkpoint(
                self._results.assessor, cluster.dag, cluster.node, attempt, kept.offset
            )
        return self._changes[key]

    def _bring_to(self, backend: str, name: str) -> str:
        """Each backend looks in a folder of its own. Returns why that failed."""
        target = os.path.join(self._folder.of_backend(backend), "checkpoints", name)
        try:
            for path in () if os.path.exists(target) else self._in_run_folder(name)[:1]:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.rename(path, target)
        except OSError as error:
            return f"that cannot be moved to {shown(target)}: {error.strerror}"
        return ""

    def remove_old(self, now: float, *, is_all_done: bool) -> None:
        """When the run ends, with the journal flushed. Once all is done, none is kept for a node that is gone."""
        if not self._chosen:
            return
        removed = {
            (self._run_id, fact.cluster, fact.process)
            for _, fact in records_since(self._folder.journal, facts.JobRemoved, 0)
        }
        lasts = {job: chosen[-1] for job, chosen in self._chosen.items() if job[0] == self._run_id}
        kept = [] if is_all_done else self._keep([lasts[job] for job in lasts if job in removed], now)
        left = [*map(_name_of, kept)]
        of_exited = (last for job, last in lasts.items() if job not in removed)
        spared = {*map(_place_of, (*kept, *of_exited))}
        every = [each for chosen in self._chosen.values() for each in chosen]
        names = {*map(_name_of, every)}.difference(left)
        for path in self._in_run_folder("*"):
            if os.path.basename(path) in names:
                shutil.rmtree(path, ignore_errors=True)
        places = {
            _place_of(each): each
            for each in every
            if _has_known_destination(each) and _place_of(each) not in spared
        }
        faults = (
            self._observer.remote.transfers.remove_checkpoints(places, _SILENCE_SECONDS) if places else {}
        )
        left += (name for destination, name in faults if places[destination, name].run == self._run_id)
        if faults:
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            self._record(Notice(now, f"cannot remove an old checkpoint{more}: {next(iter(faults.values()))}"))
        self._record(facts.CheckpointsRemoved(now, sorted({*left})))
        self._chosen, self._kept = {}, {}

    def _keep(self, interrupted: list[facts.CheckpointChosen], now: float) -> list[facts.CheckpointChosen]:
        """Those of this run's and of earlier ones' that a later run may go on from."""
        history = self._results.history
        kept = [
            each.chosen
            for each in self._kept.values()
            if history.is_unfinished_since(each.chosen.node, each.offset)
        ]
        saved = {*map(os.path.basename, self._in_run_folder("*"))}
        by_attempt: dict[tuple[str, int], list[facts.CheckpointChosen]] = {}
        for each in interrupted:
            if each.destination or _name_of(each) in saved:
                by_attempt.setdefault((each.node, each.cluster), []).append(each)
        for (node, cluster), chosen in by_attempt.items():
            attempt = history.attempt(node) if history.state(node) in (BEGAN, FAILED) else None
            if attempt and RunNumbers(*attempt.numbers).cluster == cluster:
                self._record(facts.CheckpointsKept(now, node, [*map(_name_of, chosen)], attempt.stored()))
                kept += chosen
        return kept

    def _in_run_folder(self, pattern: str) -> list[str]:
        return glob.glob(os.path.join(glob.escape(self._folder.path), "*", "checkpoints", pattern))

    def _parameters_of(self, job: JobState, salt: Salt | None = None) -> str:
        """As for its result, but without where its outputs go, which is what a hold often asks to mend."""
        whole = job.description
        transfer = whole.transfer._replace(outputs=None, remaps=(), destination=None)
        work = self._observer.reader.work(
            job.cluster.dag, job.cluster.node, [replace(whole, output=None, transfer=transfer)], salt
        )
        return digest_of([pair for pair in work.parameters.items() if pair[0] != "scripts"])


def _name_of(chosen: facts.CheckpointChosen) -> str:
    return chosen.inherited or checkpoint_name(chosen.run, chosen.cluster, chosen.process, chosen.number)


def _place_of(chosen: facts.CheckpointChosen) -> CheckpointPlace:
    return chosen.destination, _name_of(chosen)


def _has_known_destination(chosen: facts.CheckpointChosen) -> bool:
    """That of a colleague's job is private."""
    return bool(chosen.destination) and not is_unreadable(chosen.destination)
