"""The same rule holds for a run whose manager died."""

import json

import pytest

from tests.run.project import Project


@pytest.fixture
def crashed(tmp_path):
    """A and Z are done, and B runs."""
    project = Project(tmp_path)
    project.write("gate.sub", "executable = gate.sh\narguments = $(JOB) $(p)\nqueue\n")
    project.dag("ABZ", "PARENT A CHILD B")
    project.open("A", "Z")
    project.start()
    project.await_start("B")
    project.await_records("NodeDone", 2)
    project.crash()
    yield project
    project.tidy_up()


@pytest.mark.parametrize(
    ("edited", "flag", "twice"),
    [("A", "--redo-changed", "AB"), ("B", "--redo-changed", "B"), ("A", "--keep-finished", "")],
)
def test_a_change_needs_an_answer(crashed, edited, flag, twice):
    crashed.dag("ABZ", "PARENT A CHILD B", f'VARS {edited} p="new"')
    assert f"{edited}: its command changed" in crashed.submit(exits=1)
    preview = json.loads(crashed.submit("--dry-run", "--json", flag))
    assert preview["reasons"].keys() == {"B", *twice}
    crashed.open("all")
    crashed.submit(flag)
    assert crashed.ran == {name: 1 + (name in twice) for name in "ABZ"}
    assert "nothing is left to run" in crashed.submit(exits=1)


def test_an_input_that_changed_under_a_job_needs_an_answer(tmp_path):
    project = Project(tmp_path)
    project.write("in", "1")
    project.write("gate.sub", "executable = gate.sh\narguments = $(JOB)\ndag_inputs = in\nqueue\n")
    project.dag("A")
    project.start()
    try:
        project.await_start("A")
        project.crash()
        project.write("in", "22")
        assert "A: its input in changed" in project.submit(exits=1)
        project.open("all")
        project.submit("--redo-changed")
        assert project.ran == {"A": 2}
    finally:
        project.tidy_up()
