"""The manager or the pool dies, and the same `dag submit` goes on."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

from dagman._backends.worker.system.processes import identity
from dagman.engine.state.dag import MAX_LOSSES
from tests.run.project import Project
from tests.waiting import until


def test_running_jobs_are_adopted_and_finished_ones_collected(project):
    project.dag("ABC", "PARENT A B CHILD C")
    project.start()
    project.await_start("A", "B")
    project.crash()
    project.open("A")
    project.await_files("ended", "A")
    assert project.status()["state"] == "dead"
    manager = project.start()
    project.await_records("NodeDone")
    project.open("all")
    assert manager.wait() == 0
    assert project.ran == dict.fromkeys("ABC", 1)


def test_scripts_sub_dags_retries_and_the_final_node_survive(project):
    project.write("inner.dag", "JOB X gate.sub\n")
    scripts = ["SCRIPT PRE A gate.sh pre", "SCRIPT POST A gate.sh post$RETRY", "RETRY B 1"]
    project.dag("AB", *scripts, "SUBDAG EXTERNAL S inner.dag", "PARENT A CHILD S", "FINAL F gate.sub")
    project.write("B.fails")
    for step in ("pre", "A", "post$RETRY", "X", "B", "F"):
        project.start()
        project.await_records("ManagerStarted", len(project.managers))
        project.await_start(step)
        project.crash()
        project.open(step)
    project.submit()
    assert project.ran == {"pre": 1, "A": 1, "post$RETRY": 1, "X": 1, "B": 2, "F": 1}


def test_a_wait_before_a_retry_survives(project):
    project.dag("A", "RETRY A 1")
    project.write("A.fails")
    project.open("A")
    project.start("--retry-delay", "3600")
    project.await_records("NodeRetried")
    project.crash()
    project.start()
    project.await_records("ManagerStarted", 2)
    # Until the new manager has published its own, the status may be an early one of the old manager.
    until(lambda: [group["state"] for group in project.status()["groups"]] == ["retrying"])
    (group,) = project.status()["groups"]
    assert (group["state"], project.ran) == ("retrying", {"A": 1})
    assert group["until"] > time.time() + 3000


def test_death_between_the_journal_and_the_backend_runs_the_job_once(project):
    project.dag("A")
    project.open("A")
    dying = (
        "import os, sys; from dagman.run.outboxes import Outbox; from dagman.cli.main import main;"
        "Outbox.send = lambda self: self.launches and os._exit(9); sys.argv[1:] = ['submit', 'd.dag']; main()"
    )
    assert subprocess.run([sys.executable, "-c", dying], cwd=project.folder).returncode == 9
    assert (len(project.records("Launched")), project.ran) == (1, {})
    project.submit()
    assert project.ran == {"A": 1}


def test_death_just_after_the_end_does_not_start_the_dag_over(project):
    project.dag("A")
    project.open("A")
    project.submit()
    *sound, last = project.journal.read_bytes().splitlines(keepends=True)
    assert b"RunReported" in last
    project.journal.write_bytes(b"".join(sound))
    assert "Nothing runs this time" in project.submit()
    assert project.ran == {"A": 1}
    assert "nothing is left to run" in project.submit(exits=1)
    assert project.ran == {"A": 1}


def test_a_job_whose_pool_died_is_ended_and_runs_again_without_a_retry(project):
    project.dag("A")
    project.start()
    job, pool = project.pids_of("A")
    project.crash()
    os.kill(pool, signal.SIGKILL)
    manager = project.start()
    until(lambda: project.ran["A"] == 2)
    assert identity(job) is None
    project.open("A")
    assert manager.wait() == 0
    assert [record["how"] for record in project.records("Interrupted")] == ["lost"]
    assert "spends no RETRY" in project.said


def test_a_job_that_kills_its_pool_is_not_tried_for_ever(project):
    project.write("d.dag", "JOB A {\nexecutable = killer.sh\n}\n")
    project.write("killer.sh", "#!/bin/sh\necho A >>ledger\nsleep 0.3\nkill -9 $PPID\nsleep 60\n")
    assert f"lost {MAX_LOSSES} times" in project.submit(exits=1)
    assert project.ran == {"A": MAX_LOSSES}


def test_an_edited_dag_is_matched_by_name_and_the_differences_shown(project):
    project.dag("ABC")
    project.open("A")
    project.start()
    project.await_records("NodeDone")
    removed, _ = project.pids_of("C")
    project.await_start("B")
    project.crash()
    project.dag("NBA")
    manager = project.start()
    until(lambda: identity(removed) is None)
    project.open("all")
    assert manager.wait() == 0
    assert project.ran == dict.fromkeys("ABCN", 1)
    assert "- JOB C gate.sub" in project.said
    assert "+ JOB N gate.sub" in project.said


def test_force_after_a_crash_removes_the_old_jobs_first(project):
    project.dag("A")
    project.start()
    old, _ = project.pids_of("A")
    project.crash()
    manager = project.start("-force")
    until(lambda: project.ran["A"] == 2)
    assert identity(old) is None
    project.open("A")
    assert manager.wait() == 0


def copy_unless_gone(source, target):
    with suppress(FileNotFoundError):  # a draft of the live manager's
        shutil.copy2(source, target)


def test_a_copied_run_goes_on_where_it_is_now_unless_the_original_still_runs(project, tmp_path_factory):
    project.open("all")
    project.write("B.sub", "executable = gate.sh\narguments = B\nhold = true\nqueue\n")
    project.write("d.dag", "JOB A gate.sub\nJOB B B.sub\nPARENT A CHILD B\n")
    project.submit("--detach")
    project.await_records("JobHeld")
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "copy"
    copy = Project(shutil.copytree(project.folder, elsewhere, copy_function=copy_unless_gone))
    assert "which still goes on" in copy.submit("-force", exits=1)
    project.run("stop")
    copy.run("release", "B")
    copy.submit()
    assert (project.ran, copy.ran) == ({"A": 1}, {"A": 1, "B": 1})
