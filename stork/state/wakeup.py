"""Named pipes by which the processes of one machine wake each other.

A pipe also tells whether its listener lives: the kernel closes it however the process ends, so neither a
reboot nor a reused process id can mislead. Pipes do not reach other machines, whose processes poll.
So do all processes on a file system that has no named pipes.
"""

import os
import select
import threading
from contextlib import suppress

from stork.state.files import discard, names_in, this_host, token

_POLL_SECONDS = 0.1


class WakeupPipe:
    """Something to wait on, which other threads and processes can wake."""

    def __init__(self, folder: str) -> None:
        self.name = f"{token()}@{this_host()}"
        self._path = os.path.join(folder, self.name)
        ends = _open_named_pipe(self._path)
        self.is_named_pipe = ends is not None  # if not, only this process can wake it
        self._reading, self._writing = ends or os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._lock = threading.RLock()  # a signal handler may wake it
        self._is_open = True

    def wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._is_open:
                os.write(self._writing, b"!")

    def wait(self, seconds: float | None) -> None:
        if seconds is not None and not self.is_named_pipe:
            seconds = min(seconds, _POLL_SECONDS)
        # select cannot take a high descriptor, which a process with many files open would give it.
        poller = select.poll()
        poller.register(self._reading, select.POLLIN)
        if poller.poll(None if seconds is None else max(seconds, 0) * 1000):
            with suppress(BlockingIOError):
                os.read(self._reading, 2**16)

    def close(self) -> None:
        discard(self._path)
        with self._lock:
            self._is_open = False
            os.close(self._reading)
            os.close(self._writing)


def _open_named_pipe(path: str) -> tuple[int, int] | None:
    """Its two ends. It gets its name only once it is open, or it would pass for a dead listener's."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}")
    ends = []
    try:
        os.mkfifo(draft, 0o600)
        for direction in (os.O_RDONLY, os.O_WRONLY):
            ends.append(os.open(draft, direction | os.O_NONBLOCK))
        os.rename(draft, path)
    except OSError:
        for end in ends:
            os.close(end)
        with suppress(OSError):
            os.unlink(draft)
        return None
    return ends[0], ends[1]


def has_listener(path: str, *, wake: bool = False) -> bool:
    """Whether a process of this machine listens to the pipe."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        if wake:
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(descriptor, b"!")
    finally:
        os.close(descriptor)
    return True


def anyone_listens(folder: str) -> bool:
    return any(has_listener(os.path.join(folder, name)) for name in _pipes_in(folder))


def wake_all(folder: str) -> None:
    """Wake everyone who listens here. Pipes that this machine's dead left behind go."""
    for name in _pipes_in(folder):
        path = os.path.join(folder, name)
        if not has_listener(path, wake=True) and name.endswith(f"@{this_host()}"):
            discard(path)


def _pipes_in(folder: str) -> list[str]:
    """Leases lie beside them, and waking one would write into it."""
    return [name for name in names_in(folder) if "@" in name]
