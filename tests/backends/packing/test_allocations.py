"""How allocations come and go, and what their end means for their jobs."""

import os
import signal
import sys
from pathlib import Path

import pytest

from dagman._backends.batch.packing import group, packing
from dagman.backend import Ended, HoldCode, Interrupted, Started, Stopped
from dagman.job import Resources, Supervision
from tests.backends.batch.test_toy_dialect import ToyBackend
from tests.backends.local.test_containers import apart_from_memory_kills
from tests.backends.local.test_verdicts import confine  # noqa: F401
from tests.backends.short_contract import ShortContract
from tests.waiting import until


class TestPackedOnTheToySystem(ShortContract):
    @pytest.fixture
    def make_backend(self, toy_system):
        return lambda context: ToyBackend(context._replace(settings={"poll_interval": 0.5, "pack": "always"}))


def gated(driver, count, gate="gate", **fields):
    launches = [driver.launch(driver.gate(gate), **fields) for _ in range(count)]
    driver.submit(*launches)
    return launches


def test_many_jobs_share_two_files_and_nothing_is_left(toy, toy_jobs):
    driver = toy(pack_allocations=1)
    first = driver.launch(f'echo "$1" >>{driver.path("ran")}', arguments=["0"])
    launches = [first, *(driver.like(first, arguments=[str(number)]) for number in range(1, 100))]
    driver.submit(*launches)
    assert {driver.last(launch).code for launch in launches} == {0}
    assert sorted(map(int, driver.lines("ran"))) == list(range(100))
    assert all(map(driver.is_packed, launches)) and [each.cpus for each in driver.allocations.values()] == [8]
    (pool,) = until(toy_jobs)
    assert not any(path.is_socket() for path in Path(f"/proc/{pool}/fd").iterdir())
    files = list(Path(driver.context.folder).glob("*/allocations/*"))
    assert sorted((path.suffix, path.stat().st_mode & 0o77) for path in files) == [
        (".orders", 0),
        (".reports", 0),
    ]
    driver.restart(meanwhile=driver.assert_nothing_is_kept)
    until(lambda: not toy_jobs())


def test_allocations_grow_with_the_work_up_to_their_bounds(toy):
    driver = toy(pack_cpus=2, pack_allocations=3)
    launches = gated(driver, 10)
    driver.until(lambda: len(driver.lines("gate.ran")) == 6)
    driver.open_gate("gate")
    assert {driver.last(launch).code for launch in launches} == {0}
    assert [each.cpus for each in driver.allocations.values()] == [2, 2, 2]


def test_an_allocation_is_as_large_as_its_jobs_and_serves_a_chain(toy, monkeypatch):
    monkeypatch.setattr(group, "_DRAIN_SECONDS", 0)  # as if its steps were far apart
    monkeypatch.setattr(packing, "TEND_SECONDS", 0.001)
    driver = toy()
    assert [driver.run(resources=Resources(3)).code for _ in range(5)] == [0] * 5
    assert [each.cpus for each in driver.allocations.values()] == [3]


def test_a_job_that_fits_no_open_allocation_gets_another_even_at_the_bound(toy):
    driver = toy(pack_allocations=1, pack_idle="1h")
    assert [driver.run(resources=Resources(cpus)).code for cpus in (1, 4)] == [0, 0]
    assert [(each.cpus, each.state) for each in driver.allocations.values()] == [(1, "over"), (4, "running")]


def test_an_idle_allocation_ends_without_a_manager_and_its_results_stay(toy, toy_jobs, clock):
    def let_it_end():
        driver.open_gate("gate")
        (reports,) = Path(driver.context.folder).glob("*/allocations/*.reports")
        until(lambda: '"ended"' in reports.read_text())
        clock.put_forward(600)
        until(lambda: not toy_jobs())

    driver = toy(pack_idle="9m", python=clock.python())
    (launch,) = gated(driver, 1)
    driver.wait_for(launch, Started)
    driver.restart(launch, meanwhile=let_it_end)
    assert driver.last(launch).code == 0
    driver.until(lambda: driver.in_state("over"))
    assert len(driver.lines("gate.ran")) == 1


