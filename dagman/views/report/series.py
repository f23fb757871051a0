"""How much went on at each moment of a run, in a fixed number of bins however large the run."""

from collections.abc import Iterable
from itertools import accumulate

BINS = 240

Stretch = tuple[float, float, float]  # from, to, and how much


def binned(stretches: Iterable[Stretch], start: float, end: float) -> list[float]:
    """By bin, the mean over its time of the sum of the stretches."""
    scale = BINS / max(end - start, 1e-9)
    changes = [0.0] * (BINS + 2)
    for began, ended, amount in stretches:
        for when, change in ((began, amount), (max(ended, began), -amount)):
            place, part = divmod(min(max((when - start) * scale, 0), BINS), 1)
            changes[int(place)] += change * (1 - part)
            changes[int(place) + 1] += change * part
    return [max(round(level, 4), 0) for level in accumulate(changes[:BINS])]


def peak(stretches: Iterable[Stretch]) -> float:
    """One that begins as another ends does not overlap it."""
    changes = [
        change
        for began, ended, amount in stretches
        if ended > began
        for change in ((began, amount), (ended, -amount))
    ]
    return max(accumulate(amount for _, amount in sorted(changes)), default=0)
