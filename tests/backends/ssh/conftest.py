import pytest

from dagman._backends.pools import pool_set, staging
from dagman._backends.ssh.backend import SshBackend
from dagman.backend import Notice
from dagman.testing import Driver
from tests.backends.ssh.servers import Server, can_hide_folders, why_no_server


@pytest.fixture(scope="session")
def new_server(tmp_path_factory):
    if reason := why_no_server():
        pytest.skip(reason)
    servers = []

    def make(**options):
        servers.append(Server(tmp_path_factory.mktemp("sshd"), **options))
        return servers[-1].start()

    yield make
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def server(new_server):
    """For the tests that leave it running."""
    return new_server()


@pytest.fixture(scope="session")
def unshared(tmp_path_factory, new_server):
    """A server, and a folder that its jobs cannot see."""
    if not can_hide_folders():
        pytest.skip("this system allows no mount namespaces")
    folder = tmp_path_factory.mktemp("unshared")
    return new_server(hidden=folder), folder


class Listening(SshBackend):
    """Keeps the notices, which a `Driver` passes over."""

    def __init__(self, context, notices):
        super().__init__(context)
        self._notices = notices

    def events(self):
        events = super().events()
        self._notices += [event.text for event in events if isinstance(event, Notice)]
        return events


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool_set, "TEND_SECONDS", 0.1)
    monkeypatch.setattr(staging, "FOLLOW_SECONDS", 0.1)


@pytest.fixture
def drive(tmp_path):
    """Makes a driver for these hosts. Its `settings` may be changed before a restart."""
    drivers = []

    def make(server, hosts=None, folder=tmp_path, **common):
        settings = {
            "config_file": str(server.config_file),
            "cpus": 2,
            "hosts": hosts or {"node": {}},
            **common,
        }
        settings = {key.removesuffix("_there"): value for key, value in settings.items() if value is not None}
        notices = []
        driver = Driver(lambda context: Listening(context._replace(settings=settings), notices), folder)
        driver.settings, driver.notices = settings, notices
        drivers.append(driver)
        return driver

    yield make
    for driver in drivers:
        driver.finish()
