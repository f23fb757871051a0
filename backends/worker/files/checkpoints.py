"""Where a job's checkpoints go: numbered folders in the run's own, or its `checkpoint_destination`."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from typing import Iterable, Sequence

from ..protocol import Task
from ..system import disks
from .copying import copy_file, make_folder, walk
from .scratch import remove_tree
from .url_process import UrlProcess

_CHUNK = 1 << 20


class Checkpoints:
    def __init__(self, task: Task, sandbox: str, url_process: UrlProcess) -> None:
        assert task.checkpoints
        self._folder, self._sandbox = task.checkpoints, sandbox
        self._destination = url_process if task.shape.checkpoint_destination else None
        self._work = f"{sandbox}.checkpoint"  # in the private folder that holds the scratch folders

    @property
    def may_have_one(self) -> bool:
        return bool(self._destination or generations_in(self._folder))

    def save(self, files: Sequence[tuple[str, str]]) -> None:
        """Takes the path and the name of each file and folder. The last checkpoint stays until this one is whole."""
        if self._destination:
            self._destination.save_checkpoint(files, self._work)
            return
        folder, older = self._folder, generations_in(self._folder)
        remove_tree(f"{folder}/new")
        os.makedirs(folder, 0o700, exist_ok=True)  # as private as the sandbox
        os.mkdir(f"{folder}/new")
        _copy_all(files, f"{folder}/new")
        disks.sync([folder], local_disks=False)
        newest = f"{folder}/{max(older, default=0) + 1}"
        os.rename(f"{folder}/new", newest)
        disks.sync_name(newest)
        for generation in older:
            remove_tree(f"{folder}/{generation}")

    def restore(self) -> int | None:
        """Put the last whole one into the sandbox, and return its fingerprint. None if there is none."""
        names = self._bring_back()
        return (
            None if names is None else self.fingerprint((f"{self._sandbox}/{name}", name) for name in names)
        )

    @staticmethod
    def fingerprint(files: Iterable[tuple[str, str]]) -> int:
        """Of the names and contents, in any order. It tells whether a job has got on since its last checkpoint."""
        total = 0
        for path, name in files:
            if os.path.isfile(path):
                crc = zlib.crc32(os.fsencode(name))
                with open(path, "rb") as file:
                    while data := file.read(_CHUNK):
                        crc = zlib.crc32(data, crc)
                total += crc
        return total

    def _bring_back(self) -> list[str] | None:
        if self._destination:
            return self._destination.restore_checkpoint(self._sandbox, self._work)
        if not (generations := generations_in(self._folder)):
            return None
        files = [(path, name) for path, name, _ in walk(f"{self._folder}/{generations[-1]}")]
        _copy_all(files, self._sandbox)
        return [name for _, name in files]


def generations_in(folder: str | None) -> list[int]:
    """The numbers of the whole checkpoints in a job's folder of checkpoints, oldest first."""
    names = os.listdir(folder) if folder and os.path.isdir(folder) else []
    return sorted(int(name) for name in names if name.isdigit())


def _copy_all(files: Iterable[tuple[str, str]], folder: str) -> None:
    """Files keep their times, by which a program may find the latest of its own."""
    for path, name in files:
        if os.path.isdir(path):
            make_folder(path, os.path.join(folder, name))
        else:
            copy_file(path, copy := os.path.join(folder, name))
            with suppress(OSError):
                os.utime(copy, ns=(os.stat(path).st_mtime_ns,) * 2)
