#!/usr/bin/env python3
"""Time short jobs on the cluster of `tests/testbed/slurm`, which must be running and otherwise idle.

    slurm.py 300 sbatch dag snakemake

Every job is `touch out/N`, and a run counts only if every file was made. The tools:

    sbatch      one bare `sbatch --array`, until squeue, asked five times a second, shows none of its tasks
    dag         `dag submit --backend slurm`, with the default settings
    snakemake   `snakemake --executor slurm`, told to use arrays and to look at the queue after one second

They come from PATH. Install snakemake and snakemake-executor-plugin-slurm outside the project's environment.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.backends.slurm.clusters import Cluster

SNAKEMAKE_FLAGS = """--executor slurm --slurm-no-account --slurm-status-command squeue --slurm-array-jobs all
    --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"""


def run(words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{words[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def sbatch(count, folder):
    script = "--wrap=/usr/bin/touch out/$SLURM_ARRAY_TASK_ID"
    job = run(
        ["sbatch", "--parsable", "--output=/dev/null", f"--array=0-{count - 1}", script], folder
    ).strip()
    while run(["squeue", "--noheader", f"--jobs={job}"], folder):  # sbatch --wait looks far less often
        time.sleep(0.2)


def dag(count, folder):
    (folder / "j.sub").write_text("executable = /usr/bin/touch\narguments = out/$(JOB)\nqueue\n")
    (folder / "w.dag").write_text("".join(f"JOB {number} j.sub\n" for number in range(count)))
    run(["dag", "submit", "--backend", "slurm", "w.dag"], folder)


def snakemake(count, folder):
    (folder / "Snakefile").write_text(
        f"rule all:\n    input: expand('out/{{n}}', n=range({count}))\n"
        "rule touch:\n    output: 'out/{n}'\n    resources: mem_mb=500\n    shell: '/usr/bin/touch {output}'\n"
    )
    run(["snakemake", "--jobs", str(count), *SNAKEMAKE_FLAGS.split()], folder)


TOOLS = {tool.__name__: tool for tool in (sbatch, dag, snakemake)}


def timed(name, count):
    with tempfile.TemporaryDirectory(prefix="slurm-benchmark-") as top:
        out = Path(top, "out")
        out.mkdir()
        began = time.monotonic()
        TOOLS[name](count, Path(top))
        seconds = time.monotonic() - began
        if len(os.listdir(out)) != count:
            sys.exit(f"{name} made {len(os.listdir(out))} of {count} files")
        return seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    bed = Cluster()
    if not bed.is_running():
        parser.error("start the cluster first: tests/testbed/slurm start")
    os.environ["SLURM_CONF"] = bed.config
    first = None
    for name in options.tools:
        seconds = statistics.median(timed(name, options.count) for _ in range(options.runs))
        first = first or seconds
        print(f"{name:10} {seconds:7.1f} s {seconds / first:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
