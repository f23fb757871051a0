"""One job's checkpoint at its `checkpoint_destination`.

A checkpoint is a tar file that ends in the line `dagman-checkpoint VERSION TIME SHA256`, with the digest of all before
that line. Two names take turns, so that the last whole one outlasts a kill even in a store that writes in place, and
no store has to list a folder.
"""

import hashlib
import os
import re
import shutil
import tarfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from dagman._backends.worker.files.scratch import remove_tree
from dagman.common.problems import DagmanError
from dagman.common.transfer_errors import NotFound, PermanentError, TransferError
from dagman.transfers import CheckpointPlace
from stork.fetch import Fetcher
from stork.protocols.chunks import CHUNK
from stork.transfer.driver_cache import BorrowedDrivers, DriverCache
from stork.transfer.file_copy import discard
from stork.transfer.folders import Pair, find
from stork.urls import Url

VERSION = 1
_NAMES = ("checkpoint-a.tar", "checkpoint-b.tar")
_TAG = "checkpoint"  # always the same, so that a save replaces the partial file of one that was killed
_LAST_LINE = re.compile(rb"dagman-checkpoint (\d+) ([0-9.]+) ([0-9a-f]{64})\n\Z")
_LONGEST_LINE = 512


class CheckpointStore:
    """Each `work` is a free name for a local folder. Methods raise TransferError or OSError."""

    def __init__(self, fetcher: Fetcher, folder: Url) -> None:
        self._fetcher, self._folder = fetcher, folder
        self._urls = [folder.child(name) for name in _NAMES]

    def save(self, work: str, files: Sequence[Sequence[str]]) -> None:
        with _work_folder(work):
            present = self._present()
            if len(present) > 1:  # a save was cut short
                present = [self._fetch_newest(present, work)]
            _pack(files, path := f"{work}/new")
            free = next(url for url in self._urls if url not in present)
            self._fetcher.copy([Pair(Url.parse(path), free, None)], tag=_TAG, verify=True)
        for url in present:
            with suppress(TransferError):  # the newer one wins all the same
                self._delete(url)

    def restore(self, work: str, folder: str) -> list[str] | None:
        if not (present := self._present()):
            return None
        with _work_folder(work):
            return _unpack(f"{work}/{self._fetch_newest(present, work).name}", folder)

    def remove(self) -> None:
        for url in self._present():
            self._delete(url)
        drivers = self._fetcher.drivers
        with suppress(TransferError):
            for url in self._urls:
                discard(drivers, url, _TAG)
            with BorrowedDrivers(drivers) as loan, loan.borrow(self._folder) as driver:
                driver.remove_folder(self._folder)

    def _present(self) -> list[Url]:
        drivers = self._fetcher.drivers
        return [url for url in self._urls if self._fetcher.briefly(partial(find, drivers, url))]

    def _fetch_newest(self, present: list[Url], work: str) -> Url:
        """Of the whole ones. Each is left in `work` under its name."""
        self._fetcher.copy([Pair(url, Url.parse(f"{work}/{url.name}"), None) for url in present])
        times = {url: saved for url in present if (saved := _time_if_whole(f"{work}/{url.name}", url))}
        if not times:
            advice = "Put back a whole copy, or delete it to have the job start afresh."
            raise PermanentError(f"this checkpoint is damaged. {advice}", present[0])
        return max(times, key=times.__getitem__)

    def _delete(self, url: Url) -> None:
        def delete() -> None:
            with (
                suppress(NotFound),
                BorrowedDrivers(self._fetcher.drivers) as loan,
                loan.borrow(url) as driver,
            ):
                driver.remove(url)

        self._fetcher.briefly(delete)


def remove_all(
    drivers: DriverCache, places: Collection[CheckpointPlace], seconds: float
) -> dict[CheckpointPlace, str]:
    """Returns why for each that stays. A destination that has failed is not waited for again."""
    fetcher = Fetcher(drivers, {"max_retry": 1, "stall_timeout": seconds})
    faults: dict[str, str] = {}  # by destination
    left = {}
    for destination, name in places:
        try:
            if destination not in faults:
                CheckpointStore(fetcher, Url.parse(destination).child(name)).remove()
        except DagmanError as error:
            faults[destination] = str(error)
        if destination in faults:
            left[destination, name] = faults[destination]
    return left


@contextmanager
def _work_folder(path: str) -> Iterator[None]:
    remove_tree(path)
    os.mkdir(path, 0o700)
    try:
        yield
    finally:
        remove_tree(path)


def _pack(files: Sequence[Sequence[str]], path: str) -> None:
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for source, name in files:
                archive.add(source, name, recursive=False)
        digest = _digest(file, file.tell())
        file.write(f"dagman-checkpoint {VERSION} {time.time():.6f} {digest}\n".encode())


def _time_if_whole(path: str, url: Url) -> float | None:
    with open(path, "rb") as file:
        start = file.seek(max(os.path.getsize(path) - _LONGEST_LINE, 0))
        if not (line := _LAST_LINE.search(file.read())):
            return None
        if int(line[1]) > VERSION:
            raise PermanentError("a newer version of dagman saved this checkpoint. Upgrade to go on.", url)
        return float(line[2]) if _digest(file, start + line.start()) == line[3].decode() else None


def _digest(file: BinaryIO, length: int) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while length and (data := file.read(min(length, CHUNK))):
        digest.update(data)
        length -= len(data)
    return digest.hexdigest()


def _unpack(path: str, folder: str) -> list[str]:
    """Returns the names. Files keep their times, by which a program may find the latest of its own."""
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            is_inside = not os.path.isabs(member.name) and ".." not in member.name.split("/")
            if not (is_inside and (member.isfile() or member.isdir())):
                raise PermanentError(f"the checkpoint holds {member.name!r}, which no job can have saved")
            target = os.path.join(folder, member.name)
            if member.isdir():
                os.makedirs(target, member.mode & 0o777 | 0o700, exist_ok=True)
                continue
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(target)  # an input, which may be read-only
            content = archive.extractfile(member)
            assert content
            with open(target, "xb") as file:
                shutil.copyfileobj(content, file, CHUNK)
            with suppress(OSError):  # Windows drives have no modes
                os.utime(target, (member.mtime, member.mtime))
                os.chmod(target, member.mode & 0o777)
        return archive.getnames()
