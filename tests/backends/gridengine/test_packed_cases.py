"""A sample of the recorded cases, with every job packed that can be."""

import pytest

from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player


@pytest.fixture(scope="module")
def batch(request, grid_engine_bed, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cases")
    (scratch / "dagman.toml").write_text('[gridengine]\npack = "always"\npack_idle = "3s"\n')
    player = Player("--backend gridengine", scratch / "dagman.toml", scratch=scratch)
    with Batch(request, player, at_a_time=3) as batch:
        yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE.split()[1::2]], group="gridengine-packed-cases")
def test_case(case, batch):
    batch.check(case)
