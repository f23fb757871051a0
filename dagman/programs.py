"""What the `dag` and `stork` commands have in common."""

import io
import sys
from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def new_app(purpose: str, name_in_version: str) -> typer.Typer:
    """Its help is plain text, since loading rich would slow it."""
    app = typer.Typer(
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


def escape_unspellable_output() -> None:
    """A name that the locale cannot spell must not end a command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
