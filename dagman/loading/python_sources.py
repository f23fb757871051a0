"""A DAG that Python wrote holds copies of functions. Its first lines name the files that they came from, so that
`dag submit` can refuse to run a copy whose original has been edited since."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import islice, takewhile

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.folder.layout import shown

_OPENING = "# Has code of "


def source_lines(texts: Mapping[str, bytes], folder: str) -> str:
    """`texts` are by absolute path. Files within the DAG's folder go by relative ones, since it may be moved."""
    inside = os.path.join(folder, "")
    pairs = sorted([path.removeprefix(inside), _digest(text)] for path, text in texts.items())
    return "".join(f"{_OPENING}{json.dumps(pair)}\n" for pair in pairs)


def edited_source(dag_file: str) -> str | None:
    """The first that is no longer as it was. One that is gone does not count: the DAG may have moved without it."""
    for path, digest in _sources(dag_file):
        with suppress(OSError), open(path, "rb") as file:
            if _digest(file.read()) != digest:
                return path
    return None


def refuse_edited_sources(dag_file: str) -> None:
    if path := edited_source(dag_file):
        message = f"{shown(path)} has been edited, and this DAG still has its old code"
        hint = "Run the script that builds the workflow. It repeats only what failed or changed."
        raise InvalidInput(Problem(message, Place(shown(dag_file)), hint))


def _sources(dag_file: str) -> Iterator[tuple[str, str]]:
    if not os.path.isfile(dag_file):  # reading a pipe would use it up
        return
    with suppress(OSError, ValueError, TypeError), open(dag_file, errors="replace") as file:
        lines = islice(iter(lambda: file.readline(1 << 16), ""), 1, None)
        for line in takewhile(lambda line: line.startswith(_OPENING), lines):
            path, digest = json.loads(line.removeprefix(_OPENING))
            yield os.path.join(os.path.dirname(dag_file), path), digest


def _digest(text: bytes) -> str:
    """Blind to comments and layout."""
    import ast
    import warnings

    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        text = ast.unparse(ast.parse(text)).encode(errors="backslashreplace")
    return blake2b(text, digest_size=8).hexdigest()
