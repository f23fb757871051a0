"""A small ext4 disk on a loop device, whose power can be cut. Needs root."""

import fcntl
import os
import signal
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.waiting import processes_in, until

_SHUT_DOWN = 0x8004587D  # EXT4_IOC_SHUTDOWN
_WITHOUT_FLUSHING = struct.pack("I", 2)


class NoDisk(Exception):
    """This user, or this machine, cannot mount an image."""


class Disk:
    def __init__(self, top: Path, size: int = 48 << 20) -> None:
        self.folder, self._image = top / "disk", top / "image"
        self.folder.mkdir(parents=True)
        with open(self._image, "wb") as image:
            image.truncate(size)
        try:
            subprocess.run(["mkfs.ext4", "-q", "-N", "20000", self._image], check=True, capture_output=True)
            self._mount()
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoDisk(f"cannot mount an ext4 image: {error}") from None

    def sync(self) -> None:
        subprocess.run(["sync", "-f", self.folder], check=True)

    def freeze_processes(self) -> None:
        """Stop all that work on the disk, so that none of them sees another die."""
        frozen = set()
        while new := self._processes() - frozen:
            _signal(new, signal.SIGSTOP)
            frozen |= new

    def cut_power(self) -> None:
        """Kill the processes, and put in the disk's place a copy of what had reached it."""
        self.freeze_processes()
        descriptor = os.open(self.folder, os.O_RDONLY)
        fcntl.ioctl(descriptor, _SHUT_DOWN, _WITHOUT_FLUSHING)  # or the kernel might write while we copy
        os.close(descriptor)
        copy = self._image.with_name("copy")
        subprocess.run(["cp", "--sparse=always", self._image, copy], check=True)
        self.unmount()
        copy.replace(self._image)
        self._mount()

    def unmount(self) -> None:
        def is_free():
            _signal(self._processes(), signal.SIGKILL)
            return not subprocess.run(["umount", self.folder], capture_output=True).returncode

        until(is_free, f"{self.folder} can be unmounted")

    def _mount(self) -> None:
        subprocess.run(["mount", "-o", "loop", self._image, self.folder], check=True, capture_output=True)

    def _processes(self) -> set[int]:
        """Slurm's own daemon for a job ends with that job."""
        ours = set()
        for pid in processes_in(self.folder):
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().strip() != "slurmstepd":
                    ours.add(pid)
        return ours


def write_back(*paths: Path) -> None:
    """As the kernel may do at any moment, to any file and in any order."""
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            os.fsync(file.fileno())


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
