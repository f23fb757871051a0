"""`dag status` and `dag wait`."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, get_args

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
    state: Annotated[
        str | None,
        typer.Option(
            "--state",
            metavar="STATE",
            help="List every node in one state, with its VARS: waiting, ready, queued, running, stopping, retrying, "
            "held, done, failed or blocked.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's totals, and what needs attention.

    The time left is a forecast for up to 2,000 nodes. For more, and with --watch, it goes by the pace so far.
    It is left out while something waits for an unknown time, such as a held node.
    """
    from dagman.views.status import read_status, status_lines, with_forecast

    if state is not None:
        if watch:
            raise typer.BadParameter("--state lists the nodes once. Leave out --watch.")
        _list_nodes(file, state, as_json)
        return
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


def _list_nodes(file: str | None, state: str, as_json: bool) -> None:
    from dagman.engine.status import StateName
    from dagman.views.node_list import node_lines, nodes_in_state

    if state not in get_args(StateName):
        raise typer.BadParameter(f'"{state}" is not a state. Use one of: {", ".join(get_args(StateName))}.')
    nodes = nodes_in_state(find_run(file), state)
    if as_json:
        print_json({"nodes": nodes})
    elif nodes:
        print_lines(node_lines(nodes))
    else:
        print(f"No node is {state}.", file=sys.stderr)


def _follow(folder: RunFolder, show: "Callable[[RunSummary], None]" = lambda _: None) -> "RunSummary":
    """Until the run has ended and its manager has let go, so that a `dag submit` which follows is not refused."""
    from dagman.folder.lock import holder_of
    from dagman.views.status import read_status

    while True:
        is_held = holder_of(folder) is not None
        if (summary := read_status(folder))["state"] in ("running", "paused", "stopping"):
            show(summary)
        elif not is_held:
            return summary
        time.sleep(_LOOK_SECONDS)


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
