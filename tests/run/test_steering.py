import json
import os

from dagman._backends.worker.system.processes import identity
from tests.waiting import until


def test_pause_survives_a_restart_and_resume_ends_it(project):
    project.dag("AB", "PARENT A CHILD B")
    project.start()
    project.await_start("A")
    assert "Paused" in project.run("pause")
    project.crash()
    project.open("all")
    manager = project.start()
    project.await_records("NodeDone")
    assert (project.status()["state"], project.ran) == ("paused", {"A": 1})
    assert project.run("why", "B").count("dag resume") == 1
    project.run("resume")
    assert (manager.wait(), project.ran) == (0, {"A": 1, "B": 1})


def test_the_halt_file_ends_the_run_once_nothing_runs(project):
    project.dag("AB", "PARENT A CHILD B")
    manager = project.start()
    project.await_start("A")
    project.write("d.dag.halt")
    project.open("all")
    assert (manager.wait(), project.marked_done(), project.ran) == (1, {"A"}, {"A": 1})
    project.submit()
    assert project.ran == {"A": 1, "B": 1}


def test_stop_removes_the_jobs_and_drain_lets_them_finish(project):
    project.dag("AB", "PARENT A CHILD B")
    manager = project.start()
    job, _ = project.pids_of("A")
    project.run("stop")
    assert (manager.wait(), identity(job), project.marked_done()) == (1, None, set())
    manager = project.start()
    project.await_records("Started", 2)
    project.run("stop", "--drain")
    project.open("all")
    assert (manager.wait(), project.marked_done(2), project.ran) == (1, {"A"}, {"A": 2})


def test_stop_reaches_the_jobs_of_a_dead_manager(project):
    project.dag("A")
    project.start()
    job, _ = project.pids_of("A")
    project.crash()
    assert "Its manager was dead" in project.run("stop")
    assert (identity(job), project.status()["state"]) == (None, "stopped")


def test_limits_change_live_survive_a_restart_and_kill_nothing(project):
    project.dag("ABCD", "CATEGORY ALL_NODES c", "MAXJOBS c 1")
    project.start()
    project.await_start("A")
    assert "limited to 3 (was 1)" in project.run("throttle", "--category", "c=3")
    project.await_start("B", "C")
    project.run("throttle", "--maxjobs", "1")
    project.crash()
    manager = project.start()
    project.open("A", "B")
    project.await_records("NodeDone", 2)
    assert len(project.records("Submitted")) == 3
    project.open("all")
    assert (manager.wait(), project.ran) == (0, dict.fromkeys("ABCD", 1))


def test_held_nodes_are_edited_and_released_by_their_reason(project):
    project.write("d.dag", "JOB A in.sub\nJOB B in.sub\n")
    project.write("in.sub", "executable = /bin/cat\ninput = absent\noutput = $(JOB).out\nqueue\n")
    project.write("present", "mended")
    project.submit("--detach")
    project.await_records("JobHeld", 2)
    assert "nothing was changed" in project.run("edit", "A", "request_memory=8 elephants(", exits=1)
    assert 'Did you mean "request_memory"?' in project.run("edit", "A", "request_memroy=8G", exits=1)
    assert "2 nodes edited" in project.run("edit", "--reason", "absent", "input=present")
    assert json.loads(project.run("release", "--state", "held", "--json"))["nodes"] == ["A", "B"]
    project.run("wait")
    assert (project.folder / "B.out").read_text() == "mended"


def test_hold_stops_a_running_job_and_release_starts_it_again(project):
    project.dag(["fit_1", "fit_2", "other"])
    manager = project.start()
    job, _ = project.pids_of("fit_1")
    project.await_start("fit_2", "other")
    assert 'Did you mean "fit_' in project.run("hold", "fti_1", exits=1)
    project.run("hold", "d.dag", "fit_*")
    project.await_records("Interrupted", 2)
    assert identity(job) is None
    project.open("all")
    project.await_records("NodeDone")
    project.run("release", "fit_*")
    assert (manager.wait(), project.ran) == (0, {"fit_1": 2, "fit_2": 2, "other": 1})


def test_an_edited_priority_and_retry_count_take_effect(project):
    project.dag("ABC")
    project.write("C.fails")
    manager = project.start("-maxjobs", "1")
    project.await_start("A")
    project.run("edit", "C", "priority=5", "retry=1")
    project.open("all")
    assert manager.wait() == 1
    assert (project.folder / "ledger").read_text().split() == list("ACCB")


def test_failed_nodes_run_again_while_the_rest_runs_on(project):
    project.dag("ABL", "PARENT A CHILD B")
    broken = project.write("A.fails")
    project.open("A", "B")
    manager = project.start()
    project.await_records("NodeFailed")
    os.unlink(broken)
    project.run("rerun")
    project.await_files("ended", "B")
    project.open("L")
    assert (manager.wait(), project.ran) == (0, {"A": 2, "B": 1, "L": 1})


def test_rerunning_finished_work_shows_it_first_live_and_after_the_end(project):
    project.dag("ABCL", "PARENT A CHILD B", "PARENT B CHILD C")
    project.open(*"ABC")
    manager = project.start()
    project.await_records("NodeDone", 3)
    assert json.loads(project.run("rerun", "B", "--dry-run", "--json"))["nodes"] == ["B", "C"]
    assert "Add --yes" in project.run("rerun", "B", exits=1)
    assert not project.records("NodesReset")
    project.run("rerun", "B", "--yes")
    until(lambda: project.ran["C"] == 2)
    project.open("L")
    assert manager.wait() == 0
    project.run("rerun", "C", "--yes")
    assert 'left for the next "dag submit"' in project.run("why", "C")
    project.submit()
    assert project.ran == {"A": 1, "B": 2, "C": 3, "L": 1}


