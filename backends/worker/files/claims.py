"""Which job has written to a place, where the place itself cannot tell: a URL, or a file that may be an input.

Claims are lines that are only ever appended, to one of 256 files in the run's folder. They hold no name,
since a URL may be secret.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress


class Claim:
    def __init__(self, folder: str, place: str) -> None:
        import hashlib

        self._key = hashlib.sha256(os.fsencode(place)).hexdigest()[:24]
        self._path = os.path.join(folder, self._key[:2])

    def first_holder(self, since: float = 0.0) -> str | None:
        """The tag of the first launch that has made it since then."""
        with suppress(OSError), open(self._path, encoding="ascii", errors="replace") as file:
            for line in file:
                if line.startswith(self._key):
                    with suppress(ValueError):  # a power cut has torn it
                        _, when, tag = line.split()
                        if float(when) >= since:
                            return tag
        return None

    def take(self, tag: str, since: float = 0.0) -> bool:
        """False if another launch was first. A folder that takes no claims does not keep a job from its work."""
        if not self.first_holder(since):
            with suppress(OSError):
                _make_folder_like_its_parent(os.path.dirname(self._path))
                with open(self._path, "a", encoding="ascii") as file:
                    file.write(f"\n{self._key} {max(time.time(), since)!r} {tag}\n")
                os.chmod(self._path, os.stat(os.path.dirname(self._path)).st_mode & 0o666)
        return self.first_holder(since) in (tag, None)


def _make_folder_like_its_parent(folder: str) -> None:
    """So that whoever may run the DAG may add to it."""
    with suppress(OSError):
        os.mkdir(folder)
        os.chmod(folder, os.stat(os.path.dirname(folder)).st_mode & 0o7777)
