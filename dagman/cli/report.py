"""`dag report` and `dag history`."""

import os
import sys
from datetime import datetime
from typing import Annotated, Literal

import typer

from dagman.cli.common import RunFile, print_json, print_lines, write_result
from dagman.common.command_line import AsJson
from dagman.common.problems import printable
from dagman.folder.layout import shown, typed
from dagman.journal.finding import find_run


def report(
    file: RunFile = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="Default: FILE.html, or FILE.trace.json."),
    ] = None,
    only_run: Annotated[
        str | None,
        typer.Option(
            "--run", metavar="N", help="Only this run: 1 for the first, -1 for the latest, or its id."
        ),
    ] = None,
    trace: Annotated[
        bool, typer.Option("--trace", help="Write the Chrome trace format instead, for Perfetto.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write an HTML page on where a DAG's time and memory went.

    It has each node's latest result, across runs, and needs no network. The memory that it suggests is the highest
    peak plus a quarter, or twice a request that got a job killed.
    """
    from dagman.views.report.figures import figures_as_json, gather, has_private_texts
    from dagman.views.report.page import page_of
    from dagman.views.report.trace import trace_of

    if as_json and (trace or output):
        raise typer.BadParameter("--json prints the report's figures, and writes no file.")
    folder = find_run(file)
    run = gather(folder, only_run)
    if as_json:
        print_json(figures_as_json(run))
        return
    path = output or folder.dag_file + (".trace.json" if trace else ".html")
    private = has_private_texts(run)
    write_result(path, trace_of(run) if trace else page_of(run), run.replayed.loader.files, private=private)
    print(printable(shown(path)))
    if private and os.path.isfile(path) and sys.stderr.isatty():  # scripts get the path alone
        note = f'Only you can read it, as the errors in it may quote secrets. "chmod a+r {typed(path)}" shares it.'
        print(printable(note), file=sys.stderr)


def history(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Only these DAGs.", show_default=False)
    ] = None,
    by: Annotated[Literal["run", "category", "backend"], typer.Option(help="What a row stands for.")] = "run",
    since: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="Only runs begun on this day or later."
        ),
    ] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Read the journals again: those of FILE, or all that are known.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List your past runs and what they cost.

    Time lost to the system is told apart from your own failures.
    """
    from dagman.views.history import history_lines, read_history

    paths = list(map(os.path.abspath, files or ()))
    start = since.timestamp() if since else 0
    rows = read_history(by, paths, start, lambda problem: print(problem, file=sys.stderr), rebuild=rebuild)
    if as_json:
        print_json(rows)
    else:
        print_lines(map(printable, history_lines(rows, by)))
