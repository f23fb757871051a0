"""`condor_submit_dag`'s flags, which ignore case and may be shortened, so that typer cannot read them."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dagman.common.problems import InvalidInput, Problem, nearest
from dagman.language.dag.extras import read_assignments
from dagman.settings import Options


class CondorRequest(NamedTuple):
    options: Options
    no_submit: bool


class _Flag(NamedTuple):
    shortest: int
    value: str = ""  # what must follow: "text", "number" or "count"
    field: str = ""  # of Options or Settings; with none it has no effect
    constant: bool = True


_FLAGS = {
    "force": _Flag(1, field="force"),
    "maxjobs": _Flag(4, "count", "max_jobs"),
    "maxidle": _Flag(4, "count", "max_idle"),
    "maxpre": _Flag(5, "count", "max_pre"),
    "maxpost": _Flag(5, "count", "max_post"),
    "maxhold": _Flag(4, "count", "max_hold_scripts"),
    "priority": _Flag(1, "number", "priority"),
    "config": _Flag(1, "text", "config"),
    "autorescue": _Flag(2, "count", "auto_rescue"),
    "dorescuefrom": _Flag(5, "count", "rescue_from"),
    "dorecovery": _Flag(5, field="salvage"),
    "rescuefile": _Flag(3, "text", "rescue_file"),
    "load_save": _Flag(3, "text", "load_save"),
    "alwaysrunpost": _Flag(3, field="always_run_post"),
    "dontalwaysrunpost": _Flag(5, field="always_run_post", constant=False),
    "usedagdir": _Flag(2, field="use_dag_dir"),
    "import_env": _Flag(2, field="import_env"),
    "include_env": _Flag(3, "text", "include_env"),
    "insert_env": _Flag(8, "text", "insert_env"),
    "batch_name": _Flag(3, "text", "batch_name"),
    "append": _Flag(1, "text", "append"),
    "no_submit": _Flag(4, field="no_submit"),
    "dumprescue": _Flag(2, field="no_submit"),
    "remote": _Flag(1, "text", "remote"),
    "schedd_address_file": _Flag(8, "text", "remote"),
    "schedd_daemon_ad_file": _Flag(8, "text", "remote"),
    "insert_sub_file": _Flag(3, "text"),
    "allowversionmismatch": _Flag(3),
    "batch_id": _Flag(7, "text"),
    "dagman": _Flag(2, "text"),
    "debug": _Flag(2, "number"),
    "do_recurse": _Flag(4),
    "no_recurse": _Flag(4),
    "notification": _Flag(3, "text"),
    "suppress_notification": _Flag(3),
    "dont_suppress_notification": _Flag(6),
    "lockfile": _Flag(3, "text"),
    "outfile_dir": _Flag(1, "text"),
    "submitmethod": _Flag(3, "count"),
    "terse": _Flag(1),
    "update_submit": _Flag(2),
    "valgrind": _Flag(2),
    "verbose": _Flag(1),
}
_MACRO = re.compile(r"(\+?[\w.]+)\s*=(.*)", re.A | re.S)
_OWN_SPELLINGS = {"help": "dag submit --help", "version": "dag --version"}
# Of the lines that -append gives DAGMan's own job, these pass on to the nodes.
INHERITED = ("accounting_group", "accounting_group_user")


def parse_condor_flags(words: Sequence[str]) -> CondorRequest:
    """Every word that is no flag, and no flag's value, is a file, or else a submit file's name=value."""
    files: list[str] = []
    fields: dict[str, Any] = {"overrides": {}, "include_env": (), "insert_env": {}, "job_commands": {}}
    for name, value, word in read_condor_flags(words):
        if name:
            _set(fields, _FLAGS[name].field, value, word)
        else:
            files.append(word)
    if any("=" in word for word in files) or "append" in (name for name, *_ in read_condor_flags(words)):
        files = _without_macros(files, words, fields["job_commands"])
    no_submit = fields.pop("no_submit", False)
    return CondorRequest(Options(tuple(files), **fields), no_submit)


def _without_macros(plain: list[str], words: Sequence[str], macros: dict[str, str]) -> list[str]:
    """With a submit file, the words name=value go to `macros`."""
    from dagman.language.submit.syntax import standard_name
    from dagman.loading.root_files import is_submit_file

    if not any(map(is_submit_file, plain)):
        return plain
    if appended := next((word for name, _, word in read_condor_flags(words) if name == "append"), None):
        hint = "Give name=value, which counts as the file's first line."
        raise InvalidInput(Problem(f"{appended} is not for a submit file", hint=hint))
    found = {word: None if os.path.exists(word) else _MACRO.fullmatch(word) for word in plain}
    macros.update((standard_name(each[1]), each[2].strip()) for each in found.values() if each)
    return [word for word in plain if not found[word]]


def read_condor_flags(words: Sequence[str]) -> Iterator[tuple[str, str | int, str]]:
    """The whole name of each flag, its value, and the word as it was typed. A file has no name."""
    rest = iter(words)
    for word in rest:
        name = _find(word) if word.startswith("-") else ""
        yield name, _value(word, _FLAGS[name], rest) if name else word, word


def _find(word: str) -> str:
    typed = word.lstrip("-").lower().replace("-", "_")
    for name, flag in _FLAGS.items():
        if name.startswith(typed) and len(typed) >= flag.shortest:
            return name
    if typed in _OWN_SPELLINGS:
        raise InvalidInput(Problem(f"there is no flag {word}", hint=f'Write "{_OWN_SPELLINGS[typed]}".'))
    guess = nearest(typed, _FLAGS)
    hint = f"Did you mean -{guess}?" if guess else 'See "dag submit --help".'
    raise InvalidInput(Problem(f"there is no flag {word}", hint=hint))


def _value(word: str, flag: _Flag, rest: Iterator[str]) -> str | int:
    if not flag.value:
        return flag.constant
    text = next(rest, None)
    if text is not None and flag.value == "text":
        return text
    digits = (text or "").removeprefix("-" if flag.value == "number" else "+")
    if text is None or not (digits.isascii() and digits.isdecimal() and len(digits) < 10):
        wanted = {"text": "a value", "number": "a whole number", "count": "a whole number, 0 or more"}[
            flag.value
        ]
        raise InvalidInput(Problem(f"{word} needs {wanted}", hint=f"Write it after {word}."))
    return int(text)


def _set(fields: dict[str, Any], field: str, value: Any, word: str) -> None:
    if field == "remote":
        hint = 'The manager runs here. Log in to that host, and use "--backend htcondor" there.'
        raise InvalidInput(Problem(f"{word} cannot be used", hint=hint))
    if field == "include_env":
        fields[field] += tuple(value.replace(",", " ").split())
    elif field == "insert_env":
        if (assignments := read_assignments(value)) is None:
            raise InvalidInput(Problem(f"{word} needs name=value", hint=f"Write {word} 'A=1;B=2'."))
        fields[field].update(assignments)
    elif field == "batch_name":
        fields["job_commands"][field] = value.strip('"')
    elif field == "append":
        name, _, text = value.partition("=")
        if name.strip().lower() in INHERITED:
            fields["job_commands"][name.strip().lower()] = text.strip()
    elif field in Options._fields or field == "no_submit":
        fields[field] = value
    elif field:
        fields["overrides"][field] = value
