"""On a second real cluster, which the tests may stop, fill and break, and whose limits are tight."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Refused, Started, Stopped
from dagman.job import Resources
from dagman.testing import Driver
from tests.backends.slurm.clusters import QUICK, own_cluster, told
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("strict-slurm")

RULES = """
MaxArraySize=3
MaxJobCount=40
MinJobAge=2
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=brief Nodes=ALL MaxTime=1 Hidden=YES
PartitionName=urgent Nodes=ALL PriorityTier=10
"""


@pytest.fixture(scope="module")
def cluster(slurm_bed):
    with own_cluster(RULES) as cluster:
        yield cluster


def module_driver(folder):
    return Driver(lambda context: SlurmBackend(context._replace(settings=QUICK)), folder, 120)


def running(driver, **fields):
    """A launch that waits at the gate, and its job's id."""
    launch = driver.launch(driver.gate("gate"), **fields)
    driver.submit(launch)
    driver.until(lambda: driver.lines("gate.ran"))
    return launch, driver.wait_for(launch, Started).backend_id


@pytest.fixture(scope="module", autouse=True)
def overdue(slurm_bed, tmp_path_factory):
    """A job on the test bed that has run out of time. Slurm looks at limits only twice a minute, so the
    other tests run meanwhile."""
    driver = module_driver(tmp_path_factory.mktemp("overdue"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", slurm_bed.config)
        launch, job_id = running(driver, commands={"slurm_time": "1"})
        slurm_bed.call("scontrol", "update", f"job={job_id}", "EndTime=now+1")
        driver.backend.close()
        yield driver, launch
        slurm_bed.call("scancel", "--quiet", job_id)


@pytest.fixture(scope="module", autouse=True)
def forgotten(cluster, tmp_path_factory):
    """Two jobs that have ended with no manager there. Slurm clears out such jobs only every ten seconds, so
    the other tests run meanwhile."""
    driver = module_driver(tmp_path_factory.mktemp("forgotten"))
    launches = [driver.launch(f"{driver.gate('gate')}; {end}") for end in ("exit 6", "kill -KILL $PPID")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", cluster.config)
        driver.submit(*launches)
        ids = [driver.wait_for(launch, Started).backend_id for launch in launches]
        driver.backend.close()
    driver.open_gate("gate")
    until(lambda: all(cluster.has_state(each, "COMPLETED", "FAILED", None) for each in ids))
    return driver, launches, ids


def test_arrays_are_split_at_the_clusters_limit(driver, calls):
    launches = [driver.launch() for _ in range(7)]
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * 7
    assert calls.options("--array") == ["0-2", "0-2", None]


def test_a_job_beyond_a_hidden_partitions_limit_is_flagged_and_then_fails(driver, cluster):
    launch = driver.launch(commands={"slurm_partition": "brief", "slurm_time": "2h"})
    driver.submit(launch)
    flagged = told(driver, launch, "PartitionTimeLimit")
    assert "will not start as it is" in flagged.reason
    assert "would never start job" in driver.wait_for(launch, Refused).reason
    assert cluster.field(flagged.backend_id, "T") in ("CANCELLED", None)


def test_a_kill_for_memory_is_told_as_that(driver):
    arguments = ["-c", "import time; kept = b'x' * 200 * 2**20; time.sleep(600)"]
    stopped = driver.run(executable=sys.executable, arguments=arguments, resources=Resources(1, 150))
    assert (type(stopped), stopped.code, stopped.subcode) == (
        Stopped,
        HoldCode.OUT_OF_RESOURCES,
        MEMORY_SUBCODE,
    )
    assert "150 MiB" in stopped.reason


def test_preemption_is_an_eviction_and_slurm_does_not_rerun_the_job(slurm, cluster):
    driver = slurm(file_wait=60)  # or its end may be told while Slurm is still ending it
    launch, job_id = running(driver)
    cluster.call("sbatch", "-p", "urgent", "-c", "8", "-o", os.devnull, "--wrap", "true")
    evicted = driver.wait_for(launch, Interrupted)
    assert (evicted.how, "preempted" in evicted.reason) == ("evicted", True)
    until(lambda: cluster.has_state(job_id, "PREEMPTED", None))


def test_a_requeue_that_the_site_forces_does_not_run_the_job_again(slurm, cluster):
    driver = slurm(file_wait=60)
    launch, job_id = running(driver)
    cluster.call("scontrol", "update", f"job={job_id}", "Requeue=1")
    cluster.call("scontrol", "requeue", job_id)
    evicted = driver.wait_for(launch, Interrupted)
    assert (evicted.how, "requeued" in evicted.reason) == ("evicted", True)
    assert cluster.field(job_id, "T") != "PENDING"
    assert len(driver.lines("gate.ran")) == 1


def test_a_node_failure_is_an_eviction(driver, cluster):
    launch, job_id = running(driver)
    node = f"node={cluster.field(job_id, 'N')}"
    cluster.call("scontrol", "update", node, "state=down", "reason=test")
    try:
        evicted = driver.wait_for(launch, Interrupted)
    finally:
        with suppress(subprocess.CalledProcessError):  # it has come back by itself
            cluster.call("scontrol", "update", node, "state=resume")
    assert (evicted.how, "the node of" in evicted.reason) == ("evicted", True)


def test_a_suspended_job_lives_and_can_be_cancelled(driver, cluster):
    launch, job_id = running(driver)
    cluster.call("scontrol", "suspend", job_id)
    told(driver, launch, "suspended in Slurm")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"


def test_a_frozen_controller_is_a_wait(driver, cluster, calls, tmp_path):
    first, _ = running(driver)
    impatient = tmp_path / "slurm.conf"
    impatient.write_text(Path(cluster.config).read_text().replace("MessageTimeout=60", "MessageTimeout=2"))
    for command in ("sbatch", "squeue"):
        calls.spoil(command, f"export SLURM_CONF={impatient}")
    second = driver.launch(f"echo once >>{driver.path('ran')}")
    asked = len(calls.of("squeue"))
    driver.until(lambda: len(calls.of("squeue")) > asked + 1)  # so that none of the patient ones is left
    os.kill(cluster.controller(), signal.SIGSTOP)
    try:
        driver.submit(second)
        told(driver, second, "sbatch failed, and will be tried again")
        told(driver, first, "Slurm does not answer")
    finally:
        os.kill(cluster.controller(), signal.SIGCONT)
    calls.mend("sbatch")
    driver.open_gate("gate")
    assert (driver.last(first).code, driver.last(second).code) == (0, 0)
    assert driver.lines("ran") == ["once"]


def test_a_job_that_slurm_has_forgotten_is_told_by_its_files(forgotten, cluster, calls):
    driver, launches, ids = forgotten
    until(lambda: all(cluster.has_state(each, None) for each in ids))
    driver.restart(*launches)
    exited, killed = map(driver.last, launches)
    driver.finish()
    assert (exited.code, killed.how) == (6, "lost")


def test_the_time_limit_holds_the_job(overdue):
    driver, launch = overdue
    driver.restart(launch)
    stopped = driver.wait_for(launch, Stopped)
    driver.finish()
    assert stopped.code == HoldCode.JOB_DURATION
    assert "at its time limit" in stopped.reason


def run_dag(folder, *flags):
    words = ["dag", "submit", "--backend", "slurm", *flags, "w.dag"]
    return subprocess.run(
        words, cwd=folder, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def test_a_kill_for_memory_leads_to_the_next_size_or_else_a_guess_and_spends_no_retry(calls, tmp_path):
    calls.spoil("sbatch", 'set -- --mem=150M "$@"')  # as the cluster's default
    (tmp_path / "dagman.toml").write_text('[slurm]\npoll_interval = 0.5\nfile_wait = 1\npack = "never"\n')
    (tmp_path / "greedy.py").write_text(
        "import os, time\nif os.environ['SLURM_MEM_PER_NODE'] == '150':\n"
        "    kept = b'x' * 200 * 2**20\n    time.sleep(600)\n"
    )
    program = f"executable = {sys.executable}\narguments = greedy.py\n"
    (tmp_path / "w.dag").write_text(
        f"JOB silent {{\n{program}}}\nJOB sized {{\n{program}request_memory = 150\nretry_request_memory = 600\n}}\n"
    )
    assert "It states no request_memory, so it runs again with 1,024 MiB" in run_dag(tmp_path)
    assert sorted(calls.options("--mem"), key=str) == ["1024M", "150M", "600M", None]


def test_fit_memory_follows_the_last_run_and_takes_back_a_wrong_guess(calls, tmp_path):
    settings = '[slurm]\npoll_interval = 0.5\nfile_wait = 1\npack = "never"\nfit_memory = true\n'
    (tmp_path / "dagman.toml").write_text(settings)
    (tmp_path / "fickle.py").write_text(
        "import os, time\nif os.environ['SLURM_MEM_PER_NODE'] == '256':\n"
        "    kept = b'x' * 300 * 2**20\n    time.sleep(600)\n"
    )
    commands = f"executable = {sys.executable}\narguments = fickle.py\nrequest_memory = 900"
    (tmp_path / "w.dag").write_text(f"JOB fickle {{\n{commands}\n}}\n")
    run_dag(tmp_path)
    assert "ask for 256 MiB in place of 900" in run_dag(tmp_path, "-force")
    assert calls.options("--mem") == ["900M", "256M", "900M"]


@contextmanager
def filled(cluster):
    """Take every place that MaxJobCount allows."""
    words = ["sbatch", "--hold", "--job-name=filler", "--wrap=true"]
    with subprocess.Popen(
        ["sh", "-c", 'while "$@"; do :; done', "-", *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as filler:
        try:
            assert "sleeping and retrying" in filler.stderr.readline()
            yield
        finally:
            os.killpg(filler.pid, signal.SIGKILL)
            cluster.call("scancel", "--name=filler")


def test_calls_are_served_while_sbatch_sleeps_on_a_full_controller(driver, cluster, monkeypatch):
    """It comes last, since its jobs keep their places until Slurm forgets them."""
    monkeypatch.setattr("dagman._backends.batch.jobs._CLOSING_SECONDS", 0)
    monkeypatch.setattr("dagman._backends.batch.submitter._SLOW_SECONDS", 0.5)
    first, job_id = running(driver)
    for other in set(cluster.call("squeue", "-h", "-r", "--all", "--states=all", "-o", "%i").split()) - {
        job_id
    }:
        until(partial(cluster.has_state, other, None))  # or its place would come free meanwhile
    with filled(cluster):
        second = driver.launch()
        driver.submit(second)
        told(driver, second, "Slurm is busy, or full")
        driver.backend.cancel([first.tag, second.tag])
        assert (driver.last(first).how, driver.last(second).how) == ("cancelled", "cancelled")
