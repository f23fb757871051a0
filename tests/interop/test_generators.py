"""Workflows written by the real pycondor, htcondor2.dags and ezdag run unchanged, fail, and resume.

Each squares four numbers in parallel and adds up the squares.
"""

from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:.*CONDOR_CONFIG.*")

NUMBERS = [2, 3, 4, 5]
SQUARES = [f"square{number}.txt" for number in NUMBERS]
TOTAL = "54\n"

# The programs keep their notes by absolute path, as they may run in a sandbox.
SQUARE = """#!/bin/sh
echo "square $1" >>"{notes}/ran"
touch "{notes}/running.$1"
sleep 0.3
ls "{notes}" | grep -c running >>"{notes}/at-once"
rm "{notes}/running.$1"
if [ -e "{notes}/broken.$1" ]; then echo "cannot square $1" >&2; exit 7; fi
if [ -e "{notes}/flaky.$1" ]; then rm "{notes}/flaky.$1"; exit 8; fi
echo $(($1 * $1)) >"$2"
"""
ADD = """#!/bin/sh
echo add >>"{notes}/ran"
cat "$1" "$2" "$3" "$4" | awk '{{ sum += $1 }} END {{ print sum }}' >"$5"
"""


def write_with_pycondor(folder):
    pycondor = pytest.importorskip("pycondor")
    places = {kind: str(folder / "condor" / kind) for kind in ("submit", "output", "error", "log")}
    dag = pycondor.Dagman("squares", submit=places["submit"])
    square = pycondor.Job("square", str(folder / "square.sh"), dag=dag, request_memory="10MB", **places)
    for number, result in zip(NUMBERS, SQUARES, strict=True):
        square.add_arg(f"{number} {result}", name=f"of{number}", retry=1)
    add = pycondor.Job("add", str(folder / "add.sh"), dag=dag, **places)
    add.add_arg(" ".join([*SQUARES, "total.txt"]))
    add.add_parent(square)
    dag.build(fancyname=False)
    return Path(dag.submit_file)


def write_with_htcondor_dags(folder):
    htcondor = pytest.importorskip("htcondor2")
    dags = pytest.importorskip("htcondor2.dags")
    # It writes this throttle as `CATEGORY squares 2`, and not as MAXJOBS.
    dag = dags.DAG(max_jobs_by_category={"squares": 2})
    square = {"executable": "square.sh", "arguments": "$(number) $(result)", "error": "$(number).err"}
    add = {"executable": "add.sh", "arguments": " ".join([*SQUARES, "total.txt"]), "log": "add.log"}
    layer = dag.layer(
        name="square",
        submit_description=htcondor.Submit(square),
        vars=[{"number": str(n), "result": result} for n, result in zip(NUMBERS, SQUARES, strict=True)],
        category="squares",
        retries=1,
    )
    layer.child_layer(name="add", submit_description=htcondor.Submit(add))
    return dags.write_dag(dag, folder)


def write_with_ezdag(folder):
    ezdag = pytest.importorskip("ezdag")
    needs = {"request_cpus": 1, "request_memory": 10}
    square = ezdag.Layer(str(folder / "square.sh"), name="square", retries=1, submit_description=needs)
    for number, result in zip(NUMBERS, SQUARES, strict=True):
        square += ezdag.Node(ezdag.Argument("number", number), outputs=ezdag.Argument("result", result))
    add = ezdag.Layer(str(folder / "add.sh"), name="add", submit_description=needs)
    add += ezdag.Node(inputs=ezdag.Argument("squares", SQUARES), outputs=ezdag.Argument("total", "total.txt"))
    dag = ezdag.DAG("squares")
    dag.attach(square)
    dag.attach(add)
    dag.write(folder)
    return folder / "squares.dag"


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Write the two programs, and give the folder of their notes."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "notes"
    folder.mkdir()
    for name, text in {"square.sh": SQUARE, "add.sh": ADD}.items():
        (tmp_path / name).write_text(text.format(notes=folder))
        (tmp_path / name).chmod(0o755)
    return folder


@pytest.fixture(params=[write_with_pycondor, write_with_htcondor_dags, write_with_ezdag])
def dag_file(request, tmp_path, notes):
    return request.param(tmp_path)


def take_runs(notes):
    runs = sorted((notes / "ran").read_text().splitlines())
    (notes / "ran").unlink()
    return runs


def test_it_retries_fails_and_once_mended_runs_only_what_is_left(dag_file, notes, dag_submit, tmp_path):
    (notes / "flaky.3").touch()
    (notes / "broken.4").touch()
    assert "cannot square 4" in dag_submit(dag_file, exits=1)
    runs = take_runs(notes)
    assert runs.count("square 4") >= 2  # ezdag's jobs have retries of their own, besides the node's
    assert [run for run in runs if run != "square 4"] == ["square 2", "square 3", "square 3", "square 5"]
    assert not (tmp_path / "total.txt").exists()
    assert Path(f"{dag_file}.rescue001").read_text().count("\nDONE ") == 3

    (notes / "broken.4").unlink()
    dag_submit(dag_file, exits=0)
    assert take_runs(notes) == ["add", "square 4"]
    assert (tmp_path / "total.txt").read_text() == TOTAL


def test_the_category_of_htcondor_dags_is_throttled(notes, dag_submit, tmp_path):
    dag_submit(write_with_htcondor_dags(tmp_path), exits=0)
    assert take_runs(notes) == ["add", "square 2", "square 3", "square 4", "square 5"]
    assert max(map(int, (notes / "at-once").read_text().split())) <= 2
