#!/usr/bin/env python3
"""Time `dag submit` beside other workflow managers on the same graph, in one run.

    peers.py wide 5000 dag make ninja        5,000 independent jobs
    peers.py chain 1000 dag make doit        each job waits for the one before
    peers.py grid 5000 dag make snakemake    rows of 50; each job waits for two in the row above
    peers.py --plan grid 1000000 dag ninja   load and check the graph, run nothing

Every job is `touch out/NAME`, two run at a time, and a run counts only if every file was made.
Prints the median wall time of the first tool, beside that of each other.
Tools come from PATH: dag, make, ninja, makeflow, doit, luigi, snakemake, and dagman
(condor_dag_checker, with --plan only).
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from measuring import Cost, leave_out, measure, medians, new_folder, print_beside, write_lines

PARENTS = {
    "wide": "[]",
    "chain": "[i - 1] if i else []",
    "grid": "[i - 50, i - 50 - i % 50 + (i + 1) % 50] if i >= 50 else []",
}


def dag(n, parents, rule):
    yield "j.sub", ["executable = /usr/bin/touch", "arguments = out/$(name)", "queue"]
    jobs = (f'JOB n{i} j.sub\nVARS n{i} name="n{i}"' for i in range(n))
    edges = (f"PARENT {' '.join(f'n{p}' for p in parents(i))} CHILD n{i}" for i in range(n) if parents(i))
    yield "w.dag", (line for part in (jobs, edges) for line in part)


def rules(n, parents, form):
    return (form.format(f"out/n{i}", " ".join(f"out/n{p}" for p in parents(i))) for i in range(n))


def make(n, parents, rule):
    goal = "all: " + " ".join(f"out/n{i}" for i in range(n))
    yield (
        "Makefile",
        (line for part in ([goal], rules(n, parents, "{0}: {1}\n\t/usr/bin/touch {0}")) for line in part),
    )


def makeflow(n, parents, rule):
    yield "Makeflow", rules(n, parents, "{0}: {1}\n\t/usr/bin/touch {0}\n")


def ninja(n, parents, rule):
    head = ["rule t\n  command = /usr/bin/touch $out"]
    yield "build.ninja", (line for part in (head, rules(n, parents, "build {0}: t {1}")) for line in part)


def doit(n, parents, rule):
    yield (
        "dodo.py",
        [
            "def task_t():",
            f"    for i in range({n}):",
            "        yield dict(name=str(i), actions=[['/usr/bin/touch', f'out/n{i}']], targets=[f'out/n{i}'],",
            f"                   file_dep=[f'out/n{{p}}' for p in ({rule})])",
        ],
    )


def luigi(n, parents, rule):
    yield (
        "flow.py",
        [
            "import luigi, subprocess",
            "class T(luigi.Task):",
            "    i = luigi.IntParameter()",
            f"    def requires(self): i = self.i; return [T(p) for p in ({rule})]",
            "    def output(self): return luigi.LocalTarget(f'out/n{self.i}')",
            "    def run(self): subprocess.run(['/usr/bin/touch', f'out/n{self.i}'], check=True)",
            "class All(luigi.WrapperTask):",
            f"    def requires(self): return [T(i) for i in range({n})]",
        ],
    )


def snakemake(n, parents, rule):
    yield (
        "Snakefile",
        [
            f"def parents(w): i = int(w.i); return [f'out/n{{p}}' for p in ({rule})]",
            f"rule all:\n    input: expand('out/n{{i}}', i=range({n}))",
            "rule t:\n    input: parents\n    output: 'out/n{i}'\n    shell: '/usr/bin/touch {output}'",
        ],
    )


TOOLS = {  # name: (writer of its files, command that runs, command that only plans)
    "dag": (dag, "dag submit --cpus 2 w.dag", "dag check w.dag"),
    "dagman": (dag, None, "condor_dag_checker w.dag"),
    "make": (make, "make -r -s -j2", "make -r -n"),
    "ninja": (ninja, "ninja -j2", "ninja -n"),
    "makeflow": (makeflow, "makeflow -j 2 Makeflow", "makeflow_analyze -k Makeflow"),
    "doit": (doit, "doit -n 2 -P thread", "doit list"),
    "luigi": (luigi, "luigi --module flow All --local-scheduler --workers 2 --log-level ERROR", None),
    "snakemake": (snakemake, "snakemake -c2 -q all --scheduler greedy", "snakemake -n -q all"),
}


def write_files(tool: str, shape: str, jobs: int, folder: Path) -> None:
    rule = PARENTS[shape]  # as text, because some tools take it as Python
    (folder / "out").mkdir()
    for name, lines in TOOLS[tool][0](jobs, eval(f"lambda i: {rule}"), rule):
        write_lines(folder / name, lines)


def once(tool: str, shape: str, jobs: int, plan: bool) -> Cost:
    """One run in a new folder."""
    command = TOOLS[tool][2 if plan else 1]
    if not command:
        sys.exit(f"{tool} has no such mode")
    with new_folder() as folder:
        write_files(tool, shape, jobs, folder)
        cost = measure(command, folder)
        if (made := len(os.listdir(folder / "out"))) != (0 if plan else jobs):
            sys.exit(f"{tool}: {made} files made")
    return cost


def installed(tools: list[str]) -> list[str]:
    found = [tool for tool in tools if shutil.which((TOOLS[tool][1] or TOOLS[tool][2]).split()[0])]
    if missing := [tool for tool in tools if tool not in found]:
        leave_out(", ".join(missing), "not on PATH")
    return found


def compare(shape: str, jobs: int, tools: list[str], *, plan: bool = False, runs: int = 3) -> dict[str, Cost]:
    tools = installed(tools)
    costs = medians(lambda: [once(tool, shape, jobs, plan) for tool in tools], runs)
    return dict(zip(tools, costs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=PARENTS)
    parser.add_argument("jobs", type=int)
    parser.add_argument("tools", nargs="+", choices=TOOLS, metavar="tool")
    parser.add_argument("--plan", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    costs = compare(**vars(given))
    print_beside(f"`{given.shape} {given.jobs}`", {tool: cost.seconds for tool, cost in costs.items()})


if __name__ == "__main__":
    main()
