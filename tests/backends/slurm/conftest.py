import os

import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.testing import Driver
from tests.backends.slurm.clusters import COMMANDS, QUICK, Calls, Cluster


@pytest.fixture(scope="session")
def slurm_bed():
    """Only ever the test bed: a developer's machine may be a login node of a real cluster."""
    bed = Cluster()
    if not bed.is_running():
        pytest.skip("the Slurm test bed is not running: tests/testbed/slurm start")
    return bed


@pytest.fixture
def cluster(slurm_bed):
    return slurm_bed


@pytest.fixture
def calls(cluster, tmp_path_factory, monkeypatch):
    calls = Calls(tmp_path_factory.mktemp("calls") / "bin")
    monkeypatch.setenv("SLURM_CONF", cluster.config)
    monkeypatch.setenv("PATH", str(calls.folder), prepend=os.pathsep)
    yield calls
    assert calls.of("sacct") == []


@pytest.fixture
def slurm(calls, tmp_path):
    """Makes drivers of the backend with the given settings."""
    drivers = []

    def make(folder=tmp_path, **settings):
        settings = {**QUICK, **settings}
        drivers.append(Driver(lambda context: SlurmBackend(context._replace(settings=settings)), folder, 120))
        return drivers[-1]

    yield make
    for name in COMMANDS:
        calls.mend(name)
    for driver in drivers:
        driver.finish()


@pytest.fixture
def driver(slurm):
    return slurm()
