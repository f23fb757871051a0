import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.testing import BackendContract


class TestSlurmBackend(BackendContract):
    @pytest.fixture
    def make_backend(self, calls):
        return lambda context: SlurmBackend(context._replace(settings={"poll_interval": 2}))
