"""A failed node does not repeat those of its jobs that succeeded."""

import pytest

JOB = '#!/bin/sh\necho "$1" >>ledger\n[ "$1" != 2 ] || [ -e mended ] || exit 1\necho made >"out.$1"\n'
ALL, ONLY_FAILED = "0123", "2"


def write(project, *lines, commands=""):
    project.write("job", JOB).chmod(0o755)
    project.write("a.sub", f"executable = job\narguments = $(Process) $(p)\n{commands}\nqueue 4\n")
    project.write("d.dag", "\n".join(["JOB A a.sub", "TOLERANCE A 0 WAIT", *lines, ""]))


def ran_since(project):
    ran = "".join(sorted(each for each in project.ran.elements() if each.isdigit()))
    project.write("ledger")
    return ran


def test_later_runs_repeat_only_the_failed_job_and_status_counts_them(project):
    write(project, "SCRIPT POST A post $RETURN $JOB_COUNT $EXIT_CODE_LIST", commands="log = log.$(Cluster)")
    project.write("post", '#!/bin/sh\necho "$@" >posted\nexit $1\n').chmod(0o755)
    project.submit(exits=1)
    assert ran_since(project) == ALL
    assert project.status()["jobs"] == [{"node": "A", "total": 4, "succeeded": 3, "unfinished": 0}]
    assert "3 of 4 succeeded, 1 did not" in project.run("status")
    project.submit(exits=1)
    assert ran_since(project) == ONLY_FAILED
    project.write("mended")
    project.submit()
    assert ran_since(project) == ONLY_FAILED
    assert (project.folder / "posted").read_text() == "0 4 0,0,0,0\n"
    project.submit("-force")
    assert ran_since(project) == ALL


@pytest.mark.parametrize(
    "lines, commands, between, flags, expected",
    [
        (["SCRIPT PRE A /bin/true"], "", "", [], ALL),
        ([], "output = said.$(Cluster).$(Process)", "", [], ALL),
        ([], "", "vars", [], ALL),
        ([], "", "", ["-force"], ALL),
        ([], "dag_expected_outputs = out.$(Process)", "delete", [], "12"),
        (["JOB P {\nexecutable = /bin/true\n}", "PARENT P CHILD A"], "", "parent", [], ALL),
    ],
    ids=["pre", "cluster", "changed", "force", "output-gone", "parent-ran"],
)
def test_when_jobs_that_succeeded_do_run_again(project, lines, commands, between, flags, expected):
    write(project, *lines, commands=commands)
    if between == "delete":
        project.write("out.2")  # or the failed job would be held for the lack of it
    project.submit(exits=1)
    assert ran_since(project) == ALL
    project.write("mended")
    if between == "vars":
        project.write("d.dag", (project.folder / "d.dag").read_text() + 'VARS A p="other"\n')
    elif between == "delete":
        (project.folder / "out.1").unlink()
    elif between == "parent":
        project.run("rerun", "P", "--yes")
    project.submit(*flags)
    assert ran_since(project) == expected


def test_retry_repeats_all_jobs_also_around_a_sub_dag(project):
    write(project, "RETRY A 1")
    (project.folder / "d.dag").rename(project.folder / "inner.dag")
    project.dag("", "SUBDAG EXTERNAL S inner.dag", "RETRY S 1")
    project.submit(exits=1)
    assert ran_since(project) == "".join(sorted(ALL * 4))
    project.write("mended")
    project.submit()
    assert ran_since(project) == ONLY_FAILED


def test_dag_rerun_repeats_only_the_failed_job_also_after_a_kill(project):
    write(project, "JOB K gate.sub")
    project.start()
    project.await_records("NodeFailed")
    project.crash()
    assert ran_since(project) == ALL
    manager = project.start()
    project.await_records("ManagerStarted", 2)
    project.write("mended")
    project.run("rerun")
    project.await_records("NodeDone")
    assert ran_since(project) == ONLY_FAILED
    project.run("rerun", "A", "--yes")
    project.await_records("NodeDone", 2)
    project.open("all")
    assert manager.wait() == 0
    assert ran_since(project) == ALL


def test_jobs_that_ended_before_a_stop_are_kept(project):
    project.write("g.sub", "executable = gate.sh\narguments = $(Process)\nqueue 3\n")
    project.dag("", "JOB A g.sub")
    project.open("0", "1")
    manager = project.start()
    project.await_start("2")
    project.await_records("Ended", 2)
    project.run("stop")
    assert manager.wait() == 1
    project.open("all")
    project.submit()
    assert project.ran == {"0": 1, "1": 1, "2": 2}
