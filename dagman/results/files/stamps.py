"""Looking at the files and folders of this machine."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dagman.folder.layout import SUFFIX, RunFolder
from dagman.results.files.listings import Listings, folder_of
from dagman.results.files.swaps import FileIdentities, project_identity
from dagman.results.records.record import ABSENT, LOT, PRESENT, Stamp, digest_of

LARGEST_READ = 4 << 20  # a larger file is known by its size and time, and as an input by samples too
_LARGEST_FOLDER_READ = 32 << 20
_LARGEST_GUESSABLE = 1024  # the digest of so short a text could be used to guess a password in it
_SETTLED_NS = 50_000_000  # until a file is this old, it can change again within one tick of its clock
ANY_TIME = -1.0  # as `since`: the last listing of a folder will do, even for another pattern
_MOST_REMEMBERED = 20_000
_LEFT_BY_TOOLS = ("__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints")  # no part of a folder
_BLOCK = 1 << 18
_SAMPLE = 1 << 14
_MOST_FILES_SAMPLED = 100  # of one folder
_SAMPLED = "~"  # before a digest that is not of all the content


class _FolderWalk(NamedTuple):
    began: float
    stamp: Stamp
    identities: FileIdentities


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
        self._folders: dict[str, _FolderWalk] = {}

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
        stamp = self.stamp_of_input(key)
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
        """A large file, or one in a folder, may be swapped for one of the same size and time. Samples tell most
        such, and `is_same_input` the others, by what follows a blank in the digest."""
        now = self.stamp(key, since)
        is_known_by_content = now.digest or now.size <= LARGEST_READ
        if now.size < 0 or (is_known_by_content and key not in self._folders):
            return now
        content = now.digest or self._samples(key, now)
        if content and (identities := self._identities(key, now)):
            return now._replace(digest=f"{content} {identities.spelled(project_identity(self._journal))}")
        return now

    def _identities(self, key: str, now: Stamp) -> FileIdentities | None:
        """Of what `now` is a glance at."""
        if (walk := self._folders.get(key)) and walk.stamp[:3] == now[:3]:
            return walk.identities
        with suppress(OSError):
            identities = FileIdentities()
            identities.add(path := self.path(key), os.stat(path))
            return identities
        return None

    def _samples(self, key: str, now: Stamp) -> str:
        """Their digest, which is empty for a file that cannot be read."""
        if (known := self._sampled.get(key)) and known[:3] == now[:3]:
            return known.digest
        if key in self._folders and not os.path.isfile(self.path(key)):
            names = [name for name, found in self.files_in(key) if not self._may_be_secret(found)]
            samples = digest_of(
                [*map(self._samples_of_file, names[:: len(names) // _MOST_FILES_SAMPLED + 1])]
            )
        else:
            samples = self._samples_of_file(key)
        digest = samples and _SAMPLED + samples
        if time.time_ns() - now.changed_ns > _SETTLED_NS:
            if len(self._sampled) >= _MOST_REMEMBERED:
                self._sampled.clear()
            self._sampled[key] = now._replace(digest=digest)
        return digest

    def _samples_of_file(self, key: str) -> str:
        """With the name that a link leads to."""
        path = self.path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                places = (0, size // 2, max(size - _SAMPLE, 0))
                samples = [os.pread(file.fileno(), _SAMPLE, place) for place in places]
        except OSError:
            return ""
        name = os.path.basename(os.path.realpath(path) if os.path.islink(path) else path)
        return hashlib.sha256(b"".join([*samples, os.fsencode(name)])).hexdigest()[:20]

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

    def is_untouched(self, key: str, now: Stamp, then: Stamp) -> bool:
        """`now` is a glance at the file. A folder keeps its latest ctime when an older one is moved into it."""
        if now[:3] != then[:3]:
            return False
        walk, identity = self._folders.get(key), then.digest.partition(" ")[2]
        return not (walk and identity) or walk.identities.are_untouched_since(identity)

    def is_as(self, key: str, now: Stamp, then: Stamp) -> bool:
        """`now` is a glance at the file. One that was only touched or copied counts as the same."""
        if now.size != then.size:
            return False
        content, has_same_time = then.digest.partition(" ")[0], now.modified_ns == then.modified_ns
        if not content or self.is_untouched(key, now, then):
            return has_same_time
        if is_sampled(then):
            return has_same_time and self._samples(key, now) in ("", content)
        digest = self.stamp(key, 0, then.size).digest  # none if it has been made private since
        return digest == content if digest else has_same_time

    def is_same_input(self, key: str, now: Stamp, then: Stamp, was_running: Callable[[float], bool]) -> bool:
        """As `is_as`, and it was not swapped. `was_running` tells whether a run was going on at some time."""
        if not self.is_as(key, now, then):
            return False
        if not is_sampled(then) or self.is_untouched(key, now, then):
            return True
        identities, during_a_run = self._identities(key, now), was_running(now.changed_ns / 1e9)
        return identities is None or not identities.were_swapped_since(
            then.digest.partition(" ")[2], project_identity(self._journal), during_a_run=during_a_run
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
        if (known := self._folders.get(key)) and known.began > since:
            return known.stamp
        began, names, size, identities = time.time(), hashlib.blake2b(digest_size=6), 0, FileIdentities()
        for name, found in self.files_in(key, may_be_old=since == ANY_TIME):
            names.update(f"{name!a} {found.st_size} {found.st_mtime_ns}".encode())
            size += found.st_size
            identities.add(self.path(name), found)
        stamp = Stamp(size, int.from_bytes(names.digest()), identities.changed_ns)
        if not (known and identities.are_untouched_since(known.identities.spelled(""))):
            self._digests.pop(key, None)
            self._sampled.pop(key, None)
        if len(self._folders) >= _MOST_REMEMBERED:
            self._folders.clear()
        self._folders[key] = _FolderWalk(began, stamp, identities)
        return stamp

    def _read_several(self, key: str, glance: Stamp) -> Stamp:
        if glance.size > _LARGEST_FOLDER_READ:
            return glance
        stamps = (
            (name, self._read(name, _LARGEST_FOLDER_READ) or Stamp(at.st_size, at.st_mtime_ns))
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


def is_sampled(stamp: Stamp) -> bool:
    return stamp.digest.startswith(_SAMPLED)
