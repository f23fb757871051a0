"""Poor file systems, missing homes, clocks that are set, a lack of threads, and upgrades."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import stork as package
from stork import Queue, QueueError, settings
from stork.client import connection as client
from stork.state import inbox, lease
from stork.state.folder import QueueFolder
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Gate,
    end_of,
    kill_scheduler,
    noise,
    put,
    scheduler_of,
    stork,
    tree,
    when,
    when_waiting,
)
from tests.stork.queue.test_crashes import FULL_DISK, serving
from tests.waiting import until

POOR_FILE_SYSTEM = """
import errno, fcntl, os
def refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")
os.link = os.mkfifo = os.chmod = fcntl.flock = fcntl.lockf = refuse
"""

SETTABLE_CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + (float(os.readlink("step")) if os.path.islink("step") else 0)
"""

NO_THREADS = """
import os, threading
start = threading.Thread.start
def limited(thread):
    if "_work" in thread.name and len(thread._target.__self__._running) == 1:
        for other in threading.enumerate():
            if "_work" in other.name:
                other.join()  # it has done its last task, and may be slow to end
    if os.path.exists("threads") and threading.active_count() >= int(open("threads").read()):
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
"""


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    """Has the commands and schedulers that start from now on run some lines of Python first."""

    def arrange(prelude):
        put("site/sitecustomize.py", prelude)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    return arrange


def test_a_file_system_without_locks_links_or_pipes(queue, web, in_every_process):
    in_every_process(POOR_FILE_SYSTEM)
    gate = Gate()
    assert stork("copy", web.offer("a", b"x", gate), "out/", "--queue", queue.folder).returncode == 0
    assert gate.reached.wait(PATIENCE)
    assert "has a scheduler already" in stork("serve", "--queue", queue.folder).stderr
    kill_scheduler(queue.folder)
    assert stork("wait", "--queue", queue.folder).returncode == 0
    assert tree("out") == {"a": b"x"}
    until(lambda: not scheduler_of(queue.folder))


def test_of_many_claimants_never_two_hold_the_lease(tmp_path):
    holders, most = [], []

    def claim():
        for _ in range(150):
            if held := lease.acquire(str(tmp_path)):
                holders.append(held)
                most.append((len(holders), held.renew()))
                holders.remove(held)
                held.release()

    threads = [threading.Thread(target=claim) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(most) == {(1, True)}


@pytest.mark.parametrize("home", ["/proc/missing", "file"])
def test_without_a_usable_home_the_queue_is_on_this_machine(tmp_path, monkeypatch, home):
    put("file")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / home))
    assert settings.default_queue() == f"/var/tmp/stork-{os.geteuid()}/queue"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert settings.default_queue().startswith(str(tmp_path))


def has_failed_once(status):
    """On a slow machine the wait may be over before we look."""
    return status.state == "waiting" or status.finished


def test_a_clock_that_is_set_back_does_not_lengthen_a_wait(open_queue, web):
    queue = open_queue(retry_delay=1, max_retry=3)
    with serving(queue, SETTABLE_CLOCK):
        number = queue.copy(web.offer("a", b"x", 500), "a")
        when(queue, number, has_failed_once)
        os.symlink("-36000", "step")
        assert end_of(queue, number).ok


def test_nor_does_one_that_is_set_back_between_two_schedulers(open_queue, web):
    queue = open_queue(retry_delay=1, max_retry=3)
    os.symlink("36000", "step")
    with serving(queue, SETTABLE_CLOCK):
        number = queue.copy(web.offer("a", b"x", 500), "a")
        when(queue, number, has_failed_once)
    assert end_of(queue, number).ok


def test_a_clock_that_is_set_forward_ends_no_patience_and_no_lot(open_queue, new_web):
    queue, web = open_queue(), new_web()
    with serving(queue, SETTABLE_CLOCK):
        end_of(queue, queue.reserve(".", "1 MB", "lot", duration="1 day"))
        number = queue.copy(web.offer("a"), "a")
        attempts = when_waiting(queue, number).attempts
        os.symlink(str(10 * 86400), "step")
        when(queue, number, lambda status: status.attempts > attempts + 1 or status.finished)
        web.start()
        assert end_of(queue, number).ok
        assert [lot.reserve_id for lot in queue.summary().lots] == ["lot"]


def test_orders_keep_their_sequence_when_the_clock_is_set_back(tmp_path):
    folder = QueueFolder(str(tmp_path / "queue"))
    folder.create()
    earlier = put(Path(folder.inbox, f"{time.time_ns() + 3600 * 10**9:020}-a.v1.json"))
    later = inbox.post(folder, {})
    assert inbox.pending(folder) == [str(earlier), later]


