import os
import stat

import pytest

from dagman.backend import Ended
from dagman.folder.permissions import mode_like
from dagman.journal.file import JournalWriter, read_facts
from dagman.journal.redaction import redacted
from tests.waiting import until


def open_files_with(text, folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o044)
    return {path.name for path in files if text.encode() in path.read_bytes()}


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("job 2 of 3: killed by SIGKILL", "job 2 of 3: killed by SIGKILL"),
        ("cannot open /a/hunter2: No such file or directory", "cannot open ... No such file or directory"),
        ('"K=hunter2 and 48151623" is invalid', "... and ... is invalid"),
        ("https://me:pw@host/x?sig=1 hunter: exit 3", "... exit 3"),
    ],
)
def test_a_redacted_text_has_only_our_own_words_and_small_numbers(text, public):
    assert redacted(text) == public


def test_an_edit_and_a_failure_survive_a_restart_and_stay_private(project):
    project.write("env.sub", "shell = echo $K >got\nqueue\n")
    project.write("fails.sub", "shell = until [ -e go ]; do sleep 0.05; done; cat key >&2; exit 3\nqueue\n")
    project.write("key", "SECRETprinted").chmod(0o600)
    project.dag("A", "JOB B env.sub", "JOB F fails.sub", "PARENT A CHILD B")
    project.start()
    project.await_records("Started", 2)
    project.run("edit", "B", "environment=K=SECRETedited")
    project.crash()
    project.write("go")
    until(lambda: any(project.journal.parent.glob("local/*.private")), "the pool has the end of F")
    assert open_files_with("SECRET", project.folder) == set()
    project.open("A")
    assert "SECRETprinted" in project.submit(exits=1)
    assert open_files_with("SECRET", project.folder) == {"got"}
    assert (project.folder / "got").read_text() == "SECRETedited\n"
    assert "SECRETprinted" in project.run("logs", "F")


@pytest.mark.parametrize(
    ("mode", "value", "is_whole"), [(0o644, "$(k)", True), (0o600, "$(k)", False), (0o644, "$ENV(K)", False)]
)
def test_a_log_quotes_an_expression_only_from_files_that_its_readers_can_read(
    project, monkeypatch, mode, value, is_whole
):
    monkeypatch.setenv("K", "SECRETvalue")
    variables = 'VARS A k="SECRETvalue"' * (value == "$(k)")
    project.write("d.dag", f"JOB A a.sub\n{variables}\n").chmod(mode)
    project.write("a.sub", f'shell = true\non_exit_hold = Owner!="{value}"\nlog = log\nqueue\n').chmod(0o644)
    project.write("log").chmod(0o644)
    project.submit("-include_env", "K", exits=1)
    log = (project.folder / "log").read_text()
    assert "OnExitHold expression" in log
    assert ("SECRETvalue" in log) == is_whole


def test_stderr_from_a_file_that_all_can_read_keeps_the_report_shareable(project):
    project.dag("A")
    project.write("A.fails")
    project.open("A")
    project.submit(exits=1)
    project.run("report")
    assert {"status.json", "d.dag.html"} <= open_files_with("A is broken", project.folder)


def test_a_text_that_a_power_cut_took_is_not_mistaken_for_a_later_one(tmp_path):
    path = str(tmp_path / "journal")
    for reason in ("cannot open first", "cannot open hunter2"), ("cannot open later2",):
        for private in tmp_path.glob("private.*"):
            private.write_text("")
        journal = JournalWriter(path, os.path.getsize(path) if os.path.exists(path) else 0)
        for each in reason:
            journal.add(Ended(1, "1.0.1", 1, reason=each))
        journal.sync()
        journal.close()
    assert [fact.reason for fact in read_facts(path)] == [
        "cannot open first",
        "cannot open ... [the rest is lost]",
        "cannot open later2",
    ]


@pytest.mark.parametrize(
    ("folder", "file", "inside", "expected"),
    [
        (0o755, 0o644, False, 0o666),
        (0o755, 0o640, False, 0o660),
        (0o755, 0o600, False, 0o600),
        (0o700, 0o644, False, 0o600),
        (0o750, 0o644, False, 0o660),
        (0o700, 0o644, True, 0o666),
    ],
)
def test_a_file_is_no_more_readable_than_its_source_and_the_folders_above_that(
    tmp_path, folder, file, inside, expected
):
    (tmp_path / "own").mkdir()
    (source := tmp_path / "own" / "source").touch()
    source.chmod(file)
    source.parent.chmod(folder)
    assert mode_like([str(source)], str((source.parent if inside else tmp_path) / "new")) == expected


def test_the_history_is_private(project, isolated_home):
    project.dag("A")
    project.open("A")
    project.submit()
    assert open_files_with("d.dag", isolated_home) == set()
    project.run("history")
    assert stat.S_IMODE(next(isolated_home.rglob("history.sqlite")).stat().st_mode) == 0o600
