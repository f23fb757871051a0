"""Waiting on conditions, so that no test depends on the speed of the machine."""

import os
import time
from contextlib import suppress
from pathlib import Path


def until(condition, what="the condition holds", seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def processes_in(folder):
    """The ids of the processes that work in this folder, or name it on their command line. Needs /proc."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            places = f"{os.readlink(process / 'cwd')}\0{(process / 'cmdline').read_text(errors='replace')}"
            if f"{folder}/" in places or f"{folder}\0" in places:
                found.add(int(process.name))
    return found - {os.getpid()}
