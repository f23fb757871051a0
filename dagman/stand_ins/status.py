"""condor_status: this machine, or the nodes of a Slurm cluster. Each is one slot."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from dagman.common.problems import DagmanError
from dagman.common.site import FILE_NAME, Site, read_site
from dagman.common.tables import table_in
from dagman.engine.state.dag import RUNNING
from dagman.folder.layout import RunFolder
from dagman.language.classad import Ad, evaluate, is_true, literal
from dagman.loading.backends import Backends
from dagman.matching import machine_ad
from dagman.settings import LOCAL, Options
from dagman.stand_ins import printing
from dagman.stand_ins.flags import NO_SCHEDD, ToolFlag, expression, read_flags
from dagman.stand_ins.jobs.runs import jobs_in_queue, run_of

_FLAGS = (
    *printing.FLAGS,
    ToolFlag("constraint", 3, 1),
    ToolFlag("total", 1),
    ToolFlag("available", 2),
    ToolFlag("claimed", 2),
    ToolFlag("compact", 3),  # a machine has one line anyway
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("pool", "schedd", "submitters")),
)
_STATES = ("Owner", "Claimed", "Unclaimed", "Matched", "Preempting", "Drain", "Backfill", "BkIdle")
_MACHINES = printing.AdSource[Ad](lambda expr: lambda ad: evaluate(expr, ad), Ad.texts)


def main(words: list[str]) -> int:
    output, conditions, names, is_total = printing.Output(), [], [], False
    for given in read_flags("condor_status", _FLAGS, words):
        output.take(given)
        is_total |= given.name == "total"
        if given.name == "constraint":
            conditions.append(given.value)
        elif given.name in ("available", "claimed"):
            conditions.append(f'State == "{"Claimed" if given.name == "claimed" else "Unclaimed"}"')
        elif not given.name:
            names.append(f"Name == {literal(given.value)} || Machine == {literal(given.value)}")
    wanted = [*map(expression, conditions), expression(" || ".join(names) or "true")]
    machines = [
        ad for ad in _machines(read_site(os.getcwd())) if all(is_true(evaluate(each, ad)) for each in wanted)
    ]
    if output.form:
        output.print(machines, _MACHINES)
    elif machines:
        print(*(() if is_total else _table(machines)), *_totals(machines), sep="\n")
    return 0


def _machines(site: Site) -> list[Ad]:
    name = site.get("backend", LOCAL)
    settings = table_in(site, name)
    kind = settings.get("type", name)
    if kind == "slurm" and "login" not in settings:
        return list(_slurm_nodes(settings))
    if kind != LOCAL:
        raise DagmanError(
            f'this condor_status knows only this machine and a Slurm on it, and the backend is "{name}".'
        )
    capacity = (
        Backends(Options(()), site, RunFolder(os.path.abspath(FILE_NAME)), "status").get(name).capacity()
    )
    assert capacity
    host = os.uname().nodename
    running = [job for job in jobs_in_queue() if job.status == RUNNING and job.submitted and job.host == host]
    used = sum(run_of(job).description(job).resources.cpus for job in running)
    disk_kib = shutil.disk_usage(settings.get("scratch") or tempfile.gettempdir()).free // 1024
    free = max(0, capacity.cpus - used)
    return [_machine(settings, host, capacity.cpus, free, capacity.memory_mib, disk_kib, os.getloadavg()[0])]


def _slurm_nodes(settings: Mapping[str, object]) -> Iterator[Ad]:
    chosen = [
        f"--{flag}={settings[key]}"
        for key, flag in (("partition",) * 2, ("cluster", "clusters"))
        if key in settings
    ]
    command = ["sinfo", "--Node", "--noheader", "--format=%N|%C|%m|%d|%O", *chosen]
    answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if answer.returncode:
        raise DagmanError(f"sinfo failed: {answer.stderr.strip()}")
    for line in {line.partition("|")[0]: line for line in answer.stdout.splitlines() if "|" in line}.values():
        name, cpus, memory_mib, disk_mib, load = line.split("|")
        _, idle, unusable, total = map(int, cpus.split("/"))
        ad = _machine(
            settings,
            name,
            total,
            idle,
            int(memory_mib),
            int(disk_mib) * 1024,
            float(load.replace("N/A", "0")),
        )
        if unusable == total:
            ad.set("State", "Drained")
            ad.set("Activity", "Idle")
        yield ad


def _machine(
    settings: Mapping[str, object],
    name: str,
    cpus: int,
    free: int,
    memory_mib: int,
    disk_kib: int,
    load: float,
) -> Ad:
    """Other machines are taken to have this one's system."""
    release, system, gpus = {}, os.uname(), settings.get("gpus", 0)
    with suppress(OSError):
        release = platform.freedesktop_os_release()
    ad = machine_ad(
        name=name,
        cpus=cpus,
        memory_mib=memory_mib,
        disk_kib=disk_kib,
        gpus=len(gpus) if isinstance(gpus, list) else gpus if isinstance(gpus, int) else 0,
        system=system.sysname,
        machine=system.machine,
        os_release=release,
    )
    state = {"State": "Unclaimed", "Activity": "Idle"} if free else {"State": "Claimed", "Activity": "Busy"}
    for attribute, value in {
        "Cpus": free,
        "LoadAvg": load,
        **state,
        **table_in(dict(settings), "attributes"),
    }.items():
        ad.set(attribute, value)
    return ad


def _table(machines: Sequence[Ad]) -> Iterator[str]:
    width = max(18, *(len(str(ad.evaluate("Name"))) for ad in machines))
    yield f"{'Name':<{width}} OpSys      Arch     State     Activity LoadAv Mem   ActvtyTime\n"
    for ad in machines:
        values = map(ad.evaluate, ("Name", "OpSys", "Arch", "State", "Activity", "LoadAvg", "Memory"))
        yield f"%-{width}s %-10s %-8s %-9s %-8s %6.3f %4s  0+00:00:00" % tuple(values)


def _totals(machines: Sequence[Ad]) -> Iterator[str]:
    counts = Counter(str(ad.evaluate("State")).removesuffix("ed") for ad in machines)
    numbers = "".join(
        f" {counts[state.removesuffix('ed')]:>{max(len(state), 6 * (state == 'Drain'))}}" for state in _STATES
    )
    yield "\n               Total Owner Claimed Unclaimed Matched Preempting  Drain Backfill BkIdle\n"
    kind = f"{machines[0].evaluate('Arch')}/{machines[0].evaluate('OpSys')}"
    yield f"{kind:>14} {len(machines):5}{numbers}\n"
    yield f"{'Total':>14} {len(machines):5}{numbers}"
