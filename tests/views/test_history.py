"""`dag history`."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from dagman.backend import Ended, HeldThere, ReleasedThere, RequeuedThere, Started
from dagman.engine import facts
from dagman.journal.accounts import SHARES, account_of
from dagman.views.history import history_file
from tests.views.recorded import Fate, record_run

SAMPLE = Path(__file__).parents[1] / "formats" / "history-1" / "history.sqlite"
DAG = "JOB A j.sub\nJOB B j.sub\nDATA T t.stork\nRETRY B 1\nCATEGORY A heavy\nCATEGORY B heavy\n"
FATES = {
    "A": [Fate(1800, evicted=True), Fate(3600, cpu_share=0.5)],
    "B": [Fate(900, code=1, cpu_share=1), Fate(7200, cpu_share=1)],
    "T": [Fate(60, moved=5_000_000)],
}
BY_CATEGORY = [
    {"category": "", "starts": 1, "bytes_moved": 5_000_000, "cpu_seconds": 0, **dict.fromkeys(SHARES, 0)},
    {"category": "heavy", "starts": 4, "bytes_moved": 0, "cpu_seconds": 9900}
    | dict(zip(SHARES, (10800, 900, 1800, 0), strict=True)),
]


def with_sample():
    os.makedirs(os.path.dirname(history_file()))
    return Path(shutil.copyfile(SAMPLE, history_file()))


def test_lost_time_is_apart_from_own_failures(project):
    record_run(project.folder, DAG, lambda name, start: FATES[name][start])
    assert project.data("history", "--rebuild", "d.dag", "--by", "category") == BY_CATEGORY
    assert [(row["backend"], row["starts"]) for row in project.data("history", "--by", "backend")] == [
        ("local", 4),
        ("stork", 1),
    ]
    assert project.view("history").splitlines()[1].split()[2:] == [
        "d.dag",
        "succeeded",
        "2h",
        "15m",
        "3/3",
        "5",
        "3.75",
        "0.25",
        "0.50",
        "4.8",
        "MiB",
    ]
    assert project.data("history", "--since", "2999-01-01") == project.data("history", "other.dag") == []


def test_one_launch_on_htcondor_can_start_many_times():
    tag = "2.0.1"
    run = [facts.DagOpened(0, 1, ["d.dag"], "/", 1), facts.Submitted(0, 1, "A", 2, requests=(4,))]
    run += [facts.Launched(0, tag, "htcondor"), Started(10, tag), RequeuedThere(20, tag, "evicted")]
    run += [Started(30, tag), HeldThere(50, tag, 34, "memory"), ReleasedThere(60, tag), Started(70, tag)]
    [usage] = account_of([*run, Ended(100, tag, 0), facts.NodeDone(100, 1, "A")])["usage"]
    assert [usage[share] for share in SHARES] == [120, 80, 40, 0]


def test_runs_enter_by_themselves_and_outlive_their_folders(project):
    project.dag("AB")
    project.write("B.fails")
    project.start()
    project.await_start("A", "B")
    assert [run["state"] for run in project.data("history")] == ["running"]
    project.open("all")
    project.managers[-1].wait()
    os.unlink("B.fails")
    project.submit()
    shutil.copytree("d.dag.run", "kept")
    shutil.rmtree("d.dag.run")
    runs = project.data("history")
    assert [(run["state"], run["done"], run["starts"]) for run in runs] == [
        ("failed", 1, 2),
        ("succeeded", 2, 1),
    ]
    assert project.data("history", "--rebuild") == runs
    os.rename("kept", "d.dag.run")
    os.unlink(history_file())
    assert [run["run_id"] for run in project.data("history", "--rebuild", "d.dag")] == [
        run["run_id"] for run in runs
    ]


def test_a_live_run_enters_without_a_look_at_the_runs_before_it(project):
    project.dag("A")
    project.open("A")
    project.submit()
    project.data("history")
    os.unlink("A.open")
    project.start("-force")
    project.await_records("Started", 2)
    with open(project.journal, "r+b") as journal:
        journal.write(b"damage")
    said = project.run("history")
    assert "succeeded" in said and "running" in said and "damaged" not in said


def test_a_run_needs_no_writable_home(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project.write("not-a-folder")))
    project.dag("A")
    project.open("all")
    assert "succeeded" in project.submit()


def test_a_history_of_format_1_is_read(project):
    with_sample()
    assert project.data("history", "--by", "category") == BY_CATEGORY
    assert [(run["file"], run["state"]) for run in project.data("history")] == [
        ("/data/survey.dag", "succeeded")
    ]


def test_a_newer_history_is_refused_untouched(project):
    path = with_sample()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    assert "this history has format 2, and this dagman reads up to 1" in project.run(
        "history", "--rebuild", exits=1
    )
    assert path.read_bytes() == before


def test_a_damaged_history_says_how_to_get_a_new_one(project):
    with_sample().write_text("not a database, by a long way")
    assert "dag history --rebuild" in project.run("history", exits=1)
