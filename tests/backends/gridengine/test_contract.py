import pytest

from dagman._backends.batch.gridengine.dialect import GridEngineBackend
from dagman.testing import BackendContract


class TestGridEngineBackend(BackendContract):
    @pytest.fixture
    def make_backend(self, grid_engine_bed):
        return lambda context: GridEngineBackend(context._replace(settings={"poll_interval": 2}))


class TestPackedOnGridEngine(BackendContract):
    @pytest.fixture
    def make_backend(self, grid_engine_bed):
        return lambda context: GridEngineBackend(
            context._replace(settings={"poll_interval": 2, "pack": "always"})
        )
