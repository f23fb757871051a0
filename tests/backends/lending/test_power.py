"""Waking and sleeping, with stand-ins for both commands."""

import pytest

from dagman._backends.pools.lending import power
from dagman.backend import Ended, Refused
from tests.backends.lending.desks import ssh_config_for
from tests.waiting import until

SLEEPER = "\0sleep\0"


@pytest.fixture(autouse=True)
def quick_logins(monkeypatch):
    monkeypatch.setattr(power, "_CONNECT_SECONDS", 0.2)


def test_a_host_is_woken_for_a_job_and_sleeps_once_nobody_uses_it(new_desk, drive, tmp_path):
    desk, spare = new_desk(is_awake=False), new_desk(is_awake=False)
    (tmp_path / "other").mkdir()
    commands = {"wake": f"echo $DAGMAN_HOST >>{tmp_path}/woken", "sleep": f"echo >>{tmp_path}/slept; exit 3"}
    config = str(ssh_config_for(tmp_path, desk=desk, spare=spare))
    driver = drive(desk.server, {"desk": {}, "spare": {}}, config_file=config, sleep_after=0.5, **commands)
    launch = driver.launch(driver.gate("go"))
    driver.submit(launch)
    driver.until(lambda: driver.lines("woken"))
    (name,) = driver.lines("woken")  # one is enough for one job
    desk = {"desk": desk, "spare": spare}[name]
    desk.server.start()
    driver.until(lambda: driver.lines("go.ran") and desk.processes_with(SLEEPER))

    other = drive(desk.server, folder=tmp_path / "other")
    assert other.run().code == 0
    logins = len(desk.processes_with('exec(o["boot"])'))
    driver.open_gate("go")
    assert driver.wait_for(launch, Ended).code == 0
    driver.until(lambda: len(desk.processes_with('exec(o["boot"])')) < logins)
    assert other.run("sleep 1.5").code == 0 and not driver.lines("slept")
    other.backend.close()
    until(lambda: not desk.processes_with(SLEEPER))
    assert driver.lines("slept") == [""]

    # It has not really slept, so this time it is not we who wake it.
    assert driver.run().code == 0
    assert not desk.processes_with(SLEEPER)
    assert f"the `sleep` command of {name} has failed: exit 3" in driver.notices


def test_no_host_is_woken_for_a_job_that_an_awake_one_can_take(new_desk, drive, tmp_path):
    asleep, awake = new_desk(is_awake=False), new_desk()
    hosts = {"asleep": {"wake": f"echo >>{tmp_path}/woken"}, "awake": {}}
    driver = drive(awake.server, hosts, config_file=str(ssh_config_for(tmp_path, asleep=asleep, awake=awake)))
    assert driver.run().code == 0 and not driver.lines("woken")


@pytest.mark.parametrize(
    ("wake", "cause"),
    [("true", "it did not answer within"), ("echo no such card; false", "failed: no such card")],
)
def test_a_host_that_never_wakes_is_given_up_with_the_cause(new_desk, drive, monkeypatch, wake, cause):
    monkeypatch.setattr(power, "TRY_SECONDS", 0.3 if wake == "true" else 4)
    driver = drive(new_desk(is_awake=False).server, wake=wake)
    launch = driver.launch()
    driver.submit(launch)
    reason = driver.wait_for(launch, Refused).reason
    assert "mend `wake`" in reason and (cause in reason or "it did not end" in reason)
    assert reason in driver.notices
