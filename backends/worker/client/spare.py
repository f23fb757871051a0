"""A process that loads the pool's code while its client is still loading its own.

The pool's start would otherwise be a sixth of a short run. The spare touches nothing until it is made a pool,
and ends when its client does. `worker.main` has its end of this.
"""

from __future__ import annotations

import array
import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

_KEPT_SECONDS = 2.0  # after which the run is not short, or needs no pool here

_spares: list[tuple[int, socket.socket]] = []  # at most one: its process id, and the way to it


@contextmanager
def keeping(spawn: Callable[[socket.socket], int]) -> Iterator[None]:
    """`spawn` starts it, with that socket as its standard input."""
    timer = threading.Timer(_KEPT_SECONDS, _end_spare)
    with suppress(OSError, RuntimeError):  # a shortage is told of when a pool is needed
        ours, theirs = socket.socketpair()
        with theirs:
            _spares.append((spawn(theirs), ours))
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _end_spare()


def make_a_pool(link: socket.socket, records_path: str) -> int | None:
    """Returns its process id, or None if there is no spare."""
    with suppress(IndexError):
        pid, connection = _spares.pop()
        descriptor = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [link.fileno()])
        with connection, suppress(OSError):
            connection.sendmsg([os.fsencode(records_path)], [descriptor])
            return pid
        _end(pid)
    return None


def _end_spare() -> None:
    with suppress(IndexError):
        pid, connection = _spares.pop()
        connection.close()
        _end(pid)


def _end(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
