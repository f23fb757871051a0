import shutil
import tempfile
from pathlib import Path

from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.slurm.test_strict_cluster import free_ports
from tests.campaign.allocations import campaign, preempting_cluster


def test_kills_and_evictions_repeat_no_finished_job(slurm_bed, tmp_path):  # noqa: F811
    top = Path(tempfile.mkdtemp(prefix="slurm-"))  # a socket's path must be short
    with preempting_cluster(top, free_ports()) as cluster:
        totals = campaign(cluster, tmp_path, kills=6, size=50)
    shutil.rmtree(top)
    assert totals["kills"] == 6 and totals["jobs"] >= 50
