"""What a batch job can see of itself on its node: its names, its GPUs, its kills for memory, and its log."""

from __future__ import annotations

import os
import re
import select
import signal
from contextlib import suppress
from enum import Enum
from typing import Mapping, NamedTuple, Sequence

from ..files.scratch import end_of_file
from ..system import gpus
from ..system.kill_counter import kills_in
from ..system.processes import libc, read_text

_NODE_LOG_BYTES = 1 << 16
_CARD = re.compile(r"[\d.]+|(GPU|MIG)-.+")  # and not -1 or NoDevFiles


class EndCause(str, Enum):
    """Why a batch system ended a job."""

    NONE = ""
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TIMEOUT = "TIMEOUT"
    DEADLINE = "DEADLINE"
    PREEMPTED = "PREEMPTED"
    NODE_FAIL = "NODE_FAIL"
    BOOT_FAIL = "BOOT_FAIL"
    REQUEUED = "REQUEUED"
    CANCELLED = "CANCELLED"
    WARNED = "WARNED"  # it was about to be suspended, or had met a limit that the system does not name


class NodeConventions(NamedTuple):
    """How a batch system shows itself to its jobs. This is data, so that it can travel to the nodes with a task.

    The patterns are regular expressions, in which {id} stands for the job's id. An empty one matches nothing."""

    system: str = "the batch system"  # its name in messages
    id_variable: str = ""  # holds the job's id, and is set only inside a job
    array_id_variable: str = ""
    index_variable: str = ""  # holds the job's index in its array
    array_task_id: str = "{array}.{index}"
    passed_on: str = ""  # a pattern for the names of its variables that the job's program gets
    node_count_variables: Sequence[str] = ()
    gpu_list_variable: str = ""  # holds the cards of the job, as the host names them
    gpu_count_variable: str = ""
    #: A pattern for what it writes to a job's log, by the name of each `EndCause`. The first that matches counts.
    logged_causes: Mapping[str, str] = {}
    #: The names of the signals, besides SIGTERM, that warn of a job's end. The worker logs "dagman: got NAME".
    warning_signals: Sequence[str] = ()
    logged_job: str = ""  # a pattern whose group is the id of the job that a line of the log is about
    control_group: str = ""  # a pattern whose last matching group is the path of the job's own control group
    step_kill: str = ""  # a pattern for its report, in the job's streams, that a step was killed for memory
    step_kill_words: Sequence[str] = ()  # one of which is in each such report
    #: A packed job finds its own CPUs in these, and not its allocation's.
    cpu_count_variables: Sequence[str] = ()
    memory_variable: str = ""  # holds the MiB of the job; a packed job finds its own share in it
    memory_per_cpu_variable: str = ""  # holds the MiB for each of its CPUs
    #: A job that shares its batch job's id finds one of its own in `id_variable`, and in these.
    id_aliases: Sequence[str] = ()
    arrays_share_id: bool = False  # all the jobs of an array find the same in `id_variable`
    #: Each names a file that the system's commands open first. A packed job that opens it gets a batch job of its own.
    client_variables: Sequence[str] = ()
    #: The path, with $VARIABLES, of a log of the node that alone tells why a warning signal came.
    node_log: str = ""
    # A pattern for the lines of it that go to the job's log; {index} is the job's, or 1.
    node_log_line: str = ""


class Evidence(NamedTuple):
    """What the node saw as the program ended. It is stored with the result."""

    counts_memory_kills: bool = False  # it would have seen one
    has_doubts: bool = False  # there are signs of a kill, or other nodes that it cannot see
    log_was_clean: bool = False  # so a cause that is in the log now came after the program's end


def logged_cause(conventions: NodeConventions, log: str) -> EndCause:
    found = (name for name, pattern in conventions.logged_causes.items() if re.search(pattern, log))
    return EndCause(next(found, ""))


