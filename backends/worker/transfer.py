"""Files into and out of a sandbox, and checkpoints. All but the smallest moves run in a process aside."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import stat
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

from .program import SHORTAGES
from .scratch import FEW_BYTES, FEW_FILES, JOB_AD, MACHINE_AD, remove_tree
from .task import INPUT_TRANSFER, OUTPUT_TRANSFER, Hold, Task

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_STREAM_FILES = ("_condor_stdout", "_condor_stderr")


class TooSlow(Exception):
    """The work does not belong in the worker's own process."""


class Sandbox:
    def __init__(self, task: Task, path: str, python: str) -> None:
        self._task = task
        self._shape = task.shape
        self._path = path
        self._python = python
        self._urls: list[tuple[str, str]] = []
        self._moved = 0
        self._allowance: tuple[int, int] | None = None  # the files and bytes that `if_small` has left

    def if_small(self, work: Callable[[], Any]) -> Any:
        """Do the work of another method here and now, or raise TooSlow. It can then be done again."""
        self._allowance = FEW_FILES, FEW_BYTES
        try:
            return work()
        finally:
            self._allowance, self._urls, self._moved = None, [], 0

    def _spend(self, size: int) -> None:
        if self._allowance:
            self._allowance = self._allowance[0] - 1, self._allowance[1] - size
            if min(self._allowance) < 0:
                raise TooSlow

    @property
    def executable(self) -> str:
        return os.path.join(self._path, os.path.basename(self._shape.executable))

    def streams(self) -> tuple[str | None, str | None, str | None]:
        """Where the job's three streams are. Output and error go straight to their place, where they can be
        followed, unless that place is elsewhere."""
        task = self._task
        input = task.input
        if input and not input.startswith("/dev/"):
            input = os.path.join(self._path, _last_name(input))
        output, error = (
            os.path.join(self._path, _STREAM_FILES[path != task.output])
            if self._stream_travels(path)
            else path
            for path in (task.output, task.error)
        )
        return input, output, error

    def fetch_executable(self) -> None:
        self._copy(self._shape.executable, self.executable)
        os.chmod(self.executable, 0o755)

    def fill(self) -> dict[str, Any]:
        """Bring in the inputs and the last checkpoint. Says what the sandbox held before that checkpoint."""
        shape, input = self._shape, self._task.input
        with _holding(INPUT_TRANSFER, "Check executable, input and transfer_input_files."):
            if shape.transfer_executable and shape.executable:
                self.fetch_executable()
            if input and not input.startswith("/dev/"):
                self._send(input, os.path.join(self._path, _last_name(input)))
            for name in shape.inputs:
                self._send(self._outside(name), os.path.join(self._path, self._arrives_as(name)))
            self._fetch_urls(INPUT_TRANSFER)
            before = self._listing()
            generations = generations_in(self._task.checkpoints)
            if generations:
                self._copy(f"{self._task.checkpoints}/{generations[-1]}", self._path)
        return {"before": before, "moved": self._moved, "resumed": bool(generations)}

    def empty(self, before: dict[str, Any], with_outputs: bool, insist: bool) -> int:
        """Deliver the outputs, and return their size. One that is missing does not keep back the others."""
        names = self._outputs(before) if with_outputs else []
        missing = [name for name in names if not os.path.exists(os.path.join(self._path, name))]
        with _holding(OUTPUT_TRANSFER, "Check transfer_output_files and where they go."):
            for name in names:
                if name not in missing:
                    self._deliver(os.path.join(self._path, name), self._arrives_as(name))
            for path, written in zip((self._task.output, self._task.error), self.streams()[1:]):
                if path and written and written != path:
                    self._send(written, path if _URL.match(path) else self._target(os.path.basename(path)))
            self._fetch_urls(OUTPUT_TRANSFER)
        if missing and insist:
            reason = f"the job did not make {', '.join(missing[:10])}. Check transfer_output_files."
            raise Hold(OUTPUT_TRANSFER, reason, errno.ENOENT)
        return self._moved

    def save_checkpoint(self, before: dict[str, Any]) -> None:
        """The last checkpoint stays until the next one is whole."""
        folder, older = self._task.checkpoints, generations_in(self._task.checkpoints)
        if not folder:
            return
        names = self._shape.checkpoint_files
        with _holding(OUTPUT_TRANSFER, "Check transfer_checkpoint_files."):
            remove_tree(f"{folder}/new")
            os.makedirs(f"{folder}/new")
            for name in self._outputs(before) if names is None else names:
                kept_as = name if _stays_inside(name) else _last_name(name)
                self._copy(os.path.join(self._path, name), os.path.join(folder, "new", kept_as))
            os.rename(f"{folder}/new", f"{folder}/{max(older, default=0) + 1}")
        for generation in older:
            remove_tree(f"{folder}/{generation}")

    def _listing(self) -> dict[str, list[int]]:
        """The size and time of each file at the top."""
        entries = list(os.scandir(self._path))
        if self._allowance and len(entries) > FEW_FILES:
            raise TooSlow
        files = (entry for entry in entries if os.path.isfile(entry.path))
        return {entry.name: [entry.stat().st_size, entry.stat().st_mtime_ns] for entry in files}

    def _outputs(self, before: dict[str, Any]) -> list[str]:
        if self._shape.outputs is not None:
            return list(self._shape.outputs)
        ours = {JOB_AD, MACHINE_AD, *_STREAM_FILES}
        if self._shape.transfer_executable:
            ours.add(os.path.basename(self.executable))
        return sorted(
            name for name, state in self._listing().items() if name not in ours and before.get(name) != state
        )

    def _stream_travels(self, path: str | None) -> bool:
        follows = self._shape.destination and not self._shape.streams_stay
        return bool(path and path != os.devnull and (follows or _URL.match(path)))

    def _outside(self, name: str) -> str:
        return name if _URL.match(name) else os.path.join(self._shape.folder, name)

    def _arrives_as(self, name: str) -> str:
        """A listed file's name at the other end. A trailing slash asks for a folder's contents."""
        if self._shape.preserve_paths and not _URL.match(name) and _stays_inside(name):
            return os.path.normpath(name)
        return _last_name(name)

    def _target(self, name: str) -> str:
        """Where an output goes. A remap of a folder holds for what is in it."""
        remaps = {source.rstrip("/"): target for source, target in self._shape.remaps}
        head, rest = name, ""
        while head and head not in remaps:
            head, last = os.path.split(head)
            rest = f"/{last}{rest}"
        if head:
            name = remaps[head].rstrip("/") + rest if rest else remaps[head]
            if name.endswith("/"):
                name += os.path.basename(head)
            if _URL.match(name) or os.path.isabs(name):
                return name
        if not self._shape.destination:
            return self._outside(name)
        base = self._outside(self._shape.destination).rstrip("/")
        return f"{base}/{name}"

    def _deliver(self, source: str, name: str) -> None:
        for path, below, is_folder in walk(source):
            relative = os.path.normpath(os.path.join(name, below))
            target = _local(self._target(relative))
            if not is_folder:
                self._send(path, target)
            elif not _URL.match(target):
                self._spend(0)
                os.makedirs(target, exist_ok=True)

    def _send(self, source: str, target: str) -> None:
        source, target = _local(source), _local(target)
        if _URL.match(source) or _URL.match(target):
            if self._allowance:
                raise TooSlow
            self._urls.append((source, target))
        else:
            self._copy(source, target)

    def _copy(self, source: str, target: str) -> None:
        for path, below, is_folder in walk(source):
            copy = os.path.join(target, below) if below else target
            self._spend(0 if is_folder else os.path.getsize(path))
            if is_folder:
                os.makedirs(copy, exist_ok=True)
            else:
                self._moved += _copy_file(path, copy)

    def _fetch_urls(self, hold_code: int) -> None:
        if not self._urls:
            return
        import subprocess

        folder = self._shape.site_folder
        with subprocess.Popen(
            [self._python, "-m", "stork.fetch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder if os.path.isdir(folder) else "/",
            env={**os.environ, "PYTHONSAFEPATH": "1"},  # no file of the user's may pass for a module
        ) as fetch:
            try:
                complaint = fetch.communicate(json.dumps(self._urls).encode())[1]
            finally:
                fetch.terminate()  # if this work is given up, so that it removes its partial files
        if fetch.returncode:
            cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            if "No module named 'stork'" in cause:
                cause = (
                    f"a URL needs dagman on this host, and {self._python} cannot import it. Install it there."
                )
            raise Hold(hold_code, cause or f"the transfer ended with status {fetch.returncode}", 1)
        self._moved += sum(os.path.getsize(end) for pair in self._urls for end in pair if os.path.isfile(end))


@contextmanager
def _holding(code: int, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Inputs that do not fit will not fit later either, but finished work is worth waiting for.
        if error.errno in SHORTAGES and code == OUTPUT_TRANSFER:
            raise
        if error.errno in SHORTAGES:
            advice = "Make room, or set `scratch` in dagman.toml to a larger disk."
        where = error.filename2 or error.filename
        raise Hold(
            code, f"cannot transfer {where}: {error.strerror or error}. {advice}", error.errno
        ) from None


def generations_in(folder: str | None) -> list[int]:
    """The numbers of the whole checkpoints in a job's folder of checkpoints, oldest first."""
    names = os.listdir(folder) if folder and os.path.isdir(folder) else []
    return sorted(int(name) for name in names if name.isdigit())


def walk(top: str) -> Iterator[tuple[str, str, bool]]:
    """Each path in and under `top`, its name below `top`, and whether it is a folder. Links are followed."""
    ahead: list[tuple[str, str, tuple[tuple[int, int], ...]]] = [(top, "", ())]
    while ahead:
        path, below, above = ahead.pop()
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            this = status.st_dev, status.st_ino
            if this in above:
                raise OSError(errno.ELOOP, "it is a link to a folder that holds it", path)
            yield path, below, True
            ahead += [
                (os.path.join(path, name), os.path.join(below, name), (*above, this))
                for name in os.listdir(path)
            ]
        elif stat.S_ISREG(status.st_mode):  # sockets and pipes cannot travel
            yield path, below, False


def _copy_file(source: str, target: str) -> int:
    """Copy a file so that its name never shows a part of it, and return its size."""
    target = os.path.realpath(target)
    if os.path.isdir(target):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if os.path.exists(target) and not os.path.isfile(target):
        return 0  # remapped to /dev/null
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".dagman-partial-{os.urandom(6).hex()}")
    try:
        shutil.copy(source, partial)
        size = os.path.getsize(partial)
        os.rename(partial, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and partial in (error.filename, error.filename2):
            error.filename, error.filename2 = target, None
        raise
    return size


def _local(name: str) -> str:
    """The path behind a file:// URL. Any other name stays as it is."""
    found = re.match(r"file://(localhost)?(?=/)", name, re.IGNORECASE)
    return name[found.end() :] if found else name


def _last_name(name: str) -> str:
    if _URL.match(name):
        name = name.partition("?")[0]
    last = os.path.basename(name)
    return "" if last in (".", "..") else last


def _stays_inside(name: str) -> bool:
    return not os.path.isabs(name) and os.path.normpath(name).split("/")[0] != ".."
