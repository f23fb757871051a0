"""Messages reach files that others may read, so they show no value of a variable."""

import pytest

from dagman.common.problems import InvalidInput
from dagman.language.dag import read_dag
from tests.language.submit.node import ENVIRONMENT, Node


@pytest.mark.parametrize(
    "text",
    [
        'enviroment = "K=SECRET"',
        'environment = "K=SECRET',
        "environment = K=SECRET # note",
        'arguments = --key "SECRET"',
        "+PreEnvironment = K=SECRET SECRET",
        "export K=SECRET",
        "K: SECRET",
        "SECRET/SECRET==",
        "k = $(j:SECRET!)",
        "request_memory = $(key) !",
        "request_cpus = $ENV(KEY) 1",
        "own = SECRET\nuniverse = $(own)",
        "should_transfer_files = $(key)",
        "kill_sig = $(key)",
        "hold = $(key)",
        "+Key = a $(key)",
        "arguments = $INT($(key))",
        "arguments = $INT(1,$(key))",
        "if $(key)\nendif",
        "queue $(key)",
        "queue request_cpus in (-1SECRET)",
        "include : echo $(key) ! |",
    ],
)
def test_submit_files(tmp_path, monkeypatch, text):
    monkeypatch.setitem(ENVIRONMENT, "KEY", "SECRET")
    node = Node(tmp_path)
    try:
        node.jobs(text, before={"key": "SECRET"})
        problems = node.warnings
    except InvalidInput as error:
        problems = [*error.problems, *node.warnings]
    assert problems
    assert "SECRET" not in repr(problems)


def test_a_plain_value_is_still_quoted(tmp_path):
    assert '"8 gigs" is not an amount\n  2 | request_memory = 8 gigs' in str(
        Node(tmp_path).refusal("request_memory = 8 gigs")
    )


@pytest.mark.parametrize(
    "line",
    [
        'VARS B key="SECRET"',
        'VARS A key="SECRET',
        'VARS A key="SECRET", other="SECRET"',
        'VARS key="SECRET" other="1"',
        "VARS A SECRET",
        'VAR A key="SECRET"',
        'SECRET"',
        "ENV KEY=SECRET",
        "ENV SET KEY=SECRET;SECRET",
        "ENV SET SECRET",
        "KEY=SECRET",
        "SCRIPT PRE B run --key SECRET",
    ],
)
def test_dag_files(tmp_path, line):
    (tmp_path / "a.dag").write_text(f"JOB A a.sub\n{line}\n")
    with pytest.raises(InvalidInput) as caught:
        read_dag(["a.dag"], str(tmp_path))
    assert "SECRET" not in repr(caught.value.problems)
    assert caught.value.problems[0].place.line == 2
