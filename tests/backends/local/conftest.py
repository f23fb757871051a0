import pytest

from dagman._backends.local import LocalBackend
from dagman.testing import Driver


@pytest.fixture
def pool(tmp_path):
    """Makes drivers of local pools with the given settings."""
    drivers = []

    def make(folder=tmp_path, **settings):
        settings = {"cpus": 2, "memory": 1024, **settings}
        drivers.append(Driver(lambda context: LocalBackend(context._replace(settings=settings)), folder))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.finish()


@pytest.fixture
def driver(pool):
    return pool()
