"""`dag cache`."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from dagman.cli.common import print_json, print_lines
from dagman.common.command_line import AsJson

_THIS_MACHINE = "this machine"


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it. This is safe while jobs run.")] = False,
    backend: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Use this backend's settings. For SSH, show the caches of its hosts.",
        ),
    ] = "local",
    as_json: AsJson = False,
) -> None:
    """Show or clear the large inputs that are kept for your jobs."""
    from dagman._backends.ssh.caches import cache_here, caches_of_hosts
    from dagman.common.problems import printable
    from dagman.common.setting_places import only
    from dagman.common.site import BUNDLED_BACKENDS, read_site
    from dagman.common.tables import table_in

    site = read_site(os.getcwd())
    if backend not in (*site, *BUNDLED_BACKENDS):
        raise typer.BadParameter(f"dagman.toml has no table [{backend}].", param_hint="--backend")
    table = table_in(site, backend)
    if table.get("type", backend) == "ssh":
        caches = caches_of_hosts(only(table, lambda key: key != "type"), site, clear)
    else:
        caches = {_THIS_MACHINE: cache_here(table, backend, clear)}
    if as_json:
        print_json({"caches": [{"host": host, **found} for host, found in caches.items()]})
    for host, found in caches.items():
        if found["error"]:
            print(printable(f"error: cannot use the cache of {host}: {found['error']}"), file=sys.stderr)
        elif not as_json:
            print_lines(map(printable, _lines(host, found)))
    raise typer.Exit(int(any(found["error"] for found in caches.values())))


def _lines(host: str, found: dict[str, Any]) -> Iterator[str]:
    from dagman.common.units import spell_size

    used = spell_size(sum(entry["size"] for entry in found["entries"]))
    bound = f"of {spell_size(found['limit'])}" if found["limit"] else "(turned off)"
    yield f"{host}: {used} {bound} in {found['folder']}"
    for entry in found["entries"]:
        when = (
            "being fetched"
            if entry["is_filling"]
            else time.strftime("%b %d %H:%M", time.localtime(entry["last_used"]))
        )
        yield f"  {spell_size(entry['size']):>10}  {when:13}  {entry['source']}"
