"""The commands that concern the DAG as a whole: its settings, its environment and the files it asks for."""

import os
from collections.abc import Callable, Iterator
from itertools import chain

from dagman.common.problems import Place, Problem
from dagman.graph.model import Dag, DotFile, StatusFile
from dagman.language.dag.lines import read_blocks
from dagman.language.dag.words import DagLine


def _config(dag: Dag, line: DagLine, folder: str) -> None:
    path = _file(line, folder)
    if dag.config not in (None, path):
        raise line.error(f"a DAG has one CONFIG file, and this one has {dag.config}", "Merge the two files.")
    dag.config = path
    line.end()


def _environment(dag: Dag, line: DagLine, _: str) -> None:
    action, text = line.keyword(("GET", "SET"), required=True), line.rest()
    if not text:
        raise line.error("the variables are missing")
    if action == "GET":
        dag.env_get += text.replace(",", " ").split()
    elif (assignments := read_assignments(text)) is None:
        raise line.error("expected name=value")
    else:
        dag.env_set.update(assignments)


def _job_attribute(dag: Dag, line: DagLine, _: str) -> None:
    name, equals, value = line.rest().partition("=")
    if not equals:
        raise line.error("expected name = value")
    dag.attributes[name.strip().lower()] = value.strip()


def _dot(dag: Dag, line: DagLine, _: str) -> None:
    dot = DotFile(_file(line, dag.folder))
    while word := line.keyword(("UPDATE", "DONT-UPDATE", "OVERWRITE", "DONT-OVERWRITE", "INCLUDE")):
        if word == "INCLUDE":
            dot = dot._replace(include=_file(line, dag.folder))
        elif word.endswith("UPDATE"):
            dot = dot._replace(update=word == "UPDATE")
        else:
            dot = dot._replace(overwrite=word == "OVERWRITE")
    dag.dot = dot


def _status_file(dag: Dag, line: DagLine, _: str) -> None:
    wish = StatusFile(_file(line, dag.folder))
    while word := line.optional():
        if word.upper() == "ALWAYS-UPDATE":
            wish = wish._replace(always_update=True)
        elif word.upper() == "COMPACT":
            wish = wish._replace(compact=True)
        else:
            wish = wish._replace(min_seconds=line.as_integer(word, "the number of seconds"))
    _warn_of_second(dag, line, dag.status_file)
    dag.status_file = dag.status_file or wish


def _jobstate_log(dag: Dag, line: DagLine, _: str) -> None:
    path = _file(line, dag.folder)
    _warn_of_second(dag, line, dag.jobstate_log)
    dag.jobstate_log = dag.jobstate_log or path
    line.end()


def own_files(dag: Dag) -> frozenset[str]:
    """The normal paths of the files from which the DAG was read."""
    paths = [*dag.files, *(name for _, name in dag.graph.files), dag.config, dag.dot and dag.dot.include]
    return frozenset(os.path.normpath(os.path.join(dag.folder, path)) for path in paths if path)


def reports_over_own_files(dag: Dag) -> Iterator[Problem]:
    """A file that the DAG asks us to write must not be one that it is read from or runs, nor another such file."""
    graph = dag.graph
    written = [
        ("DOT", dag.dot and dag.dot.overwrite and dag.dot.path),
        ("NODE_STATUS_FILE", dag.status_file and dag.status_file.path),
        ("JOBSTATE_LOG", dag.jobstate_log),
    ]
    read: list[str] = []
    for spec in (graph.specs[node] for node in graph.samples):
        for script in filter(None, (spec.pre, spec.post, spec.hold)):
            read.append(os.path.join(spec.folder, script.program))
            written.append(
                ("SCRIPT DEBUG", script.debug_file and os.path.join(spec.folder, script.debug_file))
            )
        written.append(("SAVE_POINT_FILE", "/" in (spec.save_point or "") and spec.save_point))
    asked = {(command, os.path.normpath(os.path.join(dag.folder, path))) for command, path in written if path}
    if not asked:
        return
    endings = tuple({os.path.basename(path) for _, path in asked})
    read += [
        os.path.join(spec.folder, source)
        for spec, source in zip(graph.specs, graph.sources, strict=True)
        if isinstance(source, str) and source.endswith(endings)
    ]
    needed = own_files(dag) | {os.path.normpath(os.path.join(dag.folder, path)) for path in read}
    writers: dict[str, str] = {}
    for command, path in sorted(asked):
        other = writers.setdefault(path, command)
        if path != os.devnull and (path in needed or other != command):
            use = "the DAG reads or runs" if path in needed else f"{other} writes too"
            message = f"{command} would write over {os.path.relpath(path, dag.folder)}, which {use}"
            yield Problem(message, _place_of(dag, command, path), f"Give {command} a file of its own.")


def _place_of(dag: Dag, command: str, path: str) -> Place:
    """Settings do not remember their lines, so we look for this one."""
    for file in dict.fromkeys(name for _, name in dag.graph.files):
        lines = chain.from_iterable(read_blocks(os.path.join(dag.folder, file), file))
        for number, text in enumerate(lines, 1):
            if os.path.basename(path) in text and DagLine(file, number, text).command == command.split()[0]:
                return Place(file, number)
    return Place(dag.graph.files[0][1])


def _warn_of_second(dag: Dag, line: DagLine, first: object) -> None:
    if first:
        dag.warnings.append(Problem(f"only the first {line.command} is written", line.place, warning=True))


def _file(line: DagLine, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, line.path("the file")))


OUTERMOST_ONLY = ("CONFIG", "ENV")  # condor_submit_dag reads these, and follows no INCLUDE
READERS: dict[str, Callable[[Dag, DagLine, str], None]] = {
    "CONFIG": _config,
    "ENV": _environment,
    "SET_JOB_ATTR": _job_attribute,
    "DOT": _dot,
    "NODE_STATUS_FILE": _status_file,
    "JOBSTATE_LOG": _jobstate_log,
}


def read_assignments(text: str) -> dict[str, str] | None:
    """`a=1;b=2`, or `|a=1;2|b=3` with a separator of its own in front. None if it is neither."""
    separator = text[0] if text[:1] in tuple("!#$%&*+,-/:;<>?@^`|~") else ";"
    pairs = [entry.lstrip().partition("=") for entry in text.split(separator) if entry.strip()]
    if not pairs or not all(name and equals for name, equals, _ in pairs):
        return None
    return {name.rstrip(): value for name, _, value in pairs}
