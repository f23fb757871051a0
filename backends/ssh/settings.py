"""The `[ssh]` table of dagman.toml. A host's setting that stands in `[ssh]` itself holds for every host."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dagman._backends.base.host_settings import READERS, HostSettings
from dagman._backends.pools.link import Power
from dagman.backend import Context
from dagman.common.problems import InvalidInput, Place, Problem, nearest
from dagman.common.setting_places import overlay, place_of
from dagman.common.site import FILE_NAME, Site
from dagman.common.tables import SWITCH, Readers, duration, read_table, required, table_of_tables
from dagman.common.transfer_errors import TransferError
from dagman.common.units import parse_duration
from dagman.ssh.connect import connection_to

DEFAULT_FOLDER = "~/.local/state/dagman/hosts"
_DEFAULT_CONFIG = "~/.ssh/config"


class Target(NamedTuple):
    """One host, as the settings describe it."""

    name: str  # an alias of the ssh configuration, or [user@]host[:port]
    site: Site  # how to connect
    worker: HostSettings
    shared_filesystem: bool | None = None  # None: as it turns out
    folder: str = DEFAULT_FOLDER
    python: str = "python3"
    lost_after: float = 12 * 3600.0
    power: Power = Power()


def read_targets(context: Context, *, may_be_none: bool = False) -> list[Target]:
    common = read_table(context.settings, "[ssh]", {**_OF_ALL, **_OF_A_HOST})
    if not common.get("hosts") and may_be_none:  # the table serves Stork too
        return []
    if not common.get("hosts"):
        place = place_of(context.site, "ssh") or place_of(context.site, "backend")
        raise _fault(
            "the SSH backend has no hosts", place, "Add a table for each, such as [ssh.hosts.node1]."
        )
    # A backend of another name connects as `[ssh]` says.
    reach = overlay(context.site.get("ssh", {}), context.settings)
    if reach.get("config_file") == _DEFAULT_CONFIG:  # which need not exist
        del reach["config_file"]
    return [_read_target(name, common, {"ssh": reach}) for name in common["hosts"]]


def _read_target(name: str, common: Mapping[str, Any], site: Site) -> Target:
    table = common["hosts"][name]
    where = f"[ssh.hosts.{name}]" if name.replace("-", "_").isidentifier() else f'[ssh.hosts."{name}"]'
    for key in table.keys() - _OF_A_HOST.keys():
        if hint := _where_it_belongs(key, table[key]):
            raise _fault(f'{where} has no setting "{key}"', place_of(table, key), hint)
    values = {**common, **read_table(table, where, _OF_A_HOST)}
    values["attributes"] = {**common.get("attributes", {}), **values.get("attributes", {})}
    if isinstance(table.get("lend"), Mapping):
        values["lend"] = {**(common.get("lend") or {}), **values["lend"]}
    values["power"] = power = Power(**{key: values[key] for key in Power._fields if key in values})
    if "sleep" in table and power.sleep and not power.wake:
        raise _fault(
            f"{where} has `sleep` without `wake`",
            place_of(table, "sleep"),
            "Add `wake`: only a host that we woke is put to sleep.",
        )
    try:
        connection_to(name, site)  # which checks the name, and opens nothing
    except TransferError as error:
        raise _fault(f"cannot use {where}: {error}", place_of(common["hosts"], name)) from None
    worker = HostSettings(**{key: values[key] for key in READERS if key in values})
    return Target(name, site, worker, **{key: values[key] for key in Target._field_defaults if key in values})


def _where_it_belongs(key: str, value: Any) -> str:
    if key in _OF_ALL:
        return "It belongs under [ssh]."
    if key.lower() in ("user", "port", "hostname", "identityfile", "proxyjump"):
        return f"Write it in {_DEFAULT_CONFIG}, as for ssh itself."
    if isinstance(value, Mapping) and not nearest(key, _OF_A_HOST):
        return 'Put a name with dots in quotes, as in [ssh.hosts."node1.example.org"].'
    return ""


def _duration(value: Any) -> float:
    seconds = math.inf if value == "never" else parse_duration(str(value))
    return float(required(seconds, seconds > 0))


def _fault(message: str, place: Place | None, hint: str = "") -> InvalidInput:
    return InvalidInput(Problem(message, place or Place(FILE_NAME), hint))


_OF_ALL: Readers = {
    "hosts": (table_of_tables, "a table for each host, such as [ssh.hosts.node1]"),
    **dict.fromkeys(("config_file", "ssh_command"), (lambda value: value, "")),  # `connection_to` checks them
}
_OF_A_HOST: Readers = {
    **READERS,
    "shared_filesystem": SWITCH,
    "folder": READERS["scratch"],
    "python": (
        lambda value: required(value, isinstance(value, str) and value.isprintable() and bool(value.strip())),
        'the command that starts Python on the host, such as "/opt/python/bin/python3"',
    ),
    "lost_after": (_duration, 'a time such as "2 hours", or "never"'),
    **dict.fromkeys(
        ("wake", "sleep"),
        (
            lambda value: required(value, isinstance(value, str) and "\0" not in value),
            "a shell command, in quotes",
        ),
    ),
    "sleep_after": duration(may_be_least=False),
}
