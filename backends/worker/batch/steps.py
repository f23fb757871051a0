"""Finding the report that a step, a part of a job that the batch system starts for it, was killed for memory.

That report goes to the job's own streams, and neither to its log nor into its state. The step may have run on
another node, and under version 1 of control groups its count of kills is removed with it.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Iterable

from ..files.scratch import Tail
from ..system.loop import Loop
from .node import BatchNode

_SEARCHED_BYTES = 64 << 20  # at the end of each stream's file
_PIECE_BYTES = 1 << 20
_KEPT_BYTES = 4096


class StepKillSearch:
    """For this job's steps only, as a job may print or share the stream of another."""

    def __init__(self, node: BatchNode) -> None:
        self._pattern = re.compile(node.pattern(node.conventions.step_kill).encode())
        self._words = [word.encode() for word in node.conventions.step_kill_words]

    def is_in(self, text: bytes) -> bool:
        """The plain searches are many times quicker than the pattern."""
        return any(word in text for word in self._words) and bool(self._pattern.search(text))

    def is_in_files(self, paths: Iterable[str]) -> bool:
        for path in filter(os.path.isfile, paths if self._words else ()):
            with suppress(OSError), open(path, "rb") as file:
                size, text = file.seek(0, os.SEEK_END), b""
                file.seek(max(0, size - _SEARCHED_BYTES))
                while file.tell() < size and (piece := file.read(_PIECE_BYTES)):
                    text = text[-_KEPT_BYTES:] + piece
                    if self.is_in(text):
                        return True
        return False


class WatchedTail(Tail):
    """Looks through all that passes, since the report may be long gone from the tail when the job ends."""

    has_report = False

    def __init__(self, loop: Loop, search: StepKillSearch) -> None:
        super().__init__(loop)
        self._search = search

    def _read(self) -> None:
        if not self._pipe.closed:
            text = self._kept + (self._pipe.read(_PIECE_BYTES) or b"")
            self.has_report = self.has_report or self._search.is_in(text)
            self._kept = text[-_KEPT_BYTES:]
