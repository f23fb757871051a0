"""Ids for jobs that would otherwise share one, so that files which they name by it never collide."""

import os

# Slurm's own end at 2**26, but for those of a federation. Programs take an id for a seed, or an int of 32 bits.
_LOWEST, _END = 10**9, 2**31


class OwnIds:
    """Each manager counts from a random place, so two with a thousand jobs each meet once in half a million times."""

    def __init__(self) -> None:
        self._next = _LOWEST + int.from_bytes(os.urandom(8), "big") % (_END - _LOWEST)

    def take(self, count: int) -> int:
        """The first of so many in a row."""
        first = self._next if self._next + count <= _END else _LOWEST
        self._next = first + count
        return first