def test_a_node_inside_a_sub_dag_is_steered_by_its_path(project):
    project.write("inner.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.dag("", "SUBDAG EXTERNAL S inner.dag")
    manager = project.start()
    project.await_start("X")
    project.run("hold", "S/Y")
    project.open("all")
    until(
        lambda: (
            [group["nodes"] for group in project.status()["groups"] if group["state"] == "held"] == [["S/Y"]]
            and project.records("NodeDone")
        )
    )
    assert project.ran == {"X": 1}
    project.run("release", "S")
    assert manager.wait() == 0


def test_a_command_to_a_dead_manager_waits_in_the_journal(project):
    project.dag("AB", "PARENT A CHILD B")
    project.start()
    project.await_start("A")
    project.crash()
    assert "goes on with this" in project.run("edit", "B", "arguments=edited")
    project.open("all")
    project.submit()
    assert project.ran == {"A": 1, "edited": 1}
    assert "is not running" in project.run("pause", exits=1)


def test_a_sub_dag_goes_on_if_it_failed_and_starts_over_if_its_input_changes(project):
    project.write("deep.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.write("inner.dag", "SUBDAG EXTERNAL T deep.dag\n")
    project.dag("PL", "SUBDAG EXTERNAL S inner.dag", "PARENT P CHILD S")
    project.write("Y.fails")
    project.open(*"PXY")
    manager = project.start("-force")
    project.await_records("NodeFailed", 3)
    project.run("rerun")
    project.await_records("NodeFailed", 6)
    assert (project.ran["X"], project.ran["Y"]) == (1, 2)
    project.run("rerun", "P", "--yes")
    project.open("L")
    assert (manager.wait(), project.ran["X"]) == (1, 2)
    project.run("rerun", "P", "--yes")
    project.submit(exits=1)
    assert project.ran["X"] == 3


def test_edits_reach_a_sub_dag_that_has_failed_or_not_begun(project):
    project.write("inner.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.write("later.dag", "JOB Z gate.sub\n")
    project.dag("L", "SUBDAG EXTERNAL S inner.dag", "SUBDAG EXTERNAL T later.dag", "PARENT L CHILD T")
    project.write("X.fails")
    project.open("X")
    project.start()
    project.await_records("NodeFailed", 2)
    assert project.run("edit", "S/X", "arguments=mended").split()[-1] == "S/X"
    assert 'Name "T"' in project.run("edit", "T/Z", "arguments=edited", exits=1)
    project.run("edit", "T", "arguments=edited")
    project.run("rerun")
    project.crash()
    project.open("all")
    project.submit()
    assert project.ran == dict.fromkeys(["L", "X", "mended", "Y", "edited"], 1)


def test_holds_and_edits_inside_a_sub_dag_outlast_its_retry_and_a_crash(project):
    project.write("inner.dag", "JOB X gate.sub\nJOB Y gate.sub\nPARENT X CHILD Y\n")
    project.dag("", "SUBDAG EXTERNAL S inner.dag", "RETRY S 1")
    project.write("X.fails")
    project.start()
    project.await_start("X")
    project.run("hold", "S/Y")
    project.run("edit", "S", "arguments=new$(JOB)")
    project.open("X")
    project.await_start("newX")
    project.crash()
    project.open("all")
    manager = project.start()
    project.await_records("NodeDone")
    assert "1 node released" in project.run("release", "S/Y")
    assert (manager.wait(), project.ran) == (0, {"X": 1, "newX": 1, "newY": 1})


def test_a_halted_run_says_so_and_a_stop_gets_past_a_held_final_node(project):
    project.dag("A", "FINAL F gate.sub")
    project.open("F")
    manager = project.start()
    project.await_start("A")
    (project.journal.parent / "inbox").rmdir()
    project.write("d.dag.halt")
    project.await_records("DagHalted")
    assert "while d.dag.halt is there" in project.run("resume")
    until(lambda: "Remove d.dag.halt" in project.run("status"))
    project.run("hold", "*")
    project.run("stop")
    assert (manager.wait(), project.ran) == (1, {"A": 1, "F": 1})


def test_a_stop_of_a_detached_run_gives_up_on_a_final_job_that_cannot_start(project):
    project.dag("A", "FINAL F {\nexecutable = /bin/cat\ninput = absent\n}")
    project.submit("--detach")
    project.await_start("A")
    project.run("stop")
    assert project.status()["state"] == "stopped"


def test_a_service_does_not_keep_the_only_cpu_from_the_nodes_that_it_serves(project):
    project.dag("A", "SERVICE S gate.sub", "SCRIPT PRE A gate.sh first")
    manager = project.start("--cpus", "1")
    project.await_start("S")
    project.open("first", "A")
    assert manager.wait() == 0


def test_a_job_that_is_held_between_two_starts_is_given_up(project):
    project.write("d.dag", "JOB A {\nexecutable = /bin/true\nhold = true\n}\n")
    assert "submitted on hold" in project.submit("--starts-per-second", "0.5", exits=1)
