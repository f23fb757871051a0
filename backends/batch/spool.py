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

import hashlib
import io
import json
import os
import shlex
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dagman._backends.base import bundle
from dagman._backends.batch.dialect import ClusterFacts, Dialect
from dagman._backends.worker import protocol
from dagman._backends.worker.batch import single
from dagman._backends.worker.batch.node import Evidence
from dagman._backends.worker.files.scratch import end_of_file, last_lines, remove_tree
from dagman._backends.worker.protocol import Config, NewerRecords, Task
from dagman._backends.worker.reports import Report
from dagman._backends.worker.system import disks
from dagman.backend import Context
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


class Spool:
    def __init__(self, context: Context) -> None:
        self._packed_worker = bundle.zip_bytes()  # now, as the package may be upgraded under a live run
        self._top = Path(context.folder, context.run_id)
        self._records = self._top / "records"
        self.batches = self._top / "batches"
        #: The name of each batch of this run begins with it.
        self.mark = _digest(os.fsencode(f"{context.run_id} {os.path.basename(context.folder)}"))

    def write(self, dialect: Dialect, cluster: ClusterFacts, tasks: Sequence[Task]) -> Batch:
        settings, owner, tags = dialect.settings, owner_on(cluster), [task.tag for task in tasks]
        batch = Batch(
            f"{self.mark}-{os.urandom(6).hex()}", owner, dict(enumerate(tags, dialect.first_index)), len(tags)
        )
        config = Config(scratch=settings.scratch, kill_grace=settings.kill_grace, python=settings.python)
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            self.batches.mkdir(exist_ok=True)
            for position, task in zip(batch.tags, tasks, strict=True):
                _write(self._file(batch, f"{position}.task"), single.task_text(config, task, dialect.node))
                _write(self._file(batch, f"{position}.log"), "")  # the system would let everyone read it
            _write(self._file(batch, "sh"), self._script_text(dialect, batch))
            _write(self._file(batch, "part"), json.dumps([VERSION, owner, tags]))
            disks.sync([str(self.batches)], local_disks=False)
            self._file(batch, "part").rename(self._file(batch, "json"))
            disks.sync_name(str(self._file(batch, "json")))
        except OSError:
            for path in self.batches.glob(f"{batch.name}.*"):
                _remove(path)
            raise
        return batch

    def found(self, dialect: Dialect) -> Iterator[Batch]:
        """The batches that earlier managers wrote."""
        for path in self.batches.glob("*.json"):
            try:
                version, *fields = json.loads(path.read_bytes())
                refuse_newer("list of jobs", version, VERSION, Place(str(path)))
                owner, tags = fields
            except PermissionError:
                message = f"this run has batch jobs of user {path.stat().st_uid}, and you are {os.getuid()}"
                hint = "Only that user can follow or cancel them, and so go on with the run."
                raise InvalidInput(Problem(message, Place(str(path)), hint)) from None
            except (ValueError, TypeError):
                hint = "Make sure that none of this run's jobs is left in the queue, then remove the file."
                raise InvalidInput(Problem("this list of jobs is damaged", Place(str(path)), hint)) from None
            yield Batch(path.stem, owner, dict(enumerate(tags, dialect.first_index)), 0)

    def record_names(self, afresh: bool) -> set[str]:
        """Listing a folder makes most NFS clients look at it afresh, and changing it makes all of them."""
        if afresh:
            with suppress(OSError):
                (self._records / "nudge").touch()
                (self._records / "nudge").unlink()
        try:
            return set(os.listdir(self._records))
        except FileNotFoundError:
            return set()

    def reports(self, tag: str) -> list[Report]:
        """Raises OSError for records that are there, and cannot be read now."""
        try:
            return single.read_reports(str(self._records), tag)
        except NewerRecords as error:
            path, version = error.args
            raise InvalidInput(newer_format("record", version, protocol.VERSION, Place(path))) from None

    def evidence(self, tag: str) -> Evidence:
        return single.read_evidence(str(self._records), tag)

    def latest(self, tag: str, kind: str) -> Report | None:
        return single.read_latest(str(self._records), tag, kind)

    def rule_out(self, last: Report) -> bool:
        """Make sure that a launch never begins, and leave this as its last report. False if it has begun.
        The file server decides this, so no cache can mislead us."""
        self._records.mkdir(parents=True, exist_ok=True)
        return single.claim(str(self._records), last.tag, last)

    def note_cancel(self, tag: str) -> None:
        with suppress(OSError):
            (self._records / f"{tag}.cancel").touch()

    def sync_cancel_notes(self) -> None:
        """Without its note, a job that we have cancelled would pass for one that the user has."""
        with suppress(OSError):
            disks.sync([str(self._records)], local_disks=False)

    def log(self, batch: Batch, position: int) -> str:
        return last_lines(end_of_file(str(self._file(batch, f"{position}.log"))))

    def forget(self, batch: Batch, position: int) -> None:
        # The task goes first: a job that starts late looks for it again once it has made its start record.
        if _remove(self._file(batch, f"{position}.task")):
            for kind in ("start", "result", "started", "waiting", "progress", "cancel"):
                _remove(self._records / f"{batch.tags[position]}.{kind}")
        _remove(self._file(batch, f"{position}.log"))
        batch.remembered -= 1
        if not batch.remembered:
            _remove(self._file(batch, "sh"))
            _remove(self._file(batch, "json"))

    def remove(self) -> None:
        remove_tree(str(self.batches))
        remove_tree(str(self._top))
        for folder in (self._top.parent / "checkpoints", self._top.parent):
            with suppress(OSError):
                folder.rmdir()

    def _file(self, batch: Batch, ending: str) -> Path:
        return self.batches / f"{batch.name}.{ending}"

    def _script_text(self, dialect: Dialect, batch: Batch) -> str:
        index = f'"${dialect.node.index_variable}"' if batch.is_array else dialect.first_index
        task = f"{shlex.quote(str(self.batches / batch.name))}.{index}.task"
        worker, records = shlex.quote(str(self._worker)), shlex.quote(str(self._records))
        # With `exec` the worker is the process that the system signals.
        return (
            f"#!/bin/bash\nset -e\n{dialect.settings.setup}\n"
            f"exec {shlex.quote(dialect.settings.python)} -I -S {worker} single {task} {records}\n"
        )

    @cached_property
    def _worker(self) -> Path:
        """A copy, so that an upgrade does not reach queued jobs; unpacked, so that Python compiles it once."""
        folder = self._top / f"worker-{_digest(self._packed_worker)}"
        if not folder.exists():
            zipfile.ZipFile(io.BytesIO(self._packed_worker)).extractall(folder.with_suffix(".part"))
            disks.sync([str(self._top)], local_disks=False)
            folder.with_suffix(".part").rename(folder)
        return folder


def owner_on(cluster: ClusterFacts) -> str:
    return f"user {os.getuid()} on the cluster {cluster.name}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _write(path: Path, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(os.fsencode(text))


def _remove(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
