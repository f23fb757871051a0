"""Arguments that several commands share, and how results are printed."""

import json
import os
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


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def write_result(path: str, text: str, inputs: Iterable[str]) -> None:
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise typer.BadParameter(f"{path} is the DAG file itself. Name another file to write.")
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
