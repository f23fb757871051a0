"""A DAG's `Settings`: from flags, then its CONFIG file, then `_CONDOR_` variables, then `dagman.toml`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.common.site import FILE_NAME, Site
from dagman.common.tables import Readers, duration, read_table, required, table_in, whole_number
from dagman.common.units import MIB, parse_size
from dagman.graph.model import Dag
from dagman.language.submit import NodeContext, expressions
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.macros.scope import MacroScope
from dagman.language.submit.reading import DefinitionsAtQueue, FilesAndPrograms
from dagman.language.submit.sources import read_text
from dagman.language.submit.syntax import Description
from dagman.language.submit.words import unquoted
from dagman.settings import Changed, Options, Order, Settings

_Texts = dict[str, tuple[str, Place]]  # by the setting's name in capitals

# Where a file of settings differs from a submit file: headings, a pool's templates, and two spellings.
_PASSED_OVER = re.compile(r"^[ \t]*+(?:\[|//|use[ \t]++\w++[ \t]*+:).*", re.I | re.M)
_PREFIX = re.compile(r"^[ \t]*+DAGMAN\.", re.I | re.M)
_COLON = re.compile(r"^([ \t]*+DAGMAN_\w++[ \t]*+):", re.I | re.M)
_ENVIRONMENT_PREFIX = "_CONDOR_"


def _flag(text: str) -> bool:
    if text.lower() in ("true", "t", "yes", "false", "f", "no"):
        return text.lower()[0] in "ty"
    return _whole(text, "true or false") != 0


def _whole(text: str, wanted: str = "a whole number") -> int:
    try:
        return expressions.integer(text)
    except BadValue:
        raise ValueError(wanted) from None


def _count(text: str) -> int:
    return max(_whole(text), 0)


_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "DAGMAN_MAX_JOBS_SUBMITTED": ("max_jobs", _count),
    "DAGMAN_MAX_JOBS_IDLE": ("max_idle", _count),
    "DAGMAN_MAX_PRE_SCRIPTS": ("max_pre", _count),
    "DAGMAN_MAX_POST_SCRIPTS": ("max_post", _count),
    "DAGMAN_MAX_HOLD_SCRIPTS": ("max_hold_scripts", _count),
    "DAGMAN_MAX_JOB_HOLDS": ("max_job_holds", _count),
    "DAGMAN_MAX_RESCUE_NUM": ("max_rescue_number", lambda text: min(_count(text), 999)),
    "DAGMAN_SUBMIT_DELAY": ("starts_per_second", lambda text: _count(text) and 1 / _count(text)),
    "DAGMAN_SUBMIT_DEPTH_FIRST": ("order", lambda text: "depth-first" if _flag(text) else "breadth-first"),
    "DAGMAN_DEFAULT_PRIORITY": ("priority", _whole),
    "DAGMAN_ALWAYS_RUN_POST": ("always_run_post", _flag),
    "DAGMAN_RETRY_NODE_FIRST": ("retry_first", _flag),
    "DAGMAN_REMOVE_JOB_LIST_ON_FAILURE": ("remove_jobs_on_failure", _flag),
    "DAGMAN_NODE_JOB_FAILURE_TOLERANCE": ("failure_tolerance", _count),
    "DAGMAN_PROHIBIT_MULTI_JOBS": ("prohibit_multi_jobs", _flag),
    "DAGMAN_SUPPRESS_JOB_LOGS": ("suppress_job_logs", _flag),
    "DAGMAN_NODE_RECORD_INFO": ("record_retry", lambda text: "retry" in text.lower()),
    "DAGMAN_DEFAULT_APPEND_VARS": ("append_vars", _flag),
    "DAGMAN_AUTO_RESCUE": ("auto_rescue", _flag),
    "DAGMAN_RESET_RETRIES_UPON_RESCUE": ("reset_retries_upon_rescue", _flag),
    "DAGMAN_USE_STRICT": ("strictness", _count),
}
_PER_INTERVAL, _INTERVAL = "DAGMAN_MAX_SUBMITS_PER_INTERVAL", "DAGMAN_USER_LOG_SCAN_INTERVAL"
# These would change what a DAG does, and we do not follow them. All others tune DAGMan's own workings.
# Each has the values that ask for what we do anyway, and what happens instead.
_OFF, _ON = ("false", "f", "no", "0"), ("true", "t", "yes", "1")
_NOT_FOLLOWED = {
    "DAGMAN_PUT_FAILED_JOBS_ON_HOLD": (
        _OFF,
        'A failed node fails. "dag rerun" starts it again while the DAG runs on.',
    ),
    "DAGMAN_ALLOW_ANY_NODE_NAME_CHARACTERS": (_OFF, 'A node\'s name cannot hold "+".'),
    "DAGMAN_REMOVE_JOBS_AFTER_LIMIT_CHANGE": (_OFF, "Lowering a limit kills nothing."),
    "DAGMAN_MUNGE_NODE_NAMES": (_ON, "The nodes of several DAG files get a number before their names."),
    "DAGMAN_REPORT_GRAPH_METRICS": (_OFF, '"dag check" gives the size and shape of the graph.'),
    "DAGMAN_METRICS_FILE_VERSION": (("2",), "The metrics file has the keys of version 2."),
    "DAGMAN_DEFAULT_NODE_LOG": ((), 'Name that file with "log" in the submit files.'),
}
_INHERIT, _INHERIT_PREFIX = "DAGMAN_INHERIT_ATTRS", "DAGMAN_INHERIT_ATTRS_PREFIX"
_ALWAYS_INHERITED = {
    "batch_name": "jobbatchname",
    "accounting_group": "acctgroup",
    "accounting_group_user": "acctgroupuser",
}
_KNOWN = {*_SETTINGS, *_NOT_FOLLOWED, _PER_INTERVAL, _INTERVAL, _INHERIT, _INHERIT_PREFIX}
_AMOUNT = (lambda value: required(value, type(value) in (int, float) and value >= 0), "a number, 0 or more")
_OF_SITE: Readers = {
    **dict.fromkeys(("max_jobs", "max_idle", "max_pre", "max_post"), whole_number(0)),
    "starts_per_second": _AMOUNT,
    "retry_delay": duration(),
    "max_disk": (
        lambda value: parse_size(required(value, type(value) is str), MIB),
        'a size such as "50 GB"',
    ),
    "changed": (lambda value: required(value, value in get_args(Changed)), '"redo" or "keep"'),
    "order": (
        lambda value: required(value, value in get_args(Order)),
        f"one of {', '.join(get_args(Order))}",
    ),
}
_REACH_SUBDAGS = ("auto_rescue", "order", "retry_delay", "starts_per_second")


def resolve_settings(
    dag: Dag, options: Options, site: Site, environ: Mapping[str, str], *, parent: Settings | None = None
) -> Settings:
    """A sub-DAG without a CONFIG line has its parent's file, and few of the flags. Warnings go to the DAG."""
    config = (dag.config or parent.config) if parent else _one_config(dag, options)
    overrides = {
        name: value
        for name, value in options.overrides.items()
        if not parent or options.by_records or name in _REACH_SUBDAGS
    }
    texts = {
        name[len(_ENVIRONMENT_PREFIX) :].upper(): (text, Place(f"the variable {name}"))
        for name, text in environ.items()
        if name.upper().startswith(f"{_ENVIRONMENT_PREFIX}DAGMAN_")
    }
    if config:
        texts |= _read_file(config, texts, dag, environ)
    inherited = {**(parent.inherited if parent else {}), **dict(_inherited(dag, texts))}
    of_site = read_table(table_in(site, "dag"), "[dag]", _OF_SITE, Place(FILE_NAME))
    fields = {**of_site, **dict(_converted(texts, dag.warnings)), **overrides}
    return Settings(**fields, config=config, inherited=inherited)


