"""HTCondor's own reader understands the `log` files of our jobs."""

import subprocess
import time

import pytest

pytestmark = [pytest.mark.filterwarnings("ignore:.*CONDOR_CONFIG.*"), pytest.mark.xdist_group("event-log")]

LIFE = {"SUBMIT", "EXECUTE", "JOB_TERMINATED", "JOB_ABORTED", "JOB_HELD", "JOB_RELEASED"}
# Each has its program, and the end of its description.
NODES = {
    "succeeds": ("exit 0", ""),
    "fails": ("exit 42", ""),
    "killed": ("kill -9 $$", ""),
    "held": (
        "exit 0",
        'on_exit_hold = NumJobStarts == 1\non_exit_hold_reason = "look at me"\n'
        "on_exit_hold_subcode = 17\nperiodic_release = true",
    ),
    "removed": ("exec sleep 100", "periodic_remove = time() - JobCurrentStartExecutingDate > 1"),
    "three": ("exit 0", "queue 3"),
    "retried": ("exit 1", ""),
}
BEFORE_THE_RUN = int(time.time())


@pytest.fixture(scope="module")
def events_of(tmp_path_factory):
    """Runs all the nodes, and reads the log of the one that is asked for."""
    htcondor, folder = pytest.importorskip("htcondor2"), tmp_path_factory.mktemp("logs")
    lines = []
    for node, (program, commands) in NODES.items():
        (folder / node).write_text(f"#!/bin/sh\n{program}\n")
        (folder / node).chmod(0o755)
        lines.append(f"JOB {node} {{\nexecutable = {node}\nlog = {node}.log\n{commands}\n}}\n")
    (folder / "d.dag").write_text("".join(lines) + "RETRY retried 1\n")
    assert subprocess.run(["dag", "submit", "--cpus", "8", "d.dag"], cwd=folder).returncode == 1

    def read(node):
        with htcondor.JobEventLog(str(folder / f"{node}.log")) as log:
            events = list(log.events(stop_after=0))
        assert len(events) == (folder / f"{node}.log").read_text().count("\n...\n")
        return [event for event in events if event.type.name in LIFE]

    return read


def names(events):
    return [event.type.name for event in events]


def test_a_job_that_succeeds(events_of):
    submitted, started, ended = events = events_of("succeeds")
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"]
    assert submitted["LogNotes"] == "DAG Node: succeeds"
    assert (ended["TerminatedNormally"], ended["ReturnValue"]) == (True, 0)
    assert {(event.cluster, event.proc) for event in events} == {(submitted.cluster, 0)}
    assert BEFORE_THE_RUN <= submitted.timestamp <= started.timestamp <= ended.timestamp <= time.time()


def test_an_exit_code(events_of):
    ended = events_of("fails")[-1]
    assert (ended["TerminatedNormally"], ended["ReturnValue"]) == (True, 42)


def test_a_signal(events_of):
    ended = events_of("killed")[-1]
    assert (ended["TerminatedNormally"], ended["TerminatedBySignal"]) == (False, 9)


def test_a_hold_and_a_release(events_of):
    events = events_of("held")
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_HELD", "JOB_RELEASED", "EXECUTE", "JOB_TERMINATED"]
    held = events[2]
    assert (held["HoldReason"], held["HoldReasonCode"], held["HoldReasonSubCode"]) == ("look at me", 3, 17)


def test_a_removal(events_of):
    events = events_of("removed")
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_ABORTED"]
    assert "PeriodicRemove" in events[-1]["Reason"]


def test_the_jobs_of_a_node_share_a_cluster(events_of):
    events = events_of("three")
    assert len({event.cluster for event in events}) == 1
    for proc in range(3):
        assert names(e for e in events if e.proc == proc) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"]


def test_a_retry_is_a_new_cluster(events_of):
    events = events_of("retried")
    assert names(events) == ["SUBMIT", "EXECUTE", "JOB_TERMINATED"] * 2
    assert events[0].cluster < events[3].cluster
