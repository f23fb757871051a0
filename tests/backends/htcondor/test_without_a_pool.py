"""The parts that need no HTCondor."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from backends.htcondor import HTCondorBackend
from backends.htcondor.description import Submission, clusters_of, commands_of
from backends.htcondor.folder import Folder
from backends.htcondor.ledger import Entry, Ledger
from backends.htcondor.log import Log
from backends.htcondor.schedd import TOOLS
from backends.htcondor.settings import read_settings
from dagman.backend import (
    Context,
    Ended,
    HeldThere,
    Launch,
    Refused,
    ReleasedThere,
    RequeuedThere,
    Started,
    Waiting,
)
from dagman.job import Job, Supervision
from dagman.problems import InvalidInput
from tests.waiting import until

NOW = "2026-03-01 10:00:00"
SUBMITTED = f"000 (012.000.000) {NOW} Job submitted from host: <10.0.0.1:9618>\n    dag launch 1.0.1\n...\n"
EXECUTING = f"001 (012.000.000) {NOW} Job executing on host: <10.0.0.2:9618?alias=node7&noUDP>\n...\n"
HELD = f"012 (012.000.000) {NOW} Job was held.\n\tover its memory\n\tCode 34 Subcode 102\n...\n"
RELEASED = f"013 (012.000.000) {NOW} Job was released.\n\tvia condor_release\n...\n"
TERMINATED = (
    f"005 (012.000.000) {NOW} Job terminated.\n\t(1) Normal termination (return value 3)\n"
    "\t\tUsr 0 00:01:05, Sys 0 00:00:02  -  Run Remote Usage\n...\n"
)


class Follower:
    def __init__(self, folder, **fields):
        self.path, self.told = folder / "events.log", []
        self.log, self.ledger = Log(str(self.path)), Ledger(self.told.append)
        self.ledger.entries["1.0.1"] = Entry(
            Launch("1.0.1", Job("/bin/true", (), str(folder), **fields), "A")
        )

    def hear(self, text):
        """The events, other than waits, that follow from this much more log."""
        before = len(self.told)
        with open(self.path, "a") as file:
            file.write(text)
        for event in self.log.read():
            self.ledger.note_event(event)
        return [event for event in self.told[before:] if not isinstance(event, Waiting)]


@pytest.fixture
def follower(tmp_path):
    return Follower(tmp_path)


def test_an_event_counts_only_once_it_is_whole(follower):
    follower.hear(SUBMITTED)
    assert not any(follower.hear(character) for character in TERMINATED[:-1])
    [ended] = follower.hear("\n")
    assert (ended.code, ended.cpu_seconds) == (3, 67)


def test_an_event_that_was_cut_short_lends_its_job_no_other_end(tmp_path):
    others = TERMINATED.replace("012.", "099.")
    for length in range(1, TERMINATED.index("\t\tUsr")):
        (tmp_path / str(length)).mkdir()
        follower = Follower(tmp_path / str(length))
        assert follower.hear(SUBMITTED + TERMINATED[:length] + others) == []
        assert [type(event) for event in follower.hear(EXECUTING)] == [Started]


def test_what_is_no_event_of_a_launch_is_skipped(follower):
    noise = [
        f"077 (012.000.000) {NOW} An event of a later version\n\t(1) Normal termination (return value 0)\n...\n",
        f"036 (012.-01.000) {NOW} Cluster removed\n\tMaterialized 1 jobs from 1 items.\tComplete\n...\n",
        TERMINATED.replace("012.000", "012.001"),
        "\0" * 100 + "\n...\n",
        "{\n not JSON\n}\n",
    ]
    assert follower.hear(SUBMITTED + "".join(noise)) == []
    assert follower.hear(EXECUTING)[0][1:] == ("1.0.1", "node7", "12.0")


@pytest.mark.parametrize("date", ["03/01 10:00:00", "2026-03-01T10:00:00.123Z", "2026-03-01 10:00:00.123"])
def test_each_format_of_dates_is_read(follower, date):
    assert follower.hear((SUBMITTED + TERMINATED).replace(NOW, date))[0].code == 3


@pytest.mark.parametrize(("code", "requeues"), [(4, True), (7, True), (24, True), (10, False), (22, False)])
def test_these_events_are_not_ends(follower, code, requeues):
    event = f"{code:03} (012.000.000) {NOW} Something\n\t(1) Normal termination (return value 0)\n...\n"
    kinds = [type(told) for told in follower.hear(SUBMITTED + EXECUTING + event + EXECUTING + TERMINATED)]
    assert kinds == [Started, *[RequeuedThere] * requeues, Started, Ended]


def test_a_hold_has_its_reason_and_codes(follower):
    held, released = follower.hear(SUBMITTED + HELD + RELEASED)
    assert (type(held), held[2:5], type(released)) == (HeldThere, (34, "over its memory", 102), ReleasedThere)


def test_a_new_manager_does_not_count_old_holds_again(follower):
    with follower.ledger.catching_up():
        follower.hear(SUBMITTED + (EXECUTING + HELD + RELEASED) * 3 + EXECUTING)
    assert [type(event) for event in follower.told] == [ReleasedThere, Started]


def test_exit_0_without_the_expected_outputs_is_a_failure(tmp_path):
    follower = Follower(tmp_path, supervision=Supervision(expected_outputs=("events.log", "result")))
    [ended] = follower.hear(SUBMITTED + TERMINATED.replace("value 3", "value 0"))
    assert (ended.code, ended.reason) == (1, "it exited with 0 but did not make result")


def clusters(*descriptions):
    """The nodes of each cluster, where a node is the number before its commands."""
    launches = [
        Launch(
            f"{node}.{place}.1", Job("/bin/true", (), "/", commands=commands), "", cluster=node, process=place
        )
        for place, (node, commands) in enumerate(descriptions)
    ]
    submissions = [Submission(launch, commands_of(launch, {})) for launch in launches]
    return [[each.launch.cluster for each in cluster] for cluster in clusters_of(submissions)]


def test_only_jobs_that_cannot_tell_share_a_cluster():
    assert clusters((1, {"output": "a", "x": "1"}), (2, {"output": "b", "x": "2"})) == [[1, 2]]
    assert clusters((1, {"output": "/dev/null"}), (2, {"output": "b"})) == [[1], [2]]
    assert clusters((1, {"request_gpus": "0"}), (2, {"request_gpus": "1"})) == [[1], [2]]
    assert clusters((1, {"rank": "ProcId"}), (2, {"rank": "ProcId"})) == [[1], [2]]
    assert clusters((1, {"x": "1"}), (1, {"x": "1"}), (2, {"x": "1"})) == [[1, 1], [2]]


def test_the_description_beats_the_settings_in_any_spelling():
    launch = Launch(
        "1.0.1", Job("/bin/true", (), "/", commands={"requestmemory": "1", "my.site": '"b"'}), "A"
    )
    commands = commands_of(launch, {"Request_Memory": "2", "+Site": '"a"', "accounting_group": "lab"})
    assert (commands["request_memory"], commands["accounting_group"]) == ("1", "lab")
    assert [text for name, text in commands.items() if name.lower() == "my.site"][-1] == '"b"'


def test_a_log_goes_when_its_jobs_are_over(tmp_path):
    folder, many = Folder(str(tmp_path), "run"), [str(number) for number in range(5000)]
    old, new = folder.log_for(many, None), folder.log_for(["last"], None)
    folder.forget(set(many[1:]))
    assert os.path.exists(old)
    folder.forget({many[0]})
    assert (os.path.exists(old), os.path.exists(new)) == (False, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"host": "login2"}, "schedd of login2"),
        ({"schedd": "ap7"}, "schedd ap7"),
        ({"version": 2}, "newer version"),
    ],
)
def test_a_run_is_not_taken_over_with_another_schedd(tmp_path, change, words):
    folder, path = Folder(str(tmp_path), "run"), tmp_path / "run.json"
    folder.log_for(["1.0.1"], None)
    folder.check_origin(None)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InvalidInput, match=words):
        folder.check_origin(None)


@pytest.mark.parametrize(
    "table",
    [{"shedd": "a"}, {"schedd": "-all"}, {"check_interval": 0}, {"commands": {"a\nb": "c"}}, {"commands": 1}],
)
def test_bad_settings_are_named(table):
    with pytest.raises(InvalidInput, match=next(iter(table))):
        read_settings(table)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """The folder of tools that know of no job, which is all of PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in TOOLS:
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.mark.parametrize("name", ["condor_submit", "condor_q", "condor_rm"])
def test_a_missing_tool_is_named_before_the_run(tmp_path, stand_ins, name):
    (stand_ins / name).unlink()
    with pytest.raises(InvalidInput, match=f"needs {name},"):
        HTCondorBackend(Context("run", str(tmp_path), {}, {}))


