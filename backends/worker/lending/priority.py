"""The lowest priority for CPU and disk, which a process passes on to its children and cannot give back."""

from __future__ import annotations

import os
from contextlib import suppress

from ..system.processes import LINUX, libc, read_proc

_NICEST = 19
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273}  # else it follows from SCHED_IDLE
_IOPRIO_WHO_PROCESS = 1
_IOPRIO_IDLE = 3 << 13


def lower(pid: int) -> None:
    """On Linux each thread has a priority of its own."""
    threads = [pid]
    with suppress(OSError):
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    for thread in threads:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread, _NICEST)
            if LINUX:
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
                if libc() and (call := _IOPRIO_SET.get(os.uname().machine)):
                    libc().syscall(call, _IOPRIO_WHO_PROCESS, thread, _IOPRIO_IDLE)


def lower_session(leader: int) -> bool:
    """Under autogroup, Linux shares the CPUs among sessions first, whatever the priorities within each.
    False if it must be tried again: the kernel takes ten such changes a second."""
    try:
        with open(f"/proc/{leader}/autogroup", "wb", buffering=0) as file:
            return file.write(b"%d" % _NICEST) is not None
    except OSError:
        return True


def is_lowest(pid: int) -> bool:
    """Such a process gives way to any other. So it is no load of the owner's, whether it is ours or not."""
    try:
        return LINUX and os.sched_getscheduler(pid) == os.SCHED_IDLE
    except OSError:
        return False


def seconds_without_cpu(pid: int) -> float:
    """How long in all its life its first thread was ready to run, and had to wait. Only Linux tells."""
    fields = read_proc(f"{pid}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0
