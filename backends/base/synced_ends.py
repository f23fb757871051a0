"""Ends of jobs that wait until the files which came back to this machine are on its disks."""

import os
import time

from dagman._backends.worker.system import disks
from dagman.backend import Ended, Event, Interrupted, Notice
from dagman.job import Job
from dagman.language.submit.clashes import results


class SyncedEnds:
    """One sync serves all the ends that have gathered since the last. It blocks, so not for the manager's thread."""

    def __init__(self, *, anywhere: bool) -> None:
        """`anywhere` says that jobs may also have written here to places which their descriptions do not name."""
        self._anywhere = anywhere
        self._ends: list[Ended] = []
        self._folders: set[str] = set()

    def add(self, ended: Ended, job: Job) -> None:
        self._ends.append(ended)
        self._folders.add(job.folder)
        self._folders.update(map(os.path.dirname, results(job)))
        if job.transfer.destination:
            self._folders.add(os.path.join(job.folder, job.transfer.destination))

    def take(self) -> list[Event]:
        """Sync, and return the events to emit."""
        if not self._ends:
            return []
        ends, folders, self._ends, self._folders = self._ends, self._folders, [], set()
        try:
            disks.sync(folders, local_disks=self._anywhere)
        except OSError as error:
            reason = f"the disk of {error.filename} may have lost what was written to it: {error.strerror}"
            notice = Notice(time.time(), f"{reason}. The jobs that had just ended run again.")
            return [notice, *(Interrupted(time.time(), ended.tag, "lost", reason) for ended in ends)]
        return list(ends)
