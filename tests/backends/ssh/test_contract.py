import pytest

from dagman._backends.ssh.backend import SshBackend
from tests.backends.short_contract import ShortContract


def maker(server, shared):
    host = {"cpus": 2, "shared_filesystem": shared}
    settings = {"config_file": str(server.config_file), "hosts": {"node": host}}
    return lambda context: SshBackend(context._replace(settings=settings))


class TestWithASharedFolder(ShortContract):
    @pytest.fixture
    def make_backend(self, server):
        return maker(server, shared=True)


class TestWithFilesThatTravel(ShortContract):
    """These jobs leave their traces by full path, so the folder stays in sight. `test_files.py` hides it."""

    @pytest.fixture
    def make_backend(self, server):
        return maker(server, shared=False)
