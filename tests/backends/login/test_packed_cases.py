"""A sample of the recorded cases through a login, with every job packed that can be."""

import pytest

from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player


@pytest.fixture(scope="module")
def batch(request, tmp_path_factory, new_login_node):
    scratch, slurm = tmp_path_factory.mktemp("cases"), 'login = "node"\npack = "always"\npack_idle = "3s"\n'
    (scratch / "dagman.toml").write_text(f"{new_login_node().settings()}[slurm]\n{slurm}")
    player = Player("--backend slurm", scratch / "dagman.toml", scratch=scratch)
    with Batch(request, player, at_a_time=3) as batch:
        yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE.split()[1::2]], group="login-packed-cases")
def test_case(case, batch):
    batch.check(case)
