"""Rescue and save point files, which hold only DONE and RETRY lines."""

import os
import re
from itertools import chain
from typing import NamedTuple

from dagman.common.problems import Place
from dagman.common.versions import refuse_newer
from dagman.language.dag.lines import is_comment, read_blocks
from dagman.language.dag.settings import read_change
from dagman.language.dag.words import DagLine

_VERSION = re.compile(r"# Rescue DAG version: ([0-9]{1,9})")
_MAJOR_VERSION = 2


class Marks(NamedTuple):
    done: dict[str, int]  # with the number of the line
    retries: dict[str, int]


def read_marks(path: str) -> Marks:
    marks, name = Marks({}, {}), os.path.relpath(path)
    for number, text in enumerate(chain.from_iterable(read_blocks(path, name)), 1):
        words = text.split()
        if len(words) == 2 and words[0] == "DONE":
            marks.done[words[1]] = number
        elif len(words) == 3 and words[0] == "RETRY" and words[2].isdecimal() and len(words[2]) < 10:
            marks.retries[words[1]] = int(words[2])
        elif version := _VERSION.match(text):
            refuse_newer("rescue file", int(version[1]), _MAJOR_VERSION, Place(name, number))
        elif words and not is_comment(text):
            line = DagLine(name, number, text)
            if line.command not in ("DONE", "RETRY"):
                hint = "Mend or delete this line, or add -force to start over."
                raise line.error("a rescue file holds only DONE and RETRY lines", hint)
            target, fields = read_change(line, "")
            if line.command == "DONE":
                marks.done[target] = number
            else:
                marks.retries[target] = fields[0][1]
    return marks
