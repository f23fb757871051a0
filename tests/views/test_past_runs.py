"""Views know of all earlier runs, and read only the latest."""

import json
import os

import pytest

from dagman.journal import file as journal
from dagman.journal import past_runs
from dagman.journal.attempts import attempts_in
from dagman.journal.durations import Durations
from dagman.journal.past_runs import all_durations
from dagman.views.why.attempts import record_of
from tests.views.recorded import Fate, record_run


@pytest.fixture
def folder(project):
    """`old` ran in the first run alone, `every` in all five, and `never` in none."""
    text = "JOB every j.sub\nRETRY every 1\nJOB never j.sub\nPARENT every CHILD never\nJOB old j.sub"
    record_run(project.folder, text, lambda name, _: Fate(7) if name == "old" else Fate(code=2, stderr="bad"))
    for number in range(4):
        made = record_run(project.folder, f"{text} DONE", lambda *_, code=number + 1: Fate(code=code))
    return made


def index_files(folder):
    return sorted(os.path.join(folder.path, name) for name in os.listdir(folder.path) if "index" in name)


def assert_agrees_with_the_journal(project, folder):
    attempts = list(attempts_in(journal.read_facts(folder.journal)))
    for node in ("every", "old", "never"):
        expected = [record_of(each) for each in attempts if each.node == node]
        assert project.data("why", node)["attempts"] == json.loads(json.dumps(expected))
    assert all_durations(folder).seen == Durations(attempts).seen


def test_views_read_no_earlier_run_once_it_is_indexed(project, folder, monkeypatch):
    assert_agrees_with_the_journal(project, folder)
    decoded, decode_all = [], journal.decode_all
    monkeypatch.setattr(journal, "decode_all", lambda lines: decoded.extend(lines) or decode_all(lines))
    assert len(project.data("why", "every")["attempts"]) == 10
    assert "was not kept" in project.view("logs", "old")
    assert "has not run" in project.view("logs", "never")
    project.write("d.dag", "JOB old j.sub\n")
    assert project.data("submit", "--dry-run", "--order", "critical-path", "-force", "d.dag")["seconds"] == 7
    assert len({line for line in decoded if b"RunStarted" in line}) == 1
    assert [os.stat(file).st_mode & 0o777 for file in index_files(folder)] == [0o600] * 2


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: bytes(len(old)), lambda old: old[9:] + old[:9]]
)
@pytest.mark.parametrize("which", [0, 1])
def test_a_damaged_index_is_made_again(project, folder, which, damage):
    project.view("why", "old")
    with open(index_files(folder)[which], "r+b") as file:
        text = damage(file.read())
        file.seek(0)
        file.truncate(file.write(text))
    assert_agrees_with_the_journal(project, folder)


def test_an_index_of_another_journal_is_not_believed(project, folder):
    project.view("why", "old")
    os.unlink(folder.journal)
    for _ in range(9):
        record_run(project.folder, "JOB every j.sub\nJOB old j.sub\nJOB never j.sub\n", lambda *_: Fate(3))
    assert_agrees_with_the_journal(project, folder)


def test_views_work_where_the_index_cannot_be_written(project, folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(past_runs, "_open_privately", refuse)
    assert_agrees_with_the_journal(project, folder)
    assert index_files(folder) == []


def test_each_run_indexes_the_one_before_and_old_logs_stay_in_reach(project):
    enough_to_index = (f"JOB n{number} none.sub NOOP" for number in range(1500))
    project.dag("AB", "PARENT A CHILD B", *enough_to_index)
    project.open("all")
    project.write("B.fails")
    for _ in range(3):
        project.submit(exits=1)
    files = sorted(project.journal.parent.glob("index.*"))
    before = [file.read_bytes() for file in files]
    project.write("A.err", "from the first run\n")
    assert project.view("logs", "A").splitlines()[1:] == ["from the first run"]
    assert len(project.data("why", "B")["attempts"]) == 3
    assert (len(files), [file.read_bytes() for file in files]) == (2, before)