def _one_config(dag: Dag, options: Options) -> str | None:
    flagged = options.config and os.path.normpath(os.path.join(dag.folder, options.config))
    if flagged and dag.config and flagged != dag.config:
        message = (
            f"a DAG has one file of settings, but -config {flagged} and CONFIG {dag.config} are both given"
        )
        raise InvalidInput(Problem(message, hint="Leave out one of them, or merge the two files."))
    return flagged or dag.config


def _read_file(path: str, texts: _Texts, dag: Dag, environ: Mapping[str, str]) -> _Texts:
    """HTCondor reads settings as it reads submit files, with the same macros, conditions and includes."""
    name, earlier = os.path.relpath(path), {key.lower(): text for key, (text, _) in texts.items()}
    text = _COLON.sub(r"\1=", _PREFIX.sub("", _PASSED_OVER.sub("", read_text(path, Place(name)))))
    context = NodeContext(os.path.dirname(path), 0, earlier, {}, lambda _: None, environ, "")
    reading = DefinitionsAtQueue(
        Description(text, name), name, context, FilesAndPrograms(dag.warnings.append, run_programs=False)
    )
    if reading.queue:
        raise InvalidInput(Problem("this is not a setting", reading.queue.place, "Is this a submit file?"))
    scope = MacroScope(reading.table, name, context)
    return {
        key.upper(): (scope.value(definition).strip(), definition.place)
        for key, definition in reading.table.items()
        if key.upper() in _KNOWN and definition.text is not None
    }


def _inherited(dag: Dag, texts: _Texts) -> Iterator[tuple[str, str]]:
    """SET_JOB_ATTR labels DAGMan's own job, and these labels pass on to the nodes."""
    listed, prefix = (texts[name][0] if name in texts else "" for name in (_INHERIT, _INHERIT_PREFIX))
    wanted = {f"my.{prefix}{name}": name.lower() for name in listed.replace(",", " ").split()}
    for command, name in (_ALWAYS_INHERITED | wanted).items():
        if name in dag.attributes:
            # The three commands take bare text, and condor_submit would keep the quotes of a group in its name.
            text = dag.attributes[name] if command in wanted else unquoted(dag.attributes[name])
            yield command, text.replace("$", "$(DOLLAR)")


def _converted(texts: _Texts, warnings: list[Problem]) -> Iterator[tuple[str, Any]]:
    def value_of(name: str, convert: Callable[[str], Any]) -> Any:
        text, place = texts[name]
        try:
            return convert(text)
        except ValueError as wanted:
            raise InvalidInput(Problem(f"{name} must be {wanted}", place, "Mend the value.")) from None

    given = [name for name, (text, _) in texts.items() if text]
    if _PER_INTERVAL in given:
        seconds = value_of(_INTERVAL, _count) if _INTERVAL in given else 1
        yield "starts_per_second", value_of(_PER_INTERVAL, _count) / max(seconds, 1)
    for name in given:
        place = texts[name][1]
        if name in _SETTINGS:
            field, convert = _SETTINGS[name]
            value = value_of(name, convert)
            if value or name != "DAGMAN_SUBMIT_DELAY":  # a delay of 0 leaves another limit on starts in force
                yield field, value
        elif name in _NOT_FOLLOWED and texts[name][0].lower() not in _NOT_FOLLOWED[name][0]:
            warnings.append(
                Problem(f"{name} has no effect here", place, _NOT_FOLLOWED[name][1], warning=True)
            )
