"""Which process is the scheduler of a queue, or has a slot of the machine's limits.

The sign of life of this lease is a wake-up pipe. A holder on another machine is judged by the file server's
clock, so that no client has to wait and watch.
"""

import os
from contextlib import suppress
from typing import Any, BinaryIO

from dagman.common.lease import Holder, Lease, LeaseFolder, is_running, pid_space, start_of
from stork.state import wakeup
from stork.state.files import open_private

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


class PipeLease(Lease):
    pipe: wakeup.WakeupPipe

    def _open_sign_of_life(self, file: BinaryIO) -> dict[str, Any]:
        self.pipe = wakeup.WakeupPipe(self._leases.path)
        process = {"pid_space": pid_space() or "unknown", "started": start_of(os.getpid()) or ""}
        return {"bell": self.pipe.name, **({} if self.pipe.is_named_pipe else process)}

    def _close_sign_of_life(self) -> None:
        if hasattr(self, "pipe"):
            self.pipe.close()

    def _has_rival(self) -> bool:
        others = set(self._leases.numbers()) - {self._number}
        return super()._has_rival() or any(_live_holder(self._leases, other, wake=True) for other in others)


def holder(folder: str, *, wake: bool = False) -> Holder | None:
    """The live scheduler, if there is one."""
    leases = LeaseFolder(folder)
    return _live_holder(leases, leases.newest(), wake)


def acquire(folder: str) -> PipeLease | None:
    """Become the scheduler, unless a live process is."""
    leases = LeaseFolder(folder)
    last = leases.newest()
    if _live_holder(leases, last, wake=True) or not (lease := PipeLease(leases, last + 1)).claim():
        return None
    wakeup.wake_all(folder)
    return lease


def _live_holder(leases: LeaseFolder, number: int, wake: bool) -> Holder | None:
    def is_alive(named: Holder, _: BinaryIO) -> bool:
        fields = named.fields
        if wakeup.has_listener(os.path.join(leases.path, fields.get("bell", "")), wake=wake):
            return True
        if named.is_on_this_host:
            if "pid_space" not in fields:
                return False
            if (answer := is_running(named.pid, fields["pid_space"], fields["started"])) is not None:
                return answer
        # A heartbeat that lies in the future was made before the server's clock was set back.
        return abs(_server_time(leases.path) - named.touched) < SILENCE_SECONDS

    with suppress(FileNotFoundError):
        return leases.live_holder(number, is_alive)
    return None


def _server_time(folder: str) -> float:
    """Two machines' clocks may differ by more than the silence that we allow."""
    descriptor = open_private(os.path.join(folder, ".clock"), os.O_WRONLY | os.O_CREAT)
    try:
        os.utime(descriptor)
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
