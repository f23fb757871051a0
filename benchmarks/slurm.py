#!/usr/bin/env python3
"""Time short jobs on the cluster of `tests/testbed/slurm`, which must be running and otherwise idle.

    slurm.py 300 dag sbatch snakemake

Every job is `touch out/N`, and a run counts only if every file was made. The tools:

    sbatch      one bare `sbatch --array`, until squeue, asked five times a second, shows none of its tasks
    dag         `dag submit --backend slurm`, with pack = "never"; packing.py times the other values
    snakemake   `snakemake --executor slurm`, told to look at the queue after one second in place of forty

A tool that takes longer than --patience is interrupted, and what it has done by then is shown.
The tools come from PATH. Install snakemake and its Slurm plugin outside the project's environment.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import leave_out, print_beside, skip

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.backends.slurm.clusters import Cluster

SNAKEMAKE_FLAGS = """--executor slurm --slurm-no-account --slurm-status-command squeue
    --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"""


def sbatch(count, folder):
    (folder / "job.sh").write_text("#!/bin/sh\n/usr/bin/touch out/$SLURM_ARRAY_TASK_ID\n")
    # sbatch --wait looks far less often.
    return f"""job=$(sbatch --parsable -o /dev/null --array=0-{count - 1} job.sh)
        while [ -n "$(squeue --noheader --jobs="$job")" ]; do sleep 0.2; done"""


def dag(count, folder):
    (folder / "j.sub").write_text("executable = /usr/bin/touch\narguments = out/$(JOB)\nqueue\n")
    (folder / "w.dag").write_text("".join(f"JOB {number} j.sub\n" for number in range(count)))
    (folder / "dagman.toml").write_text('[slurm]\npack = "never"\n')
    return "exec dag submit --backend slurm w.dag"


def snakemake(count, folder):
    (folder / "Snakefile").write_text(
        f"rule all:\n    input: expand('out/{{n}}', n=range({count}))\n"
        "rule touch:\n    output: 'out/{n}'\n    resources: mem_mb=500\n    shell: '/usr/bin/touch {output}'\n"
    )
    # Its plugin hides SLURM_CONF from srun, which then cannot find the test bed.
    srun = folder / "srun"
    srun.write_text(f'#!/bin/sh\nSLURM_CONF={os.environ["SLURM_CONF"]} exec {shutil.which("srun")} "$@"\n')
    srun.chmod(0o755)
    return f"PATH=$PWD:$PATH exec snakemake --jobs {count} {' '.join(SNAKEMAKE_FLAGS.split())}"


TOOLS = {tool.__name__: tool for tool in (sbatch, dag, snakemake)}


def timed(name, count, patience, bed):
    """The seconds that it took, and how many files it had made by then."""
    with tempfile.TemporaryDirectory(prefix="slurm-benchmark-", ignore_cleanup_errors=True) as top:
        out, log = Path(top, "out"), Path(top, "log")
        out.mkdir()
        command = TOOLS[name](count, Path(top))
        began = time.monotonic()
        with (
            log.open("w") as said,
            subprocess.Popen(command, shell=True, cwd=top, stdout=said, stderr=said) as tool,
        ):
            try:
                code = tool.wait(patience)
            except subprocess.TimeoutExpired:
                made = len(os.listdir(out))
                tool.kill()
                rows = (row.split(" ", 1) for row in bed.call("squeue", "-h", "-o", "%F %Z").splitlines())
                if left := {job for job, folder in rows if folder.startswith(top)}:
                    bed.call("scancel", *left)
                return patience, made
        seconds = time.monotonic() - began
        if code or len(os.listdir(out)) != count:
            sys.exit(f"{name} failed:\n{log.read_text()[-3000:]}")
        return seconds, count


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    parser.add_argument("--patience", type=float, metavar="SECONDS")
    options = parser.parse_args()
    bed = Cluster()
    if not bed.is_running():
        skip("start the cluster first: tests/testbed/slurm start")
    os.environ["SLURM_CONF"] = bed.config
    seconds = {}
    for name in options.tools:
        took, made = timed(name, options.count, options.patience, bed)
        if made < options.count:
            leave_out(name, f"interrupted with {made} of {options.count} done")
        else:
            seconds["a bare `sbatch --array`" if name == "sbatch" else name] = took
    print_beside(f"{options.count:,} short jobs on Slurm, not packed", seconds)


if __name__ == "__main__":
    main()
