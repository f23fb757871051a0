"""What the `dag` and `stork` commands have in common."""

import errno
import io
import os
import select
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from dagman.common.problems import DagmanError, Declined, InvalidInput, printable
from dagman.common.system_errors import explaining_failures

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class GroupedCommand(TyperCommand):
    """Its help lists each flag under its `rich_help_panel`, which typer does only with rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(row)
        _write_sections(formatter, sections)


class _GroupedProgram(TyperGroup):
    """The same for its commands, which come before its own flags."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            sections.setdefault(heading, []).append((name, command.get_short_help_str(formatter.width)))
        sections["Options"] = [row for flag in self.get_params(ctx) if (row := flag.get_help_record(ctx))]
        _write_sections(formatter, sections)


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)


def new_app(purpose: str, name_in_version: str) -> typer.Typer:
    """Its help is plain text, since loading rich would slow it."""
    app = typer.Typer(
        cls=_GroupedProgram,
        help=purpose,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(wanted: bool) -> None:
        if wanted:
            from importlib.metadata import version

            print(name_in_version, version("dagman"))
            raise typer.Exit

    flag = typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")

    @app.callback()
    def options(_: Annotated[bool, flag] = False) -> None:
        pass

    return app


class _OutputFailed(OSError):
    pass


class _StandardOutput(io.FileIO):
    """Its errors can be told from those of any other file."""

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            while (written := super().write(data)) is None:
                select.select([], [self], [])  # another program made the descriptor non-blocking
            return written
        except OSError as error:
            raise _OutputFailed(error.errno, error.strerror) from None


def run_command(app: typer.Typer, name: str, words: list[str] | None = None, *, error_code: int = 1) -> None:
    """Run the command that `words` or sys.argv name, and exit. What can be foreseen prints no traceback."""
    _prepare_streams()
    try:
        with explaining_failures("give the command again."):
            try:
                app(words, prog_name=name)
            finally:
                sys.stdout.flush()
    except (DagmanError, OSError) as error:
        # A reader that has gone, as `head` does, wants no word about it.
        if not (isinstance(error, _OutputFailed) and error.errno == errno.EPIPE):
            with suppress(OSError):
                print(_in_words(error), file=sys.stderr)
        drop_unwritten()
        sys.exit(error_code)


def drop_unwritten() -> None:
    """Python would try again at exit what a stream did not take, and spoil the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _prepare_streams() -> None:
    # No file of ours must get the number of a stream that the caller has closed. Results that are printed to
    # a closed standard output still fail.
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY if name == "stderr" else os.O_RDONLY), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    old = sys.stdout
    if isinstance(old, io.TextIOWrapper) and isinstance(old.buffer, io.BufferedWriter | io.FileIO):
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_StandardOutput(old.fileno(), "w", closefd=False)),
            old.encoding,
            "backslashreplace",  # a name that the locale cannot spell must not end a command
            line_buffering=old.line_buffering or old.write_through,
        )


def _in_words(error: DagmanError | OSError) -> str:
    if isinstance(error, _OutputFailed):
        why = "it is closed" if error.errno == errno.EBADF else error.strerror
        return f"error: cannot write to standard output: {why}"
    if isinstance(error, OSError) and error.strerror:
        place = error.filename or (error.errno == errno.ENOENT and "the working folder")
        return printable(f"error: {place}: {error.strerror}" if place else f"error: {error.strerror}")
    text = str(error)
    return (
        text if isinstance(error, InvalidInput | Declined) or text.startswith("error: ") else f"error: {text}"
    )
