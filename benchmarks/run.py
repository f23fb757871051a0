#!/usr/bin/env python3
"""Print the tables of docs/benchmarks.md. `make bench` installs the peers and runs this.

    run.py                 every part, which takes hours
    run.py jobs start      some of them
    run.py --list          the parts, with their commands
    run.py --scale 0.01    at a hundredth of the sizes, to see that all works

Each command prints rows of its table. One whose test bed is not running, or whose peer is not installed, is
skipped, and named at the end with what it lacks. The exit code is 1 if any has failed.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from measuring import SKIPPED, print_row

HERE = Path(__file__).resolve().parent
BESIDE = ("Work", "dagman", "Beside")
BESIDE_RCLONE = ("Case", "Stork", "rclone", "Speed")
NOT_FTP = "file http-down https-down webdav-down webdav-up sftp-down sftp-up s3-down s3-up"


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    parts: dict[str, list[str]]  # the commands of each. --scale applies to the numbers in braces.


TABLES = [
    Table(
        "Jobs, size and start-up",
        BESIDE,
        {
            "jobs": [
                "peers.py wide {10000} dag make ninja doit",
                "peers.py grid {10000} dag make ninja doit",
                "peers.py chain {3000} dag make ninja doit",
                "peers.py grid {1000} dag snakemake luigi makeflow",
            ],
            **{name: [f"table.py {name} {{1000000}}"] for name in ("plan", "first", "noop", "killed")},
            "start": ["table.py start {31}"],
            "idle": ["table.py idle {1000}"],
            "held": ["table.py held {100000}"],
        },
    ),
    Table(
        "Finding that nothing has changed",
        BESIDE,
        {"reruns": ["reruns.py {100000} make", "reruns.py {10000} snakemake"]},
    ),
    Table(
        "A disk limit",
        ("", "Peak", "Time", "Jobs when run again"),
        {"disk": ["disk_limit.py --chains {200}"]},
    ),
    Table(
        "Python calls",
        BESIDE,
        {"calls": ["calls.py fit {200} dag pool parsl", "calls.py empty {2000} dag parsl"]},
    ),
    Table(
        "Awkward shapes",
        ("Shape", "This size", "Ten times the size", "Growth of time, memory", "Files kept"),
        {"shapes": ["shapes.py {10000}"]},
    ),
    Table(
        "After many runs",
        ("Command", "CPU time after one run", "After many"),
        {"views": ["views.py runs 1 {300}"]},
    ),
    Table(
        "Clusters",
        BESIDE,
        {
            "slurm": ["slurm.py {300} dag sbatch"],
            "htcondor": ["htcondor.py {300}", "htcondor.py {20} --chain"],
            "ssh": ["ssh.py ssh local --jobs {2000}"],
        },
    ),
    Table(
        "Packing",
        BESIDE,
        {
            "packing": [
                "packing.py {2000} always local auto lagging parsl",
                "packing.py {300} auto never",
                "packing.py {200} always never --chain",
            ],
            "allocations": ["many_allocations.py --allocations {1000} --jobs {1000000} --seconds {60}"],
        },
    ),
    Table("Sharing a machine", BESIDE, {"sharing": ["sharing.py {10000}"]}),
    Table("condor_q", BESIDE, {"condor_q": ["condor_q.py {100000}"]}),
    Table("One large file", BESIDE_RCLONE, {"large": ["transfers.py large --runs 1 --mib {2048}"]}),
    Table(
        "Small files",
        BESIDE_RCLONE,
        {
            "small": [
                f"transfers.py small --runs 1 --files {{10000}} {NOT_FTP}",
                "transfers.py small --runs 1 --files {1000} ftp-down ftp-up",
            ]
        },
    ),
    Table("Capped connections", BESIDE_RCLONE, {"capped": ["transfers.py capped --runs 1 --mib {1024}"]}),
    Table(
        "Resuming a transfer",
        ("Case", "Moved after a kill at 80%"),
        {"resume": ["transfers.py resume --mib {1024}"]},
    ),
    Table(
        "Ten transfers at once",
        ("Case", "Memory", "With files ten times as large"),
        {"memory": ["transfers.py memory --mib {200}"]},
    ),
    Table("A long Stork queue", BESIDE, {"queue": ["stork_queue.py --requests {100000}"]}),
    Table("Building a workflow in Python", BESIDE, {"api": ["api.py {100000} {1000000}"]}),
    Table(
        "Critical-path order",
        ("Graph", "Nodes", "CPUs", "DAGMan's order", "Critical path, by depth", "By past durations"),
        {"order": ["order.py {5}"]},
    ),
]
PARTS = {name: commands for table in TABLES for name, commands in table.parts.items()}


def scaled(command: str, scale: float) -> str:
    return re.sub(r"\{(\d+)\}", lambda size: str(max(1, round(int(size[1]) * scale))), command)


def run(command: str) -> int:
    """In a process of its own, since a child's peak memory is never below its parent's."""
    script, *words = shlex.split(command)
    return subprocess.run([sys.executable, HERE / script, *words]).returncode


def print_tables(wanted: list[str], scale: float) -> dict[str, int]:
    """Returns the exit code of each command."""
    codes = {}
    for table in TABLES:
        if names := [name for name in table.parts if name in wanted]:
            print(f"## {table.title}\n")
            print_row(*table.header)
            print_row(*["---"] * len(table.header))
            for name in names:
                for command in (scaled(each, scale) for each in table.parts[name]):
                    codes[f"{name}: {command}"] = run(command)
            print()
    return codes


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*PARTS])
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--scale", type=float, default=1)
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"no part is named {unknown.pop()}; choose from {', '.join(PARTS)}")
    if given.list:
        for name in given.parts:
            for command in PARTS[name]:
                print(f"{name:12} benchmarks/{scaled(command, given.scale)}")
        return 0
    codes = print_tables(given.parts, given.scale)
    for command, code in codes.items():
        if code:
            print("Skipped" if code == SKIPPED else "Failed", command, file=sys.stderr)
    return int(not {*codes.values()} <= {0, SKIPPED})


if __name__ == "__main__":
    sys.exit(main())
