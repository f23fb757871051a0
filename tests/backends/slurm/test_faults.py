"""On the test bed, with faults put between the backend and Slurm's commands or the file system."""

import errno
from dataclasses import replace

import pytest

from dagman._backends.batch.spool import Spool
from dagman.backend import Ended, HoldCode, Interrupted, Refused, Started, Stopped
from dagman.common.problems import InvalidInput
from dagman.job import Resources
from tests.backends.slurm.clusters import failing, told

HELD = {"slurm_options": "--hold"}
POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
TIMED_OUT = "Batch job submission failed: Socket timed out on send/recv operation"


def counting(driver, count=1, **fields):
    return [driver.launch(f"echo {n} >>{driver.path('ran')}", **fields) for n in range(count)]


def each_ran_once(driver, launches):
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * len(launches)
    assert sorted(map(int, driver.lines("ran"))) == list(range(len(launches)))


def wait_for_queries(driver, calls):
    """Until one has been asked and answered, which the start of the next shows."""
    asked = len(calls.of("squeue"))
    driver.until(lambda: len(calls.of("squeue")) > asked + 1)


def test_a_job_accepted_despite_a_timeout_is_found_and_not_sent_again(driver, calls):
    calls.spoil("sbatch", f'"$real" "$@" >/dev/null; {failing(TIMED_OUT)}', once=True)
    launches = counting(driver, 2)
    driver.submit(*launches)
    each_ran_once(driver, launches)
    assert len(calls.of("sbatch")) == 1


def test_a_job_that_arrives_after_it_was_sent_again_does_not_run(driver, calls, cluster):
    calls.spoil("sbatch", failing(TIMED_OUT), once=True)
    launch = driver.launch(driver.gate("gate") + "; exit 3")
    driver.submit(launch)
    driver.wait_for(launch, Started)
    late = cluster.call("sbatch", *calls.of("sbatch")[0])
    driver.until(lambda: cluster.has_state(late, "FAILED"))
    wait_for_queries(driver, calls)
    driver.open_gate("gate")
    assert driver.last(launch).code == 3
    assert len(driver.lines("gate.ran")) == 1


def test_a_job_that_arrives_while_a_limit_holds_back_its_second_sending_is_followed(driver, calls, cluster):
    calls.spoil("sbatch", failing("AssocMaxSubmitJobLimit", POLICY))
    launch = driver.launch("exit 3")
    driver.submit(launch)
    told(driver, launch, "AssocMaxSubmitJobLimit")
    cluster.call("sbatch", *calls.of("sbatch")[0])
    assert driver.last(launch).code == 3


def test_an_sbatch_that_outlives_its_manager_runs_nothing(driver, calls, cluster, monkeypatch):
    monkeypatch.setattr("dagman._backends.batch.jobs._CLOSING_SECONDS", 0)
    calls.spoil("sbatch", 'cp "${@: -1}" copy; mv copy script; exec sleep 600', once=True)
    (launch,) = counting(driver)
    driver.submit(launch)
    driver.until((calls.folder / "script").exists)
    driver.restart(launch)
    assert driver.last(launch).how == "unsent"
    late = cluster.call("sbatch", *calls.of("sbatch")[0][:-1], calls.folder / "script")
    driver.until(lambda: cluster.has_state(late, "FAILED"), listening=False)
    assert driver.lines("ran") == []


def test_a_job_is_adopted_though_its_id_was_never_heard_and_its_name_has_changed(
    driver, calls, cluster, monkeypatch
):
    monkeypatch.setattr("dagman._backends.batch.jobs._CLOSING_SECONDS", 0)
    calls.spoil("sbatch", '"$real" "$@" >draft.id; mv draft.id id; exec sleep 600', once=True)
    launches = counting(driver, 2, commands=HELD)
    driver.submit(*launches)
    driver.until((calls.folder / "id").exists)
    job_id = (calls.folder / "id").read_text().strip()
    cluster.call("scontrol", "update", f"job={job_id}", "JobName=other")
    driver.restart(*launches)
    assert told(driver, launches[1], "JobHeld").backend_id == f"{job_id}_1"
    cluster.call("scontrol", "release", job_id)
    each_ran_once(driver, launches)


