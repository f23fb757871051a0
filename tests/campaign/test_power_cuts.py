import pytest

from tests.backends.slurm.clusters import Cluster
from tests.campaign.disk import NoDisk
from tests.campaign.power_cuts import Plan, campaign


def run(plan, folder):
    try:
        return campaign(plan, folder)
    except NoDisk as error:
        pytest.skip(str(error))


def test_power_cuts_on_the_local_pool(tmp_path):
    assert run(Plan(cuts=4, size=16), tmp_path)["repeated"] > 0


def test_power_cuts_on_slurm(tmp_path, monkeypatch):
    bed = Cluster()
    if not bed.is_running():
        pytest.skip("the Slurm test bed is not running: tests/testbed/slurm start")
    monkeypatch.setenv("SLURM_CONF", bed.config)
    assert run(Plan(cuts=2, backend="slurm", pause=4, size=5), tmp_path)["steps"] >= 5
