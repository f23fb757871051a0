"""The files that a job needs before it starts, and whether anything that runs earlier could make them."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from dagman.engine.state.dag import DagState
from dagman.folder.layout import shown
from dagman.job import Job

_FILE_URL = re.compile(r"file://(?:localhost)?(?=/)", re.I)
_MOST_REMEMBERED = 10_000
_MOST_NODES_WALKED = 5000  # finding parents costs a pass over all the edges
_LATE_STARTS = ("deferraltime", "isnoopjob")


class FileFault(NamedTuple):
    path: str
    what: str  # such as "the program"
    fault: str  # such as "does not exist"
    hint: str
    is_read_there: bool  # it is opened where the job runs, and is not sent from here


def may_be_preceded(dag: DagState, node: int) -> bool:
    """Whether a job or a script can run before this node begins, in its DAG or in one around it."""
    if (
        dag.final == node
        or dag.provisioner not in (None, node)
        or (dag.services and node not in dag.services)
    ):
        return True
    if dag.graph.parent_counts[node] and len(dag.graph.names) > _MOST_NODES_WALKED:
        return True
    seen, stack = {node}, [node] if dag.graph.parent_counts[node] else []
    while stack:
        for vertex in dag.graph.predecessors(stack.pop()):
            if vertex < len(dag.graph.names):
                spec = dag.specs[vertex]
                if not spec.noop or spec.pre or spec.post:
                    return True
            if vertex not in seen:
                seen.add(vertex)
                stack.append(vertex)
    if not dag.parent:
        return False
    outer = dag.parent.graph.index[dag.opened.node]
    return bool(dag.parent.specs[outer].pre) or may_be_preceded(dag.parent, outer)


class NeededFiles:
    """Looks once at what many jobs share."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, bool]] = set()
        self._is_preceded = False

    def faults(self, job: Job, *, is_preceded: bool) -> Iterator[FileFault]:
        """Each is told for only one job. What runs earlier can mend any file that the user may write."""
        self._is_preceded = is_preceded
        for fault in self._faults(job):
            if not (is_preceded and _can_be_written(fault.path)):
                yield fault

    def folder_and_program(self, job: Job) -> Iterator[FileFault]:
        if self._is_new(job.folder) and not os.path.isdir(job.folder):
            hint = "Make it, or check initialdir and DIR."
            yield FileFault(job.folder, "the folder", "does not exist", hint, is_read_there=True)
        is_sent = job.transfer.sandbox and job.transfer.executable
        is_elsewhere = (job.container and not job.transfer.executable) or "my.precmd" in job.commands
        if (is_sent or not is_elsewhere) and self._is_new(job.executable):
            yield from _program_faults(job, is_sent)

    def _faults(self, job: Job) -> Iterator[FileFault]:
        if job.data or job.universe in ("grid", "vm") or _starts_later(job):
            return
        yield from self.folder_and_program(job)
        image = job.container.image if job.container else ""
        if self._is_new(image) and not os.path.exists(image):
            hint = "Check the path. An image in a registry begins with docker://."
            yield FileFault(image, "the image", "does not exist", hint, is_read_there=True)
        for name in (job.input or "", *job.transfer.inputs):
            path = _local_path(name, job.folder)
            if self._is_new(path) and not os.path.exists(path):
                hint = "Check input." if name == job.input else "Check transfer_input_files."
                if any(mark in name for mark in "*?"):
                    hint = "transfer_input_files takes no patterns. Name the files, or their folder."
                is_read_there = not job.transfer.sandbox or "://" in name
                yield FileFault(path, "the input", "does not exist", hint, is_read_there)

    def _is_new(self, path: str) -> bool:
        """What `$$()` stands for is known only once the job has a machine."""
        if (key := (path, self._is_preceded)) in self._seen or path[:1] != "/" or "$$(" in path:
            return False
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return True


def _can_be_written(path: str) -> bool:
    folder = os.path.dirname(path.rstrip("/"))
    while folder and not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK) or os.access(path, os.W_OK)


def _starts_later(job: Job) -> bool:
    """A job that waits for a time or a release may find files that come meanwhile, and a noop job needs none."""
    if not job.policy:
        return False
    names = [name.lower() for name, text in job.attributes.items() if text != "false"]
    return job.policy.starts_held or any(name in _LATE_STARTS or name.startswith("cron") for name in names)


def _local_path(name: str, folder: str) -> str:
    """Nothing for a URL of another host."""
    if "://" not in name:
        return name and os.path.join(folder, name)
    found = _FILE_URL.match(name)
    return name[found.end() :] if found else ""


def _program_faults(job: Job, is_sent: bool) -> Iterator[FileFault]:
    path = job.executable
    if os.path.isdir(path):
        yield FileFault(path, "the program", "is a folder", "Name the program inside it.", not is_sent)
    elif not os.path.exists(path):
        import shutil

        hint = "Check executable. A relative name starts from the node's folder."
        if on_path := shutil.which(os.path.basename(path)):
            hint = f"Programs are not looked up on PATH. Did you mean {shown(on_path)}?"
        yield FileFault(path, "the program", "does not exist", hint, not is_sent)
    elif os.path.isfile(path) and (line := _first_line(path)).startswith(b"#!"):
        interpreter, *words = os.fsdecode(line[2:]).split() or [""]
        ends_in_a_name = not words or interpreter.endswith("/env")
        if line.endswith(b"\r\n") and ends_in_a_name and (is_sent or os.access(path, os.X_OK)):
            hint = "Save it with Unix line ends, as dos2unix does."
            yield FileFault(path, "the program", "has Windows line ends", hint, is_read_there=False)
        elif interpreter[:1] == "/" and not job.container and not os.path.exists(interpreter):
            hint = f"Mend the #! line of {shown(path)}."
            yield FileFault(interpreter, "the interpreter", "does not exist", hint, is_read_there=True)


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(512)
    except OSError:  # a program need not be readable
        return b""
