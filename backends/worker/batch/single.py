"""Running one task, as a batch job's script does, with its start and its result left in files."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple, Sequence

from ..files.scratch import Tail, end_of_file
from ..files.transfer import Sandbox
from ..job.execution import Execution
from ..job.runner import Runner
from ..protocol import (
    CANNOT_START,
    MEMORY_SUBCODE,
    OUT_OF_RESOURCES,
    OUTPUT_TRANSFER,
    SHORTAGES,
    VERSION,
    Config,
    Hold,
    NewerRecords,
    Shape,
    Task,
    refuse_newer,
)
from ..reports import (
    ChirpedReport,
    EndedReport,
    LastReport,
    Report,
    StartedReport,
    StoppedReport,
    from_message,
    to_message,
)
from ..system import disks
from ..system.disks import refresh_folders
from ..system.machine import scratch_base
from .node import BatchNode, CgroupMemoryKills, EndCause, Evidence, NodeConventions
from .steps import StepKillSearch, WatchedTail

MEMORY_KILL = "one of its processes was killed for using too much memory"

_RETRY_SECONDS = 2.0
_MEMORY_CHECK_SECONDS = 5.0
_CANCEL_CHECK_SECONDS = 10.0
# Processes may be signalled one by one, so a script can lose its child and exit 0 before we are told.
_LATE_SIGNAL_SECONDS = 0.1
_TOLD_TO_END = ("evicted", "the batch system told it to end")
_PRIVATE = 0o600  # a report can quote the job's stderr


class AllocationTask(NamedTuple):
    """In place of a task: a call of `main(node, *arguments)` in this module of the worker."""

    module: str
    tag: str
    arguments: Sequence[Any]


def task_text(
    config: Config, task: Task | AllocationTask, conventions: NodeConventions | None = None, own_id: int = 0
) -> str:
    """One line, for the file that `main` reads. `own_id` is for a job whose batch job has none of its own."""
    return json.dumps([VERSION, config, task, conventions or (), *([own_id] if own_id else [])]) + "\n"


def read_reports(folder: str, tag: str) -> list[Report]:
    """Nothing, the start, or the start and the last report. A record that a crash has torn counts as none,
    and those of a later version raise NewerRecords."""
    # In this order, a result never comes without its start.
    result, start = (_read(_record_path(folder, tag, kind)) for kind in ("result", "start"))
    reports = [from_message(stored[0]) for stored in (start, result) if stored]
    return [StartedReport(reports[0].time, tag), *reports] if result and not start else reports


def read_evidence(folder: str, tag: str) -> Evidence:
    result = _read(_record_path(folder, tag, "result"))
    return Evidence(*result[1]) if len(result) > 1 else Evidence()


def read_latest(folder: str, tag: str, kind: str) -> Report | None:
    """The latest report of a kind that is not a last one. `started` tells that the program itself began."""
    with suppress(OSError, NewerRecords):
        stored = _read(_record_path(folder, tag, kind))
        return from_message(stored[0]) if stored else None
    return None


def claim(folder: str, tag: str, report: Report) -> bool:
    """Write the task's start record, unless there is one. Only one caller can win, on NFS too. A manager may do
    this to make sure that a task never runs."""
    path = _record_path(folder, tag, "start")
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE)
    except FileExistsError:
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(json.dumps([VERSION, to_message(report)]).encode())
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        raise
    return True


class Single(Runner):
    def __init__(self, config: Config, task: Task, node: BatchNode, folder: str, log: str) -> None:
        super().__init__(f"dagman-{os.urandom(6).hex()}", config)
        self._folder = folder
        self._log = log
        self._node = node
        self._result: LastReport | None = None
        self._chirped: ChirpedReport | None = None
        self._memory_kills = CgroupMemoryKills(node.pattern(node.conventions.control_group))
        self._step_kills = StepKillSearch(node)
        self._evidence = Evidence()
        self._signals: set[int] = set()
        for number in (*node.end_signals, signal.SIGCONT):
            signal.signal(number, self._note_signal)
        self.gpu_variables = node.gpu_variables
        if node.has_other_nodes:  # where its steps would find no scratch folder
            self.temporary_folder = scratch_base(None)
        cards = node.host_gpus() if task.shape.image else node.visible_gpus()
        self._execution = Execution(self, task, cards)

    def run(self, task_file: str) -> None:
        task, node = self._execution.task, self._node
        _begin(self._folder, task.tag, node, task_file)
        if (given := len(node.visible_gpus())) < task.shape.gpus:
            reason = (
                f"{node.conventions.system} gave it {given} of the {task.shape.gpus} GPUs that it asked for on "
                f"{self.host}, so it was not started. Check its options, or ask the cluster's administrators."
            )
            self._execution.stop(Hold(CANNOT_START, reason))
        else:
            refresh_folders(folders_read_by(task))
            self._execution.start()
            self._watch_memory()
            self.loop.after(_CANCEL_CHECK_SECONDS, lambda: self._watch_for_cancel(task_file))
        while not self._result:
            self.loop.turn()
        self._write_result(self._with_files_on_disk(self._result))
        self.clean_up()

    def _note_signal(self, number: int, _: object) -> None:
        self._signals.add(number)
        if number not in (signal.SIGTERM, signal.SIGCONT):
            with suppress(OSError):
                lines = [*self._node.lines_in_node_log(), f"dagman: got {signal.Signals(number).name}", ""]
                os.write(2, "\n".join(lines).encode())
            os.kill(os.getpid(), signal.SIGTERM)  # at which the loop ends the job

    def verdict_at_exit(self, execution: Execution, code: int) -> Hold | tuple[str, str] | None:
        time.sleep(_LATE_SIGNAL_SECONDS)
        log = end_of_file(self._log).decode(errors="replace")
        cause = self._node.cause_in(log)
        kills = self._memory_kills.since_start()
        if (
            cause is EndCause.OUT_OF_MEMORY
            or (kills and self._memory_kills.is_own)
            or self._has_lost_a_step()
        ):
            return _memory_hold()
        if cause is not EndCause.NONE or signal.SIGTERM in self._signals:
            return _TOLD_TO_END
        # CONT may reach all of a job's steps before TERM reaches any.
        has_signs = bool(kills) or signal.SIGCONT in self._signals or "error: " in log
        self._evidence = Evidence(
            counts_memory_kills=self._memory_kills.is_own,
            has_doubts=has_signs or self._node.has_other_nodes,
            log_was_clean=True,
        )
        return None

    def report(self, report: Report) -> None:
        if isinstance(report, ChirpedReport):
            report = self._chirped = report.after(self._chirped)
        message = to_message(report)
        with suppress(OSError):
            _replace(_record_path(self._folder, report.tag, kind=message[0]), [message], durable=False)

    def concluded(self, execution: Execution, report: LastReport) -> None:
        self._result = report

    def terminate(self) -> None:
        if not self._result:
            self._execution.stop(_TOLD_TO_END)

    def lend_tail(self) -> Tail:
        return WatchedTail(self.loop, self._step_kills)

    def _has_lost_a_step(self) -> bool:
        execution = self._execution
        task, tail = execution.task, execution.tail
        paths: Sequence[str | None] = task.output, task.error
        if task.shape.sandbox and execution.scratch:
            paths = Sandbox(task, execution.scratch.path, self.config.python).streams()[1:]
        if isinstance(tail, WatchedTail) and tail.peek() and tail.has_report:
            return True
        return self._step_kills.is_in_files(set(filter(None, paths)))

    def _watch_for_cancel(self, task_file: str) -> None:
        """The manager's note reaches the job even while its cancel command does not. And a job that the queue
        has failed to show must not run on beside its successor."""
        note = _record_path(self._folder, self._execution.task.tag, "cancel")
        if os.path.exists(note) or was_removed(task_file):
            self.terminate()
        else:
            self.loop.after(_CANCEL_CHECK_SECONDS, lambda: self._watch_for_cancel(task_file))

    def _watch_memory(self) -> None:
        """A program that has lost a child may wait for it for ever."""
        if self._memory_kills.is_own and not self._result:
            if self._memory_kills.since_start():
                self._execution.stop(_memory_hold())
            else:
                self.loop.after(_MEMORY_CHECK_SECONDS, self._watch_memory)

    def _with_files_on_disk(self, result: LastReport) -> LastReport:
        task = self._execution.task
        if isinstance(result, EndedReport):
            try:
                disks.sync([self._folder, *folders_written_by(task)], local_disks=False)
            except OSError as error:
                reason = f"its files did not reach the disk of {error.filename}: {error.strerror}"
                return StoppedReport(time.time(), task.tag, OUTPUT_TRANSFER, reason, error.errno or 0)
        return result

    def _write_result(self, result: LastReport) -> None:
        path = _record_path(self._folder, result.tag, "result")
        while True:
            try:
                _replace(path, [to_message(result), self._evidence], durable=True)
                return
            except OSError as error:
                if error.errno not in SHORTAGES:
                    raise
                time.sleep(_RETRY_SECONDS)


def main(task_file: str, folder: str) -> None:
    with open(task_file, encoding="ascii") as file:
        version, config, (subject, *rest), conventions, *own_id = json.load(file)
    refuse_newer(version, task_file)
    os.makedirs(folder, exist_ok=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    node = BatchNode(NodeConventions(*conventions))
    if isinstance(subject, str):
        _run_allocation(AllocationTask(subject, *rest), node, folder, task_file)
        return
    task = Task(Shape(*subject), *rest)
    variables = node.variables_for_program()
    if own_id and not node.has_other_nodes:  # which it reaches only by the real id
        names = variables.keys() & {node.conventions.id_variable, *node.conventions.id_aliases}
        variables.update(dict.fromkeys(names, str(*own_id)))
    for name, value in variables.items():
        task.shape.environment.setdefault(name, value)
    task_file = os.path.abspath(task_file)
    log = os.path.splitext(task_file)[0] + ".log"
    Single(Config(*config), task, node, os.path.abspath(folder), log).run(task_file)


def _run_allocation(task: AllocationTask, node: BatchNode, folder: str, task_file: str) -> None:
    """Its pool has told of each task, so its result hides no kill."""
    _replace(
        _record_path(folder, task.tag, "started"),
        [to_message(_begin(folder, task.tag, node, task_file))],
        False,
    )
    importlib.import_module(f"..{task.module}", __package__).main(node, *task.arguments)
    result = [
        to_message(EndedReport(time.time(), task.tag, 0)),
        Evidence(counts_memory_kills=True, log_was_clean=True),
    ]
    _replace(_record_path(folder, task.tag, "result"), result, True)


def _begin(folder: str, tag: str, node: BatchNode, task_file: str) -> StartedReport:
    """Win the start record, or exit."""
    started = StartedReport(time.time(), tag, os.uname().nodename, node.job_id)
    if not claim(folder, tag, started):
        sys.exit(f"dagman: {tag} has been started before, and is not run again")
    disks.sync_name(_record_path(folder, tag, "start"))
    # A manager that has given the task up removes its file first, and its own claim after that.
    with open(task_file, "rb"):
        return started


def folders_read_by(task: Task) -> set[str]:
    shape = task.shape
    paths = [shape.executable, task.input, *shape.inputs, *task.arguments]
    return {shape.folder, *(os.path.dirname(os.path.join(shape.folder, path)) for path in paths if path)}


def folders_written_by(task: Task) -> set[str]:
    shape = task.shape
    paths = [task.output, task.error, *(target for _, target in shape.remaps)]
    return {shape.folder, *(os.path.dirname(os.path.join(shape.folder, path)) for path in paths if path)}


def was_removed(path: str) -> bool:
    """And is not merely out of reach, with its file system."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        return not os.path.exists(path) and name not in os.listdir(folder)
    return False


def _memory_hold() -> Hold:
    return Hold(OUT_OF_RESOURCES, MEMORY_KILL, MEMORY_SUBCODE)


def _record_path(folder: str, tag: str, kind: str) -> str:
    return os.path.join(folder, f"{tag}.{kind}")


def _read(path: str) -> list[Any]:
    """What follows the version. Nothing if there is no such record, or if it is not whole."""
    try:
        with open(path, "rb") as file:
            stored: list[Any] = json.loads(file.read())
    except (FileNotFoundError, ValueError):
        return []
    refuse_newer(stored[0], path)
    return stored[1:]


def _replace(path: str, fields: Sequence[object], durable: bool) -> None:
    with disks.replacing(path, durable=durable, mode=_PRIVATE) as file:
        file.write(json.dumps([VERSION, *fields]).encode())
