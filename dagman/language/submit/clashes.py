"""Jobs whose files would land on each other, or on a file that the job needs. They are refused before they run."""

import filecmp
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from dagman.common.paths import is_device, is_url
from dagman.common.problems import without_passwords
from dagman.job import Job
from dagman.language.text import shown

_FILE_URL = re.compile(r"file://(?:localhost)?(?=/)", re.I)
_ARCHIVE_MEMBER = re.compile(r"(?:zip|tar)://(.*?)::", re.I | re.S)
_SANDBOX_FILES = ("_condor_stdout", "_condor_stderr", ".job.ad", ".machine.ad")
_LARGEST_COMPARED_BYTES = 64 << 20  # the manager does nothing else meanwhile
_WORKFLOW_FILE = "a file that the workflow is read from"


class Clash(NamedTuple):
    command: str  # whose line to point at
    message: str
    hint: str


def clashes(job: Job, workflow_files: Collection[str], *, follow_links: bool) -> Iterator[Clash]:
    """`workflow_files` are normal paths. Following links costs a look at each stream, so it is done for jobs that
    have inputs, and else only when asked for."""
    read = _read(job)
    for command, path in _streams(job):
        if use := read.get(path) or (path in workflow_files and _WORKFLOW_FILE):
            yield _over(command, path, use)
        elif follow_links or job.input or job.transfer.inputs:
            yield from _through_links(command, path, read, workflow_files)
    if job.transfer.sandbox:
        yield from sandbox_clashes(job, workflow_files)


def sandbox_clashes(
    job: Job, workflow_files: Collection[str] = (), *, list_folders: bool = False
) -> Iterator[Clash]:
    """Those that a sandbox brings. With `list_folders`, the contents of an input such as `data/` count too."""
    arrivals: dict[str, str] = {}  # where each name in the sandbox comes from
    for command, source, name in _inputs(job, list_folders):
        if name in _SANDBOX_FILES:
            message = f"the input {_shown(source)} has the name of a file that every sandbox has"
            yield Clash(command, message, "Rename it.")
        elif (other := arrivals.setdefault(name, source)) != source and not _can_merge(other, source):
            message = (
                f'{_shown(other)} and {_shown(source)} would both arrive as "{name}", and one would be lost'
            )
            yield Clash(
                command, message, "Rename one, or keep relative folders with preserve_relative_paths = true."
            )
    read = _read(job)
    senders: dict[str, str] = {}  # what goes to each target
    for command, what, name, target in _outputs(job):
        if is_device(target):
            continue
        if (other := senders.setdefault(target, what)) != what:
            message = f"{other} and {what} would both be written to {_shown(target)}, and one would be lost"
            hint = (
                "Give each a name of its own, or keep relative folders with preserve_relative_paths = true."
            )
            yield Clash(command, message, hint)
        is_update = arrivals.get(name) == target  # an input that goes back to where it came from
        if not is_update and (use := read.get(target) or (target in workflow_files and _WORKFLOW_FILE)):
            hint = "Send it elsewhere. To update an input, have the job write it under the name that it arrived by."
            yield _over(command, target, use)._replace(hint=hint)


def clash_between(jobs: Sequence[Job]) -> Clash | None:
    """The jobs of one node run in no order, so the stream of one must not be what another reads."""
    streams = {path: command for job in jobs for command, path in _streams(job)}
    for process, job in enumerate(jobs if streams else ()):
        for path, use in _read(job).items():
            if path in streams:
                return _over(streams[path], path, use.replace("this job", f"job {process} of this node"))
    return None


def _can_merge(first: str, second: str) -> bool:
    """Whether nothing is lost if both get one name: they are one file, equal files, or folders of such."""
    with suppress(OSError, ValueError):
        if os.path.samefile(first, second):
            return True
        if os.path.isdir(first) and os.path.isdir(second):
            shared = set(os.listdir(first)) & set(os.listdir(second))
            return all(_can_merge(f"{first}/{name}", f"{second}/{name}") for name in shared)
        return os.path.getsize(first) <= _LARGEST_COMPARED_BYTES and filecmp.cmp(first, second, shallow=False)
    return False


def results(job: Job) -> list[str]:
    """The files on this machine that the job is known to replace."""
    targets = [target for *_, target in _outputs(job)] if job.transfer.sandbox else [job.output, job.error]
    return [path for path in targets if path and path != job.log and path[0] == "/" and not is_device(path)]


def declared_results(job: Job) -> list[str]:
    """Where the files of transfer_output_files end up."""
    if not job.transfer.sandbox:
        return [_normal(_absolute(name, job.folder)) for name in job.transfer.outputs or ()]
    return [target for _, _, name, target in _outputs(job) if name and not is_device(target)]


def targets_on_servers(job: Job) -> list[str]:
    """The URLs that its streams and named outputs go to, if it gets a sandbox."""
    in_sandbox = replace(job, transfer=job.transfer._replace(sandbox=True))
    return [target for *_, target in _outputs(in_sandbox) if is_url(target)]


