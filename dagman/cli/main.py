"""The `dag` command. Each module of commands imports what it needs only when it runs, to keep start-up short."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from dagman.cli import check, explain, graph, report, status, steer, submit
from dagman.problems import DagmanError

app = typer.Typer(
    help="Run DAGMan workflows on this machine, Slurm, SSH hosts or HTCondor.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_TAKES_CONDOR_FLAGS = {"ignore_unknown_options": True}
app.command(context_settings=_TAKES_CONDOR_FLAGS, epilog=submit.EPILOG)(submit.submit)
app.command(context_settings=_TAKES_CONDOR_FLAGS)(check.check)
_VIEWS = (graph.graph, status.status, status.wait, explain.why, explain.logs, report.report, report.history)
for command in (*_VIEWS, *steer.COMMANDS):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dagman {version('dagman')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would search all that we made for garbage, only to exit
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, and the journal must not get its descriptor
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    # typer prepares every command that it knows, and one is enough.
    if asked := [
        each
        for each in app.registered_commands
        if [each.callback and each.callback.__name__] == sys.argv[1:2]
    ]:
        app.registered_commands = asked
    try:
        app(prog_name="dag")
    except DagmanError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"error: {error.filename or 'the working folder'}: {error.strerror}", file=sys.stderr)
        sys.exit(1)
