"""The Slurm test bed, behind a real sshd."""

import os
import shutil

import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.backend import Notice
from dagman.testing import Driver
from tests.backends.slurm.clusters import QUICK
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.servers import Server, can_hide_folders, why_no_server


class LoginNode(Server):
    """Only its login shells find Slurm, as on a site that sets PATH in a profile."""

    def __init__(self, folder, cluster, **options):
        super().__init__(folder, **options)
        path = f"{self.bin}:{os.path.dirname(shutil.which('sbatch'))}:/usr/bin:/bin"
        profile = f"echo Welcome\nexport PATH={path} SLURM_CONF={cluster.config} SQUEUE_STATES=none\n"
        (self.home / ".bash_profile").write_text(profile)

    def make_backend(self, context, kind=SlurmBackend, **settings):
        site = {"ssh": {"config_file": str(self.config_file)}}
        return kind(context._replace(settings={**QUICK, "login": "node", **settings}, site=site))

    def runs(self):
        folders = (self.home / ".local/state/dagman/clusters").glob("*")
        return [path for path in folders if not path.name.startswith("worker-")]


@pytest.fixture(scope="session")
def new_login_node(tmp_path_factory, slurm_bed):  # noqa: F811
    if reason := why_no_server():
        pytest.skip(reason)
    nodes = []

    def make(**options):
        if "hidden" in options and not can_hide_folders():
            pytest.skip("this system allows no mount namespaces")
        nodes.append(LoginNode(tmp_path_factory.mktemp("sshd"), slurm_bed, **options))
        return nodes[-1].start()

    yield make
    for node in nodes:
        node.stop()


@pytest.fixture(params=["shared", "unshared"])
def node(request, new_login_node, tmp_path):
    """The second does not see the test's folder."""
    node = new_login_node(**({"hidden": tmp_path} if request.param == "unshared" else {}))
    node.is_shared = request.param == "shared"
    return node


@pytest.fixture
def drive(tmp_path):
    """Makes a driver for a login node. Its `settings` may be changed before a restart."""
    drivers = []

    def make(node, **settings):
        notices = []

        class Listening(SlurmBackend):
            def events(self):
                events = super().events()
                notices.extend(event.text for event in events if isinstance(event, Notice))
                return events

        drivers.append(
            Driver(lambda context: node.make_backend(context, Listening, **settings), tmp_path, 120)
        )
        drivers[-1].settings, drivers[-1].notices = settings, notices
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.finish()
