"""Real pools that share a machine, which their settings make exactly as large as each test needs."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from dagman._backends.local import LocalBackend
from dagman._backends.worker.account.entry import clock
from dagman._backends.worker.account.folder import AccountFolder, EntryFiles, find_place
from dagman._backends.worker.account.overview import overview
from dagman._backends.worker.account.presence import own_bounds
from dagman._backends.worker.system import machine, processes
from dagman.backend import Started, Waiting
from dagman.job import Resources
from dagman.testing import Driver
from tests.backends.account.entries import member, want
from tests.backends.local.pools import records_of
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stopped processes are told from /proc")
ALL = machine.usable_cpus()


@pytest.fixture
def run(tmp_path):
    """Makes the driver of a run's local pool."""
    drivers = []

    def make(name, **settings):
        folder = tmp_path / f"{name}.run"
        folder.mkdir()
        drivers.append(Driver(lambda context: LocalBackend(context._replace(settings=settings)), folder))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.finish()


def gated(driver, gate, cpus=ALL, gpus=0):
    launch = driver.launch(
        f'echo "$CUDA_VISIBLE_DEVICES" >{gate}.cards; {driver.gate(gate)}',
        resources=Resources(cpus, gpus=gpus),
    )
    driver.submit(launch)
    return launch


def running(driver, gate, cpus=ALL, gpus=0):
    launch = gated(driver, gate, cpus, gpus)
    driver.until(lambda: driver.lines(f"{gate}.ran"))
    return launch


def await_reason(driver, launch, words):
    def is_told():
        events = driver.seen.get(launch.tag, [])
        assert not any(isinstance(event, Started) for event in events)
        return any(isinstance(event, Waiting) and words in event.reason for event in events)

    driver.until(is_told)


def test_a_second_run_waits_until_jobs_of_the_first_end_and_is_told_for_whom(run):
    large, small, apart = run("large"), run("small"), run("apart", share=False)
    running(large, "first")
    second, launch = gated(large, "second"), gated(small, "only")
    await_reason(small, launch, f"other runs have the room: {large.folder.parent}/large of ")
    assert small.run("true", universe="script").code == 0
    assert apart.run("true", resources=Resources(ALL)).code == 0

    for driver, gate in ((large, "second"), (small, "only"), (large, "first")):
        driver.open_gate(gate)
    assert small.last(launch).code == large.last(second).code == 0


def test_a_card_goes_to_one_job_whatever_each_run_calls_it(run, tmp_path, monkeypatch):
    uuids = [f"GPU-{letter * 36}" for letter in "ab"]
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {uuids[0]}; echo {uuids[1]}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    by_number, by_uuid = run("number", gpus=[0], share=False), run("uuid", gpus=uuids, share=False)
    running(by_number, "a", 0, gpus=1)
    running(by_uuid, "b", 0, gpus=1)
    await_reason(by_uuid, gated(by_uuid, "c", 0, gpus=1), "number of ")
    by_number.open_gate("a")
    by_uuid.until(lambda: by_uuid.lines("c.ran"))
    assert by_number.lines("a.cards") + by_uuid.lines("b.cards") + by_uuid.lines("c.cards") == [
        "0",
        *uuids[::-1],
    ]


@pytest.mark.parametrize(("number", "word"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "stopped")])
def test_a_pool_that_is_killed_or_stopped_counts_just_for_the_jobs_that_live_on(run, number, word):
    size = ALL + 1
    first, second = run("first", cpus=size), run("second", cpus=size)
    running(first, "orphan", 1)
    until(lambda: [each["cpus"] for each in overview()["runs"]] == [1])
    pool = records_of(first).pid
    os.kill(pool, number)
    try:
        assert second.run("true", resources=Resources(size - 1)).code == 0
        wide = gated(second, "wide", size)
        await_reason(second, wide, f"its pool is {word}")
        first.open_gate("orphan")
        second.wait_for(wide, Started)
    finally:
        processes.send(pool, signal.SIGCONT)
    if word == "stopped":
        await_reason(first, gated(first, "after", 1), "second of ")


def test_the_account_is_made_again_when_a_cleaner_has_removed_it(run):
    first, second = run("first"), run("second")
    running(first, "gate")
    until(lambda: overview()["runs"])
    shutil.rmtree(os.environ["DAGMAN_ACCOUNT"], ignore_errors=True)
    until(lambda: [each["cpus"] for each in overview()["runs"]] == [ALL])
    await_reason(second, gated(second, "gate", 1), "first of ")


def test_a_run_goes_on_without_an_account(run, monkeypatch):
    monkeypatch.setenv("DAGMAN_ACCOUNT", f"{os.devnull}/account")
    assert run("alone").run("true").code == 0
    assert overview()["account"] is None


def test_a_pool_that_never_takes_the_room_kept_for_it_is_passed_over(run):
    files = EntryFiles(AccountFolder(find_place()), "dagman-liar")
    entry = member("liar", wants=[want(ALL)._replace(since=0.0)], bounds=own_bounds()).entry
    driver = run("honest")
    files.write(entry, clock())
    gated(driver, "gate", 1)
    driver.until(lambda: files.write(entry, clock()) or driver.lines("gate.ran"))
    files.close(keep_entry=False)


def test_a_labs_folder_keeps_a_users_past_use_and_tells_nothing_of_the_jobs(run, tmp_path):
    lab = Path(os.environ["DAGMAN_ACCOUNT"])
    lab.mkdir()
    lab.chmod(0o1777)

    def filed():
        return AccountFolder(find_place()).read()

    first = run("first")
    launch = running(first, "hunter2")
    (entry,) = until(lambda: [each.entry for each in filed() if each.entry.jobs])
    assert not any(text in repr(entry) for text in ("hunter2", "/", ".sh"))
    first.open_gate("hunter2")
    first.last(launch)
    first.restart()
    running(run("second"), "gate")
    until(lambda: [bool(each.entry.past.earlier_seconds) for each in filed()] == [True])
