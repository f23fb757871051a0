"""The journal: every fact of every run of a DAG, in one append-only file with one writer."""

import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from dagman.backend import Ended, Event, Started
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import sync_folder
from dagman.engine.facts import (
    DagClosed,
    DagOpened,
    DagReloaded,
    Fact,
    FilesSynced,
    Launched,
    ManagerStarted,
    NodeBegan,
    NodeDone,
    RunReported,
    RunStarted,
    Submitted,
)
from dagman.folder.layout import SUFFIX
from dagman.journal.private import REFERENCE_MARK, PrivateWriter, reveal
from dagman.journal.records import VERSION, decode, decode_all, encode, opening_of

_SYNC_SECONDS = 0.5
_BLOCK = 1 << 15
_OF_EVERY_JOB = frozenset((NodeBegan, Submitted, Launched, Started, Ended, NodeDone))
F = TypeVar("F")


class JournalWriter:
    """Facts reach the file at `flush`, so they survive the manager. They reach the disk in groups."""

    def __init__(self, path: str, sound_length: int) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        os.ftruncate(self._descriptor, sound_length)
        self.length = self._synced = sound_length
        self._unencoded: list[Fact] = []
        self._pending = bytearray()
        self._private = PrivateWriter(path)
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._keep_synced, name="journal", daemon=True)
        self._syncer.start()
        self._path = path

    def add(self, fact: Fact) -> None:
        """The facts of every job are encoded many at a time, which takes half as long while the code is in the
        processor's cache. Others are not kept waiting, since they may hold lists that change."""
        self._unencoded.append(fact)
        if type(fact) not in _OF_EVERY_JOB:
            self._encode()

    def flush(self) -> None:
        """After an error such as a full disk, calling it again goes on where it stopped."""
        if self._unencoded:
            self._encode()
        self._private.flush()
        while self._pending:
            written = os.pwrite(self._descriptor, self._pending, self.length)
            self.length += written
            del self._pending[:written]

    def sync(self) -> None:
        self.flush()
        self._sync_written()

    def sync_with_name(self) -> None:
        """Also the journal's entry in its folder, and all entries beside the DAG file, such as rescue files."""
        self.sync()
        folder = os.path.dirname(self._path)
        sync_folder(folder)
        sync_folder(os.path.dirname(folder))

    def close(self) -> None:
        self._closing.set()
        self._syncer.join()
        with suppress(OSError):
            self._sync_written()
        os.close(self._descriptor)
        self._private.close()

    def _encode(self) -> None:
        self._pending += b"".join(map(encode, map(self._private.hide, self._unencoded)))
        self._unencoded.clear()

    def _sync_written(self) -> None:
        if (length := self.length) > self._synced:
            self._private.sync()
            os.fsync(self._descriptor)
            self._synced = length

    def _keep_synced(self) -> None:
        while not self._closing.wait(_SYNC_SECONDS):
            with suppress(OSError):  # the next round tries again, and `sync` reports it
                self._sync_written()


class LastRun(NamedTuple):
    """What can be learned of a journal's newest run without replaying it."""

    started: RunStarted
    opened: DagOpened
    offset: int
    closed_dags: dict[int, DagClosed]
    reported: bool = False
    host: str = ""  # of its latest manager

    @property
    def ended(self) -> DagClosed | None:
        return self.closed_dags.get(self.opened.dag)


class Survey(NamedTuple):
    last_run: LastRun | None = None
    sound_length: int = 0  # up to the end of the last sound record
    torn_bytes: int = 0


def survey(path: str) -> Survey:
    """Find the newest run and a torn tail. A journal from a newer version is refused."""
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return Survey()
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                _check_version(path, text)
                length = _sound_length(text)
                run = _last_run(text, length)
                return Survey(run and _relocated(_revealed(run, path), path), length, len(text) - length)
    except FileNotFoundError:
        return Survey()


def last_sync(path: str, run: LastRun) -> FilesSynced | None:
    """None for a run of format 1, which has no such records."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = len(text)
        while (end := text.rfind(opening_of(FilesSynced), run.offset, end)) >= 0:
            if isinstance(fact := decode(text[end : text.find(b"\n", end) + 1]), FilesSynced):
                return fact
    return None


def run_id_at(path: str, offset: int) -> str | None:
    """Of the run that begins there, if one does. The journal may have been replaced since the place was noted."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(offset)
        if isinstance(fact := decode(file.readline()), RunStarted):
            return fact.run_id
    return None