def test_with_few_threads_the_work_goes_on_and_with_none_it_fails_with_the_cause(queue):
    for number in range(30):
        put(f"in/{number}")
    with serving(queue, NO_THREADS) as process:
        end_of(queue, queue.copy("in/0", "first"))
        put("threads", "4")  # the main one, the heartbeat, the watchdog, and one for transfers
        assert end_of(queue, queue.copy("in", "out")).ok
        put("threads", "1")
        failed = end_of(queue, queue.copy("in/0", "last"))
        assert (failed.state, "ulimit -u" in failed.error) == ("failed", True)
        os.unlink("threads")
        assert end_of(queue, queue.retry(failed.id)[0].id).ok
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert tree("out") == tree("in")


def test_a_scheduler_that_gets_no_thread_at_all_says_so(in_every_process):
    in_every_process(NO_THREADS)
    put("threads", "1")
    said = stork("copy", put("a"), "b", "--wait", "--queue", "queue")
    assert (said.returncode, "ulimit -u" in said.stderr, "Traceback" in said.stderr) == (2, True, False)
    os.unlink("threads")
    assert stork("wait", "--queue", "queue").returncode == 0
    assert Path("b").exists()


def test_a_scheduler_that_keeps_crashing_is_not_started_for_ever(in_every_process):
    in_every_process(
        f"import os, resource\nresource.setrlimit(4, (0, 0))\nos.kill(os.getpid(), {signal.SIGSEGV:d})"
    )
    with pytest.raises(QueueError, match="crashed 3 times"), Queue("queue") as queue:
        queue.copy(put("a"), "b")


def test_a_scheduler_whose_package_is_replaced_goes_on_as_the_new_one(open_queue, web, monkeypatch, tmp_path):
    def install():
        for name in ("stork", "dagman"):
            shutil.copytree(Path(package.__file__).parents[1] / name, f"lib/{name}")

    install()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    put(
        "lib/stork/protocols/web/driver.py",
        "raise ImportError('it does not fit the modules that are loaded')",
    )
    queue = open_queue()
    queue.copy(put("slow", noise(MIB)), "keeps the scheduler alive", bwlimit=1)
    assert "install dagman again" in end_of(queue, queue.copy(web.offer("a"), "a")).error
    os.rename("lib", "old")
    install()
    # The new module needs something that the loaded ones lack.
    for path, line in (
        ("dagman/common/system_errors.py", "NEW = 1"),
        ("stork/protocols/web/driver.py", "from dagman.common.system_errors import NEW"),
    ):
        with open(f"lib/{path}", "a") as file:
            file.write(f"\n{line}\n")
    status = end_of(queue, queue.copy(web.offer("b"), "b"))
    assert (status.state, status.attempts) == ("done", 1)


def test_a_destination_that_stays_full_fails_in_the_end(open_queue):
    queue = open_queue(retry_delay=0.002, host_patience=0.2)
    put("a", noise(4 * MIB))
    put("full")
    with serving(queue, FULL_DISK):
        status = end_of(queue, queue.copy("a", "out/a"))
    assert (status.state, "no space left on device (for " in status.error) == ("failed", True)


def test_a_client_is_told_that_the_queues_disk_is_full(queue, web, monkeypatch):
    monkeypatch.setattr(client, "_UNWRITABLE_SECONDS", 0)
    number = queue.copy(web.offer("a", b"x", Gate()), "a")
    put(QueueFolder(queue.folder).unwritable, "")
    with pytest.raises(QueueError, match="disk is full"):
        queue.wait(number, PATIENCE)


ORDER_OF_CALLS = """
import os
from stork.transfer import durable
def say(name, path):
    os.write(2, f"{name} {path}\\n".encode())  # in one piece, since several threads do
def noting(name, call, path_of):
    def noted(*arguments):
        call(*arguments)
        say(name, path_of(arguments[-1]))
    return noted
os.fsync = noting("sync", os.fsync, lambda file: os.readlink(f"/proc/self/fd/{file}"))
replace = os.replace
os.replace = lambda old, new: (replace(old, new), say("rename", old))
durable._MANY = 10**9
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_content_reaches_the_disk_before_its_name_and_new_folders_before_done(queue, tmp_path):
    put("in/a")
    put("in/b", noise(17 * MIB))
    with serving(queue, ORDER_OF_CALLS) as process:
        assert end_of(queue, queue.copy("in", "new/out")).ok
        process.kill()
        calls = process.stderr.read().splitlines()
    renames = [call for call in calls if call.startswith("rename") and call.endswith(".partial")]
    assert len(renames) == 2
    for rename in renames:
        assert rename.replace("rename", "sync", 1) in calls[: calls.index(rename)]
        folders = {f"sync {tmp_path}{below}" for below in ("", "/new", "/new/out")}
        assert folders <= set(calls[calls.index(rename) :])


def test_the_command_for_more_names_the_queue(queue):
    queue.submit({"dap_type": "remove", "url": f"none{number}"} for number in range(15))
    queue.wait(timeout=PATIENCE)
    command = stork("status", "--queue", queue.folder).stdout.partition("more: stork ")[2]
    shown = subprocess.check_output(f"{sys.executable} -m stork {command}", shell=True, text=True)
    assert shown.count("done     remove") == 15
