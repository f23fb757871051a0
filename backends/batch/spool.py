"""The files that the manager and its jobs share, in a folder of the run that the compute nodes can see.

    worker-HASH/           the worker
    batches/NAME.sh        the script of one or more like launches
    batches/NAME.json      [VERSION, where it went, the launches' tags]; made once the others are on disk
    batches/NAME.N.task    what the Nth of them runs
    batches/NAME.N.log     what the batch system and the worker said of it
    records/TAG.start      made once only: by the worker before it runs the job, or by us to rule that out
    records/TAG.result     the worker's last report
    records/TAG.KIND       its latest report of each other kind: started, waiting, progress
    records/TAG.cancel     we want it ended; the worker looks for this too

All of a batch is on disk before it is submitted. The files of a launch go as soon as the journal has its last event.
They are for the user alone, as a job's environment and stderr may hold secrets.
"""

import base64
import hashlib
import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dagman._backends.base.launches import LastEvent
from dagman._backends.base.tasks import event_of, report_of
from dagman._backends.batch.dialect import ClusterFacts, Dialect
from dagman._backends.batch.own_ids import OwnIds
from dagman._backends.batch.settings import BatchSettings
from dagman._backends.batch.submit_host import SubmitHost
from dagman._backends.worker import protocol
from dagman._backends.worker.batch import single, spool_files
from dagman._backends.worker.batch.node import Evidence
from dagman._backends.worker.batch.single import AllocationTask
from dagman._backends.worker.protocol import Config, Task
from dagman._backends.worker.reports import from_message, to_message
from dagman.backend import Context, Event
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import newer_format, refuse_newer

VERSION = 1


@dataclass(eq=False)
class Batch:
    name: str
    owner: str  # the cluster and the user, which decide whether the queue shows its jobs
    tags: dict[int, str]  # by index
    remembered: int  # how many of its launches still have their files

    @property
    def is_array(self) -> bool:
        return len(self.tags) > 1


class LaunchRecords(NamedTuple):
    start_and_result: Sequence[Event] = ()  # as far as they are there
    latest: Sequence[Event] = ()
    evidence: Evidence = Evidence()
    error: str = ""  # they are there, and cannot be read now


