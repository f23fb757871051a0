"""Files into and out of a sandbox, and checkpoints. All but the smallest moves run in a helper process."""

from __future__ import annotations

import errno
import os
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..protocol import INPUT_TRANSFER, OUTPUT_TRANSFER, SHORTAGES, Hold, Task
from . import mirror, urls
from .clashes import Destinations, Move, check_streams, clash, contested, cut_name, identity
from .copying import copy_file, is_device, make_folder, walk
from .kept_files import KeptFiles
from .plugins import move_by_plugins
from .scratch import FEW_BYTES, FEW_FILES, JOB_AD, MACHINE_AD, remove_tree
from .urls import is_url, last_name, local, shown

if TYPE_CHECKING:  # most jobs need none of these, and a batch job compiles all that it imports
    from .cache import CacheSettings
    from .checkpoints import Checkpoints
    from .url_process import UrlProcess

_STREAM_FILES = ("_condor_stdout", "_condor_stderr")
_DOWNLOADS = ".dagman-download"  # where a folder from a URL waits until its names are checked
_BACKDATE_SECONDS = 2  # the longest tick of a file system's clock


class TooSlow(Exception):
    """The work does not belong in the worker's own process."""


class Sandbox:
    def __init__(self, task: Task, path: str, python: str, cache: CacheSettings = (None, None)) -> None:
        self._task = task
        self._shape = task.shape
        self._path = path
        self._cache = cache
        self._python = python
        self.resumed_from: int | None = None  # the fingerprint of that checkpoint
        self._urls: list[tuple[str, str]] = []
        self._link_facts: dict[str, list[Any]] = {}  # by URL
        self._moved = 0
        self.kept = KeptFiles(task)
        self.named_outputs = task.shape.outputs or ()  # by the user, where the task lists what it has found
        #: Gives a whole copy its name. Outputs must not destroy those of other jobs.
        self._rename: Callable[[str, str], None] = os.rename
        self._logs: dict[str, str] | None = None  # see `_written_logs`
        self._allowance: tuple[int, int] | None = None  # the files and bytes that `if_small` has left

    @cached_property
    def _url_process(self) -> UrlProcess:
        from .url_process import UrlProcess

        return UrlProcess(self._python, self._task)

    @cached_property
    def _checkpoints(self) -> Checkpoints | None:
        if not self._task.checkpoints:
            return None
        from .checkpoints import Checkpoints

        return Checkpoints(self._task, self._path, self._url_process)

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
        if input and not is_device(input):
            input = os.path.join(self._path, last_name(input))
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
        check_streams(self._task)
        with _holding(INPUT_TRANSFER, "Check executable, input and transfer_input_files."):
            places = self._check_inputs()
            self._prepare_mirror()
            if input and not is_device(input):
                self._send(input, os.path.join(self._path, last_name(input)))
            folders = {}
            for number, name in enumerate(shape.inputs):
                target = os.path.join(self._path, self._arrives_as(name))
                if is_url(local(name)) and not last_name(name):
                    target = os.path.join(self._path, f"{_DOWNLOADS}-{number}", "")
                    folders[target] = name
                self._send(self._outside(name), target)
            if shape.transfer_executable and shape.executable:
                self.fetch_executable()  # last, so that it is executable even if it is listed too
            self._fetch_urls(INPUT_TRANSFER)
            for folder, url in folders.items():
                self._unpack(folder, url, places)
            before = self._listing(is_deep=shape.saves_on_eviction)
            resumed_from = self._restore_checkpoint()
        return {
            "before": before,
            "moved": self._moved,
            "resumed": resumed_from,
            "seen": self.kept.inputs_seen,
            "links": {last_name(url): facts for url, facts in self._link_facts.items()},
        }

    def empty(self, before: dict[str, Any], with_outputs: bool, insist: bool) -> int:
        """Deliver the outputs, and return their size. One that is missing does not keep back the others."""
        if self._allowance and self._checkpoints and self._shape.checkpoint_destination:
            raise TooSlow  # for `remove_checkpoint`, which follows
        if self._logs is None:  # only once: a second try finds outputs in the place of empty streams
            self._logs = self._written_logs()
        if self._shape.mirrors_folder:  # as in the folder itself, where a missing output is a failure
            with_outputs, insist = True, False
        names = self._outputs(before) if with_outputs else []
        missing = [name for name in names if not os.path.exists(os.path.join(self._path, name))]
        with _holding(OUTPUT_TRANSFER, "Check transfer_output_files and where they go."):
            moves, faults = self._plan_outputs([name for name in names if name not in missing])
            self._deliver(moves, faults)
            self._fetch_urls(OUTPUT_TRANSFER)
            if self.kept.has_any and (fault := self.kept.fault(self._named_targets())):
                faults.append(fault)
            if faults:
                raise faults[0]
        if missing and insist:
            reason = f"the job did not make {', '.join(missing[:10])}. Check transfer_output_files."
            raise Hold(OUTPUT_TRANSFER, reason, errno.ENOENT)
        return self._moved

    def save_checkpoint(self, before: dict[str, Any], is_evicted: bool = False) -> bool:
        """False if it holds just what the job began with."""
        if not self._checkpoints:
            return False
        names = self._shape.checkpoint_files
        if names is None:
            names = self._all_that_changed(before) if is_evicted else self._outputs(before)
        streams = map(os.path.basename, self._travelling_streams().values())  # the next launch adds to them
        files, places = [], Destinations()
        with _holding(OUTPUT_TRANSFER, "Check transfer_checkpoint_files."):
            for name in dict.fromkeys((*names, *streams)):
                kept_as = name if _stays_inside(name) else last_name(name)
                for path, below, is_folder in walk(os.path.join(self._path, name)):
                    place = os.path.normpath(os.path.join(kept_as, below))
                    if rival := places.rival(place, path, is_folder):
                        raise clash(OUTPUT_TRANSFER, self._path, rival, path, f"{place} in the checkpoint")
                    files.append((path, place))
            self._checkpoints.save(files)
            return self.resumed_from is None or self.resumed_from != self._checkpoints.fingerprint(files)

    def remove_checkpoint(self) -> str:
        """From its `checkpoint_destination`. Returns a notice if that failed."""
        if not (self._checkpoints and self._shape.checkpoint_destination):
            return ""
        return self._url_process.remove_checkpoint()

    def _restore_checkpoint(self) -> int | None:
        """Returns its fingerprint."""
        if not self._checkpoints:
            return None
        if self._allowance and self._checkpoints.may_have_one:
            raise TooSlow
        return self._checkpoints.restore()

    def _all_that_changed(self, before: dict[str, Any]) -> list[str]:
        """At any depth. A link to a file stands for that file. One to a folder may lead to a host's whole data."""
        now = dict(mirror.entries(self._path, self._own_names()))
        files = [name for name in now if os.path.isfile(os.path.join(self._path, name))]
        return mirror.made(before, now, files)

    def _prepare_mirror(self) -> None:
        if self._shape.mirrors_folder:
            os.makedirs(os.path.join(self._path, mirror.TEMPORARY), exist_ok=True)

    def _inputs(self) -> Iterator[Move]:
        """Each file and folder that comes in, with its name in the sandbox. A folder at a URL is not looked into."""
        shape, input = self._shape, self._task.input
        listed = [(local(self._outside(name)), self._arrives_as(name)) for name in shape.inputs]
        if input and not is_device(input):
            listed.insert(0, (local(input), last_name(input)))
        if shape.transfer_executable and shape.executable:
            listed.insert(0, (shape.executable, os.path.basename(shape.executable)))
        for source, name in listed:
            found = [(source, "", not name)] if is_url(source) else self._walk(source)
            for path, below, is_folder in found:
                yield Move(path, os.path.normpath(os.path.join(name, below)), is_folder)

    def _check_inputs(self) -> Destinations:
        places, asked = Destinations(), Destinations()
        for stream in (JOB_AD, MACHINE_AD, *self._travelling_streams().values()):
            name = os.path.basename(stream)
            places.rival(self._place(name), f"the sandbox's own {name}")
        for source, name, is_folder in self._inputs():
            self._claim(places, source, name, is_folder)
            if is_url(source) and (rival := asked.rival(urls.without_fragment(source), source)):
                cause = f"{shown(rival)} and {shown(source)} are one file, since a server is not told what follows #"
                raise Hold(INPUT_TRANSFER, f"{cause}. Write # as %23.", errno.EEXIST)
        return places

    def _claim(self, places: Destinations, source: str, name: str, is_folder: bool) -> None:
        if rival := places.rival(self._place(name), source, is_folder):
            raise clash(INPUT_TRANSFER, self._path, rival, source, f"{name} in the sandbox")

    def _place(self, name: str) -> str:
        return name.casefold() if self._ignores_case else name

    @cached_property
    def _ignores_case(self) -> bool:
        return os.path.exists(os.path.join(self._path, JOB_AD.upper()))

    def _unpack(self, folder: str, url: str, places: Destinations) -> None:
        """Move what came from a folder at a URL to the top of the sandbox."""
        for path, below, is_folder in list(walk(folder)) if os.path.isdir(folder) else ():
            self._claim(places, urls.below(url, below), below or ".", is_folder)
            if is_folder:
                os.makedirs(os.path.join(self._path, below), exist_ok=True)
            else:
                self._moved += os.path.getsize(path)
                os.rename(path, os.path.join(self._path, below))
        remove_tree(folder)

    def _walk(self, top: str) -> Iterator[tuple[str, str, bool]]:
        for count, found in enumerate(walk(top)):
            if self._allowance and (count > FEW_FILES or os.path.getsize(found[0]) > FEW_BYTES):
                raise TooSlow
            yield found

    def _listing(self, is_deep: bool = False) -> dict[str, list[int]]:
        """The size and time of each file at the top, or in a mirror at any depth."""
        if is_deep or self._shape.mirrors_folder:
            listing = {}
            for name, state in mirror.entries(self._path, self._own_names()):
                listing[name] = state
                if self._allowance and len(listing) > FEW_FILES:
                    raise TooSlow
            return listing
        entries = list(os.scandir(self._path))
        if self._allowance and len(entries) > FEW_FILES:
            raise TooSlow
        files = (entry for entry in entries if os.path.isfile(entry.path))
        return {entry.name: [entry.stat().st_size, entry.stat().st_mtime_ns] for entry in files}

    def _outputs(self, before: dict[str, Any]) -> list[str]:
        if self._shape.mirrors_folder:
            return mirror.made(before, self._listing(), self.named_outputs)
        if self._shape.outputs is not None:
            return [name for name in self._shape.outputs if name not in _STREAM_FILES]  # which come anyway
        ours = self._own_names()
        return sorted(
            name for name, state in self._listing().items() if name not in ours and before.get(name) != state
        )

    def _own_names(self) -> set[str]:
        executable = [os.path.basename(self.executable)] if self._shape.transfer_executable else []
        return {JOB_AD, MACHINE_AD, *_STREAM_FILES, *executable}

    def _stream_travels(self, path: str | None) -> bool:
        follows = self._shape.destination and not self._shape.streams_stay
        return bool(path and path != os.devnull and (follows or is_url(path)))

    def _travelling_streams(self) -> dict[str, str]:
        """By the name in the description, the file in the sandbox that takes its place meanwhile."""
        pairs = zip((self._task.output, self._task.error), self.streams()[1:])
        return {path: written for path, written in pairs if path and written and written != path}

    def _written_logs(self) -> dict[str, str]:
        """By real path, which of `output` and `error` it is. Nothing is lost with an empty one."""
        streams = {"error": self._task.error, "output": self._task.output}
        return {
            os.path.realpath(path): command
            for command, path in streams.items()
            if path and not self._stream_travels(path) and identity(path) and os.path.getsize(path)
        }

    def _outside(self, name: str) -> str:
        return name if is_url(name) else os.path.join(self._shape.folder, name)

    def _arrives_as(self, name: str) -> str:
        """A listed file's name at the other end. A trailing slash asks for a folder's contents."""
        if self._shape.preserve_paths and not is_url(name) and _stays_inside(name):
            return os.path.normpath(name)
        return last_name(name)

    def _target(self, name: str) -> str:
        """Where an output goes. A remap of a folder holds for what is in it."""
        remaps = {source.rstrip("/"): target for source, target in self._shape.remaps}
        head, rest = name, ""
        while head and head not in remaps:
            head, last = os.path.split(head)
            rest = f"{last}/{rest}" if rest else last
        if head:
            name = urls.for_upload(remaps[head])
            if rest or urls.ends_in_slash(name):
                name = urls.below(name, rest or os.path.basename(head))
            if is_url(name) or os.path.isabs(name):
                return local(name)
        return local(urls.below(urls.for_upload(self._outside(self._shape.destination or "")), name))

    def _named_targets(self) -> set[str]:
        names = [*map(self._arrives_as, self.named_outputs), *(name for name, _ in self._shape.remaps)]
        targets = map(self._target, filter(None, names))
        return {target if is_url(target) else os.path.realpath(target) for target in targets}

    def _plan_outputs(self, names: list[str]) -> tuple[list[Move], list[Exception]]:
        """What can be delivered with no harm to another file, and why the rest cannot."""
        moves: list[Move] = []
        faults: list[Exception] = []
        for name in names:
            arrives_as = self._arrives_as(name)
            try:
                for path, below, is_folder in self._walk(os.path.join(self._path, name)):
                    target = self._target(os.path.normpath(os.path.join(arrives_as, below)))
                    if "?" in os.path.join(arrives_as, below) and urls.would_cut_name(target):
                        faults.append(cut_name(target))
                    else:
                        moves.append(Move(os.path.normpath(path), target, is_folder))
            except OSError as error:
                faults.append(error)
        for path, written in self._travelling_streams().items():
            target = local(urls.for_upload(path)) if is_url(path) else self._target(os.path.basename(path))
            if os.path.getsize(written) or all(move.target != target for move in moves):
                moves.append(Move(written, target))
        refused = contested(moves, self._path, self._logs or {}, self._inputs())
        return [move for move in moves if move not in refused], [*refused.values(), *faults]

    def _deliver(self, moves: list[Move], faults: list[Exception]) -> None:
        delivered: dict[str, Move] = {}  # by a name without case, which only some file systems tell apart
        for move in moves:
            source, target, is_folder = move
            twin = move if is_folder else delivered.setdefault(target.casefold(), move)
            if twin.target != target and identity(target) and identity(target) == identity(twin.target):
                faults.append(clash(OUTPUT_TRANSFER, self._path, twin.source, source, target))
            elif twin is move or twin.target != target:
                try:
                    self._deliver_one(move)
                except OSError as error:
                    if error.errno in SHORTAGES:
                        raise
                    faults.append(error)  # the others would be lost with the sandbox

    def _deliver_one(self, move: Move) -> None:
        source, target, is_folder = move
        if not is_folder:
            is_stream = os.path.basename(source) in _STREAM_FILES  # which jobs may share
            self._rename = os.rename if is_stream else self.kept.put
            is_upload = is_url(target) and not (is_stream or self._allowance)
            if self._shape.mirrors_folder and not (is_stream or is_url(target) or self._is_declared(source)):
                self.kept.spare_unseen(source, target)
            self._send(source, self.kept.url_for(target) if is_upload else target)
        elif not is_url(target):
            self._spend(0)
            make_folder(source, target)

    def _is_declared(self, path: str) -> bool:
        return mirror.lies_in(os.path.relpath(path, self._path), self._declared)

    @cached_property
    def _declared(self) -> set[str]:
        return mirror.normalized((*self.named_outputs, *self._shape.inputs))

    def _send(self, source: str, target: str) -> None:
        source, target = local(source), local(target)
        if is_url(source) or is_url(target):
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
                make_folder(path, copy)
                continue
            is_input = copy.startswith(f"{self._path}/")
            if is_input:
                self.kept.note_input(path)
            if (
                is_input
                and not self._allowance
                and source in map(local, map(self._outside, self._shape.common_inputs))
            ):
                from .cache import HostCache, copy_through

                self._moved += copy_through(HostCache(*self._cache), source, path, copy)
            else:
                self._moved += copy_file(path, copy, self._rename)
            if is_input:
                # Or a change within one tick of the clock, to the same size, would not count as one.
                earlier = time.time() - _BACKDATE_SECONDS
                with suppress(OSError):
                    os.utime(copy, (earlier, earlier))

    def _fetch_urls(self, hold_code: int) -> None:
        if not self._urls:
            return
        pairs = move_by_plugins(self._urls, self._shape, self._path, hold_code)
        if pairs and hold_code == INPUT_TRANSFER:
            self._download(pairs)
        elif pairs:
            self._url_process.upload(pairs)
        self._moved += sum(os.path.getsize(end) for pair in self._urls for end in pair if os.path.isfile(end))

    def _download(self, pairs: list[tuple[str, str]]) -> None:
        self._link_facts = self._url_process.download(pairs, self._cache, will_be_sent=False).link_facts


@contextmanager
def _holding(code: int, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Inputs that do not fit will not fit later either, but finished work is worth waiting for.
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if error.errno in SHORTAGES and (code == OUTPUT_TRANSFER or not is_full):
            raise
        if is_full or (error.errno == errno.EFBIG and code == INPUT_TRANSFER):
            advice = "Make room, or set `scratch` in dagman.toml to a larger disk."
        where = error.filename2 or error.filename
        raise Hold(
            code, f"cannot transfer {where}: {error.strerror or error}. {advice}", error.errno
        ) from None


def _stays_inside(name: str) -> bool:
    return not os.path.isabs(name) and os.path.normpath(name).split("/")[0] != ".."
