"""Looking at the files and folders of this machine."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dagman.folder.layout import SUFFIX, RunFolder
from dagman.results import swaps
from dagman.results.listings import Listings, folder_of
from dagman.results.record import ABSENT, LOT, PRESENT, Stamp, digest_of

LARGEST_READ = 4 << 20  # a larger file is known by its size and time, and as an input by samples too
_LARGEST_FOLDER_READ = 32 << 20
_LARGEST_GUESSABLE = 1024  # the digest of so short a text could be used to guess a password in it
_SETTLED_NS = 50_000_000  # until a file is this old, it can change again within one tick of its clock
ANY_TIME = -1.0  # as `since`: the last listing of a folder will do, even for another pattern
_MOST_REMEMBERED = 20_000
_LEFT_BY_TOOLS = ("__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints")  # no part of a folder
_BLOCK = 1 << 18
_SAMPLE = 1 << 14
_SAMPLED = "~"  # before a digest that is not of all the content


class Stamper:
    """Files go by keys, which stay the same when the DAG's folder is moved or copied."""

    def __init__(self, folder: RunFolder) -> None:
        self._base = os.path.join(os.path.dirname(folder.dag_file), "")
        self._folder = self._base[:-1]
        self._real_base = os.path.join(os.path.realpath(self._base), "")
        name = os.path.basename(folder.dag_file)
        # What a run writes by itself is not part of a folder that happens to hold it.
        self._own_names = (f"{name}.", f"{name.removesuffix('.dag')}.files", ".dagman-runs")
        self.listings = Listings(self._base)
        self._journal = folder.journal
        self._digests: dict[str, Stamp] = {}
        self._sampled: dict[str, Stamp] = {}
        self._folders: dict[str, tuple[float, Stamp]] = {}  # with when each was walked

    @property
    def has_walked_folders(self) -> bool:
        return bool(self._folders)

    def key(self, path: str, folder: str = "") -> str:
        path = path if path[0] == "/" else f"{folder}/{path}"
        if "/../" in path:  # where that leads depends on links
            head, tail = os.path.split(path.rstrip("/"))
            path = os.path.join(os.path.realpath(head), tail)
            if path.startswith(self._real_base):
                path = self._base + path[len(self._real_base) :]
        if "/." in path or "//" in path or path[-1] == "/":
            path = os.path.normpath(path)
        return path.removeprefix(self._base) if path != self._folder else "."

    def path(self, key: str) -> str:
        return key if key[0] == "/" else self._base + key

    def exists(self, key: str) -> bool:
        return os.access(self.path(key), os.F_OK) or key.startswith(LOT)

    def inode(self, key: str) -> int:
        try:
            return os.stat(self.path(key)).st_ino
        except OSError:
            return 0

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(self.path(key))

    def stamp_of_file(self, key: str) -> Stamp | None:
        """None unless it is a plain file."""
        path = self.path(key)
        return (
            self.stamp_of_input(key)
            if "\0" not in path and os.access(path, os.F_OK) and os.path.isfile(path)
            else None
        )

    def stamp_of_program(self, key: str) -> Stamp | None:
        """None unless it is a plain file, or a pattern that some fit."""
        if "*" not in key:
            return self.stamp_of_file(key)
        stamp = self.stamp(key)
        return stamp if stamp.changed_ns else None

    def glance(self, key: str, since: float = float("inf")) -> Stamp:
        """Without reading a file. A folder is not walked again if it was after the time `since`."""
        try:
            found = os.stat(key if key[0] == "/" else self._base + key)
        except (OSError, ValueError):
            if "*" in key:
                return self._of_several(key, since)
            return PRESENT if key.startswith(LOT) else ABSENT
        if stat.S_ISREG(found.st_mode):
            return tuple.__new__(Stamp, (found.st_size, found.st_mtime_ns, found.st_ctime_ns, ""))
        return self._of_several(key, since) if stat.S_ISDIR(found.st_mode) else PRESENT

    def stamp(self, key: str, since: float = float("inf"), largest: int = LARGEST_READ) -> Stamp:
        """With a digest, unless that would take long."""
        now = self.glance(key, since)
        if now.size < 0:
            return now
        if (
            (known := self._digests.get(key))
            and known[:3] == now[:3]
            and (known.digest or now.size > largest)
        ):
            return known
        now = self._read(key, largest) or self._read_several(key, now)
        if time.time_ns() - now.changed_ns > _SETTLED_NS:
            if len(self._digests) >= _MOST_REMEMBERED:
                self._digests.clear()
            self._digests[key] = now
        return now

    def stamp_of_input(self, key: str, since: float = float("inf")) -> Stamp:
        """A large file may be swapped for one of the same size and time. Samples tell most such, with the name
        that a link leads to, and `was_swapped` the others."""
        now = self.stamp(key, since)
        if now.digest or now.size <= LARGEST_READ:
            return now
        if (known := self._sampled.get(key)) and known[:3] == now[:3]:
            return known
        if samples := self._digest_of_samples(key, now.size):
            with suppress(OSError):
                identity = swaps.identity_of(os.stat(self.path(key)), os.path.dirname(self._journal))
                now = now._replace(digest=f"{samples} {identity}")
        if time.time_ns() - now.changed_ns > _SETTLED_NS:
            if len(self._sampled) >= _MOST_REMEMBERED:
                self._sampled.clear()
            self._sampled[key] = now
        return now

    def _digest_of_samples(self, key: str, size: int) -> str:
        """Empty for a folder, and for a file that cannot be read."""
        path = self.path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                places = (0, size // 2, size - _SAMPLE)
                samples = [os.pread(file.fileno(), _SAMPLE, place) for place in places]
        except OSError:
            return ""
        name = os.path.basename(os.path.realpath(path) if os.path.islink(path) else path)
        return _SAMPLED + hashlib.sha256(b"".join([*samples, os.fsencode(name)])).hexdigest()[:20]

    def are_untouched(self, files: Mapping[str, Sequence[Any]]) -> bool:
        """Whether each is a plain file with the very size and times of its stamp."""
        try:
            for key, (size, modified_ns, changed_ns, _) in files.items():
                found = os.stat(key if key[0] == "/" else self._base + key)
                if (
                    found.st_ctime_ns != changed_ns
                    or found.st_mtime_ns != modified_ns
                    or found.st_size != size
                ):
                    return False
        except OSError:
            return False
        return True

    def is_as(self, key: str, now: Stamp, then: Stamp) -> bool:
        """`now` is a glance at the file. One that was only touched or copied counts as the same."""
        if now.size != then.size:
            return False
        if now.modified_ns == then.modified_ns and (now.changed_ns == then.changed_ns or not then.digest):
            return True
        if not then.digest:
            return False
        if then.digest.startswith(_SAMPLED):
            return now.modified_ns == then.modified_ns and self._digest_of_samples(key, now.size) in (
                "",
                then.digest.partition(" ")[0],
            )
        digest = self.stamp(key, 0, then.size).digest  # none if it has been made private since
        return digest == then.digest if digest else now.modified_ns == then.modified_ns

    def was_swapped(self, key: str, then: Stamp, *, during_a_run: bool) -> bool:
        """Of a file that `is_as` it was, but for its ctime."""
        identity, run_folder = then.digest.partition(" ")[2], os.path.dirname(self._journal)
        return bool(identity) and swaps.was_swapped(
            self.path(key), identity, run_folder, during_a_run=during_a_run
        )

    def files_in(self, key: str, *, may_be_old: bool = False) -> Iterator[tuple[str, os.stat_result]]:
        """Of a folder at any depth, or of all that a `*` stands for, by key and in a fixed order."""
        is_pattern = "*" in key and not self.exists(key)
        unseen = [key]
        if is_pattern:
            fitting = self.listings.fitting(key, may_be_old=may_be_old)
            self.listings.names_read[folder_of(key)] += len(fitting)
            unseen = sorted(each for each in fitting if self._counts(os.path.basename(each)))
        entered = set()
        while unseen:
            with suppress(OSError):
                found = os.stat(path := self.path(name := unseen.pop()))
                if stat.S_ISREG(found.st_mode):
                    yield name, found
                elif stat.S_ISDIR(found.st_mode):
                    if (found.st_dev, found.st_ino) in entered and os.path.islink(path):
                        continue
                    entered.add((found.st_dev, found.st_ino))
                    prefix = "" if name == "." else os.path.join(name, "")
                    unseen += (prefix + each for each in sorted(os.listdir(path)) if self._counts(each))

    def _counts(self, name: str) -> bool:
        return not (
            name in _LEFT_BY_TOOLS or name.startswith(self._own_names) or name.endswith(f".dag{SUFFIX}")
        )

    def _of_several(self, key: str, since: float) -> Stamp:
        if (known := self._folders.get(key)) and known[0] > since:
            return known[1]
        began, names, size, changed = time.time(), hashlib.blake2b(digest_size=6), 0, 0
        for name, found in self.files_in(key, may_be_old=since == ANY_TIME):
            names.update(f"{name!a} {found.st_size} {found.st_mtime_ns}".encode())
            size, changed = size + found.st_size, max(changed, found.st_ctime_ns)
        stamp = Stamp(size, int.from_bytes(names.digest()), changed)
        if len(self._folders) >= _MOST_REMEMBERED:
            self._folders.clear()
        self._folders[key] = began, stamp
        return stamp

    def _read_several(self, key: str, glance: Stamp) -> Stamp:
        if glance.size > _LARGEST_FOLDER_READ:
            return glance
        stamps = (
            (name, self._read(name, LARGEST_READ) or Stamp(at.st_size, at.st_mtime_ns))
            for name, at in self.files_in(key)
        )
        return glance._replace(digest=digest_of([(name, each.digest or each[:2]) for name, each in stamps]))

    def _read(self, key: str, largest: int) -> Stamp | None:
        """None unless it is a plain file that can be read. Opening it also makes NFS ask its server."""
        try:
            descriptor = os.open(self.path(key), os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode):
                return None
            if found.st_size > largest or self._may_be_secret(found):
                return Stamp(found.st_size, found.st_mtime_ns, found.st_ctime_ns)
            content = hashlib.sha256()
            while block := os.read(descriptor, min(_BLOCK, found.st_size + 1)):
                content.update(block)
                if len(block) == found.st_size:
                    break
            return Stamp(found.st_size, found.st_mtime_ns, found.st_ctime_ns, content.hexdigest()[:20])
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def _may_be_secret(self, found: os.stat_result) -> bool:
        """Whether it is short, and closed to some who can read the journal."""
        closed_to = ~found.st_mode & (stat.S_IRGRP | stat.S_IROTH)
        if not closed_to or found.st_size > _LARGEST_GUESSABLE or not os.path.exists(self._journal):
            return False
        return bool(closed_to & os.stat(self._journal).st_mode)
