"""Lists, memory and moments as people say them, and names as they type them."""

import shlex
import time


def abridged(items: list[str], most: int) -> list[str]:
    """The first and the last, if there are too many."""
    if len(items) <= most:
        return items
    side = (most - 1) // 2
    return [*items[:side], f"({len(items) - 2 * side:,} more)", *items[-side:]]


def node_word(name: str) -> str:
    """A node's name as the last word of a command that we suggest."""
    return f"-- {shlex.quote(name)}" if name.startswith("-") else shlex.quote(name)


def memory(mib: float) -> str:
    return f"{mib:,.0f} MiB" if mib < 1024 else f"{mib / 1024:,.1f} GiB"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