class Spool:
    def __init__(self, context: Context, host: SubmitHost, packed_worker: bytes) -> None:
        self.host = host
        self.own_ids = OwnIds()
        self.top = os.path.join(host.facts.folder, context.run_id)
        self.batches = f"{self.top}/batches"
        #: The name of each batch of this run begins with it.
        self.mark = _digest(os.fsencode(f"{context.run_id} {os.path.basename(context.folder)}"))
        self._worker = f"{self.top}/worker-{_digest(packed_worker)}"
        self._worker_to_install = packed_worker

    def owner_on(self, cluster: ClusterFacts) -> str:
        return f"user {self.host.facts.user_id} on the cluster {cluster.name}"

    def worker_config(self, settings: BatchSettings) -> Config:
        # Behind a login, only the host itself can say where a ~ leads.
        python = settings.python if settings.python and settings.python[0] != "~" else self.host.facts.python
        return Config(
            scratch=settings.scratch,
            kill_grace=settings.kill_grace,
            python=python,
            cache=settings.cache,
            cache_bytes=settings.cache_size,
        )

    def write(self, dialect: Dialect, cluster: ClusterFacts, tasks: Sequence[Task | AllocationTask]) -> Batch:
        settings, tags = dialect.settings, [task.tag for task in tasks]
        name, by_index = f"{self.mark}-{os.urandom(6).hex()}", dict(enumerate(tags, dialect.first_index))
        batch = Batch(name, self.owner_on(cluster), by_index, len(tags))
        config = self.worker_config(settings)
        index = f'"${dialect.node.index_variable}"' if batch.is_array else dialect.first_index
        start = shlex.join([config.python, "-I", "-S", self._worker, "single"])
        files = f"{shlex.quote(f'{self.batches}/{name}')}.{index}.task {shlex.quote(f'{self.top}/records')}"
        # With `exec` the worker is the process that the system signals.
        texts = {"sh": f"#!/bin/bash\nset -e\n{settings.setup}\nexec {start} {files}\n"}
        for position, task in zip(by_index, tasks, strict=True):
            own_id = self.own_ids.take(1) if batch.is_array and dialect.node.arrays_share_id else 0
            texts[f"{position}.task"] = single.task_text(config, task, dialect.node, own_id)
            texts[f"{position}.log"] = ""  # the system would let everyone read it
        if self._worker_to_install:
            packed = base64.b64encode(self._worker_to_install).decode()
            self.host.call(spool_files.install_worker, self._worker, packed, repeatable=True)
            self._worker_to_install = b""
        self._call(spool_files.write_batch, name, texts, json.dumps([VERSION, batch.owner, tags]))
        return batch

    def found(self, dialect: Dialect) -> Iterator[Batch]:
        """The batches that earlier managers wrote."""
        for path, user_id, listing in self._call(spool_files.read_listings):
            if listing is None:
                message = f"this run has batch jobs of user {user_id}, and you are {self.host.facts.user_id}"
                hint = "Only that user can follow or cancel them, and so go on with the run."
                raise InvalidInput(Problem(message, Place(path), hint))
            try:
                version, *fields = json.loads(listing)
                refuse_newer("list of jobs", version, VERSION, Place(path))
                owner, tags = fields
            except (ValueError, TypeError):
                hint = "Make sure that none of this run's jobs is left in the queue, then remove the file."
                raise InvalidInput(Problem("this list of jobs is damaged", Place(path), hint)) from None
            yield Batch(Path(path).stem, owner, dict(enumerate(tags, dialect.first_index)), 0)

    def record_names(self, afresh: bool) -> set[str]:
        return set(self._call(spool_files.record_names, afresh))

    def read(self, wanted: Mapping[str, Sequence[str]]) -> dict[str, LaunchRecords]:
        """The records of these kinds, by tag."""
        found = self._call(spool_files.read_records, wanted) if wanted else {}
        return {tag: self._records_in(each) for tag, each in found.items()}

    def rule_out(self, lasts: Sequence[LastEvent]) -> list[bool]:
        """Make sure that launches never begin, and leave these as their last reports. False for one that has begun.
        The file server decides this, so no cache can mislead us."""
        return list(self._call(spool_files.rule_out, [to_message(report_of(last)) for last in lasts]))

    def note_cancels(self, tags: Sequence[str]) -> None:
        self._call(spool_files.note_cancels, tags)

    def log(self, batch: Batch, position: int) -> str:
        path = f"{self.batches}/{batch.name}.{position}.log"
        return str(self.host.call(spool_files.read_log, path, repeatable=True))

    def forget(self, launches: Sequence[tuple[Batch, int]]) -> None:
        for batch, _ in launches:
            batch.remembered -= 1
        stems = [(batch.tags[position], f"{batch.name}.{position}") for batch, position in launches]
        self._call(
            spool_files.forget, stems, list({batch.name for batch, _ in launches if not batch.remembered})
        )

    def remove(self) -> None:
        self._call(spool_files.remove)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.host.call(function, self.top, *arguments, repeatable=True)

    def _records_in(self, found: Mapping[str, Any]) -> LaunchRecords:
        if "newer" in found:
            path, version = found["newer"]
            raise InvalidInput(newer_format("record", version, protocol.VERSION, Place(path)))
        if "error" in found:
            return LaunchRecords(error=found["error"])
        lag = self.host.facts.clock_lag
        reports, latest = (
            [event_of(report._replace(time=report.time + lag)) for report in map(from_message, found[key])]
            for key in ("reports", "latest")
        )
        return LaunchRecords(reports, latest, Evidence(*found["evidence"]))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
