"""Tasks, and how they and all other messages travel: one JSON list to a line."""

from __future__ import annotations

import errno
import json
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from .reports import EndedReport, Report, StartedReport, to_message

VERSION = 2  # of the messages and of the records

# HTCondor's values of HoldReasonCode.
CANNOT_START = 6
CANNOT_OPEN_OUTPUT = 7
CANNOT_OPEN_INPUT = 8
OUTPUT_TRANSFER = 12
INPUT_TRANSFER = 13
BAD_FOLDER = 14
OUT_OF_RESOURCES = 34
BAD_CONTAINER = 35
PRE_CMD = 43
POST_CMD = 44
JOB_DURATION = 46
EXECUTE_DURATION = 47
MEMORY_SUBCODE = 102
SERVER_IS_AWAY = errno.EHOSTDOWN  # the subcode for a checkpoint that a later try may save
DISK_SUBCODE = 104

#: Errors that say nothing against the job, and pass: it waits and tries again.
SHORTAGES = frozenset((errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE))

_SHAPES_KEPT = 256


class Hold(Exception):
    """The job cannot go on, for a cause that the user must mend."""

    def __init__(self, code: int, reason: str, subcode: int | None = 0) -> None:
        super().__init__(code, reason, subcode or 0)


class NewerRecords(Exception):
    """The arguments are the path of a file that a later version of the worker wrote, and that version."""


def refuse_newer(version: int, path: str) -> None:
    if version > VERSION:
        raise NewerRecords(path, version)


class Sharing(NamedTuple):
    """Who a pool is to the account of its machine."""

    run_id: str = ""
    run_name: str = ""  # of its DAG file, without the folder
    has_own_budget: bool = False  # its CPUs and memory are not the account's business
    stated_cpus: int = 0  # what the settings say, here and below; 0: the pool's size was found out
    stated_memory_mib: int = 0
    parent: str = ""  # the mark of the job that started the run, if one did


class Config(NamedTuple):
    """What a host offers. A single task does not look at `cpus` and `memory_mib`."""

    cpus: int = 1
    memory_mib: int = 0
    gpus: Sequence[str] | None = None  # ids for CUDA_VISIBLE_DEVICES; None: found when a task asks
    scratch: str | None = None  # where scratch folders go; None: $TMPDIR or /tmp
    kill_grace: float = 10.0
    enforce_memory: bool = False
    python: str = "python3"  # an interpreter that can import stork, for URLs other than file://
    cache: str | None = None  # the folder of the host's cache; None here and below: see `files.cache`
    cache_bytes: int | None = None
    sharing: Sharing | None = None  # it arrives as a plain list; None: the pool knows of no other
    lend: Mapping[str, Any] | None = None  # the borrower's `lending.conditions`, if it states any
    is_guest: bool = False  # it was started from another machine, and so obeys the files of this one's owners


class Hook(NamedTuple):
    """A program that runs before or after the job's own."""

    when: str  # Pre or Post
    program: str
    arguments: Sequence[str] = ()
    environment: Sequence[tuple[str, str]] = ()
    success: int | None = None  # the code that it must end with, negative for a signal; None: any


