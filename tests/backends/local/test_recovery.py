"""Managers and pools that die."""

import errno
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from dagman._backends.worker.client import links
from dagman._backends.worker.client import pool_client as client
from dagman._backends.worker.protocol import Encoder, Shape, Task
from dagman._backends.worker.system.processes import LINUX
from dagman.backend import Ended, Interrupted, Refused, Started, Waiting
from dagman.common.problems import InvalidInput
from tests.backends.local.pools import is_alive, pid_in, records_of

# A manager in small: it journals each tag before it submits it, and each end before it asks for more.
MANAGER = """
import os, select, sys
from dagman._backends.local import LocalBackend
from dagman.backend import *
from dagman.job import Job

folder, count = sys.argv[1], int(sys.argv[2])
journal = open(f"{folder}/journal", "a+", buffering=1)
journal.seek(0)
state = dict(line.split() for line in journal)
def launch(tag):
    universe = "script" if int(tag.split(".")[0]) % 3 == 0 else "vanilla"
    return Launch(tag, Job("/bin/sh", ["-c", f"echo {tag} >>ledger"], folder, universe=universe), tag)
def record(tag, what):
    journal.write(f"{tag} {what}\\n")
    state[tag] = what
backend = LocalBackend(Context("run", f"{folder}/backend", {"cpus": 2}, {}))
os.write(1, b".")
backend.adopt([launch(tag) for tag in state if state[tag] == "sent"])
while True:
    taken = {int(tag.split(".")[0]) for tag in state if state[tag] in ("sent", "ended")}
    room = 12 - sum(what == "sent" for what in state.values())
    for job in [job for job in range(count) if job not in taken][:room]:
        tag = f"{job}.{len(state)}"
        record(tag, "sent")
        backend.submit([launch(tag)])
    if "sent" not in state.values():
        break
    select.select([backend.fileno()], [], [])
    for event in backend.events():
        if isinstance(event, (Ended, Interrupted)):
            record(event.tag, getattr(event, "how", "ended"))
backend.close()
"""


def kill_pool(driver):
    pid = records_of(driver).pid
    os.kill(pid, signal.SIGKILL)
    driver.until(lambda: not is_alive(pid), listening=False)


def running(driver, script="", **fields):
    launch = driver.launch(f"{script}\n{driver.gate('gate')}", **fields)
    driver.submit(launch)
    driver.wait_for(launch, Started)
    pid_in(driver, "gate.ran")
    return launch


def rewrite_header(driver, version=1, **changes):
    path = Path(records_of(driver).path)
    first, rest = path.read_text().split("\n", 1)
    name, _, header = json.loads(first)
    path.write_text(f"{json.dumps([name, version, {**header, **changes}])}\n{rest}")


@pytest.mark.parametrize("pool_too", [False, True])
def test_random_kills_repeat_only_what_was_lost(tmp_path, pool_too):
    kills, chance = int(os.environ.get("DAGMAN_TEST_KILLS", "6")), random.Random(6)
    command = [sys.executable, "-c", MANAGER, tmp_path, str(25 * kills)]
    for _ in range(kills):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as manager:
            manager.stdout.read(1)
            time.sleep(chance.uniform(0, 0.12))
            for path in tmp_path.glob("backend/*.jsonl") if pool_too and chance.random() < 0.6 else ():
                found = links.Records(str(path))
                if links.is_alive(found):
                    links.processes.send(found.pid, signal.SIGKILL)
                    time.sleep(chance.uniform(0, 0.02))
            manager.kill()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    state = dict(line.split() for line in (tmp_path / "journal").read_text().splitlines())
    runs = Counter((tmp_path / "ledger").read_text().split())
    allowed = {"ended": {1}, "unsent": {0}, "lost": {0, 1} if pool_too else set()}
    assert [tag for tag, what in state.items() if runs[tag] not in allowed[what]] == []
    assert list(state.values()).count("ended") == 25 * kills
    assert not list(tmp_path.glob("backend/*.jsonl"))


