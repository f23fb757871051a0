"""max_materialize and max_idle."""

import random

import pytest

from dagman.backend import Ended, HoldCode
from dagman.engine import facts
from dagman.job import ClusterLimits, Job
from tests.engine.simulation import Simulation


@pytest.mark.parametrize(
    "limits", [ClusterLimits(1), ClusterLimits(3), ClusterLimits(0, 2), ClusterLimits(3, 1)]
)
@pytest.mark.parametrize("seed", range(5))
def test_the_limits_are_used_and_kept_through_holds_and_crashes(tmp_path, limits, seed):
    chance, jobs = random.Random(seed), [Job("/bin/true", (), "/", cluster_limits=limits)] * 12
    run = Simulation(tmp_path, "JOB A a.sub", jobs={"A": jobs})
    run.settle()
    [cluster] = run.engine.jobs.clusters
    held, ended = chance.sample(range(3, 12), 3), []
    for process in held:
        run.record(facts.JobHeld(run.now, cluster, process, HoldCode.USER_REQUEST, "held"))
    while out := run.queued + run.running:
        room = min((limits.jobs or 99) - len(out), (limits.idle or 99) - len(run.queued))
        assert room == 0 or (room > 0 and len(out) + len(ended) == 9)
        if (tag := chance.choice(out)) in run.queued:
            run.start(tag)
        else:
            run.end(tag, Ended(run.now, tag, 0))
            ended.append(int(tag.split(".")[1]))
        if chance.random() < 0.2:
            run.crash()
        run.settle()
    assert sorted(ended + held) == list(range(12))
