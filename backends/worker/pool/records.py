"""A pool's records: one file of JSON lines, which tells what the pool did to whoever comes after it.

    ["dagman-pool", VERSION, {...}]     who the pool is; written by the client before it starts the pool
    ["process", time, pid, identity]    the pool itself
    ["mount", time, id]                 the `disks.mount_id` of this file; on the disk before any task begins
    ["folder", time, path]              a temporary folder of its own
    ["begin", time, tag, runtime]       written before any process of that task exists
    ["helper", time, tag, pid]          a process that moves the task's files
    ["unknown", time, tag]              the answer to `adopt` for a task that never reached it
    ["synced", time, tag]               the files of that ended task are on the disk; written while it has no client
    ["closed", time]                    it ended in good order, with all files on the disk

and every report of a start, a suspension or an end. Lines are only added, until most of them concern tasks that the
manager has told the pool to forget: then the rest is written to a new file that takes this one's place.

Colleagues who share the run read this file. A reason or a tail of stderr may hold a secret, so a report that has
one stands here without it, and whole in a second file that only the pool's user can read. What a task has said
through Chirp stands only there, as one report from before its end.
"""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from ..protocol import refuse_newer, report_line
from ..reports import (
    LAST,
    ChirpedReport,
    EndedReport,
    LastReport,
    StartedReport,
    StoppedReport,
    SuspendedReport,
    from_message,
)
from ..system import disks

FORMAT = "dagman-pool"
SUFFIX = ".jsonl"
_REWRITE_BYTES = 1 << 20
_WITH_TEXTS = (b'["ended"', b'["stopped"', b'["chirped"')
_NOT_KEPT = "its cause is known only to the user who ran it"


def inbox_of(path: str) -> str:
    """The file that takes messages from a client which cannot reach the pool's socket."""
    return path[: -len(SUFFIX)] + ".inbox"


def log_of(path: str) -> str:
    return path[: -len(SUFFIX)] + ".log"


def private_of(path: str) -> str:
    return path[: -len(SUFFIX)] + ".private"


