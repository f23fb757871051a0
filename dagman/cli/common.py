"""Arguments that several commands share, and how results are printed."""

import json
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

RunFile = Annotated[
    str | None,
    typer.Argument(
        metavar="[FILE]", help="The DAG file. May be left out where only one has run.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
