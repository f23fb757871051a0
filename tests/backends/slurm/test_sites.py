"""Orders that fail, sites that refuse, and settings that change, on the test bed."""

import subprocess
import time
from pathlib import Path

import pytest

from dagman._backends.batch import settings, submitter
from dagman._backends.batch.launches import BatchLaunches
from dagman.backend import Ended, Refused, Started
from dagman.common.problems import InvalidInput
from dagman.job import Resources, Supervision
from tests.backends.slurm.clusters import QUICK, failing, told
from tests.run.project import Project
from tests.waiting import until

HELD = {"slurm_options": "--hold"}
TIMED_OUT = "echo 'scancel: error: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(settings, "_LEAST_RETRY_SECONDS", 1)
    monkeypatch.setattr(settings, "_SHORT_RETRY_POLLS", 1)
    monkeypatch.setattr("dagman._backends.batch.watcher._UNKNOWN_CLUSTER_SECONDS", 0)


def reconfigure(driver, **settings):
    driver.backend.reconfigure(driver.context._replace(settings={**QUICK, **settings}))


@pytest.mark.parametrize(("order", "how"), [("cancel", "cancelled"), ("withdraw", "unsent")])
def test_a_failed_scancel_is_named_and_tried_again_by_the_next_manager_too(
    driver, calls, cluster, order, how
):
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    job_id = told(driver, launch, "JobHeld").backend_id
    calls.spoil("scancel", TIMED_OUT)
    getattr(driver.backend, order)([launch.tag])
    assert told(driver, launch, "scancel failed, and is tried again: Socket timed out").backend_id == job_id
    driver.until(lambda: len(calls.of("scancel")) > 1)
    driver.restart(launch)
    told(driver, launch, "scancel failed")
    calls.mend("scancel")
    assert driver.last(launch).how == how
    assert cluster.field(job_id, "T") == "CANCELLED"


def test_an_scancel_that_does_nothing_is_not_believed(driver, calls, cluster, monkeypatch):
    monkeypatch.setattr("dagman._backends.batch.canceller._PAUSE_AFTER_SUCCESS_SECONDS", 2)
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    job_id = told(driver, launch, "JobHeld").backend_id
    calls.spoil("scancel", "exit 0", once=True)
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert cluster.field(job_id, "T") == "CANCELLED"


def test_a_running_job_is_ended_while_slurm_is_down_and_not_called_cancelled_before(driver, calls):
    launch = driver.launch(
        f"sleep 600 & trap '{driver.gate('gate')}; exit' TERM; echo >>{driver.path('ran')}; wait",
        supervision=Supervision(kill_grace_seconds=600),
    )
    driver.submit(launch)
    driver.until(lambda: driver.lines("ran"))
    driver.wait_for(launch, Started)
    for command in ("scancel", "squeue"):
        calls.spoil(command, TIMED_OUT)
    driver.backend.cancel([launch.tag])
    told(driver, launch, "not yet seen gone: scancel failed")
    driver.until(lambda: len(calls.of("scancel")) > 1)
    assert {type(event).__name__ for event in driver.seen[launch.tag]} == {"Started", "Waiting"}
    driver.open_gate("gate")
    assert driver.last(launch).how == "cancelled"


def test_a_queued_job_that_slurm_does_not_cancel_is_named_and_never_runs(
    impatient, driver, calls, cluster, monkeypatch
):
    notices = []
    monkeypatch.setattr(BatchLaunches, "notice", lambda _, text: notices.append(text))
    launch = driver.launch(f"echo >>{driver.path('ran')}", commands=HELD)
    driver.submit(launch)
    job_id = told(driver, launch, "JobHeld").backend_id
    calls.spoil("scancel", TIMED_OUT)
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert any(f'"scancel {job_id}"' in text for text in notices)
    cluster.call("scontrol", "release", job_id)
    driver.until(lambda: cluster.has_state(job_id, "FAILED"))
    assert not driver.lines("ran")


@pytest.mark.parametrize(
    ("option", "words", "setting"),
    [("--array", "Job arrays are not allowed", "arrays"), ("--mem", "Do not give --mem here", "send_memory")],
)
def test_a_refusal_names_the_setting_and_the_setting_works(driver, calls, option, words, setting):
    calls.spoil("sbatch", f'[[ "$*" != *{option}=* ]] || {{ echo Welcome; echo {words}; exit 1; }}')
    for is_set in (False, True):
        launches = [driver.launch(resources=Resources(1, 200)) for _ in range(3)]
        driver.submit(*launches)
        lasts = [driver.wait_for(launch, Ended if is_set else Refused) for launch in launches]
        assert is_set or all(words in last.reason and f"{setting} = false" in last.reason for last in lasts)
        reconfigure(driver, **{setting: False})


def test_a_limit_in_a_filters_own_words_means_smaller_arrays(driver, calls):
    calls.spoil("sbatch", '[[ "$*" != *--array=0-3* ]] || { echo Sorry, not so many; exit 1; }')
    launches = [driver.launch() for _ in range(4)]
    driver.submit(*launches)
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * 4
    assert calls.options("--array") == ["0-3", "0-1", "2-3"]


@pytest.mark.parametrize(
    ("command", "fault", "words"),
    [
        ("sbatch", "exit 1", "it gave no answer"),
        ("sbatch", "echo Your project has ended; exit 0", "Your project has ended"),
        ("sbatch", failing("Batch job submission failed: Protocol authentication error"), "authentication"),
        ("sbatch", failing("AssocMaxSubmitJobLimit"), "AssocMaxSubmitJobLimit"),
        ("scontrol", failing("Could not establish a configuration source"), "configuration source"),
    ],
)
def test_an_error_that_does_not_pass_fails_the_launch(impatient, driver, calls, command, fault, words):
    calls.spoil("squeue", "exit 0")  # the user has no jobs
    calls.spoil(command, fault)
    began = time.monotonic()
    refused = driver.run()
    assert (type(refused), words in refused.reason) == (Refused, True)
    assert 1 < len(calls.of(command)) <= 2 + (time.monotonic() - began) / QUICK["poll_interval"]


