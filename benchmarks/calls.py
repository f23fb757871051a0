#!/usr/bin/env python3
"""Time Python calls under dagman beside other executors, two at a time, in one run.

    calls.py empty 2000 dag parsl pool     a function that does nothing
    calls.py fit 200 dag pool parsl        a small scikit-learn fit, about 50 ms of work
    calls.py empty 2000,20000 dag          how the cost grows

`pool` is the standard library's ProcessPoolExecutor, which keeps no result and so stands for the limit.
Times are medians, of whole scripts, and a run counts only if it gives the first tool's answer. They run under
$PEERS_PYTHON, or else this interpreter, which needs dagman, parsl and scikit-learn.
Parsl listens on loopback and reports no usage.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from measuring import PEERS_PYTHON, can_import, leave_out, new_folder, print_beside, skip

WORK = {
    "empty": "def work(i):\n    return i\n",
    "fit": """\
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

def work(i):
    x, y = make_classification(300, random_state=i)
    forest = RandomForestClassifier(25, random_state=i).fit(x[:200], y[:200])
    return round(1000 * forest.score(x[200:], y[200:]))
""",
}
TITLES = {"empty": "empty calls", "fit": "small scikit-learn fits"}
NAMES = {"pool": "`ProcessPoolExecutor`", "parsl": "Parsl", "dag": "dagman"}
TOOLS = {
    "pool": """\
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(2) as pool:
    print(sum(pool.map(work, range(N))))
""",
    "parsl": """\
import parsl
from parsl.executors import HighThroughputExecutor
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, initialize_logging=False)):
    futures = list(map(parsl.python_app(work), range(N)))
    print(sum(future.result() for future in futures))
""",
    "dag": """\
from dagman import Workflow
wf = Workflow("w")
nodes = [wf.python(work, i) for i in range(N)]
run = wf.run(cpus=2, quiet=True)
print(sum(run[node] for node in nodes))
""",
}


class Timing(NamedTuple):
    seconds: float
    answer: str


def once(tool: str, work: str, calls: int) -> Timing:
    with new_folder() as folder:
        (folder / "tasks.py").write_text(WORK[work])
        (folder / "flow.py").write_text(f"from tasks import work\nN = {calls}\n{TOOLS[tool]}")
        variables = {
            "PATH": os.pathsep.join(
                [os.path.dirname(PEERS_PYTHON), os.environ["PATH"]]
            ),  # for Parsl's workers
            "PYTHONPATH": str(folder),
            "XDG_STATE_HOME": f"{folder}/state",
            "OMP_NUM_THREADS": "1",
        }
        start = time.perf_counter()
        done = subprocess.run(
            [PEERS_PYTHON, "flow.py"],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{tool}: exit {done.returncode}")
    return Timing(seconds, done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=WORK)
    parser.add_argument("calls", type=lambda text: [int(each) for each in text.split(",")])
    parser.add_argument("tools", nargs="+", choices=TOOLS, metavar="tool")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.work == "fit" and not can_import(PEERS_PYTHON, "sklearn"):
        skip(f"{PEERS_PYTHON} lacks scikit-learn")
    if "parsl" in options.tools and not can_import(PEERS_PYTHON, "parsl"):
        leave_out("parsl", f"{PEERS_PYTHON} lacks it")
        options.tools.remove("parsl")
    for calls in options.calls:
        rounds = [[once(tool, options.work, calls) for tool in options.tools] for _ in range(options.runs)]
        if len(answers := {timing.answer for timings in rounds for timing in timings}) > 1:
            sys.exit(f"the answers differ: {answers}")
        seconds = {
            NAMES[tool]: statistics.median(timing.seconds for timing in timings)
            for tool, timings in zip(options.tools, zip(*rounds, strict=True), strict=True)
        }
        print_beside(f"{calls:,} {TITLES[options.work]}", seconds)


if __name__ == "__main__":
    main()
