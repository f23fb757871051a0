"""Waiting out a disk that is full or failing."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from dagman.common.problems import DagmanError

T = TypeVar("T")
_RETRY_SECONDS = 0.5
_NEXT_STEP = 'Nothing is lost: jobs run on, and the same "dag submit" takes them up once that is mended.'


class FullDiskRetry:
    """Repeats a write that the run cannot go on without. Meanwhile the manager does nothing else, so nothing
    new starts, and jobs that end keep their results with their backend."""

    def __init__(self, say: Callable[[str], None], is_interrupted: Callable[[], bool]) -> None:
        self._say = say
        self.is_interrupted = is_interrupted

    def __call__(self, write: Callable[[], T]) -> T:
        complained = False
        while True:
            try:
                result = write()
            except OSError as error:
                cause = f"Cannot write {error.filename or 'the journal'}: {error.strerror}."
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or self.is_interrupted():
                    raise DagmanError(f"error: {cause} {_NEXT_STEP}") from error
                if not complained:
                    self._say(f"{cause} Nothing new starts; the run goes on by itself once there is room.")
                complained = True
                time.sleep(_RETRY_SECONDS)
            else:
                if complained:
                    self._say("There is room again, and the run goes on.")
                return result
