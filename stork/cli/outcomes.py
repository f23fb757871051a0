"""Waiting for requests, and telling how they stand or ended."""

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import typer

from dagman.common.problems import printable
from stork.cli import live, words
from stork.queue import Queue
from stork.state.reports import Status

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_FAILURES_SHOWN = 10
_ALL = 2**62


def after_adding(queue: Queue, ids: list[int], wait: bool, as_json: bool, has_secrets: bool) -> None:
    if not wait:
        statuses = queue.status(ids)
        # One that fails before it is tried, as for a missing local source, is not left to be found later.
        if refused := [one.id for one in statuses if one.state == "failed" and one.started is None]:
            show(statuses, as_json)
            explain_failures(queue, queue.wait(refused))
            raise typer.Exit(FAILED)
        show(statuses, as_json)
        return
    if has_secrets:
        # Anyone can read our arguments for as long as we run, so another command does the waiting.
        arguments = ["wait", "--queue", queue.folder, *(["--json"] if as_json else []), *map(str, ids)]
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-P", "-m", "stork", *arguments])
    wait_for(queue, ids, as_json)


def wait_for(queue: Queue, ids: list[int] | None, as_json: bool) -> NoReturn:
    try:
        with live.watcher() as watch:
            statuses = queue.wait(ids, watch=watch)
    except KeyboardInterrupt:
        print(f'\nThe transfers go on. "{command(queue, "status")}" shows them.', file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        print(words.as_json(statuses, failures=failures_of(queue, statuses)))
    else:
        show(statuses, as_json)
    explain_failures(queue, statuses, in_full=all(status.kind == "check" for status in statuses))
    raise typer.Exit(0 if all(status.ok for status in statuses) else FAILED)


def failures_of(queue: Queue, statuses: Iterable[Status]) -> dict[int, list[str]]:
    return {status.id: queue.failures(status.id, _ALL) for status in statuses if status.state == "failed"}


def show(statuses: list[Status], as_json: bool) -> None:
    if as_json:
        print(words.as_json(statuses))
    elif statuses:
        print(*(line for status in statuses for line in words.lines(status)), sep="\n", flush=True)


def explain_failures(queue: Queue, statuses: list[Status], in_full: bool = False) -> None:
    failed = [status for status in statuses if status.state == "failed"]
    most = _ALL if in_full else _FAILURES_SHOWN
    for status in failed[:most]:
        for cause in queue.failures(status.id, most):
            print(f"error: request {status.id} failed: {cause}", file=sys.stderr)
        if status.files_failed > most:
            listing = command(queue, f"status {status.id}")
            print(f'  and so did {status.files_failed - most} more files: see "{listing}".', file=sys.stderr)
    if failed:
        which = " ".join(str(status.id) for status in failed) if len(failed) <= _FAILURES_SHOWN else "--all"
        print(f'  Once the cause is mended, "{command(queue, f"retry {which}")}" goes on.', file=sys.stderr)


def command(queue: Queue, arguments: str) -> str:
    is_named = any(argument.startswith("--queue") for argument in sys.argv)
    return printable(f"stork {arguments}" + (f" --queue {shlex.quote(queue.folder)}" if is_named else ""))
