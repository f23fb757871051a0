import pytest

from dagman._backends.local import LocalBackend
from dagman.testing import BackendContract


class TestLocalBackend(BackendContract):
    @pytest.fixture
    def make_backend(self):
        return lambda context: LocalBackend(context._replace(settings={"cpus": 2}))
