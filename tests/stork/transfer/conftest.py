import ssl
import subprocess
from contextlib import ExitStack

import pytest

from stork.transfer import whole_seconds
from stork.transfer.driver_cache import DriverCache
from tests.stork.servers import storage  # noqa: F401


@pytest.fixture(autouse=True)
def files_have_settled(monkeypatch):
    """Or each first copy from a server would wait a second. See test_whole_seconds.py."""
    monkeypatch.setattr(whole_seconds, "_SECONDS_PER_STEP", -3600)


@pytest.fixture
def pool(storage):  # noqa: F811
    """It shares `storage.site`, so it sees what a test configures before its first transfer."""
    with DriverCache(storage.site) as made:
        yield made


@pytest.fixture
def bare_pool():
    """For tests that need none of the real servers."""
    with DriverCache() as made:
        yield made


@pytest.fixture
def let_pass(monkeypatch):
    """The watchdog looks only when the test says that some seconds have passed for a pool."""
    monkeypatch.setattr("stork.transfer.driver_cache._WATCH_SECONDS", 3600)

    def passing(pool, seconds):
        for loan in pool._loans.copy():
            loan.inspect(loan._inspected + seconds)

    return passing


@pytest.fixture
def here(storage):  # noqa: F811
    return storage.store("file")


@pytest.fixture
def serve():
    """Runs a scripted server until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "a"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Its file, and a server's context that presents it."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return str(path), context
