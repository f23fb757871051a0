"""A sample of the recorded cases, on the pool. tests/conformance/README.md says how to play them all."""

import os
import tempfile

import pytest

from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, POOL_SCRATCH, Player

SAMPLE = """
    files/jobstate-holds language/job-ad-names-the-node language/set-job-attr-reaches-nodes
    policy/each-job-has-its-own policy/max-job-holds
    policy/submitted-on-hold retry/abort-not-by-removal retry/missing-executable
    submit/getenv-list submit/multi-line-value
    stand-ins/hold-and-release submit/refused-at-submission transfer/output-remaps
"""


@pytest.fixture(scope="module")
def batch(request, pool):
    with tempfile.TemporaryDirectory(dir=POOL_SCRATCH, ignore_cleanup_errors=True) as scratch:
        os.chmod(scratch, 0o755)
        player = Player(flags="--backend htcondor", scratch=scratch, environment=os.environ | pool)
        with Batch(request, player, at_a_time=5) as batch:
            yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE.split()], group="htcondor cases")
def test_case(case, batch):
    batch.check(case)