def test_closing_with_nothing_open_leaves_nothing(driver, monkeypatch):
    monkeypatch.setattr(client, "_CLOSE_SECONDS", 120)
    driver.run('echo "$TMPDIR" >where')
    found = records_of(driver)
    driver.restart()
    assert not is_alive(found.pid)
    for path in (driver.context.folder, os.path.dirname(found.header["socket"]), *found.folders):
        assert not os.path.exists(path)


def test_the_pool_is_private_and_has_its_own_session(driver):
    running(driver)
    found = records_of(driver)
    assert os.getsid(found.pid) == found.pid
    assert os.stat(os.path.dirname(found.header["socket"])).st_mode & 0o077 == 0


def test_an_unattended_pool_works_off_its_queue_and_ends(pool):
    driver = pool(cpus=1)
    launches = [running(driver), driver.launch("exit 7")]
    driver.submit(launches[1])
    pid = records_of(driver).pid

    def meanwhile():
        driver.open_gate("gate")
        driver.until(lambda: not is_alive(pid), listening=False)

    driver.restart(*launches, meanwhile=meanwhile)
    assert [driver.last(launch).code for launch in launches] == [0, 7]


@pytest.mark.parametrize("attended", [True, False])
@pytest.mark.parametrize("universe", ["vanilla", "script"])
def test_a_dead_pools_jobs_are_lost_and_ended(pool, attended, universe):
    driver = pool(cpus=1)
    started = running(driver, "sleep 60 & echo $! >child", universe=universe)
    launches = [started]
    if universe == "vanilla":
        launches.append(driver.launch())
        driver.submit(launches[1])
    if attended:
        kill_pool(driver)
    else:
        driver.restart(*launches, meanwhile=lambda: kill_pool(driver))
    assert [driver.last(launch).how for launch in launches] == ["lost", "unsent"][: len(launches)]
    assert not is_alive(pid_in(driver, "gate.ran"))
    assert not is_alive(pid_in(driver, "child"))
    assert driver.run().code == 0


def test_a_reused_process_id_is_left_alone(driver):
    launch = running(driver)
    found = records_of(driver)
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as stranger:

        def meanwhile():
            kill_pool(driver)
            text = (
                Path(found.path).read_text().replace(f'"{pid_in(driver, "gate.ran")}"', f'"{stranger.pid}"')
            )
            Path(found.path).write_text(text.replace(f",{found.pid},", f",{stranger.pid},"))

        driver.restart(launch, meanwhile=meanwhile)
        assert driver.last(launch).how == "lost"
        assert stranger.poll() is None
        stranger.kill()
    driver.open_gate("gate")


def test_half_a_message_is_no_message(driver):
    launch, whole, torn = running(driver), driver.launch(), driver.launch()
    shape = Shape("/bin/echo", str(driver.folder), {})

    def meanwhile():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(records_of(driver).header["socket"])
            first, second = (Encoder().encode([Task(shape, one.tag)]) for one in (whole, torn))
            connection.sendall(first + second[:-1])

    driver.restart(launch, whole, torn, meanwhile=meanwhile)
    assert (type(driver.last(whole)), driver.last(torn).how) == (Ended, "unsent")


def test_a_job_that_nobody_adopts_is_ended(driver):
    running(driver)
    driver.restart()
    driver.until(lambda: not is_alive(pid_in(driver, "gate.ran")))


def test_a_terminated_pool_evicts(driver):
    launch = running(driver)
    os.kill(records_of(driver).pid, signal.SIGTERM)
    assert driver.last(launch).how == "evicted"


def test_a_pool_on_another_host_is_followed(driver):
    ends, cancelled, unsent = running(driver), driver.launch(driver.gate("never")), driver.launch()
    driver.submit(cancelled)
    driver.restart(ends, cancelled, unsent, meanwhile=lambda: rewrite_header(driver, host="far", boot="x"))
    driver.backend.cancel([cancelled.tag])
    assert driver.run().code == 0
    assert (driver.last(unsent).how, driver.last(cancelled).how) == ("unsent", "cancelled")
    driver.open_gate("gate")
    assert driver.last(ends).code == 0


