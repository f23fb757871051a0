"""On the local pool, every recorded case prints what it printed under HTCondor's DAGMan."""

import pytest

from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import Player, find_cases
from tests.warm.python import DAG, warm_python


@pytest.fixture(scope="module")
def batch(request, tmp_path_factory):
    player = Player(scratch=tmp_path_factory.mktemp("cases"), python=warm_python(DAG, LC_ALL="C"))
    with Batch(request, player) as batch:
        yield batch


@each_case(find_cases(), group="cases")
def test_case(case, batch):
    batch.check(case)
