#!/usr/bin/env python3
"""What it costs that runs share a machine, and how well they do.

    sharing.py 10000       with that many jobs in the run that is alone

The run without an account is the same program, with a folder for the account that cannot be made. The runs that
share have jobs that only sleep: `tests/campaign/sharing.py` has them. Needs Linux.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import peers
from measuring import (
    Cost,
    bare_environment,
    measure,
    new_folder,
    print_beside,
    print_row,
    write_lines,
)

from dagman._backends.worker.system.machine import usable_cpus
from tests.campaign.sharing import Plan, small_beside_large, three_together
from tests.waiting import processes_in, until

_WATCHED_SECONDS = 30
_PAIRS = 16


def alone(size: int) -> None:
    def once(prefix: str) -> Cost:
        with new_folder() as folder:
            peers.write_files("dag", "wide", size, folder)
            return measure(f"env {prefix} dag submit w.dag", folder)

    # Single runs differ by more than the cost that is sought, so this takes means, with each kind first in turn.
    prefixes = {"dag": "", "no account": "DAGMAN_ACCOUNT=/dev/null/account"}
    seconds = dict.fromkeys(prefixes, 0.0)
    for number in range(_PAIRS):
        for name in sorted(prefixes, reverse=bool(number % 2)):
            seconds[name] += once(prefixes[name]).seconds / _PAIRS
    print_beside(f"{size:,} jobs, alone on the machine", seconds)


def waiting() -> None:
    def cpu_seconds(folder: Path) -> float:
        threads = (
            each for pid in processes_in(folder) for each in Path(f"/proc/{pid}").glob("task/*/schedstat")
        )
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    def states() -> list[str]:
        listing = subprocess.check_output(["dag", "pool", "--json"], cwd=top, env=bare_environment(top))
        return sorted(run["state"] for run in json.loads(listing)["hosts"][0]["runs"])

    with new_folder() as top, ExitStack() as runs:
        for name, expected in (("holder", ["running"]), ("waiter", ["running", "waiting"])):
            (top / name).mkdir()
            write_lines(top / name / "j.sub", ["executable = /bin/sleep", "arguments = 3600", "queue"])
            write_lines(top / name / "w.dag", (f"JOB n{n} j.sub" for n in range(1000 + usable_cpus())))
            measure(f"env DAGMAN_ACCOUNT={top}/account dag submit --detach w.dag", top / name)
            runs.callback(measure, "dag stop", top / name)
            until(lambda expected=expected: states() == expected)
        time.sleep(3)  # until its jobs have been told why they wait
        before = cpu_seconds(top / "waiter")
        time.sleep(_WATCHED_SECONDS)
        share = (cpu_seconds(top / "waiter") - before) / _WATCHED_SECONDS
    print_row("A run that waits for another, manager and pool", f"{share:.2%} of a core", "")


def together(size: int) -> None:
    plan = Plan(seconds=max(3, min(30, size / 300)))
    with new_folder() as top:
        ratio = three_together(plan, top, [None])
        print_row("Three runs at once", f"{ratio:.2f} times their work per CPU", "")
        ratio = small_beside_large(plan, top, [None])
        print_row("A small run beside a large one", f"{ratio:.2f} times its time alone", "")


if __name__ == "__main__":
    jobs = int(sys.argv[1]) if sys.argv[1:] else 10_000
    alone(jobs)
    waiting()
    together(jobs)