def paths_in(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [os.path.join(folder, name) for name in sorted(names) if name.endswith(SUFFIX)]


def remove(path: str) -> None:
    for name in (inbox_of(path), log_of(path), private_of(path), f"{path}.new", path):
        with suppress(OSError):
            os.unlink(name)


def without_texts(path: str, line: bytes) -> bytes:
    """The line for the records at `path`. If that leaves something out, the whole is kept privately."""
    if line.endswith(b',"",""]\n') or not line.startswith(_WITH_TEXTS):
        return line
    # On a full disk the texts still reach a manager that is there to hear them.
    with suppress(OSError), open(private_of(path), "ab", opener=partial(os.open, mode=0o600)) as file:
        file.write(line)
    report = from_message(json.loads(line))
    if isinstance(report, ChirpedReport):
        return b""
    assert isinstance(report, (EndedReport, StoppedReport))
    return report_line(report._replace(reason=report.reason and _NOT_KEPT, stderr=""))


class RecordWriter:
    """What cannot be written, on a full disk, waits here in order."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.unwritten = b""
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
        self._live = {"": os.pread(self._descriptor, 1 << 16, 0)}  # by tag; the pool's own lines have none
        self._size = len(self._live[""])
        self._rewrite_at = _REWRITE_BYTES

    def add(self, tag: str, line: bytes) -> None:
        line = without_texts(self.path, line)
        self._live[tag] = self._live.get(tag, b"") + line
        self.unwritten += line

    def forget(self, tag: str) -> None:
        self._live.pop(tag, None)

    def flush(self) -> None:
        while self.unwritten:
            written = os.write(self._descriptor, self.unwritten)
            self.unwritten = self.unwritten[written:]
            self._size += written
        if self._size > self._rewrite_at:
            self._rewrite()

    def show_life(self) -> bool:
        """Let other hosts see the records, and that the pool lives. False if the file has been removed."""
        with suppress(OSError):
            os.utime(self._descriptor)
            os.fsync(self._descriptor)
            if os.fstat(self._descriptor).st_nlink == 0:
                return False
        try:
            os.stat(self.path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def _rewrite(self) -> None:
        data = b"".join(self._live.values())
        with suppress(OSError), ExitStack() as undo:  # after an error, the old file is still right
            with disks.replacing(self.path) as file:
                file.write(data)
                descriptor = os.dup(file.fileno())
                undo.callback(os.close, descriptor)
            os.dup2(descriptor, self._descriptor, inheritable=False)
            self._size = len(data)
        self._rewrite_at = 2 * self._size + _REWRITE_BYTES


class Spawn(NamedTuple):
    """A `begin` or a `helper` record: a process of a task was about to start, or had started."""

    time: float
    runtime: str | None = None  # of its container
    helper: int = 0  # the process id of a helper


class Records:
    """A file of records as it stands."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.version = self.pid = 0
        self.identity: str | None = None
        self.mount: str | None = None  # format 1 has none
        self.synced: set[str] = set()
        self.folders: list[str] = []
        self.begun: dict[str, list[Spawn]] = {}
        self.started: dict[str, StartedReport] = {}
        self.suspended: dict[str, SuspendedReport] = {}  # the latest
        self.chirped: dict[str, ChirpedReport] = {}
        self.last: dict[str, LastReport] = {}
        self.unknown: set[str] = set()
        self.closed = False
        self.damaged = False  # then a task without a record may have begun all the same
        try:
            with open(path, "rb") as file:
                lines = file.read().split(b"\n")
        except FileNotFoundError:
            self.damaged = True
            return
        self.damaged = b"\0" in lines.pop() or not lines  # a torn last line was never acted on
        for text in lines:
            try:
                self._take(json.loads(text))
            except (ValueError, LookupError, TypeError, RecursionError):
                self.damaged = True
        with suppress(OSError), open(private_of(path), "rb") as file:
            for text in file:
                with suppress(ValueError, LookupError, TypeError):
                    whole = from_message(json.loads(text))
                    if isinstance(whole, ChirpedReport):
                        self.chirped[whole.tag] = whole
                    elif isinstance(whole, LAST) and self.last[whole.tag].time == whole.time:
                        self.last[whole.tag] = whole

    def is_unsynced(self, tag: str) -> bool:
        """Whether the task has ended, and a power cut on the pool's host could still take its files."""
        has_ended = isinstance(self.last.get(tag), EndedReport)
        return has_ended and self.mount is not None and not self.closed and tag not in self.synced

    def _take(self, record: list[Any]) -> None:
        kind, *fields = record
        if kind == FORMAT:
            self.version = fields[0]
            refuse_newer(self.version, self.path)
            self.header = {key: fields[1][key] for key in ("name", "run", "host", "boot", "socket")}
        elif kind == "process":
            _, self.pid, self.identity = fields
        elif kind == "mount":
            _, self.mount = fields
        elif kind == "synced":
            self.synced.add(fields[-1])
        elif kind == "folder":
            self.folders.append(fields[-1])
        elif kind in ("begin", "helper"):
            time, tag, detail = fields
            self.last.pop(tag, None)
            self.synced.discard(tag)
            spawn = Spawn(time, runtime=detail) if kind == "begin" else Spawn(time, helper=detail)
            self.begun.setdefault(tag, []).append(spawn)
        elif kind == "closed":
            self.closed = True
        elif isinstance(report := from_message(record), StartedReport):
            self.started[report.tag] = report
        elif isinstance(report, SuspendedReport):
            self.suspended[report.tag] = report
        elif isinstance(report, LAST):
            self.last[report.tag] = report
        elif kind == "unknown":
            self.unknown.add(report.tag)
        else:
            self.damaged = True
