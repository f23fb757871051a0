"""What a job sees, how it is watched, and why it would not start."""

import os
import shlex
import shutil
import signal
import sys

import pytest

from dagman._backends.worker.system.processes import LINUX
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Progress, Refused, Started, Stopped
from dagman.job import Resources, Supervision
from tests.backends.local.pools import is_alive, pid_in

linux_only = pytest.mark.skipif(not LINUX, reason="needs /proc")
HOG = {
    "executable": sys.executable,
    "arguments": ["-c", "import time; a = b'x' * (90 << 20); time.sleep(60)"],
}


def environment_of(driver, **fields):
    driver.run(executable="/usr/bin/env", output=str(driver.folder / "env"), **fields)
    variables = dict(line.split("=", 1) for line in driver.lines("env"))
    (driver.folder / "env").unlink()
    return variables


def test_a_job_gets_its_own_environment_and_the_starters(driver, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    own = {"OMP_NUM_THREADS": "7", "TMPDIR": "/elsewhere"}
    seen = environment_of(driver, environment=own, resources=Resources(cpus=2))
    assert not {"SECRET", "PATH", "HOME"} & set(seen)
    assert (seen["OMP_NUM_THREADS"], seen["MKL_NUM_THREADS"], seen["CUDA_VISIBLE_DEVICES"]) == ("7", "2", "")
    assert seen["TMPDIR"] == seen["_CONDOR_SCRATCH_DIR"]
    assert seen["_CONDOR_JOB_IWD"] == str(driver.folder)
    assert environment_of(driver)["OMP_NUM_THREADS"] == "1"
    assert not {"OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"} & set(environment_of(driver, universe="local"))


def test_a_script_gets_exactly_its_environment(driver):
    assert environment_of(driver, universe="script", environment={"A": "b"}) == {"A": "b"}


@linux_only
def test_a_job_inherits_no_signal_state_and_no_descriptor(driver):
    output = str(driver.folder / "out")
    driver.run(executable="/bin/grep", arguments=["^SigBlk\\|^SigIgn", "/proc/self/status"], output=output)
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in driver.lines("out")] == [0, 0]
    driver.run(executable="/bin/ls", arguments=["/proc/self/fd"], output=output)
    assert driver.lines("out") == ["0", "1", "2", "3"]


def test_each_job_reads_its_own_ads(pool):
    driver = pool(attributes={"Site": "lab"})
    script, output = 'cat "$_CONDOR_JOB_AD" "$_CONDOR_MACHINE_AD"', str(driver.folder / "ads")
    driver.run(script, attributes={"Long": '"' + "x" * 500 + '"'}, output=output)
    driver.run(script, resources=Resources(cpus=2), output=output)
    assert {'DAGNodeName = "node2"', 'Site = "lab"', "Cpus = 2"} <= set(driver.lines("ads"))
    assert "xxx" not in "".join(driver.lines("ads"))


def test_a_used_scratch_folder_is_removed_and_never_lent_again(driver):
    driver.run('echo "$TMPDIR" >where; mkdir -p "$TMPDIR/a/b"; chmod 0 "$TMPDIR/a"')
    driver.run('ls "$TMPDIR" >listing')
    assert driver.lines("listing") == []
    driver.until(lambda: not os.path.exists(driver.lines("where")[0]))


@pytest.mark.parametrize(
    "spoil",
    [
        "rm -f .job.ad; mkdir .job.ad",
        "echo mine >new; mv -f new .job.ad",
        "rm -f .machine.ad; echo mine >.machine.ad",
        "chmod u+w .job.ad; seq 1000 >>.job.ad; echo mine >>.job.ad",
        "chmod 500 .",
        'rm -rf "$PWD"',
    ],
)
def test_a_job_that_spoils_its_scratch_folder_does_not_hurt_the_next(driver, spoil):
    assert driver.run(f'cd "$TMPDIR"; {spoil}').code == 0
    assert driver.run('cat "$_CONDOR_JOB_AD" "$_CONDOR_MACHINE_AD" >ads; ls -ld "$TMPDIR" >mode').code == 0
    assert {'DAGNodeName = "node2"', "Cpus = 1"} <= set(driver.lines("ads"))
    assert "mine" not in driver.lines("ads")
    assert driver.lines("mode")[0].startswith("drwx------")


def test_a_scratch_folder_that_a_job_moved_away_and_linked_keeps_its_files(driver):
    driver.run('echo mine >"$TMPDIR/result"; mv "$TMPDIR" kept; ln -s "$PWD/kept" "$TMPDIR"')
    assert driver.run('[ ! -L "$TMPDIR" ]').code == 0
    assert driver.lines("kept/result") == ["mine"]


