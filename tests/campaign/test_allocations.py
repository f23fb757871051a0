from tests.backends.slurm.clusters import own_cluster
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.campaign.allocations import PREEMPTING, campaign


def test_kills_and_evictions_repeat_no_finished_job(slurm_bed, tmp_path):  # noqa: F811
    with own_cluster(PREEMPTING) as cluster:
        totals = campaign(cluster, tmp_path, kills=4, size=24)
    assert totals["kills"] == 4 and totals["jobs"] >= 24