def test_a_submit_limit_is_a_wait_and_arrays_shrink_to_fit(driver, calls):
    refusal = failing("QOSMaxSubmitJobPerUserLimit", POLICY)
    calls.spoil("sbatch", refusal)
    launches = counting(driver, 5)
    driver.submit(*launches)
    for launch in launches:
        told(driver, launch, "QOSMaxSubmitJobPerUserLimit")
    calls.spoil(
        "sbatch",
        f'[[ "$*" =~ --array=([0-9])-([0-9]) ]]; ((BASH_REMATCH[2] - BASH_REMATCH[1] < 2)) || {{ {refusal}; }}',
    )
    each_ran_once(driver, launches)


def test_a_request_that_policy_never_allows_is_refused_at_once(driver, calls):
    calls.spoil("sbatch", failing("QOSMaxWallDurationPerJobLimit", POLICY))
    refused = driver.run()
    assert isinstance(refused, Refused)
    assert "QOSMaxWallDurationPerJobLimit" in refused.reason
    assert len(calls.of("sbatch")) == 1


def test_slurms_own_refusals_are_passed_on(driver):
    asked = {
        "Invalid partition name": {"commands": {"slurm_partition": "nowhere"}},
        "configuration is not available": {"resources": Resources(memory_mib=2**24)},
        "unrecognized option": {"commands": {"slurm_options": "--no-such-thing"}},
        "slurm_time in the submit file": {"commands": {"slurm_time": "0"}},
    }
    for words, fields in asked.items():
        refused = driver.run(**fields)
        assert isinstance(refused, Refused)
        assert words in refused.reason


def test_while_squeue_fails_jobs_are_unknown_and_results_still_arrive(driver, calls):
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    calls.spoil("squeue", "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 0")
    driver.restart(launch)
    told(driver, launch, "Slurm does not answer: slurm_load_jobs")
    calls.spoil("squeue", "exit 1")
    told(driver, launch, "Slurm does not answer: it gave no answer")
    wait_for_queries(driver, calls)
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


def test_an_unfamiliar_state_is_alive_and_shown(driver, calls):
    calls.spoil("squeue", '"$real" "$@" | sed "s/|RUNNING|/|UNHEARD_OF|/"; exit')
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    told(driver, launch, "unheard_of in Slurm")
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


def test_each_end_that_slurm_can_report_has_its_own_event(driver, calls):
    states = [
        "OUT_OF_MEMORY",
        "TIMEOUT",
        "DEADLINE",
        "PREEMPTED",
        "NODE_FAIL",
        "BOOT_FAIL",
        "CANCELLED",
        "FAILED",
    ]
    edits = [f"/_{n}|/s/|FAILED|/|{state}|/" for n, state in enumerate(states)]
    calls.spoil("squeue", f'"$real" "$@" | sed "{";".join(edits)}"; exit')
    launches = [driver.launch("kill -KILL $PPID") for _ in states]  # so that there is no result
    driver.submit(*launches)
    lasts = [driver.last(launch) for launch in launches]
    assert [getattr(last, "code", None) or getattr(last, "how", type(last)) for last in lasts] == [
        HoldCode.OUT_OF_RESOURCES, HoldCode.JOB_DURATION, HoldCode.JOB_DURATION,
        "evicted", "evicted", "evicted", Refused, "lost",
    ]  # fmt: skip
    assert len({last.reason.translate(dict.fromkeys(b"0123456789")) for last in lasts}) == len(states)


def test_another_job_with_the_same_id_is_not_taken_for_ours(driver, calls, cluster):
    calls.spoil("sbatch", 'echo "$("$real" "$@");test"; exit')
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    job_id = told(driver, launch, "JobHeld").backend_id
    calls.spoil("squeue", f"echo '{job_id}|{job_id}|RUNNING|1:00|n1|None|/home/me/other.sh'; exit")
    driver.restart(launch)
    assert driver.last(launch).how == "unsent"
    assert calls.of("scancel") == []
    cluster.call("scancel", job_id)


def test_jobs_are_not_given_up_from_another_cluster(driver, calls):
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    told(driver, launch, "JobHeld")
    calls.spoil("scontrol", '"$real" "$@" | sed "/^ClusterName/s/test/other/"; exit', once=True)
    driver.restart(launch)
    with pytest.raises(InvalidInput, match=r"on the cluster test, and you are .* on the cluster other"):
        driver.last(launch)
    driver.restart(launch)
    told(driver, launch, "JobHeld")


