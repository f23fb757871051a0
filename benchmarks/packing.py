#!/usr/bin/env python3
"""Time short jobs, packed and not, on the cluster of `tests/testbed/slurm`, which must be running and otherwise idle.

    packing.py 2000 always local auto lagging parsl
    packing.py 300 auto never
    packing.py 200 always never --chain

Every job is `touch out/N`, and a run counts only if every file was made. Each run has a new folder, so none knows
how long its jobs take. The tools:

    local                   the local pool, with as many CPUs as an allocation has
    always, auto, never     `dag submit --backend slurm` with that value of `pack`, and defaults otherwise
    lagging                 always, while the jobs see the folder through tests/testbed/laggy, 1 s late. Needs root
    parsl                   Parsl's HighThroughputExecutor in one allocation, with everything on loopback

Install Parsl outside the project's environment, and name its Python in $PEERS_PYTHON.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from measuring import PEERS_PYTHON, can_import, leave_out, print_beside, skip

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.backends.slurm.clusters import Cluster
from tests.backends.slurm.lagging import LAGGY
from tests.waiting import until

CPUS = 8
NAMES = {
    "local": "the local pool",
    **{value: f'`pack = "{value}"`' for value in ("always", "auto", "never")},
    "lagging": "through a folder that lags by 1 s",
    "parsl": "Parsl in one allocation",
}
PARSL = """
import os, sys
import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SimpleLauncher
from parsl.providers import SlurmProvider

count, is_chain, cpus = int(sys.argv[1]), sys.argv[2] == "True", int(sys.argv[3])
provider = SlurmProvider(
    init_blocks=1, max_blocks=1, cores_per_node=cpus, exclusive=False, launcher=SimpleLauncher(), walltime="01:00:00"
)
executor = HighThroughputExecutor(
    address="127.0.0.1", max_workers_per_node=cpus, cores_per_worker=0.01, provider=provider
)


@parsl.bash_app
def touch(path, inputs=()):
    return f"/usr/bin/touch {path}"


with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, initialize_logging=False)):
    futures = []
    for number in range(count):
        futures.append(touch(os.path.abspath(f"out/{number}"), inputs=futures[-1:] if is_chain else []))
    for future in futures:
        future.result()
"""


def command_for(tool, folder, options):
    if tool == "parsl":
        (folder / "run.py").write_text(PARSL)
        path = shlex.quote(os.path.dirname(PEERS_PYTHON))
        return f"PATH={path}:$PATH {shlex.quote(PEERS_PYTHON)} run.py {options.count} {options.chain} {CPUS}"
    lines = [f"JOB {number} j.sub" for number in range(options.count)]
    lines += [f"PARENT {number - 1} CHILD {number}" for number in range(1, options.count) if options.chain]
    (folder / "w.dag").write_text("\n".join(lines))
    (folder / "j.sub").write_text("executable = /usr/bin/touch\narguments = out/$(JOB)\nqueue\n")
    if tool == "local":
        return f"dag submit --cpus {CPUS} w.dag"
    (folder / "dagman.toml").write_text(f'[slurm]\npack = "{"always" if tool == "lagging" else tool}"\n')
    return "dag submit --backend slurm w.dag"


def timed(tool, options):
    with tempfile.TemporaryDirectory(prefix="packing-benchmark-") as top, ExitStack() as undo:
        folder, shared = Path(top, "files"), Path(top, "shared")
        (folder / "out").mkdir(parents=True)
        words = ["sh", "-c", command_for(tool, folder, options)]
        if tool == "lagging":  # the manager has a mount namespace of its own, where that path does not lag
            subprocess.run([LAGGY, "mount", folder, shared, "1"], check=True)
            undo.callback(
                until, lambda: not subprocess.run([LAGGY, "umount", shared], capture_output=True).returncode
            )
            script = 'mount --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"'
            words = ["unshare", "--mount", "sh", "-c", script, "-", folder, shared, *words]
        began = time.monotonic()
        done = subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        seconds = time.monotonic() - began
        if done.returncode or len(os.listdir(folder / "out")) != options.count:
            sys.exit(f"{tool} failed:\n{done.stdout[-3000:]}")
        return seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("tools", nargs="+", choices=NAMES)
    parser.add_argument("--chain", action="store_true", help="each job waits for the one before")
    options = parser.parse_args()
    bed = Cluster()
    if not bed.is_running():
        skip("start the cluster first: tests/testbed/slurm start")
    os.environ["SLURM_CONF"] = bed.config
    if "parsl" in options.tools and not can_import(PEERS_PYTHON, "parsl"):
        leave_out("parsl", f"{PEERS_PYTHON} lacks it")
        options.tools.remove("parsl")
    if "lagging" in options.tools and os.geteuid():
        leave_out("lagging", "it needs root")
        options.tools.remove("lagging")
    work = f"A chain of {options.count:,}" if options.chain else f"{options.count:,} jobs"
    print_beside(
        f"{work}, {NAMES[options.tools[0]]}", {NAMES[tool]: timed(tool, options) for tool in options.tools}
    )


if __name__ == "__main__":
    main()
