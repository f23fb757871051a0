"""A random workflow gives the values and files of calling its steps in order, wherever it runs."""

import glob
import os
import random
import subprocess
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pytest

from dagman import Workflow
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401

SEEDS = range(int(os.environ.get("ONE_ANSWER_SEEDS", "1")))
STEPS = 12
NAMES = ("a", "Out", "é x", "a,b", "it's", "deep/er/f")
GIVEN = {
    "ref/a.csv": "1\n",
    "ref/b.csv": "2\n",
    "ref/other.txt": "no\n",
    "tools/fit.py": "import sys\nfrom helpers.scale import scale\nprint(scale(len(sys.stdin.read())))\n",
    "tools/helpers/__init__.py": "",
    "tools/helpers/scale.py": "def scale(number):\n    return 3 * number\n",
}


class Step(NamedTuple):
    work: str | Callable
    inputs: list[str]
    outputs: list[str]
    arguments: tuple = ()
    parents: tuple[int, ...] = ()  # the steps whose values it gets


def quoted(path):
    return "'" + path.replace("'", "'\\''") + "'"


def functions():
    """They are local, and so travel by value."""

    def read(path):
        paths = sorted(glob.glob(path)) if "*" in path else [path]
        files = [
            each for one in map(Path, paths) for each in (sorted(one.rglob("*")) if one.is_dir() else [one])
        ]
        return "".join(f"{file}={file.read_text()}" for file in files if file.is_file())

    def summarise(inputs, output, *values):
        text = "".join(map(read, inputs)) + repr(values)
        Path(output).write_text(text[-200:])
        return {"length": len(text)}

    def scatter(inputs, output, count, *values):
        os.mkdir(output)
        os.mkdir(f"{output}/empty")
        for number in range(count):
            Path(output, f"{count}-{number}").write_text(str(len("".join(map(read, inputs))) + len(values)))
        return list(range(count))

    return summarise, scatter


def steps_of(seed, size):
    """Only the number of files in each folder depends on `size`. Every kind of step occurs."""
    rng, steps, made = random.Random(seed), [], ["ref/*.csv", "ref"]
    summarise, scatter = functions()
    kinds = [*range(7), *(rng.randrange(7) for _ in range(STEPS - 7))]
    rng.shuffle(kinds)
    for number, kind in enumerate(kinds):
        inputs, output = rng.sample(made, rng.randint(1, 2)), f"{rng.choice(NAMES)}{number}"
        parents = tuple(rng.sample(range(number), min(number, rng.randrange(3))))
        words = " ".join(path if "*" in path else quoted(path) for path in inputs)
        read, out = f"find {words} -type f -print0 | LC_ALL=C sort -z | xargs -0 cat", quoted(output)
        steps.append(
            [
                Step(f"{read} | tee {out} | wc -c", inputs, [output]),
                Step(f"{read} | python3 tools/fit.py > {out}", inputs, [output]),
                Step(f"mkdir {out}; {{ {read}; seq 12; }} | split -l {size} - {out}/c_", inputs, [output]),
                Step(
                    f"mkdir -p side{number}; {read} | wc -c > {out}; echo {number} > side{number}/undeclared",
                    inputs,
                    [output],
                ),
                Step(f"{read} > $(mktemp); echo {number}", inputs, []),
                Step(summarise, inputs, [output], (inputs, output), parents),
                Step(scatter, inputs, [output], (inputs, output, 12 // size), parents),
            ][kind]
        )
        made += steps[-1].outputs
    return steps


def give_files(where):
    for name, text in GIVEN.items():
        (where / name).parent.mkdir(parents=True, exist_ok=True)
        (where / name).write_text(text)


def called_in_order(steps, where):
    give_files(where)
    values = []
    with chdir(where):
        for work, _, outputs, arguments, parents in steps:
            for output in outputs:
                Path(output).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(work, str):
                environment = os.environ | {"TMPDIR": str(where.parent)}
                values.append(
                    subprocess.check_output(
                        ["bash", "-euo", "pipefail", "-c", work], text=True, env=environment
                    )
                )
            else:
                values.append(work(*arguments, *(values[each] for each in parents)))
    return values


def run_as_workflow(steps, where, backend):
    wf, nodes = Workflow("w", where), []
    for number, (work, inputs, outputs, arguments, parents) in enumerate(steps):
        options = {"name": f"{'Nn'[number % 2]}{number // 2}", "inputs": inputs, "outputs": outputs}
        if isinstance(work, str):
            nodes.append(wf.shell(work, **options))
        else:
            nodes.append(wf.python(work, *arguments, *(nodes[each] for each in parents), **options))
    run = wf.run(backend=backend, quiet=True)
    assert run.ok, {node.name: run.stderr(node) for node in nodes if run.state(node) == "failed"}
    return [run[node] for node in nodes]


def files_in(where):
    ours = ("w.", ".dagman-runs", "dagman.toml")
    names = (str(path.relative_to(where)) for path in where.rglob("*") if "__pycache__" not in path.parts)
    return {
        name: (where / name).is_dir() or (where / name).read_text()
        for name in names
        if not name.startswith(ours)
    }


def check(seed, where, backend, reference):
    give_files(where)
    for size in (2, 6):  # the second run must leave nothing of the first
        steps, plain = steps_of(seed, size), reference / str(size)
        assert run_as_workflow(steps, where, backend) == called_in_order(steps, plain)
        assert files_in(where) == files_in(plain)
    assert not (where / "w.files/kept").exists()
    paths = [str(path).casefold() for path in where.rglob("*")]
    assert len(paths) == len(set(paths))


@pytest.mark.parametrize("seed", SEEDS)
def test_locally(seed, tmp_path):
    check(seed, tmp_path / "work", "local", tmp_path / "plain")


@pytest.mark.parametrize("seed", SEEDS)
def test_on_slurm(seed, slurm_bed, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    check(100 + seed, tmp_path / "work", "slurm", tmp_path / "plain")


@pytest.mark.parametrize("seed", SEEDS)
def test_on_an_ssh_host_without_a_shared_folder(seed, unshared, tmp_path_factory):  # noqa: F811
    server, hidden = unshared
    (where := hidden / str(seed)).mkdir()
    (where / "dagman.toml").write_text(server.settings(node=""))
    check(200 + seed, where, "ssh", tmp_path_factory.mktemp("plain") / "of")
