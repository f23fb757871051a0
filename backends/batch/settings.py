"""A batch system's table of dagman.toml, and what a job asks for there, by its category, and in its submit file."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from dagman._backends.base.host_settings import READERS
from dagman._backends.batch.pack_settings import PACK, PACK_READERS, PackSettings
from dagman.common.problems import Problem, nearest
from dagman.common.tables import (
    SWITCH,
    Readers,
    duration,
    read_table,
    required,
    table_of_tables,
    whole_number,
)
from dagman.common.units import parse_duration
from dagman.job import NOTHING, Job
from dagman.language.submit.words import unquoted

_CLOCK_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)
_MARGIN_SECONDS = 60  # so that the worker's limit, which names the submit command, comes before the system's
_SHORT_RETRY_POLLS, _LEAST_RETRY_SECONDS = 10, 40
_LONG_RETRY_SECONDS = 24 * 3600


class BatchSettings(NamedTuple):
    table: str  # its name in dagman.toml
    prefix: str  # of its submit commands
    command_keys: Mapping[str, str]  # each submit command with the key of `requests` that it sets
    command_readers: Readers
    requests: Mapping[str, Any]
    categories: Mapping[str, Mapping[str, Any]]  # the same, for the nodes of each category
    own: Mapping[str, Any]  # the dialect's further settings
    packing: PackSettings
    login: str | None = None  # None: the commands run on this machine
    folder: str = "~/.local/state/dagman/clusters"  # behind the login
    shared_filesystem: bool | None = None  # None: as it turns out
    arrays: bool = True
    send_memory: bool = True
    fit_memory: bool = False
    python: str | None = None
    setup: str = ""
    max_pending: int = 1000
    poll_interval: float = 30
    file_wait: float = 60
    scratch: str | None = None
    kill_grace: float = 10
    attributes: Mapping[str, str] = NOTHING
    cache: str | None = None
    cache_size: int | None = None

    def retry_seconds(self, has_worked: bool) -> float:
        """For how long to try again after an error that may never pass."""
        short = max(_LEAST_RETRY_SECONDS, _SHORT_RETRY_POLLS * self.poll_interval)
        return _LONG_RETRY_SECONDS if has_worked else short

    def asked(self, job: Job, category: str | None) -> dict[str, Any]:
        """The value that wins for each request, with `time` in seconds. The `options` of all three places add up."""
        asked: dict[str, Any] = {"options": ()}
        by_category = self.categories.get(category or "", {})
        for key, value in (*self.requests.items(), *by_category.items(), *self._asked_by(job)):
            asked[key] = asked[key] + value if key == "options" else value
        return asked

    def chooses_cards(self, job: Job, category: str | None) -> bool:
        """Whether the user has seen to the kind of GPU that the job gets, as far as we can tell."""
        asked = self.asked(job, category)
        return bool(asked.get("gpu_type") or asked["options"] or "partition" in dict(self._asked_by(job)))

    def place_of_option(self, pattern: str, job: Job, category: str | None) -> str | None:
        """Where the last of the job's options that match is written."""
        places = {
            f'{self.prefix}options, with "dag edit"': dict(self._asked_by(job)),
            f"options in [{self.table}.categories.{category}] of dagman.toml": self.categories.get(
                category or "", {}
            ),
            f"options in [{self.table}] of dagman.toml": self.requests,
        }
        matches = re.compile(pattern).match
        return next(
            (place for place, keys in places.items() if any(map(matches, keys.get("options", ())))), None
        )

    def how_to_raise_time(self, job: Job, category: str | None) -> str:
        """It names the setting that wins, as raising any other would do nothing."""
        by_command = f'{self.prefix}time with "dag edit"'
        if "time" in dict(self._asked_by(job)):
            return f"Raise {by_command}."
        is_by_category = "time" in self.categories.get(category or "", {})
        table = f"{self.table}.categories.{category}" if is_by_category else self.table
        return f"Raise time in [{table}] of dagman.toml, or {by_command}."

    def misspellings(self, job: Job, system: str, submit_program: str) -> Iterator[Problem]:
        for name in job.commands:
            if name.startswith(self.prefix) and name not in self.command_keys:
                guess = nearest(name.removeprefix(self.prefix), set(self.command_keys.values()))
                otherwise = f"Put options of {submit_program} in {self.prefix}options."
                hint = f'Did you mean "{self.prefix}{guess}"?' if guess else otherwise
                yield Problem(f'"{name}" is not passed on to {system}', hint=hint, warning=True)

    def _asked_by(self, job: Job) -> Iterator[tuple[str, Any]]:
        limits = job.supervision
        if job.stated_seconds:
            yield "time", job.stated_seconds
        # allowed_execute_duration starts afresh at each checkpoint, so it does not bound such a job.
        if seconds := limits.job_seconds or (limits.checkpoint_exit_code is None and limits.execute_seconds):
            yield "time", min(seconds + _MARGIN_SECONDS, job.stated_seconds or math.inf)
        given = {name: unquoted(text) for name in self.command_keys if (text := job.commands.get(name))}
        for name, value in read_table(given, "the submit file", self.command_readers).items():
            yield self.command_keys[name], value


