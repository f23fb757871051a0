"""HTCondor's own reader understands the `log` files of our jobs."""

import time

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:.*CONDOR_CONFIG.*")

LIFE = {"SUBMIT", "EXECUTE", "JOB_TERMINATED", "JOB_ABORTED", "JOB_HELD", "JOB_RELEASED"}


@pytest.fixture
def events_of(tmp_path, dag_submit):
    """Run one node with the given program and submit commands, and read its log."""
    htcondor = pytest.importorskip("htcondor2")

    def run(program, commands="", *, exits, jobs=1, dag=""):
        (tmp_path / "d.dag").write_text(f"JOB A j.sub\n{dag}\n")
        (tmp_path / "j.sub").write_text(f"executable = j.sh\nlog = j.log\n{commands}\nqueue {jobs}\n")
        (tmp_path / "j.sh").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "j.sh").chmod(0o755)
        dag_submit("d.dag", exits=exits)
        with htcondor.JobEventLog(str(tmp_path / "j.log")) as log:
            events = list(log.events(stop_after=0))
        assert len(events) == (tmp_path / "j.log").read_text().count("\n...\n")
        return [event for event in events if event.type.name in LIFE]

    return run


def names(events):
    return [event.type.name for event in events]


def test_a_job_that_succeeds(events_of):
    before = int(time.time())
    submitted, started, ended = events = events_of("exit 0", exits=0)
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"]
    assert submitted["LogNotes"] == "DAG Node: A"
    assert (ended["TerminatedNormally"], ended["ReturnValue"]) == (True, 0)
    assert {(event.cluster, event.proc) for event in events} == {(submitted.cluster, 0)}
    assert before <= submitted.timestamp <= started.timestamp <= ended.timestamp <= time.time()


def test_an_exit_code(events_of):
    ended = events_of("exit 42", exits=1)[-1]
    assert (ended["TerminatedNormally"], ended["ReturnValue"]) == (True, 42)


def test_a_signal(events_of):
    ended = events_of("kill -9 $$", exits=1)[-1]
    assert (ended["TerminatedNormally"], ended["TerminatedBySignal"]) == (False, 9)


def test_a_hold_and_a_release(events_of):
    policy = """
        on_exit_hold = NumJobStarts == 1
        on_exit_hold_reason = "look at me"
        on_exit_hold_subcode = 17
        periodic_release = true
    """
    events = events_of("exit 0", policy, exits=0)
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_HELD", "JOB_RELEASED", "EXECUTE", "JOB_TERMINATED"]
    held = events[2]
    assert (held["HoldReason"], held["HoldReasonCode"], held["HoldReasonSubCode"]) == ("look at me", 3, 17)


def test_a_removal(events_of):
    policy = "periodic_remove = time() - JobCurrentStartExecutingDate > 1"
    events = events_of("exec sleep 100", policy, exits=1)
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_ABORTED"]
    assert "PeriodicRemove" in events[-1]["Reason"]


def test_the_jobs_of_a_node_share_a_cluster(events_of):
    events = events_of("exit 0", exits=0, jobs=3)
    assert len({event.cluster for event in events}) == 1
    for proc in range(3):
        assert names(e for e in events if e.proc == proc) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"]


def test_a_retry_is_a_new_cluster(events_of):
    events = events_of("exit 1", exits=1, dag="RETRY A 1")
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"] * 2
    assert events[0].cluster < events[3].cluster