@pytest.mark.parametrize(
    ("own", "jobs"), [("a\\/run", "/"), ("$$(x)", "/"), ("run", "/a\nb"), ("run", "/a "), ("run", "/\\a")]
)
def test_a_folder_that_htcondor_would_take_for_another_is_refused(tmp_path, stand_ins, own, jobs):
    job = Job("/bin/true", (), jobs)
    with closing(HTCondorBackend(Context("run", f"{tmp_path}/{own}", {}, {}))) as backend:
        [problem] = backend.check(job)
        backend.submit([Launch("1.0.1", job, "A")])
        [refused] = until(backend.events)
    assert (type(refused), refused.reason) == (Refused, problem.message)
    assert "cannot name the folder" in refused.reason


def adopting(folder):
    backend = HTCondorBackend(Context("run", str(folder), {}, {}))
    backend.adopt([Launch("1.0.1", Job("/bin/true", (), "/"), "A")])
    return closing(backend)


def test_adopt_waits_for_no_tool_and_keeps_the_files_of_another_schedd(tmp_path, stand_ins):
    log = Folder(str(tmp_path), "run").log_for(["1.0.1"], "ap7")
    os.mkfifo(gate := tmp_path / "gate")
    (stand_ins / "condor_config_val").write_text(f"#!/bin/sh\nread line <'{gate}'\n")
    with adopting(tmp_path) as backend:
        gate.write_text("\n")
        with pytest.raises(InvalidInput, match="schedd ap7"):
            until(backend.events)
    assert os.path.exists(log)


def test_no_job_is_given_up_while_its_log_cannot_be_read(tmp_path, stand_ins):
    log = Path(Folder(str(tmp_path), "run").log_for(["1.0.1"], None))
    log.unlink()
    log.symlink_to(tmp_path)
    with adopting(tmp_path) as backend:
        [notice] = until(backend.events)
        assert "cannot read" in notice.text
        (tmp_path / "whole").write_text(SUBMITTED + TERMINATED)
        (tmp_path / "whole").rename(log)
        assert until(lambda: [event.code for event in backend.events() if isinstance(event, Ended)]) == [3]
