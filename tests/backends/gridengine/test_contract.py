import pytest

from dagman._backends.batch.gridengine.dialect import GridEngineBackend
from dagman.testing import BackendContract
from tests.backends.short_contract import ShortContract


class TestGridEngineBackend(BackendContract):
    @pytest.fixture
    def make_backend(self, grid_engine_bed):
        return lambda context: GridEngineBackend(context._replace(settings={"poll_interval": 2}))


class TestPackedOnGridEngine(ShortContract):
    @pytest.fixture
    def make_backend(self, grid_engine_bed):
        return lambda context: GridEngineBackend(
            context._replace(settings={"poll_interval": 2, "pack": "always"})
        )
