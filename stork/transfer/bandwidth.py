"""Keeping transfers under a number of bytes a second."""

import threading
import time
from collections.abc import Callable


class Bandwidth:
    """A cap over all threads: each books the time that its bytes take, and waits for that time to pass."""

    _SAVED_UP = 0.1  # seconds, so that the pauses between files are not lost

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._booked_until = 0.0

    def spend(self, size: int, rate: int, is_cancelled: Callable[[], bool]) -> None:
        with self._lock:
            start = max(self._booked_until, time.monotonic() - self._SAVED_UP)
            self._booked_until = until = start + size / rate
        while (left := until - time.monotonic()) > 0:
            if is_cancelled():
                with self._lock:
                    self._booked_until -= min(left, size / rate)
                return
            time.sleep(min(left, 0.1))
