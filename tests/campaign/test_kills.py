import sys

import pytest

from tests.campaign.kills import Plan, campaign

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leftover processes are found in /proc")


def test_killing_the_manager_repeats_nothing(tmp_path):
    totals = campaign(Plan(kills=25), tmp_path)
    assert totals["steps"] > 30
    assert totals["repeated"] == 0


def test_killing_the_pool_too_repeats_only_what_was_lost(tmp_path):
    totals = campaign(Plan(kills=20, seed=2, pool_too=True), tmp_path)
    assert totals["pool kills"] > 0
    assert totals["repeated"] <= totals["lost"]
