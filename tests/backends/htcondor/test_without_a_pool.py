"""The parts that need no HTCondor."""

import errno
import fcntl
import json
import math
import os
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from dagman._backends.htcondor import HTCondorBackend, giving_up, holds
from dagman._backends.htcondor import backend as htcondor
from dagman._backends.htcondor.description import Submission, clusters_of, commands_of
from dagman._backends.htcondor.folder import CondorFolder, note_process
from dagman._backends.htcondor.launches import CondorLaunch, CondorLaunches
from dagman._backends.htcondor.log import Log
from dagman._backends.htcondor.schedd import TOOLS
from dagman._backends.htcondor.settings import read_settings
from dagman._backends.worker.files import url_process
from dagman._backends.worker.system import disks
from dagman.backend import (
    Context,
    Ended,
    HeldThere,
    Interrupted,
    Launch,
    Notice,
    Refused,
    ReleasedThere,
    RequeuedThere,
    Started,
    Waiting,
)
from dagman.common.problems import InvalidInput
from dagman.job import Job, Supervision, Transfer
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
        self.log, self.table = (
            Log(str(self.path)),
            CondorLaunches(self.told.append, lambda ended, _: self.told.append(ended)),
        )
        self.table.live["1.0.1"] = CondorLaunch(
            Launch("1.0.1", Job("/bin/true", (), str(folder), **fields), "A")
        )

    def hear(self, text):
        """The events, other than waits, that follow from this much more log."""
        before = len(self.told)
        with open(self.path, "a") as file:
            file.write(text)
        for event in self.log.read():
            self.table.note_event(event)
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
    with follower.table.catching_up():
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


@pytest.mark.parametrize(
    ("name", "text", "sent"),
    [
        ("noop_job", "ProcId == 1 || my.procid > 5", "DagProcId == 1 || my.DagProcId > 5"),
        ("my.Label", 'strcat("ProcId \\"ProcId", ProcId)', 'strcat("ProcId \\"ProcId", DagProcId)'),
        ("arguments", '"ProcId $$([(ProcId + 1) * 2])"', '"ProcId $$([(DagProcId + 1) * 2])"'),
        ("requirements", "TARGET.ProcId > OtherProcId", "TARGET.ProcId > OtherProcId"),
        ("arguments", "ProcId", "ProcId"),
    ],
)
def test_an_expression_reads_the_jobs_own_number_for_proc_id(name, text, sent):
    job = Job("/bin/true", (), "/", commands={name: text})
    for launch in (Launch("1.2.1", job, "A", process=2), Launch("3.0.1", job, "2", history={"ProcId": "2"})):
        commands = commands_of(launch, {})
        assert (commands[name], commands.get("my.DagProcId")) == (sent, "2" if sent != text else None)


def test_a_log_goes_when_its_jobs_are_over(tmp_path):
    folder, many = CondorFolder(str(tmp_path), "run"), [str(number) for number in range(5000)]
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
    folder, path = CondorFolder(str(tmp_path), "run"), tmp_path / "run.json"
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
    log = CondorFolder(str(tmp_path), "run").log_for(["1.0.1"], "ap7")
    os.mkfifo(gate := tmp_path / "gate")
    (stand_ins / "condor_config_val").write_text(f"#!/bin/sh\nread line <'{gate}'\n")
    with adopting(tmp_path) as backend:
        gate.write_text("\n")
        with pytest.raises(InvalidInput, match="schedd ap7"):
            until(backend.events)
    assert os.path.exists(log)


def test_no_job_is_given_up_while_its_log_cannot_be_read(tmp_path, stand_ins):
    log = Path(CondorFolder(str(tmp_path), "run").log_for(["1.0.1"], None))
    log.unlink()
    log.symlink_to(tmp_path)
    with adopting(tmp_path) as backend:
        [notice] = until(backend.events)
        assert "cannot read" in notice.text
        (tmp_path / "whole").write_text(SUBMITTED + TERMINATED)
        (tmp_path / "whole").rename(log)
        assert until(lambda: [event.code for event in backend.events() if isinstance(event, Ended)]) == [3]


NO_MATCH = """printf '\\n%s\\n' "Couldn't find/remove all jobs matching constraint (true)" >&2; exit 1"""
UNREACHABLE = "echo 'DCSchedd::actOnJobs:6001:Failed to connect to schedd' >&2; " + NO_MATCH


class Pool:
    """A backend with one running job, whose tools and log the test writes."""

    def __init__(self, folder, tools):
        self.tools, self.told = tools, []
        self.log = Path(CondorFolder(str(folder), "run").log_for(["1.0.1"], None))
        self.log.write_text(SUBMITTED + EXECUTING)
        self.backend = HTCondorBackend(Context("run", str(folder), {}, {}))
        ad = '{"DagLaunch":"1.0.1","ClusterId":12,"ProcId":0,"JobStatus":2}'
        self.tool("condor_q", f"[ $1 = -factory ] || echo '[{ad}]'")
        self.backend.adopt([Launch("1.0.1", Job("/bin/true", (), "/"), "A")])

    def tool(self, name, script):
        (self.tools / "new").write_text(f"#!/bin/sh\necho >>'{self.tools}/{name}.calls'\n{script}\n")
        (self.tools / "new").chmod(0o755)
        (self.tools / "new").rename(self.tools / name)

    def ends(self):
        with open(self.log, "a") as log:
            log.write(TERMINATED)

    def logs(self, event):
        return f"printf '%s' '{event}' >>'{self.log}'"

    def next(self, kind, words=""):
        def found():
            self.told += self.backend.events()
            return [event for event in self.told if isinstance(event, kind) and words in str(event)]

        return until(found)[0]

    def kinds(self):
        return {type(event) for event in self.told}


