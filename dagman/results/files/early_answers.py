"""Asking servers about the inputs that got no stamp before their node ran, soon after it has ended.

By the end of a long run, a file may have been replaced by one with an older time, or with no time at all. It would
then pass for the one that the node read.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from dagman.results.files.remote import RemoteFiles
from dagman.results.records.record import NOT_ASKED, Stamp

_PAUSE_SECONDS = 60.0  # in which the files of many nodes gather, to be asked for in bulk
_PAUSE_PER_SECOND_ASKED = 20  # so that a folder of millions is not listed all the time


class EarlyAnswers:
    def __init__(self, remote: RemoteFiles) -> None:
        self._remote = remote
        self._lock = threading.Lock()
        self._waiting: list[tuple[str, Stamp]] = []
        self.answers: dict[tuple[str, Stamp], Stamp] = {}  # by what `ask_soon` was given
        self._timer: threading.Timer | None = None
        self._pause = _PAUSE_SECONDS

    def ask_soon(self, inputs: Iterable[tuple[str, Stamp]]) -> None:
        """Each is a key with its stamp in a node's record."""
        with self._lock:
            self._waiting += [(key, then) for key, then in inputs if then.size == NOT_ASKED]
            if self._timer is None:
                self._plan_next()

    def stop(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._waiting = []

    def _plan_next(self) -> None:
        self._timer = None
        if self._waiting:
            timer = threading.Timer(self._pause, self._ask)
            timer.daemon = True
            with suppress(RuntimeError):  # no thread can be started, so the end of the run asks
                timer.start()
                self._timer = timer

    def _ask(self) -> None:
        with self._lock:
            files, self._waiting = self._waiting, []
        began, answers = time.monotonic(), {}
        with suppress(RuntimeError):  # likewise, or the manager is leaving
            answers = self._remote.ask_afresh(key for key, _ in files)
        with self._lock:
            self.answers |= {file: now for file in files if isinstance(now := answers.get(file[0]), Stamp)}
            self._pause = max(_PAUSE_SECONDS, (time.monotonic() - began) * _PAUSE_PER_SECOND_ASKED)
            self._plan_next()
