"""The cache on each host: large inputs, kept for the user's other jobs and runs.

    BASE/dagman-cache-UID/v1/ORIGIN-FILE-STAMP          an entry: a padded line of JSON, and then the content
    BASE/dagman-cache-UID/v1/ORIGIN-FILE-STAMP.N.draft  one that a process is filling, and others wait for

The three parts of a name are digests, since a URL may be secret. An entry's time is that of its last use. A job gets
a copy, which is checked as it is made, so nothing here needs a lock or a sync. No fault of the cache is raised.
"""

from __future__ import annotations

import json
import os
import re
import stat
import threading
import time
import zlib
from contextlib import contextmanager, nullcontext, suppress
from io import BufferedReader
from typing import Any, BinaryIO, Callable, Iterator, NamedTuple, Optional, Tuple

from ..system import processes
from .copying import copy_file
from .scratch import remove_tree

VERSION = 1
LEAST_BYTES = 256 << 10  # below this, moving a file costs less than asking about it
SILENCE_SECONDS = 120.0  # after which a filler that shows no life is passed over
_HEADER_BYTES = 4096
_SHOWN_LETTERS = 300  # which fit the header even if each is escaped
_CHUNK = 1 << 18  # stays in the processor's cache from its reading to its writing
_MOST_ENTRIES = 2000  # each new one costs a look at all
_MOST_BYTES = 100 << 30  # by default, or else a tenth of the disk
_MOST_SPARED_BYTES = 5 << 30  # of the disk's free space, or else a tenth of the disk
_LONGEST_PAUSE = 0.5
_MOST_TRIES = 3
_HEADER_SECONDS = 10.0  # within which a filler signs its new draft
_NAME = re.compile(r"((\w{16})-\w{16})-\w{32}(?:\.(\d+)\.draft)?", re.ASCII)

#: The settings `cache` and `cache_size`, as the arguments of a `HostCache`.
CacheSettings = Tuple[Optional[str], Optional[int]]


class CacheSource(NamedTuple):
    """One version of one file. It holds no secret."""

    name: str  # of its entry
    size: int
    shown: str

    @property
    def origin(self) -> str:
        return self.name.partition("-")[0]


class CacheEntry(NamedTuple):
    source: str
    size: int
    last_used: float
    is_filling: bool


def origin_of(listed: str) -> str:
    """The first part of the names of all that comes from a URL or full path, as a job lists it."""
    return _digest(listed if "://" in listed else os.path.normpath(listed))[:16]


def source_of(listed: str, file: str, stamp: str, size: int, shown: str) -> CacheSource:
    """`file` tells apart the files of one `listed` folder, and `stamp` the versions of that file."""
    name = f"{origin_of(listed)}-{_digest(file)[:16]}-{_digest(f'{size} {stamp}')[:32]}"
    return CacheSource(name, size, shown[:_SHOWN_LETTERS])


