import pytest

from tests.backends.lending.desks import Desk, why_no_desk
from tests.backends.ssh.conftest import drive, short_pauses  # noqa: F401


@pytest.fixture
def new_desk(tmp_path_factory):
    """Ask for it before `drive`, so that the desks outlast the drivers."""
    if reason := why_no_desk():
        pytest.skip(reason)
    desks = []

    def make(is_awake=True):
        desks.append(Desk(tmp_path_factory.mktemp("desk")))
        if is_awake:
            desks[-1].server.start()
        return desks[-1]

    yield make
    for desk in desks:
        desk.close()


@pytest.fixture
def desk(new_desk):
    return new_desk()
