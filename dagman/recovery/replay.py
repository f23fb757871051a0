"""Bringing a run's state back from its journal, for a restart or for a view."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from dagman.backend import Ended, Interrupted, Refused, Stopped
from dagman.common.problems import InvalidInput, Problem
from dagman.engine.engine import Engine, Subject
from dagman.engine.facts import DagOpened, Fact, Launched, NodeDone, RunStarted, ScriptLaunched, Submitted
from dagman.folder.layout import RunFolder
from dagman.graph.spec import Kind
from dagman.journal.file import LastRun, read_facts
from dagman.loading.dags import Loader
from dagman.settings import LOCAL, Options

LAST_EVENTS = (Ended, Stopped, Interrupted, Refused)


class Replayed(NamedTuple):
    engine: Engine
    unfinished: dict[str, str]  # the backend of each launch that is not known to be over, by tag
    last_id: int


def options_for_journal(options: Options) -> dict[str, Any]:
    """Values of variables stay out: they may be secrets."""
    fields = options._replace(
        insert_env={}, notify=None, forget_flags=False, turned_off=(), outdated={}
    )._asdict()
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
        loader.load_into(engine, opened, loader.root())
    elif opened.dag not in run.closed_dags and (parent := engine.dags.get(opened.parent)):
        node = parent.unfinished_node(opened.node)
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
            loader.load_into(engine, opened, loaded)
