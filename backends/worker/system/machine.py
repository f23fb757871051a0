"""What this process may really use of its host."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import Any, Iterator

from .processes import read_text
from .processor import features

APPTAINERS = ("apptainer", "singularity")
ENGINES = ("podman", "docker")
_MIB = 1 << 20


def survey(scratch: str | None = None) -> dict[str, Any]:
    """The facts for a machine ad, except for GPUs, which can take seconds to find."""
    names = os.uname()
    disk_kib = 0
    with suppress(OSError):
        disk = os.statvfs(scratch_base(scratch))
        disk_kib = disk.f_bavail * disk.f_frsize // 1024
    return {
        "name": names.nodename,
        "cpus": usable_cpus(),
        "memory_mib": usable_memory_mib(),
        "disk_kib": disk_kib,
        "system": names.sysname,
        "machine": names.machine,
        "processor": features(names.machine),
        "os_release": read_text("/etc/os-release"),
        "container_runtime": find_runtime(),
    }


def runtimes_for(image: str) -> tuple[str, ...]:
    """Only Apptainer runs files and folders."""
    return APPTAINERS + (ENGINES if image.startswith("docker://") else ())


def find_runtime(image: str = "docker://") -> str | None:
    """The first program on PATH that can run this container image."""
    for name in runtimes_for(image):
        for folder in os.get_exec_path():
            path = os.path.abspath(os.path.join(folder, name))
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return path
    return None


def scratch_base(setting: str | None) -> str:
    if setting:
        return os.path.abspath(os.path.expanduser(setting))
    for folder in (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"):
        if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK):
            return os.path.abspath(folder)
    return "/tmp"


def usable_cpus(root: str = "") -> int:
    return min([len(allowed_cpus()), *cpu_limits(root).values()])


def usable_memory_mib(root: str = "") -> int:
    return min([installed_memory_mib(), *memory_limits_mib(root).values()])


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def installed_memory_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB


def cpu_limits(root: str = "") -> dict[str, int]:
    """By the folder of each control group around this process that sets one."""
    limits = {}
    for group in control_groups("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # of version 2, and the two of version 1
        limit = "".join(read_text(f"{group}/{name}") for name in files)
        with suppress(ValueError):  # "max", or no such file
            quota, period = map(int, limit.split())
            if quota > 0:
                limits[group] = math.ceil(quota / period)
    return limits


def memory_limits_mib(root: str = "") -> dict[str, int]:
    limits: dict[str, int] = {}
    for group in control_groups("memory", root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(ValueError):
                mib = int(read_text(f"{group}/{name}")) // _MIB
                limits[group] = min(mib, limits.get(group, mib))
    return limits


def control_groups(controller: str, root: str) -> Iterator[str]:
    """The folders of this process's control group and of all above it, in version 1 and 2."""
    for row in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = row.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup/{controller if controllers else ''}"
            parts = path.split("/")
            yield from (mount + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1))
