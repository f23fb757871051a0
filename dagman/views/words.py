"""Numbers as people say them."""

import time


def span(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    if hours:
        return f"{hours}h {minute}m"
    return f"{minute}m {second}s" if minute else f"{second}s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def abridged(items: list[str], most: int) -> list[str]:
    """The first and the last, if there are too many."""
    if len(items) <= most:
        return items
    side = (most - 1) // 2
    return [*items[:side], f"({len(items) - 2 * side:,} more)", *items[-side:]]


def size(amount: float) -> str:
    """Of bytes that were moved."""
    from rich.filesize import decimal

    return decimal(int(amount))


def memory(mib: float) -> str:
    return f"{mib:,.0f} MiB" if mib < 1024 else f"{mib / 1024:,.1f} GiB"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
