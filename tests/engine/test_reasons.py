"""Each thing that a node can wait for is told as what it is."""

import pytest

from dagman.engine import facts
from dagman.engine.status import NOT_HANDED_OVER, status_of
from dagman.engine.time_left import is_predictable
from dagman.job import ClusterLimits, Job
from dagman.journal.redaction import private_words
from dagman.journal.summary import summarize
from dagman.settings import Settings
from tests.engine.simulation import Simulation

TWO = "JOB a j\nJOB b j\n"
SCRIPTS = f"{TWO}SCRIPT PRE ALL_NODES /bin/true\n"


def reasons(run):
    """As `dag status` gives them."""
    run.settle()
    started = facts.RunStarted(0, 2, "run", "/", {})
    return [group["reason"] for group in summarize(run.engine, started, "local", run.now)["groups"]]


@pytest.mark.parametrize(
    ("backend", "key", "told"),
    [
        ("local", "", ["no slot is free"]),
        ("ssh", "", ["it waits for its turn at ssh"]),
        ("stork", "", ["it waits for its turn in the Stork queue"]),
        (
            "slurm",
            "max_pending",
            ["it waits for its turn at slurm", "max_pending of [slurm] is reached (1 of 1)"],
        ),
    ],
)
def test_a_backend_that_has_all_the_jobs_that_it_wants(tmp_path, backend, key, told):
    run = Simulation(tmp_path, TWO, queue_length=1)
    run.queue.backend, run.queue.length_key = backend, key
    assert reasons(run) == told
    assert not private_words(" ".join(told)), "a colleague may read it too"
    assert status_of(run.replayed().root, 1).reason == NOT_HANDED_OVER


@pytest.mark.parametrize(
    ("limits", "told"),
    [
        (ClusterLimits(1), "max_materialize is reached (1 of 1)"),
        (ClusterLimits(0, 1), "max_idle is reached (1 of 1)"),
    ],
)
def test_the_limits_of_a_lone_submit_file(tmp_path, limits, told):
    run = Simulation(
        tmp_path, TWO, jobs={name: [Job("/bin/true", (), "/", cluster_limits=limits)] for name in "ab"}
    )
    run.dag.job_ids = [(1, 0), (1, 1)]
    assert reasons(run)[-1] == told
    assert not private_words(told)


@pytest.mark.parametrize(
    ("text", "settings", "told"),
    [
        (TWO, Settings(max_jobs=1), "-maxjobs is reached (1 of 1)"),
        (TWO, Settings(max_idle=1), "-maxidle is reached (1 of 1 jobs wait to start)"),
        (TWO, Settings(starts_per_second=0.5), "at most 0.5 nodes start each second"),
        (f"{TWO}CATEGORY ALL_NODES c\nMAXJOBS c 1\n", Settings(), 'category "c" is full (1 of 1)'),
        (SCRIPTS, Settings(max_pre=1), "their scripts wait for their turn (-maxpre, -maxpost)"),
        (f"{TWO}PARENT a CHILD b\n", Settings(), "parents still to finish"),
        ("JOB a j\nFINAL f j\n", Settings(), "it is the FINAL node, and runs when the others have ended"),
    ],
)
def test_the_limits_of_a_dag(tmp_path, text, settings, told):
    assert reasons(Simulation(tmp_path, text, settings))[-1] == told


def test_a_pre_script_that_waits_for_disk_space_is_not_blamed_on_maxpre(tmp_path):
    run = Simulation(tmp_path, SCRIPTS, Settings(max_pre=1))
    run.settle()
    run.record(facts.DiskUsed(run.now, 0, 0, 0, waiting="it waits for disk space"))
    assert reasons(run) == ["it waits for disk space"]
    assert not is_predictable(run.engine)