@pytest.fixture
def running(tmp_path, stand_ins, monkeypatch):
    monkeypatch.setattr(htcondor, "_CONFIRM_SECONDS", 0.05)
    pool = Pool(tmp_path, stand_ins)
    with closing(pool.backend):
        pool.next(Started)
        yield pool


@pytest.mark.parametrize(("answer", "is_outage"), [(NO_MATCH, False), (UNREACHABLE, True)])
def test_an_order_that_matches_nothing_or_fails_blocks_no_other(running, answer, is_outage):
    running.tool("condor_rm", answer)
    running.tool("condor_hold", running.logs(HELD.replace("Code 34", "Code 1")))
    running.backend.withdraw(["1.0.1"])
    until((running.tools / "condor_rm.calls").exists)
    running.backend.hold(["1.0.1"])
    running.next(HeldThere)
    assert (Notice in running.kinds()) == is_outage


@pytest.mark.parametrize(
    ("answer", "cause"), [(":", "no effect"), (NO_MATCH, "no effect"), (UNREACHABLE, "connect")]
)
def test_a_hold_is_given_again_until_it_is_seen(running, answer, cause):
    running.tool("condor_hold", answer)
    running.backend.hold(["1.0.1"])
    assert "trying again" in running.next(Waiting, cause).reason
    assert HeldThere not in running.kinds()
    running.tool("condor_hold", running.logs(HELD.replace("Code 34", "Code 1")))
    running.next(HeldThere)
    assert [event.reason for event in running.told if isinstance(event, Waiting)][-1] == ""


def test_an_end_is_told_only_after_its_files_are_synced(running, monkeypatch):
    synced = threading.Event()
    monkeypatch.setattr(disks, "sync", lambda *_, **__: synced.set())
    running.ends()
    running.next(Ended)
    assert synced.is_set()


def test_a_job_whose_files_the_disk_lost_runs_again(running, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error", "/data")

    monkeypatch.setattr(disks, "sync", fail)
    running.ends()
    assert running.next(Interrupted).how == "lost"
    assert Ended not in running.kinds()


def test_completed_without_an_exit_code_is_no_success(follower):
    follower.table.note_ad({"DagLaunch": "1.0.1", "ClusterId": 12, "ProcId": 0, "JobStatus": 4}, math.inf)
    assert follower.told[-1].code == 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [('echo "ERROR: Can\'t find address of schedd ap9" >&2; exit 1', "ap9"), ("exit 127", "code 127")],
)
def test_a_schedd_that_has_never_taken_a_job_is_not_awaited_for_ever(
    tmp_path, stand_ins, monkeypatch, answer, cause
):
    monkeypatch.setattr(giving_up, "_WRONG_NAME_SECONDS", 0.1)
    monkeypatch.setattr(htcondor, "_FIRST_RETRY_SECONDS", 0.01)
    (stand_ins / "condor_submit").write_text(
        f'#!/bin/sh\n[ "$2" = ap7 ] && echo "1.0 - 1.0" && exit\n{answer}\n'
    )
    context, job = Context("run", str(tmp_path), {"schedd": "ap9"}, {}), Job("/bin/true", (), "/")
    with closing(HTCondorBackend(context)) as backend:
        backend.submit([Launch("1.0.1", job, "A")])
        [refused] = until(lambda: [event for event in backend.events() if isinstance(event, Refused)])
        assert cause in refused.reason and "dagman.toml" in refused.reason
        backend.reconfigure(context._replace(settings={"schedd": "ap7"}))
        backend.submit([Launch("2.0.1", job, "A")])
        until(lambda: [event for event in backend.events() if getattr(event, "backend_id", "") == "1.0"])
        with pytest.raises(InvalidInput, match="another schedd"):
            backend.reconfigure(context)
    assert json.loads((tmp_path / "run.json").read_text())["schedd"] == "ap7"


