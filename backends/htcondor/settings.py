"""The `[htcondor]` table of dagman.toml."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dagman.common.tables import Readers, duration, read_table, required
from dagman.job import NOTHING


class HTCondorSettings(NamedTuple):
    schedd: str | None = None
    pool: str | None = None
    check_interval: float = 60
    commands: Mapping[str, str] = NOTHING  # for each job whose description does not have them


def read_settings(table: Mapping[str, Any]) -> HTCondorSettings:
    return HTCondorSettings(**read_table(table, "[htcondor]", _READERS))


def _name(value: Any) -> Any:
    return required(value, isinstance(value, str) and re.fullmatch(r"[^\s\0-][^\s\0]*", value) is not None)


def _commands(table: Any) -> dict[str, str]:
    for name, value in required(table, isinstance(table, Mapping)).items():
        required(
            name, re.fullmatch(r"\+?[A-Za-z_][\w.]*", name, re.A) is not None and name.lower() != "queue"
        )
        required(value, isinstance(value, str | int | float))
    return {name: str(value) for name, value in table.items()}


_READERS: Readers = {
    "schedd": (_name, 'a name as "condor_status -schedd" shows it'),
    "pool": (_name, "the host of a central manager"),
    "check_interval": duration(1),
    "commands": (_commands, 'a table of submit commands, such as { accounting_group = "lab" }'),
}
