"""Which host has which launch. It is on disk before the host hears of it, so the next manager knows whom to ask,
and knows that a launch which is not listed was never sent.

    ["dagman-ssh", VERSION, RUN_ID]
    [HOST, WHETHER ITS FILES TRAVEL, [TAG, ...], ITS FOLDER, ITS OWN NAME]     any number; later ones win

Version 1 has no OWN NAME.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from dagman._backends.worker.protocol import line
from dagman.backend import Context
from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.whole_files import sync

_FORMAT = "dagman-ssh"
_VERSION = 2
_REWRITE_BYTES = 1 << 20


class Placement(NamedTuple):
    host: str
    travels: bool
    folder: str  # the host's setting, under which its records lie
    own_name: str = ""  # what the machine called itself, since one name can lead to several


def path_of(context: Context) -> str:
    return os.path.join(context.folder, "placements")


class Placements:
    def __init__(self, context: Context) -> None:
        self.path = path_of(context)
        self.live: dict[str, Placement] = {}
        self.is_damaged = False  # then a launch that is not listed may have been sent all the same
        self._run_id = context.run_id
        self._descriptor = -1
        self._room = 0  # bytes, until the file is written anew

    def read(self, tags: Iterable[str]) -> None:
        """Take up what an earlier manager wrote of these launches."""
        try:
            with open(self.path, "rb") as file:
                lines = file.read().split(b"\n")[:-1]  # a torn last line was never acted on
        except FileNotFoundError:
            return
        except OSError as error:
            raise InvalidInput(Problem(f"cannot read: {error.strerror}", Place(self.path))) from None
        wanted = set(tags)
        self.is_damaged = not lines
        for text in lines:
            try:
                first, second, third, *rest = json.loads(text)
                if isinstance(third, list):
                    placement = Placement(first, second, *rest)
                    self.live.update(dict.fromkeys(wanted.intersection(third), placement))
                elif second > _VERSION:
                    message = "this file was written by a newer version of dagman"
                    raise InvalidInput(
                        Problem(message, Place(self.path), "Upgrade dagman to go on with this run.")
                    )
                elif third != self._run_id:
                    return
            except (ValueError, TypeError, RecursionError):
                self.is_damaged = True

    def add(self, placed: Mapping[str, Placement]) -> None:
        """Returns once they are durable, or raises OSError."""
        try:
            if self._room <= 0:
                self._rewrite({**self.live, **placed})
            elif placed:
                self._room -= _write(self._descriptor, _lines(placed))
        except OSError:
            self._room = 0
            raise
        self.live.update(placed)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            if not self.live:
                with suppress(OSError):
                    os.unlink(self.path)

    def _rewrite(self, placed: Mapping[str, Placement]) -> None:
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(f"{self.path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            size = _write(descriptor, line((_FORMAT, _VERSION, self._run_id)) + _lines(placed))
            os.rename(f"{self.path}.new", self.path)
            descriptor, self._descriptor = self._descriptor, descriptor
        finally:
            if descriptor >= 0:
                os.close(descriptor)
        for each in (folder, os.path.dirname(folder)):
            with suppress(OSError):  # not every file system can
                sync(each)
        self._room = _REWRITE_BYTES + size


def _lines(placed: Mapping[str, Placement]) -> bytes:
    tags: dict[Placement, list[str]] = {}
    for tag, placement in placed.items():
        tags.setdefault(placement, []).append(tag)
    return b"".join(line((host, travels, theirs, *rest)) for (host, travels, *rest), theirs in tags.items())


def _write(descriptor: int, data: bytes) -> int:
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    os.fsync(descriptor)
    return len(data)
