"""Chains of make, process and delete under a disk limit, beside Snakemake's temp(). No size is declared.

    python benchmarks/disk_limit.py [--chains 200] [--seconds 1] [--snakemake PATH]

Each job also sleeps, so that a small machine stands for one with enough CPUs. The peak is measured from outside, by
listing the folders every few milliseconds. The exit code is 1 if dagman passes its limit, or runs a job twice.
"""

import argparse
import json
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

from measuring import leave_out, measure, new_folder, print_row, spelled, times, write_lines

FILE_BYTES, LIMIT_BYTES, CPUS = 10_000_000, 50_000_000 + 1000, 16  # the limit has room for the checksums
MAKE = "head -c {size} /dev/zero > {raw}; sleep {seconds}; echo >> ran"
PROCESS = "cksum < {raw} > {out}; sleep {seconds}; echo >> ran"


def write_workflows(folder: Path, chains: int, seconds: float) -> None:
    def line(template: str, raw: str, out: str = "") -> str:
        return template.format(size=FILE_BYTES, seconds=seconds, raw=raw, out=out)

    for name in ("tmp", "out"):
        (folder / name).mkdir()
    raw, out = "tmp/$(n)", "out/$(n)"
    write_lines(folder / "make.sub", [f"shell = {line(MAKE, raw)}", f"dag_temporary_files = {raw}", "queue"])
    write_lines(
        folder / "process.sub", [f"shell = {line(PROCESS, raw, out)}", f"dag_outputs = {out}", "queue"]
    )
    chain = (
        'JOB make_{0} make.sub\nJOB process_{0} process.sub\nVARS make_{0} n="{0}"\nVARS process_{0} n="{0}"\n'
        "PARENT make_{0} CHILD process_{0}"
    )
    write_lines(folder / "chains.dag", map(chain.format, range(chains)))
    write_lines(
        folder / "Snakefile",
        [
            f'rule all:\n    input: expand("out/{{n}}", n=range({chains}))',
            f'rule make:\n    output: temp("tmp/{{n}}")\n    shell: "{line(MAKE, "{output}")}"',
            'rule process:\n    input: "tmp/{n}"\n    output: "out/{n}"',
            f'    shell: "{line(PROCESS, "{input}", "{output}")}"',
        ],
    )


def bytes_in(folder: Path) -> int:
    """Only files that are still there after all were looked at count, so all of them were there at one moment."""
    sizes = {}
    with suppress(FileNotFoundError):
        for entry in list(os.scandir(folder)):
            with suppress(FileNotFoundError):
                sizes[entry.path] = entry.stat().st_size
    return sum(size for path, size in sizes.items() if os.path.exists(path))


def shortest_allowed(journal: Path) -> float:
    """Each chain takes room for as long as its two jobs took. On a busy machine that is more than they sleep."""
    records = map(json.loads, journal.read_text().splitlines())
    seconds = sum({"Started": -1, "Ended": 1}.get(record["e"], 0) * record["time"] for record in records)
    return seconds / (LIMIT_BYTES // FILE_BYTES)


def run(command: str, again_code: int, chains: int, seconds: float) -> tuple[str, int, int]:
    """Its time in words, its peak, and how many jobs a second run started."""
    with new_folder() as folder:
        write_workflows(folder, chains, seconds)
        peak, is_over = 0, threading.Event()

        def watch() -> None:
            nonlocal peak
            while not is_over.wait(0.005):
                peak = max(peak, bytes_in(folder / "tmp"))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        cost = measure(command, folder)
        is_over.set()
        watcher.join()
        assert len(os.listdir(folder / "out")) == chains and not bytes_in(folder / "tmp")
        took = spelled(cost.seconds)
        if "--max-disk" in command:
            shortest = shortest_allowed(folder / "chains.dag.run/journal")
            took += f", {times(cost.seconds, shortest, 'the shortest that the limit allows')}"
        measure(command, folder, code=again_code)
        return took, peak, (folder / "ran").stat().st_size - 2 * chains


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=1, help="that each job sleeps")
    parser.add_argument("--snakemake", default=shutil.which("snakemake"))
    given = parser.parse_args()
    dag = f"dag submit --cpus {CPUS} chains.dag"
    commands = {
        "dagman, limit of 50 MB": (f"{dag} --max-disk {LIMIT_BYTES}B", 1),
        "dagman, no limit": (dag, 1),
    }
    if given.snakemake:
        commands["Snakemake"] = f"{given.snakemake} --cores {CPUS} --quiet all", 0
    else:
        leave_out("snakemake", "not on PATH")
    is_sound = True
    for name, (command, again_code) in commands.items():
        took, peak, again = run(command, again_code, given.chains, given.seconds)
        print_row(name, f"{peak / 1e6:,.0f} MB", took, str(again))
        is_sound &= "--max-disk" not in command or (peak <= LIMIT_BYTES and not again)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
