"""`dag status` and `dag wait`."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from dagman.cli.common import RunFile, print_json, print_lines
from dagman.common.command_line import AsJson
from dagman.folder.layout import RunFolder
from dagman.journal.finding import find_run

if TYPE_CHECKING:
    from dagman.journal.summary import RunSummary

_LOOK_SECONDS = 0.5


def status(
    file: RunFile = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep showing it until the run ends. Ctrl-C leaves the run alone.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's totals, and what needs attention."""
    from dagman.views.status import read_status, status_lines, with_forecast

    folder = find_run(file)
    summary = _watch(folder) if watch and not as_json else _follow(folder) if watch else read_status(folder)
    summary = with_forecast(summary, folder)
    if as_json:
        print_json(summary)
    else:
        print_lines(status_lines(summary))


def wait(file: RunFile = None, as_json: AsJson = False) -> None:
    """Wait for a run to end, and exit with its code. If its manager is dead, say so and exit with 1."""
    from dagman.views.status import ending_lines, headline

    summary = _follow(find_run(file))
    if as_json:
        print_json(summary)
    else:
        print_lines([headline(summary)] * (summary["state"] == "dead") + list(ending_lines(summary)))
    raise typer.Exit(1 if summary["exit_code"] is None else summary["exit_code"])


def _follow(folder: RunFolder, show: "Callable[[RunSummary], None]" = lambda _: None) -> "RunSummary":
    from dagman.views.status import read_status

    while (summary := read_status(folder))["state"] in ("running", "paused", "stopping"):
        show(summary)
        time.sleep(_LOOK_SECONDS)
    return summary


def _watch(folder: RunFolder) -> "RunSummary":
    from dagman.views.status import read_status, totals

    if sys.stdout.isatty():
        from dagman.cli.live import LiveView

        view = LiveView(read_status(folder))
        try:
            return _follow(folder, view.show)
        finally:
            view.close()
    last_line = ""

    def show_changes(summary: "RunSummary") -> None:
        nonlocal last_line
        if (line := totals(summary)) != last_line:
            print(last_line := line, flush=True)

    return _follow(folder, show_changes)
