"""`dag check`, `dag submit`'s last words, and exit codes."""

import json
import re
import subprocess

import pytest

from tests.waiting import until


def test_a_failed_run_ends_with_cause_stderr_and_next_step(project):
    project.dag("ABC", "PARENT A CHILD B", "RETRY A 1")
    project.write("A.fails")
    project.open("all")
    said = project.submit(exits=1)
    assert "error: A failed: exit 3, after 2 attempts\n  | A is broken\n" in said
    assert "1 of 3 done: 1 failed, 1 blocked" in said
    assert 'run "dag submit d.dag" again' in said


def test_check_lists_all_that_cannot_work_and_runs_nothing(project):
    project.write("big.sub", "executable = gate.sh\nrequest_cpus = 100000\narguements = x\nqueue\n")
    project.write("inner.dag", "JOB X\n")
    project.dag(
        "A", "JOB B big.sub", "JOB C absent.sub", "SCRIPT PRE A gate.sub", "SUBDAG EXTERNAL S inner.dag"
    )
    said = project.run("check", "d.dag", exits=1)
    for words in (
        "100,000",
        "arguments",
        "absent.sub",
        "chmod +x gate.sub",
        "inner.dag:1",
        "4 errors, 1 warning",
    ):
        assert words in said
    assert not project.ran
    assert not project.journal.parent.exists()


def test_check_gives_the_shape(project):
    project.dag("ABCD", "PARENT A CHILD B C", "PARENT B C CHILD D")
    report = json.loads(project.run("check", "--json", "d.dag"))
    assert (report["ok"], report["shape"]) == (True, {"nodes": 4, "edges": 4, "depth": 3, "width": 2})


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["submit", "absent.dag"], 1, "cannot read absent.dag"),
        (["submit", "no/folder/d.dag"], 1, "cannot read no/folder/d.dag"),
        (["submit", "."], 1, "Is a directory"),
        (["submit", "-maxjosb", "1", "d.dag"], 1, "Did you mean -maxjobs?"),
        (["submit", "--nonsense", "d.dag"], 2, "--nonsense"),
        (["submit", "--backend", "slrum", "d.dag"], 1, 'Did you mean "slurm"?'),
        (["submit", "--memory", "lots", "d.dag"], 1, "memory"),
        (["submit", "-force"], 2, "name a DAG file"),
        (["status"], 1, "no DAGs have run"),
    ],
)
def test_bad_usage_is_explained(project, words, code, said):
    project.dag("A")
    assert said in project.run(*words, exits=code)
    assert not project.journal.parent.exists()


def test_names_and_output_cannot_steer_the_terminal(project):
    project.write("d.dag", "JOB \x1b[2J {\nshell = printf '\\033[31m' >&2; exit 1\nerror = err\n}\n")
    said = project.submit(exits=1) + project.run("status")
    assert "\\x1b[31m" in said
    assert "\x1b" not in said


def test_weak_edges_and_tolerance(project):
    project.write("four.sub", "shell = test $(Process) -ge $(failing)\nqueue 4\n")
    nodes = [
        f'JOB {name} four.sub\nVARS {name} failing="{count}"'
        for name, count in (("Ok", 2), ("Bad", 3), ("Both", 1))
    ]
    edges = ["WEAK PARENT Bad Both CHILD After", "WEAK PARENT Both CHILD Strong", "PARENT Both CHILD Strong"]
    project.dag(["After", "Strong"], *nodes, *edges, "TOLERANCE Ok 50%", "TOLERANCE Bad 2 WAIT")
    project.open("all")
    project.submit(exits=1)
    assert (project.ran, project.marked_done()) == ({"After": 1}, {"Ok", "Bad", "After"})


@pytest.mark.parametrize("name", ["my été.dag", "-x.dag", "it's; $HOME.dag"])
def test_a_suggested_command_works_as_printed(project, name):
    project.write(name, "JOB A gate.sub\n")
    project.open("all")
    project.write("A.fails")
    said = project.run("submit", f"./{name}", exits=1)
    (project.folder / "A.fails").unlink()
    command = re.search(r'run "(dag submit .*)" again', said)[1]
    assert subprocess.run(command, shell=True, cwd=project.folder, capture_output=True).returncode == 0
    assert project.ran == {"A": 2}


def test_the_suggested_command_keeps_the_files_backend_and_folder_of_the_run(project):
    project.write("dagman.toml", '[big]\ntype = "local"\n')
    project.write("a.dag", "JOB A gate.sub\n")
    project.write("b.dag", "JOB B gate.sub\n")
    project.open("all")
    fault = project.write("1.B.fails")
    said = project.run("submit", "--backend", "big", "-force", "a.dag", "b.dag", exits=1)
    assert 'run "dag submit --backend big a.dag b.dag" again: it' in said
    assert "other flags" in project.run(
        "submit", "-maxjobs", "1", "--backend", "big", "a.dag", "b.dag", exits=1
    )
    fault.unlink()
    (elsewhere := project.folder / "elsewhere").mkdir()
    status = subprocess.run(["dag", "status", "../a.dag"], cwd=elsewhere, capture_output=True, text=True)
    command = re.search(r'run "(cd .*)" again', status.stdout)[1]
    assert "on big" in subprocess.check_output(command, shell=True, cwd=elsewhere, text=True)
    assert project.ran == {"0.A": 1, "1.B": 3}


def test_a_release_of_no_nodes_only_takes_up_the_settings(project):
    project.dag("A")
    project.start()
    project.await_start("A")
    project.run("hold", "A")
    project.write("dagman.toml", "backned = 1\n")
    assert "backned" in project.run("release", exits=1)
    project.write("dagman.toml")
    assert "No node was released" in project.run("release")
    until(lambda: project.status()["counts"] == {"held": 1})
