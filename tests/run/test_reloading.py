"""A live run takes up edited files: by `dag reload`, `dag rerun` and `dag release`."""

import json

from tests.waiting import until

ECHO = "shell = echo $(JOB)=$(p) >> echoed\nqueue\n"


def echoed(project):
    return (project.folder / "echoed").read_text().split()


def test_new_nodes_join_a_live_run_whose_jobs_go_on_and_views_follow(project):
    project.dag("ABX", "PARENT A CHILD B X", "JOBSTATE_LOG steps")
    manager = project.start()
    pids = project.pids_of("A")
    assert "Nothing has changed" in project.run("reload")
    project.dag("NMBA", "PARENT A N CHILD B", "PARENT B CHILD M", "JOBSTATE_LOG steps")
    preview = json.loads(project.run("reload", "--dry-run", "--json"))
    assert (sorted(preview["nodes"]), project.status()["total"]) == (["B", "M", "N", "X"], 3)
    assert "2 nodes added, 1 node removed." in project.run("reload")
    project.await_running("N")
    project.write("d.dag", "nonsense\n")  # views go by what the run read
    project.open("A")
    project.await_records("NodeDone")
    assert "N is running" in project.run("why", "B")
    assert "waiting" in project.run("status", "--state", "waiting", "--json")
    project.open("all")
    assert manager.wait() == 0
    assert (project.ran, project.pids_of("A")) == (dict.fromkeys("ABMN", 1), pids)
    assert [row["node"] for row in json.loads(project.run("report", "--json"))["nodes"]] == list("NMBA")
    steps = [line.split() for line in (project.folder / "steps").read_text().splitlines()]
    assert len({line[-1] for line in steps if line[1] == "A"}) == 1  # one attempt, under one number
    assert json.loads(project.run("history", "--json", "d.dag"))[0]["nodes"] == 4


def test_a_reload_survives_a_kill_with_the_holds_and_limits_before_it(project):
    project.dag("AB", "PARENT A CHILD B")
    project.start()
    project.await_start("A")
    project.run("hold", "B")
    project.dag("CAB", "PARENT A CHILD B")
    project.run("reload")
    project.await_start("C")
    project.crash()
    assert project.status()["total"] == 3
    assert "no live manager" in project.run("reload", exits=1)
    project.open("all")
    manager = project.start()
    project.await_records("NodeDone", 2)
    assert project.run("status", "--state", "held").startswith("B\theld by dag hold")
    project.run("release", "B")
    assert manager.wait() == 0
    assert project.ran == dict.fromkeys("ABC", 1)


def test_a_reload_that_would_drop_a_running_job_or_cannot_be_read_changes_nothing(project):
    project.dag("A")
    manager = project.start()
    project.await_start("A")
    project.dag("B")
    assert 'the node "A" is under way, and is gone from d.dag' in project.run("reload", exits=1)
    project.dag("AB", "PARENT A CHILD Z")
    assert "d.dag:3" in project.run("reload", exits=1)
    project.open("all")
    assert manager.wait() == 0
    assert project.ran == {"A": 1}


def test_edits_reach_queued_jobs_and_the_reply_names_those_that_they_do_not(project):
    def write(value, *more):
        project.dag(
            "R",
            *(f'JOB {name} e.sub\nVARS {name} p="{value}"' for name in "DQP"),
            f'VARS R p="{value}"',
            *more,
        )

    project.write("e.sub", ECHO)
    write("old", "PRIORITY D 2", "PRIORITY R 1")
    manager = project.start("--cpus", "1")
    project.await_running("R")
    project.await_records("NodeDone")
    write("new", "JOB N e.sub", "PRIORITY N -1", "PARENT N CHILD P")
    said = project.run("reload")
    assert 'will stay running: "dag rerun d.dag R"' in said and 'will stay done: "dag rerun d.dag D"' in said
    project.await_records("Interrupted", 2)  # the pool has given back Q and P
    project.open("all")
    assert manager.wait() == 0
    assert (sorted(echoed(project)), project.ran) == (["D=old", "N=", "P=new", "Q=new"], {"R": 1})
    assert echoed(project).index("N=") < echoed(project).index("P=new")


def test_a_running_sub_dag_is_reloaded_and_a_raised_limit_counts(project):
    inner = "JOB A gate.sub\nJOB B gate.sub\nCATEGORY ALL_NODES c\nMAXJOBS c {}\n"
    project.write("inner.dag", inner.format(1))
    project.dag("", "SUBDAG EXTERNAL S inner.dag")
    manager = project.start()
    project.await_start("A")
    project.write("inner.dag", "JOB C gate.sub\n" + inner.format(3))
    assert "S/C" in project.run("reload")
    project.await_start("B", "C")
    project.open("all")
    assert manager.wait() == 0
    assert project.ran == dict.fromkeys("ABC", 1)


def test_rerun_goes_by_todays_variables_edges_and_retries(project):
    project.write("e.sub", ECHO)
    project.write("F.fails")
    project.open("F")
    project.dag("KF", 'JOB A e.sub\nVARS A p="old"', "JOB B e.sub")
    manager = project.start()
    project.await_records("NodeDone", 2)
    project.await_records("NodeFailed")
    project.dag("KF", 'JOB A e.sub\nVARS A p="new"', "JOB B e.sub", "PARENT A CHILD B F", "RETRY F 1")
    assert "Add --yes" in project.run("rerun", "A", exits=1)
    assert "3 nodes to run again" in project.run("rerun", "A", "--yes")
    until(lambda: project.ran["F"] == 3, "F has run with its new retry")
    project.open("all")
    assert manager.wait() == 1
    assert echoed(project)[2:] == ["A=new", "B="]


def test_an_edit_says_that_it_ends_with_the_run_or_changes_nothing(project):
    project.dag("AB", "PARENT A CHILD B", "PRIORITY B 3")
    manager = project.start()
    project.await_start("A")
    for same in ("priority=3", "unused=1", "executable=gate.sh"):
        assert "changes nothing" in project.run("edit", "B", same), same
    assert "until this run ends" in project.run("edit", "B", "request_memory=64M")
    assert "changes nothing" in project.run("edit", "B", "request_memory=64M")
    project.open("all")
    assert manager.wait() == 0


def test_an_edited_submit_file_reaches_a_queued_node_even_with_another_number_of_jobs(project):
    project.write("e.sub", ECHO)
    project.dag("R", "JOB D e.sub", "JOB Q e.sub", "PRIORITY D 2", "PRIORITY R 1")
    manager = project.start("--cpus", "1")
    project.await_running("R")
    project.await_records("NodeDone")
    project.write("e.sub", ECHO.replace("$(p)", "$(Process)").replace("queue", "queue 2"))
    said = project.run("reload")
    assert "count for 1 node" in said and 'will stay done: "dag rerun d.dag D"' in said
    project.await_records("Interrupted")  # the pool has given back Q
    project.open("all")
    assert manager.wait() == 0
    assert echoed(project) == ["D=", "Q=0", "Q=1"]
