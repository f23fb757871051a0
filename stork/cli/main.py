"""Commands and flags. The work is `Queue`'s."""

import os
import shlex
import sys
import warnings
from contextlib import suppress
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from dagman.problems import DagmanError, InvalidInput, printable
from dagman.programs import AsJson, escape_unspellable_output, new_app
from stork.cli import live, words
from stork.queue import Queue
from stork.state.reports import Status
from stork.urls import Url

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_FAILURES_SHOWN = 10

app = new_app("A queue of data transfers that are resumed, verified and limited.", "stork, of dagman")

Folder = Annotated[
    str | None,
    Option("--queue", metavar="FOLDER", help="The queue; by default dagman.toml's, or your own."),
]
Wait = Annotated[bool, Option("--wait", help="Wait for the end, and exit 1 unless all went well.")]
SomeIds = Annotated[list[int] | None, Argument(metavar="[ID]...", show_default=False)]


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
    escape_unspellable_output()
    try:
        app(prog_name="stork")
    except (DagmanError, OSError) as error:
        print(error if isinstance(error, InvalidInput) else f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


@app.command()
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
            _print(opened.status(ids), as_json=False)
            raise
        _after_adding(opened, ids, wait, as_json, [*variables.values()])


@app.command()
def copy(
    source: Annotated[str, Argument(metavar="SRC")],
    destination: Annotated[str, Argument(metavar="DEST")],
    wait: Wait = False,
    recursive: Annotated[
        bool, Option("--recursive", "-r", help="SRC may be a folder, though it has no /.")
    ] = False,
    sync_only: Annotated[bool, Option("--sync-only", help="Leave files that are there already.")] = False,
    if_exists: Annotated[str, Option(metavar="replace|skip|fail", help="When DEST exists.")] = "replace",
    verify_filesize: Annotated[bool, Option("--verify-filesize", help="Insist on a known size.")] = False,
    verify_checksum: Annotated[bool, Option("--verify-checksum", help="Compare both ends.")] = False,
    checksum: Annotated[str | None, Option(metavar="sha256:HEX", help="What the file must be.")] = None,
    mirror: Annotated[list[str] | None, Option(metavar="URL", help="Another source; repeatable.")] = None,
    alt_protocols: Annotated[str | None, Option(metavar="PAIRS", help='As "ftp-file, http-file".')] = None,
    max_retry: Annotated[int | None, Option(metavar="N", help="Attempts for each file.")] = None,
    restart_in: Annotated[str | None, Option(metavar="TIME", help="The longest attempt.")] = None,
    priority: Annotated[int, Option(metavar="N", help="Higher goes first.")] = 0,
    reserve_id: Annotated[str | None, Option(metavar="NAME", help="The lot to go into.")] = None,
    log: Annotated[str | None, Option(metavar="FILE", help="An HTCondor event log.")] = None,
    queue: Folder = None,
    as_json: AsJson = False,
) -> None:
    """Queue the transfer of a file, a folder, or what * matches.

    It goes on in the background, through outages and after you log out.

    \b
      stork copy https://example.org/a.dat data/ --wait
      stork copy results/ sftp://archive/run7/ --verify-checksum
      stork copy 's3://bucket/raw/*.fq' raw/ --sync-only
    """
    with Queue(queue) as opened:
        number = opened.copy(
            source,
            destination,
            recursive_copy=recursive or None,
            sync_only=sync_only,
            if_exists=if_exists,
            verify_filesize=verify_filesize,
            verify_checksum=verify_checksum,
            checksum=checksum,
            mirrors=mirror,
            alt_protocols=alt_protocols,
            max_retry=max_retry,
            restart_in=restart_in,
            priority=priority,
            reserve_id=reserve_id,
            log=log,
        )
        given = [source, destination, *(mirror or [])]
        secrets = [url.text for url in map(Url.parse, given) if not url.is_local and url.text != str(url)]
        _after_adding(opened, [number], wait, as_json, secrets)


@app.command()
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
            _print(summary.requests, as_json)
            _explain_failures(opened, summary.requests)
        else:
            lines = words.summary_lines(opened.folder, summary, _command(opened, "status --all"))
            print(*map(printable, lines), sep="\n")


@app.command()
def wait(ids: SomeIds = None, queue: Folder = None, as_json: AsJson = False) -> None:
    """Wait for the given requests, or for all that are unfinished.

    Exits 1 unless all went well; without ids, also for a request that failed while nobody waited for it.
    Ctrl-C ends the wait, and not the transfers.
    """
    with Queue(queue) as opened:
        _wait(opened, ids or None, as_json)


@app.command()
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
        _print(opened.remove(_chosen(opened, ids, everything, ("done", "removed"))), as_json)


@app.command()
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
            _wait(opened, chosen, as_json)
        _print(statuses, as_json)


@app.command()
def serve(queue: Folder = None) -> None:
    """Run the scheduler in the foreground until Ctrl-C.

    There is no need to: any command starts one. Use this under a service manager, or to choose its machine.
    """
    with Queue(queue) as opened:
        print(printable(f"Serving {opened.folder}"), file=sys.stderr, flush=True)
        opened.serve()


def _chosen(queue: Queue, ids: list[int] | None, everything: bool, passed_over: tuple[str, ...]) -> list[int]:
    if bool(ids) == everything:
        raise typer.BadParameter("give either ids or --all")
    return ids or [status.id for status in queue.status() if status.state not in passed_over]


def _after_adding(queue: Queue, ids: list[int], wait: bool, as_json: bool, secrets: list[str]) -> None:
    if not wait:
        _print(queue.status(ids), as_json)
        return
    if secrets:
        # Anyone can read our arguments for as long as we run, so another command does the waiting.
        command = ["wait", "--queue", queue.folder, *(["--json"] if as_json else []), *map(str, ids)]
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-P", "-m", "stork", *command])
    _wait(queue, ids, as_json)


def _wait(queue: Queue, ids: list[int] | None, as_json: bool) -> NoReturn:
    try:
        with live.watcher() as watch:
            statuses = queue.wait(ids, watch=watch)
    except KeyboardInterrupt:
        print(f'\nThe transfers go on. "{_command(queue, "status")}" shows them.', file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    _print(statuses, as_json)
    _explain_failures(queue, statuses)
    raise typer.Exit(0 if all(status.ok for status in statuses) else FAILED)


def _print(statuses: list[Status], as_json: bool) -> None:
    if as_json:
        print(words.as_json(statuses))
    elif statuses:
        print(*(line for status in statuses for line in words.lines(status)), sep="\n", flush=True)


def _explain_failures(queue: Queue, statuses: list[Status]) -> None:
    failed = [status for status in statuses if status.state == "failed"]
    for status in failed[:_FAILURES_SHOWN]:
        for cause in queue.failures(status.id, _FAILURES_SHOWN):
            print(f"error: request {status.id} failed: {cause}", file=sys.stderr)
        if status.files_failed > _FAILURES_SHOWN:
            print(f"  and so did {status.files_failed - _FAILURES_SHOWN} more of its files.", file=sys.stderr)
    if failed:
        which = str(failed[0].id) if len(failed) == 1 else "--all"
        print(f'  Once the cause is mended, "{_command(queue, f"retry {which}")}" goes on.', file=sys.stderr)


def _command(queue: Queue, words: str) -> str:
    is_named = any(argument.startswith("--queue") for argument in sys.argv)
    return printable(f"stork {words}" + (f" --queue {shlex.quote(queue.folder)}" if is_named else ""))
