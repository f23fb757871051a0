import os
import subprocess

import pytest

from dagman._backends.batch.gridengine.dialect import GridEngineBackend
from dagman.testing import Driver

QUICK = {"poll_interval": 0.5, "file_wait": 1}


def call(*words):
    return subprocess.check_output(words, text=True)


@pytest.fixture(scope="session")
def grid_engine_bed():
    """Only ever the test bed: a developer's machine may be a submit host of a real cluster."""
    if os.uname().nodename != "grid" or "/gridengine/run." not in os.environ.get("SGE_ROOT", ""):
        pytest.skip("it runs inside the test bed: tests/testbed/gridengine pytest tests/backends/gridengine")


@pytest.fixture
def grid_engine(grid_engine_bed, tmp_path):
    """Makes drivers of the backend with the given settings."""
    drivers = []

    def make(folder=tmp_path, **settings):
        settings = {**QUICK, **settings}
        drivers.append(
            Driver(lambda context: GridEngineBackend(context._replace(settings=settings)), folder, 120)
        )
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.finish()
