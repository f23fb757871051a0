"""Stopping and continuing all the processes of jobs."""

from __future__ import annotations

import os
import signal
from typing import Callable, Collection, Iterable, List

from ..system import processes
from ..system.processes import Process

#: Picks processes from a table. Their descendants, and the groups that they lead, go with them.
Roots = Callable[[List[Process]], Iterable[int]]

_MOST_ROUNDS = 20  # a process that we may not signal could fork on for ever


def marked(table: list[Process], is_wanted: Callable[[str], bool]) -> list[int]:
    """The mark also finds what is no descendant of the pool, such as a container that a daemon has started."""
    return [process.pid for process in table if is_wanted(processes.mark_of(process.pid) or "")]


def started_by(pool: int, pool_name: str) -> Roots:
    def roots(table: list[Process]) -> list[int]:
        children = (process.pid for process in table if process.parent == pool)
        return [*children, *marked(table, lambda mark: mark.startswith(f"{pool_name}-"))]

    return roots


def adopted_by(pool: int, own_children: Collection[int]) -> Roots:
    """On Linux, a process whose parent has ended becomes the child of the pool."""
    return lambda table: [each.pid for each in table if each.parent == pool and each.pid not in own_children]


def families(roots: Roots) -> list[int]:
    """Without the caller."""
    table = processes.table()
    found = processes.Families(table).of(pid for pid in roots(table) if pid != os.getpid())
    return [process.pid for process in sorted(found, key=lambda process: (-process.age, process.pid))]


def stop(roots: Roots) -> set[int]:
    """Also what they fork meanwhile. The oldest goes first, so that no shell sees its child stop."""
    stopped: set[int] = set()
    for _ in range(_MOST_ROUNDS):
        if not (found := [pid for pid in families(roots) if pid not in stopped]):
            break
        for pid in found:
            processes.send(pid, signal.SIGSTOP)
        stopped.update(found)
    return stopped


def resume(roots: Roots, but: set[int]) -> None:
    for pid in reversed(families(roots)):
        if pid not in but:
            processes.send(pid, signal.SIGCONT)
