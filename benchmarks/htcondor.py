#!/usr/bin/env python3
"""Time one DAG under condor_dagman and under dag, on the pool of `tests/testbed/htcondor`, which should be idle.

    htcondor.py 300            jobs side by side
    htcondor.py 20 --chain     one after the other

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

from measuring import print_beside, skip

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.backends.htcondor.pool import pool_environment
from tests.conformance.runner import POOL_SCRATCH, Player, pool_player, run_script

PLAYERS = {"dag": Player(flags="--backend htcondor"), "`condor_dagman`": pool_player()}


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
        os.environ |= pool_environment(Path(wrappers)) or skip(
            "start the pool first: tests/testbed/htcondor start"
        )
        seconds = {
            name: statistics.median(timed(player, options.count, options.chain) for _ in range(options.runs))
            for name, player in PLAYERS.items()
        }
    work = f"A chain of {options.count:,}" if options.chain else f"{options.count:,} side by side"
    print_beside(f"{work} on HTCondor", seconds)


if __name__ == "__main__":
    main()
