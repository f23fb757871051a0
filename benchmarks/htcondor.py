#!/usr/bin/env python3
"""Time one DAG under condor_dagman and under dag, on the pool of `tests/testbed/htcondor`, which should be idle.

    python -m benchmarks.htcondor 300            jobs side by side
    python -m benchmarks.htcondor 20 --chain     one after the other

Every job is `touch out/N`, and a run counts only if every file was made. Each time runs from the command to the
manager's exit. The test bed has cut DAGMan's wait between two looks at its log from five seconds to one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.backends.htcondor.pool import pool_environment
from tests.conformance.runner import POOL_SCRATCH, Player, pool_player, run_script

PLAYERS = {"condor_dagman": pool_player(), "dag": Player(flags="--backend htcondor")}


def timed(player, count, chain):
    with tempfile.TemporaryDirectory(dir=POOL_SCRATCH) as top:
        folder = Path(top, "case")
        (folder / "out").mkdir(parents=True)
        (folder / "j.sub").write_text("executable = /usr/bin/touch\narguments = out/$(JOB)\nqueue\n")
        nodes = [f"JOB n{number} j.sub\n" for number in range(count)]
        edges = [f"PARENT n{number - 1} CHILD n{number}\n" for number in range(1, count)]
        (folder / "w.dag").write_text("".join(nodes + edges * chain))
        await_free_pool()
        began = time.perf_counter()
        outcome = run_script("submit w.dag", Path(top), player._replace(timeout=3600))
        seconds = time.perf_counter() - began
        if outcome.printed != "exit 0\n" or len(os.listdir(folder / "out")) != count:
            sys.exit(f"the run failed: {outcome.printed}{outcome.said()[-3000:]}")
        return seconds


def await_free_pool():
    """Both managers keep a slot for a node's children, which would give the next run a start."""
    claimed = ["condor_status", "-constraint", 'State == "Claimed"', "-af", "Name"]
    while subprocess.run(claimed, user=pool_player().user, capture_output=True, check=True).stdout:
        time.sleep(0.5)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("--chain", action="store_true")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as wrappers:
        os.environ |= pool_environment(Path(wrappers)) or parser.error(
            "run tests/testbed/htcondor start first"
        )
        first = None
        for name, player in PLAYERS.items():
            seconds = statistics.median(
                timed(player, options.count, options.chain) for _ in range(options.runs)
            )
            first = first or seconds
            print(f"{name:14} {seconds:7.1f} s {seconds / first:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
