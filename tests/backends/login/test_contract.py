import pytest

from dagman.testing import BackendContract


@pytest.fixture(scope="module")
def login_node(new_login_node):
    return new_login_node()


class TestLoginWithASharedFolder(BackendContract):
    @pytest.fixture
    def make_backend(self, login_node):
        return login_node.make_backend


class TestLoginWithStaging(BackendContract):
    """The contract's jobs write to the test's folder, which the test bed's nodes do see."""

    @pytest.fixture
    def make_backend(self, login_node):
        return lambda context: login_node.make_backend(context, shared_filesystem=False)


class TestPackedWithStaging(TestLoginWithASharedFolder):
    @pytest.fixture
    def make_backend(self, login_node):
        return lambda context: login_node.make_backend(context, shared_filesystem=False, pack="always")