def test_a_pool_of_an_older_version_finishes_its_jobs_and_gets_no_new_ones(driver):
    launch, old = running(driver), records_of(driver)

    def meanwhile():
        with open(old.path, "r+b") as file:
            file.write(b'["dagman-pool",1')

    driver.restart(launch, meanwhile=meanwhile)
    assert driver.run("echo $PPID >pool").code == 0
    assert driver.lines("pool") != [str(old.pid)]
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


def test_a_pool_whose_socket_was_removed_is_followed(driver):
    launch = running(driver)
    driver.restart(launch, meanwhile=lambda: os.unlink(records_of(driver).header["socket"]))
    driver.wait_for(launch, Started)
    driver.open_gate("gate")
    assert driver.last(launch).code == 0


@pytest.mark.parametrize("change", [{"host": "far", "boot": "x"}, {"boot": "x"}, None])
def test_nothing_is_called_unsent_where_records_may_be_missing(driver, monkeypatch, change):
    monkeypatch.setattr(links, "SILENCE_SECONDS", 0.1)
    launch, unrecorded, found = running(driver), driver.launch(), records_of(driver)

    def meanwhile():
        kill_pool(driver)
        driver.open_gate("gate")
        for folder in (*found.folders, os.path.dirname(found.header["socket"])):
            links.remove_tree(folder)
        if change:
            rewrite_header(driver, **change)
        else:
            with open(found.path, "ab") as file:
                file.write(bytes(50))

    driver.restart(launch, unrecorded, meanwhile=meanwhile)
    assert [driver.wait_for(one, Interrupted).how for one in (launch, unrecorded)] == ["lost", "lost"]


def test_newer_records_are_refused_and_left(driver):
    path = Path(driver.context.folder, "dagman-0.jsonl")
    path.parent.mkdir()
    path.write_text('["dagman-pool", 3, {}]\n')
    with pytest.raises(InvalidInput, match="newer version"):
        driver.backend.adopt([driver.launch()])
    driver.backend.close()
    assert path.read_text() == '["dagman-pool", 3, {}]\n'


def test_a_pool_that_cannot_load_is_not_tried_for_ever(driver, monkeypatch):
    monkeypatch.setattr(links, "_BOOT", "raise ImportError('broken')")
    refused = driver.run()
    assert isinstance(refused, Refused)
    assert "broken" in refused.reason


def fail_to_start(monkeypatch, number):
    def start(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(links, "start", start)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EAGAIN])
def test_launches_wait_until_a_pool_can_be_started(driver, monkeypatch, number):
    launch = driver.launch()
    with monkeypatch.context() as patch:
        fail_to_start(patch, number)
        driver.submit(launch)
        assert "cannot start the pool" in driver.wait_for(launch, Waiting).reason
    assert driver.last(launch).code == 0


@pytest.mark.parametrize("number", [errno.EROFS, errno.EAGAIN])
def test_launches_are_refused_if_no_pool_will_ever_start(driver, monkeypatch, number):
    fail_to_start(monkeypatch, number)
    monkeypatch.setattr(client, "_SHORTAGE_SECONDS", 0.5)
    refusal = driver.run()
    assert isinstance(refusal, Refused) and os.strerror(number) in refusal.reason


@pytest.mark.skipif(not LINUX, reason="needs prlimit")
def test_records_that_cannot_grow_lose_no_result_and_start_no_job(driver):
    for _ in range(12):  # until the records are longer than an ad, which the limit would also stop
        driver.run()
    first, second = running(driver), driver.launch("echo >>ran")
    found = records_of(driver)
    limits = resource.prlimit(found.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(found.pid, resource.RLIMIT_FSIZE, (os.path.getsize(found.path) + 9, limits[1]))
    driver.submit(second)
    assert found.path in driver.wait_for(second, Waiting).reason
    driver.restart(first, second, meanwhile=lambda: driver.open_gate("gate"))
    assert driver.last(first).code == 0
    assert driver.lines("ran") == []
    resource.prlimit(found.pid, resource.RLIMIT_FSIZE, limits)
    assert (driver.last(second).code, driver.lines("ran")) == (0, [""])
    assert not records_of(driver).damaged
