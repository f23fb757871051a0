"""The files of one launch, on their way to and from a host that shares no folder with the manager.

The worker's own `Sandbox` decides what travels and where it ends up, at both ends. Here it fills the launch's
stage on the host in place of a scratch folder, and later empties a copy of that stage; there it runs a task
whose files all lie in the stage:

    in/  out/  stdout  stderr  checkpoints/  image/
"""

import errno
import os
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from dagman._backends.pools.chirp_requests import ChirpRequests
from dagman._backends.pools.holdings import Holdings
from dagman._backends.pools.machine import Machine
from dagman._backends.worker.files import file_stream
from dagman._backends.worker.files.cache import CacheSettings, CacheSource, source_of_file
from dagman._backends.worker.files.copying import is_device, walk
from dagman._backends.worker.files.file_stream import CHECKPOINTS, Wire
from dagman._backends.worker.files.scratch import remove_tree
from dagman._backends.worker.files.transfer import Sandbox
from dagman._backends.worker.files.url_process import UrlInputs, UrlProcess
from dagman._backends.worker.protocol import (
    BAD_CONTAINER,
    CANNOT_OPEN_OUTPUT,
    INPUT_TRANSFER,
    SHORTAGES,
    Hold,
    Task,
)
from dagman._backends.worker.system import disks
from dagman.job import Job

_STREAMS = ("stdout", "stderr")


class UnsavedCheckpoint(Hold):
    """It has come from the host, and the job's `checkpoint_destination` has not taken it."""


