"""A sample of the recorded cases. tests/conformance/README.md says how to play them all."""

import pytest

from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player


@pytest.fixture(scope="module")
def batch(request, grid_engine_bed, tmp_path_factory):
    player = Player("--backend gridengine", scratch=tmp_path_factory.mktemp("cases"))
    with Batch(request, player, at_a_time=5) as batch:
        yield batch


# The other half is played packed.
@each_case([CASES / f"{name}.case" for name in SAMPLE.split()[::2]], group="gridengine-cases")
def test_case(case, batch):
    batch.check(case)
