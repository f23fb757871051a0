"""`dag pool`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from dagman.cli.common import print_json, print_lines
from dagman.common.command_line import AsJson

_HEADINGS = ("USER", "RUN", "STATE", "CPUS", "MEMORY", "GPUS", "QUEUED", "OF LATE")
_TEXT_COLUMNS = 3
_NOTES = {
    "stopped": "a stopped pool counts only for those of its jobs that live on",
    "killed": 'jobs of a killed pool count until they end; "dag submit" or "dag stop" for that run ends them',
}


def pool(as_json: AsJson = False) -> None:
    """Show each host with its runs, their shares, and its state.

    The hosts are this machine and the SSH hosts of dagman.toml. OF LATE is the part of the host that a run
    has used in the last ten minutes or so: whoever has used least comes first.
    """
    from dagman._backends.ssh.host_list import list_hosts
    from dagman.common.problems import printable
    from dagman.common.site import read_site

    hosts = list_hosts(read_site(os.getcwd()))
    if as_json:
        print_json({"hosts": hosts})
    else:
        print_lines(printable(line) for host in hosts for line in _lines(host))


def _lines(host: Mapping[str, Any]) -> Iterator[str]:
    name = host["host"] + " (this machine)" * (host["backend"] == "local")
    if host["error"]:
        yield f"{name}  {'asleep or away' if host['state'] == 'asleep' else 'away'}: {host['error']}"
        return
    lending, runs = host["lending"], host["runs"]
    state = "not free" if host["state"] == "owner" else host["state"]
    yield f"{name}  {state}: {_use(host)}"
    if lending:
        yield f"  lent on conditions: {lending['conditions']}" if lending["conditions"] else "  lent"
        if lending["reason"]:
            yield f"  no job starts now: {lending['reason']}"
    if not host["account"]:
        yield "  its runs cannot count each other: no folder for the account can be written there"
    elif host["is_lab"]:
        yield f"  its users share it through {host['account']}"
    elif lab := host["unusable_lab"]:
        yield f'  {lab} is passed over: it must be a folder that all can write, as after "chmod 1777"'
    if runs:
        rows = [_HEADINGS, *map(_cells, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (
                cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            yield "  " + "  ".join(cells)
        yield from (f"  {note}" for word, note in _NOTES.items() if any(run["state"] == word for run in runs))


def _use(host: Mapping[str, Any]) -> str:
    cpus, memory_mib = (sum(run[key] for run in host["runs"]) for key in ("cpus", "memory_mib"))
    parts = [f"{cpus} of {host['cpus']} CPUs", f"{_size(memory_mib)} of {_size(host['memory_mib'])}"]
    if host["gpus"]:
        parts.append(f"{len({card for run in host['runs'] for card in run['gpus']})} of {host['gpus']} GPUs")
    return f"{', '.join(parts)} taken"


def _cells(run: Mapping[str, Any]) -> tuple[str, ...]:
    state = run["state"] + ", own budget" * run["has_own_budget"]
    numbers = (
        run["cpus"],
        _size(run["memory_mib"]),
        len(run["gpus"]),
        run["queued"],
        f"{run['recent_use']:.0%}",
    )
    return run["user"], run["name"], state, *map(str, numbers)


def _size(mib: int) -> str:
    from dagman.common.units import spell_size

    return spell_size(mib << 20) if mib else "0"
