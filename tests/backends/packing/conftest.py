"""Most of packing is the same on any batch system, so it is tested on the toy one, which has no queue to wait in."""

import os
import sys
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


class PoolClock:
    """A `python` for the settings, whose clock the test can put forward. So no test races with a short time."""

    _PROGRAM = """#!/bin/sh
shift 2
exec {python} -I -S -c '
import os, signal, sys, time
time.monotonic = lambda real=time.monotonic: real() + int(os.readlink("{link}"))
del sys.argv[0]
sys.path.insert(0, sys.argv[0])
from worker.batch import allocation_pool
{code}
from worker.main import main
main()
' "$@"
"""

    def __init__(self, folder):
        self._program, self._link = folder / "python", folder / "seconds-ahead"
        self.put_forward(0)

    def python(self, code=""):
        """The worker runs this code first."""
        self._program.write_text(self._PROGRAM.format(python=sys.executable, link=self._link, code=code))
        self._program.chmod(0o755)
        return str(self._program)

    def put_forward(self, seconds):
        draft = self._link.with_name("draft")
        draft.symlink_to(str(seconds))
        draft.replace(self._link)


@pytest.fixture
def clock(tmp_path):
    return PoolClock(tmp_path)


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