def records_since(path: str, kind: type[F], offset: int) -> Iterator[tuple[int, F]]:
    """The records of one kind, each with its place, without reading the others."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while (offset := text.find(opening_of(kind), offset)) >= 0 and (end := text.find(b"\n", offset) + 1):
            if isinstance(fact := decode(text[offset:end]), kind):
                yield offset, fact
            offset = end


def all_runs(path: str) -> list[LastRun]:
    """The oldest first."""
    runs: list[LastRun] = []
    if end := survey(path).sound_length:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while run := _last_run(text, end):
                runs.append(_relocated(_revealed(run, path), path))
                end = run.offset
    return runs[::-1]


def time_of_last_decision(path: str) -> float:
    """By the clock of the manager that made it. Events may bear the time of another host."""
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _BLOCK))
        latest = map(decode, reversed(file.readlines()))
        return next((fact.time for fact in latest if fact and not isinstance(fact, Event)), 0)


def _revealed(run: LastRun, path: str) -> LastRun:
    closed_dags = {dag: reveal(closed, path) for dag, closed in run.closed_dags.items()}
    return run._replace(started=reveal(run.started, path), closed_dags=closed_dags)


def _relocated(run: LastRun, path: str) -> LastRun:
    """Where the DAG's folder was moved or copied, or is mounted elsewhere on this host, the run's paths follow it."""
    then, now = run.opened.files[0], os.path.abspath(os.path.dirname(path)).removesuffix(SUFFIX)
    if then == now or not os.path.dirname(path).endswith(SUFFIX):
        return run

    def moved(old: str) -> str:
        return os.path.normpath(
            os.path.join(os.path.dirname(now), os.path.relpath(old, os.path.dirname(then)))
        )

    folder = moved(run.started.folder)
    files = [os.path.relpath(file, folder) for file in (now, *map(moved, run.opened.files[1:]))]
    return run._replace(
        started=run.started._replace(folder=folder, options={**run.started.options, "files": files})
    )


def read_facts(
    path: str, offset: int = 0, on_damage: Callable[[Problem], None] | None = None
) -> Iterator[Fact]:
    """The facts from `offset` on. A torn tail is left out; damage before a sound record is an error, or is
    told to `on_damage`. The writer is never in the way, nor are we in its."""
    damage_at: int | None = None
    with open(path, "rb") as file:
        file.seek(offset)
        while lines := file.readlines(_BLOCK):
            if damage_at is None and (facts := decode_all(lines)):
                has_references = REFERENCE_MARK in b"".join(lines)
                yield from (reveal(fact, path) for fact in facts) if has_references else facts
                continue
            position = file.tell() - sum(map(len, lines))
            for line in lines:
                fact = decode(line)
                if fact is None:
                    damage_at = position if damage_at is None else damage_at
                    if not line.endswith(b"\n"):
                        return  # its rest may be on the way, and must not pass for a line of its own
                else:
                    if damage_at is not None:
                        if on_damage is None:
                            raise InvalidInput(_damage(path, damage_at))
                        on_damage(_damage(path, damage_at))
                        damage_at = None
                    yield reveal(fact, path)
                position += len(line)


def _damage(path: str, offset: int) -> Problem:
    with open(path, "rb") as file:
        line = 1 + sum(1 for _ in iter(lambda: file.readline() if file.tell() < offset else b"", b""))
    hint = (
        'Nothing was changed. With -DoRecovery, "dag submit" goes on from the sound records, and may repeat work that'
        " the damaged ones told of; with -force, it starts over."
    )
    return Problem("the journal is damaged here", Place(path, line), hint)


def _check_version(path: str, text: mmap.mmap) -> None:
    start = text.rfind(b'{"e":"RunStarted"')
    found = re.search(rb'"version":(\d+)', text[start : start + 200]) if start >= 0 else None
    if found:
        refuse_newer("journal", int(found[1]), VERSION, Place(path))


def _sound_length(text: mmap.mmap) -> int:
    end = text.rfind(b"\n") + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        if decode(text[start:end]):
            break
        end = start
    return end


def _records(text: mmap.mmap, kind: type[F], start: int, end: int) -> Iterator[F]:
    # Quotes inside a string are escaped, so a user's text cannot pass for the opening of a record.
    while (start := text.find(opening_of(kind), start, end)) >= 0:
        line_end = text.find(b"\n", start, end) + 1
        if isinstance(fact := decode(text[start:line_end]), kind):
            yield fact
        start = line_end


def _last_run(text: mmap.mmap, length: int) -> LastRun | None:
    """A run begins when its DAG is open: one that died before that has done nothing."""
    end = length
    while (offset := text.rfind(opening_of(RunStarted), 0, end)) >= 0:
        started = decode(text[offset : text.find(b"\n", offset) + 1])
        opened = next(_records(text, DagOpened, offset, end), None)
        if isinstance(started, RunStarted) and opened and not opened.parent:
            host = ""
            for manager in _records(text, ManagerStarted, offset, end):
                started, host = started._replace(options=manager.options or started.options), manager.host
            for reloaded in _records(text, DagReloaded, offset, end):
                if reloaded.dag == opened.dag:
                    opened = opened._replace(nodes=reloaded.size)
            closed = {each.dag: each for each in _records(text, DagClosed, offset, end)}
            reported = text.rfind(opening_of(RunReported), offset, end) >= 0
            return LastRun(started, opened, offset, closed, reported, host)
        end = offset
    return None
