"""Integers sorted into numbered groups, in two flat arrays."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate


def count(keys: Iterable[int], size: int) -> "array[int]":
    counts = [0] * size
    for key in keys:
        counts[key] += 1
    return array("i", counts)


class Groups:
    def __init__(self, keys: Sequence[int], values: Sequence[int], size: int) -> None:
        # Each group fills from its end, which leaves `bounds` holding the starts.
        bounds = array("i", accumulate(count(keys, size)))
        members = array("i", bytes(4 * len(keys)))
        for key, value in zip(reversed(keys), reversed(values), strict=True):
            bounds[key] = slot = bounds[key] - 1
            members[slot] = value
        bounds.append(len(keys))
        self._bounds, self._members = bounds, members

    def of(self, key: int) -> list[int]:
        """The values that came with this key, lowest first."""
        return sorted(self._members[self._bounds[key] : self._bounds[key + 1]])
