"""Which host a job goes to."""

import math

import pytest

from dagman._backends.pools import health, host
from dagman._backends.pools.health import Health
from dagman._backends.worker.system import machine
from dagman.backend import Ended, Launch, Refused, Started
from dagman.job import Container, Job, Resources, Transfer

TWO = {
    "node1": {"cpus": 1, "memory": "1G", "attributes": {"Room": "attic", "Speed": 1}},
    "node2": {"cpus": 2, "memory": "4G", "attributes": {"Room": "cellar", "Speed": 3}},
}
ON_NODE1 = """grep -q '^Machine = "node1"' "$_CONDOR_MACHINE_AD" """


def host_of(driver, launch):
    driver.submit(launch)
    driver.last(launch)
    return driver.wait_for(launch, Started).host


def meet_all(driver):
    """So that no test depends on which host answers first."""
    for name in driver.settings["hosts"]:
        assert driver.run(attributes={"Requirements": f'Machine == "{name}"'}).code == 0
    return driver


def test_requirements_requests_and_rank_choose_the_host(drive, server):
    driver = meet_all(drive(server, TWO))
    wishes = [
        ({"attributes": {"Requirements": 'TARGET.Room == "attic"'}}, "node1"),
        ({"attributes": {"Requirements": 'Room == "cellar" && OpSys != "WINDOWS"'}}, "node2"),
        ({"attributes": {"Rank": "Speed"}}, "node2"),
        ({"attributes": {"Rank": "-Speed"}}, "node1"),
        ({"attributes": {"Rank": "-Speed"}, "resources": Resources(memory_mib=2000)}, "node2"),
    ]
    assert [host_of(driver, driver.launch(**fields)) for fields, _ in wishes] == [name for _, name in wishes]


def test_a_job_takes_its_second_choice_when_the_first_is_full(drive, server):
    driver = meet_all(drive(server, TWO))
    launches = [driver.launch(driver.gate("gate"), attributes={"Rank": "-Speed"}) for _ in range(3)]
    driver.submit(*launches)
    assert [driver.wait_for(launch, Started).host for launch in launches] == ["node1", "node2", "node2"]


@pytest.mark.parametrize("shared", [True, False])
def test_match_macros_take_the_chosen_hosts_values(drive, server, shared):
    driver = drive(server, {"node2": TWO["node2"]}, shared_filesystem=shared)
    output = str(driver.folder / "$$(Room).out")
    driver.run('echo "$1"', arguments=["$$(Machine)"], output=output, needs_match=True)
    assert driver.lines("cellar.out") == ["node2"]


def test_a_job_that_matches_nowhere_names_the_clause_for_each_host(drive, server):
    driver = drive(server, TWO)
    launch = driver.launch(attributes={"Requirements": 'Speed > 2 && Room == "attic"'})
    driver.submit(launch)
    refused = driver.last(launch)
    assert isinstance(refused, Refused)
    assert "node1: Speed > 2 is false, where Speed is 1" in refused.reason
    assert 'node2: Room == "attic" is false, where Room is "cellar"' in refused.reason
    assert refused.reason.count("Change the requirements") == 1
    assert [problem.message for problem in driver.backend.check(launch.job)] == [refused.reason]


def test_cpus_memory_and_gpus_are_found_out_and_each_job_sees_its_own(drive, new_server):
    server = new_server()
    server.add_program("nvidia-smi", "echo GPU-a; echo GPU-b")
    driver = drive(server, cpus=None)
    driver.run("cat $_CONDOR_MACHINE_AD >ad")
    totals = {f"TotalCpus = {machine.usable_cpus()}", f"TotalMemory = {machine.usable_memory_mib()}"}
    assert {*totals, "TotalGPUs = 2"} <= set(driver.lines("ad"))
    driver.settings["cpus"] = 4
    driver.restart()
    script = f'echo "<$CUDA_VISIBLE_DEVICES>" >>cards; {driver.gate("gate")}'
    launches = [driver.launch(script, resources=Resources(gpus=gpus)) for gpus in (1, 1, 1, 0)]
    driver.submit(*launches)
    driver.until(lambda: len(driver.lines("cards")) == 3)
    assert sorted(driver.lines("cards")) == ["<>", "<GPU-a>", "<GPU-b>"]
    driver.open_gate("gate")
    assert [driver.last(launch).code for launch in launches] == [0] * 4
    assert "node has only 2" in driver.run(resources=Resources(gpus=3)).reason