def read_settings(
    table: Mapping[str, Any],
    name: str,
    requests: Readers,
    own: Readers,
    prefix: str,
    standard: Mapping[str, str],
) -> BatchSettings:
    """`name` is that of the table. The rest is the dialect's."""
    requests = {
        **requests,
        "time": (read_time, 'a time above zero, such as "90m", "12:00:00" or "2-00:00:00"'),
    }
    by_category = table_of_tables, f"a table for each category, such as [{name}.categories.heavy]"
    values = read_table(
        table, f"[{name}]", {**requests, "categories": by_category, **own, **SETTINGS, **PACK_READERS}
    )
    categories = {
        category: read_table(keys, f"[{name}.categories.{category}]", {**requests, "pack": PACK})
        for category, keys in values.pop("categories", {}).items()
    }
    if "python" in values and "login" not in values:
        values["python"] = os.path.expanduser(values["python"])
    # HTCondor's own commands come first, so that the others win.
    commands = {**standard, "batch_runtime": "time", **{prefix + key: key for key in requests}}
    readers = {command: requests[key] for command, key in commands.items()}
    readers["batch_runtime"] = parse_duration, "a number of seconds"
    asked, own_values = ({key: values.pop(key) for key in keys if key in values} for keys in (requests, own))
    packing = PackSettings(**{key: values.pop(key) for key in PACK_READERS if key in values})
    return BatchSettings(name, prefix, commands, readers, asked, categories, own_values, packing, **values)


def read_name(value: Any) -> str:
    text = str(required(value, type(value) in (int, str)))
    return str(required(text, text.isprintable() and bool(text.strip())))


def options_reader(is_reserved: Callable[[str], bool]) -> Callable[[Any], tuple[str, ...]]:
    """What reads further options of a submit command, from a string or a list."""

    def read(value: Any) -> tuple[str, ...]:
        words = shlex.split(value) if isinstance(value, str) else required(value, isinstance(value, list))
        for word in words:
            required(word, isinstance(word, str) and word.isprintable() and not is_reserved(word))
        return tuple(required(words, not words or words[0].startswith("-")))

    return read


def read_time(value: Any) -> float:
    """The seconds of a time such as 2-03:04:05, 10:01 or 2h. A bare number is minutes."""
    text = str(required(value, type(value) in (int, float, str))).strip()
    if found := _CLOCK_TIME.fullmatch(text):
        days, *parts = found.groups()
        units = (86400, 3600, 60, 1) if days or parts[2] else (0, 60, 1, 0)
        seconds: float = sum(int(part or 0) * unit for part, unit in zip(found.groups(), units, strict=True))
    else:
        seconds = parse_duration(text, bare=60)
    return float(required(seconds, 0 < seconds < math.inf))


SETTINGS: Readers = {
    "python": (
        read_name,
        "the path of a Python on the compute nodes",
    ),
    "setup": (
        lambda value: required(value, isinstance(value, str) and "\0" not in value).replace("\r\n", "\n"),
        'shell commands, such as "module load apptainer"',
    ),
    "login": (read_name, 'a host that ssh knows, such as "login.example.org"'),
    "folder": READERS["scratch"],
    "shared_filesystem": SWITCH,
    "arrays": SWITCH,
    "send_memory": SWITCH,
    "fit_memory": SWITCH,
    "max_pending": whole_number(1),
    "poll_interval": duration(may_be_least=False),
    "file_wait": duration(may_be_least=False),
    **{key: READERS[key] for key in ("scratch", "kill_grace", "attributes", "cache", "cache_size")},
}
