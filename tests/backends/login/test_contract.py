import pytest

from dagman._backends.pools.staging import HostStaging
from dagman.testing import Driver
from tests.backends.short_contract import ShortContract


@pytest.fixture(scope="module")
def login_node(new_login_node):
    return new_login_node()


class TestLoginWithASharedFolder(ShortContract):
    @pytest.fixture
    def make_backend(self, login_node):
        return login_node.make_backend


class TestLoginWithStaging(ShortContract):
    """The contract's jobs write to the test's folder, which the test bed's nodes do see."""

    @pytest.fixture
    def make_backend(self, login_node):
        return lambda context: login_node.make_backend(context, shared_filesystem=False)


class TestPackedWithStaging(ShortContract):
    @pytest.fixture
    def make_backend(self, login_node):
        return lambda context: login_node.make_backend(
            context, shared_filesystem=False, pack="always", pack_cpus=3
        )


def test_a_launch_whose_files_were_still_on_their_way_is_unsent_after_a_restart(
    login_node, tmp_path, monkeypatch
):
    on_their_way = []
    monkeypatch.setattr(HostStaging, "send", lambda _, launch: on_their_way.append(launch))
    driver = Driver(lambda context: login_node.make_backend(context, shared_filesystem=False), tmp_path, 60)
    try:
        driver.submit(launch := driver.launch())
        driver.until(lambda: on_their_way)
        driver.restart(launch)
        assert driver.last(launch).how == "unsent"
    finally:
        driver.backend.close()