def test_a_container_job_goes_where_there_is_a_runtime(drive, server, new_server, tmp_path):
    equipped = new_server()
    equipped.add_program("apptainer", 'for last; do :; done; exec "$last"')
    (tmp_path / "image.sif").touch()
    container = Container(str(tmp_path / "image.sif"))
    bare = drive(server)
    (problem,) = bare.backend.check(bare.launch(container=container).job)
    assert "on node, the image" in problem.message and "needs Apptainer" in problem.message
    assert not problem.warning
    assert bare.run(container=container).reason == problem.message
    (tmp_path / "config").write_text(server.client_settings("bare") + equipped.client_settings("equipped"))
    driver = drive(server, {"bare": {}, "equipped": {}}, config_file=str(tmp_path / "config"))
    launch = driver.launch(container=container)
    assert (host_of(driver, launch), driver.last(launch).code) == ("equipped", 0)


def test_a_job_that_forbids_transfer_needs_a_shared_folder(drive, server):
    fields = {"commands": {"should_transfer_files": "no"}, "transfer": Transfer()}
    assert "shares no folder" in drive(server, shared_filesystem=False).run(**fields).reason
    driver = drive(server, {"node1": {"shared_filesystem": False}, "node2": {}})
    assert host_of(driver, driver.launch(**fields)) == "node2"


def test_a_retry_goes_elsewhere_whatever_its_rank(drive, server):
    driver = meet_all(drive(server, TWO))
    first, again = (driver.launch("exit 1", attributes={"Rank": "Speed"}) for _ in range(2))
    again.node = first.node
    assert [host_of(driver, first), host_of(driver, again)] == ["node2", "node1"]


def test_a_host_that_fails_every_job_is_set_aside_and_named(drive, server):
    driver = meet_all(drive(server, TWO))
    script, keen = f"if {ON_NODE1}; then echo no licence >&2; exit 1; fi", {"Rank": "-Speed"}
    hosts = [host_of(driver, driver.launch(script, attributes=keen)) for _ in range(8)]
    assert hosts == ["node1"] * 5 + ["node2"] * 3
    (notice,) = driver.notices
    assert notice.startswith("node1 is set aside: 5 jobs in a row failed") and "exit 1, no licence" in notice
    assert host_of(driver, driver.launch(attributes={"Requirements": "Speed == 1"})) == "node1"
    driver.until(lambda: driver.notices[1:])
    assert "node1" in driver.notices[1] and "in use again" in driver.notices[1]


def test_jobs_that_fail_everywhere_stop_no_host(drive, server):
    driver = meet_all(drive(server, TWO))
    launches = [driver.launch("exit 1") for _ in range(20)]
    driver.submit(*launches)
    assert [driver.last(launch).code for launch in launches] == [1] * 20


def test_a_host_that_is_set_aside_gets_single_trials_ever_more_rarely():
    launch, rest, sick = Launch("", Job("", (), ""), "new"), health.FIRST_PAUSE_SECONDS, Health()
    for number in range(health.FAILURES_TO_SET_ASIDE):
        sick.failed(Launch("", launch.job, str(number)), "exit 1", 0)
    assert sick.doubt(launch, True, rest - 1) and sick.doubt(launch, False, rest)
    assert not sick.doubt(launch, True, rest)
    sick.failed(Launch("", launch.job, "trial"), "exit 1", rest)
    assert sick.trial_at == 3 * rest
    sick.succeeded()
    assert (sick.is_failing, sick.trial_at) == (False, math.inf)


def test_small_jobs_do_not_keep_a_large_one_out(drive, server, monkeypatch):
    monkeypatch.setattr(host, "SHORT_SECONDS", 0)  # so that the choice is made here, and not by the pool
    driver = drive(server)
    first = driver.launch(driver.gate("gate"))
    large, small = (
        driver.launch("echo large >>ran", resources=Resources(2)),
        driver.launch("echo small >>ran"),
    )
    driver.submit(first, large, small)
    driver.wait_for(first, Started)
    driver.open_gate("gate")
    driver.last(small)
    assert driver.lines("ran") == ["large", "small"]


def test_launches_sent_in_advance_are_taken_back_when_jobs_turn_long(drive, server, monkeypatch):
    monkeypatch.setattr(host, "SHORT_SECONDS", 600)
    monkeypatch.setattr(host, "STALE_SECONDS", 0)
    driver = meet_all(drive(server, {"node1": {"cpus": 1}, "node2": {"cpus": 1}}))
    here = {"Requirements": 'Machine == "node1"'}
    long = driver.launch(driver.gate("gate"), attributes=here)
    driver.submit(long)
    driver.wait_for(long, Started)
    assert driver.run(attributes=here).how == "unsent"
    driver.open_gate("gate")
    assert isinstance(driver.last(long), Ended)


def test_a_service_keeps_no_job_out(drive, server):
    driver = drive(server, cpus=1)
    service = driver.launch(driver.gate("gate"))
    service.is_service = True
    driver.submit(service)
    driver.wait_for(service, Started)
    assert driver.run().code == 0
    driver.open_gate("gate")
    assert driver.last(service).code == 0
