"""Which checkpoint a job may go on from, and removing those that no job will. A job that exits removes its own."""

import glob
import os
import shutil
from collections.abc import Callable
from dataclasses import replace

from dagman.backend import Notice, checkpoint_name
from dagman.engine import facts
from dagman.engine.state.dag import JobState
from dagman.folder.layout import RunFolder
from dagman.journal.file import records_since
from dagman.journal.private import is_unreadable, reveal
from dagman.results.nodes.observing import Observer
from dagman.results.records.record import digest_of
from dagman.results.records.salts import Salt
from dagman.transfers import CheckpointPlace

_SILENCE_SECONDS = 5.0  # of a server. The next run tries again.


class CheckpointKeeper:
    """A job has a checkpoint for each set of parameters that it was launched with, so an edit can be undone."""

    def __init__(
        self, folder: RunFolder, run_id: str, observer: Observer, record: Callable[[facts.Fact], object]
    ) -> None:
        self._folder, self._run_id, self._observer, self._record = folder, run_id, observer, record
        # By run, cluster and process, the latest last.
        self._chosen: dict[tuple[str, int, int], list[facts.CheckpointChosen]] = {}
        cleared = dict(records_since(folder.journal, facts.CheckpointsRemoved, 0))
        last = max(cleared, default=0)
        left = {*cleared[last].left} if cleared else set()
        for offset, fact in records_since(folder.journal, facts.CheckpointChosen, 0):
            if offset >= last or _name_of(fact) in left:
                job = fact.run, fact.cluster, fact.process
                self._chosen.setdefault(job, []).append(reveal(fact, folder.journal))

    def choose(self, job: JobState, now: float) -> None:
        """Before each launch."""
        description, (_, cluster, process) = job.description, job.stamp(now)
        destination = description.transfer.checkpoint_destination or ""
        if destination and "://" not in destination:
            destination = os.path.join(description.folder, destination)
        parameters = self._parameters_of(job)
        earlier = self._chosen.setdefault((self._run_id, cluster, process), [])
        numbers = {each.parameters: each.number for each in earlier}
        if numbers and parameters not in numbers:  # a chmod of its submit file may have changed its salt
            with_each_salt = (self._parameters_of(job, salt) for salt in self._observer.salts.readable())
            parameters = next(filter(numbers.__contains__, with_each_salt), parameters)
        number = numbers.get(parameters, len(numbers))
        if earlier and (earlier[-1].number, earlier[-1].destination) == (number, destination):
            return
        if job.has_checkpoint and parameters not in numbers:
            name = job.cluster.node_name
            cause = "its command, environment or list of inputs has changed since its checkpoint"
            self._record(Notice(now, f"{name} starts afresh: {cause}. Undo that to go on from there."))
        earlier.append(
            facts.CheckpointChosen(now, self._run_id, cluster, process, parameters, number, destination)
        )
        self._record(earlier[-1])

    def remove_old(self, now: float) -> None:
        """When the run ends, with the journal flushed. That of a held job that was given up stays until the next
        run's end, since nobody has asked to discard its work."""
        if not self._chosen:
            return
        removals = {
            (self._run_id, fact.cluster, fact.process): fact
            for _, fact in records_since(self._folder.journal, facts.JobRemoved, 0)
        }
        old, left = list[facts.CheckpointChosen](), list[str]()
        for job, chosen in self._chosen.items():
            last, removal = chosen[-1], removals.get(job)
            if removal and removal.give_up:
                left += map(_name_of, chosen)
            else:
                has_exited = last.run == self._run_id and not removal
                old += (each for each in chosen if not (has_exited and _place_of(each) == _place_of(last)))
        self._remove_from_run_folder(
            {_name_of(each) for chosen in self._chosen.values() for each in chosen} - {*left}
        )
        places = {_place_of(each): each for each in old if _has_known_destination(each)}
        faults = (
            self._observer.remote.transfers.remove_checkpoints(places, _SILENCE_SECONDS) if places else {}
        )
        left += (name for destination, name in faults if places[destination, name].run == self._run_id)
        if faults:
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            self._record(Notice(now, f"cannot remove an old checkpoint{more}: {next(iter(faults.values()))}"))
        self._record(facts.CheckpointsRemoved(now, sorted({*left})))
        self._chosen = {}

    def _remove_from_run_folder(self, names: set[str]) -> None:
        for path in glob.glob(os.path.join(glob.escape(self._folder.path), "*", "checkpoints", "*")):
            if os.path.basename(path) in names:
                shutil.rmtree(path, ignore_errors=True)

    def _parameters_of(self, job: JobState, salt: Salt | None = None) -> str:
        """As for its result, but without where its outputs go, which is what a hold often asks to mend."""
        whole = job.description
        transfer = whole.transfer._replace(outputs=None, remaps=(), destination=None)
        work = self._observer.reader.work(
            job.cluster.dag, job.cluster.node, [replace(whole, output=None, transfer=transfer)], salt
        )
        return digest_of([pair for pair in work.parameters.items() if pair[0] != "scripts"])


def _name_of(chosen: facts.CheckpointChosen) -> str:
    return checkpoint_name(chosen.run, chosen.cluster, chosen.process, chosen.number)


def _place_of(chosen: facts.CheckpointChosen) -> CheckpointPlace:
    return chosen.destination, _name_of(chosen)


def _has_known_destination(chosen: facts.CheckpointChosen) -> bool:
    """That of a colleague's job is private."""
    return bool(chosen.destination) and not is_unreadable(chosen.destination)
