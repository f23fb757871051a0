"""The files that a DAG asks for, where they or the names in them are odd."""

import os

from dagman.language.classad import parse


def test_names_that_are_not_utf8_are_written_as_they_came(project):
    (project.folder / "d.dag").write_bytes(b"JOB \xe9t\xe9 absent.sub NOOP\nJOBSTATE_LOG steps\n")
    project.submit()
    assert b" \xe9t\xe9 JOB_SUCCESS " in (project.folder / "steps").read_bytes()


def test_a_name_that_the_locale_cannot_spell_does_not_end_the_run(project, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    project.dag([], "JOB été absent.sub NOOP")
    assert "\\xe9t\\xe9" in project.submit()


def test_pipes_and_links_stay_what_they_are(project):
    for name in ("steps", "graph"):
        os.mkfifo(project.folder / name)
    (project.folder / "status").symlink_to("elsewhere")
    project.dag([], "JOB A absent.sub NOOP", "JOBSTATE_LOG steps", "DOT graph", "NODE_STATUS_FILE status")
    assert project.submit().count("cannot write it") == 2
    assert (project.folder / "graph").is_fifo()
    assert "STATUS_DONE" in (project.folder / "elsewhere").read_text()


def test_a_compact_status_file_has_an_ad_to_a_line(project):
    project.dag([], "JOB A absent.sub NOOP", "NODE_STATUS_FILE status COMPACT")
    project.submit()
    assert len([parse(line) for line in (project.folder / "status").read_text().splitlines()]) == 3
