from pathlib import Path

import pytest

from stork import Queue
from tests.stork.queue.support import QUICK, Web, kill_scheduler, start_schedulers_warm


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    start_schedulers_warm(monkeypatch)


@pytest.fixture
def open_queue(tmp_path):
    """Opens the test's one queue, with the given settings."""
    opened = []

    def open_with(**settings):
        opened.append(Queue(tmp_path / "queue", QUICK | settings))
        return opened[-1]

    yield open_with
    for queue in opened:
        queue.close()
    kill_scheduler(tmp_path / "queue")
    log = Path(tmp_path, "queue", "scheduler.log")
    assert not log.exists() or log.read_text() == ""


@pytest.fixture
def queue(open_queue):
    return open_queue()


@pytest.fixture
def new_web():
    """Makes servers that are down until they are started."""
    made = []
    yield lambda: made.append(Web()) or made[-1]
    for web in made:
        web.close()


@pytest.fixture
def web(new_web):
    return new_web().start()
