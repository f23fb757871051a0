"""Rescue and save point files, in DAGMan's format, under its names.

What DAGMan's format has no command for stands in comments at the top: the run's flags, the sub-DAGs whose own
rescue files are out of date, and a checksum that tells whether the user has edited the file.
"""

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

from dagman.common.problems import InvalidInput, Place, Problem, printable
from dagman.common.whole_files import replace_file, sync_folder
from dagman.engine.facts import RunStarted
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED, FUTILE, WAITING
from dagman.folder.layout import shown
from dagman.folder.permissions import mode_like
from dagman.graph.model import Dag
from dagman.graph.spec import Kind, Role
from dagman.journal.private import without_private_commands
from dagman.journal.records import VERSION, decode, encode
from dagman.journal.resubmit import FOR_ONE_START
from dagman.language.dag import read_marks
from dagman.settings import Options, Settings

_DAGMAN_JOIN_NODE = re.compile(r"(.*[+.])?_condor_join_node\d+")
_MOST_PROBLEMS = 20
_MOST_LISTED = 500
_FLAGS_COMMENT = "# Flags of the run: "
_STARTS_OVER_COMMENT = "# Sub-DAG that starts over: "
_CHECKSUM_COMMENT = "# DAG and checksum of the DONE lines: "
_NOT_KEPT = {"files", "only", *FOR_ONE_START}


class StartingPoint(NamedTuple):
    """What a run takes over from those before it."""

    file: str | None
    number: int  # of that file, if it is a numbered rescue file
    next_number: int
    done: list[str]
    retries: dict[str, int]  # only where they differ from the DAG file's
    superseded: list[str]  # rescue files to be renamed once the run is sure to start
    warnings: list[Problem]
    starting_over: Sequence[str] = ()  # sub-DAG nodes that are to ignore their rescue files


def rescue_path(dag_files: Collection[str], number: int) -> str:
    return f"{_stem(dag_files)}{number:03}"


def starting_point(dag: Dag, settings: Settings, options: Options) -> StartingPoint:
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
        number = _highest(numbers, min(keep, settings.max_rescue_number))
    file = file or (rescue_path(dag.files, number) if number else None)
    superseded = [rescue_path(dag.files, each) for each in numbers if each > keep]
    found = StartingPoint(file, number, min(keep + 1, settings.max_rescue_number), [], {}, superseded, [])
    return _with_marks(found, file, dag, settings) if file else found


def newest(dag: Dag, settings: Settings) -> str | None:
    """The rescue file that DAGMan would read."""
    number = _highest(rescue_numbers(dag.files), settings.max_rescue_number)
    return rescue_path(dag.files, number) if number else None


def _highest(numbers: list[int], limit: int) -> int:
    return max((each for each in numbers if each <= limit), default=0)


def written_by(path: str) -> int | None:
    """The id of the DAG that wrote this rescue file. None if its DONE lines were edited, or another tool wrote it."""
    for _, text in _comments(path, _CHECKSUM_COMMENT):
        if found := re.fullmatch(r"([0-9]{1,18}) ([0-9a-f]{8})", text):
            return int(found[1]) if found[2] == _checksum(read_marks(path).done) else None
    return None


def _checksum(names: Iterable[str]) -> str:
    return f"{sum(crc32(name.encode(errors='surrogateescape')) for name in names) & 0xFFFFFFFF:08x}"


def set_aside(paths: list[str]) -> None:
    for path in paths:
        os.replace(path, f"{path}.old")
    if paths:  # one that came back after a power cut would call nodes done whose files are being made anew
        sync_folder(os.path.dirname(paths[0]))


def write_rescue(
    dag: DagState, number: int, options: Mapping[str, Any], *, without: Collection[int] = ()
) -> str:
    """`options` are the run's, as the journal has them."""
    path = rescue_path(dag.dag.files, number)
    done = (
        name
        for node, name in enumerate(dag.graph.names)
        if node not in without and _counts_as_done(dag, node)
    )
    checksum = f"{_CHECKSUM_COMMENT}{dag.id} {_checksum(done)}\n"
    comments = [*_flags_comment(options), *_starts_over_comments(dag, dag.starts_over), checksum]
    lines = _lines(dag, "Rescue DAG", comments, without)
    replace_file(path, lines, durable=True, mode=mode_like(dag.dag.files, path))
    return path