class Shape(NamedTuple):
    """What many tasks have in common, sent once. The fields of a job's `Resources`, `Transfer` and
    `Supervision` have their names and meanings from `dagman.job`, and are filled in by name."""

    executable: str
    folder: str
    environment: dict[str, str]
    universe: str = "vanilla"
    machine_ad: str = ""
    cpus: int = 1
    memory_mib: int = 0
    gpus: int = 0
    sandbox: bool = False
    transfer_executable: bool = True
    inputs: Sequence[str] = ()
    outputs: Sequence[str] | None = None
    remaps: Sequence[Sequence[str]] = ()
    destination: str | None = None
    preserve_paths: bool = False
    only_on_exit_code: int | None = None
    checkpoint_files: Sequence[str] | None = None
    kill_signal: int = 15
    kill_grace_seconds: float | None = None
    execute_seconds: float | None = None
    job_seconds: float | None = None
    checkpoint_exit_code: int | None = None
    enforce_memory: bool = False
    report_usage: bool = False
    expected_outputs: Sequence[str] = ()
    image: str | None = None
    image_folder: str | None = None  # where the container sees its scratch folder
    site_folder: str = "/"  # where the transfer of a URL looks for dagman.toml
    pre: Hook | None = None  # these two arrive as plain lists
    post: Hook | None = None
    streams_stay: bool = False
    is_service: bool = False  # it ends only after the other jobs, so it must not keep them out
    claims_folder: str = ""  # see `claims`
    fork_server: bool = False
    mirrors_folder: bool = False
    chirp: Sequence[str] = ()
    chirp_folders: Sequence[str] = ()
    chirp_mailbox: str = ""  # where the host lacks the job's folder; see `chirp.mailbox`
    checkpoint_destination: str | None = None
    saves_on_eviction: bool = False
    common_inputs: Sequence[str] = ()
    plugins: Sequence[Sequence[str]] = ()
    enforce_disk: bool = False
    disk_kib: int = 0
    usable_gpus: Sequence[str] | None = None  # those of the host's cards that suit it; None: any


class Task(NamedTuple):
    shape: Shape
    tag: str
    arguments: Sequence[str] = ()
    input: str | None = None
    output: str | None = None
    error: str | None = None
    job_ad: str = ""
    order: Sequence[int] = (0, 0)
    checkpoints: str | None = None  # the folder that keeps this job's checkpoint between launches
    ready_at: float = 0  # as in `Launch`; given only with a sandbox
    value_file: str = ""  # of a Python call, which has failed without it


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
quoted = json.encoder.encode_basestring_ascii
_decode = json.JSONDecoder().raw_decode


def line(message: Sequence[Any]) -> bytes:
    return (_encode(message) + "\n").encode()


def report_line(report: Report) -> bytes:
    """The two that every job gets are spelled out, which takes half the time that the encoder needs."""
    head = f"{report.time!r},{quoted(report.tag)}"
    if type(report) is StartedReport:
        return f'["started",{head},{quoted(report.host)},{quoted(report.backend_id)}]\n'.encode()
    if type(report) is EndedReport and not (report.reason or report.stderr or report.links_read):
        usage = f"{report.cpu_seconds!r},{report.peak_memory_kib},{report.bytes_moved}"
        return f'["ended",{head},{report.code},{usage},"",""]\n'.encode()
    return line(to_message(report))


class LineSplitter:
    """Cuts a stream into messages. A line that never ends is never a message."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        whole, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._unfinished += rest
            return []
        text = (self._unfinished + whole).decode()
        self._unfinished[:] = rest
        messages: list[Any] = _decode("[" + text.replace("\n", ",") + "]")[0]
        return messages


class Encoder:
    """Writes tasks for one connection, each shape before its first use."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, Shape]] = {}  # by id; holding the shape keeps its id its own

    def encode(self, tasks: Iterable[Task]) -> bytes:
        items: list[Any] = []
        for task in tasks:
            shape = task.shape
            known = self._known.get(id(shape))
            if known:
                items.append((known[0], None, task[1:]))
                continue
            if len(self._known) == _SHAPES_KEPT:
                self._known.clear()
            items.append((len(self._known), shape, task[1:]))
            self._known[id(shape)] = len(self._known), shape
        return line(("run", items))


class Decoder:
    """Reads the body of a `run` message."""

    def __init__(self) -> None:
        self._shapes: dict[int, Shape] = {}

    def decode(self, items: list[Any]) -> list[Task]:
        tasks = []
        for number, shape, rest in items:
            if shape:
                self._shapes[number] = Shape(*shape)
            tasks.append(Task(self._shapes[number], *rest))
        return tasks