def source_of_file(listed: str, path: str, file: BinaryIO) -> CacheSource | None:
    """For an open file on a disk. None if it is small, or is being written."""
    status = os.fstat(file.fileno())
    if status.st_size < LEAST_BYTES:
        return None
    # Within one tick of its file system's clock, it could change again and keep its times.
    tick = 0.05 if status.st_ctime_ns % 10**9 else 2.0
    if (age := time.time() - status.st_ctime) < tick:
        time.sleep(min(tick - age, tick))
    if stamp_of(os.fstat(file.fileno())) != stamp_of(status):
        return None
    return source_of(listed, f"{os.uname().nodename}:{path}", stamp_of(status), status.st_size, path)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class CacheDraft:
    """The claim to fill an entry, with the room for it. Call `close` whether or not `keep` was."""

    def __init__(self, path: str, entry: str, source: CacheSource) -> None:
        self._path, self._entry, self._source = path, entry, source
        self._file = open(path, "xb", buffering=0, opener=_open_private)  # noqa: SIM115

    def begin(self, make_room: Callable[[], bool]) -> bool:
        length = _HEADER_BYTES + self._source.size
        with suppress(OSError):
            self._write_header({"filler": [_pid_space(), os.getpid(), processes.identity(os.getpid())]})
            self._file.truncate(length)  # first, so that fillers at the same moment count each other
            if make_room():
                if hasattr(os, "posix_fallocate"):  # a quota shows now, before others have waited in vain
                    os.posix_fallocate(self._file.fileno(), 0, length)
                return True
        return False

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Show life for as long as the block takes, and close after it."""
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(SILENCE_SECONDS / 10):
                self.show_life()

        with suppress(RuntimeError):  # with no thread to be had, others may fetch it too
            threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self.close()

    def show_life(self) -> None:
        with suppress(OSError):
            os.utime(self._path)

    def keep(self, path: str) -> None:
        """Make the entry of this file, which is known to be the source's content."""
        with suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            facts = {"mode": status.st_mode & 0o777, "modified_ns": status.st_mtime_ns}
            self._file.seek(_HEADER_BYTES)
            size, crc = _copy_content(file, self._file, _first_crc(self._source, facts))
            if size == self._source.size and self._is_in_place():
                self._write_header({**facts, "crc32": crc})
                os.rename(self._path, self._entry)

    def close(self) -> None:
        if not self._file.closed:
            with suppress(OSError), self._file:
                if self._is_in_place():
                    os.unlink(self._path)

    def _is_in_place(self) -> bool:
        """It is not once another filler has taken over, or the cache was cleared."""
        return os.path.samestat(os.lstat(self._path), os.fstat(self._file.fileno()))

    def _write_header(self, facts: dict[str, Any]) -> None:
        header = json.dumps({"version": VERSION, "source": self._source.shown, **facts})
        os.pwrite(self._file.fileno(), f"{header:{_HEADER_BYTES - 1}}\n".encode(), 0)


class Lookup(NamedTuple):
    is_hit: bool
    draft: CacheDraft | None = None  # after a miss, if there is room: fetch the file, and `keep` it there


