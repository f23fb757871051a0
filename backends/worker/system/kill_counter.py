"""The kernel's count of the processes that it has killed for lack of memory."""

from __future__ import annotations


def kills_in(counters: str) -> int | None:
    """From the text of /proc/vmstat, memory.events or memory.oom_control. Linux counts them since 4.13."""
    count = f"\n{counters}".partition("\noom_kill ")[2].partition("\n")[0]
    return int(count) if count else None