def test_a_backlog_is_taken_back_when_its_jobs_turn_long(toy, monkeypatch):
    monkeypatch.setattr(group, "STALE_SECONDS", 0)
    monkeypatch.setattr("dagman._backends.batch.packing.allocation.Allocation.backlog_wanted", lambda *_: 5)
    driver = toy(pack_cpus=1, pack_allocations=2)
    long, behind = gated(driver, 2)
    assert driver.last(behind).how == "unsent"
    assert driver.run().code == 0
    driver.open_gate("gate")
    assert (driver.last(long).code, len(driver.lines("gate.ran"))) == (0, 1)


def test_a_job_that_outlasts_its_allocation_is_warned_and_then_runs_alone(toy, clock):
    driver = toy(pack_time="1h", kill_grace=600, python=clock.python())
    launch = driver.launch(f"trap 'echo saved >>{driver.path('log')}; exit 0' TERM; {driver.gate('gate')}")
    driver.submit(launch)
    driver.until(lambda: driver.lines("gate.ran"))
    clock.put_forward(3000)
    evicted = driver.last(launch)
    assert (evicted.how, driver.lines("log")) == ("evicted", ["saved"])
    assert "outlasted its allocation" in evicted.reason
    driver.open_gate("gate")
    driver.submit(again := driver.again(launch))
    assert driver.last(again).code == 0 and not driver.is_packed(again)


def test_a_job_with_a_long_grace_period_is_warned_earlier(toy):
    driver = toy(pack_time="1h")
    (launch,) = gated(driver, 1, supervision=Supervision(kill_grace_seconds=3569))
    assert "outlasted its allocation" in driver.last(launch).reason


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["ended", "killed"])
def test_the_end_of_an_allocation_is_an_eviction(toy, toy_jobs, number):
    driver = toy()
    launches = gated(driver, 2)
    driver.until(lambda: len(driver.lines("gate.ran")) == 2)
    os.kill(*until(toy_jobs), number)
    assert [driver.last(launch).how for launch in launches] == ["evicted"] * 2
    until(lambda: not any(os.path.exists(f"/proc/{pid}/cwd") for pid in driver.lines("gate.ran")))
    driver.open_gate("gate")
    driver.submit(again := driver.again(launches[0]))
    assert driver.last(again).code == 0 and driver.is_packed(again)


TERM_COMES_LATE = """
allocation_pool._PAUSE_SECONDS, allocation_pool._WARNED_SECONDS = 0, 600
def sleep(seconds, real=time.sleep):
    if seconds == allocation_pool._LATE_SIGNAL_SECONDS:
        os.kill(os.getpid(), signal.SIGTERM)
    real(seconds)
time.sleep = sleep
"""


def test_a_job_that_the_signal_reaches_before_its_pool_has_not_succeeded(toy, clock):
    """Slurm sends CONT to the pool, and TERM to the job. The pool's own TERM comes only while it waits for one."""
    driver = toy(python=clock.python(TERM_COMES_LATE))
    assert driver.run("trap 'exit 0' TERM; kill -CONT $PPID; kill -TERM $$").how == "evicted"


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@pytest.mark.parametrize("is_ended", [True, False], ids=["TERM follows", "only resumed"])
def test_no_job_ends_between_the_warning_and_the_signal_to_be_run_again(toy, toy_jobs, clock, is_ended):
    driver = toy(python=clock.python("allocation_pool._PAUSE_SECONDS = 600"))
    os.mkfifo(pipe := driver.folder / "pipe")
    launch = driver.launch(
        f"exec 3<>{pipe}; echo $$ >{driver.path('pid')}; read _ <&3; echo >{driver.path('end')}"
    )
    driver.submit(launch)
    driver.wait_for(launch, Started)
    driver.until(lambda: driver.lines("pid"))
    (pool,), (job,) = until(toy_jobs), driver.lines("pid")
    os.kill(pool, signal.SIGCONT)
    until(lambda: is_stopped(job))
    pipe.write_text("\n")
    if is_ended:
        os.kill(pool, signal.SIGTERM)
    else:
        clock.put_forward(600)
    assert (type(driver.last(launch)), driver.lines("end")) == (
        (Interrupted, []) if is_ended else (Ended, [""])
    )


