"""Sampling the memory, CPU time and disk of running jobs, and stopping those that take more than they may."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable, Protocol

from ..files.scratch import Scratch
from ..protocol import DISK_SUBCODE, MEMORY_SUBCODE, OUT_OF_RESOURCES, Hold, Task
from ..reports import ProgressReport
from ..system import processes
from ..system.loop import Loop

_SAMPLE_SECONDS = 0.5
_SAMPLE_SHARE = 0.002  # of a core, at most: a host with many processes is sampled less often
_PROGRESS_SECONDS = 30
_DISK_SAMPLE_SHARE = 0.005  # of the time, at most, for each job


class MeteredTask(Protocol):
    task: Task
    pid: int
    scratch: Scratch | None
    peak_memory_kib: int

    def stop(self, verdict: Hold) -> None: ...
    def kill(self) -> None: ...


class UsageMeter:
    def __init__(self, loop: Loop, report: Callable[[ProgressReport], None]) -> None:
        self._loop = loop
        self._report = report
        self._limits: dict[MeteredTask, int] = {}  # in KiB; 0 for none
        self._told: dict[MeteredTask, tuple[float, int]] = {}  # when progress was last told, and what memory
        self._ticking = False

    def add(self, job: MeteredTask, limit_mib: int) -> None:
        self._limits[job], self._told[job] = limit_mib * 1024, (0.0, 0)
        if job.task.shape.enforce_disk and job.scratch:
            _watch_disk(self._loop, job, job.scratch.path)
        if not self._ticking:
            self._ticking = True
            self._loop.after(_SAMPLE_SECONDS, self._tick)

    def discard(self, job: MeteredTask) -> None:
        if self._told.pop(job, None):
            del self._limits[job]

    def _tick(self) -> None:
        self._ticking = bool(self._told)
        if not self._ticking:
            return
        began = time.process_time()
        with suppress(OSError):  # out of descriptors: the next sample will do
            families = processes.Families(processes.table())
            for job in list(self._told):
                if job.pid:
                    self._sample(job, families.of([job.pid]))
        self._loop.after(max(_SAMPLE_SECONDS, (time.process_time() - began) / _SAMPLE_SHARE), self._tick)

    def _sample(self, job: MeteredTask, family: list[processes.Process]) -> None:
        shape, limit, now = job.task.shape, self._limits[job], time.monotonic()
        memory = sum(process.memory_kib for process in family)
        if 0 < limit < memory:
            memory = sum(map(processes.shared_out_memory_kib, family))
        job.peak_memory_kib = max(job.peak_memory_kib, memory)
        told_at, told_memory = self._told[job]
        if shape.report_usage and (memory > told_memory * 1.1 or now - told_at > _PROGRESS_SECONDS):
            self._told[job] = now, memory
            cpu_seconds = sum(process.cpu_seconds for process in family)
            self._report(ProgressReport(time.time(), job.task.tag, memory, cpu_seconds))
        if 0 < limit < memory:
            used = f"the job used {-(-memory // 1024)} MiB of memory, and asked for {shape.memory_mib}"
            job.stop(Hold(OUT_OF_RESOURCES, f"{used}. Raise request_memory.", MEMORY_SUBCODE))
            job.kill()  # a grace period would let it grow on


def _watch_disk(loop: Loop, job: MeteredTask, folder: str) -> None:
    """For as long as the job's present process runs. What it has finished between two looks is kept."""
    pid, limit_kib = job.pid, job.task.shape.disk_kib

    def look() -> None:
        if job.pid != pid:
            return
        began = time.monotonic()
        if (used_kib := _size_kib(folder)) > limit_kib:
            used = f"the job used {used_kib:,} KiB of its scratch folder, and asked for {limit_kib:,}"
            job.stop(Hold(OUT_OF_RESOURCES, f"{used}. Raise request_disk.", DISK_SUBCODE))
            job.kill()
        else:
            loop.after(max(_SAMPLE_SECONDS, (time.monotonic() - began) / _DISK_SAMPLE_SHARE), look)

    loop.after(_SAMPLE_SECONDS, look)


def _size_kib(top: str) -> int:
    """A file with several names counts once, and one with holes for the blocks that it has."""
    sizes = {}
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                sizes[status.st_ino] = min(status.st_size, status.st_blocks * 512)
    return sum(sizes.values()) // 1024
