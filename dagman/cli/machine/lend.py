"""`dag lend`."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from dagman.cli.common import print_json, print_lines
from dagman.common.command_line import AsJson

_YEAR_SECONDS = 365 * 86400


def lend(
    keyboard_idle: Annotated[
        str | None,
        typer.Option(metavar="TIME", help='Lend it only after so long without input, as "15 min".'),
    ] = None,
    other_load: Annotated[
        str | None, typer.Option(metavar="CPUS", help="Lend it only while other programs use no more.")
    ] = None,
    hours: Annotated[
        str | None, typer.Option(metavar="SPANS", help='Lend it only then, as "19:00-07:00, Sat, Sun".')
    ] = None,
    vacate_after: Annotated[
        str | None, typer.Option(metavar="TIME", help="Send jobs away once they were suspended so long.")
    ] = None,
    close: Annotated[
        bool | None,
        typer.Option(
            "--close/--open", help="Send all borrowers' jobs away now and let none start, or undo that."
        ),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Take back all that you have stated before.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """State on what conditions others' jobs may use this machine.

    Yours beat the borrower's, at once, for the jobs that any user sends here over SSH. With no option, show them.
    """
    from dagman._backends.ssh import owner
    from dagman.common.problems import printable

    stated = {
        "keyboard_idle": keyboard_idle,
        "other_load": other_load,
        "hours": hours,
        "vacate_after": vacate_after,
    }
    changes = {key: text for key, text in stated.items() if text is not None}
    if changes or reset or close is not None:
        owner.state_conditions(changes, close, reset)
    left = owner.await_clearing(lambda text: print(text, file=sys.stderr)) if close else 0
    found = owner.state_of_this_machine()
    if as_json:
        print_json(found)
    else:
        print_lines(map(printable, _lines(found)))
    if left:
        print('error: some jobs are still here. "dag lend" shows when they have gone.', file=sys.stderr)
    raise typer.Exit(int(bool(left)))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    from dagman.common.units import spell_duration

    if not found["files"]:
        yield 'No owner has stated conditions here. Try: dag lend --keyboard-idle "15 min" --other-load 0.5'
    else:
        yield f"This machine is not free: {found['reason']}." if found["reason"] else "This machine is free."
        yield f"Conditions: {found['conditions'] or 'none'} (in {', '.join(found['files'])})"
    idle = found["keyboard_idle"]
    keyboard = "no input seen" if idle > _YEAR_SECONDS else f"keyboard idle for {spell_duration(idle)}"
    load = "unknown" if found["other_load"] is None else f"{found['other_load']:.2f}"
    yield f"Now: {keyboard}, other load {load}, processes of borrowers' jobs: {found['processes']}"
