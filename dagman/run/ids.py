"""Numbers for $(Cluster) and $(DAGManJobId).

People name files after them, so like a schedd's they should never repeat, across runs and across DAGs. They are
drawn in blocks from one counter for each user.
"""

import fcntl
import os
from contextlib import suppress

from dagman.language.site import state_folder

_FIRST_BLOCK = 100
_LARGEST_BLOCK = 100_000


class ClusterIds:
    def __init__(self) -> None:
        self._last = self._block_end = 0
        self._block = _FIRST_BLOCK

    def skip_past(self, used: int) -> None:
        self._last = max(self._last, used)

    def take(self) -> int:
        if self._last >= self._block_end:
            # Without a home folder to write in, numbers are still unique within a run.
            with suppress(OSError, ValueError):
                self._reserve()
            self._block_end = self._last + self._block
            self._block = min(self._block * 2, _LARGEST_BLOCK)
        self._last += 1
        return self._last

    def _reserve(self) -> None:
        os.makedirs(state_folder(), exist_ok=True)
        descriptor = os.open(os.path.join(state_folder(), "last-cluster"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self.skip_past(int(os.read(descriptor, 32) or 0))
            os.pwrite(descriptor, b"%d\n" % (self._last + self._block), 0)
        finally:
            os.close(descriptor)
