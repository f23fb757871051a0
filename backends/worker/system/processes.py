"""Finding, measuring and ending the processes of a job."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, Callable, Collection, Iterable, NamedTuple

#: Set for every job. It tells whose a process is once it has left both its parent and its process group.
MARK = "_DAGMAN_LAUNCH"

LINUX = sys.platform.startswith("linux")
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_KIB = os.sysconf("SC_PAGE_SIZE") // 1024
_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    age: float
    memory_kib: int
    cpu_seconds: float


def table() -> list[Process]:
    """Every process that has not yet exited."""
    if not LINUX:
        return table_from_ps()
    uptime = float(read_proc("uptime").split()[0])
    processes = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _status(name)
        if fields:
            parent, group, session = map(int, fields[1:4])
            age, cpu = uptime - int(fields[19]) / _TICKS, sum(map(int, fields[11:15])) / _TICKS
            processes.append(
                Process(int(name), parent, group, session, age, int(fields[21]) * _PAGE_KIB, cpu)
            )
    return processes


def table_from_ps() -> list[Process]:
    processes = []
    for row in _ps("-A", "-o", "pid=,ppid=,pgid=,etime=,rss=,time=,state=").splitlines():
        pid, parent, group, age, memory, cpu, state = row.split()
        with suppress(OSError):
            if not state.startswith("Z"):
                ids = int(pid), int(parent), int(group), os.getsid(int(pid))
                processes.append(Process(*ids, _seconds(age), int(memory), _seconds(cpu)))
    return processes


def identity(pid: int) -> str | None:
    """What tells a live process from any other that had or will have its id."""
    if LINUX:
        fields = _status(str(pid))
        return f"{boot_id()} {fields[19].decode()}" if fields else None
    state, _, started = _ps("-o", "state=,lstart=", "-p", str(pid)).strip().partition(" ")
    return started.strip() if state and not state.startswith("Z") else None


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger. Only Linux tells."""
    return _status(str(pid))[:1] in ([b"T"], [b"t"])


def boot_id() -> str:
    if LINUX:
        return read_proc("sys/kernel/random/boot_id").decode().strip()
    return identity(1) or ""


def pid_space() -> str:
    """Among which processes of this host our ids count. A container has its own."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def mark_of(pid: int) -> str | None:
    return _variable_of(pid, MARK)


def _variable_of(pid: int, name: str) -> str | None:
    _, found, rest = (b"\0" + read_proc(f"{pid}/environ")).partition(f"\0{name}=".encode())
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def enclosing_mark() -> str:
    """That of the job which this process is a part of, even if its variables were cleared on the way."""
    return nearest_variable(MARK)


def nearest_variable(name: str) -> str:
    """Of this process, or else of the nearest ancestor that has it."""
    value, pid = os.environ.get(name), os.getppid()
    while not value and pid > 1 and (fields := _status(str(pid))):
        value, pid = _variable_of(pid, name), int(fields[1])
    return value or ""


def shared_out_memory_kib(process: Process) -> int:
    """Its memory with shared pages counted in part, so that forked workers add up to what they really use."""
    _, found, rest = read_proc(f"{process.pid}/smaps_rollup").partition(b"\nPss:")
    return int(rest.split()[0]) if found else process.memory_kib


class Families:
    """A table of processes, arranged for walking down from some of them."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._by_parent: dict[int, list[Process]] = {}
        self._by_group: dict[int, list[Process]] = {}
        self._by_pid: dict[int, Process] = {}
        for process in processes:
            self._by_parent.setdefault(process.parent, []).append(process)
            self._by_group.setdefault(process.group, []).append(process)
            self._by_pid[process.pid] = process

    def of(self, pids: Iterable[int]) -> list[Process]:
        """These processes, the groups that they lead or led, and all their descendants."""
        found: dict[int, Process] = {}
        ahead = list(pids)
        seen = set(ahead)
        while ahead:
            pid = ahead.pop()
            if pid in self._by_pid:
                found[pid] = self._by_pid[pid]
            kin = {process.pid for process in self._by_parent.get(pid, []) + self._by_group.get(pid, [])}
            ahead += kin - seen
            seen |= kin
        return list(found.values())


