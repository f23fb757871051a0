"""Rescue and save point files, in DAGMan's format, under its names."""

import os
import re
import time
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from dagman.engine.dag import DagState
from dagman.engine.nodes import DONE, FAILED
from dagman.graph.model import Dag
from dagman.graph.spec import Role
from dagman.language.dag import read_marks
from dagman.problems import InvalidInput, Place, Problem, printable
from dagman.run.folder import replace_file, shown, sync_folder
from dagman.run.permissions import mode_like
from dagman.settings import Options, Settings

_DAGMAN_JOIN_NODE = re.compile(r"(.*[+.])?_condor_join_node\d+")
_MOST_PROBLEMS = 20
_MOST_LISTED = 500


class Inheritance(NamedTuple):
    """What a run takes over from those before it."""

    file: str | None
    number: int  # of that file, if it is a numbered rescue file
    next_number: int
    done: list[str]
    retries: dict[str, int]  # only where they differ from the DAG file's
    superseded: list[str]  # rescue files to be renamed once the run is sure to start
    warnings: list[Problem]


def rescue_path(dag_files: Collection[str], number: int) -> str:
    return f"{_stem(dag_files)}{number:03}"


def inherit(dag: Dag, settings: Settings, options: Options) -> Inheritance:
    """Choose and read the file to start from. Nothing is changed on disk."""
    numbers = rescue_numbers(dag.files)
    keep = 0 if options.force else max(numbers, default=0)
    number, file = 0, None
    if options.load_save:
        file = save_point_path(dag, options.load_save)
    elif options.rescue_file:
        file = os.path.join(dag.folder, options.rescue_file)
    elif options.rescue_from:
        keep = number = options.rescue_from
    elif settings.auto_rescue:
        number = max((each for each in numbers if each <= min(keep, settings.max_rescue_number)), default=0)
    file = file or (rescue_path(dag.files, number) if number else None)
    superseded = [rescue_path(dag.files, each) for each in numbers if each > keep]
    found = Inheritance(file, number, min(keep + 1, settings.max_rescue_number), [], {}, superseded, [])
    return _with_marks(found, file, dag, settings) if file else found


def set_aside(paths: list[str]) -> None:
    for path in paths:
        os.replace(path, f"{path}.old")
    if paths:  # one that came back after a power cut would call nodes done whose files are being made anew
        sync_folder(os.path.dirname(paths[0]))


def write_rescue(dag: DagState, number: int, *, without: Collection[int] = ()) -> str:
    path = rescue_path(dag.dag.files, number)
    replace_file(path, _lines(dag, "Rescue DAG", without), durable=True, mode=mode_like(dag.dag.files, path))
    return path


def write_save_point(dag: DagState, node: int, name: str) -> None:
    path = save_point_path(dag.dag, name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    set_aside([path] if os.path.exists(path) else [])
    replace_file(path, _lines(dag, "Save point", {node}), durable=True, mode=mode_like(dag.dag.files, path))


def save_point_path(dag: Dag, name: str) -> str:
    if "/" in name:
        return os.path.join(dag.folder, name)
    return os.path.join(os.path.dirname(dag.files[0]), "save_files", name)


def rescue_numbers(dag_files: Collection[str]) -> list[int]:
    folder, prefix = os.path.split(_stem(dag_files))
    with os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, _MOST_LISTED)]
    if len(names) == _MOST_LISTED:
        # Listing a large folder for each of the sub-DAGs in it would cost their number squared.
        numbers: list[int] = []
        for number in range(1, 1000):
            if os.access(rescue_path(dag_files, number), os.F_OK):
                numbers.append(number)
            elif number >= Settings().max_rescue_number:
                break
        return numbers
    endings = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sorted(int(ending) for ending in endings if re.fullmatch("[0-9]{3}", ending))


def _stem(dag_files: Collection[str]) -> str:
    return f"{next(iter(dag_files))}{'_multi' if len(dag_files) > 1 else ''}.rescue"


def _with_marks(found: Inheritance, file: str, dag: Dag, settings: Settings) -> Inheritance:
    marks, index, specs = read_marks(file), dag.graph.index, dag.graph.specs
    hint = (
        "Delete that line if you removed the node on purpose, or add -force to start over."
        " That keeps no flag of the last run."
    )
    strays = [
        Problem(f'"{name}" is marked DONE, but the DAG has no such node', Place(shown(file), line), hint)
        for name, line in marks.done.items()
        if name not in index and not _DAGMAN_JOIN_NODE.fullmatch(name)
    ][:_MOST_PROBLEMS]
    if strays and settings.strictness:
        raise InvalidInput(*strays)
    return found._replace(
        done=[name for name in marks.done if name in index and specs[index[name]].role is not Role.FINAL],
        retries={
            name: n for name, n in marks.retries.items() if name in index and specs[index[name]].retries != n
        },
        warnings=[stray._replace(warning=True, hint="") for stray in strays],
    )


def _lines(dag: DagState, title: str, without: Collection[int]) -> Iterator[str]:
    graph, states = dag.graph, dag.nodes.states
    yield f"# {title} file, created after running\n"
    yield f"#   the {printable(os.path.basename(dag.dag.files[0]))} DAG file\n"
    yield f"# Created {time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime())} UTC\n"
    yield "# Rescue DAG version: 2.0.1 (partial)\n#\n"
    yield f"# Total number of Nodes: {dag.nodes.size - len(dag.services)}\n"
    yield f"# Nodes premarked DONE: {dag.count(DONE) - sum(states[node] == DONE for node in without)}\n"
    yield f"# Nodes that failed: {len(dag.failures)}\n"
    yield f"#   {''.join(f'{graph.names[node]},' for node in sorted(dag.failures))}<ENDLIST>\n\n"
    for node, (name, spec) in enumerate(zip(graph.names, dag.specs, strict=True)):
        if spec.role is Role.FINAL or spec.role is Role.SERVICE:
            continue
        if node not in without:
            if states[node] == DONE:
                yield f"DONE {name}\n"
            elif states[node] == FAILED and node in graph.weak_children and not graph.children(node):
                yield f"# Failed, but all its children are weak:\nDONE {name}\n"
        if spec.retries:
            used = 0 if dag.settings.reset_retries_upon_rescue else dag.retries_used.get(node, 0)
            unless = "" if spec.unless_exit is None else f" UNLESS-EXIT {spec.unless_exit}"
            yield f"RETRY {name} {max(spec.retries - used, 0)}{unless}\n"
