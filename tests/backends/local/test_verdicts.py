"""A job is judged by what happened to it, in the order in which it happened."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from dagman._backends.worker.files.scratch import FEW_BYTES
from dagman._backends.worker.job import memory_kills
from dagman._backends.worker.system import machine, processes
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Started, Stopped
from dagman.job import Supervision, Transfer
from tests.backends.local.pools import is_alive, pid_in, records_of
from tests.backends.local.test_containers import apart_from_memory_kills
from tests.backends.local.test_hooks import shell

LIMIT = 1.0
# Time limits for a job that has to end within one. The next is tried only if the machine was too slow for that.
EVER_LONGER = (LIMIT, 5, 40)
LIMITS = [("execute_seconds", HoldCode.EXECUTE_DURATION), ("job_seconds", HoldCode.JOB_DURATION)]


@contextlib.contextmanager
def suspended(driver):
    pid = records_of(driver).pid
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def start(driver, then="", **fields):
    launch = driver.launch(f"{driver.gate('gate')}; {then}", **fields)
    driver.submit(launch)
    return launch, int(driver.wait_for(launch, Started).backend_id)


def let_end(driver, pid):
    driver.open_gate("gate")
    driver.until(lambda: not is_alive(pid), listening=False)


def test_a_failure_is_not_blamed_on_the_outputs_that_it_did_not_make(driver):
    ended = driver.run("echo x >made; exit 3", transfer=Transfer(sandbox=True, outputs=("absent", "made")))
    assert (type(ended), ended.code, ended.reason, driver.lines("made")) == (Ended, 3, "", ["x"])


def test_an_exit_code_that_means_success_still_needs_its_outputs(driver):
    stopped = driver.run("exit 3", transfer=Transfer(sandbox=True, outputs=("absent",), only_on_exit_code=3))
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.OUTPUT_TRANSFER)


@pytest.mark.parametrize(
    ("fields", "later"),
    [
        ({"transfer": Transfer(sandbox=True, destination="/dev/null/there")}, "cannot transfer"),
        ({"attributes": shell("Post", "exit 1") | {"SuccessPostExitCode": "0"}}, "+PostCmd"),
        ({"attributes": {"PostCmd": '"/absent"'}}, "+PostCmd"),
    ],
)
def test_what_goes_wrong_after_a_failure_comes_second(driver, fields, later):
    ended = driver.run("echo x >made; echo the cause >&2; exit 3", **fields)
    assert (type(ended), ended.code, ended.stderr) == (Ended, 3, "the cause")
    assert ended.reason.startswith("exit 3")
    assert later in ended.reason


def test_a_time_limit_that_is_met_after_a_failure_comes_second(driver):
    hook = shell("Post", ": >began; exec /bin/sleep 600")
    for seconds in EVER_LONGER:
        supervision = Supervision(job_seconds=seconds)
        ended = driver.run("echo the cause >&2; exit 3", attributes=hook, supervision=supervision)
        if (driver.folder / "began").exists():
            break
    assert (type(ended), ended.code, ended.stderr) == (Ended, 3, "the cause")
    assert ended.reason.startswith("exit 3") and "allowed_job_duration" in ended.reason


@pytest.mark.parametrize("limit", dict(LIMITS))
def test_a_job_that_ended_in_time_is_done_however_late_the_pool_looks(driver, limit):
    driver.run()  # so that the pool's own start takes none of the time
    for seconds in EVER_LONGER:
        (driver.folder / "gate").unlink(missing_ok=True)
        deadline = time.monotonic() + seconds
        launch, pid = start(
            driver,
            f"head -c {2 * FEW_BYTES} /dev/zero >result",
            supervision=Supervision(**{limit: seconds}),
            transfer=Transfer(sandbox=True),
        )
        with suspended(driver):
            let_end(driver, pid)
            if was_in_time := time.monotonic() < deadline:
                time.sleep(seconds)
        ended = driver.last(launch)
        if was_in_time:
            break
    assert (type(ended), ended.code) == (Ended, 0)
    assert (driver.folder / "result").stat().st_size == 2 * FEW_BYTES


@pytest.mark.parametrize(("limit", "code"), LIMITS)
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_that_ran_over_while_the_pool_did_not_look_is_held(driver, limit, code, has_ended):
    if has_ended and sys.platform != "linux":
        pytest.skip("only Linux tells which came first")
    launch, pid = start(driver, supervision=Supervision(**{limit: LIMIT}))
    with suspended(driver):
        time.sleep(LIMIT + 0.1)
        if has_ended:
            let_end(driver, pid)
    stopped = driver.last(launch)
    assert (type(stopped), stopped.code) == (Stopped, code)


def test_a_job_that_ended_before_a_cancel_delivers_its_outputs(driver):
    launch, pid = start(driver, f"head -c {2 * FEW_BYTES} /dev/zero >result", transfer=Transfer(sandbox=True))
    with suspended(driver):
        driver.backend.cancel([launch.tag])
        let_end(driver, pid)
    assert isinstance(driver.last(launch), Ended)
    assert (driver.folder / "result").exists()


@pytest.mark.parametrize(("code", "kind"), [(0, Interrupted), (3, Ended)])
def test_a_cancel_ends_a_post_cmd_after_the_grace_period(pool, code, kind):
    driver = pool(kill_grace=0.1)
    launch = driver.launch(f"exit {code}", attributes=shell("Post", "echo $$ >pid; exec /bin/sleep 600"))
    driver.submit(launch)
    pid_in(driver, "pid")
    driver.backend.cancel([launch.tag])
    assert isinstance(driver.last(launch), kind)


def test_a_job_that_exits_0_when_told_to_stop_is_not_done(driver):
    launch = driver.launch(f"trap 'exit 0' TERM; {driver.gate('gate')}")
    driver.submit(launch)
    pid_in(driver, "gate.ran")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"


@pytest.fixture
def confine():
    """Moves a process into a control group with 150 MiB, inside our own."""
    group = Path(next(machine.control_groups("memory", ""), "/absent"), f"dagman-test-{os.getpid()}")
    if not (group.parent / "memory.oom_control").exists() or not os.access(group.parent, os.W_OK):
        pytest.skip("needs the right to make control groups of version 1")
    group.mkdir()
    (group / "memory.limit_in_bytes").write_text("150M")
    (group / "memory.swappiness").write_text("0")

    def move(inside):
        ((group if inside else group.parent) / "cgroup.procs").write_text(str(os.getpid()))

    yield move
    while (group / "cgroup.procs").read_text():
        time.sleep(0.02)
    group.rmdir()


@apart_from_memory_kills
def test_a_job_whose_child_the_kernel_killed_for_memory_is_held_and_no_other(confine, driver):
    confine(inside=True)
    try:
        driver.backend.prepare()
    finally:
        confine(inside=False)
    bystander, _ = start(driver)
    hog = f"{sys.executable} -c 'a = b\"x\" * (400 << 20)'"
    stopped = driver.run(f"{hog} | cat >result", transfer=Transfer(sandbox=True))
    assert (type(stopped), stopped.code, stopped.subcode) == (
        Stopped,
        HoldCode.OUT_OF_RESOURCES,
        MEMORY_SUBCODE,
    )
    assert not (driver.folder / "result").exists()
    ended = driver.run(hog)
    assert (ended.code, "lack of memory" in ended.reason) == (137, True)
    driver.open_gate("gate")
    assert (type(driver.last(bystander)), type(driver.run())) == (Ended, Ended)


@apart_from_memory_kills
@pytest.mark.parametrize("form", ["exec {}", "{} | cat"])
def test_a_large_job_is_not_held_for_the_memory_kill_of_the_job_beside_it(confine, driver, form):
    confine(inside=True)
    try:
        driver.backend.prepare()
    finally:
        confine(inside=False)
    (driver.folder / "large.py").write_text(
        "import os, time\na = b'x' * (45 << 20)\nopen('full', 'w').write('1')\n"
        "while not os.path.exists('go'): time.sleep(0.02)"
    )
    large = driver.launch(form.format(f"{sys.executable} large.py"))
    driver.submit(large)
    driver.until(lambda: driver.lines("full"))
    victim = driver.launch(f"{sys.executable} -c 'a = b\"x\" * (400 << 20)'; {driver.gate('gate')}")
    driver.submit(victim)
    pid_in(driver, "gate.ran")
    driver.run(universe="local")  # at whose start the pool looks, as it does each second
    driver.open_gate("go")
    assert isinstance(driver.last(large), Ended)
    driver.open_gate("gate")
    assert driver.last(victim).code == HoldCode.OUT_OF_RESOURCES


@pytest.mark.skipif(not processes.LINUX, reason="needs /proc")
def test_a_memory_kill_in_version_2_is_laid_on_the_large_jobs_that_ran_meanwhile(tmp_path):
    class IdleLoop:
        children = grandchildren = ()

        def after(self, seconds, callback):
            pass

    events = tmp_path / "sys/fs/cgroup/session/memory.events"
    events.parent.mkdir(parents=True)
    events.write_text("oom 9\noom_kill 4\noom_group_kill 0\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/session\n")
    kills, large = memory_kills.MemoryKills(IdleLoop(), str(tmp_path)), 1 << 20
    before = kills.count()
    assert not kills.may_have_hit(before, 0, large)
    events.write_text("oom 10\noom_kill 5\noom_group_kill 0\n")
    assert not kills.may_have_hit(kills.count(), 0, large)
    for peak, is_hit in ((1, False), (large, True), (large, False), (large + 1, True)):
        assert kills.may_have_hit(before, 0, peak) == is_hit
    assert kills.may_have_hit(before, 137, 1)
    assert not kills.may_have_hit(before, 0, large + 2)
