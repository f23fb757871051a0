"""What is checked, tidied and said once a job's program has ended."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Sequence

from ..protocol import Hold
from .runner import Verdict

MEMORY_KILL = "the kernel killed a process for lack of memory while the job ran, most likely one of its own"


def failure_words(code: int, lacked_memory: bool, verdict: Verdict | None) -> str:
    """How a program failed, and then what else went wrong."""
    words = f"killed by signal {-code}" if code < 0 else f"exit {code}"
    if lacked_memory:
        words += f": {MEMORY_KILL}"
    if isinstance(verdict, Hold):
        _, reason, _ = verdict.args
        return f"{words}. Besides, {reason}"
    return f"{words}. It was stopped before its outputs were delivered" if verdict else words


def remove_empty_logs(*paths: str | None) -> None:
    """A Python call that has printed nothing leaves only its value. A file that the user named may be shared."""
    for path in paths:
        if path and os.path.dirname(path).endswith(".files/logs"):
            with suppress(OSError):
                if not os.path.getsize(path):
                    os.unlink(path)


def missing_outputs(names: Sequence[str], folder: str, value_file: str = "") -> str:
    """Why a job that exited with 0 has failed all the same, if it has."""
    if value_file and not os.path.exists(os.path.join(folder, value_file)):
        return "it exited with 0 before its function returned, as by os._exit or a library's exit"
    missing = [name for name in names if not os.path.exists(os.path.join(folder, name))]
    return f"it exited with 0 but did not make {', '.join(missing[:10])}" if missing else ""
