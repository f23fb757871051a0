"""What a Slurm job can see of itself on its node: its GPUs, its kills for memory, and what Slurm has logged."""

from __future__ import annotations

import os
import re
import select
from contextlib import suppress
from typing import Mapping, NamedTuple

from ..system import gpus

#: What slurmstepd writes to a job's log, by the job state that it stands for. The first that matches counts.
LOGGED_CAUSES = {
    "OUT_OF_MEMORY": r"oom[-_]kill event|[Ee]xceeded (virtual |job |step )?memory limit",
    "TIMEOUT": r"DUE TO TIME LIMIT",
    "PREEMPTED": r"DUE TO PREEMPTION",
    "NODE_FAIL": r"DUE TO NODE FAILURE",
    "REQUEUED": r"DUE TO JOB REQUEUE",
    "CANCELLED": r"\*\*\* JOB .* CANCELLED AT",
}
_CARD = re.compile(r"[\d.]+|(GPU|MIG)-.+")  # and not -1 or NoDevFiles


class Evidence(NamedTuple):
    """What the node saw as the program ended. It is stored with the result."""

    counts_memory_kills: bool = False  # it would have seen one
    needs_slurms_word: bool = False  # there are signs of a kill, or other nodes that it cannot see
    log_was_clean: bool = False  # so a cause that is in the log now came after the program's end


def logged_cause(log: str) -> str:
    return next((state for state, pattern in LOGGED_CAUSES.items() if re.search(pattern, log)), "")


def own_ids(variables: Mapping[str, str]) -> list[str]:
    """The names that Slurm has for this job."""
    array, task = variables.get("SLURM_ARRAY_JOB_ID"), variables.get("SLURM_ARRAY_TASK_ID")
    return [variables.get("SLURM_JOB_ID", ""), *([f"{array}_{task}"] if array else [])]


def own_lines(log: str, variables: Mapping[str, str]) -> str:
    """Without those about another job. A launch that sbatch took twice has one log for both."""
    own = {*own_ids(variables), variables.get("SLURM_ARRAY_JOB_ID")}
    lines = ((line, re.search(r"\*\*\* JOB (\d\S*)", line)) for line in log.splitlines())
    return "\n".join(line for line, job in lines if not job or job[1] in own)


def has_other_nodes(variables: Mapping[str, str]) -> bool:
    return any(variables.get(name, "1") != "1" for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES"))


def gpu_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Which of them Slurm sets depends on the site's gres.conf."""
    return {name: variables[name] for name in gpus.VARIABLES if name in variables}


def visible_gpus(variables: Mapping[str, str]) -> list[str]:
    """The job's cards on this node, as its program would name them."""
    if lists := gpu_variables(variables).values():
        return max(map(_cards_in, lists), key=len)
    count = variables.get("SLURM_GPUS_ON_NODE", "")
    numbered = [str(number) for number in range(int(count))] if count.isdecimal() else []
    return _cards_in(variables.get("SLURM_JOB_GPUS", "")) or numbered


def host_gpus() -> list[str]:
    """The same cards as the host names them, for Podman and Docker. Where Slurm constrains devices, the job's
    own numbers for them start from 0."""
    visible = visible_gpus(os.environ)
    for cards in (visible, gpus.find_gpus() if visible else []):
        if len(cards) == len(visible) and all(card.startswith(("GPU-", "MIG-")) for card in cards):
            return cards
    return _cards_in(os.environ.get("SLURM_JOB_GPUS", "")) or visible


def _cards_in(text: str) -> list[str]:
    return [card for card in map(str.strip, text.split(",")) if _CARD.fullmatch(card)]


class CgroupMemoryKills:
    """Counts the processes that the kernel has killed for memory in the job's control group, version 1 or 2."""

    def __init__(self, job_id: str, root: str = "") -> None:
        self._folder, self._file_name = "", ""
        #: False for a group that other jobs share, whose kills may be theirs.
        self.is_own = False
        for row in _read(f"{root}/proc/self/cgroup").splitlines():
            _, controllers, path = row.split(":", 2)
            if "memory" in controllers.split(","):
                self._choose(f"{root}/sys/fs/cgroup/memory", path, "memory.oom_control", job_id)
            elif not controllers and not self._folder:
                self._choose(f"{root}/sys/fs/cgroup", path, "memory.events", job_id)
        self._before = self._counts()
        self._alarm = _memory_alarm(self._folder) if self._is_split else None

    def since_start(self) -> int:
        counted = sum(max(0, count - self._before.get(folder, 0)) for folder, count in self._counts().items())
        return counted or int(self._has_run_out())

    @property
    def _is_split(self) -> bool:
        """Version 1 counts a kill only in the process's own group, and version 2 in all those above it too."""
        return self.is_own and self._file_name == "memory.oom_control"

    def _has_run_out(self) -> bool:
        """A step's count goes with its group. The alarm also rings for a group above the job's, whose victim may be
        another job, so the job must have met its own limit too."""
        if not (self._alarm and self._alarm.poll(0)):
            return False
        return any(int(_read(f"{self._folder}/memory.{name}") or 0) for name in ("failcnt", "memsw.failcnt"))

    def _choose(self, mount: str, path: str, file_name: str, job_id: str) -> None:
        """Slurm's group for the job holds those of its steps, and is named job_ID or by the job's SLUID."""
        found = re.match(rf"(.*)/step_batch(?:/|$)|(.*/job_{re.escape(job_id)})(?:/|$)", path)
        folder = mount + ((found[1] or found[2] or "") if found else path)
        if _kills_in(f"{folder}/{file_name}") is not None:  # Linux counts them since 4.13
            members = set(_read(f"{folder}/cgroup.procs").split())
            worker, parent = str(os.getpid()), str(os.getppid())
            self._folder, self._file_name = folder, file_name
            self.is_own = bool(found) or members in ({worker}, {worker, parent})

    def _counts(self) -> dict[str, int]:
        folders = [folder for folder, _, _ in os.walk(self._folder)] if self._is_split else [self._folder]
        return {folder: _kills_in(f"{folder}/{self._file_name}") or 0 for folder in folders if folder}


def _memory_alarm(folder: str) -> select.poll | None:
    """It is ready once this group of version 1 has run out of memory. Any user may ask for that."""
    with suppress(ImportError, OSError), open(f"{folder}/memory.oom_control", "rb") as control:
        import ctypes

        event = ctypes.CDLL(None).eventfd(0, os.O_CLOEXEC)  # os.eventfd needs Python 3.10
        with open(f"{folder}/cgroup.event_control", "wb", buffering=0) as requests:
            requests.write(f"{event} {control.fileno()}".encode())
        alarm = select.poll()
        alarm.register(event, select.POLLIN)
        return alarm
    return None


def _kills_in(path: str) -> int | None:
    found = re.search(r"^oom_kill (\d+)$", _read(path), re.MULTILINE)
    return int(found[1]) if found else None


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""
