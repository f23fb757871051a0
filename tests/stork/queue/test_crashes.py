"""What was accepted survives the scheduler's death, a full disk, and a second scheduler."""

import hashlib
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from stork import Queue, QueueError
from stork.state import inbox
from stork.state.folder import QueueFolder
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Gate,
    end_of,
    kill_scheduler,
    noise,
    partial_files,
    put,
    scheduler_of,
    stork,
    tree,
    when,
    when_waiting,
)
from tests.waiting import until


@contextmanager
def serving(queue, prelude=""):
    """A scheduler in the foreground, after some lines of Python that set up a fault."""
    program = f"{prelude}\nfrom stork import Queue\nQueue({queue.folder!r}).serve()"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: scheduler_of(queue.folder) == process.pid)
            yield process
        finally:
            process.kill()


def partial_size():
    return sum(path.stat().st_size for path in partial_files("."))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_download_that_is_killed_near_its_end_is_resumed_and_verified(queue, web, how):
    content = noise(20 * MIB)
    url = web.offer("a", content, Gate(after=18 * MIB))
    number = queue.copy(url, "out/a", checksum=hashlib.sha256(content).hexdigest())
    until(lambda: partial_size() >= 17 * MIB)
    os.kill(scheduler_of(queue.folder), how)
    assert end_of(queue, number).ok
    assert tree("out") == {"a": content}
    assert web.gets[-1][1] > 16 * MIB


def test_a_source_that_changed_while_the_scheduler_was_dead_starts_over(queue, web):
    number = queue.copy(web.offer("a", noise(4 * MIB), Gate(after=3 * MIB)), "out/a")
    until(lambda: partial_size() >= 2 * MIB)
    kill_scheduler(queue.folder)
    web.offer("a", noise(4 * MIB, seed=1))
    assert end_of(queue, number).ok
    assert tree("out") == {"a": noise(4 * MIB, seed=1)}


def test_a_hole_that_a_power_cut_left_in_a_partial_file_is_not_built_on(queue, web):
    content = noise(6 * MIB)
    number = queue.copy(web.offer("a", content, Gate(after=5 * MIB)), "out/a")
    until(lambda: partial_size() >= 4 * MIB)
    kill_scheduler(queue.folder)
    with open(partial_files("out")[0], "wb") as partial:
        partial.write(content[: 2 * MIB])
        partial.seek(3 * MIB)
        partial.write(content[3 * MIB : 4 * MIB])
    assert end_of(queue, number).ok
    assert tree("out") == {"a": content}
    assert MIB < web.gets[-1][1] <= 2 * MIB


def test_rm_after_a_kill_finds_the_partial_file(open_queue, web):
    queue = open_queue()
    number = queue.copy(web.offer("a", noise(4 * MIB), Gate(after=3 * MIB), Gate()), "out/a")
    until(partial_size)
    kill_scheduler(queue.folder)
    assert queue.remove(number)[0].state == "removed"
    assert tree("out") == {}


def test_after_a_reboot_the_first_look_sets_the_work_going(queue, web):
    gate = Gate()
    queue.copy(web.offer("a", b"x", gate), "a")
    assert gate.reached.wait(PATIENCE)
    kill_scheduler(queue.folder)
    assert stork("status", "--queue", queue.folder).returncode == 0
    until(Path("a").exists)


def test_kills_at_any_moment_lose_and_repeat_no_request(queue):
    for number in range(400):
        put(f"in/{number}", noise(number * 50, seed=number))
    chance, is_over = random.Random(1), threading.Event()

    def kill_again_and_again():
        for _ in range(12):
            until(lambda: scheduler_of(queue.folder) or is_over.is_set())
            time.sleep(chance.uniform(0, 0.04))
            kill_scheduler(queue.folder)

    killer = threading.Thread(target=kill_again_and_again)
    killer.start()
    try:
        ids = [queue.copy("in", "folder")]
        ids += [queue.copy(f"in/{number}", "single/", if_exists="fail") for number in range(40)]
        statuses = queue.wait(ids, timeout=PATIENCE)
    finally:
        is_over.set()
        killer.join()
    assert ids == list(range(1, 42))
    assert [(one.state, one.files_done) for one in statuses] == [("done", 400)] + [("done", 1)] * 40
    assert tree("folder") == tree("in")
    assert tree("single") == {str(number): tree("in")[str(number)] for number in range(40)}


def test_an_order_that_is_carried_out_twice_adds_one_request(queue):
    folder = QueueFolder(queue.folder)
    folder.create()
    request = {"dap_type": "transfer", "src_url": str(put("a").absolute()), "dest_url": os.path.abspath("b")}
    order = {
        "action": "submit",
        "batches": {"key": [request]},
        "owner": "",
        "run": "",
        "site": {},
        "settings": {},
    }
    inbox.post(folder, order | {"credentials": {}})
    inbox.post(folder, order | {"credentials": {}})
    queue.wait(timeout=PATIENCE)
    assert [status.state for status in queue.status()] == ["done"]


