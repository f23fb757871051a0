#!/usr/bin/env python3
"""Time the stand-in condor_q over the jobs of ten live runs, beside `dag check` on as many nodes.

    condor_q.py [JOBS]        100,000 unless given

The runs are real, and their jobs are held. Their managers are stopped while condor_q is timed: it answers
without them, so it holds none up.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import bare_environment, new_folder, print_beside, write_lines

RUNS = 10
LISTINGS = [
    *("", "-totals", "-af ClusterId ProcId JobStatus", "-constraint JobStatus==5 -af:j HoldReasonCode"),
    *("-nobatch", "-af Cmd RequestMemory"),  # these read the DAG and submit files too
]


def run(command: str, folder: Path) -> tuple[float, str]:
    """Its CPU time, which a busy machine does not spoil, and what it printed."""
    before = os.times()
    environment = bare_environment(folder)
    environment["PATH"] = f"{folder / 'bin'}:{environment['PATH']}"
    printed = subprocess.check_output(command.split(), cwd=folder, env=environment, text=True)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system,
        printed,
    )


def write_dag(path: Path, nodes: int) -> None:
    write_lines(path, (f'JOB n{node} job.sub\nVARS n{node} sample="{node}"' for node in range(nodes)))


def managers_in(folder: Path) -> list[int]:
    lines = (line for journal in folder.glob("*.run/journal") for line in journal.open())
    return [json.loads(line)["pid"] for line in lines if line.startswith('{"e":"ManagerStarted"')]


def measure(folder: Path, jobs: int) -> None:
    while f"{jobs} held" not in run("condor_q -totals", folder)[1]:
        time.sleep(5)
    for manager in managers_in(folder):
        os.kill(manager, signal.SIGSTOP)
    check = statistics.median(run("dag check whole.dag", folder)[0] for _ in range(3))
    for command in (f"condor_q {flags}".rstrip() for flags in LISTINGS):
        seconds = statistics.median(run(command, folder)[0] for _ in range(3))
        print_beside(f"`{command}`, {jobs:,} jobs", {"condor_q": seconds, "`dag check`": check})


def main(jobs: int) -> None:
    with new_folder() as folder:
        (folder / "job.sub").write_text("executable = /bin/echo\narguments = $(sample)\nhold = true\nqueue\n")
        write_dag(folder / "whole.dag", jobs)
        run("dag stand-ins bin", folder)
        try:
            for number in range(RUNS):
                write_dag(folder / f"{number}.dag", jobs // RUNS)
                run(f"dag submit --detach -maxidle 0 {number}.dag", folder)
            measure(folder, jobs // RUNS * RUNS)
        finally:
            for manager in managers_in(folder):
                os.kill(manager, signal.SIGKILL)  # no job has begun, so there is nothing else to end


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
