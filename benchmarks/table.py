#!/usr/bin/env python3
"""Print the tables of docs/benchmarks.md. `make bench` installs the peers and runs this.

table.py             every section
table.py jobs start  some of them: jobs, plan, first, current, noop, killed, start, idle, held, shapes
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import peers
import reruns
import shapes
from measuring import Cost, bare_environment, measure, medians, new_folder, started, wait_until, write_lines

Row = list[str]

_NOOP_RECORD_BYTES = 100  # about


def times(ours: float, theirs: float, name: str, unit: str = "s") -> str:
    return f"{ours / theirs:.2f} × {name} ({theirs:{'.3g' if unit == 's' else '.0f'}} {unit})"  # noqa: RUF001


def beside(title: str, costs: dict[str, Cost]) -> Row:
    ours = costs.pop("dag").seconds
    return [
        title,
        f"{ours:.3g} s",
        ", ".join(times(ours, cost.seconds, name) for name, cost in costs.items()),
    ]


def installed(*tools: str) -> list[str]:
    return [tool for tool in tools if shutil.which((peers.TOOLS[tool][2] or tool).split()[0])]


def jobs() -> Iterator[Row]:
    for shape, size in (("wide", 10_000), ("grid", 10_000), ("chain", 3000)):
        yield beside(
            f"`{shape} {size}`", peers.compare(shape, size, installed("dag", "make", "ninja", "doit"))
        )
    yield beside(
        "`grid 1000`", peers.compare("grid", 1000, installed("dag", "snakemake", "luigi", "makeflow"))
    )


def plan() -> Iterator[Row]:
    costs = peers.compare("grid", 1_000_000, installed("dag", "dagman"), plan=True)
    ours, theirs, name = costs["dag"], costs.get("dagman"), "DAGMan's checker"
    ratios = (
        theirs
        and f"{times(ours.seconds, theirs.seconds, name)}, {times(ours.mib, theirs.mib, 'its memory', 'MiB')}"
    )
    yield ["`dag check`, a million nodes", f"{ours.seconds:.3g} s, {ours.mib:.0f} MiB", ratios or ""]
    with new_folder() as one, new_folder() as ten:
        peers.write_files("dag", "grid", 1_000_000, one)
        peers.write_files("dag", "grid", 10_000_000, ten)
        small, large = medians(lambda: [measure("dag check w.dag", folder) for folder in (one, ten)])
    yield [
        "`dag check`, ten million",
        f"{large.seconds:.3g} s, {large.mib:.0f} MiB",
        times(large.seconds, small.seconds, "a million"),
    ]


def check_and_first_job() -> list[Cost]:
    with new_folder() as folder:
        peers.write_files("dag", "grid", 1_000_000, folder)
        check, began = measure("dag check w.dag", folder), time.perf_counter()
        with started("dag submit --cpus 2 w.dag", folder) as manager:
            wait_until(lambda: bool(os.listdir(folder / "out")), manager)
            seconds = time.perf_counter() - began
            manager.send_signal(signal.SIGINT)
            manager.wait()
    return [check, Cost(seconds, 0)]


def first() -> Iterator[Row]:
    check, job = (cost.seconds for cost in medians(check_and_first_job))
    yield ["The first job of a million nodes", f"{job:.3g} s", times(job, check, "`dag check`")]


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
            manager.kill()
            killed_mib = os.wait4(manager.pid, 0)[2].ru_maxrss / 1024
        second = measure("dag submit w.dag", folder)
        seconds = time.perf_counter() - began
        with open(journal) as records:
            assert sum('"NodeDone"' in record for record in records) == size
    return Cost(seconds, max(killed_mib, second.mib)), status


def killed(size: int = 1_000_000) -> Iterator[Row]:
    (small, _), (large, status) = map(killed_and_taken_up, (size, 10 * size))
    yield [
        "Ten million NOOP nodes, killed half-way and taken up",
        f"{large.seconds:.3g} s, {large.mib:.0f} MiB",
        times(large.seconds, small.seconds, "a million"),
    ]
    with new_folder() as folder:
        write_noop_grid(1000, folder)
        measure("dag submit w.dag", folder)
        thousand = min(measure("dag status w.dag", folder).seconds for _ in range(3))
    yield ["`dag status` meanwhile", f"{status:.3g} s", times(status, thousand, "on a thousand")]


def check_run_status_and_recovery() -> list[Cost]:
    with new_folder() as folder:
        write_noop_grid(1_000_000, folder)
        costs = [measure(f"dag {verb} w.dag", folder) for verb in ("check", "submit", "status")]
        # As if the manager had died a few records before the end.
        journal = folder / "w.dag.run" / "journal"
        os.truncate(journal, journal.stat().st_size - 1000)
        costs.append(measure("dag submit w.dag", folder))
        with open(journal) as records:
            assert sum('"RunStarted"' in record for record in records) == 1
    return costs


def noop() -> Iterator[Row]:
    check, run, status, recovery = (cost.seconds for cost in medians(check_run_status_and_recovery))
    yield ["A million NOOP nodes, run to the end", f"{run:.3g} s", times(run, check, "`dag check`")]
    yield ["Recovery of that run", f"{recovery:.3g} s", times(recovery, run, "the run")]
    yield ["`dag status` on that run", f"{status:.3g} s", times(status, check, "`dag check`")]


def current() -> Iterator[Row]:
    return (beside(title, costs) for title, costs in reruns.comparisons())


def start() -> Iterator[Row]:
    commands = [f"{sys.executable} -c 'import typer'", "dag --help", "dag submit -force w.dag"]
    with new_folder() as folder:
        peers.write_files("dag", "wide", 1, folder)
        rounds = [[measure(command, folder).seconds for command in commands] for _ in range(31)]
    # The best, not the median: one hiccup of the machine lasts as long as a whole command here.
    typer, *ours = map(min, zip(*rounds, strict=True))
    for title, seconds in zip(("`dag --help`", "`dag submit` of one job"), ours, strict=True):
        yield [title, f"{seconds:.3g} s", times(seconds, typer, "`import typer`")]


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


def idle() -> Iterator[Row]:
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
        write_lines(folder / "w.dag", (f"JOB n{number} j.sub" for number in range(1000)))
        with live_run(folder, "running", 1000, "--cpus 1000"):
            before, seconds = cpu_seconds(), 30
            time.sleep(seconds)
            share = (cpu_seconds() - before) / seconds
    yield ["1,000 sleeping jobs, manager and pool", f"{share:.2%} of a core", ""]


def held() -> Iterator[Row]:
    with new_folder() as folder:
        peers.write_files("dag", "wide", 100_000, folder)
        (folder / "j.sub").write_text("hold = true\n" + (folder / "j.sub").read_text())
        check = medians(lambda: [measure("dag check w.dag", folder)])[0].seconds
        with live_run(folder, "held", 100_000, "--cpus 1", "-maxidle 0"):
            commands = ("dag edit --state held request_memory=200", "dag release --state held")
            seconds = sum(measure(command, folder).seconds for command in commands)
    yield [
        "Editing and releasing 100,000 held jobs",
        f"{seconds:.3g} s",
        times(seconds, check, "`dag check`"),
    ]


def print_table(header: Row, rows: Iterator[Row]) -> None:
    for cells in (header, ["---"] * len(header)):
        print(f"| {' | '.join(cells)} |")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def main() -> None:
    sections = {
        section.__name__: section for section in (jobs, plan, first, current, noop, killed, start, idle, held)
    }
    wanted = sys.argv[1:] or [*sections, "shapes"]
    if not {*wanted} <= {*sections, "shapes"}:
        sys.exit(__doc__)
    if missing := set(peers.TOOLS) - set(installed(*peers.TOOLS)):
        print(f"Not on PATH, and left out: {', '.join(sorted(missing))}\n", file=sys.stderr)
    print_table(
        ["Work", "dagman", "Beside"], (row for name in wanted if name in sections for row in sections[name]())
    )
    if "shapes" in wanted:
        print_table(
            ["Shape", "This size", "Ten times the size", "Growth of time, memory", "Files kept"],
            shapes.rows(),
        )


if __name__ == "__main__":
    main()