class HostCache:
    def __init__(self, base: str | None = None, limit: int | None = None) -> None:
        base = os.path.expandvars(os.path.expanduser(base or os.environ.get("DAGMAN_CACHE", "")))
        if not base.startswith("/") or "$" in base:  # none was named, or this host lacks the variable
            base = "/var/tmp" if os.access("/var/tmp", os.W_OK | os.X_OK) else "/tmp"
        self._limit = limit
        self._own = os.path.join(base, f"dagman-cache-{os.geteuid()}")
        self.folder = f"{self._own}/v{VERSION}"

    def fault(self) -> str:
        """Make the folder, or say why it cannot be used."""
        try:
            os.makedirs(self._own, 0o700, exist_ok=True)
            if not self._is_private():
                return f"{self._own} is not a folder that is yours alone"
            os.makedirs(self.folder, 0o700, exist_ok=True)
        except OSError as error:
            return f"cannot make {error.filename}: {error.strerror}"
        return ""

    def is_usable(self) -> bool:
        return self._limit != 0 and not self.fault()

    def limit(self) -> int:
        """Raises OSError if there is no folder."""
        disk = os.statvfs(self.folder)
        return min(disk.f_blocks * disk.f_frsize // 10, _MOST_BYTES) if self._limit is None else self._limit

    def look_up(self, source: CacheSource, target: str, may_fill: bool = True) -> Lookup:
        """Copy the file to the new name `target`, after waiting for any process that is fetching it."""
        if not self.is_usable():
            return Lookup(False)
        pause, tries = 0.01, 0
        with suppress(OSError):
            while tries < _MOST_TRIES:
                with suppress(FileNotFoundError):
                    if self._copy_out(source, target):
                        return Lookup(True)
                drafts = self._drafts_of(source)
                if any(map(self._is_being_filled, drafts)):
                    time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                elif os.path.lexists(self._path(source.name)):  # it has just come
                    tries += 1
                elif not may_fill or _HEADER_BYTES + source.size > self.limit():
                    break
                else:
                    with suppress(FileExistsError):
                        return Lookup(False, self._claim(source, drafts))
        return Lookup(False)

    @contextmanager
    def first_fetch(self, listed: str, shown: str) -> Iterator[bool]:
        """For what has no stamp yet. Gives True to the first process, and False to others once its block is over."""
        source, draft, pause = source_of(listed, "", "first fetch", 0, shown), None, 0.01
        fetching: list[str] = []
        with suppress(OSError):
            while self.is_usable() and not (draft or fetching):
                fetching = list(filter(self._is_being_filled, drafts := self._drafts_of(source)))
                with suppress(FileExistsError):
                    if not fetching and not (draft := self._claim(source, drafts)):
                        break
        while any(map(self._is_being_filled, fetching)):
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        with draft.filling() if draft else nullcontext():
            yield not fetching

    def entries(self) -> list[CacheEntry]:
        """The one that was used last comes first."""
        return [
            CacheEntry(
                str(self._header(name).get("source", "?")), _content_size(status), status.st_mtime, is_draft
            )
            for name, status in reversed(self._by_last_use())
            if not (is_draft := name.endswith(".draft")) or self._is_being_filled(name)
        ]

    def summary(self, clear: bool) -> dict[str, Any]:
        """What `dag cache` shows, after clearing it if asked."""
        if clear:
            self.clear()
        problem = self.fault()
        entries = [entry._asdict() for entry in self.entries()]
        return {
            "folder": self.folder,
            "limit": 0 if problem else self.limit(),
            "error": problem,
            "entries": entries,
        }

    def has_any_of(self, listed: str) -> bool:
        origin = origin_of(listed)
        return any(name.startswith(origin) and not name.endswith(".draft") for name, _ in self._by_last_use())

    def bytes_by_origin(self) -> dict[str, int]:
        held: dict[str, int] = {}
        for name, status in self._by_last_use() if self._limit != 0 else ():
            origin = name.partition("-")[0]
            held[origin] = held.get(origin, 0) + _content_size(status)
        return held

    def clear(self) -> None:
        """Safe while jobs run. What is being fetched stays."""
        for name, _ in self._by_last_use():
            if not self._is_being_filled(name):
                remove_tree(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def _drafts_of(self, source: CacheSource) -> list[str]:
        return [name for name in os.listdir(self.folder) if name.startswith(f"{source.name}.")]

    def _is_private(self) -> bool:
        status = os.lstat(self._own)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def _by_last_use(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(OSError):
            for name in filter(_NAME.fullmatch, os.listdir(self.folder) if self._is_private() else ()):
                with suppress(OSError):
                    found.append((name, os.lstat(self._path(name))))
        return sorted(found, key=lambda each: each[1].st_mtime_ns)

    def _header(self, name: str) -> dict[str, Any]:
        with suppress(OSError), _open_entry(self._path(name)) as file:
            return _read_header(file)
        return {}

    def _copy_out(self, source: CacheSource, target: str) -> bool:
        """False if the entry was damaged, and has been removed."""
        path = self._path(source.name)
        if not stat.S_ISREG(os.lstat(path).st_mode):
            remove_tree(path)
            return False
        with _open_entry(path) as entry:
            with suppress(OSError):
                os.utime(path)
            header = _read_header(entry)
            facts = {key: header.get(key) for key in ("mode", "modified_ns")}
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "xb", buffering=0, opener=_open_private) as copy:
                is_whole = False
                try:
                    size, crc = _copy_content(entry, copy, _first_crc(source, facts))
                    is_whole = (size, crc) == (source.size, header.get("crc32"))
                finally:
                    if not is_whole:
                        os.unlink(target)
            if is_whole:
                with suppress(OSError):  # Windows drives have no modes
                    os.utime(target, ns=(header["modified_ns"],) * 2)
                    os.chmod(target, header["mode"])
            elif os.path.samestat(os.lstat(path), os.fstat(entry.fileno())):  # and not a new one by now
                os.unlink(path)
        return is_whole

    def _is_being_filled(self, name: str) -> bool:
        if not (name.endswith(".draft") and _NAME.fullmatch(name)):
            return False
        with suppress(OSError):
            silence = abs(time.time() - os.lstat(self._path(name)).st_mtime)
            with suppress(KeyError, TypeError, ValueError):
                space, pid, identity = self._header(name)["filler"]
                is_gone = space == _pid_space() and processes.identity(pid) != identity
                return silence < SILENCE_SECONDS and not is_gone
            return silence < _HEADER_SECONDS
        return False

    def _claim(self, source: CacheSource, dead: list[str]) -> CacheDraft | None:
        """All who have found the same drafts dead try the same name, so one of them wins."""
        numbers = [int(found[3]) for found in map(_NAME.fullmatch, dead) if found]
        entry = self._path(source.name)
        draft = CacheDraft(f"{entry}.{max(numbers, default=0) + 1}.draft", entry, source)
        if os.path.lexists(entry):  # another has claimed, fetched and kept it since we looked
            draft.close()
            raise FileExistsError
        if draft.begin(lambda: self._make_room(source)):
            return draft
        draft.close()
        return None

    def _make_room(self, source: CacheSource) -> bool:
        """Drop dead drafts, the file's other versions, and then what was used longest ago."""
        same_file = source.name.rpartition("-")[0]
        droppable, filling_bytes = [], 0
        for name, status in self._by_last_use():
            if self._is_being_filled(name):
                filling_bytes += status.st_size
            elif name.endswith(".draft") or (name.startswith(same_file) and name != source.name):
                remove_tree(self._path(name))
            else:
                droppable.append((name, status.st_size))
        disk, droppable_bytes = os.statvfs(self.folder), sum(size for _, size in droppable)
        spared = min(disk.f_blocks * disk.f_frsize // 10, _MOST_SPARED_BYTES)
        # The job's own copy may need room on the same disk.
        excess = max(
            filling_bytes + droppable_bytes - self.limit(),
            spared + 2 * source.size - disk.f_bavail * disk.f_frsize,
        )
        is_short_of_space = disk.f_bavail * disk.f_frsize < spared
        has_room = excess <= droppable_bytes
        for count, (name, size) in enumerate(droppable if has_room or is_short_of_space else ()):
            if excess <= 0 and len(droppable) - count < _MOST_ENTRIES:
                break
            remove_tree(self._path(name))
            excess -= size
        return has_room


def copy_through(cache: HostCache, listed: str, source: str, target: str) -> int:
    """Like `copy_file`. A large file on another file system, such as a server's, is read once for each host."""
    with open(source, "rb") as file:
        is_far = cache.is_usable() and os.fstat(file.fileno()).st_dev != os.stat(cache.folder).st_dev
        cached_as = source_of_file(listed, source, file) if is_far else None
    is_hit, draft = cache.look_up(cached_as, target) if cached_as else (False, None)
    if not draft:
        return os.path.getsize(target) if is_hit else copy_file(source, target)
    with draft.filling():
        size = copy_file(source, target)
        with open(source, "rb") as file:
            if source_of_file(listed, source, file) == cached_as:
                draft.keep(target)
    return size


def _digest(text: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _pid_space() -> str:
    """Among which processes an id counts. The folder may be shared with other hosts and containers."""
    return f"{os.uname().nodename} {processes.pid_space()}"


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o600)


def _open_entry(path: str) -> BufferedReader:
    return open(path, "rb", opener=_open_private)


def _read_header(file: BinaryIO) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        header = json.loads(file.read(_HEADER_BYTES))
        if isinstance(header, dict) and header.get("version") == VERSION:
            return header
    return {}


def _first_crc(source: CacheSource, facts: dict[str, Any]) -> int:
    """So that the checksum also covers an entry's name and header."""
    return zlib.crc32(f"{source.name} {facts['mode']!r} {facts['modified_ns']!r}".encode())


def _copy_content(source: BufferedReader, target: BinaryIO, crc: int) -> tuple[int, int]:
    size, buffer = 0, memoryview(bytearray(_CHUNK))
    while data := buffer[: source.readinto(buffer)]:
        size, crc = size + len(data), zlib.crc32(data, crc)
        while data:
            data = data[target.write(data) :]
    return size, crc


def _content_size(status: os.stat_result) -> int:
    return max(status.st_size - _HEADER_BYTES, 0)