def test_without_locks_a_submit_is_awaited_only_while_its_process_lives(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    folder = CondorFolder(str(tmp_path), "run")
    with folder.submit_lock() as lock, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as tool:
        note_process(lock, tool.pid)
        assert folder.is_submitting()
    assert not folder.is_submitting()


def test_only_the_user_can_read_the_log(tmp_path):
    assert os.stat(CondorFolder(str(tmp_path), "run").log_for(["1.0.1"], None)).st_mode & 0o077 == 0


def test_inputs_that_would_land_on_each_other_are_refused(tmp_path, stand_ins):
    job = Job("/bin/true", (), "/", transfer=Transfer(inputs=("p/r", "q/r")))
    [problem] = HTCondorBackend(Context("run", str(tmp_path), {}, {})).check(job)
    assert 'arrive as "r"' in problem.message


def test_a_variable_that_htcondor_would_drop_is_refused(tmp_path, stand_ins):
    job = Job("/bin/true", (), "/", {"NOTE": "a\nb"}, commands={"environment": "\"NOTE='a\nb'\""})
    [problem] = HTCondorBackend(Context("run", str(tmp_path), {}, {})).check(job)
    assert "line break in the variable NOTE" in problem.message


LOCKED_OUT = """printf '%s\\n' 'ERROR: Failed to connect to local queue manager' \\
    'AUTHENTICATE:1003:Failed to authenticate with any method' >&2; exit 1"""


@pytest.fixture
def impatient(monkeypatch):
    for name in ("_NO_CREDENTIAL_SECONDS", "LOCKED_OUT_SECONDS"):
        monkeypatch.setattr(giving_up, name, 0.2)
    monkeypatch.setattr(htcondor, "LOCKED_OUT_SECONDS", 0.2)
    monkeypatch.setattr(htcondor, "_FIRST_RETRY_SECONDS", 0.01)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("echo 'ERROR: proxy has expired' >&2; exit 1", "proxy has expired. Renew"),
        (
            "echo 'Failed to process job credential requests (1): no ticket; BAILING OUT.'; exit 1",
            "no ticket",
        ),
        ("echo 'Please visit: https://ap/key/private'; exit 1", "shows the link"),
        (LOCKED_OUT, "any method. Renew"),
        ("echo out of order >&2; exit 2", "out of order"),
    ],
)
def test_a_submit_that_cannot_work_fails_its_job_and_no_other(impatient, running, answer, cause):
    running.tool("condor_submit", answer)
    running.backend.submit([Launch("2.0.1", Job("/bin/true", (), "/"), "B")])
    refused = running.next(Refused)
    assert (refused.tag, cause in refused.reason) == ("2.0.1", True)
    assert "private" not in str(running.told)
    running.ends()
    assert running.next(Ended).code == 3
    assert Interrupted not in running.kinds()


def test_an_expired_proxy_keeps_no_other_job_back(running):
    refuse = "case $line in x509*) echo proxy has expired >&2; exit 1;; esac"
    running.tool("condor_submit", f"while read line; do {refuse}; done; echo 13.0 - 13.0")
    jobs = [Job("/bin/true", (), "/", commands={name: "p"}) for name in ("x509userproxy", "output")]
    running.backend.submit(
        [Launch(f"{number}.0.1", job, "B", cluster=number) for number, job in enumerate(jobs, 2)]
    )
    assert running.next(Waiting, "'13.0'").tag == "3.0.1"
    assert Refused not in running.kinds()


def test_an_order_that_the_schedd_will_never_hear_ends_the_manager_and_keeps_the_job(impatient, running):
    running.tool("condor_rm", LOCKED_OUT)
    running.backend.cancel(["1.0.1"])
    with pytest.raises(InvalidInput, match="keeps refusing your login"):
        running.next(Interrupted)
    assert running.log.exists()


def test_a_job_that_is_released_before_its_hold_got_through_is_told_as_running(running):
    running.tool("condor_hold", UNREACHABLE)
    running.tool("condor_release", NO_MATCH)
    running.backend.hold(["1.0.1"])
    running.next(Waiting, "trying again")
    running.told.clear()
    running.backend.release(["1.0.1"])
    assert running.next(Started).backend_id == "12.0"


@pytest.mark.parametrize(
    ("ad", "words"),
    [
        ({"ExitCode": 3}, "exit 3"),
        ({"ExitBySignal": True, "ExitSignal": 11}, "killed by signal 11"),
        ({"ExitCode": 0}, ""),
        ({"ExitCode": 85, "SuccessCheckpointExitCode": 85}, ""),
        ({"ExitCode": 3, "HoldReasonCode": 13}, ""),
    ],
)
def test_only_a_failure_before_the_transfer_of_outputs_is_named_in_a_hold(ad, words):
    assert holds.own_failure({"HoldReasonCode": 12, **ad}) == words


def test_common_files_go_as_plain_inputs_which_every_pool_knows():
    written = {"transfer_common_input": "a", "transfer_input_files": "b"}
    transfer = Transfer(sandbox=True, inputs=("a", "b"), common_inputs=("a",))
    commands = commands_of(
        Launch("1.0.1", Job("/bin/true", (), "/", transfer=transfer, commands=written), "A"), {}
    )
    assert commands["transfer_input_files"] == "a,b"
    assert "transfer_common_input_files" not in commands


def test_a_request_larger_than_a_pipe_reaches_a_process_that_is_slow_to_read(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(
        "import os, sys, time\nprint(len(sys.stdin.read()))\nwhile not os.path.exists('gate'): time.sleep(0.01)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(url_process, "_GLANCE_SECONDS", 0.001)
    process = url_process.StorkProcess(sys.executable, str(tmp_path), (tmp_path / "gate").touch)
    assert int(process.run(["slow"], "x" * 200_000)) == 200_002