def test_a_scratch_folder_that_is_left_clean_serves_again(driver):
    for script in ("", ': >"$TMPDIR/a"; rm "$TMPDIR/a"', ""):
        driver.run(f'{script}\necho "$TMPDIR" >>where')
    assert len(set(driver.lines("where"))) == 1


def test_the_end_of_stderr_is_kept_without_an_error_file(driver):
    assert driver.run("seq 200000 >&2; exit 1").stderr.splitlines() == [str(n) for n in range(199981, 200001)]
    assert driver.run("echo noise >&2").stderr == ""
    assert driver.run("exit 1").stderr == ""


def test_folders_are_made_and_one_file_takes_both_streams(driver):
    both = str(driver.folder / "a/b/both")
    driver.run("echo 1; echo 2 >&2; echo 3", output=both, error=both)
    assert driver.lines("a/b/both") == ["1", "2", "3"]


def test_scripts_append(driver):
    for word in "ab":
        driver.run(f"echo {word}", universe="script", output=str(driver.folder / "debug"))
    assert driver.lines("debug") == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (None, 0, "no such file"),
        (b"echo\n", 0o755, "wrong format"),
        (b"#!/bin/sh\r\necho\r\n", 0o755, "CRLF"),
        (b"#!/bin/sh\r\necho\r\n", 0o644, "CRLF"),
        (b"#!/usr/bin/env sh\r\necho\r\n", 0o755, "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, "byte order mark"),
        (b"#!/no/python\n", 0o755, "interpreter /no/python"),
        (b"#!/no/python\n", 0o644, "interpreter /no/python"),
        (b"echo\n", 0o644, "wrong format"),
    ],
)
def test_a_program_that_cannot_start_says_why(driver, content, mode, cause):
    path = driver.folder / "program"
    if content:
        path.write_bytes(content)
        path.chmod(mode)
    stopped = driver.run(executable=str(path))
    assert (type(stopped), stopped.code) == (Stopped, HoldCode.CANNOT_START)
    assert cause in stopped.reason
    assert str(path) in stopped.reason


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"folder": "/no/such/folder"}, HoldCode.BAD_FOLDER),
        ({"input": "/no/such/file"}, HoldCode.CANNOT_OPEN_INPUT),
        ({"output": "/dev/null/out"}, HoldCode.CANNOT_OPEN_OUTPUT),
        ({"arguments": ["a\0b"]}, HoldCode.CANNOT_START),
        ({"arguments": ["x" * 3_000_000]}, HoldCode.CANNOT_START),
        ({"arguments": ["$$(Nothing)"], "needs_match": True}, HoldCode.MATCH_MACRO),
    ],
)
def test_other_causes_have_their_hold_codes(driver, fields, code):
    stopped = driver.run(**fields)
    assert (type(stopped), stopped.code) == (Stopped, code)
    assert driver.run().code == 0


def test_a_missing_run_bit_is_forgiven_except_for_scripts(driver):
    script, binary = driver.folder / "plain.sh", driver.folder / "echo"
    script.write_text('#!/bin/sh -e\necho "$0"\n')
    shutil.copyfile("/bin/echo", binary)
    driver.run(executable=str(script), output=str(driver.folder / "a"))
    driver.run(executable=str(binary), arguments=["ran"], output=str(driver.folder / "b"))
    assert (driver.lines("a"), driver.lines("b")) == ([str(script)], ["ran"])
    assert not os.access(script, os.X_OK)
    assert "chmod +x" in driver.run(executable=str(script), universe="script").reason


def test_expected_outputs(driver):
    ended = driver.run(": >a", supervision=Supervision(expected_outputs=("a", "b")))
    assert (ended.code, ended.reason) == (1, "it exited with 0 but did not make b")
    assert driver.run(": >b", supervision=Supervision(expected_outputs=("a", "b"))).code == 0


@pytest.mark.parametrize(("limit", "code"), [("execute_seconds", 47), ("job_seconds", 46)])
def test_time_limits(driver, limit, code):
    stopped = driver.run("sleep 60", supervision=Supervision(**{limit: 0.2}))
    assert (type(stopped), stopped.code) == (Stopped, code)


def test_a_jobs_own_signal_comes_first_and_kill_after_its_own_grace(pool):
    driver = pool(kill_grace=600)
    for name, trap, grace in (("obedient", ": >got; exit", 600), ("deaf", "", 0.1)):
        launch = driver.launch(
            f"trap '{trap}' USR1; echo $$ >{name}; while :; do sleep 0.05; done",
            supervision=Supervision(kill_signal=signal.SIGUSR1, kill_grace_seconds=grace),
        )
        driver.submit(launch)
        pid = pid_in(driver, name)
        driver.backend.cancel([launch.tag])
        assert driver.wait_for(launch, Interrupted).how == "cancelled"
        assert not is_alive(pid)
    assert (driver.folder / "got").exists()