class BatchNode:
    """The batch job that this process is part of."""

    def __init__(self, conventions: NodeConventions) -> None:
        self.conventions = conventions
        self.job_id = os.environ.get(conventions.id_variable, "")
        self._array_id = os.environ.get(conventions.array_id_variable, "")
        index = os.environ.get(conventions.index_variable, "")
        self._index = index if index.isdecimal() else "1"
        in_array = conventions.array_task_id.format(array=self._array_id, index=index)
        self.end_signals = [signal.SIGTERM, *(signal.Signals[name] for name in conventions.warning_signals)]
        self._ids = [self.job_id, in_array] if self._array_id else [self.job_id]
        self.has_other_nodes = any(
            os.environ.get(name, "1") != "1" for name in conventions.node_count_variables
        )
        #: Those that the batch system has set, which differs from site to site.
        self.gpu_variables = {name: os.environ[name] for name in gpus.VARIABLES if name in os.environ}

    def pattern(self, text: str) -> str:
        """One of the conventions' patterns, for this job."""
        return text.replace("{id}", f"(?:{'|'.join(map(re.escape, self._ids))})") or "(?!)"

    def variables_for_program(self) -> dict[str, str]:
        passed_on = re.compile(self.conventions.passed_on or "(?!)")
        return {name: value for name, value in os.environ.items() if passed_on.match(name)}

    def lines_in_node_log(self) -> list[str]:
        pattern = self.pattern(self.conventions.node_log_line).replace("{index}", self._index)
        log = end_of_file(os.path.expandvars(self.conventions.node_log), _NODE_LOG_BYTES)
        return [line for line in log.decode(errors="replace").splitlines() if re.search(pattern, line)]

    def granted_mib(self, cpus: int) -> int:
        """0 if unknown. A batch system may enforce it by measuring, so that no control group shows it."""
        conventions = self.conventions
        for name, times in ((conventions.memory_variable, 1), (conventions.memory_per_cpu_variable, cpus)):
            if os.environ.get(name, "").isdecimal():
                return int(os.environ[name]) * times
        return 0

    def cause_in(self, log: str) -> EndCause:
        """Lines about another job do not count. A launch that was submitted twice has one log for both."""
        own = {*self._ids, self._array_id}
        lines = (
            (line, re.search(self.pattern(self.conventions.logged_job), line)) for line in log.splitlines()
        )
        return logged_cause(
            self.conventions, "\n".join(line for line, job in lines if not job or job[1] in own)
        )

    def visible_gpus(self) -> list[str]:
        """The job's cards on this node, as its program would name them."""
        if self.gpu_variables:
            return max(map(_cards_in, self.gpu_variables.values()), key=len)
        count = os.environ.get(self.conventions.gpu_count_variable, "")
        return self._listed_gpus() or [
            str(number) for number in range(int(count) if count.isdecimal() else 0)
        ]

    def host_gpus(self) -> list[str]:
        """The same cards as the host names them, for Podman and Docker. Where devices are constrained, the job's
        own numbers for them start from 0."""
        visible = self.visible_gpus()
        for cards in (visible, gpus.find_gpus() if visible else []):
            if len(cards) == len(visible) and all(card.startswith(("GPU-", "MIG-")) for card in cards):
                return cards
        return self._listed_gpus() or visible

    def _listed_gpus(self) -> list[str]:
        return _cards_in(os.environ.get(self.conventions.gpu_list_variable, ""))


def _cards_in(text: str) -> list[str]:
    return [card for card in map(str.strip, text.split(",")) if _CARD.fullmatch(card)]


class CgroupMemoryKills:
    """Counts the processes that the kernel has killed for memory in the job's control group, version 1 or 2."""

    def __init__(self, own_group: str, root: str = "") -> None:
        """`own_group` is `NodeConventions.control_group`, for this job."""
        self._folder, self._file_name = "", ""
        #: False for a group that other jobs share, whose kills may be theirs.
        self.is_own = False
        for row in read_text(f"{root}/proc/self/cgroup").splitlines():
            _, controllers, path = row.split(":", 2)
            if "memory" in controllers.split(","):
                self._choose(f"{root}/sys/fs/cgroup/memory", path, "memory.oom_control", own_group)
            elif not controllers and not self._folder:
                self._choose(f"{root}/sys/fs/cgroup", path, "memory.events", own_group)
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
        return any(
            int(read_text(f"{self._folder}/memory.{name}") or 0) for name in ("failcnt", "memsw.failcnt")
        )

    def _choose(self, mount: str, path: str, file_name: str, own_group: str) -> None:
        found = re.match(own_group, path)
        folder = mount + (found[found.lastindex or 0] if found else path)
        if kills_in(read_text(f"{folder}/{file_name}")) is not None:
            members = set(read_text(f"{folder}/cgroup.procs").split())
            worker, parent = str(os.getpid()), str(os.getppid())
            self._folder, self._file_name = folder, file_name
            self.is_own = bool(found) or members in ({worker}, {worker, parent})

    def _counts(self) -> dict[str, int]:
        folders = [folder for folder, _, _ in os.walk(self._folder)] if self._is_split else [self._folder]
        return {
            folder: kills_in(read_text(f"{folder}/{self._file_name}")) or 0 for folder in folders if folder
        }


def _memory_alarm(folder: str) -> select.poll | None:
    """It is ready once this group of version 1 has run out of memory. Any user may ask for that."""
    with suppress(AttributeError, OSError), open(f"{folder}/memory.oom_control", "rb") as control:
        event = libc().eventfd(0, os.O_CLOEXEC)  # os.eventfd needs Python 3.10
        with open(f"{folder}/cgroup.event_control", "wb", buffering=0) as requests:
            requests.write(f"{event} {control.fileno()}".encode())
        alarm = select.poll()
        alarm.register(event, select.POLLIN)
        return alarm
    return None
