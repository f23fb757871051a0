"""The settings that describe one host to the worker: the `[local]` table of dagman.toml."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dagman._backends.base.lend_settings import read_lend
from dagman._backends.worker.protocol import Config, Sharing
from dagman._backends.worker.system.processes import enclosing_mark
from dagman.backend import Context
from dagman.common.tables import SWITCH, Readers, duration, read_table, required, whole_number
from dagman.common.units import parse_size
from dagman.language.classad import literal

_MIB = 1 << 20
_MOST_GPUS = 1024


class HostSettings(NamedTuple):
    """None stands for whatever the host turns out to have."""

    cpus: int | None = None
    memory: int | None = None  # MiB
    gpus: int | list[str] | None = None  # a count, or the cards' ids
    scratch: str | None = None
    kill_grace: float = 10.0
    enforce_memory: bool = False
    attributes: Mapping[str, str] = {}  # as ClassAd text
    cache: str | None = None
    cache_size: int | None = None  # bytes
    share: bool = True
    lend: Mapping[str, Any] | None = None

    def config(
        self, context: Context, found_cpus: int, found_memory_mib: int, gpus: list[str] | None
    ) -> Config:
        cpus, memory_mib = self.cpus or found_cpus, self.memory or found_memory_mib
        return Config(
            cpus,
            memory_mib,
            gpus,
            self.scratch,
            self.kill_grace,
            self.enforce_memory,
            sys.executable,
            self.cache,
            self.cache_size,
            self._sharing(context),
            self.lend,
        )

    def _sharing(self, context: Context) -> Sharing:
        name = os.path.basename(os.path.dirname(context.folder)).removesuffix(".run")
        stated = self.cpus or 0, self.memory or 0
        return Sharing(context.run_id, name, not self.share, *stated, parent=enclosing_mark())


def read_host_settings(table: Mapping[str, Any], where: str) -> HostSettings:
    return HostSettings(**read_table(table, where, READERS))


def gpu_ids(setting: int | list[str] | None, found: Callable[[], list[str]]) -> list[str]:
    """The cards to use. A count takes the first of those found, or where too few are found, numbers them."""
    if setting is None:
        return found()
    if isinstance(setting, list):
        return setting
    cards = found()[:setting] if setting else []
    return cards if len(cards) == setting else [str(number) for number in range(setting)]


def _memory(value: Any) -> int:
    mib = parse_size(str(required(value, type(value) in (int, float, str))), bare=_MIB) // _MIB
    return int(required(mib, mib > 0))


def _cache_size(value: Any) -> int:
    size = parse_size(str(required(value, type(value) in (int, float, str))), bare=_MIB)
    return int(required(size, size >= 0))


def _gpus(value: Any) -> int | list[str]:
    if isinstance(value, list):
        return [*dict.fromkeys(str(required(card, type(card) in (int, str))) for card in value)]
    return int(required(value, type(value) is int and 0 <= value <= _MOST_GPUS))


def _attributes(table: Any) -> dict[str, str]:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return "{" + ", ".join(literal(scalar(item)) for item in value) + "}"
        return literal(scalar(value))

    def scalar(value: Any) -> Any:
        return required(value, isinstance(value, (str, int, float)))

    items = required(table, isinstance(table, Mapping)).items()
    return {required(name, name.isascii() and name.isidentifier()): text(value) for name, value in items}


READERS: Readers = {
    "cpus": whole_number(1),
    "memory": (_memory, 'a number of MiB, or a size such as "16G"'),
    "gpus": (_gpus, f"a count up to {_MOST_GPUS}, or a list of ids such as [0, 2]"),
    "scratch": (
        lambda value: os.path.normpath(required(value, isinstance(value, str) and value[:1] in ("/", "~"))),
        "the full path of a folder",
    ),
    "cache": (
        lambda value: required(
            value, isinstance(value, str) and value[:1] in ("/", "~", "$") and "\0" not in value
        ),
        "the full path of a folder, which may begin with ~ or a variable of the host",
    ),
    "cache_size": (_cache_size, 'a number of MiB, a size such as "200G", or 0 for no cache'),
    "kill_grace": duration(),
    "enforce_memory": SWITCH,
    "share": SWITCH,
    "lend": (read_lend, 'true, false, or conditions such as { keyboard_idle = "15 min", other_load = 0.5 }'),
    "attributes": (
        _attributes,
        'a table of names with numbers, strings or booleans, such as { Site = "lab" }',
    ),
}
