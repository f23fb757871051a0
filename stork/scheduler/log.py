"""The scheduler's own log, which is its standard error."""

import os
import sys
import time
from contextlib import suppress

from dagman.common.problems import printable


def log_error(message: str) -> None:
    with suppress(OSError):  # the log may be on the very disk that is full
        os.write(sys.stderr.fileno(), f"{time.strftime('%F %T')} {printable(message)}\n".encode())


def describe_fault(error: Exception) -> str:
    """An unexpected error's type and place. Its text is left out, since it may hold a secret."""
    import traceback

    frames = reversed(traceback.extract_tb(error.__traceback__))
    return f"{type(error).__name__} at " + ", from ".join(f"{one.filename}:{one.lineno}" for one in frames)