def flags_in(path: str) -> RunStarted | None:
    """The flags of the run that wrote this rescue file, for when its journal is gone."""
    for number, text in _comments(path, _FLAGS_COMMENT):
        if not isinstance(started := decode(f"{text}\n".encode(errors="replace")), RunStarted):
            hint = "Delete this line, and give the backend and flags yourself."
            raise InvalidInput(
                Problem("the flags of the last run are damaged", Place(shown(path), number), hint)
            )
        return started
    return None


def write_save_point(dag: DagState, node: int, name: str) -> None:
    path = save_point_path(dag.dag, name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    set_aside([path] if os.path.exists(path) else [])
    # Going back to it repeats a waiting sub-DAG's parents, so what that sub-DAG does from now on will be void.
    comments = _starts_over_comments(
        dag, lambda each: dag.starts_over(each) or dag.nodes.states[each] in (WAITING, FUTILE)
    )
    lines = _lines(dag, "Save point", comments, {node})
    replace_file(path, lines, durable=True, mode=mode_like(dag.dag.files, path))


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


def _with_marks(found: StartingPoint, file: str, dag: Dag, settings: Settings) -> StartingPoint:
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
        starting_over=[
            name
            for _, name in _comments(file, _STARTS_OVER_COMMENT)
            if name in index and name not in marks.done and not specs[index[name]].done
        ],
    )


def _comments(path: str, opening: str) -> Iterator[tuple[int, str]]:
    """The number and the rest of each line at the top of the file that begins so."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if line.startswith(opening):
                yield number, line.removeprefix(opening).strip()
            elif line.startswith(("DONE ", "RETRY ")):
                return


def _flags_comment(options: Mapping[str, Any]) -> Iterator[str]:
    """In the form of a journal's record, whose checksum tells an edited line."""
    if flags := {name: value for name, value in options.items() if name not in _NOT_KEPT}:
        started = RunStarted(0, VERSION, "", "", without_private_commands(flags))
        yield _FLAGS_COMMENT + encode(started).decode()


def _starts_over_comments(dag: DagState, starts_over: Callable[[int], bool]) -> Iterator[str]:
    for node, spec in enumerate(dag.specs):
        if spec.kind is Kind.SUBDAG and dag.nodes.states[node] != DONE and starts_over(node):
            yield f"{_STARTS_OVER_COMMENT}{dag.graph.names[node]}\n"


def _counts_as_done(dag: DagState, node: int) -> bool:
    if dag.specs[node].role in (Role.FINAL, Role.SERVICE):
        return False
    state, graph = dag.nodes.states[node], dag.graph
    return state == DONE or (state == FAILED and node in graph.weak_children and not graph.children(node))


def _lines(dag: DagState, title: str, comments: Iterable[str], without: Collection[int]) -> Iterator[str]:
    graph, states = dag.graph, dag.nodes.states
    yield f"# {title} file, created after running\n"
    yield f"#   the {printable(os.path.basename(dag.dag.files[0]))} DAG file\n"
    yield f"# Created {time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime())} UTC\n"
    yield "# Rescue DAG version: 2.0.1 (partial)\n"
    yield from comments
    yield "#\n"
    yield f"# Total number of Nodes: {dag.nodes.size - len(dag.services)}\n"
    yield f"# Nodes premarked DONE: {dag.count(DONE) - sum(states[node] == DONE for node in without)}\n"
    yield f"# Nodes that failed: {len(dag.failures)}\n"
    yield f"#   {''.join(f'{graph.names[node]},' for node in sorted(dag.failures))}<ENDLIST>\n\n"
    for node, (name, spec) in enumerate(zip(graph.names, dag.specs, strict=True)):
        if spec.role is Role.FINAL or spec.role is Role.SERVICE:
            continue
        if node not in without and _counts_as_done(dag, node):
            yield "# Failed, but all its children are weak:\n" * (states[node] == FAILED) + f"DONE {name}\n"
        if spec.retries:
            used = 0 if dag.settings.reset_retries_upon_rescue else dag.retries_used.get(node, 0)
            unless = "" if spec.unless_exit is None else f" UNLESS-EXIT {spec.unless_exit}"
            yield f"RETRY {name} {max(spec.retries - used, 0)}{unless}\n"
