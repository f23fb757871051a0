"""The free space, and noticing at next to no cost when a run has to plan its use of it."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from dagman.common.units import KIB
from dagman.engine import facts
from dagman.engine.engine import Engine
from dagman.folder.layout import RunFolder
from dagman.job import Job
from dagman.journal.file import records_since
from dagman.language.submit.parts.tracking import temporary_names
from dagman.settings import LOCAL


def free_bytes(path: str) -> int:
    """On the file system on which this file would be made."""
    while path != "/":
        with suppress(OSError):
            return shutil.disk_usage(path).free
        path = os.path.dirname(path)
    return shutil.disk_usage(path).free


def has_had_temporary_files(folder: RunFolder) -> bool:
    return any(used.has_temporary_files for _, used in records_since(folder.journal, facts.DiskUsed, 0))


class DiskDemand:
    """For a run with no limit, until its first temporary file, or until its jobs ask for more than is free."""

    def __init__(self) -> None:
        self._spare = 0  # bytes that may still be asked for before the next look

    def calls_for_plan(self, engine: Engine, jobs: Sequence[Job], backend: str) -> bool:
        first = jobs[0]
        if temporary_names(first):
            return True
        if backend != LOCAL or not (asked := first.resources.disk_kib * KIB * len(jobs)):
            return False
        self._spare -= asked
        if self._spare >= 0:
            return False
        taken = KIB * sum(
            cluster.descriptions[0].resources.disk_kib * cluster.unfinished
            for cluster in engine.jobs.clusters.values()
            if cluster.descriptions and cluster.queue and cluster.queue.backend == LOCAL
        )
        self._spare = free_bytes(first.folder) - taken - asked
        return taken > 0 and self._spare < 0
