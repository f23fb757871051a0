"""Running one task, as a batch script does, with its start and its result left in files."""

from __future__ import annotations

import errno
import json
import os
import sys
import time
from contextlib import suppress

from .execution import Execution
from .machine import find_gpus
from .program import SHORTAGES
from .runner import Runner
from .task import VERSION, Config, Report, Shape, Task

_RETRY_SECONDS = 2.0


def task_text(config: Config, task: Task) -> str:
    """One line, for the file that `main` reads."""
    return json.dumps([VERSION, config, task]) + "\n"


def read_reports(folder: str, tag: str) -> list[Report]:
    """Nothing, the start, or the start and the last report. Those of a later version raise ValueError."""
    reports = []
    for kind in ("result", "start"):  # in this order, a result never comes without its start
        with suppress(FileNotFoundError), open(_record_path(folder, tag, kind), encoding="ascii") as file:
            text = file.read()
            if text:
                reports.append(_checked(json.loads(text))[0])
    return reports[::-1]


def read_latest(folder: str, tag: str, kind: str) -> Report | None:
    """The latest report of a kind that is not a last one. `started` tells that the program itself began."""
    with suppress(OSError, ValueError), open(_record_path(folder, tag, kind), encoding="ascii") as file:
        report: Report = _checked(json.load(file))[0]
        return report
    return None


def claim(folder: str, tag: str, report: Report) -> bool:
    """Write the task's start record, unless there is one. A manager may do this to make sure that a task
    which it cannot find never runs."""
    path = _record_path(folder, tag, "start")
    draft = _draft(path, report)
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # a file system without hard links
            try:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            except FileExistsError:
                return False
            os.replace(draft, path)
            return True
        if error.errno != errno.EEXIST:
            raise
        return os.stat(draft).st_nlink == 2  # over NFS, a link that was made can be reported as failed
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    return True


class Single(Runner):
    def __init__(self, config: Config, task: Task, folder: str) -> None:
        super().__init__(f"dagman-{os.urandom(6).hex()}", config)
        self._folder = folder
        self._result: Report | None = None
        offered = (find_gpus() if config.gpus is None else config.gpus) if task.shape.gpus else []
        self._execution = Execution(self, task, offered[: task.shape.gpus])

    def run(self, task_file: str) -> None:
        tag = self._execution.task.tag
        if not claim(
            self._folder, tag, ["started", time.time(), tag, self.host, os.environ.get("SLURM_JOB_ID", "")]
        ):
            sys.exit(f"dagman: {tag} has been started before, and is not run again")
        # A manager that has given the task up removes its file first, and its own claim after that.
        with open(task_file, "rb"):
            pass
        self._execution.start()
        while not self._result:
            self.loop.turn()
        self._write_result(_record_path(self._folder, tag, "result"), self._result)
        self.clean_up()

    def _write_result(self, path: str, result: Report) -> None:
        while True:
            try:
                os.replace(_draft(path, result), path)
                return
            except OSError as error:
                if error.errno not in SHORTAGES:
                    raise
                time.sleep(_RETRY_SECONDS)

    def report(self, report: Report) -> None:
        path = _record_path(self._folder, report[2], report[0])
        with suppress(OSError):
            os.replace(_draft(path, report), path)

    def concluded(self, execution: Execution, report: Report) -> None:
        self._result = report

    def terminate(self) -> None:
        if not self._result:
            self._execution.stop(("evicted", "the batch system told it to end"))


def main(task_file: str, folder: str) -> None:
    with open(task_file, encoding="ascii") as file:
        config, (shape, *rest) = _checked(json.load(file))
    os.makedirs(folder, exist_ok=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    task = Task(Shape(*shape), *rest)
    # With these the job can call srun. That it is part of an array is none of its business.
    for name, value in os.environ.items():
        if name.startswith("SLURM_") and not name.startswith("SLURM_ARRAY_"):
            task.shape.environment.setdefault(name, value)
    Single(Config(*config), task, os.path.abspath(folder)).run(task_file)


def _checked(stored: Report) -> Report:
    if stored[0] > VERSION:
        raise ValueError("it was written by a newer version of dagman")
    return stored[1:]


def _record_path(folder: str, tag: str, kind: str) -> str:
    return os.path.join(folder, f"{tag}.{kind}")


def _draft(path: str, report: Report) -> str:
    draft = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with open(draft, "x", encoding="ascii") as file:
            json.dump([VERSION, report], file)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise
    return draft
