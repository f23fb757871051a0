"""A random workflow of Python calls, as a script. Each call writes to the ledger, as the steps of `workflow` do."""

from pathlib import Path

SCRIPT = """
import os, random, sys, time, zlib
from pathlib import Path
from dagman import Workflow

def note(*words):
    with open("ledger", "a") as ledger:
        ledger.write(" ".join(map(str, words)) + "\\n")

def step(name, groups, seconds, fails, *values):
    note("start", name, "job", groups, os.getppid())
    time.sleep(seconds)
    value = zlib.crc32(repr((name, values)).encode())
    if not fails:
        Path("out", name).write_text(str(value))
    note("end", name, "job", groups)
    if fails:
        raise ValueError(name)
    return value

chance, wf, nodes = random.Random({seed}), Workflow("w"), []
wf.limit("a", 1)
wf.limit("b", 2)
for number in range({size}):
    name, category = f"n{{number}}", chance.choice("abccc")
    seconds = chance.choice([0, 0, 0.02, 0.05, 0.1, 0.3])
    fails = number > {size} * 0.8 and chance.random() < 0.1
    parents = chance.sample(nodes, k=min(number, chance.choice([0, 1, 1, 2])))
    arguments = name, f"job,{{category}}", seconds, fails, *parents
    options = dict(name=name, category=category, retry=1, env={{"KIND": chance.choice("xy")}})
    nodes.append(wf.python(step, *arguments, outputs=f"out/{{name}}", **options))
sys.exit(0 if wf.run(backend=sys.argv[1], cpus=8, max_jobs=4, quiet=True).ok else 1)
"""


def write_python_workflow(folder: Path, seed: int, size: int) -> None:
    (folder / "out").mkdir(parents=True)
    (folder / "flow.py").write_text(SCRIPT.format(seed=seed, size=size))
