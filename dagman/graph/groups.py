"""Integers sorted into numbered groups, in two flat arrays."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, islice
from operator import le


def count(keys: Iterable[int], size: int) -> "array[int]":
    counts = [0] * size
    for key in keys:
        counts[key] += 1
    return array("i", counts)


def grouped(keys: Sequence[int], values: Sequence[int], size: int) -> Callable[[int], list[int]]:
    """A function that gives the values that came with a key, lowest first. Keys are below `size`."""
    if all(map(le, keys, islice(keys, 1, None))):
        return lambda key: sorted(values[(start := bisect_left(keys, key)) : bisect_right(keys, key, start)])
    # Each group fills from its end, which leaves `bounds` holding the starts.
    bounds = array("i", accumulate(count(keys, size)))
    members = array("i", bytes(4 * len(keys)))
    for key, value in zip(reversed(keys), reversed(values), strict=True):
        bounds[key] = slot = bounds[key] - 1
        members[slot] = value
    bounds.append(len(keys))
    return lambda key: sorted(members[bounds[key] : bounds[key + 1]])
