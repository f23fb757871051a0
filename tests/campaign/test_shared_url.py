import pytest

from tests.backends.slurm.clusters import Cluster
from tests.backends.ssh.servers import can_hide_folders, why_no_server
from tests.campaign.shared_url import BACKENDS, ROUNDS, campaign


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_host_downloads_a_shared_url_once(tmp_path, backend):
    if backend == "slurm" and not Cluster().is_running():
        pytest.skip("the Slurm test bed is not running: tests/testbed/slurm start")
    if backend.startswith("ssh") and (why_no_server() or not can_hide_folders()):
        pytest.skip("this needs OpenSSH's server and mount namespaces")
    rounds = ROUNDS if backend == "ssh-unshared" else ROUNDS[:1]
    for counts in campaign(tmp_path, backend, jobs=3, megabytes=1, later_jobs=1, rounds=rounds).values():
        assert counts["downloads"] == (counts["hosts"] if backend == "ssh" else 1)