def test_every_command_goes_to_the_named_cluster(slurm, calls):
    for name in ("scontrol", "sbatch", "squeue", "scancel"):  # without a database, Slurm refuses the option
        calls.spoil(name, '[ "$1" = --clusters=big ] || exit 1; shift')
    driver = slurm(cluster="big")
    launch = driver.launch(commands=HELD)
    driver.submit(launch)
    told(driver, launch, "JobHeld")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert calls.of("scancel")[0][0] == "--clusters=big"


def test_a_failure_is_told_though_its_job_never_finishes_completing(driver, calls):
    calls.spoil("squeue", '"$real" "$@" | sed "s/|COMPLETED|/|COMPLETING|/"; exit')
    assert driver.run("exit 3").code == 3


def test_records_that_the_file_system_shows_late_are_waited_for(slurm, monkeypatch):
    driver = slurm(file_wait=600)
    launch = driver.launch("exit 3")
    with monkeypatch.context() as stale:
        stale.setattr(Spool, "record_names", lambda _, afresh: set())
        driver.submit(launch)
        told(driver, launch, "not yet visible")
    assert driver.wait_for(launch, Ended).code == 3


@pytest.mark.parametrize("reader", ["batch.spool.Spool.record_names", "worker.batch.single.read_reports"])
def test_no_job_is_given_up_while_its_records_cannot_be_read(slurm, calls, cluster, monkeypatch, reader):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    driver = slurm(file_wait=0.01)
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch, driver.launch(commands=HELD))  # which keeps the queries coming
    job_id = driver.wait_for(launch, Started).backend_id
    with monkeypatch.context() as patch:
        patch.setattr(f"dagman._backends.{reader}", stale)
        driver.open_gate("gate")
        driver.until(lambda: cluster.has_state(job_id, "COMPLETED"))
        wait_for_queries(driver, calls)
    assert driver.last(launch).code == 0


def test_a_job_is_followed_where_the_site_hides_its_script_from_slurm(slurm, calls):
    calls.spoil("sbatch", 'exec "$real" "${@:1:$#-1}" <"${@: -1}"')
    driver = slurm(file_wait=0.01)
    launch = driver.launch(driver.gate("gate"))
    driver.submit(launch)
    driver.wait_for(launch, Started)
    for _ in ("by the id from sbatch", "by its start record"):
        wait_for_queries(driver, calls)
        driver.restart(launch)
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


def test_a_full_disk_is_a_wait(driver, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    launches = counting(driver)
    with monkeypatch.context() as patch:
        patch.setattr("dagman._backends.worker.batch.spool_files._write", full)
        driver.submit(*launches)
        told(driver, launches[0], "No space left on device")
    each_ran_once(driver, launches)


def test_a_script_that_cannot_reach_the_worker_holds_the_job(slurm):
    stopped = slurm(python="/no/python3").run()
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.CANNOT_START)
    assert "/no/python3: No such file" in stopped.reason


def test_a_job_that_cannot_start_where_others_have_is_tried_a_few_times(slurm):
    driver = slurm(setup='[ "$SLURM_JOB_NAME" != node2 ] || { echo stale handle; exit 1; }')
    assert driver.run().code == 0
    job, lasts = driver.launch(), []
    for attempt in range(4):
        launch = replace(job, tag=f"2.0.{attempt}")
        driver.submit(launch)
        lasts.append(driver.last(launch))
    assert [getattr(last, "how", "held") for last in lasts] == ["unsent", "unsent", "unsent", "held"]
    assert all("stale handle" in last.reason for last in lasts)


def test_a_node_where_nothing_starts_is_named_and_avoided(slurm, calls):
    driver = slurm(setup='[ "$SLURM_JOB_NAME" != node2 ] || { echo stale handle; exit 1; }')
    assert driver.run().code == 0
    calls.spoil("squeue", '"$real" "$@" | sed -E "s/(FAILED[|][^|]*[|])[^|]*/\\1sick/"; exit')
    sent_back = driver.run()
    assert (type(sent_back), sent_back.how) == (Interrupted, "unsent")
    assert "on sick failed before the program could start: stale handle" in sent_back.reason
    driver.run()
    assert calls.options("--exclude") == [None, None, "sick"]
