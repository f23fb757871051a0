from contextlib import ExitStack

import pytest

from stork.transfer import Pool
from tests.stork.servers import storage  # noqa: F401


@pytest.fixture
def pool(storage):  # noqa: F811
    """It shares `storage.site`, so it sees what a test configures before its first transfer."""
    with Pool(storage.site) as made:
        yield made


@pytest.fixture
def bare_pool():
    """For tests that need none of the real servers."""
    with Pool() as made:
        yield made


@pytest.fixture
def here(storage):  # noqa: F811
    return storage.store("file")


@pytest.fixture
def serve():
    """Runs a scripted server until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context
