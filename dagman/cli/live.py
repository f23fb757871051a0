"""The live view of a run on a terminal."""

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dagman.common.problems import printable
from dagman.journal.summary import Running, RunSummary
from dagman.views.python_words import wording_for
from dagman.views.status import group_line, headline, part_lines, running_line, totals, transfer_progress
from dagman.views.unconfirmed import unconfirmed_lines

_MOST_RUNNING = 8
_MOST_GROUPS = 8
_COLOURS = {
    "failed": "red",
    "held": "yellow",
    "retrying": "yellow",
    "waiting": "dim",
    "blocked": "dim",
}


class LiveView:
    def __init__(self, summary: RunSummary) -> None:
        # No thread of its own: it is drawn when there is a summary to show.
        self._live = Live(
            console=Console(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self.show(summary)

    def show(self, summary: RunSummary) -> None:
        self._live.update(render(summary), refresh=True)

    def print_above(self, line: str) -> None:
        self._live.console.print(Text(line), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()


def render(summary: RunSummary) -> RenderableType:
    bar = _bar(summary["counts"].get("done", 0), summary["total"], 24, "green")
    rows: list[RenderableType] = [
        _line(headline(summary), "bold"),
        _side_by_side(bar, _line(totals(summary))),
    ]
    rows += (_line(line, "yellow") for line in unconfirmed_lines(summary["unconfirmed"][:_MOST_RUNNING]))
    rows += map(_running, summary["running"][:_MOST_RUNNING])
    rows += (
        _line(wording_for(summary["resubmit"])(group_line(group)), _COLOURS.get(group["state"], ""))
        for group in summary["groups"][:_MOST_GROUPS]
        if group["state"] != "stopping"
    )
    rows += (_line(line, "dim") for line in part_lines(summary))
    return Group(*rows)


def _running(node: Running) -> RenderableType:
    label = _line(running_line(node), "cyan")
    if not (done := node["bytes_done"]):
        return label
    bar = _bar(done, node["bytes_total"], 20, "cyan")
    return _side_by_side(label, bar, _line(transfer_progress(node)))


def _bar(done: int, total: int, width: int, colour: str) -> ProgressBar:
    return ProgressBar(max(total, done, 1), done, width, complete_style=colour)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _side_by_side(*cells: RenderableType) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_row(*cells)
    return grid
