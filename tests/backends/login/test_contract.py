import pytest

from dagman.testing import BackendContract


class TestLoginWithASharedFolder(BackendContract):
    @pytest.fixture(scope="class")
    def login_node(self, new_login_node):
        return new_login_node()

    @pytest.fixture
    def make_backend(self, login_node):
        return login_node.make_backend


class TestLoginWithStaging(TestLoginWithASharedFolder):
    """The contract's jobs write to the test's folder, which the test bed's nodes do see."""

    @pytest.fixture
    def make_backend(self, login_node):
        return lambda context: login_node.make_backend(context, shared_filesystem=False)
