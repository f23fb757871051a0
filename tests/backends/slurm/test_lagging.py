"""Short forms of the checks in `lagging`."""

import os

import pytest

from tests.backends.slurm import lagging


@pytest.fixture(autouse=True)
def may_mount(slurm_bed, monkeypatch):
    if os.getuid() or not os.path.exists("/dev/fuse"):
        pytest.skip("it needs root, and FUSE")
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)


@pytest.mark.parametrize("manager_lags", [False, True])
def test_part_of_the_contract_holds_through_a_lagging_folder(manager_lags):
    chosen = ["-q", "-k", "sandbox or withdrawn or ended_meanwhile or whole_tree"]
    assert lagging.run("contract", chosen, manager_lags=manager_lags) == 0


def test_a_few_kills_hold_through_a_lagging_folder():
    assert lagging.run("kills", ["--kills=3", "--pause=2", "--size=5"]) == 0
