"""Noticing that a packed job calls its batch system, before the call has any effect.

The system's commands begin by opening a file that a variable names, as Slurm's do with SLURM_CONF. A packed job's
variable names a file on which its pool holds a lease, so Linux makes the command wait, and sends the pool SIGIO.
"""

from __future__ import annotations

import fcntl
import os
import tempfile

_FOLDER = "/dev/shm"  # network file systems have no leases


class Tripwire:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir=_FOLDER)  # noqa: SIM115
        try:
            self._file.write(b"a packed job cannot use this\n")  # Slurm would not open an empty file
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            self._file.close()
            raise
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @property
    def is_tripped(self) -> bool:
        return fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_WRLCK

    def close(self) -> None:
        self._file.close()
