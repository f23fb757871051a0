"""What the real Grid Engine does to jobs, and how that is told. Some tests change the cluster, so not with `-n`."""

import os
import re
from contextlib import contextmanager

from dagman.backend import Ended, HoldCode, Interrupted, Refused, Started, Stopped
from dagman.job import Resources, Supervision
from tests.backends.gridengine.conftest import call
from tests.backends.slurm.clusters import told


@contextmanager
def in_queue(attribute, value):
    before = re.search(rf"(?m)^{attribute} +(\S+)", call("qconf", "-sq", "main"))[1]
    call("qconf", "-mattr", "queue", attribute, value, "main")
    try:
        yield
    finally:
        call("qconf", "-mattr", "queue", attribute, before, "main")


@contextmanager
def in_configuration(folder, name, value):
    def load(text):
        (folder / "global").write_text(text)
        call("qconf", "-Mconf", folder / "global")

    before = call("qconf", "-sconf")
    load(re.sub(rf"(?m)^{name} .*", f"{name} {value}", before))
    try:
        yield
    finally:
        load(before)


def running(driver, **fields):
    """A launch whose program runs, with its job's id and its process."""
    launch = driver.launch(driver.gate("gate"), **fields)
    driver.submit(launch)
    job_id = driver.wait_for(launch, Started).backend_id
    driver.until(lambda: driver.lines("gate.ran"))
    return launch, job_id, driver.lines("gate.ran")[-1]


def test_like_jobs_form_one_array_in_a_folder_of_any_name(grid_engine, tmp_path):
    (folder := tmp_path / "a b:c,d%j").mkdir()
    driver = grid_engine(folder)
    launches = [driver.launch(f"echo $JOB_ID >>{driver.path('ids')}; exit {number}") for number in range(4)]
    launches[0].node = "1st/é*"
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0, 1, 2, 3]
    ids = [driver.wait_for(launch, Started).backend_id.split(".") for launch in launches]
    assert ids == [[ids[0][0], index] for index in "1234"]
    assert len(set(driver.lines("ids"))) == 4


def test_requests_reach_the_queue_and_the_job(grid_engine):
    driver = grid_engine(queue="main", time="10m")
    script = f"echo $NSLOTS $SGE_TASK_ID >{driver.path('slots')}; {driver.gate('gate')}"
    launch = driver.launch(script, resources=Resources(2, 300))
    driver.submit(launch)
    shown = call("qstat", "-j", driver.wait_for(launch, Started).backend_id)
    driver.open_gate("gate")
    assert driver.wait_for(launch, Ended).code == 0
    assert driver.lines("slots") == ["2"]
    assert "mem_free=150M" in shown
    assert "h_rt=600" in shown


def test_a_refusal_has_grid_engines_words_and_names_the_setting(grid_engine):
    driver = grid_engine(parallel_environment="nope")
    assert "set parallel_environment" in driver.run(resources=Resources(2)).reason
    assert "gpu_resource" in driver.run(resources=Resources(gpus=1)).reason
    assert 'unknown queue "short"' in driver.run(commands={"batch_queue": "short"}).reason


def test_qdel_by_the_user_ends_the_program_and_fails_the_launch(grid_engine):
    driver = grid_engine(time="1h")
    launch, job_id, pid = running(driver)
    call("qdel", job_id)
    assert "cancelled with qdel" in driver.wait_for(launch, Refused).reason
    assert not os.path.exists(f"/proc/{pid}")


def test_a_cancel_sends_the_jobs_own_signal(grid_engine):
    driver = grid_engine()
    script = f"trap 'echo HUP >{driver.path('got')}; exit' HUP; {driver.gate('gate')}"
    launch = driver.launch(script, supervision=Supervision(kill_signal=1, kill_grace_seconds=600))
    driver.submit(launch)
    driver.until(lambda: driver.lines("gate.ran"))
    driver.backend.cancel([launch.tag])
    assert (driver.last(launch).how, driver.lines("got")) == ("cancelled", ["HUP"])


def test_the_time_limit_is_told_from_qdel(grid_engine):
    stopped = grid_engine(time="8s").run("trap 'exit 0' TERM; sleep 600 & wait")
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.JOB_DURATION)
    assert "Raise time in" in stopped.reason


