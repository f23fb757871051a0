"""Between the crash and the restart, the DAG, the flags or the surroundings have changed."""

import json
import os
import stat
import subprocess

from dagman._backends.worker.system.processes import identity
from dagman.run.notify import Notifier
from tests.waiting import until


def test_flags_that_are_left_out_keep_their_latest_value(project):
    project.dag("ABC")
    project.start("-maxjobs", "1", "-insert_env", "KEY=hunter2", "--notify", "true")
    project.await_start("A")
    project.crash()
    assert "-insert_env KEY" in project.submit(exits=1)
    project.start("-maxjobs", "2", "-insert_env", "KEY=hunter2")
    project.await_start("B")
    project.crash()
    manager = project.start("-insert_env", "KEY=hunter2")
    project.await_records("ManagerStarted", 3)
    until(lambda: [each["reason"] for each in project.status()["groups"]] == ["-maxjobs is reached (2 of 2)"])
    project.open("all")
    assert manager.wait() == 0
    assert "goes on without it" in project.said
    assert "hunter2" not in project.journal.read_text()


def test_nodes_marked_done_meanwhile_count_once_and_a_changed_kind_runs_afresh(project):
    project.write("inner.dag", "JOB X gate.sub\n")
    project.dag("AFBC", "SUBDAG EXTERNAL S inner.dag", "PARENT A F B CHILD C")
    project.write("F.fails")
    project.open("A", "F", "C")
    project.start()
    project.await_records("NodeDone")
    project.await_records("NodeFailed")
    inner_job, _ = project.pids_of("X")
    project.crash()
    project.dag("BCS", "JOB A gate.sub DONE", "JOB F gate.sub DONE", "PARENT A F B CHILD C")
    manager = project.start()
    project.await_start("S")
    assert "C" not in [record["node"] for record in project.records("Submitted")]
    until(lambda: identity(inner_job) is None)
    project.open("all")
    assert (manager.wait(), project.ran) == (0, dict.fromkeys("AFBCSX", 1))


def test_stop_removes_jobs_and_keeps_results_though_the_dag_cannot_be_read(project):
    inner = project.write("inner.dag", "JOB X gate.sub\nJOB Y gate.sub\n")
    project.dag("", "SUBDAG EXTERNAL S inner.dag")
    project.start()
    (ending, _), (running, _) = project.pids_of("X"), project.pids_of("Y")
    project.crash()
    project.open("X")
    until(lambda: identity(ending) is None)
    inner.rename(project.folder / "away")
    assert 'the sub-DAG of "S" is under way' in project.submit(exits=1)
    assert "its jobs are removed" in project.run("stop")
    assert identity(running) is None
    assert "run on" not in project.run("status")
    (project.folder / "away").rename(inner)
    project.open("all")
    project.submit()
    assert project.ran == {"X": 1, "Y": 2}


def test_commands_at_once_to_a_dead_manager_all_count_and_a_drain_does_not_wait(project):
    project.dag("ABCD", "PARENT A CHILD B C D")
    project.start()
    project.await_start("A")
    project.crash()
    commands = [("hold", "B"), ("hold", "C"), ("hold", "D"), ("stop", "--drain")]
    senders = [subprocess.Popen(["dag", *words], cwd=project.folder) for words in commands]
    assert [sender.wait() for sender in senders] == [0] * 4
    assert len(project.records("NodesHeld")) == 3
    project.open("all")
    project.submit(exits=1)
    assert project.marked_done() == {"A"}


def test_secrets_stay_out_of_the_copy_and_the_differences(project):
    project.dag("A", "ENV SET KEY=hunter2")
    (project.folder / "d.dag").chmod(0o600)
    project.start()
    project.await_start("A")
    project.crash()
    assert stat.S_IMODE((project.journal.parent / "dag.copy").stat().st_mode) == 0o600
    project.dag("A", "ENV SET KEY=hunter3")
    project.open("all")
    said = project.submit()
    assert "+ ENV SET KEY=..." in said
    assert "hunter" not in said


def test_the_notify_command_is_told_no_password(tmp_path):
    told = tmp_path / "told"
    Notifier(f'echo "$DAG_MESSAGE" >{told}', "d.dag", print).ended("failed", 1, "no ftp://me:hunter2@host/x")
    assert told.read_text() == "no ftp://host/x\n"


def test_output_that_goes_nowhere_does_not_change_the_exit_code(project):
    project.dag("A")
    project.open("A")
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    reader, writer = os.pipe()
    os.close(reader)
    assert project.start(stdout=writer, env=buffered).wait() == 0
    os.close(writer)
    assert subprocess.run("dag submit -f d.dag <&- >&- 2>&-", shell=True, cwd=project.folder).returncode == 0
    from_nowhere = f"mkdir gone && cd gone && rmdir ../gone && dag why {project.folder}/d.dag --json"
    assert (
        json.loads(subprocess.check_output(from_nowhere, shell=True, cwd=project.folder))["state"]
        == "succeeded"
    )
