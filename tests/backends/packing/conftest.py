"""Most of packing is the same on any batch system, so it is tested on the toy one, which has no queue to wait in."""

import os
from pathlib import Path

import pytest

from dagman.backend import AllocationChanged, Notice, Started
from dagman.testing import Driver
from tests.backends.batch.test_toy_dialect import ToyBackend, toy_system  # noqa: F401
from tests.backends.slurm.conftest import calls, cluster, slurm_bed  # noqa: F401


class PackingDriver(Driver):
    """It keeps the events that concern no launch."""

    def __init__(self, kind, folder, **settings):
        self.settings = {"poll_interval": 0.5, "file_wait": 1, "pack": "always", **settings}
        self.allocations, self.notices = {}, []
        driver = self

        class Listening(kind):
            def events(self):
                events = super().events()
                driver.allocations |= {
                    each.name: each for each in events if isinstance(each, AllocationChanged)
                }
                driver.notices += [each.text for each in events if isinstance(each, Notice)]
                return events

        super().__init__(lambda context: Listening(context._replace(settings=self.settings)), folder, 120)

    def like(self, launch, **fields):
        """A further launch of the same program, from a node with a like name."""
        return self.launch(**{"executable": launch.job.executable, **fields})

    def again(self, launch):
        """The next launch of the same job."""
        successor = self.like(launch)
        successor.job, successor.cluster, successor.node = launch.job, launch.cluster, launch.node
        return successor

    def in_state(self, state):
        return [each for each in self.allocations.values() if each.state == state]

    def is_packed(self, launch):
        return self.wait_for(launch, Started).backend_id in {
            each.backend_id for each in self.allocations.values()
        }


@pytest.fixture
def drive(tmp_path):
    drivers = []

    def make(kind, **settings):
        drivers.append(PackingDriver(kind, tmp_path, **settings))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.finish()


@pytest.fixture
def toy(toy_system, drive):  # noqa: F811
    return lambda **settings: drive(ToyBackend, **settings)


@pytest.fixture
def toy_jobs(toy_system):  # noqa: F811
    """Returns the process id of each job that the toy system has."""
    queue = Path(os.environ["TOY_QUEUE"])

    def read():
        try:
            return [int(text.split()[0]) for path in queue.iterdir() if (text := path.read_text())]
        except FileNotFoundError:
            return read()

    return read
