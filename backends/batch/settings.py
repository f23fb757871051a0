"""The `[slurm]` table of dagman.toml."""

import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from dagman._backends.base.host_settings import READERS
from dagman.common.tables import Readers, read_table, required, table_of_tables
from dagman.common.units import parse_duration
from dagman.job import NOTHING

# dagman cannot follow a job if these are changed.
_RESERVED = (
    *("--array", "--chdir", "--clusters", "--error", "--help", "--input", "--open-mode", "--output"),
    *("--quiet", "--requeue", "--test-only", "--usage", "--version", "--wait", "--wrap"),
)
_RESERVED_LETTERS = re.compile(r"-[HOsv]*[aDehiMoQVW]")  # alone, or behind those that take no value
_CLOCK_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)


class SlurmSettings(NamedTuple):
    requests: Mapping[str, Any]  # by the keys of REQUESTS
    categories: Mapping[str, Mapping[str, Any]]  # the same, for the nodes of each category
    table: str  # its name in dagman.toml
    cluster: str | None = None
    arrays: bool = True
    send_memory: bool = True
    python: str = sys.executable
    setup: str = ""
    max_pending: int = 1000
    poll_interval: float = 30
    file_wait: float = 60
    scratch: str | None = None
    kill_grace: float = 10
    attributes: Mapping[str, str] = NOTHING


def read_settings(table: Mapping[str, Any], name: str) -> SlurmSettings:
    """`name` is that of the table."""
    # Slurm's commands obey this variable, so it is the default. Naming it keeps all of them to one cluster.
    inherited = {"cluster": os.environ["SLURM_CLUSTERS"]} if os.environ.get("SLURM_CLUSTERS") else {}
    values = read_table({**inherited, **table}, f"[{name}]", {**REQUESTS, **_OTHERS})
    requests = {key: values.pop(key) for key in REQUESTS if key in values}
    categories = {
        category: read_table(keys, f"[{name}.categories.{category}]", REQUESTS)
        for category, keys in values.pop("categories", {}).items()
    }
    return SlurmSettings(requests, categories, name, **values)


def minutes_of(seconds: float) -> int:
    """Rounded up, and never the zero that Slurm takes for no limit."""
    return max(1, math.ceil(seconds / 60))


def _minutes(value: Any) -> int:
    """A time as Slurm writes it, where a bare number is minutes, or with a unit."""
    text = str(required(value, type(value) in (int, float, str))).strip()
    if found := _CLOCK_TIME.fullmatch(text):
        days, *parts = found.groups()
        units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
        seconds: float = int(days or 0) * 86400 + sum(
            int(n or 0) * unit for n, unit in zip(parts, units, strict=True)
        )
    else:
        seconds = parse_duration(text, bare=60)
    return minutes_of(required(seconds, seconds > 0))


def _name(value: Any) -> str:
    text = str(required(value, type(value) in (int, str)))
    return str(required(text, text.isprintable() and bool(text.strip())))


def _is_reserved(word: str) -> bool:
    """sbatch takes the beginning of an option's name for the option."""
    name = word.partition("=")[0]
    is_long = name.startswith("--") and any(option.startswith(name) for option in _RESERVED)
    return is_long or bool(_RESERVED_LETTERS.match(word))


def _options(value: Any) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else required(value, isinstance(value, list))
    for word in words:
        required(word, isinstance(word, str) and word.isprintable() and not _is_reserved(word))
    return tuple(required(words, not words or words[0].startswith("-")))


def _seconds(value: Any) -> float:
    return float(required(value, type(value) in (int, float) and 0 < value < math.inf))


#: What the table, a category or a submit file can ask of Slurm.
REQUESTS: Readers = {
    "partition": (_name, "the name of a partition, as sinfo lists them"),
    "account": (_name, "the name of an account"),
    "qos": (_name, "the name of a QOS"),
    "gpu_type": (_name, 'a type of GPU, such as "a100"'),
    "time": (_minutes, 'a time above zero, such as "90m", "12:00:00" or "2-00:00:00"'),
    "options": (
        _options,
        'options of sbatch, such as "--constraint=avx2 --nice=10", other than ' + ", ".join(_RESERVED),
    ),
}
_OTHERS: Readers = {
    "categories": (table_of_tables, "a table for each category, such as [slurm.categories.heavy]"),
    "cluster": (lambda value: required(_name(value), "," not in str(value)), "the name of one cluster"),
    "python": (lambda value: os.path.expanduser(_name(value)), "the path of a Python on the compute nodes"),
    "setup": (
        lambda value: required(value, isinstance(value, str) and "\0" not in value).replace("\r\n", "\n"),
        'shell commands, such as "module load apptainer"',
    ),
    "arrays": READERS["enforce_memory"],
    "send_memory": READERS["enforce_memory"],
    "max_pending": READERS["cpus"],
    "poll_interval": (_seconds, "a number of seconds above zero"),
    "file_wait": (_seconds, "a number of seconds above zero"),
    **{key: READERS[key] for key in ("scratch", "kill_grace", "attributes")},
}
