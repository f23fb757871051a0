"""Bringing a run's state back from its journal, for a restart or for a view."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from dagman.backend import Ended, Interrupted, Refused, Stopped
from dagman.common.problems import InvalidInput, Problem
from dagman.common.whole_files import replace_file
from dagman.engine.engine import Engine, Subject
from dagman.engine.facts import DagOpened, Fact, Launched, NodeDone, RunStarted, ScriptLaunched, Submitted
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import mode_like
from dagman.graph.spec import Kind
from dagman.journal.file import LastRun, read_facts
from dagman.loading.backends import LOCAL
from dagman.loading.dags import LoadedDag, Loader
from dagman.settings import Options

_MOST_DIFFERENCES = 10
_VARIABLE_VALUES = re.compile(r"(\bENV\s+SET\s[^=]*=|\benvironment\s*=).*", re.IGNORECASE)
LAST_EVENTS = (Ended, Stopped, Interrupted, Refused)


class Replayed(NamedTuple):
    engine: Engine
    unfinished: dict[str, str]  # the backend of each launch that is not known to be over, by tag
    last_id: int


def options_for_journal(options: Options) -> dict[str, Any]:
    """Values of variables stay out: they may be secrets."""
    fields = options._replace(insert_env={}, notify=None, forget_flags=False, turned_off=())._asdict()
    fields |= {"inserted_names": sorted(options.insert_env), "notifies": bool(options.notify)}
    return {name: value for name, value in fields.items() if value}


def loader_for(run: LastRun) -> Loader:
    """Reads the DAG the way that the run did."""
    return Loader(options_of(run), run.started.folder)


def options_of(run: LastRun) -> Options:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in run.started.options.items()
        if name in Options._fields
    }
    return Options(**fields)


def load_into(engine: Engine, loader: Loader, opened: DagOpened, loaded: LoadedDag) -> None:
    loader.environments[opened.dag] = loaded.environment
    engine.load(opened, loaded.dag, loaded.settings, loaded.work_behind)


def replay(
    folder: RunFolder,
    run: LastRun,
    loader: Loader,
    *,
    on_damage: Callable[[Problem], None] | None = None,
    listener: Callable[[Fact, Subject], None] | None = None,
) -> Replayed:
    """Apply the run's facts to a new engine, over the DAG files as they are today. Sub-DAGs that have closed
    are not read: their files may have been rewritten or deleted since."""
    engine = Engine()
    unfinished: dict[str, str] = {}
    last_id = 0
    for fact in facts_of(folder, run, on_damage):
        if type(fact) is Submitted:
            last_id = max(last_id, fact.cluster)
        elif type(fact) is DagOpened:
            last_id = max(last_id, fact.dag)
            _reload(engine, loader, fact, run)
        elif type(fact) is not NodeDone:
            _track(unfinished, fact)
        subject = engine.apply(fact)
        if listener:
            listener(fact, subject)
    for dag in engine.dags.values():
        dag.ready_jobs.drop_stale()
    return Replayed(engine, unfinished, last_id)


def unfinished_launches(folder: RunFolder, run: LastRun) -> dict[str, str]:
    """As `Replayed.unfinished`, without reading the DAG or minding damage."""
    unfinished: dict[str, str] = {}
    for fact in facts_of(folder, run, lambda _: None):
        _track(unfinished, fact)
    return unfinished


def _track(unfinished: dict[str, str], fact: Fact) -> None:
    if type(fact) is Launched:
        unfinished[fact.tag] = fact.backend
    elif type(fact) is ScriptLaunched:
        unfinished[fact.tag] = LOCAL
    elif isinstance(fact, LAST_EVENTS):
        unfinished.pop(fact.tag, None)


def facts_of(folder: RunFolder, run: LastRun, on_damage: Callable[[Problem], None] | None) -> Iterator[Fact]:
    facts = read_facts(folder.journal, run.offset, on_damage)
    yield from islice(facts, 1)
    for fact in facts:
        if type(fact) is RunStarted:
            return
        yield fact


def _reload(engine: Engine, loader: Loader, opened: DagOpened, run: LastRun) -> None:
    if not opened.parent:
        load_into(engine, loader, opened, loader.root())
    elif opened.dag not in run.closed_dags and (parent := engine.dags.get(opened.parent)):
        node = parent.unless_done(opened.node)
        if node is not None and parent.specs[node].kind is Kind.SUBDAG:
            try:
                loaded = loader.inner(parent, node)
            except InvalidInput as error:
                message = (
                    f'the sub-DAG of "{parent.path}{opened.node}" is under way, and cannot be read any more'
                )
                hint = (
                    "Put its file right, or mark the node DONE, or take it out of the DAG. No work is lost."
                )
                raise InvalidInput(
                    *error.problems, Problem(message, parent.graph.place(node), hint)
                ) from None
            load_into(engine, loader, opened, loaded)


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
