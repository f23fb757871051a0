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
    until(lambda: cluster.has_state(manager, "COMPLETED", "FAILED"), seconds=200)
    assert (folder / "pi.txt").read_text() == "pi is about 3.14\n"
    _, array = calls.of("sbatch")
    assert {"--array=0-7", "--mem=200M", "--time=5", "--nice=100"} <= set(array)
    assert not (folder / "pi.dag.run" / "slurm").exists()
