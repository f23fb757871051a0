"""Settings, and what starts when."""

import os
import resource
from itertools import accumulate

import pytest

from dagman.backend import Ended, Refused, Started
from dagman.common.problems import InvalidInput
from dagman.job import Resources


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cpu": 2}, 'Did you mean "cpus"'),
        ({"cpus": 0}, "1 or more"),
        ({"cpus": True}, "1 or more"),
        ({"memory": "lots"}, '"16G"'),
        ({"gpus": -1}, "a count"),
        ({"scratch": "here"}, "full path"),
        ({"kill_grace": float("nan")}, "seconds"),
        ({"enforce_memory": "yes"}, "true or false"),
        ({"attributes": {"a b": 1}}, "a table"),
    ],
)
def test_bad_settings_are_explained(pool, settings, words):
    with pytest.raises(InvalidInput, match=words):
        pool(**settings)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": Resources(cpus=3)}, "request_cpus"),
        ({"resources": Resources(memory_mib=2049)}, "2,048"),
        ({"attributes": {"Requirements": 'Site == "moon"'}}, "moon"),
        ({"universe": "grid"}, "grid universe"),
    ],
)
def test_what_can_never_run_is_refused_and_checked(pool, fields, words):
    driver = pool(memory="2G", attributes={"Site": "lab"})
    assert isinstance(driver.run(), Ended)
    refused = driver.run(**fields)
    assert isinstance(refused, Refused)
    assert words in refused.reason
    assert [problem.message for problem in driver.backend.check(driver.launch(**fields).job)] == [
        refused.reason
    ]


def test_launches_start_in_their_order(pool):
    driver = pool(cpus=1)
    launches = [driver.launch(f"echo {number} >>ran") for number in range(5)]
    for launch, place in zip(launches, (3, 1, 4, 0, 2), strict=True):
        launch.order = (place, 0)
    driver.submit(*launches)
    driver.last(launches[2])
    assert driver.lines("ran") == ["3", "1", "4", "0", "2"]


@pytest.mark.parametrize(("resources", "at_once"), [(Resources(), 4), (Resources(memory_mib=400), 2)])
def test_a_hundred_jobs_queue_within_cores_and_memory(pool, resources, at_once):
    driver = pool(cpus=4, memory=1024)
    launches = [
        driver.launch(executable="/bin/sleep", arguments=["0.005"], resources=resources) for _ in range(100)
    ]
    too_large = driver.launch(resources=Resources(cpus=5))
    driver.submit(*launches, too_large)
    changes = [(driver.last(launch).time, -1) for launch in launches]
    changes += [(driver.wait_for(launch, Started).time, 1) for launch in launches]
    assert max(accumulate(change for _, change in sorted(changes))) == at_once
    assert driver.wait_for(too_large, Refused).time < driver.last(launches[-1]).time


def test_a_low_limit_on_open_files_does_not_bound_the_pool(pool):
    driver = pool(cpus=100)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        launches = [driver.launch(executable="/bin/sleep", arguments=["600"]) for _ in range(100)]
        driver.submit(*launches)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len({driver.wait_for(launch, Started).backend_id for launch in launches}) == 100


def test_scripts_and_local_jobs_take_no_cpu(pool):
    driver = pool(cpus=1)
    busy = driver.launch(driver.gate("gate"))
    driver.submit(busy)
    driver.wait_for(busy, Started)
    assert [driver.run(universe=universe).code for universe in ("script", "local", "scheduler")] == [0, 0, 0]


def test_a_deep_queue_does_not_keep_back_reports(pool):
    driver = pool(cpus=1)
    first, *rest = [driver.launch(), *(driver.launch(driver.gate("gate")) for _ in range(40))]
    driver.submit(first, *rest)
    assert driver.last(first).code == 0
    driver.backend.withdraw([launch.tag for launch in rest])
    assert {driver.last(launch).how for launch in rest[1:]} == {"unsent"}


def test_more_jobs_than_the_socket_holds(driver):
    launches = [driver.launch(executable="/bin/echo", arguments=["x" * 10_000]) for _ in range(150)]
    driver.submit(*launches)
    assert {driver.last(launch).code for launch in launches} == {0}


def test_a_long_path_is_no_obstacle(pool, tmp_path):
    folder = tmp_path / ("é long name " * 15)
    folder.mkdir()
    assert pool(folder).run().code == 0


def test_a_scratch_setting_that_cannot_be_used_says_so(pool):
    assert "Set `scratch`" in pool(scratch="/dev/null/scratch").run().reason
