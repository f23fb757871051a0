"""Where links lead. A temporary file may be read under another name, as when `scratch` is a link to a large disk."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from dagman.common.paths import folders_above
from dagman.results.files.stamps import Stamper

_MOST_REMEMBERED = 4096
_MOST_HOPS = 40  # after which Linux, too, gives up


class RealKeys:
    def __init__(self, stamper: Stamper) -> None:
        self._stamper = stamper
        self._base = os.path.realpath(stamper.path("."))
        self._real_folder = lru_cache(_MOST_REMEMBERED)(os.path.realpath)

    def forget(self) -> None:
        self._real_folder.cache_clear()

    def behind_links(self, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each key that leads through a link, with the key of where it ends."""
        for key in (key for key in keys if key != "." and "\0" not in key):
            folder, name = os.path.split(path := self._stamper.path(key))
            real = (
                os.path.realpath(path)
                if os.path.islink(path)
                else os.path.join(self._real_folder(folder), name)
            )
            if (real := "." if real == self._base else real.removeprefix(f"{self._base}/")) != key:
                yield key, real


def passed_by(link: str) -> set[str]:
    """The real paths of all that a link needs: the links on its way, its target, and the folders around those."""
    needed: set[str] = set()
    unseen = [link]
    for path in unseen:
        if len(unseen) > _MOST_HOPS:
            break
        with suppress(OSError):
            target = os.path.join(os.path.dirname(path), os.readlink(path)).rstrip("/")
            for each in (target, *folders_above(target)):
                if os.path.islink(each) and (real := real_place(each)) not in unseen:
                    unseen.append(real)
    for path in (os.path.realpath(link), *unseen[1:]):
        needed.update((path, *folders_above(path)))
    return needed


def real_place(path: str) -> str:
    """Of the name itself, though it be a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