def test_a_damaged_order_is_set_aside_and_stops_no_other(queue):
    folder = QueueFolder(queue.folder)
    folder.create()
    put(inbox.post(folder, {}), "{ torn")
    inbox.post(folder, {"action": "remove", "ids": [99], "cause": ""})
    put("a")
    assert end_of(queue, queue.copy("a", "b")).ok
    assert [name.rpartition(".")[2] for name in os.listdir(folder.inbox)] == ["refused"] * 2
    assert Path(folder.log).read_text().count("cannot carry out") == 2
    os.truncate(folder.log, 0)


def test_many_shells_at_once_get_one_scheduler_and_distinct_ids(queue):
    put("a")
    command = [sys.executable, "-m", "stork", "copy", "--wait", "--queue", queue.folder, "a"]
    shells = [subprocess.Popen([*command, f"out/{n}"], stdout=subprocess.PIPE, text=True) for n in range(5)]
    said = [shell.communicate(timeout=PATIENCE)[0].split()[:2] for shell in shells]
    assert sorted(said) == [[str(number), "done"] for number in range(1, 6)]
    assert [status.attempts for status in queue.status()] == [1] * 5


def test_the_scheduler_ends_when_idle_and_starts_again_when_needed(queue):
    put("a")
    for _ in range(2):
        assert end_of(queue, queue.copy("a", "b")).ok
        queue.close()
        until(lambda: not scheduler_of(queue.folder))
    assert queue.summary().scheduler is None


def test_a_second_serve_is_refused(queue):
    with serving(queue) as process:
        refused = stork("serve", "--queue", queue.folder)
        assert refused.returncode == 2
        assert f"has a scheduler already: process {process.pid}" in refused.stderr
        assert end_of(queue, queue.copy(put("a"), "b")).ok
        process.terminate()
        assert process.wait(PATIENCE) == 0


def test_a_scheduler_ends_when_its_queue_is_deleted(queue):
    with serving(queue) as process:
        until(Path(queue.folder, "queue.db").exists)
        os.rename(queue.folder, "deleted")
        shutil.rmtree("deleted")
        process.wait(PATIENCE)
    assert not os.path.exists(queue.folder)


def test_a_wait_ends_when_its_queue_is_deleted(queue):
    number = queue.reserve(".", f"{shutil.disk_usage('.').total} B", "never")
    with pytest.raises(QueueError, match=r"has been deleted|cannot use the queue"):
        queue.wait(
            number, PATIENCE, lambda _: os.path.exists("deleted") or os.rename(queue.folder, "deleted")
        )
    until(lambda: not scheduler_of("deleted"))


def test_the_limits_of_serve_stand_for_clients_that_state_none(queue):
    put("dagman.toml", '[stork.quotas]\nscratch = "1 MB"')
    with serving(queue):
        assert "over the quota" in end_of(queue, queue.reserve("scratch", "2 MB", "a")).error


def test_a_scheduler_that_cannot_run_says_why(queue):
    put("a")
    end_of(queue, queue.copy("a", "b"))
    kill_scheduler(queue.folder)
    with open(Path(queue.folder, "queue.db"), "r+b") as database:
        database.seek(100)
        database.write(b"\xff" * 20000)
    with pytest.raises(QueueError, match=r"queue\.db is damaged"):
        queue.copy("a", "c")
    with pytest.raises(QueueError, match=r"queue\.db is damaged"):
        queue.status()
    os.truncate(Path(queue.folder, "scheduler.log"), 0)


FULL_DISK = """
import errno, os
write = os.pwrite
def pwrite(file, data, offset):
    if offset >= 2 * 2**20 and os.path.exists("full"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return write(file, data, offset)
os.pwrite = pwrite
"""


def test_a_full_destination_is_a_wait_with_a_message(open_queue):
    queue = open_queue(retry_delay=0.002)
    put("a", noise(4 * MIB))
    put("full")
    with serving(queue, FULL_DISK):
        number = queue.copy("a", "out/a", max_retry=1)
        status = when(queue, number, lambda status: status.attempts > 3 and status.state == "waiting")
        assert "no space left on device" in status.error
        os.unlink("full")
        assert end_of(queue, number).ok
    assert tree("out") == {"a": noise(4 * MIB)}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_the_queues_own_disk_fills_and_nothing_is_lost(queue):
    put("a")
    with serving(queue) as process:
        end_of(queue, queue.copy("a", "b"))
        unlimited = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        size = os.path.getsize(Path(queue.folder, "queue.db"))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, unlimited[1]))
        batch = [{"dap_type": "transfer", "src_url": "a", "dest_url": f"out/{n}"} for n in range(300)]
        submitter = threading.Thread(target=Queue(queue.folder).submit, args=[batch])
        submitter.start()
        assert "Waiting until it can be written" in process.stderr.readline()
        assert [status.state for status in queue.status()] == ["done"]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
        submitter.join()
        queue.wait(timeout=PATIENCE)
    assert queue.summary().totals == {"unfinished": 0, "done": 301, "failed": 0, "removed": 0}
    with closing(sqlite3.connect(Path(queue.folder, "queue.db"))) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_wait_outlives_the_scheduler_and_so_does_the_time_of_the_next_try(open_queue, web):
    queue = open_queue(retry_delay="1 hour", max_retry=3)
    number = queue.copy(web.offer("a", b"x", 500), "a")
    before = when_waiting(queue, number)
    kill_scheduler(queue.folder)
    put("b")
    end_of(queue, queue.copy("b", "c"))
    assert queue.status(number) == [before]
