import os

import pytest

from dagman.common.problems import InvalidInput
from dagman.language.dag import limits


def test_an_error_shows_its_word_and_the_nearest_name(problems):
    (problem,) = problems("JOB fetch_b j\nJOB align_b j\nPARENT fetch_b CHILD algin_b\n")
    assert str(problem).splitlines() == [
        'd.dag:3:22: error: no node is named "algin_b"',
        "  3 | PARENT fetch_b CHILD algin_b",
        "    |                      ^^^^^^^",
        '  Did you mean "align_b" (line 2)?',
    ]


def test_all_errors_come_at_once_in_the_order_of_the_file(problems):
    found = problems('VARS Z a="1"\nJOB A\nRETRY A many\nPARNET A CHILD A\nPRIORITY A 1\nJOB A j\n')
    assert [problem.place.line for problem in found] == [1, 2, 3, 4, 6]
    assert found[3].hint == "Did you mean PARENT?"


def test_a_cycle_is_shown_in_full_at_one_of_its_lines(problems):
    nodes = "".join(f"JOB {name} j\n" for name in "ZABCX")
    (problem,) = problems(f"{nodes}PARENT A Z CHILD B X\nWEAK PARENT B CHILD C\nPARENT C CHILD A\n")
    assert problem.message.endswith(": A -> B -> C -> A")
    assert problem.place.line == 8


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("JOB B b.sub # why", "a comment cannot follow"),
        ('JOB B "b.sub', "never closed"),
        ("JOB B b.sub NOPO", "Did you mean NOOP?"),
        ("JOB B {\nexecutable = x", "never closed"),
        ("SUBDAG B b.dag", "does not belong here"),
        ('VARS A x="1', "quotes do not match"),
        ('VARS A x="1", y="2"', "only blanks separate"),
        ("VARS A x=\u201c1 2\u201d", "curly quotes"),
        ("CATEGORY unused 2", "no node is named"),
        ("VARS A x", 'expected name="value"'),
        ("TOLERANCE A 101%", "from 0 to 100"),
        ("RETRY A 99999999999", "whole number"),
        ("WEAK A CHILD B", "WEAK PARENT"),
        ("DONE ALL_NODES", "cannot take ALL_NODES"),
        ("SPLICE S e.dag\nRETRY S 1", "is a splice"),
        ("CONNECT A A", "needs a splice"),
        ("INCLUDE d.dag", "includes itself"),
        ("SPLICE S d.dag", "splices itself"),
        ("INCLUDE .", "Is a directory"),
    ],
)
def test_a_fault_is_named(problems, line, words):
    assert words in str(problems(f"JOB A a.sub\n{line}\n", e="")[0])


@pytest.mark.parametrize("junk", ["JOB A a.sub\n".encode("utf-16"), b"\x7fELF\x02\x01\0\0\xff"])
def test_binary_junk_is_one_error(problems, junk):
    (problem,) = problems(junk)
    assert "not plain text" in problem.message


def test_an_endless_file_is_refused(problems):
    assert "not plain text" in problems("INCLUDE /dev/zero")[0].message


def test_a_pipe_is_refused_without_waiting_for_its_writer(problems, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "it is a pipe" in problems("INCLUDE pipe")[0].message


def test_a_number_that_loses_its_tail_gets_a_warning(read):
    (warning,) = read("JOB A j\nRETRY A 2.0\nPRIORITY A 1e+03").warnings
    assert warning.message.startswith('"1e+03" is read as 1')


def test_reading_stops_after_many_errors(problems):
    assert len(problems("nonsense\n" * 10_000)) == limits.PROBLEMS + 1


def test_splices_that_multiply_are_refused_before_they_are_read(problems):
    files = {f"s{level}": f"SPLICE L s{level + 1}.dag\nSPLICE R s{level + 1}.dag" for level in range(60)}
    (problem,) = problems("SPLICE S s0.dag", s60="JOB A a.sub", **files)
    assert "more than 200,000 files" in problem.message


def test_includes_are_bounded(problems, monkeypatch):
    files = {f"s{level}": f"INCLUDE s{level + 1}.dag\n" for level in range(200)}
    assert "nested more than 100" in problems("INCLUDE s0.dag", **files)[0].message
    monkeypatch.setattr(limits, "FILES", 500)
    doubling = {name: text * 2 for name, text in files.items()} | {"s40": ""}
    assert "more than 500 files" in problems("INCLUDE s0.dag", **doubling)[0].message


@pytest.mark.parametrize(
    "lines",
    [
        "DOT d.dag",
        "NODE_STATUS_FILE ./a.sub",
        "JOBSTATE_LOG log\nNODE_STATUS_FILE log",
        "SCRIPT DEBUG pre.sh ALL PRE A pre.sh",
        "SAVE_POINT_FILE A ./d.dag",
    ],
)
def test_a_report_may_not_replace_a_file_that_the_dag_needs(read, lines):
    with pytest.raises(InvalidInput, match=r"d\.dag:[23]: error: .* would write over"):
        read(f"JOB A a.sub\n{lines}\n")
