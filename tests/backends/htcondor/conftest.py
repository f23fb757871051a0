import tempfile
from pathlib import Path

import pytest

from tests.backends.htcondor.pool import Tools, pool_environment
from tests.conformance.runner import POOL_SCRATCH


@pytest.fixture(scope="session")
def pool(isolated_session, tmp_path_factory):
    variables = pool_environment(tmp_path_factory.mktemp("wrappers"))
    if variables is None:
        pytest.skip("no HTCondor pool serves this user: tests/testbed/htcondor start")
    return variables


@pytest.fixture
def folder(pool, isolated_home):
    """One that jobs can reach. It is the home folder too, where the wrappers look.
    The schedd may still write a removed job's log in it while it is deleted."""
    with (
        tempfile.TemporaryDirectory(dir=POOL_SCRATCH, ignore_cleanup_errors=True) as path,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {**pool, "HOME": path}.items():
            patch.setenv(name, value)
        yield Path(path)


@pytest.fixture
def tools(folder):
    return Tools(folder)
