#!/usr/bin/env python3
"""Time finding that a finished workflow is current, beside make and Snakemake.

    reruns.py 100000 make
    reruns.py 10000 snakemake

Each node has an input and an output. The workflow is first run for real, which takes minutes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import Cost, bare_environment, measure, medians, new_folder, print_beside, skip, write_lines

COMMANDS = {"dag": "dag submit w.dag", "make": "make -r", "snakemake": "snakemake -c1 -q all"}
SUBMIT_FILE = [
    "executable = /bin/cp",
    "arguments = in/$(i) out/$(i)",
    "dag_inputs = in/$(i)",
    "dag_expected_outputs = out/$(i)",
    "queue",
]


def write_workflow(folder: Path, nodes: int) -> None:
    for name in ("in", "out"):
        (folder / name).mkdir()
    for i in range(nodes):
        (folder / "in" / str(i)).write_text(f"{i}\n")
    write_lines(folder / "j.sub", SUBMIT_FILE)
    write_lines(folder / "w.dag", (f'JOB n{i} j.sub\nVARS n{i} i="{i}"' for i in range(nodes)))
    goal = "all: " + " ".join(f"out/{i}" for i in range(nodes))
    write_lines(folder / "Makefile", [goal, *(f"out/{i}: in/{i}\n\tcp in/{i} out/{i}" for i in range(nodes))])
    rules = [
        f"rule all:\n    input: expand('out/{{i}}', i=range({nodes}))",
        "rule copy:\n    input: 'in/{i}'\n    output: 'out/{i}'\n    shell: 'cp {input} {output}'",
    ]
    write_lines(folder / "Snakefile", rules)


def compare(nodes: int, tools: list[str]) -> dict[str, Cost]:
    """Snakemake has no records of its own here, which only spares it work."""
    with new_folder() as folder:
        write_workflow(folder, nodes)
        measure(f"dag submit --cpus {os.cpu_count()} w.dag", folder)
        made = max(path.stat().st_mtime_ns for path in (folder / "out").iterdir())
        said = subprocess.run(
            COMMANDS["dag"].split(), cwd=folder, env=bare_environment(folder), capture_output=True
        )
        assert b"nothing is left to run" in said.stderr, said.stderr
        costs = medians(lambda: [measure(COMMANDS[tool], folder, code=int(tool == "dag")) for tool in tools])
        assert made == max(path.stat().st_mtime_ns for path in (folder / "out").iterdir())
    return dict(zip(tools, costs, strict=True))


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[2] not in COMMANDS:
        sys.exit(__doc__)
    nodes, peer = int(sys.argv[1]), sys.argv[2]
    if not shutil.which(peer):
        skip(f"{peer} is not on PATH")
    costs = compare(nodes, ["dag", peer])
    print_beside(
        f"{nodes:,} finished nodes", {tool: cost.seconds for tool, cost in costs.items()}, costs["dag"].mib
    )


if __name__ == "__main__":
    main()