@pytest.mark.parametrize("way", ["", pytest.param("setsid", marks=linux_only)])
def test_the_program_inside_a_wrapper_gets_the_grace_period_too(pool, way):
    driver = pool(kill_grace=600)
    inner = "trap 'sleep 0.2; : >saved; exit' TERM; echo $$ >pid; while :; do sleep 0.05; done"
    launch = driver.launch(f"{way} sh -c {shlex.quote(inner)} & wait")
    driver.submit(launch)
    pid_in(driver, "pid")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    assert (driver.folder / "saved").exists()


def test_a_child_that_ignores_the_signal_is_killed_after_the_grace(pool):
    driver = pool(kill_grace=0.2)
    launch = driver.launch("""sh -c 'trap "" TERM; echo $$ >pid; exec sleep 600' & wait""")
    driver.submit(launch)
    pid = pid_in(driver, "pid")
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"
    driver.until(lambda: not is_alive(pid))


def test_memory_is_enforced_when_asked(driver):
    stopped = driver.run(
        **HOG, resources=Resources(memory_mib=40), supervision=Supervision(enforce_memory=True)
    )
    assert (stopped.code, stopped.subcode) == (HoldCode.OUT_OF_RESOURCES, MEMORY_SUBCODE)
    assert stopped.peak_memory_kib > 40 * 1024


def test_usage_is_sampled_and_memory_otherwise_not_enforced(driver):
    launch = driver.launch(
        **HOG, resources=Resources(memory_mib=40), supervision=Supervision(report_usage=True)
    )
    driver.submit(launch)
    events = driver.seen.setdefault(launch.tag, [])
    driver.until(lambda: any(isinstance(event, Progress) and event.memory_kib > 90_000 for event in events))
    driver.backend.cancel([launch.tag])
    assert driver.last(launch).how == "cancelled"


@pytest.mark.parametrize("way", ["", pytest.param("setsid", marks=linux_only)])
def test_leftovers_are_killed_but_not_those_of_another_job(driver, way):
    daemon = f"({way} sh -c 'echo $$ >NAME; exec sleep 60' &); until [ -s NAME ]; do sleep 0.02; done"
    other = driver.launch(f"{daemon.replace('NAME', 'other')}; {driver.gate('gate')}")
    driver.submit(other)
    others = pid_in(driver, "other")
    driver.run(daemon.replace("NAME", "own"))
    driver.until(lambda: not is_alive(pid_in(driver, "own")))
    assert is_alive(others)
    driver.open_gate("gate")
    driver.until(lambda: not is_alive(others))


@linux_only
def test_a_leftover_that_has_shed_its_group_and_environment_is_killed_with_its_parent(driver):
    inner = "setsid env -i /bin/sh -c 'echo $$ >pid; exec /bin/sleep 600' & wait"
    driver.run(f"({inner}) & until [ -s pid ]; do sleep 0.02; done")
    driver.until(lambda: not is_alive(pid_in(driver, "pid")))


def test_a_scripts_background_child_lives_on_and_may_write(driver):
    driver.run(f"({driver.gate('gate')}; echo late >&2; : >survived) &", universe="script")
    driver.restart()
    driver.open_gate("gate")
    driver.until((driver.folder / "survived").exists)


def test_each_job_sees_only_its_own_gpus(pool):
    driver = pool(cpus=4, gpus=["GPU-a", "GPU-b", "GPU-c"])
    script = 'echo "$CUDA_VISIBLE_DEVICES" >>cards; ' + driver.gate("gate")
    launches = [driver.launch(script, resources=Resources(gpus=count)) for count in (2, 1, 1)]
    driver.submit(*launches)
    driver.until(lambda: len(driver.lines("cards")) == 2)
    assert sorted(driver.lines("cards")) == ["GPU-a,GPU-b", "GPU-c"]
    driver.open_gate("gate")
    assert driver.wait_for(launches[2], Started).time >= min(driver.last(one).time for one in launches[:2])


def test_gpus_are_found_when_a_job_asks(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert isinstance(driver.run(), Ended)
    assert environment_of(driver, resources=Resources(gpus=2))["CUDA_VISIBLE_DEVICES"] == "3,5"
    assert isinstance(driver.run(resources=Resources(gpus=3)), Refused)


def test_a_job_that_requests_cards_cannot_name_others(pool):
    driver, own = pool(gpus=["5"]), {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert environment_of(driver, environment=own, resources=Resources(gpus=1))["CUDA_VISIBLE_DEVICES"] == "5"
    assert environment_of(driver, environment=own)["CUDA_VISIBLE_DEVICES"] == "2,3"
