"""The process that loads the pool's code before a pool is asked for."""

import os
import signal

import pytest

from dagman._backends.worker.client import links, spare
from dagman.backend import Ended


@pytest.fixture
def spare_pid(monkeypatch):
    monkeypatch.setattr(spare, "_KEPT_SECONDS", 3600)
    with links.spare_pool("a test"):
        yield spare._spares[0][0]


def test_the_spare_becomes_the_pool(driver, spare_pid):
    assert driver.run(f"echo $PPID >{driver.path('parent')}").code == 0
    assert int((driver.folder / "parent").read_text()) == spare_pid


def test_a_spare_that_has_died_is_replaced(driver, spare_pid):
    os.kill(spare_pid, signal.SIGKILL)
    os.waitid(os.P_PID, spare_pid, os.WEXITED | os.WNOWAIT)
    assert isinstance(driver.run(), Ended)


def test_a_spare_ends_when_its_client_is_gone(spare_pid):
    spare._spares.pop()[1].close()
    assert os.waitpid(spare_pid, 0)[1] == 0


def test_an_unused_spare_is_not_left_behind(monkeypatch):
    monkeypatch.setattr(spare, "_KEPT_SECONDS", 3600)
    with links.spare_pool("a test"):
        pid = spare._spares[0][0]
    with pytest.raises(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)
