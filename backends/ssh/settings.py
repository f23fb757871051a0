"""The `[ssh]` table of dagman.toml. A host's setting that stands in `[ssh]` itself holds for every host."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from backends.host_settings import HostSettings, read_host_settings
from dagman.backend import Context
from dagman.language.site import FILE_NAME, Site
from dagman.problems import InvalidInput, Place, Problem, nearest
from stork.errors import TransferError
from stork.protocols.ssh import connection_to
from stork.units import parse_duration

_CONNECTION_KEYS = ("config_file", "ssh_command")


class Target(NamedTuple):
    """One host, as the settings describe it."""

    name: str  # an alias of the ssh configuration, or [user@]host[:port]
    site: Site  # how to connect
    worker: HostSettings
    shared_filesystem: bool | None = None  # None: as it turns out
    folder: str = "~/.local/state/dagman/hosts"
    python: str = "python3"
    lost_after: float = 12 * 3600.0


def read_targets(context: Context) -> list[Target]:
    table = context.settings
    hosts = table.get("hosts")
    if not hosts or not isinstance(hosts, Mapping):
        raise _fault("the SSH backend has no hosts", "Add a table for each, such as [ssh.hosts.node1].")
    _check_keys(table, "[ssh]", ("hosts", *_CONNECTION_KEYS))
    common = {key: value for key, value in table.items() if key in _HOST_KEYS}
    reach = {**context.site.get("ssh", {}), **table}  # a backend of another name connects as `[ssh]` says
    if reach.get("config_file") == "~/.ssh/config":  # the default, which need not exist
        del reach["config_file"]
    site = {"ssh": reach}
    _read_target("", site, common, "[ssh]")
    targets = []
    for name, own in hosts.items():
        where = f"[ssh.hosts.{name}]" if name.replace("-", "_").isidentifier() else f'[ssh.hosts."{name}"]'
        if not isinstance(own, Mapping):
            raise _fault(f"the host {name} must be a table", f"Write its settings under {where}.")
        _check_keys(own, where, ())
        target = _read_target(name, site, {**common, **own}, where)
        shared_attributes = read_host_settings(
            {"attributes": common.get("attributes", {})}, "[ssh]"
        ).attributes
        attributes = {**shared_attributes, **target.worker.attributes}
        targets.append(target._replace(worker=target.worker._replace(attributes=attributes)))
        try:
            connection_to(name, site)  # which checks the name, and opens nothing
        except TransferError as error:
            raise _fault(f"cannot use {where}: {error}") from None
    return targets


def _check_keys(table: Mapping[str, Any], where: str, also: tuple[str, ...]) -> None:
    known = (*also, *_HOST_KEYS)
    for key, value in table.items():
        if key in known:
            continue
        if isinstance(value, Mapping) and not also and not nearest(key, known):
            hint = 'Put a name with dots in quotes, as in [ssh.hosts."node1.example.org"].'
        elif key in _CONNECTION_KEYS:
            hint = "It belongs under [ssh]."
        elif guess := nearest(key, known):
            hint = f'Did you mean "{guess}"?'
        else:
            hint = f"The settings are {', '.join(known)}. User, port and keys go in the ssh configuration."
        raise _fault(f'{where} has no setting "{key}"', hint)


def _read_target(name: str, site: Site, table: Mapping[str, Any], where: str) -> Target:
    own = {}
    for key, (read, wanted) in _READERS.items():
        if key in table:
            own[key] = read(table[key])
            if own[key] is None:
                raise _fault(f"{key} in {where} cannot be {table[key]!r}", f"Give {wanted}.")
    worker = read_host_settings({key: table[key] for key in table if key not in _READERS}, where)
    return Target(name, site, worker, **own)


def _duration(value: Any) -> float | None:
    try:
        return math.inf if value == "never" else parse_duration(str(value)) or None
    except ValueError:
        return None


def _fault(message: str, hint: str = "") -> InvalidInput:
    return InvalidInput(Problem(message, Place(FILE_NAME), hint))


# Each gives None for a value that it cannot take.
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "shared_filesystem": (lambda value: value if isinstance(value, bool) else None, "true or false"),
    "folder": (
        lambda value: value if isinstance(value, str) and value[:1] in ("/", "~") else None,
        "the full path of a folder on the host",
    ),
    "python": (
        lambda value: value if isinstance(value, str) and value.strip() else None,
        'the command that starts Python on the host, such as "/opt/python/bin/python3"',
    ),
    "lost_after": (_duration, 'a time such as "2 hours", or "never"'),
}
_HOST_KEYS = (*HostSettings._fields, *_READERS)
