"""The pool that an allocation's batch script runs. It ends by itself, with or without a manager."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from ..files.scratch import end_of_file
from ..job.execution import Execution
from ..job.runner import Verdict
from ..pool.task_pool import TaskPool
from ..protocol import OUTPUT_TRANSFER, Config, Task, line, report_line
from ..reports import EndedReport, LastReport, Report, StartedReport, StoppedReport, UnknownReport
from ..system import disks, processes
from ..system.loop import Timer, close_descriptors
from ..system.machine import usable_memory_mib
from . import allocation_files as files
from .exit_order import ExitOrder
from .node import BatchNode, EndCause
from .packed_variables import LEAST_SHARE_MIB, PackedVariables
from .single import folders_read_by, folders_written_by, was_removed

_LOG = "/proc/self/fd/2"
_LONGEST_PAUSE_SECONDS = 1.0  # between two looks at the orders
_BATCH_SECONDS = 0.1  # for which reports gather while no slot waits for the manager
_WRITE_SHARE = 0.25  # of the time, at most, goes into syncing and writing
_RETRY_SECONDS = 1.0
_LAST_TRIES = 30
_MEMORY_SECONDS = 0.2
_MEMORY_SHARE = 0.02  # of a core, at most, goes into measuring memory
_CROWDED = 0.8  # of the allocation's memory
# A batch system signals a job's processes one by one, so a task can die, or lose a child, before we are told.
_LATE_SIGNAL_SECONDS = 0.25
_WARNED_SECONDS = 5.0
_PAUSE_SECONDS = 2.0  # for which tasks stand still after a CONT, in case TERM follows
_REPORT_SECONDS = 2.0  # for a fork server to tell of an exit
_KILLED = {code for number in (signal.SIGTERM, signal.SIGKILL) for code in (-number, 128 + number)}


class AllocationTerms(NamedTuple):
    seconds: float  # after which no process of it may be left
    idle_seconds: float
    shortest_pause: float  # between two looks at the orders, and between two writes


class AllocationPool(TaskPool):
    def __init__(self, name: str, node: BatchNode, stem: str, config: Config, terms: AllocationTerms) -> None:
        super().__init__(name, config)
        self._resize([])
        self._node, self._stem, self._terms = node, stem, terms
        self._why_ending = files.IDLE
        self._deadline = time.monotonic() + terms.seconds
        self._busy_at = self._active_at = time.monotonic()
        self._orders_read = 0
        self._last_order = (-1, -1)
        self._look: Timer | None = None
        self._unwritten: list[Report] = []
        self._unsynced_folders: set[str] = set()
        self._write: Timer | None = None
        self._written_at = self._write_seconds = 0.0
        self._evictions: dict[str, Timer] = {}  # of the tasks that have a grace period of their own
        self._memory_limit_kib = 1024 * min(
            usable_memory_mib(), config.memory_mib or node.granted_mib(config.cpus) or 1 << 40
        )
        self._variables = PackedVariables(node, config.cpus, self.discard)
        self._next_id = 0
        self._exit_order = ExitOrder(_LOG)
        self._early_exits: set[str] | None = None
        self._is_terminated = False
        self._continued_at = -_WARNED_SECONDS
        self._is_paused = False
        self._log_bytes = 0  # that were found to tell of no kill
        self._pid = os.getpid()  # its helper processes inherit its signal handlers
        for number in (*node.end_signals, signal.SIGCONT):
            signal.signal(number, self._note_signal)
        self._has_tripped = False
        signal.signal(signal.SIGIO, self._note_trip)

    def serve(self) -> None:
        grace = min(self.config.kill_grace, self._terms.seconds / 4)
        ends_at = time.time() + self._terms.seconds - grace
        opened = "opened", time.time(), files.VERSION, self.host, self._node.job_id, ends_at
        files.append(self._stem + files.REPORTS, line(opened))
        self.loop.after(self._terms.seconds - grace, lambda: self._end(files.EXPIRED))
        self.loop.after(_MEMORY_SECONDS, self._guard_memory)
        self._look_soon(0)
        while self.has_tasks or not self._ending:
            self.loop.turn()
            if self._is_paused and (self._ending or time.monotonic() > self._continued_at + _PAUSE_SECONDS):
                self._is_paused = False
                self._signal_tasks(signal.SIGCONT)
            if self._has_tripped:
                self._has_tripped = False
                callers = list(filter(self._variables.has_called_system, self._running))
                self._interrupt(callers, "evicted", files.CALLED_SYSTEM)
            if not self._is_paused:
                self._start_tasks()
            self._write_soon()
            self.check_scratches()
        for _ in range(_LAST_TRIES):
            if self._write_reports(line(("closed", time.time(), self._why_ending))):
                break
            time.sleep(_RETRY_SECONDS)
        self.clean_up()

    # Ending

    def _note_signal(self, number: int, _: object) -> None:
        if number == signal.SIGCONT:
            # Slurm sends CONT to all processes, and a moment later TERM. A task that ended in between could not be
            # told from one that TERM had reached first, and would run again. So none gets any further.
            self._continued_at = time.monotonic()
            if os.getpid() == self._pid and not (self._is_terminated or self._ending):
                self._is_paused = True
                self._signal_tasks(signal.SIGSTOP)
        else:
            self._is_terminated = True
            if number != signal.SIGTERM:
                os.kill(os.getpid(), signal.SIGTERM)  # at which the loop calls `terminate`

    def _note_trip(self, *_: object) -> None:
        self._has_tripped = True

    def _signal_tasks(self, number: int) -> None:
        for execution in self._running.values():
            if execution.pid:
                processes.send(-execution.pid, number)

    def terminate(self) -> None:
        self._is_terminated = True
        self._end(files.TERMINATED)

    def _end(self, why: str) -> None:
        if not self._ending:
            self._ending, self._why_ending = True, why
            self._interrupt(list(self._packer.waiting), "unsent", "")
            self._evict(list(self._running), why)

    def _evict(self, tags: list[str], why: str) -> None:
        self.loop.reap()  # a job that is already over keeps its result
        unreported = [tag for tag in tags if self._has_exited_early(tag)]
        self._interrupt([tag for tag in tags if tag not in unreported], "evicted", why)
        self.loop.after(_REPORT_SECONDS, lambda: self._interrupt(unreported, "evicted", why))

    def verdict_at_exit(self, execution: Execution, code: int) -> Verdict | None:
        tag = execution.task.tag
        is_cut_short = self._is_being_ended(code) and (code in _KILLED or not self._has_exited_early(tag))
        self._exit_order.forget(tag)
        if self._early_exits:
            self._early_exits.discard(tag)  # its program may run again, after a checkpoint
        if is_cut_short:
            return "evicted", files.TERMINATED
        if self._variables.has_called_system(tag):
            return "evicted", files.CALLED_SYSTEM
        if self._variables.has_missed_its_id(tag, execution.stderr()):
            return "evicted", files.MISSED_ITS_ID
        return None

    def _has_exited_early(self, tag: str) -> bool:
        """Whether its program is known to have been over before the batch system signalled anything."""
        if self._early_exits is None and self._is_terminated:
            early = self._exit_order.before_log_grew()
            is_announced = self._logged_cause() not in (EndCause.NONE, EndCause.OUT_OF_MEMORY)
            self._early_exits = early if is_announced else set()
        return tag in (self._early_exits or ())

    def _is_being_ended(self, code: int) -> bool:
        """Asked as a program has exited with this code."""
        is_suspect = code in _KILLED or time.monotonic() < self._continued_at + _WARNED_SECONDS
        if is_suspect and not self._is_terminated:
            time.sleep(_LATE_SIGNAL_SECONDS)
        if not self._is_terminated and self._is_kill_logged():
            self._is_terminated = True
            self.loop.after(0, self.terminate)  # in case the signal never reaches this process
        return self._is_terminated

    def _is_kill_logged(self) -> bool:
        """These two can come with no CONT before them. Slurm logs them before it signals the first process."""
        with suppress(OSError):
            if (size := os.fstat(2).st_size) != self._log_bytes:
                if self._logged_cause() in (EndCause.CANCELLED, EndCause.OUT_OF_MEMORY):
                    return True
                self._log_bytes = size
        return False

    def _logged_cause(self) -> EndCause:
        return self._node.cause_in(end_of_file(_LOG).decode(errors="replace"))

    # Tasks

    def _start(self, task: Task) -> None:
        shape = task.shape
        self._variables.add_common(shape)
        if (shape.kill_grace_seconds or 0) > self.config.kill_grace:
            seconds = self._deadline - (shape.kill_grace_seconds or 0) - time.monotonic()
            self._evictions[task.tag] = self.loop.after(
                seconds, lambda: self._evict([task.tag], files.EXPIRED)
            )
        super()._start(task)

    def own_variables(self, task: Task) -> dict[str, str]:
        return self._variables.own(task)

    def concluded(self, execution: Execution, report: LastReport) -> None:
        if eviction := self._evictions.pop(report.tag, None):
            eviction.cancel()
        self._exit_order.forget(report.tag)
        self._variables.forget(report.tag)
        if isinstance(report, EndedReport):
            self._unsynced_folders.update(folders_written_by(execution.task))
        self._busy_at = time.monotonic()
        super().concluded(execution, report)

    def _guard_memory(self) -> None:
        """While memory is short, evict the task that is furthest over its share, before the kernel picks a victim."""
        began = time.process_time()
        with suppress(OSError):  # out of descriptors: the next sample will do
            if running := [execution for execution in self._running.values() if execution.pid]:
                self._evict_largest(running, processes.Families(processes.table()))
        pause = max(_MEMORY_SECONDS, (time.process_time() - began) / _MEMORY_SHARE)
        self.loop.after(pause, self._guard_memory)

    def _evict_largest(self, running: Sequence[Execution], table: processes.Families) -> None:
        families = {execution: table.of([execution.pid]) for execution in running}
        most_kib = _CROWDED * self._memory_limit_kib
        if sum(process.memory_kib for family in families.values() for process in family) <= most_kib:
            return
        used = {each: sum(map(processes.shared_out_memory_kib, family)) for each, family in families.items()}
        largest = max(used, key=lambda execution: used[execution] - self._share_kib(execution.task))
        if sum(used.values()) > most_kib and used[largest] > self._share_kib(largest.task):
            largest.stop(("evicted", files.TOO_LARGE))
            largest.kill()  # a grace period would let it grow on

    def _share_kib(self, task: Task) -> float:
        if task.shape.memory_mib:
            return 1024 * max(task.shape.memory_mib, LEAST_SHARE_MIB)
        return self._memory_limit_kib * task.shape.cpus / self.config.cpus

    # Orders

    def _look_soon(self, seconds: float) -> None:
        if self._look and self._look.callback:
            if self._look.due <= time.monotonic() + seconds:
                return
            self._look.cancel()
        self._look = self.loop.after(seconds, self._read_orders)

    def _read_orders(self) -> None:
        has_more = False
        try:
            data, has_more = files.read_lines(self._stem + files.ORDERS, self._orders_read)
        except OSError:
            # The manager has given it up, and runs its tasks again.
            if was_removed(self._stem + files.ORDERS):
                self._end(files.TERMINATED)
        else:
            self._orders_read += len(data)
            for manager, number, messages in files.messages_in(data.decode("latin-1")):
                if (manager, number) > self._last_order:
                    self._last_order, self._active_at = (manager, number), time.monotonic()
                    for kind, body in messages:
                        self._obey(kind, body)
        now = time.monotonic()
        if self.has_tasks:
            self._busy_at = now
        elif now >= self._busy_at + self._terms.idle_seconds:
            self._end(files.IDLE)
        # Looks thin out while nothing happens, so that a long job costs the file server next to nothing.
        pause = min((now - self._active_at) / 8, _LONGEST_PAUSE_SECONDS)
        shortest = max(self._terms.shortest_pause, 0 if self._is_hungry else _BATCH_SECONDS / 2)
        self._look_soon(0 if has_more else max(pause, shortest))

    @property
    def _is_hungry(self) -> bool:
        return len(self._packer.waiting) <= self.config.cpus

    def _obey(self, kind: str, body: Any) -> None:
        if kind == "run" and not self._ending:
            tasks = self._decoder.decode(body)
            disks.refresh_folders({folder for task in tasks for folder in folders_read_by(task)})
            for own_id, task in enumerate(tasks, self._next_id):
                self._variables.ids[task.tag] = str(own_id)
                self._queue(task)
        elif kind == "ids":
            self._next_id = body
        elif kind == "adopt":  # the new manager reads the reports from their start
            self._keep_only(set(body))
            for tag in body:
                if tag not in self._running and tag not in self._packer.waiting:
                    self._tell(UnknownReport(time.time(), tag))
        elif kind == "end":
            self._end(files.IDLE)
        elif kind != "run":
            super()._obey(kind, body)

    # Reports

    def report(self, report: Report) -> None:
        if isinstance(report, StartedReport):
            self._exit_order.watch(report.tag, int(report.backend_id))
        self._unwritten.append(report)

    def _tell(self, report: Report) -> None:
        self._variables.forget(report.tag)  # of a task that never began
        self._unwritten.append(report)

    def _write_soon(self) -> None:
        if self._unwritten:
            pause = self._terms.shortest_pause if self._is_hungry else _BATCH_SECONDS
            due = self._written_at + max(pause, self._write_seconds * (1 / _WRITE_SHARE - 1))
            if not (self._write and self._write.callback and self._write.due <= due + 0.001):
                if self._write:
                    self._write.cancel()
                self._write = self.loop.after(due - time.monotonic(), self._write_reports)

    def _write_reports(self, last_line: bytes = b"") -> bool:
        """The manager takes an end as final, so the task's files reach the disk first: one sync for all."""
        began = time.monotonic()
        try:
            if self._unsynced_folders:
                disks.sync(self._unsynced_folders, local_disks=False)
        except OSError as error:
            reason = f"its files did not reach the disk of {error.filename}: {error.strerror}"
            self._unwritten = [
                StoppedReport(each.time, each.tag, OUTPUT_TRANSFER, reason, error.errno or 0)
                if isinstance(each, EndedReport)
                else each
                for each in self._unwritten
            ]
        self._unsynced_folders.clear()
        try:
            files.append(self._stem + files.REPORTS, b"".join(map(report_line, self._unwritten)) + last_line)
        except OSError as error:  # a report that is then written twice does no harm
            self._written_at = time.monotonic() + _RETRY_SECONDS
            return isinstance(error, FileNotFoundError)
        self._unwritten.clear()
        self._written_at = self._active_at = time.monotonic()
        self._write_seconds = self._written_at - began if not self._is_hungry else 0
        if self._is_hungry:
            self._look_soon(self._terms.shortest_pause)
        return True


def _start_guard(name: str) -> int:
    """Start a process that kills the pool's tasks if the pool is killed, and return the descriptor that dismisses it.
    A batch system without control groups would leave them running beside their next launch."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(reading)
        os.waitpid(child, 0)
        return writing
    try:
        os.setsid()
        if not os.fork():  # so that the pool does not take it for what a job has left behind
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.dup2(reading, 0)
            close_descriptors(1)
            if not os.read(0, 1):
                processes.kill_families(
                    lambda table: [
                        each.pid for each in table if (processes.mark_of(each.pid) or "").startswith(name)
                    ],
                    0,
                )
    finally:
        os._exit(0)


def main(node: BatchNode, stem: str, config: Sequence[Any], terms: Sequence[Any]) -> None:
    os.chdir("/")
    name = f"dagman-{os.urandom(6).hex()}"
    guard = _start_guard(name)
    try:
        pool = AllocationPool(name, node, stem, Config(*config), AllocationTerms(*terms))
    except OSError as error:
        sys.exit(f"dagman: cannot pack jobs on this node, which needs a file lease in /dev/shm: {error}")
    pool.serve()
    with suppress(OSError):
        os.write(guard, b".")
