"""Finding Slurm's report that a step of `srun` was killed for memory.

That report goes to the job's own streams, and neither to its log nor into its state. The step may have run on
another node, and under version 1 of control groups its count of kills is removed with it.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Iterable, Mapping

from ..job.scratch import Tail
from ..system.loop import Loop
from .node import own_ids

_SEARCHED_BYTES = 64 << 20  # at the end of each stream's file
_PIECE_BYTES = 1 << 20
_KEPT_BYTES = 4096


def report_pattern(variables: Mapping[str, str]) -> re.Pattern[bytes]:
    """Of this job's steps only, as a job may print or share the stream of another."""
    step = rf"(?:StepId=|[Ss]tep )(?:{'|'.join(map(re.escape, own_ids(variables)))})\.\d+\b"
    return re.compile(rf"oom[-_]kill event\S* in {step}|{step} exceeded (?:virtual )?memory limit".encode())


def is_in_files(pattern: re.Pattern[bytes], paths: Iterable[str]) -> bool:
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), open(path, "rb") as file:
            size, text = file.seek(0, os.SEEK_END), b""
            file.seek(max(0, size - _SEARCHED_BYTES))
            while file.tell() < size and (piece := file.read(_PIECE_BYTES)):
                text = text[-_KEPT_BYTES:] + piece
                if _is_in(pattern, text):
                    return True
    return False


class WatchedTail(Tail):
    """Looks through all that passes, since the report may be long gone from the tail when the job ends."""

    has_report = False

    def __init__(self, loop: Loop, pattern: re.Pattern[bytes]) -> None:
        super().__init__(loop)
        self._pattern = pattern

    def _read(self) -> None:
        if not self._pipe.closed:
            text = self._kept + (self._pipe.read(_PIECE_BYTES) or b"")
            self.has_report = self.has_report or _is_in(self._pattern, text)
            self._kept = text[-_KEPT_BYTES:]


def _is_in(pattern: re.Pattern[bytes], text: bytes) -> bool:
    """The plain searches are many times quicker than the pattern."""
    return (b"kill event" in text or b"memory limit" in text) and bool(pattern.search(text))
