import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import typer

from dagman.cli import status
from dagman.common.problems import DagmanError, InvalidInput
from dagman.folder import lock
from dagman.folder.layout import RunFolder
from dagman.folder.lock import Busy, Lock, holder_of
from dagman.loading.check import check_dag
from dagman.run.steering import inbox
from tests.results.lab import Lab, job
from tests.waiting import until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    (tmp_path / "d.dag.run").mkdir()
    return RunFolder(str(tmp_path / "d.dag"))


@pytest.fixture
def bare_file_system(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(os, "link", refuse)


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


def test_dag_wait_returns_only_when_the_next_submit_can_have_the_lock(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    lab.write("d.dag", "JOB A a.sub NOOP\n")
    lab.submit()
    run = RunFolder(str(lab.folder / "d.dag"))
    ending = Lock(run)  # as a manager's, between its last summary and its exit
    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=lambda _: ending.release()))
    with pytest.raises(typer.Exit) as ended:
        status.wait(run.dag_file)
    assert (ended.value.exit_code, holder_of(run)) == (0, None)


def test_a_lock_that_names_a_reused_process_id_is_taken_over(folder):
    leave_lock(folder, os.uname().nodename, os.getppid())
    Lock(folder).release()
    assert os.listdir(folder.path) == ["lock.8"]


@pytest.mark.parametrize("lag", [100, 3600, -3600])
def test_a_holder_on_another_host_is_alive_while_it_beats_whatever_its_clock_says(folder, monkeypatch, lag):
    path, slept = leave_lock(folder, "login2", 42), []

    def beat(seconds):
        """The holder beats whenever its watcher sleeps, and only then does time pass."""
        slept.append(seconds)
        os.utime(path, (time.time() - lag + len(slept),) * 2)

    monkeypatch.setattr(
        lock, "time", SimpleNamespace(time=time.time, monotonic=lambda: sum(slept), sleep=beat)
    )
    beat(0)
    assert holder_of(folder).host == "login2"
    with pytest.raises(Busy, match="process 42 on login2"):
        Lock(folder)


def test_a_holder_whose_folder_was_deleted_and_made_anew_stands_down(folder, monkeypatch):
    first = Lock(folder)
    monkeypatch.setattr(first, "_confirmed", 0)
    first.confirm()
    shutil.rmtree(folder.path)
    second = Lock(folder)
    monkeypatch.setattr(first, "_confirmed", 0)
    with pytest.raises(Busy, match="its run folder is gone"):
        first.confirm()
    first.release()
    second.release()


def test_a_silent_holder_on_another_host_is_replaced_and_then_stands_down(folder, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.2)
    suspended = Lock(folder)
    leave_lock(folder, "login2", 42)
    Lock(folder).release()
    with pytest.raises(Busy, match="has taken over"):
        suspended.confirm()
    suspended.release()


def test_a_dead_holder_whose_last_beat_lies_in_the_future_is_dead(folder):
    os.utime(leave_lock(folder, "login2", 42), (time.time() + 3600,) * 2)
    assert holder_of(folder) is None
    Lock(folder).release()


def test_without_flock_a_holder_is_alive_exactly_as_long_as_its_process(folder, bare_file_system):
    program = f"""
import fcntl, sys
from dagman.folder.lock import Lock, RunFolder
def refuse(*_): raise OSError(38, "not here")
fcntl.flock = refuse
Lock(RunFolder({folder.dag_file!r}))
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as manager:
        until(lambda: holder_of(folder))
        with pytest.raises(Busy, match=f"process {manager.pid} on"):
            Lock(folder)
        manager.kill()
        until(lambda: holder_of(folder) is None, "it counts as dead, even before it is reaped")
    Lock(folder).release()


def test_a_lock_whose_maker_died_before_writing_it_is_replaced(folder):
    open(os.path.join(folder.path, "lock.3"), "x").close()
    Lock(folder).release()
    assert os.listdir(folder.path) == ["lock.4"]


def test_a_command_left_for_an_earlier_manager_is_not_obeyed(project):
    project.dag("A")
    project.start()
    project.await_start("A")
    project.crash()
    command = {"version": 1, **inbox.Command("stop")._asdict()}
    (project.journal.parent / "inbox" / "1-ab.1.command").write_text(json.dumps(command, default=dict))
    manager = project.start()
    project.await_records("ManagerStarted", 2)
    project.run("throttle", "--maxjobs", "2")
    project.open("A")
    assert manager.wait() == 0


def test_a_sender_does_not_wait_for_ever_for_a_manager_that_took_its_command(folder, monkeypatch):
    held, box, post = Lock(folder), inbox.Inbox(folder), inbox._post
    monkeypatch.setattr(inbox, "_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(inbox, "_post", lambda *arguments: (post(*arguments), list(box.take())))
    with pytest.raises(DagmanError, match="took the command, and does not answer"):
        inbox.ask(folder, inbox.Command("pause"))
    held.release()


@pytest.mark.parametrize("is_bare", [False, True])
def test_of_many_rivals_one_wins(folder, monkeypatch, request, is_bare):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1)
    if is_bare:
        request.getfixturevalue("bare_file_system")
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


def test_a_holder_stays_the_same_through_its_heartbeats(folder):
    held = Lock(folder)
    first = holder_of(folder)
    until(lambda: holder_of(folder).touched != first.touched)
    assert holder_of(folder) == first
    held.release()


def test_a_dag_that_htcondors_dagman_still_has_is_not_run_beside_it(tmp_path):
    lab = Lab(tmp_path)
    lab.write("d.dag", job("A", "true"))
    lab.write("d.dag.lock", "PPID = 7\nPID = 8\nPRECISION = 100\nTIME_UNITS_IN_SECS = 100.000000\nBDAY = 9\n")
    assert "condor_rm" in check_dag(lab.options(), str(tmp_path)).problems[0].hint
    for force in (False, True):
        with pytest.raises(InvalidInput, match="would run twice"):
            lab.submit(force=force)
    assert not (tmp_path / "d.dag.run").exists()
    lab.write("d.dag.lock", "PPID = 7\nPID = 8\n")  # as our own condor_submit_dag writes it
    assert lab.submit() == "A"