def send(pid: int, number: int) -> bool:
    """Signal a process, or with a negative id a group. False if there is no such of ours, which signal 0 asks."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
        return True
    return False


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


def kill_families(roots: Callable[[list[Process]], Collection[int]], timeout: float) -> None:
    """Kill the families of the processes that `roots` picks, and whatever they fork meanwhile. Wait up to
    `timeout` seconds for them to be gone."""
    deadline = time.monotonic() + timeout
    killed: set[int] = set()
    while True:
        processes = table()
        alive = {process.pid for process in Families(processes).of(roots(processes))} - {os.getpid()}
        if alive <= killed:
            if not alive or time.monotonic() >= deadline:
                return
            time.sleep(0.01)
        for pid in alive - killed:
            send(pid, signal.SIGKILL)
        killed |= alive


def children_of(pid: int) -> list[int]:
    """On Linux, those of all its threads."""
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, read_proc(f"{pid}/task/{thread}/children").split())
    return children


def kill_trees(roots: Iterable[int]) -> None:
    """On Linux, kill these processes and their descendants, at a cost that others on the host do not add to."""
    found = list(roots)
    for pid in found:
        send(pid, signal.SIGSTOP)  # so that it neither forks nor lets go of its children
        found += children_of(pid)
    for pid in found:
        send(pid, signal.SIGKILL)


class Orphans:
    """On Linux, makes this process the parent of whatever its descendants abandon, and lists those."""

    def __init__(self) -> None:
        self._children: int | None = None
        self._marks: dict[int, str | None] = {}  # kept, since a thousand jobs may each ask about them all
        with suppress(OSError):  # some kernels lack the list
            if hasattr(libc(), "prctl") and libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0:
                self._children = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)

    @property
    def is_subreaper(self) -> bool:
        return self._children is not None

    def of(self, group: int, mark: str, own: Collection[int]) -> list[int] | None:
        """Those that a job left, given the children that this process started itself. None if it is certain
        that nothing of the job remains."""
        if self._children is None:
            return []
        listed = part = os.pread(self._children, 1 << 16, 0)
        while len(part) > 2048:  # the kernel gives about a page at a time
            part = os.pread(self._children, 1 << 16, len(listed))
            listed += part
        if listed.count(b" ") == len(own):
            self._marks = {}
            return None
        strangers = (pid for pid in map(int, listed.split()) if pid not in own)
        self._marks = {pid: self._marks.get(pid) or mark_of(pid) for pid in strangers}
        ours = (pid for pid, found in self._marks.items() if found == mark or group_of(pid) == group)
        return [pid for pid in ours if _status(str(pid))]


@lru_cache(maxsize=None)
def libc() -> Any:
    with suppress(ImportError, OSError):  # a host's own Python may be built without ctypes
        import ctypes

        return ctypes.CDLL(None, use_errno=True)
    return None


def read_proc(name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""


def read_text(path: str) -> str:
    """One of the system's own files, or nothing if this system lacks it."""
    with suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
        return file.read()
    return ""


def _status(pid: str) -> list[bytes]:
    """The fields of /proc/PID/stat after the name, or none if it has exited."""
    fields = read_proc(f"{pid}/stat").rpartition(b")")[2].split()
    exited = not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)  # a zombie may still have threads
    return [] if exited else fields


def _ps(*options: str) -> str:
    import subprocess

    environment = {"PATH": "/bin:/usr/bin", "LC_ALL": "C", "TZ": "UTC"}
    return subprocess.run(["ps", *options], capture_output=True, text=True, env=environment).stdout


def _seconds(text: str) -> float:
    """The value of [[days-]hours:]minutes:seconds."""
    parts = reversed(text.replace("-", ":").split(":"))
    return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400)))
