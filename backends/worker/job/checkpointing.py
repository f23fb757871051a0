"""Whether a job that runs in place has saved anything, when it exits with its checkpoint code on being stopped.

Some programs answer every signal with that code. Sending such a job again after each time limit would never end.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress

from ..protocol import Task

_MOST_FILES = 100_000
# What its neighbours and the manager write all the time.
_LOG_ENDINGS = (".out", ".err", ".log", ".stdout", ".stderr", ".run", ".lock", ".metrics", ".status", ".dot")


def has_saved_since(task: Task, since: float) -> bool:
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
