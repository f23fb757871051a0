"""Following requests: bars on a terminal, and in a pipe a line when something goes wrong."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import TYPE_CHECKING

from stork.cli import words
from stork.state.reports import Status

if TYPE_CHECKING:
    from rich.console import RenderableType

Watcher = Callable[[list[Status]], None]

_MOST_BARS = 8
_REDRAW_SECONDS = 0.1


def watcher() -> AbstractContextManager[Watcher]:
    return _bars() if sys.stderr.isatty() else nullcontext(_failure_lines())


def _failure_lines() -> Watcher:
    told: set[str] = set()  # thousands may wait for the same host

    def watch(changed: list[Status]) -> None:
        for status in changed:
            if status.state == "waiting" and status.error not in told:
                told.add(status.error)
                print(f"{status.id} waits: {words.trouble(status)}", file=sys.stderr, flush=True)

    return watch


@contextmanager
def _bars() -> Iterator[Watcher]:
    from rich.console import Console
    from rich.live import Live

    running: dict[int, Status] = {}
    others: dict[int, Status] = {}
    drawn = 0.0

    def watch(changed: list[Status]) -> None:
        nonlocal drawn
        for status in changed:
            home = None if status.finished else running if status.state == "running" else others
            for group in (running, others):
                if group is home:
                    group[status.id] = status
                else:
                    group.pop(status.id, None)
        if time.monotonic() - drawn >= _REDRAW_SECONDS:
            drawn = time.monotonic()
            shown = [*running.values(), *islice(others.values(), _MOST_BARS)][:_MOST_BARS]
            live.update(picture(shown, len(running) + len(others) - len(shown)), refresh=True)

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield watch


def picture(statuses: list[Status], more: int) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    parts: list[RenderableType] = []
    for status in statuses:
        parts.append(Text(f"{status.id} {words.subject(status)}", no_wrap=True, overflow="ellipsis"))
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(
            total=status.bytes_total or 1, completed=status.bytes_done * bool(status.bytes_total), width=24
        )
        row.add_row(" ", bar, Text(f"{status.state}  {words.amounts(status)}"))
        parts.append(row)
        if status.error:
            parts.append(Text(f"  {words.trouble(status)}", style="yellow"))
    return Group(*parts, *([Text(f"and {more} more")] if more else []))
