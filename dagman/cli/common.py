"""Arguments that several commands share, and how results are printed."""

import json
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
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


def write_result(path: str, text: str, inputs: Iterable[str], *, private: bool = False) -> None:
    """The file is no more readable than the `inputs` that it was made from."""
    from dagman.folder.permissions import PRIVATE, mode_like

    inputs = list(inputs)
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise typer.BadParameter(f"{path} is the DAG file itself. Name another file to write.")
    mode = PRIVATE if private else mode_like(filter(os.path.exists, inputs), path)
    with suppress(OSError):  # a colleague's earlier report would keep its owner and its mode
        if stat.S_ISREG((old := os.lstat(path)).st_mode) and old.st_uid != os.geteuid():
            os.unlink(path)
    try:
        with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            found = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(found) and found & ~mode & 0o044:
                # A colleague's file must not get our secrets. One of ours refuses only where there are no modes.
                with suppress(OSError) if os.fstat(file.fileno()).st_uid == os.geteuid() else nullcontext():
                    os.fchmod(file.fileno(), stat.S_IMODE(found) & mode)
            file.write(text)
    except OSError as error:
        error.filename = path
        raise
