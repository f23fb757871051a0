"""How long to wait before another try. A thread that may simply sleep between tries uses tenacity."""

import os

_MOST_STEPS = 64  # beyond which the power could overflow, and any wait is the longest


def back_off(first: float, earlier_waits: int, longest: float, *, factor: int = 2) -> float:
    """`first`, and then `factor` times longer for each earlier wait, up to `longest`."""
    return min(first * float(factor ** min(earlier_waits, _MOST_STEPS)), longest)


def jittered(wait: float) -> float:
    """Up to half shorter, so that what failed together does not come back together."""
    share = int.from_bytes(os.urandom(8)) / 2**64  # importing `random` would slow every start
    return wait * (1 - share / 2)
