"""Starting a job's program: its environment, its streams, and why it would not start."""

from __future__ import annotations

import errno
import os
import signal
from contextlib import suppress
from typing import Mapping, NamedTuple, Sequence

from ..chirp import CHIRP_CONFIG, CHIRP_PROGRAMS
from ..files.mirror import TEMPORARY
from ..files.scratch import JOB_AD, MACHINE_AD, Scratch
from ..protocol import BAD_FOLDER, CANNOT_OPEN_INPUT, CANNOT_OPEN_OUTPUT, CANNOT_START, SHORTAGES, Hold, Shape
from ..system import gpus, processes
from .containers import ContainerCommand, ContainerRun

#: What `dagman.matching` makes of $$(CondorScratchDir), as HTCondor does.
_SCRATCH_MARK = "#CoNdOrScRaTcHdIr#"
# A job gets the default action for each. Saying so spares the C library 60 system calls to ask.
_ALL_SIGNALS = [int(number) for number in signal.valid_signals()]
_SHELL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # of a shell that is given none
_THREAD_COUNTS = (
    "CUBACORES",
    "GOMAXPROCS",
    "JULIA_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "ROOT_MAX_THREADS",
    "TF_LOOP_PARALLEL_ITERATIONS",
    "TF_NUM_THREADS",
)


class HostShare(NamedTuple):
    """What a job was given on its host, besides a scratch folder."""

    gpus: Sequence[str] = ()  # by the ids that name them to the host
    gpu_variables: Mapping[str, str] | None = None  # from a batch system; None: they follow from `gpus`
    temporary_folder: str | None = None  # for TMPDIR; None: the scratch folder
    own_variables: Mapping[str, str] = {}  # which no other job of its shape has


def environment_of(shape: Shape, scratch: str, share: HostShare) -> dict[str, str]:
    """What HTCondor's starter would give the job, which is no PATH and no HOME."""
    spare = f"{scratch}/{TEMPORARY}" if shape.sandbox and shape.mirrors_folder else scratch
    defaults = {"BATCH_SYSTEM": "HTCondor", "APPTAINER_CACHEDIR": spare, "SINGULARITY_CACHEDIR": spare}
    own = {name: value.replace(_SCRATCH_MARK, scratch) for name, value in shape.environment.items()}
    cards = share.gpu_variables
    if cards is None:
        cards = gpus.variables_for(share.gpus) if share.gpus else {}
    if share.gpus:
        own = {name: value for name, value in own.items() if name not in gpus.VARIABLES}
    if shape.universe == "vanilla":
        defaults.update(dict.fromkeys(_THREAD_COUNTS, str(max(shape.cpus, 1))))
        if not (share.gpus or cards) and own.keys().isdisjoint(gpus.VARIABLES):
            defaults.update(gpus.variables_for(()))
    if shape.chirp:
        own["_CONDOR_CHIRP_CONFIG"] = f"{scratch}/{CHIRP_CONFIG}"
        if not shape.image:  # which lacks the worker's Python
            own["PATH"] = f"{own.get('PATH', _SHELL_PATH)}:{scratch}/{CHIRP_PROGRAMS}"
    temporary = () if shape.universe == "scheduler" else ("TMPDIR", "TMP", "TEMP")
    return {
        **defaults,
        **own,
        **dict.fromkeys(temporary, share.temporary_folder or spare),
        "_CONDOR_SCRATCH_DIR": scratch,
        "_CONDOR_JOB_AD": f"{scratch}/{JOB_AD}",
        "_CONDOR_MACHINE_AD": f"{scratch}/{MACHINE_AD}",
        "_CONDOR_JOB_IWD": scratch if shape.sandbox else shape.folder,
        "_CONDOR_SLOT": os.path.basename(scratch),
        **cards,
    }


def command_for(
    shape: Shape,
    words: list[str],
    folder: str,
    scratch: Scratch,
    share: HostShare,
    container: ContainerRun | None,
    mark: str,
) -> tuple[list[str], dict[bytes, bytes]]:
    """The variables of a plain job are kept with its scratch folder, for the next job of its shape."""
    if share.gpus or container:
        variables = {
            **environment_of(shape, scratch.path, share),
            **share.own_variables,
            processes.MARK: mark,
        }
        if container:
            words, variables = container.wrap(
                ContainerCommand(words, variables), scratch.path, folder, share.gpus
            )
        return words, encoded({**variables, processes.MARK: mark})
    if not scratch.prepared or scratch.prepared[0] is not shape:
        scratch.prepared = shape, encoded(environment_of(shape, scratch.path, share))
    environment = scratch.prepared[1]
    environment[processes.MARK.encode()] = mark.encode()
    return words, {**environment, **encoded(share.own_variables)} if share.own_variables else environment


def encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


def enter(folder: str) -> None:
    """Change to the job's folder, which posix_spawn cannot do for the child alone."""
    try:
        os.chdir(folder)
    except OSError as error:
        reason = f"cannot enter the job's folder {folder}: {error.strerror}. Check initialdir and DIR."
        raise Hold(BAD_FOLDER, reason, error.errno) from None


def open_streams(input: str | None, output: str | None, error: str | None, append: bool) -> dict[int, int]:
    """Descriptors by the number that they get in the job. The caller closes them."""
    streams: dict[int, int] = {}
    writing = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if append else os.O_TRUNC)
    try:
        if input:
            streams[0] = _open(input, os.O_RDONLY, "input")
        if output:
            streams[1] = _open(output, writing, "output")
        if error:
            streams[2] = _open(error, writing, "error")
        if output and error and os.path.sameopenfile(streams[1], streams[2]):
            os.dup2(streams[1], streams[2], inheritable=False)
    except BaseException:
        for descriptor in streams.values():
            os.close(descriptor)
        raise
    return streams


def _open(path: str, flags: int, command: str) -> int:
    try:
        try:
            descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)  # a named pipe must not stop the loop
        except FileNotFoundError:
            if command == "input":
                raise
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        code = CANNOT_OPEN_INPUT if command == "input" else CANNOT_OPEN_OUTPUT
        reason = f"cannot open {path}: {error.strerror}. Check `{command}` in the submit file."
        raise Hold(code, reason, error.errno) from None
    os.set_blocking(descriptor, True)
    return descriptor


def spawn(words: Sequence[str], environment: Mapping[bytes, bytes], streams: Mapping[int, int]) -> int:
    """Start a program as the leader of a process group. Streams not given are the worker's: /dev/null."""
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in streams.items()]
    return os.posix_spawn(
        words[0], list(words), environment, file_actions=actions, setpgroup=0, setsigdef=_ALL_SIGNALS
    )


def lacks_run_bit(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and not os.access(path, os.X_OK)


def interpreter_of(path: str) -> list[str]:
    """The words after `#!`, cut as the kernel cuts them."""
    first = _first_line(path)
    if not first.startswith(b"#!"):
        return []
    text = os.fsdecode(first[2:]).strip(" \t\n").replace("\t", " ")
    program, _, argument = text.partition(" ")
    return [word for word in (program, argument.strip(" ")) if word]


def crlf_fault(path: str) -> Hold | None:
    first = _first_line(path)
    if first.startswith(b"#!") and first.endswith(b"\r\n"):
        cause = "its #! line ends in CRLF, as Windows writes it. Convert the file with dos2unix."
        return Hold(CANNOT_START, f"cannot run {path}: {cause}", errno.ENOENT)
    return None


def start_fault(path: str, error: OSError) -> Hold:
    return crlf_fault(path) or Hold(CANNOT_START, f"cannot run {path}: {_cause(path, error)}", error.errno)


def _cause(path: str, error: OSError) -> str:
    if error.errno == errno.E2BIG:
        return "its arguments and environment are too long for this system. Pass them in a file."
    if os.path.isdir(path):
        return "it is a folder. Name the program inside it."
    if error.errno in (errno.ENOENT, errno.ENOTDIR) and not os.path.exists(path):
        return "there is no such file. Give its full path: programs are not looked up on PATH."
    if error.errno == errno.ENOEXEC:
        if _first_line(path).startswith(b"\xef\xbb\xbf#!"):
            return "a byte order mark stands before its #!. Save it as UTF-8 without one."
        return "it has the wrong format. Begin a script with #!/bin/sh, or build a program for this machine."
    interpreter = interpreter_of(path)[:1]
    if interpreter and not (os.path.isfile(interpreter[0]) and os.access(interpreter[0], os.X_OK)):
        return f"its interpreter {interpreter[0]} is missing or not executable. Mend the #! line."
    if error.errno == errno.ENOENT:
        return "the loader that it was linked for is missing. Build it for this machine."
    if error.errno == errno.EACCES:
        return "it is not executable. Run chmod +x on it, and keep it and `scratch` off noexec file systems."
    return f"{error.strerror}."


def _first_line(path: str) -> bytes:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.readline(512)
    return b""
