"""Letting go of the terminal, for `--detach` and when the terminal closes."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from dagman.folder.permissions import open_private


def fork_manager() -> Callable[[], None] | int:
    """Split in two. The child gets a function to call once the run is under way; until then its errors reach the
    terminal. The parent waits for that, and gets 0 or the code with which the child gave up."""
    sys.stdout.flush()
    waiting, signal_ready = os.pipe()
    if child := os.fork():
        os.close(signal_ready)
        return 0 if os.read(waiting, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(waiting)

    def ready() -> None:
        os.setsid()  # not before, since the user may be asked a question, and answer it with Ctrl-C
        with suppress(BrokenPipeError):
            os.write(signal_ready, b".")
        os.close(signal_ready)

    return ready


def redirect_output(path: str) -> None:
    """What a run prints quotes stderr and the user's files, so the file is private."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    try:
        if os.path.exists(path) and (owner := os.stat(path).st_uid) != os.geteuid():
            os.replace(path, f"{path}.{owner}")  # a colleague's, from an earlier run
        output = open_private(path, flags)
    except OSError:
        output = os.open(os.devnull, os.O_WRONLY)
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(output)