@apart_from_memory_kills
def test_a_child_that_the_kernel_kills_for_memory_evicts_its_job_and_no_other(toy, toy_jobs, confine):  # noqa: F811
    driver = toy(pack_cpus=2)
    hog = f"{sys.executable} -c 'a = b\"x\" * (400 << 20)'"
    greedy = driver.launch(f"{driver.gate('grow')}; {hog} | cat")
    modest = driver.launch(driver.gate("gate"))
    confine(inside=True)
    try:
        driver.submit(greedy, modest)
        driver.wait_for(modest, Started)
    finally:
        confine(inside=False)
    driver.open_gate("grow")
    evicted = driver.last(greedy)
    assert evicted.how == "evicted" and "memory" in evicted.reason
    driver.open_gate("gate")
    assert driver.last(modest).code == 0
    os.kill(*until(toy_jobs), signal.SIGTERM)


def test_a_job_that_takes_its_neighbours_memory_is_sent_away(toy):
    driver = toy()
    asked = Resources(memory_mib=128)
    greedy = driver.launch(
        executable=sys.executable,
        arguments=["-c", "import time; x = b'x' * (300 << 20); time.sleep(600)"],
        resources=asked,
    )
    modest = driver.launch(driver.gate("gate"), resources=asked)
    driver.submit(greedy, modest)
    evicted = driver.last(greedy)
    assert evicted.how == "evicted" and "more than its share of the memory" in evicted.reason
    driver.open_gate("gate")
    assert driver.last(modest).code == 0


def test_a_stated_time_still_bounds_the_job(toy):
    driver = toy(time="1s")
    (launch,) = gated(driver, 1)
    stopped = driver.last(launch)
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.JOB_DURATION) and driver.is_packed(launch)
    assert "time limit of 1.0s. Raise time in [backend]" in stopped.reason


def test_after_three_failed_starts_their_last_words_are_shown_and_jobs_run_alone(toy):
    driver = toy(
        setup='if grep -qs allocation_pool "${0%.sh}".*.task; then echo "no pools here" >&2; exit 1; fi'
    )
    launch = driver.launch()
    driver.submit(launch)
    assert driver.last(launch).code == 0 and not driver.is_packed(launch)
    assert len(driver.allocations) == 3
    (notice,) = driver.notices
    assert notice.startswith("Allocations fail to start") and "no pools here" in notice


def test_a_queued_allocation_is_withdrawn_when_its_jobs_are_gone(toy, toy_jobs, monkeypatch):
    monkeypatch.setattr(packing, "UNNEEDED_SECONDS", 0)
    driver = toy(setup="while :; do sleep 0.1; done")
    (launch,) = gated(driver, 1)
    driver.until(toy_jobs)
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    driver.until(lambda: driver.in_state("over") and not toy_jobs())


def test_a_launch_whose_order_was_torn_is_unsent_and_never_runs(toy):
    def place_another():
        (orders,) = Path(driver.context.folder).glob("*/allocations/*.orders")
        with open(Path(driver.context.folder, "placements"), "a") as placements:
            placements.write(f'["{orders.stem}",false,["{torn.tag}"],"",""]\n')
        with open(orders, "a") as file:
            file.write('\n[0,99,[["run",[[0,null,["')

    driver = toy()
    (running,), torn = gated(driver, 1), driver.launch()
    driver.wait_for(running, Started)
    driver.restart(running, torn, meanwhile=place_another)
    assert driver.wait_for(torn, Interrupted).how == "unsent"
    driver.open_gate("gate")
    assert driver.wait_for(running, Ended).code == 0
