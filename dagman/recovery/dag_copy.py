"""The copy of its DAG that a run keeps, for views and to show what was edited before a restart."""

import os
import re
from collections.abc import Iterator

from dagman.common.whole_files import replace_file
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import mode_like

_MOST_DIFFERENCES = 10
_VARIABLE_VALUES = re.compile(r"(\bENV\s+SET\s[^=]*=|\benvironment\s*=).*", re.IGNORECASE)


def copy_dag(folder: RunFolder, files: tuple[str, ...]) -> None:
    """A DAG may hold secrets, so whoever cannot read all its files cannot read the copy."""
    replace_file(folder.dag_copy, _blocks(files), mode=mode_like(files, folder.dag_copy))


def _blocks(files: tuple[str, ...]) -> Iterator[bytes]:
    for path in files:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                yield block
        yield b"\n"


def differences(folder: RunFolder, files: tuple[str, ...]) -> list[str]:
    """The lines of the DAG that were taken out or put in since the run last read it."""
    if not os.access(folder.dag_copy, os.R_OK):
        return []
    with open(folder.dag_copy, "rb") as copy:
        if all(copy.read(len(block)) == block for block in _blocks(files)) and not copy.read(1):
            return []
    then, now = _commands((folder.dag_copy,)), _commands(files)
    lines = [f"- {line}" for line in then if line not in now] + [
        f"+ {line}" for line in now if line not in then
    ]
    more = len(lines) - _MOST_DIFFERENCES
    shown = [_VARIABLE_VALUES.sub(r"\1...", line) for line in lines[:_MOST_DIFFERENCES]]
    return shown + ([f"and {more} more lines"] if more > 0 else [])


def _commands(paths: tuple[str, ...]) -> dict[str, None]:
    commands: dict[str, None] = {}
    for path in paths:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            commands.update(dict.fromkeys(line for line in map(str.strip, file) if line and line[0] != "#"))
    return commands
