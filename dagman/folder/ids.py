"""Numbers for $(Cluster) and $(DAGManJobId).

People name files after them, so like a schedd's they must not repeat, across runs and across DAGs. They are
reserved in blocks, past every counter that can be seen: the user's own, and those of all the runs in the DAG's
folder, which other users and machines see too. Where there is none, counting starts at a random number, far
from what an unseen counter has reached.

A counter is the name of an empty file, `last-cluster.N`. Renaming it succeeds for one rival only, needs no lock
and no room, and is never torn.
"""

import os
from contextlib import suppress

from dagman.common.site import state_folder
from dagman.common.whole_files import sync_folder
from dagman.folder.layout import SUFFIX, RunFolder

_PREFIX = "last-cluster."
_FIRST_BLOCK = 100
_LARGEST_BLOCK = 100_000
_RANDOM_STARTS = range(10_000_000, 100_000_000, 100)  # HTCondor's tools read 31 bits


class ClusterIds:
    def __init__(self, run: RunFolder | None = None) -> None:
        self._run = run
        self._last = self._block_end = 0
        self._block = _FIRST_BLOCK

    def skip_past(self, used: int) -> None:
        self._last = max(self._last, used)

    def take(self, count: int = 1) -> int:
        """The first of `count` numbers in a row."""
        if self._last + count > self._block_end:
            self._block = max(self._block, count)
            self._reserve()
            self._block = min(self._block * 2, _LARGEST_BLOCK)
        self._last += count
        return self._last - count + 1

    def _reserve(self) -> None:
        home, run = state_folder(), self._run and self._run.path
        while True:
            at_home, in_run = _read(home), _read(run) if run else 0
            in_folder = max(in_run, self._highest_of_neighbours())
            start = max(self._last, at_home, in_folder)
            is_first_here = not (in_folder or self._block_end)
            if is_first_here and not at_home:
                start += _random_start()
            try:
                if not _advance(home, at_home, start + self._block):
                    continue
            except OSError:
                if is_first_here and at_home:  # it stands still, and would give these numbers again
                    start += _random_start()
            with suppress(OSError):  # the disk is full, and the journal will wait for room
                if run:
                    _advance(run, in_run, start + self._block)
            # Of two neighbours that reserve at once, at least one sees the other's counter here.
            if self._highest_of_neighbours() <= start:
                self._last, self._block_end = start, start + self._block
                return

    def _highest_of_neighbours(self) -> int:
        if self._run is None:
            return 0
        folder, own = os.path.split(self._run.path)
        try:
            names = [name for name in os.listdir(folder) if name.endswith(SUFFIX) and name != own]
        except OSError:
            return 0
        return max((_read(os.path.join(folder, name)) for name in names), default=0)


def _random_start() -> int:
    return _RANDOM_STARTS[int.from_bytes(os.urandom(8)) % len(_RANDOM_STARTS)]


def _read(folder: str) -> int:
    try:
        endings = [name.removeprefix(_PREFIX) for name in os.listdir(folder) if name.startswith(_PREFIX)]
    except OSError:
        return 0
    return max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def _advance(folder: str, old: int, new: int) -> bool:
    """False if a rival was quicker."""
    path = os.path.join(folder, f"{_PREFIX}{new}")
    try:
        if old:
            os.rename(os.path.join(folder, f"{_PREFIX}{old}"), path)
        else:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except (FileNotFoundError, FileExistsError):
        if _read(folder) == old:
            raise
        return False
    sync_folder(folder)
    return True
