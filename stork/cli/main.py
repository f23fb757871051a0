"""Commands and flags. The work is `Queue`'s."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from dagman.common.command_line import AsJson, GroupedCommand, new_app, run_command
from dagman.common.problems import InvalidInput, printable
from stork.cli import transfers, words
from stork.cli.flags import Folder, SomeIds, Wait
from stork.cli.outcomes import BAD_INPUT, after_adding, command, explain_failures, show, wait_for
from stork.queue import Queue

app = new_app("A queue of data transfers that are resumed, verified and limited.", "stork, of dagman")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
    run_command(app, "stork", error_code=BAD_INPUT)


def submit(
    files: Annotated[list[str], Argument(metavar="FILE...")],
    var: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A value for $(NAME).")] = None,
    wait: Wait = False,
    queue: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Queue the requests in Stork submit files.

    A file with any error adds nothing. The name - means standard input.

    \b
      stork submit fetch.stork --wait
      stork submit fetch.stork --var sample=a17
    """
    if not all("=" in pair for pair in var or []):
        raise typer.BadParameter("write NAME=VALUE", param_hint="--var")
    variables = dict(pair.split("=", 1) for pair in var or [])
    with Queue(queue) as opened:
        ids: list[int] = []
        try:
            for file in files:
                ids += opened.submit("/dev/stdin" if file == "-" else file, variables)
        except InvalidInput:
            show(opened.status(ids), as_json=False)
            raise
        after_adding(opened, ids, wait, as_json, bool(variables))


def status(
    ids: SomeIds = None,
    everything: Annotated[bool, Option("--all", help="List every request.")] = False,
    queue: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Show totals and what needs attention, or the given requests.

    To follow them as they go, use "stork wait".
    """
    with Queue(queue) as opened:
        summary = opened.summary()
        if ids or everything:
            summary = summary._replace(requests=opened.status(ids or None))
        if as_json:
            lots = [lot._asdict() for lot in summary.lots]
            more = {"queue": opened.folder, "scheduler": summary.scheduler, "totals": summary.totals}
            print(words.as_json(summary.requests, **more, lots=lots))
        elif ids:
            show(summary.requests, as_json)
            explain_failures(opened, summary.requests, in_full=True)
        else:
            lines = words.summary_lines(opened.folder, summary, command(opened, "status --all"))
            print(*map(printable, lines), sep="\n")


def wait(ids: SomeIds = None, queue: Folder = None, as_json: AsJson = False) -> None:
    """Wait for the given requests, or for all that are unfinished.

    Exits 1 unless all went well; without ids, also for a request that failed while nobody waited for it.
    Ctrl-C ends the wait, and not the transfers.
    """
    with Queue(queue) as opened:
        wait_for(opened, ids or None, as_json)


def rm(
    ids: SomeIds = None,
    everything: Annotated[bool, Option("--all", help="Every request that is unfinished or failed.")] = False,
    queue: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Stop requests and delete their partial files.

    Files that have arrived stay. Removing a reserve frees its lot.
    """
    with Queue(queue) as opened:
        show(opened.remove(_chosen(opened, ids, everything, ("done", "removed"))), as_json)


def retry(
    ids: SomeIds = None,
    everything: Annotated[bool, Option("--all", help="Every request that failed or waits.")] = False,
    wait: Wait = False,
    queue: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Try failed or waiting requests again, at once.

    Files that have arrived are not copied again.
    """
    with Queue(queue) as opened:
        chosen = _chosen(opened, ids, everything, ("done", "removed", "queued"))
        statuses = opened.retry(chosen)
        if wait:
            wait_for(opened, chosen, as_json)
        show(statuses, as_json)


def serve(queue: Folder = None) -> None:
    """Run the scheduler in the foreground until Ctrl-C.

    There is no need to: any command starts one. Use this under a service manager, or to choose its machine.
    """
    with Queue(queue) as opened:
        print(printable(f"Serving {opened.folder}"), file=sys.stderr, flush=True)
        opened.serve()


def _chosen(queue: Queue, ids: list[int] | None, everything: bool, passed_over: tuple[str, ...]) -> list[int]:
    if (ids and everything) or not (ids or everything):
        raise typer.BadParameter("give either ids or --all")
    return ids or [status.id for status in queue.status() if status.state not in passed_over]


_SECTIONS: dict[str, Sequence[Callable[..., None]]] = {
    "Start here": (transfers.copy, status, wait),
    "More with files": (transfers.move, transfers.sync, transfers.check, transfers.ls),
    "The queue": (submit, retry, rm, serve),
}
for heading, functions in _SECTIONS.items():
    for function in functions:
        app.command(cls=GroupedCommand, rich_help_panel=heading)(function)
