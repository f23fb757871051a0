"""What a task knows of its checkpoints from one start of its program to the next, and what it reports of them."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from contextlib import suppress
from typing import Callable

from ..protocol import SERVER_IS_AWAY, Hold, Task
from ..reports import CheckpointedReport, Report, WaitingReport

_FIRST_START = re.compile(r"^NumJobStarts = 0$", re.M)
_MOST_FILES = 100_000
_TICK_SECONDS = 0.02  # by which the time of a file can lag behind the clock
# What its neighbours and the manager write all the time.
_LOG_ENDINGS = (".out", ".err", ".log", ".stdout", ".stderr", ".run", ".lock", ".metrics", ".status", ".dot")


class Checkpointing:
    def __init__(self, task: Task, report: Callable[[Report], None]) -> None:
        self._task, self._report = task, report
        self._is_unsaved = False  # its latest checkpoint has not reached its destination
        saves_in_place = not task.shape.sandbox and task.shape.checkpoint_exit_code is not None
        #: It goes on from a checkpoint, so its streams are added to. In place, any earlier start has left one.
        self.is_resumed = saves_in_place and not _FIRST_START.search(task.job_ad)

    def saved(self, has_progress: bool) -> None:
        if self._is_unsaved:
            self._is_unsaved = False
            self._report(WaitingReport(time.time(), self._task.tag, ""))
        if has_progress:
            self._report(CheckpointedReport(time.time(), self._task.tag))

    def may_run_on_after(self, fault: Hold) -> bool:
        """While the server is away, the checkpoint before is still there, and a hold would lose all work since."""
        _, reason, subcode = fault.args
        if subcode != SERVER_IS_AWAY:
            return False
        self._is_unsaved = True
        self._report(WaitingReport(time.time(), self._task.tag, f"it runs on, but {reason}"))
        return True

    def has_saved_in_place(self, started_at: float) -> bool:
        """Whether a job that exits with its checkpoint code on being stopped has saved anything since that time of
        the monotonic clock. Some programs answer every signal with that code, and sending such a job again after
        each time limit would never end."""
        return _has_saved_since(self._task, time.time() - (time.monotonic() - started_at) - _TICK_SECONDS)


def _has_saved_since(task: Task, since: float) -> bool:
    """In its `transfer_checkpoint_files`, or else in its folder. One that is too large to search counts as changed."""
    shape = task.shape
    named = [os.path.join(shape.folder, name) for name in shape.checkpoint_files or ()]
    paths, streams, seen = deque(named or [shape.folder]), (task.output, task.error), 0
    while paths:
        path, seen = paths.popleft(), seen + 1
        with suppress(OSError):
            if os.path.isdir(path):  # whose own time changes with each new log
                with os.scandir(path) as entries:
                    inside = [each.path for each in entries if named or not each.name.endswith(_LOG_ENDINGS)]
                paths += (each for each in inside if each not in streams and not _leads_back(each))
            elif os.stat(path).st_mtime >= since:
                return True
        if seen + len(paths) > _MOST_FILES:
            return True
    return False


def _leads_back(path: str) -> bool:
    """A link to a folder that it is in."""
    if not os.path.islink(path):
        return False
    target, folder = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
    return os.path.commonpath([target, folder]) == target
