import sys

import pytest

from tests.campaign.kills import Plan, campaign
from tests.campaign.workflow import limits_passed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leftover processes are found in /proc")


def test_killing_the_manager_repeats_nothing(tmp_path):
    totals = campaign(Plan(kills=10, size=16), tmp_path)
    assert totals["steps"] > 16
    assert totals["repeated"] == 0


def test_killing_the_pool_too_repeats_only_what_was_lost(tmp_path):
    totals = campaign(Plan(kills=7, seed=2, size=16, pool_too=True), tmp_path)
    assert totals["pool kills"] > 0
    assert totals["repeated"] <= totals["lost"]


def test_python_calls_outlive_the_manager_and_their_fork_server(tmp_path):
    totals = campaign(Plan(kills=3, seed=3, size=16, python=True, pause=0.2), tmp_path)
    assert totals["server kills"] > 0
    assert totals["repeated"] == 0


@pytest.mark.parametrize(
    ("events", "passed"),
    [("start x,start y,end x,end y", {"a"}), ("start x,start y,end y,start x,end x", set())],
    ids=["side by side", "killed and repeated"],
)
def test_the_ledger_tells_a_passed_limit_from_a_killed_step(tmp_path, events, passed):
    (tmp_path / "ledger").write_text("".join(f"{event} job a\n" for event in events.split(",")))
    assert limits_passed(tmp_path) == passed