def _read(job: Job) -> dict[str, str]:
    """What the job reads, and as what."""
    read = {_normal(_absolute(name, job.folder)): "an input of this job" for name in job.transfer.inputs}
    if job.input:
        read[_normal(job.input)] = "the input of this job"
    if job.container:
        read[_normal(job.container.image)] = "the image of this job"
    read[_normal(job.executable)] = "the executable of this job"
    return read


def _streams(job: Job) -> Iterator[tuple[str, str]]:
    for command, path in (("output", job.output), ("error", job.error), ("log", job.log)):
        if path and not is_device(path) and (command == "log" or not _streams_travel(job)):
            yield command, _normal(path)


def _streams_travel(job: Job) -> bool:
    return job.transfer.sandbox and bool(job.transfer.destination) and not job.transfer.streams_stay


def _through_links(
    command: str, path: str, read: dict[str, str], workflow_files: Collection[str]
) -> Iterator[Clash]:
    try:
        written = os.stat(path)
    except (OSError, ValueError):
        return
    for other, use in chain(read.items(), ((each, _WORKFLOW_FILE) for each in workflow_files)):
        with suppress(OSError, ValueError):
            if os.path.samestat(written, os.stat(other)):
                yield _over(command, other, use)


def _inputs(job: Job, list_folders: bool) -> Iterator[tuple[str, str, str]]:
    """The command that sends each input, its source, and its name in the sandbox."""
    if job.transfer.executable and job.executable:
        yield "executable", _normal(job.executable), os.path.basename(job.executable)
    if job.input and not is_device(job.input):
        yield "input", _normal(job.input), _last_name(job.input)
    for listed in job.transfer.inputs:
        source, name = _normal(_absolute(listed, job.folder)), _name_after_transfer(job, listed)
        if name:
            yield "transfer_input_files", source, name
        elif list_folders:
            with suppress(OSError, ValueError), os.scandir(source) as entries:
                yield from [
                    ("transfer_input_files", each.path, each.name) for each in entries if each.is_file()
                ]


def _outputs(job: Job) -> Iterator[tuple[str, str, str, str]]:
    """The command that brings back each known output, what to call it, its name in the sandbox, and its target."""
    transfer = job.transfer
    remaps = {source.rstrip("/"): target for source, target in transfer.remaps}
    streams = {"output": job.output, "error": job.error if job.error != job.output else None}
    for command, path in streams.items():
        if path:
            travels = _streams_travel(job) and not is_url(path)
            target = _target(job, os.path.basename(path), remaps) if travels else _normal(path)
            yield command, f'its "{command}"', "", target
    if job.log and job.log not in streams.values():
        yield "log", 'its "log"', "", _normal(job.log)
    if transfer.outputs is None:
        # Any remap may apply. One that names a stream has moved that.
        named = {job.commands.get(command, "") for command in ("output", "error", "stdout", "stderr")}
        outputs = [
            name for name in remaps if name not in named and (transfer.preserve_paths or "/" not in name)
        ]
        if _streams_travel(job):
            outputs = [
                name
                for name in outputs
                if name not in (os.path.basename(path or "") for path in streams.values())
            ]
    else:
        outputs = list(transfer.outputs)
    for listed in outputs:
        if name := _name_after_transfer(job, listed):
            command = "transfer_output_remaps" if name in remaps else "transfer_output_files"
            own_name = os.path.normpath(listed)
            yield command, own_name, own_name, _target(job, name, remaps)


def _target(job: Job, name: str, remaps: dict[str, str]) -> str:
    """Where an output goes. A remap of a folder holds for what is in it."""
    head = name
    while head and head not in remaps:
        head = os.path.dirname(head)
    if head == name:
        name = remaps[head] + os.path.basename(head) * remaps[head].endswith("/")
    elif head:
        name = remaps[head].rstrip("/") + name[len(head) :]
    base = _absolute(job.transfer.destination, job.folder) if job.transfer.destination else job.folder
    return _normal(_absolute(name, base))


def _absolute(name: str, folder: str) -> str:
    return name if _is_full(name) else f"{folder.rstrip('/')}/{name}"


def _is_full(name: str) -> bool:
    return name.startswith("/") or is_url(name)


def _name_after_transfer(job: Job, listed: str) -> str:
    """Empty for a folder whose contents travel."""
    if job.transfer.preserve_paths and not _is_full(listed):
        name = os.path.normpath(listed)
        if name.split("/")[0] != "..":
            return "" if name == "." else name
    return _last_name(listed)


def _last_name(path: str) -> str:
    if member := _ARCHIVE_MEMBER.match(path):
        path = member[1]
    name = os.path.basename(path.partition("?")[0] if is_url(path) else path)
    return "" if name in (".", "..") else name


def _normal(path: str) -> str:
    if "://" in path:
        if not (found := _FILE_URL.match(path)):
            return path
        path = path[found.end() :]
    return os.path.normpath(path)


def _over(command: str, path: str, use: str) -> Clash:
    message = f"{command} would write over {_shown(path)}, which is {use}"
    return Clash(command, message, f"Give {command} a file of its own.")


def _shown(path: str) -> str:
    return without_passwords(shown(path))[:300]
