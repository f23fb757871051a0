"""The commands that concern the DAG as a whole: its settings, its environment and the files it asks for."""

import os
from collections.abc import Callable

from dagman.graph.model import Dag, DotFile, StatusFile
from dagman.language.dag.words import Line
from dagman.language.environment import read_assignments
from dagman.problems import Problem


def _config(dag: Dag, line: Line, folder: str) -> None:
    path = _file(line, folder)
    if dag.config not in (None, path):
        raise line.error(f"a DAG has one CONFIG file, and this one has {dag.config}", "Merge the two files.")
    dag.config = path
    line.end()


def _environment(dag: Dag, line: Line, _: str) -> None:
    action, text = line.keyword(("GET", "SET"), required=True), line.rest()
    if not text:
        raise line.error("the variables are missing")
    if action == "GET":
        dag.env_get += text.replace(",", " ").split()
    elif (assignments := read_assignments(text)) is None:
        raise line.error("expected name=value")
    else:
        dag.env_set.update(assignments)


def _job_attribute(dag: Dag, line: Line, _: str) -> None:
    name, equals, value = line.rest().partition("=")
    if not equals:
        raise line.error("expected name = value")
    dag.attributes[name.strip().lower()] = value.strip()


def _dot(dag: Dag, line: Line, _: str) -> None:
    dot = DotFile(_file(line, dag.folder))
    while word := line.keyword(("UPDATE", "DONT-UPDATE", "OVERWRITE", "DONT-OVERWRITE", "INCLUDE")):
        if word == "INCLUDE":
            dot = dot._replace(include=_file(line, dag.folder))
        elif word.endswith("UPDATE"):
            dot = dot._replace(update=word == "UPDATE")
        else:
            dot = dot._replace(overwrite=word == "OVERWRITE")
    dag.dot = dot


def _status_file(dag: Dag, line: Line, _: str) -> None:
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


def _jobstate_log(dag: Dag, line: Line, _: str) -> None:
    path = _file(line, dag.folder)
    _warn_of_second(dag, line, dag.jobstate_log)
    dag.jobstate_log = dag.jobstate_log or path
    line.end()


def _warn_of_second(dag: Dag, line: Line, first: object) -> None:
    if first:
        dag.warnings.append(Problem(f"only the first {line.command} is written", line.place, warning=True))


def _file(line: Line, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, line.path("the file")))


OUTERMOST_ONLY = ("CONFIG", "ENV")  # condor_submit_dag reads these, and follows no INCLUDE
READERS: dict[str, Callable[[Dag, Line, str], None]] = {
    "CONFIG": _config,
    "ENV": _environment,
    "SET_JOB_ATTR": _job_attribute,
    "DOT": _dot,
    "NODE_STATUS_FILE": _status_file,
    "JOBSTATE_LOG": _jobstate_log,
}