def test_a_queues_own_time_limit_is_told_from_qdel(grid_engine):
    with in_queue("h_rt", "0:0:8"):
        stopped = grid_engine().run("sleep 600")
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.JOB_DURATION)


def test_packed_jobs_have_ids_of_their_own_and_one_that_reads_the_hosts_runs_alone(grid_engine):
    driver = grid_engine(pack="always")
    launches = [driver.launch(f"echo $JOB_ID >>{driver.path('ids')}") for _ in range(2)]
    driver.submit(*launches, reader := driver.launch("read _ <$PE_HOSTFILE"))
    assert [driver.last(launch).code for launch in launches] == [0, 0] and len(set(driver.lines("ids"))) == 2
    assert "it called Grid Engine" in driver.last(reader).reason


def test_a_suspension_is_an_eviction_and_leaves_nothing_running(grid_engine):
    driver = grid_engine()
    launch, job_id, pid = running(driver)
    call("qmod", "-sj", job_id)
    assert driver.wait_for(launch, Interrupted).how == "evicted"
    assert not os.path.exists(f"/proc/{pid}")


def test_a_queues_soft_limit_does_not_evict_a_job_for_ever(grid_engine):
    driver = grid_engine()
    first, second = driver.launch("sleep 600"), driver.launch("sleep 600")
    second.cluster = first.cluster
    with in_queue("s_rt", "0:0:4"):
        driver.submit(first)
        assert driver.wait_for(first, Interrupted).how == "evicted"
        driver.submit(second)
        assert driver.wait_for(second, Stopped).code == HoldCode.JOB_DURATION


def test_a_held_job_says_so_and_can_be_withdrawn(grid_engine):
    driver = grid_engine(options="-h")
    launch = driver.launch()
    driver.submit(launch)
    job_id = told(driver, launch, "on hold in Grid Engine").backend_id
    driver.backend.withdraw([launch.tag])
    assert driver.last(launch).how == "unsent"
    assert f">{job_id}</JB_job_number>" not in call("qstat", "-xml")


def test_a_job_in_the_error_state_is_refused_and_removed(grid_engine):
    driver = grid_engine(setup="exit 100")
    assert "state Eqw" in driver.run().reason
    assert "Eqw" not in call("qstat")


def test_a_job_that_no_queue_can_ever_take_is_refused_and_one_that_only_waits_is_not(grid_engine):
    driver = grid_engine(pack="never")
    fits, wide, large = (
        driver.launch(resources=Resources(*asked)) for asked in ((2, 300), (9999, 300), (1, 1 << 30))
    )
    call("qmod", "-d", "main")
    try:
        driver.submit(fits, wide, large)
        assert 'cannot run in PE "smp"' in driver.wait_for(wide, Refused).reason
        assert "offers only hl:mem_total" in driver.wait_for(large, Refused).reason
    finally:
        call("qmod", "-e", "main")
    assert driver.last(fits).code == 0


def test_a_limit_on_the_users_jobs_is_a_wait(grid_engine, tmp_path):
    driver = grid_engine(arrays=False)
    first, second = driver.launch(driver.gate("gate")), driver.launch()
    with in_configuration(tmp_path, "max_u_jobs", 1):
        driver.submit(first, second)
        told(driver, second, "takes no more jobs for now")
        driver.open_gate("gate")
        assert [driver.wait_for(launch, Ended).code for launch in (first, second)] == [0, 0]


def test_arrays_keep_within_the_clusters_limit(grid_engine, tmp_path):
    driver = grid_engine()
    launches = [driver.launch() for _ in range(4)]
    with in_configuration(tmp_path, "max_aj_tasks", 2):
        driver.submit(*launches)
        assert [driver.wait_for(launch, Started).backend_id[-2:] for launch in launches] == [".1", ".2"] * 2


def test_no_job_is_lost_while_the_master_is_out_of_reach(grid_engine, monkeypatch):
    driver = grid_engine()
    launch, _, _ = running(driver)
    with monkeypatch.context() as patch:
        patch.setenv("SGE_QMASTER_PORT", "1")
        told(driver, launch, "Grid Engine does not answer")
    driver.open_gate("gate")
    assert (driver.wait_for(launch, Ended).code, len(driver.lines("gate.ran"))) == (0, 1)
