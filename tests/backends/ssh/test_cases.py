"""A sample of the recorded cases. tests/conformance/README.md says how to play them all."""

import pytest

from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player

SAMPLE = (
    "policy/leftover-children-are-killed",
    "real/small-project-style",
    "rescue/diamond-rerun",
    "submit/match-time-macros",
    "transfer/checkpoint-exit-code",
)


@pytest.fixture(scope="module")
def batch(request, tmp_path_factory, server):
    scratch = tmp_path_factory.mktemp("cases")
    (scratch / "dagman.toml").write_text(server.settings(node="cpus = 8"))
    with Batch(request, Player("--backend ssh", scratch / "dagman.toml", scratch=scratch)) as batch:
        yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE], group="ssh-cases")
def test_case(case, batch):
    batch.check(case)
