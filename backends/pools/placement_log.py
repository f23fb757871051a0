"""Which host has which launch. It is on disk before the host hears of it, so the next manager knows whom to ask,
and knows that a launch which is not listed was never sent.

    [FORMAT, VERSION, RUN_ID]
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
from dagman.common.versions import refuse_newer
from dagman.common.whole_files import replace_file, sync_folder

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
    def __init__(self, context: Context, format_name: str = "dagman-pools") -> None:
        self.path = path_of(context)
        self.live: dict[str, Placement] = {}
        self.is_damaged = False  # then a launch that is not listed may have been sent all the same
        self._header = format_name, _VERSION, context.run_id
        self._is_ours = False  # whether this manager has written the file
        self._bytes_until_rewrite = 0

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
                    continue
                refuse_newer("list of placements", second, _VERSION, Place(self.path))
                if third != self._header[2]:  # it is another run's
                    return
            except (ValueError, TypeError, RecursionError):
                self.is_damaged = True

    def add(self, placed: Mapping[str, Placement]) -> None:
        """Returns once they are durable, or raises OSError."""
        try:
            if self._bytes_until_rewrite <= 0:
                self._rewrite({**self.live, **placed})
            elif placed:
                with open(self.path, "ab") as file:
                    self._bytes_until_rewrite -= file.write(_lines(placed))
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            self._bytes_until_rewrite = 0
            raise
        self.live.update(placed)

    def close(self) -> None:
        if self._is_ours and not self.live:
            with suppress(OSError):
                os.unlink(self.path)

    def _rewrite(self, placed: Mapping[str, Placement]) -> None:
        folder, data = os.path.dirname(self.path), line(self._header) + _lines(placed)
        os.makedirs(folder, exist_ok=True)
        replace_file(self.path, [data], durable=True)
        sync_folder(os.path.dirname(folder))
        self._is_ours, self._bytes_until_rewrite = True, _REWRITE_BYTES + len(data)


def _lines(placed: Mapping[str, Placement]) -> bytes:
    tags: dict[Placement, list[str]] = {}
    for tag, placement in placed.items():
        tags.setdefault(placement, []).append(tag)
    return b"".join(line((host, travels, theirs, *rest)) for (host, travels, *rest), theirs in tags.items())