class StagedFiles:
    def __init__(
        self, task: Task, job: Job, machine: Machine, transit: str, own_cache: CacheSettings
    ) -> None:
        """`transit` is a folder on this machine."""
        self._machine = machine
        self._own_cache = own_cache
        self.cached_bytes: dict[str, int] = {}  # by origin, of what `send` has left in the host's cache
        has_destination = task.checkpoints and task.shape.checkpoint_destination
        self._destination = UrlProcess(sys.executable, task) if has_destination else None
        self._saved_generation = 0  # the host's number for the checkpoint at that destination
        self._task = task
        self._job = job
        self._stage = f"{machine.stages}/{task.tag}"
        self._transit = f"{transit}/{task.tag}"
        self._lock = threading.Lock()  # the step of a connection that is gone may not have noticed yet
        self.notice = ""  # for the user, of a job that has succeeded
        self.links_read: Mapping[str, Sequence[Any]] | None = None  # for its `Ended`
        self._chirp = ChirpRequests(task, self._stage) if "files" in task.shape.chirp else None
        self._inputs_seen: dict[str, float] = {}
        self._fetched = dict.fromkeys(_STREAMS, 0)
        places = Sandbox(task, f"{self._transit}/out", sys.executable).streams()[1:]
        # Where each stream is written on this machine. Both in one file are one stream.
        self._places = {name: path for name, path in zip(_STREAMS, places, strict=True) if path}
        if task.output == task.error:
            self._places.pop("stderr", None)
        wanted = job.transfer.stream_output, job.transfer.stream_error
        self._followed = [
            name
            for name, path, streamed in zip(_STREAMS, (task.output, task.error), wanted, strict=True)
            if path and self._places.get(name) == path and (streamed or task.checkpoints)
        ]

    @property
    def is_followed(self) -> bool:
        """Whether something is to be fetched while the job runs."""
        return bool(self._followed or self._task.checkpoints or self._chirp)

    def without_stage_paths(self, text: str) -> str:
        """A message from the host, without the stage's paths."""
        return text.replace(f"{self._stage}/in/", "").replace(f"{self._stage}/image/", "")

    def is_here(self, fault: OSError) -> bool:
        """Whether it was this machine's disk that failed, and not the host's."""
        return fault.filename in self._places.values() or str(fault.filename).startswith(self._transit)

    def send(self, wire: Wire) -> Task:
        """Fill the stage, and return the task for the host. Raises Hold, or OSError where a disk is at fault."""
        with self._in_transit():
            self._open_streams()
            outbound = _Outbound(self._task, self._transit, wire, self._own_cache, self._machine.holdings)
            wire.say("put", self._task.tag, self._machine.config.cache, self._machine.config.cache_bytes)
            wire.say("folder", "out", 0o700)
            try:
                filled = outbound.fill()
                self._inputs_seen, self.links_read = filled["seen"], filled["links"] or None
                outbound.send_downloads()
                image = self._send_image(outbound)
                self._send_checkpoint(wire)
            except OSError as error:
                reason = f"cannot transfer {error.filename}: {error.strerror}"
                raise Hold(INPUT_TRANSFER, reason, error.errno) from None
            finally:
                wire.say("end")
                file_stream.receive(wire, self._transit)
        self.cached_bytes = outbound.cached_bytes if self._machine.config.cache_bytes != 0 else {}
        return self._staged(outbound, image)

    def follow(self, wire: Wire) -> None:
        """Fetch a new checkpoint, and what the followed streams have gained."""
        with self._in_transit():
            self._fetch(wire, self._followed, with_checkpoint=True)
            if self._chirp:
                self._chirp.answer(wire, self._transit)

    def collect(self, wire: Wire, is_finished: bool) -> None:
        """Bring back all that the launch has left. Raises Hold, or OSError where the stage or a disk is at fault."""
        task = self._task
        with self._in_transit():
            self._fetch(wire, [*self._places, "out"], with_checkpoint=not is_finished)
            if is_finished and (lost := [name for name in self._places if not self._has_arrived(name)]):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self._stage}/{lost[0]}")
            arrived = f"{self._transit}/out"
            names = sorted(os.listdir(arrived))
            outputs = [name for name in names if f"{arrived}/{name}" not in self._places.values()]
            has_run = all(os.path.exists(path) for path in self._places.values())
            task = task if has_run else task._replace(output=None, error=None)
            keeps_paths = task.shape.mirrors_folder
            shape = task.shape._replace(outputs=outputs, preserve_paths=keeps_paths)
            inbound = _Inbound(task._replace(shape=shape), arrived, sys.executable)
            inbound.kept.inputs_seen = self._inputs_seen
            inbound.named_outputs = [
                name if keeps_paths else os.path.basename(name) for name in task.shape.outputs or ()
            ]
            inbound.empty({}, True, False)
            leftover = self._destination.remove_checkpoint() if self._destination and is_finished else ""
            self.notice = inbound.kept.notice or leftover

    @contextmanager
    def _in_transit(self) -> Iterator[None]:
        with self._lock:
            try:
                os.mkdir(self._transit, 0o700)
            except OSError:
                remove_tree(self._transit)
                os.makedirs(self._transit, 0o700)
            try:
                yield
            finally:
                remove_tree(self._transit)

    # On the way out

    def _open_streams(self) -> None:
        """Find out now, and not when the work is done, whether its output can be kept."""
        for name, path in self._places.items():
            if not (path.startswith(self._transit) or is_device(path)):
                with _stream_fault(name, path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    open(path, "ab").close()

    def _send_image(self, outbound: "_Outbound") -> str | None:
        image = self._task.shape.image
        stays = self._job.commands.get("transfer_container", "").lower() in ("false", "f", "no", "0")
        if not image or stays or image.startswith("/cvmfs/") or not os.path.isfile(image):
            return image
        name = f"image/{os.path.basename(image)}"
        try:
            outbound.send_through_cache(image, name)
        except OSError as error:
            raise Hold(BAD_CONTAINER, f"cannot read the image {image}: {error.strerror}") from None
        return f"{self._stage}/{name}"

    def _send_checkpoint(self, wire: Wire) -> None:
        folder = self._task.checkpoints
        if self._destination:
            folder = tempfile.mkdtemp(dir=self._transit)
            os.mkdir(f"{folder}/1")
            if self._destination.restore_checkpoint(f"{folder}/1", f"{folder}/work") is None:
                return
            self._saved_generation = 1
        if folder and (generation := file_stream.newest_generation(folder)):
            file_stream.send(wire, f"{folder}/{generation}", f"{CHECKPOINTS}/{generation}")
            for name in self._followed:  # the job adds to them
                if os.path.isfile(self._places[name]):
                    file_stream.send(wire, self._places[name], name)

    def _staged(self, outbound: "_Outbound", image: str | None) -> Task:
        task, stage = self._task, self._stage
        executable, input = task.shape.executable, task.input
        if task.shape.transfer_executable and executable:
            executable = f"{stage}/in/{os.path.basename(executable)}"
        if input and not is_device(input):
            input = f"{stage}/in/{os.path.basename(outbound.streams()[0] or '')}"
        inputs = [f"{stage}/in/{name}" for name in sorted(outbound.names)]
        shape = task.shape._replace(
            executable=executable,
            folder=f"{stage}/out",
            inputs=[path for path in inputs if path not in (executable, input)],
            remaps=(),
            destination=None,
            expected_outputs=(),
            image=image,
            chirp_mailbox=self._chirp.mailbox if self._chirp else "",
            checkpoint_destination=None,
            common_inputs=(),
        )
        return task._replace(
            shape=shape,
            value_file="",
            input=input,
            output=task.output and f"{stage}/stdout",
            error=task.error and f"{stage}/{_STREAMS[task.error != task.output]}",
            checkpoints=task.checkpoints and f"{stage}/{CHECKPOINTS}",
        )

    # On the way back

    def _has_arrived(self, stream: str) -> bool:
        return os.path.exists(f"{self._transit}/{stream}")

    def _fetch(self, wire: Wire, names: list[str], with_checkpoint: bool) -> None:
        folder = self._task.checkpoints if with_checkpoint else None
        known = None
        if folder:
            known = self._saved_generation if self._destination else file_stream.newest_generation(folder)
        wire.say("get", self._task.tag, {name: self._fetched.get(name, 0) for name in names}, known)
        file_stream.receive(wire, self._transit)
        generation = file_stream.newest_generation(f"{self._transit}/{CHECKPOINTS}")
        if folder and generation and not self._destination:
            os.makedirs(folder, 0o700, exist_ok=True)
            older = os.listdir(folder)
            disks.sync([self._transit], local_disks=False)  # a power cut must leave a whole one, old or new
            os.rename(f"{self._transit}/{CHECKPOINTS}/{generation}", f"{folder}/{generation}")
            disks.sync_name(f"{folder}/{generation}")
            for name in older:
                remove_tree(f"{folder}/{name}")
        for name, path in self._places.items():
            if os.path.exists(piece := f"{self._transit}/{name}"):
                offset = self._fetched[name]
                self._fetched[name] = 0  # should the write fail half way
                with _stream_fault(name, path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with open(piece, "rb") as source, open(path, "ab" if offset else "wb") as target:
                        shutil.copyfileobj(source, target)
                if name in self._followed:
                    self._fetched[name] = offset + os.path.getsize(piece)
        if generation and self._destination:
            found = walk(f"{self._transit}/{CHECKPOINTS}/{generation}")
            try:
                self._destination.save_checkpoint(
                    [each[:2] for each in found if each[1]], f"{self._transit}/work"
                )
            except Hold as hold:
                raise UnsavedCheckpoint(*hold.args) from None
            self._saved_generation = generation


@contextmanager
def _stream_fault(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        command = "output" if name == "stdout" else "error"
        reason = f"cannot open {path}: {error.strerror}. Check `{command}` in the submit file."
        raise Hold(CANNOT_OPEN_OUTPUT, reason, error.errno) from None


class _Outbound(Sandbox):
    """A sandbox whose files go down the wire. Only downloads from URLs rest in its folder."""

    def __init__(
        self, task: Task, path: str, wire: Wire, own_cache: CacheSettings, holdings: Holdings
    ) -> None:
        super().__init__(task._replace(checkpoints=None), path, sys.executable, own_cache)
        self.cached_bytes: dict[str, int] = defaultdict(int)  # by origin
        self._holdings = holdings
        self._downloads: dict[int, CacheSource] = {}  # by inode, since those of a folder are moved
        self.names: set[str] = set()  # of what lies at its top
        self._wire = wire

    def fetch_executable(self) -> None:
        self._copy(self._shape.executable, self.executable)

    def _prepare_mirror(self) -> None:
        """The sandbox on the host does."""

    def send_downloads(self) -> None:
        self._copy(self._path, self._path)

    def send_through_cache(self, source: str, name: str) -> None:
        def find_source(path: str, file: BinaryIO) -> CacheSource | None:
            if source == self._path:
                found = self._downloads.get(os.fstat(file.fileno()).st_ino)
            else:
                found = source_of_file(source, path, file)
            if found:
                self.cached_bytes[found.origin] += found.size
            return found

        file_stream.send(self._wire, source, name, find_source=find_source)

    def _download(self, pairs: list[tuple[str, str]]) -> None:
        """What the host has as it is now, this machine need not fetch."""
        likely = [url for url, target in pairs if url in self._holdings and not target.endswith("/")]
        sources, link_facts = self._url_process.sources(likely) if likely else UrlInputs({}, {})
        needed = []
        for url, target in pairs:
            name = os.path.relpath(target, self._path)
            if url in sources and file_stream.offer(self._wire, f"in/{name}", sources[url]):
                self.names.add(name)
                if url in link_facts:
                    self._link_facts[url] = link_facts[url]
            else:
                needed.append((url, target))
        if needed:
            found, link_facts = self._url_process.download(needed, self._cache, will_be_sent=True)
            self._link_facts |= link_facts
            self._downloads = {os.stat(path).st_ino: source for path, source in found.items()}

    def _copy(self, source: str, target: str) -> None:
        name = os.path.relpath(target, self._path)
        for path, _, is_folder in walk(source):
            if not is_folder:
                self.kept.note_input(path)
        self.names.update(os.listdir(source) if name == "." else [name.partition("/")[0]])
        self.send_through_cache(source, os.path.normpath(f"in/{name}"))


class _Inbound(Sandbox):
    """A sandbox that is thrown away afterwards, so its files may be moved."""

    def _outputs(self, before: dict[str, object]) -> list[str]:
        return list(self._shape.outputs or ())  # the sandbox on the host has chosen them

    def _copy(self, source: str, target: str) -> None:
        if os.path.isfile(target) or not os.path.lexists(target):
            with suppress(OSError):  # it is on another file system, or its folder is yet to be made
                self._rename(source, os.path.realpath(target))
                return
        super()._copy(source, target)
