"""On the local pool, every recorded case prints what it printed under HTCondor's DAGMan."""

import pytest

from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import Player, find_cases


@pytest.fixture(scope="module")
def batch(request, tmp_path_factory):
    with Batch(request, Player(scratch=tmp_path_factory.mktemp("cases"))) as batch:
        yield batch


@each_case(find_cases(), group="cases")
def test_case(case, batch):
    batch.check(case)
