"""What `dag check` says of files that are not there, and of commands that would be left out."""

import os

import pytest

LACKING = [
    ("executable = absent", "the program absent"),
    ("executable = sh", "Programs are not looked up on PATH"),
    ("executable = .", "is a folder"),
    ("executable = windows.sh", "has Windows line ends"),
    ("executable = orphan.sh", "the interpreter /no/such/shell"),
    ("initialdir = absent", "the folder absent"),
    ("input = absent", "the input absent"),
    ("transfer_input_files = windows.sh, *.txt", "takes no patterns"),
    ("transfer_common_input_files = absent/", "the input absent"),
    ("transfer_input_files = f$(n)\nqueue n in (" + "1 " * 30 + "2)", "the input f2"),
    ("queue x from absent", "cannot read absent"),
    ("include : absent", "cannot read absent"),
]


@pytest.fixture
def workflow(workflow):
    workflow.write("windows.sh", "#!/bin/sh\r\n", 0o755)
    workflow.write("orphan.sh", "#!/no/such/shell\n", 0o755)
    workflow.write("f1", "")
    return workflow


@pytest.mark.parametrize(("text", "words"), LACKING, ids=[words for _, words in LACKING])
def test_a_file_that_nothing_could_make_is_an_error(workflow, text, words):
    workflow.nodes("JOB N none NOOP", "PARENT N CHILD A", "PARENT A CHILD B", A=text, B="")
    (problem,) = workflow.problems()
    assert ": error: " in problem
    assert words in problem


@pytest.mark.parametrize(
    "earlier",
    [
        ["PARENT B CHILD A"],
        ["JOB N none NOOP", "PARENT B CHILD N", "PARENT N CHILD A"],
        ["SCRIPT PRE A /bin/true"],
        ["PROVISIONER P {\nexecutable = /bin/true\n}"],
    ],
    ids=["parent", "grandparent", "script", "provisioner"],
)
def test_a_file_that_may_yet_come_is_no_error(workflow, earlier):
    for text in (
        "executable = absent\ninitialdir = new\ninput = absent",
        "request_cpus = $(n)x\nqueue n matching *.n",
    ):
        workflow.nodes(*earlier, A=text, B="")
        assert all(
            problem.warning and "exist" not in problem.message for problem in workflow.check().problems
        )
    workflow.nodes(*earlier, A="queue x from absent", B="")
    (problem,) = workflow.problems()
    assert "warning: this file is not there yet" in problem


def test_no_parent_can_write_where_the_user_cannot(workflow, monkeypatch):
    # Root may write anywhere.
    monkeypatch.setattr(os, "access", lambda path, _: path.startswith(str(workflow.folder)))
    workflow.nodes("PARENT B CHILD A", A="executable = /usr/bin/pyhton\ninput = absent", B="")
    (problem,) = workflow.problems()
    assert "error: the program /usr/bin/pyhton" in problem


def test_what_precedes_a_sub_dag_precedes_its_nodes(workflow):
    workflow.write("inner.dag", "JOB X {\nexecutable = absent\n}\n")
    workflow.nodes("SUBDAG EXTERNAL S inner.dag", A="")
    assert len(workflow.problems()) == 1
    workflow.nodes("SUBDAG EXTERNAL S inner.dag", "PARENT A CHILD S", A="")
    assert workflow.problems() == []


@pytest.mark.parametrize(
    "text",
    [
        "input = absent\nhold = true",
        "input = absent\nnoop_job = true",
        "input = absent\ncron_minute = 5",
        "executable = prog.$$(Arch)",
        "output = new/folder/out",
        "transfer_input_files = $(name)\nqueue name from ls |",
        "transfer_plugins = shelf = f1\ntransfer_input_files = shelf://a/b",
        "manifest = false\nmanifest_dir = lists\narguments = $(manifest_dir)",
    ],
)
def test_a_job_that_can_run_passes_without_a_word(workflow, text):
    workflow.nodes(A=text)
    assert workflow.problems() == []


def test_what_a_program_would_print_causes_no_error(workflow):
    workflow.nodes(
        A="request_memory = $(size)G\nqueue size from echo 1 |", B="executable = $(p)\ninclude : echo p=x |"
    )
    assert all(problem.warning for problem in workflow.check().problems)


@pytest.mark.parametrize(
    "line", ["log_xml = true", "ToolDaemonCmd = /bin/true", '+Out = "x"', "remote_initialdir = /"]
)
def test_a_command_that_would_be_left_out_is_an_error(workflow, line):
    workflow.nodes(A=line)
    (problem,) = workflow.problems()
    assert "d.dag:1: error: only HTCondor runs" in problem
    assert not any("only HTCondor" in problem for problem in workflow.problems(backend="htcondor"))


def test_every_failing_clause_is_named_with_the_setting_that_mends_it(workflow):
    workflow.nodes(A='requirements = HasIt && Cpus > 0 && TARGET.Site == "lab" && Speed > 3 && !Busy')
    (problem,) = workflow.problems()
    setting = 'attributes = { HasIt = true, Site = "lab", Speed = 4, Busy = false }'
    assert f"under [local] in dagman.toml: {setting}" in problem
    assert "Cpus" not in problem
    workflow.write("dagman.toml", f"[local]\n{setting}")
    assert workflow.problems() == []
