"""Build and write a workflow, beside HTCondor's own `htcondor2.dags`.

    python benchmarks/api.py [NODES ...]

The workflow has two stages, and each node of the second waits for one of the first. `htcondor2.dags` gets it in
the form that suits it best, as two layers. Each measurement runs in a process of its own, without its imports.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 5


def shell_nodes(pairs, folder):
    from dagman import Workflow

    yield
    wf = Workflow("bench")
    for i in range(pairs):
        first = wf.shell(f"echo first {i}", name=f"first_{i}")
        wf.shell(f"echo second {i}", name=f"second_{i}", after=first)
    wf.write(folder)


def argument_lists(pairs, folder):
    from dagman import Workflow

    yield
    wf = Workflow("bench")
    for i in range(pairs):
        first = wf.shell(["echo", "first", str(i)], name=f"first_{i}")
        wf.shell(["echo", "second", str(i)], name=f"second_{i}", after=first)
    wf.write(folder)


def nodes_with_files(pairs, folder):
    from dagman import Workflow

    yield
    wf = Workflow("bench")
    for i in range(pairs):
        wf.shell(f"echo {i} > a/{i}", outputs=[f"a/{i}"])
        wf.shell(f"cp a/{i} b/{i}", inputs=[f"a/{i}"], outputs=[f"b/{i}"], retry=2)
    wf.write(folder)


def double(x):
    return 2 * x


def python_nodes(pairs, folder):
    from dagman import Workflow

    yield
    wf = Workflow("bench")
    for i in range(pairs):
        wf.python(double, wf.python(double, i))
    wf.write(folder)


def htcondor2_dags(pairs, folder):
    from htcondor2 import Submit, dags

    yield
    dag, job = dags.DAG(), Submit({"shell": "$(line)"})
    first = dag.layer(
        name="first", submit_description=job, vars=[{"line": f"echo first {i}"} for i in range(pairs)]
    )
    lines = [{"line": f"echo second {i}"} for i in range(pairs)]
    first.child_layer(name="second", submit_description=job, vars=lines, edge=dags.OneToOne())
    dags.write_dag(dag, folder)


def htcondor2_files(pairs, folder):
    """It lists the files for transfer, and is told the edges."""
    from htcondor2 import Submit, dags

    yield
    files = {"transfer_input_files": "$(needs)", "transfer_output_files": "$(makes)"}
    dag, job = dags.DAG(), Submit({"shell": "$(line)", **files})
    lines = [{"line": f"echo {i} > a/{i}", "makes": f"a/{i}"} for i in range(pairs)]
    first = dag.layer(name="first", submit_description=job, vars=lines)
    lines = [{"line": f"cp a/{i} b/{i}", "needs": f"a/{i}", "makes": f"b/{i}"} for i in range(pairs)]
    first.child_layer(name="second", submit_description=job, vars=lines, edge=dags.OneToOne(), retries=2)
    dags.write_dag(dag, folder)


WAYS = {
    way.__name__: way
    for way in (htcondor2_dags, shell_nodes, argument_lists, htcondor2_files, nodes_with_files, python_nodes)
}


def measure(way, nodes):
    with tempfile.TemporaryDirectory() as folder:
        steps = WAYS[way](nodes // 2, folder)
        next(steps)
        began = time.process_time()
        next(steps, None)
        seconds = time.process_time() - began
        files = sum(path.is_file() for path in Path(folder).rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(seconds, files, peak)


def compare(sizes):
    print(f"{'':<18}{'nodes':>10}{'CPU s':>8}{'files':>7}{'MiB':>7}")
    for nodes in sizes:
        results = {way: [] for way in WAYS}
        for repeat in range(REPEATS if nodes <= 100_000 else 1):
            for way in list(WAYS)[: 3 if nodes > 100_000 else -1 if repeat else None]:
                command = [sys.executable, "-W", "ignore", __file__, "--one", way, str(nodes)]
                results[way].append(tuple(map(float, subprocess.check_output(command).split())))
        for way, runs in results.items():
            if runs:
                seconds, files, peak = min(runs)
                print(f"{way:<18}{nodes:>10}{seconds:>8.2f}{files:>7.0f}{peak:>7.0f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        compare([int(word) for word in sys.argv[1:]] or [100_000, 1_000_000])
