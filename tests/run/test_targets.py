"""`dag submit --only`."""

import json

EDGES = ("PARENT A CHILD B X", "PARENT B CHILD C")


def test_only_runs_what_the_targets_need_and_a_later_run_the_rest(project):
    project.dag("ABCXY", *EDGES, "FINAL F gate.sub")
    project.open("all")
    forecast = json.loads(project.submit("--only", "B", "--dry-run", "--json"))
    assert ([each["node"] for each in forecast["would_run"]], forecast["would_not_run"]) == (
        ["A", "B", "F"],
        0,
    )
    assert '--only has left out 3 nodes. "dag submit d.dag" runs the rest.' in project.submit("--only", "B")
    assert project.ran == dict.fromkeys("ABF", 1)
    assert "left out by --only" in project.run("why", "C")
    project.submit("--only", "[X],C")
    project.submit()
    assert project.ran == dict.fromkeys("ABCXY", 1) | {"F": 3}


def test_a_target_may_be_an_output_file_and_a_wrong_one_starts_nothing(project):
    project.write(
        "m.sub",
        "shell = echo $(JOB) >>ledger; mkdir -p $(JOB).d\n"
        "output = $(JOB).out\ndag_expected_outputs = $(JOB).d\nqueue\n",
    )
    project.dag("", *(f"JOB {name} m.sub" for name in ("align", "call", "plot")), "SUBDAG EXTERNAL S s.dag")
    assert 'Did you mean "align"?' in project.submit("--only", "algin", exits=1)
    assert 'name "S"' in project.submit("--only", "S/inner", exits=1)
    assert not (project.folder / "d.dag.run").exists()
    project.submit("--only", "./align.out", "--only", "plot.d/figure.png")
    assert project.ran == {"align": 1, "plot": 1}


def test_a_changed_node_that_was_left_out_is_not_forgotten(project):
    project.write("e.sub", "shell = echo $(JOB)$(p) >>ledger\nqueue\n")
    lines = ["JOB A e.sub", "JOB B e.sub", "JOB Z e.sub", "PARENT A CHILD B"]
    project.dag("", *lines)
    project.submit()
    project.dag("", *lines, 'VARS A p="2"', 'VARS Z p="2"')
    project.write("ledger")
    project.submit("--only", "A")
    assert project.ran == {"A2": 1}
    assert "nothing is left to run" in project.submit("--only", "A", exits=1)
    project.submit()
    assert project.ran == {"A2": 1, "B": 1, "Z2": 1}
    project.submit("-force", "--only", "B")
    assert "nothing is left to run" in project.submit(exits=1)
    assert project.ran == {"A2": 2, "B": 2, "Z2": 1}


def test_the_targets_outlast_a_kill_but_not_a_failure(project):
    project.dag("ABCX", *EDGES)
    project.start("--only", "B")
    project.await_start("A")
    project.crash()
    project.write("B.fails")
    project.open("all")
    assert "dag submit --only=B d.dag" in project.submit(exits=1)
    assert project.ran == {"A": 1, "B": 1}
    (project.folder / "B.fails").unlink()
    project.submit()
    assert project.ran == {"A": 1, "B": 2, "C": 1, "X": 1}


def test_dag_rerun_reaches_a_finished_node_that_is_left_out(project):
    project.dag("AZ")
    project.open("Z")
    project.submit("--only", "Z")
    manager = project.start("--only", "A")
    project.await_start("A")
    project.run("rerun", "Z", "--yes")
    project.open("all")
    assert manager.wait() == 0
    assert project.ran == {"A": 1, "Z": 2}
