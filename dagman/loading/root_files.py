"""What the files that a run names are read as: DAG files, a lone submit file, or the queue of condor_submit."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.graph.model import Dag
from dagman.job import NOTHING
from dagman.language.dag import read_dag
from dagman.language.text import open_text

QUEUE_FILE = "condor_submit.queue"

_PEEKED_CHARACTERS = 1 << 16
_FIRST_STATEMENT = re.compile(r"^[ \t]*+(?!#|//)(\S.*)", re.M)
# No line of a DAG file begins so. File names prove nothing: many a DAG is called *.sub.
_OF_A_SUBMIT_FILE = re.compile(
    r"[-+]?[\w.]++[ \t]*+@?=|(?:queue|if)(?:\s|$)"
    r"|(?:include|warning|error)(?:[ \t]++(?:ifexist|command)[^:]*)?[ \t]*+:",
    re.I,
)


def read_root(
    files: Sequence[str],
    folder: str,
    *,
    use_dag_dir: bool = False,
    macros: Mapping[str, str] = NOTHING,
    run_programs: bool = True,
) -> Dag:
    """`macros` and `run_programs` are for a submit file, whose `queue` lines decide which nodes there are."""
    if os.path.basename(files[0]) == QUEUE_FILE:
        from dagman.loading.submit_queue import read_queue

        return read_queue(os.path.join(folder, files[0]))
    lone = [file for file in files if is_submit_file(os.path.join(folder, file))]
    if not lone:
        return read_dag(files, folder, use_dag_dir=use_dag_dir)
    if len(files) > 1:
        hint = "Submit it by itself, or give it a JOB line in a DAG file."
        raise InvalidInput(
            Problem("a submit file cannot run together with other files", Place(lone[0]), hint)
        )
    from dagman.loading.lone_files import read_lone_file

    if use_dag_dir:
        raise InvalidInput(
            Problem("-usedagdir is for DAG files", Place(files[0]), "Submit it from its folder.")
        )
    return read_lone_file(files[0], folder, macros, run_programs=run_programs)


def is_submit_file(path: str) -> bool:
    with suppress(OSError, ValueError):  # the reader of DAG files tells the cause
        if os.path.isfile(path):
            with open_text(path) as file:
                if found := _FIRST_STATEMENT.search(file.read(_PEEKED_CHARACTERS)):
                    return bool(_OF_A_SUBMIT_FILE.match(found[1]))
            return path.endswith((".sub", ".submit"))  # as an empty DAG, it would succeed
    return False
