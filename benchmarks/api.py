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

from measuring import can_import, print_beside, skip

REPEATS = 3
LARGEST_REPEATED = 100_000  # and above that, only the first row is measured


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
ROWS = {  # ours, and the peer's way to the same
    "shell lines": ("shell_nodes", "htcondor2_dags"),
    "argument lists with `after=`": ("argument_lists", "htcondor2_dags"),
    "nodes with files, from which we work out the edges that the peer is given": (
        "nodes_with_files",
        "htcondor2_files",
    ),
    "Python calls": ("python_nodes",),
}


def measure(way, nodes):
    with tempfile.TemporaryDirectory() as folder:
        steps = WAYS[way](nodes // 2, folder)
        next(steps)
        began = time.process_time()
        next(steps, None)
        seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(seconds, peak)


def measured_apart(way, nodes):
    """Its CPU seconds and MiB."""
    command = [sys.executable, "-W", "ignore", __file__, "--one", way, str(nodes)]
    return tuple(map(float, subprocess.check_output(command).split()))


def compare(sizes):
    if not can_import(sys.executable, "htcondor2"):
        skip("htcondor2 is not installed")
    for nodes in sizes:
        is_large = nodes > LARGEST_REPEATED
        for title, ways in list(ROWS.items())[: 1 if is_large else None]:
            rounds = [[measured_apart(way, nodes) for way in ways] for _ in range(1 if is_large else REPEATS)]
            (seconds, mib), *peer = map(min, zip(*rounds, strict=True))
            beside = {"`htcondor2.dags`": peer[0][0]} if peer else {}
            print_beside(f"{nodes:,} {title}", {"dagman": seconds, **beside}, mib)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        compare([int(word) for word in sys.argv[1:]] or [100_000, 1_000_000])
