import pytest

from dagman._backends.htcondor import HTCondorBackend
from dagman.testing import BackendContract


class TestHTCondor(BackendContract):
    @pytest.fixture
    def make_backend(self):
        return HTCondorBackend

    @pytest.fixture
    def folder(self, folder):
        return folder
