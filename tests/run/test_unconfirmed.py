"""No command calls a job held or stopped before its backend does. Here the pool is frozen, so it confirms nothing."""

import json
import os
import signal
from contextlib import contextmanager

import pytest

from dagman.cli import steer
from dagman.common.problems import DagmanError
from dagman.journal.summary import Unconfirmed
from dagman.views import unconfirmed
from tests.waiting import until

MAY_RUN = f"its job may still run on {os.uname().nodename} (local id "


@contextmanager
def frozen_pool(project):
    project.dag("A")
    project.start()
    _, pool = project.pids_of("A")
    project.await_records("Started")
    os.kill(pool, signal.SIGSTOP)
    try:
        yield project.managers[-1]
    finally:
        os.kill(pool, signal.SIGCONT)


def test_hold_status_and_why_name_the_job_until_it_has_stopped(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(steer, "_HOLD_SECONDS", 0)
    with frozen_pool(project):
        steer.hold(["A"])
        assert capsys.readouterr().out.startswith(
            f"1 node to be held.\n  A\nstopping  A             {MAY_RUN}"
        )
        project.await_published()
        for words in (["status"], ["why"], ["why", "A"]):
            said = project.run(*words)
            assert said.count(MAY_RUN) == 1
            assert "held" not in said.replace("to be held: held by dag hold", "")
        assert [job["order"] for job in project.status()["unconfirmed"]] == ["hold"]
        assert json.loads(project.run("release", "--state", "held", "--dry-run", "--json"))["nodes"] == ["A"]
    until(lambda: project.status()["counts"] == {"held": 1})


def test_a_hold_with_no_manager_says_that_the_job_runs_on(project):
    project.dag("A")
    project.start()
    project.await_records("Started")
    project.crash()
    said = project.run("hold", "A")
    assert said.startswith("1 node to be held. Its manager is dead")
    assert MAY_RUN in said


def test_a_run_that_is_interrupted_three_times_names_what_it_leaves(project):
    project.constants["dagman.views.unconfirmed._QUIET_SECONDS"] = 0.5
    with frozen_pool(project) as manager:
        for count in (1, 2):
            manager.send_signal(signal.SIGINT)
            project.await_records("DagStopping", count)
        until(lambda: MAY_RUN in project.said)
        manager.send_signal(signal.SIGINT)
        manager.wait()
        assert MAY_RUN in project.said.splitlines()[-2]
        assert '"dag stop d.dag" tries again' in project.said
    project.run("stop", "d.dag")
    assert project.status()["state"] == "stopped"


@pytest.mark.parametrize("has_manager", [True, False])
def test_a_stop_that_gets_nowhere_ends_with_an_error(project, monkeypatch, has_manager):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(unconfirmed.ConfirmationWatch, "is_stuck", property(lambda watch: bool(watch._tags)))
    with frozen_pool(project):
        if not has_manager:
            project.crash()
        with pytest.raises(DagmanError) as raised:
            steer.stop()
        assert MAY_RUN in str(raised.value)


def test_a_stop_is_stuck_only_when_nothing_stops_and_the_backend_says_why(monkeypatch):
    def job(tag, reason):
        place = {"backend": "slurm", "backend_id": "7", "host": ""}
        return Unconfirmed(node="A", tag=tag, order="removal", since=0, reason=reason, **place)

    now = 0
    monkeypatch.setattr(unconfirmed.time, "monotonic", lambda: now)
    watch = unconfirmed.ConfirmationWatch()
    assert watch.news([job("1", ""), job("2", "")]) == []
    now = 100
    assert (len(watch.news([job("1", ""), job("2", "")])), watch.is_stuck) == (2, False)
    assert (watch.news([job("1", "scancel fails")]), watch.is_stuck) == ([], False)
    now = 161
    [line] = watch.news([job("1", "scancel fails")])
    assert line.endswith("may still run at slurm id 7, as its removal is not confirmed: scancel fails")
    assert (watch.news([job("1", "scancel fails")]), watch.is_stuck) == ([], True)
