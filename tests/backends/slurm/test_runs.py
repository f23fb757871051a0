"""Whole runs of `dag submit --backend slurm` on the test bed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player
from tests.waiting import until

EXAMPLE = Path(__file__).parents[3] / "examples" / "dags" / "slurm"
SAMPLE = """
    compose/subdag policy/kill-sig policy/memory-grows-with-starts policy/max-retries rescue/diamond-rerun
    retry/abort-stops-running-jobs submit/getenv-true-false submit/match-time-macros
    submit/own-cuda-visible-devices submit/refused-at-submission
    transfer/checkpoint-exit-code transfer/input-file-missing
"""


@pytest.fixture(scope="module")
def batch(request, slurm_bed, tmp_path_factory):
    environment = {**os.environ, "SLURM_CONF": slurm_bed.config}
    player = Player("--backend slurm", scratch=tmp_path_factory.mktemp("cases"), environment=environment)
    with Batch(request, player, at_a_time=5) as batch:
        yield batch


@each_case(
    [CASES / f"{name}.case" for name in (*SAMPLE.split(), "stand-ins/shell-loop")], group="slurm-cases"
)
def test_case(case, batch):
    batch.check(case)


def test_the_example_runs_with_its_manager_inside_a_batch_job(calls, cluster, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    words = ["sbatch", "--parsable", "manager.sbatch"]
    manager = subprocess.check_output(words, cwd=folder, text=True).strip()
    until(lambda: cluster.field(manager, "T") not in ("PENDING", "RUNNING", "COMPLETING"), seconds=200)
    assert (folder / "pi.txt").read_text() == "pi is about 3.14\n"
    _, array = calls.of("sbatch")
    assert {"--array=0-7", "--mem=200M", "--time=5", "--nice=100"} <= set(array)
    assert not (folder / "pi.dag.run" / "slurm").exists()


def test_status_says_why_slurm_keeps_a_job_waiting(calls, tmp_path):
    def dag(*words):
        return subprocess.run(["dag", *words], cwd=tmp_path, capture_output=True, text=True).stdout

    (tmp_path / "w.dag").write_text(
        "JOB late {\nexecutable = /bin/true\nslurm_options = --begin=now+1day\n}\n"
    )
    (tmp_path / "dagman.toml").write_text("[slurm]\npoll_interval = 0.5\n")
    dag("submit", "--backend", "slurm", "--detach", "w.dag")
    try:
        until(lambda: "pending in Slurm (BeginTime)" in dag("status"))
    finally:
        dag("stop")
        dag("wait")
    assert len(calls.of("scancel")) == 1
