"""Keeping both files when jobs that the DAG puts in no order deliver one name to one place.

One file has the name, and the other goes to a hidden folder, where no `*` finds it. The later job is then held,
unless the file is a stray one: the description does not name it, and the job has delivered a result of its own.
Many working descriptions leave such files, such as R's Rplots.pdf.
"""

from __future__ import annotations

import errno
import filecmp
import os
import time
from contextlib import suppress

from ..protocol import OUTPUT_TRANSFER, Hold, Task
from . import urls
from .claims import Claim

FOLDER = ".dagman-kept"
_CLOCK_SLACK_SECONDS = 2  # a file from further in the future was stamped by another clock


class KeptFiles:
    def __init__(self, task: Task) -> None:
        self._task = task
        #: By real path, the times of the new files that the job got as inputs. It may update those.
        self.inputs_seen: dict[str, float] = {}
        self._contested: list[str] = []
        self._unseen: list[str] = []
        self._has_own_result = task.shape.mirrors_folder  # then only a declared output holds the job

    def note_input(self, path: str) -> None:
        if self._task.ready_at and (written := os.path.getmtime(path)) >= self._task.ready_at:
            self.inputs_seen[os.path.realpath(path)] = written

    def put(self, new: str, target: str) -> None:
        """Rename `new` to the real path `target`. What came there since the job got ready is moved aside."""
        if not self._task.ready_at:
            os.rename(new, target)
            return
        with suppress(OSError):  # by this clock, since a file server's may differ from the manager's
            os.utime(new, (time.time(),) * 2)
        is_own = True
        while not _take_free_name(new, target):
            with suppress(FileNotFoundError):  # a third job has just moved it
                is_own = is_own and not self._is_from_another_job(target)
                if is_own or _are_equal(new, target):
                    os.rename(new, target)
                    break
                os.rename(target, place_to_keep(target))
                self._contested.append(target)
        self._has_own_result |= is_own

    def spare_unseen(self, new: str, target: str) -> None:
        """Move aside a file that the job did not get. In its own folder it might have added to it."""
        with suppress(FileNotFoundError):
            if os.path.isfile(target) and not _are_equal(new, target):
                os.rename(target, place_to_keep(target))
                self._unseen.append(target)

    def url_for(self, target: str) -> str:
        """Where to upload to. The job that was first keeps the name, because its upload may be under way."""
        task = self._task
        needs_claim = task.ready_at and target not in task.shape.inputs  # a job may update its own input
        if not needs_claim or Claim(task.shape.claims_folder, target).take(task.tag, task.ready_at):
            self._has_own_result = True
            return target
        self._contested.append(target)
        return urls.beside(target, FOLDER, f".{task.tag}")

    def fault(self, named: set[str]) -> Hold | None:
        """`named` has the real paths and URLs of the outputs that the description names one by one."""
        for target in self._contested:
            if target in named or not self._has_own_result:
                advice = "Give each job's file a name of its own, with transfer_output_remaps"
                return Hold(OUTPUT_TRANSFER, f"{_what_happened(target)} {advice}.", errno.EEXIST)
        return None

    @property
    def has_any(self) -> bool:
        return bool(self._contested)

    @property
    def notice(self) -> str:
        if self._unseen:
            return (
                f"it wrote {self._unseen[0]}, and the earlier file of that name is in {FOLDER} beside it. "
                "List the file among the node's outputs, or among its inputs if the job adds to it."
            )
        advice = "If they are not needed, list the wanted files in transfer_output_files."
        return f"{_what_happened(self._contested[0])} {advice}" if self._contested else ""

    def _is_from_another_job(self, target: str) -> bool:
        status = os.stat(target)
        is_new = self._task.ready_at <= status.st_mtime <= time.time() + _CLOCK_SLACK_SECONDS
        return is_new and status.st_size > 0 and self.inputs_seen.get(target) != status.st_mtime


def place_to_keep(path: str) -> str:
    folder, name = os.path.split(path)
    kept = os.path.join(folder, FOLDER)
    with suppress(FileExistsError):
        os.mkdir(kept)
        with suppress(OSError):  # Windows drives have no modes
            os.chmod(kept, os.stat(folder).st_mode & 0o7777)
    return os.path.join(kept, f"{os.fsdecode(os.fsencode(name)[:200])}.{os.urandom(6).hex()}")


def _what_happened(target: str) -> str:
    return f"several jobs wrote {urls.shown(target)}. One file has that name, and the others are in {FOLDER} beside it."


def _are_equal(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except PermissionError:
        return False


def _take_free_name(new: str, target: str) -> bool:
    """Of two jobs that come at the same moment, a hard link lets only one have the name."""
    try:
        os.link(new, target)
    except FileExistsError:
        return False
    except OSError:  # the file system has no hard links
        if os.path.exists(new) and os.path.lexists(target):
            return False
        os.rename(new, target)
    else:
        os.unlink(new)
    return True