@pytest.mark.parametrize("words", ["The licence check timed out", "AssocGrpSubmitJobsLimit"])
def test_an_error_that_should_pass_and_does_not_fails_the_launch_in_the_end(
    driver, calls, monkeypatch, words
):
    monkeypatch.setattr(settings, "_LONG_RETRY_SECONDS", 1)
    monkeypatch.setattr(submitter, "_CLOSED_SECONDS", 1)
    calls.spoil("squeue", "exit 0")
    calls.spoil("sbatch", failing(words))
    refused = driver.run()
    assert (type(refused), words in refused.reason) == (Refused, True)


@pytest.mark.parametrize(
    "words", ["Unable to contact slurm controller", "MaxJobCount limit reached", "MaxSubmitJob"]
)
def test_an_error_that_will_pass_is_waited_out(impatient, driver, calls, words):
    driver.submit(driver.launch(commands=HELD))
    driver.until(lambda: calls.of("squeue"))
    calls.spoil("sbatch", failing(words))
    launch = driver.launch()
    driver.submit(launch)
    driver.until(lambda: len(calls.of("sbatch")) > 5)
    calls.mend("sbatch")
    assert driver.wait_for(launch, Ended).code == 0


def test_a_job_that_breaks_a_limit_for_each_user_alone_fails(impatient, driver, calls):
    only_ours = f"grep -F {driver.context.run_id}"
    calls.spoil("squeue", f'"$real" "$@" | {only_ours} | sed -E "s/JobHeld\\w+/QOSMaxCpuPerUserLimit/"; exit')
    assert "more than you may use at once" in driver.run(commands=HELD).reason


def test_a_wrong_cluster_fails_the_launch_and_can_be_mended(impatient, slurm):
    driver = slurm(cluster="nowhere")
    assert "Check cluster in [backend]" in driver.run().reason
    reconfigure(driver)
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    told(driver, launch, "JobHeld")
    with pytest.raises(InvalidInput, match="cannot change while"):
        reconfigure(driver, cluster="other")


def test_new_settings_reach_the_next_launch_and_bad_ones_do_not(slurm, calls):
    driver = slurm(time=1, python="/no/python3")
    assert "check also python" in driver.run().reason
    reconfigure(driver, time=10)
    with pytest.raises(InvalidInput):
        reconfigure(driver, time="soon")
    assert driver.run().code == 0
    assert calls.options("--time") == ["1", "10"]


def test_a_batch_is_on_disk_before_sbatch_sees_it(driver, calls, monkeypatch):
    synced = []

    def sync(folders, **_):
        assert not calls.of("sbatch")
        synced.extend(path.suffix for folder in folders for path in Path(folder).rglob("*"))

    monkeypatch.setattr("dagman._backends.worker.system.disks.sync", sync)
    assert driver.run().code == 0
    assert {".py", ".task", ".sh", ".part"} <= set(synced)
    assert ".json" not in synced


def test_status_says_why_a_job_waits_and_that_stop_could_not_cancel_it(calls, tmp_path):
    def await_status(words):
        until(lambda: project.journal.exists() and words in project.journal.read_text())
        until(lambda: words in " ".join(project.run("status").split()))

    project = Project(tmp_path)
    project.write("d.dag", "JOB late {\nexecutable = /bin/true\nslurm_options = --begin=now+1day\n}\n")
    project.write("dagman.toml", "[slurm]\npoll_interval = 0.5\n")
    manager = project.start("--backend", "slurm")
    try:
        await_status("pending in Slurm (BeginTime)")
        calls.spoil("scancel", TIMED_OUT)
        stop = subprocess.Popen(["dag", "stop"], cwd=tmp_path)
        await_status("scancel failed")
        calls.mend("scancel")
        assert (stop.wait(), manager.wait()) == (0, 1)
    finally:
        calls.mend("scancel")
        manager.terminate()
        manager.wait()


@pytest.mark.parametrize("stream", [1, 2])
def test_an_squeue_that_fails_with_exit_0_loses_no_job(driver, calls, stream):
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    calls.spoil("squeue", f"echo 'squeue: error: Unable to contact slurm controller' >&{stream}; exit 0")
    told(driver, launch, "Slurm does not answer")
    driver.open_gate("gate")
    assert driver.wait_for(launch, Ended).code == 0


def test_a_job_that_another_cluster_of_a_federation_runs_is_not_lost(driver, calls):
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    # The joint list leaves out a cluster that does not answer, and says nothing of that.
    calls.spoil("squeue", '[[ "$*" = *--local* ]] && "$real" "$@" | sed "s/|RUNNING|/|REVOKED|/"; exit 0')
    asked = len(calls.of("squeue"))
    driver.until(lambda: len(calls.of("squeue")) > asked + 2)
    assert not any("is over in Slurm" in getattr(event, "reason", "") for event in driver.seen[launch.tag])
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


def test_a_job_that_was_given_up_as_lost_ends_itself(driver, calls, cluster):
    launch = driver.launch("sleep 600")
    driver.submit(launch)
    job_id = driver.wait_for(launch, Started).backend_id
    calls.spoil("squeue", "exit 0")
    assert driver.last(launch).how == "lost"
    calls.mend("squeue")
    assert driver.run().code == 0
    driver.until(lambda: cluster.has_state(job_id, "COMPLETED"))
