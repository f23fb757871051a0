import json
import os
import threading
import time

import pytest

from dagman.run import lock
from dagman.run.folder import RunFolder
from dagman.run.lock import Busy, Lock


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    (tmp_path / "d.dag.run").mkdir()
    return RunFolder(str(tmp_path / "d.dag"))


def leave_lock(folder, host, pid):
    path = os.path.join(folder.path, "lock.7")
    with open(path, "w") as file:
        json.dump({"version": 1, "host": host, "pid": pid, "since": time.time()}, file)
    return path


def test_a_second_manager_names_the_first_and_touches_nothing(project):
    project.dag("A")
    project.write("d.dag.rescue001")
    first = project.start()
    project.await_records("Started")
    journal, names = (
        project.journal.read_bytes(),
        set(os.listdir(project.folder)) | {"A.started", "A.tmp", "ledger"},
    )
    assert f"already running: process {first.pid} on" in project.submit("-force", exits=1)
    assert project.journal.read_bytes() == journal
    assert set(os.listdir(project.folder)) <= names
    project.open("A")
    assert (first.wait(), project.ran) == (0, {"A": 1})


def test_a_lock_that_names_a_reused_process_id_is_taken_over(folder):
    leave_lock(folder, os.uname().nodename, os.getppid())
    Lock(folder).release()
    assert os.listdir(folder.path) == ["lock.8"]


def test_a_holder_on_another_host_is_alive_while_it_beats_whatever_its_clock_says(folder):
    path, over = leave_lock(folder, "login2", 42), threading.Event()

    def beat():
        while not over.wait(0.02):
            os.utime(path, (time.time() - 100,) * 2)

    threading.Thread(target=beat, daemon=True).start()
    with pytest.raises(Busy, match="process 42 on login2"):
        Lock(folder)
    over.set()


def test_a_silent_holder_on_another_host_is_replaced_and_then_stands_down(folder, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.2)
    suspended = Lock(folder)
    leave_lock(folder, "login2", 42)
    Lock(folder).release()
    with pytest.raises(Busy, match="has taken over"):
        suspended.confirm()
    suspended.release()


def test_of_many_rivals_one_wins(folder):
    won, start = [], threading.Barrier(8)

    def compete():
        start.wait()
        try:
            won.append(Lock(folder))
        except Busy:
            won.append(None)

    rivals = [threading.Thread(target=compete) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for rival in rivals:
            step(rival)
    (winner,) = filter(None, won)
    winner.release()
    assert len(won) == 8
