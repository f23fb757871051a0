#!/usr/bin/env python3
"""Measure very large DAGs, start-up, and runs that wait.

table.py plan NODES      `dag check` beside DAGMan's checker, and beside ten times as many nodes
table.py first NODES     the time to the first job
table.py noop NODES      NOOP nodes: a run, its recovery, and `dag status`
table.py killed NODES    ten times as many, killed half-way and taken up
table.py start ROUNDS    `dag --help` and `dag submit` of one job, beside `import typer`
table.py idle JOBS       the CPU time that sleeping jobs cost
table.py held JOBS       editing and releasing held jobs
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import peers
from measuring import (
    Cost,
    bare_environment,
    measure,
    medians,
    new_folder,
    print_beside,
    print_row,
    skip,
    spelled,
    started,
    times,
    wait_until,
    write_lines,
)

_NOOP_RECORD_BYTES = 100  # about


def plan(size: int) -> None:
    costs = peers.compare("grid", size, ["dag", "dagman"], plan=True)
    ours, ratios = costs["dag"], []
    if theirs := costs.get("dagman"):
        ratios.append(times(ours.seconds, theirs.seconds, "DAGMan's checker"))
        ratios.append(times(ours.mib, theirs.mib, "its memory", "MiB"))
    print_row(
        f"`dag check`, {size:,} nodes", f"{spelled(ours.seconds)}, {ours.mib:.0f} MiB", ", ".join(ratios)
    )
    with new_folder() as one, new_folder() as ten:
        peers.write_files("dag", "grid", size, one)
        peers.write_files("dag", "grid", 10 * size, ten)
        small, large = medians(lambda: [measure("dag check w.dag", folder) for folder in (one, ten)])
    print_beside(
        f"`dag check`, {10 * size:,} nodes", {"dag": large.seconds, "a tenth": small.seconds}, large.mib
    )


def check_and_first_job(size: int) -> list[Cost]:
    with new_folder() as folder:
        peers.write_files("dag", "grid", size, folder)
        check, began = measure("dag check w.dag", folder), time.perf_counter()
        with started("dag submit --cpus 2 w.dag", folder) as manager:
            wait_until(lambda: bool(os.listdir(folder / "out")), manager)
            seconds = time.perf_counter() - began
            manager.send_signal(signal.SIGINT)
            manager.wait()
    return [check, Cost(seconds, 0)]


def first(size: int) -> None:
    check, job = (cost.seconds for cost in medians(lambda: check_and_first_job(size)))
    print_beside(f"The first job of {size:,} nodes", {"dag": job, "`dag check`": check})


def write_noop_grid(size: int, folder: Path) -> None:
    peers.write_files("dag", "grid", size, folder)
    # A line at a time: a child's peak memory starts from ours.
    with open((folder / "w.dag").rename(folder / "jobs.dag")) as lines:
        write_lines(folder / "w.dag", (line.rstrip() + " NOOP" * line.startswith("JOB") for line in lines))


def killed_and_taken_up(size: int) -> tuple[Cost, float]:
    """Both managers' time and the larger one's memory, and the time of `dag status` while the first is busy."""
    with new_folder() as folder:
        write_noop_grid(size, folder)
        journal, began = folder / "w.dag.run" / "journal", time.perf_counter()

        def has_done(share: float) -> bool:
            return journal.exists() and journal.stat().st_size > share * size * _NOOP_RECORD_BYTES

        with started("dag submit w.dag", folder) as manager:
            wait_until(lambda: has_done(0.1), manager)
            status = min(measure("dag status w.dag", folder).seconds for _ in range(3))
            wait_until(lambda: has_done(0.5), manager)
            if has_done(0.75):
                skip("the run is too short to be killed half-way")
            manager.kill()
            killed_mib = os.wait4(manager.pid, 0)[2].ru_maxrss / 1024
        second = measure("dag submit w.dag", folder)
        seconds = time.perf_counter() - began
        with open(journal) as records:
            assert sum('"NodeDone"' in record for record in records) == size
    return Cost(seconds, max(killed_mib, second.mib)), status


def killed(size: int) -> None:
    (small, _), (large, status) = map(killed_and_taken_up, (size, 10 * size))
    work = f"{10 * size:,} NOOP nodes, killed half-way and taken up"
    print_beside(work, {"dag": large.seconds, "a tenth": small.seconds}, large.mib)
    with new_folder() as folder:
        write_noop_grid(1000, folder)
        measure("dag submit w.dag", folder)
        thousand = min(measure("dag status w.dag", folder).seconds for _ in range(3))
    print_beside("`dag status` meanwhile", {"dag": status, "on a thousand": thousand})


def check_run_status_and_recovery(size: int) -> list[Cost]:
    with new_folder() as folder:
        write_noop_grid(size, folder)
        costs = [measure(f"dag {verb} w.dag", folder) for verb in ("check", "submit", "status")]
        # As if the manager had died a few records before the end.
        journal = folder / "w.dag.run" / "journal"
        os.truncate(journal, journal.stat().st_size - 1000)
        costs.append(measure("dag submit w.dag", folder))
        with open(journal) as records:
            assert sum('"RunStarted"' in record for record in records) == 1
    return costs


def noop(size: int) -> None:
    check, run, status, recovery = (
        cost.seconds for cost in medians(lambda: check_run_status_and_recovery(size))
    )
    print_beside(f"{size:,} NOOP nodes, run to the end", {"dag": run, "`dag check`": check})
    print_beside("Recovery of that run", {"dag": recovery, "the run": run})
    print_beside("`dag status` on that run", {"dag": status, "`dag check`": check})


def start(count: int) -> None:
    commands = [f"{sys.executable} -c 'import typer'", "dag --help", "dag submit -force w.dag"]
    with new_folder() as folder:
        peers.write_files("dag", "wide", 1, folder)
        rounds = [[measure(command, folder).seconds for command in commands] for _ in range(count)]
    # The best, not the median: one hiccup of the machine lasts as long as a whole command here.
    typer, *ours = map(min, zip(*rounds, strict=True))
    for title, seconds in zip(("`dag --help`", "`dag submit` of one job"), ours, strict=True):
        print_beside(title, {"dag": seconds, "`import typer`": typer})


@contextmanager
def live_run(folder: Path, state: str, count: int, *flags: str) -> Iterator[None]:
    """A detached run, from when that many nodes are in that state."""

    def counts() -> dict[str, int]:
        return json.loads(
            subprocess.check_output(["dag", "status", "--json"], cwd=folder, env=bare_environment(folder))
        )["counts"]

    measure(f"dag submit --detach {' '.join(flags)} w.dag", folder)
    try:
        while counts().get(state) != count:
            time.sleep(1)
        yield
    finally:
        measure("dag stop", folder)


def idle(size: int) -> None:
    def cpu_seconds() -> float:
        """Of the manager and the pool, which are the Python processes that name this run. Needs Linux."""
        nanoseconds = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (
                    f"HOME={folder}\0".encode() in (process / "environ").read_bytes()
                    and b"python" in (process / "cmdline").read_bytes()
                ):
                    nanoseconds += [
                        int(each.read_text().split()[0]) for each in process.glob("task/*/schedstat")
                    ]
        assert nanoseconds
        return sum(nanoseconds) / 1e9

    with new_folder() as folder:
        write_lines(
            folder / "j.sub", ["executable = /bin/sleep", "arguments = 3600", "request_memory = 1", "queue"]
        )
        write_lines(folder / "w.dag", (f"JOB n{number} j.sub" for number in range(size)))
        with live_run(folder, "running", size, f"--cpus {size}"):
            before, seconds = cpu_seconds(), 30
            time.sleep(seconds)
            share = (cpu_seconds() - before) / seconds
    print_row(f"{size:,} sleeping jobs, manager and pool", f"{share:.2%} of a core", "")


def held(size: int) -> None:
    with new_folder() as folder:
        peers.write_files("dag", "wide", size, folder)
        (folder / "j.sub").write_text("hold = true\n" + (folder / "j.sub").read_text())
        check = medians(lambda: [measure("dag check w.dag", folder)])[0].seconds
        with live_run(folder, "held", size, "--cpus 1", "-maxidle 0"):
            commands = ("dag edit --state held request_memory=200", "dag release --state held")
            seconds = sum(measure(command, folder).seconds for command in commands)
    print_beside(f"Editing and releasing {size:,} held jobs", {"dag": seconds, "`dag check`": check})


def main() -> None:
    sections = {section.__name__: section for section in (plan, first, noop, killed, start, idle, held)}
    if len(sys.argv) != 3 or sys.argv[1] not in sections:
        sys.exit(__doc__)
    sections[sys.argv[1]](int(sys.argv[2]))


if __name__ == "__main__":
    main()
