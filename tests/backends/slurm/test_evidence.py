"""A job is done only if its program exited 0 and nothing of it was killed; what came later is not its fault."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dagman._backends.batch.slurm.replies import NODE
from dagman._backends.worker.batch import node
from dagman.backend import MEMORY_SUBCODE, Ended, HoldCode, Interrupted, Refused, Started, Stopped
from dagman.job import Resources, Transfer
from tests.backends.local.test_containers import apart_from_memory_kills
from tests.waiting import until

CANCELLED = "slurmstepd: error: *** JOB $SLURM_JOB_ID ON n1 CANCELLED AT 2030-01-01T00:00:00{} ***"
OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch."
OWN_GROUP = NODE.control_group.replace("{id}", "7")
WITH_CONTROL_GROUPS = '"$real" "$@" | sed "s,task/none,task/cgroup,"; exit'
WITH_PREEMPTION = '"$real" "$@" | sed "s,preempt/none,preempt/qos,"; exit'


def logging(words):
    """Shell commands for a job, that write to its log as slurmstepd would."""
    return f'echo "{words}" >>/proc/$PPID/fd/2'


def ending_as(state):
    return f'"$real" "$@" | sed "s/|COMPLETED|/|{state}|/"; exit'


def kind_of(last):
    return last.how if isinstance(last, Interrupted) else (type(last), getattr(last, "code", None))


def spool_file(driver, pattern):
    (path,) = Path(driver.context.folder).rglob(pattern)
    return path


def ended_unwatched(driver, cluster, script=""):
    """A launch whose job has ended while there was no manager."""
    launch = driver.launch(f"{driver.gate('gate')}; {script}")
    driver.submit(launch)
    job_id = driver.wait_for(launch, Started).backend_id
    driver.backend.close()
    driver.open_gate("gate")
    driver.until(lambda: cluster.has_state(job_id, "COMPLETED"), listening=False)
    return launch


def test_a_script_that_exits_0_after_slurm_began_to_end_it_is_not_done(driver):
    expected = {
        CANCELLED.format(""): (Refused, None),
        CANCELLED.format(" DUE to SIGNAL Terminated"): (Refused, None),
        CANCELLED.format(" DUE TO TIME LIMIT"): (Stopped, HoldCode.JOB_DURATION),
        CANCELLED.format(" DUE TO PREEMPTION"): "evicted",
        CANCELLED.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG"): "evicted",
        OOM: (Stopped, HoldCode.OUT_OF_RESOURCES),
    }
    transfer = Transfer(sandbox=True, outputs=("half",))
    launches = [driver.launch(f"echo >half; {logging(words)}", transfer=transfer) for words in expected]
    driver.submit(*launches)
    assert [kind_of(driver.last(launch)) for launch in launches] == list(expected.values())
    assert not (driver.folder / "half").exists()


def test_the_end_of_a_second_job_with_the_same_log_is_not_ours(driver):
    assert driver.run(logging(CANCELLED.format("").replace("$SLURM_JOB_ID", "999999"))).code == 0


def test_a_step_that_was_killed_for_memory_holds_the_job(driver):
    report = "echo slurmstepd: error: Detected 1 oom_kill event in StepId={}.0. >&{}; seq 9000 >&{}"
    own, other, held = "$SLURM_JOB_ID", "9$SLURM_JOB_ID", (Stopped, HoldCode.OUT_OF_RESOURCES)
    cases = [
        (own, 2, {}, held),
        (own, 2, {"error": str(driver.folder / "e")}, held),
        (own, 1, {"output": str(driver.folder / "o"), "transfer": Transfer(sandbox=True)}, held),
        (other, 2, {}, (Ended, 0)),
    ]
    launches = [
        driver.launch(report.format(job, stream, stream), **fields) for job, stream, fields, _ in cases
    ]
    driver.submit(*launches)
    assert [kind_of(driver.last(launch)) for launch in launches] == [case[-1] for case in cases]


def test_a_real_scancel_is_never_a_success(driver, cluster):
    launches = [
        driver.launch(f"sleep 600 & trap 'exit 0' TERM; echo >>{driver.path('ran')}; wait") for _ in range(4)
    ]
    driver.submit(*launches)
    driver.until(lambda: len(driver.lines("ran")) == 4)
    cluster.call("scancel", *(driver.wait_for(launch, Started).backend_id for launch in launches))
    assert [type(driver.last(launch)) for launch in launches] == [Refused] * 4


@pytest.mark.parametrize(
    ("config", "setup", "script", "state", "kind"),
    [
        (WITH_CONTROL_GROUPS, "", "", "OUT_OF_MEMORY", (Stopped, HoldCode.OUT_OF_RESOURCES)),
        (WITH_CONTROL_GROUPS, "", "", "COMPLETED", (Ended, 0)),
        (WITH_PREEMPTION, "", "", "PREEMPTED", "evicted"),
        ("", "export SLURM_JOB_NUM_NODES=2", "", "NODE_FAIL", "evicted"),
        ("", "", "kill -CONT $PPID", "CANCELLED", (Refused, None)),
    ],
)
def test_slurm_is_asked_for_what_the_node_cannot_see(slurm, calls, config, setup, script, state, kind):
    calls.spoil("scontrol", config)
    calls.spoil("squeue", ending_as(state))
    assert kind_of(slurm(setup=setup, file_wait=600).run(script)) == kind


def test_a_success_that_the_node_can_vouch_for_needs_no_query(slurm, calls):
    calls.spoil("squeue", "exit 1")
    assert slurm(file_wait=600).run().code == 0


def test_while_slurm_is_silent_the_log_decides_in_the_end(driver, calls):
    calls.spoil("scontrol", WITH_CONTROL_GROUPS)
    calls.spoil("squeue", "exit 1")
    assert (driver.run().code, driver.run("exit 3").code) == (0, 3)


def test_a_kill_for_memory_is_found_in_the_log_once_slurm_has_forgotten(driver, calls, cluster):
    calls.spoil("scontrol", WITH_CONTROL_GROUPS)
    launch = ended_unwatched(driver, cluster)
    spool_file(driver, "*.log").write_text(OOM)
    calls.spoil("squeue", "exit 0")
    driver.restart(launch)
    assert driver.wait_for(launch, Stopped).subcode == MEMORY_SUBCODE


@pytest.mark.parametrize("code", [0, 3])
def test_a_job_that_ended_in_time_is_not_blamed_for_what_came_later(driver, calls, cluster, code):
    calls.spoil("scontrol", WITH_CONTROL_GROUPS)
    launch = ended_unwatched(driver, cluster, f"exit {code}")
    spool_file(driver, "*.log").write_text(CANCELLED.format(" DUE TO TIME LIMIT"))
    calls.spoil("squeue", ending_as("TIMEOUT"))
    driver.restart(launch)
    assert driver.wait_for(launch, Ended).code == code


@pytest.fixture
def control_group():
    """A real one of version 1, below our own, as Slurm would make it."""
    rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((path for _, controllers, path in rows if controllers == "memory"), None)
    if own is None or not os.access(f"/sys/fs/cgroup/memory{own}", os.W_OK):
        pytest.skip("it needs root, and control groups of version 1")
    step = Path(f"/sys/fs/cgroup/memory{own}", f"job_{os.getpid()}", "step_batch")
    step.mkdir(parents=True)
    for limit in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
        with suppress(FileNotFoundError, PermissionError):  # where swap is not counted
            (step / limit).write_text("100M")
    yield step
    until(lambda: not (step / "cgroup.procs").read_text())
    step.rmdir()
    step.parent.rmdir()


@apart_from_memory_kills
@pytest.mark.parametrize("then", ["exit 0", "sleep 600"])
def test_a_child_that_the_kernel_kills_for_memory_holds_the_job(control_group, slurm, calls, then):
    calls.spoil("squeue", "exit 1")
    driver = slurm(setup=f"echo $$ >{control_group}/cgroup.procs", file_wait=600)
    greedy = f"{sys.executable} -c 'kept = b\"x\" * 300 * 2**20' | cat; {then}"
    stopped = driver.run(greedy, resources=Resources(1, 200))
    assert (stopped.code, stopped.subcode) == (HoldCode.OUT_OF_RESOURCES, MEMORY_SUBCODE)
    assert "200 MiB that it asked for. Raise request_memory." in stopped.reason
    assert driver.run().code == 0  # the group's earlier kills are not its own


@apart_from_memory_kills
def test_a_silent_kill_in_a_step_whose_group_is_gone_holds_the_job(control_group, slurm):
    job, step = control_group.parent, control_group.with_name("step_0")
    for limit in sorted(job.glob("memory.[lm]*imit_in_bytes")):  # memory first, then with swap
        limit.write_text("100M")
    greedy = f"echo $$ >{step}/cgroup.procs; exec {sys.executable} -c 'kept = b\"x\" * 300 * 2**20'"
    script = f"mkdir {step}; sh -c {shlex.quote(greedy)}; rmdir {step}"
    stopped = slurm(setup=f"echo $$ >{control_group}/cgroup.procs").run(script)
    assert (stopped.code, stopped.subcode) == (HoldCode.OUT_OF_RESOURCES, MEMORY_SUBCODE)


@pytest.mark.parametrize(
    ("membership", "counter", "is_own"),
    [
        ("0::/slurmstepd.scope/job_7/step_batch/user/task_0", "slurmstepd.scope/job_7/memory.events", True),
        ("0::/slurmstepd.scope/s5K1KKYAYG5D00/step_batch/user", "slurmstepd.scope/s5K1KKYAYG5D00/memory.events", True),
        ("4:memory:/slurm/job_7/step_batch/task_0\n0::/", "memory/slurm/job_7/step_0/task_1/memory.oom_control", True),
        ("0::/system.slice/slurmd.service", "system.slice/slurmd.service/memory.events", False),
    ],
)  # fmt: skip
def test_kills_are_counted_in_either_version_of_control_groups(tmp_path, membership, counter, is_own):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    path = tmp_path / "sys/fs/cgroup" / counter
    path.parent.mkdir(parents=True)
    for folder in (path.parent, *path.parents[:3]):
        (folder / path.name).write_text("oom_kill_disable 0\noom 9\noom_kill 2\n")
    kills = node.CgroupMemoryKills(OWN_GROUP, str(tmp_path))
    assert (kills.is_own, kills.since_start()) == (is_own, 0)
    path.write_text("oom_kill 3\noom_group_kill 5\n")
    assert kills.since_start() == 1


def test_a_kernel_that_counts_no_kills_vouches_for_nothing(tmp_path):
    kills = node.CgroupMemoryKills(OWN_GROUP, str(tmp_path))
    assert (kills.is_own, kills.since_start()) == (False, 0)


@pytest.mark.parametrize(
    ("kinds", "torn", "kind"),
    [
        ("start", b"", (Ended, 0)),
        ("result", b'[1, ["ended", 17', "lost"),
        ("start result", b"\0" * 64, "lost"),
    ],
)
def test_a_torn_record_is_neither_a_success_nor_a_silent_repeat(driver, cluster, torn, kinds, kind):
    launch = ended_unwatched(driver, cluster)
    for each in kinds.split():
        spool_file(driver, f"*.{each}").write_bytes(torn)
    driver.restart(launch)
    assert kind_of(driver.last(launch)) == kind


@pytest.mark.parametrize("patterns", ["*.start *.result", "*.json"])
def test_a_job_whose_records_are_gone_is_told_as_lost(driver, cluster, patterns):
    launch = ended_unwatched(driver, cluster)
    for pattern in patterns.split():
        spool_file(driver, pattern).unlink()
    driver.restart(launch)
    assert driver.last(launch).how == "lost"


def test_a_result_of_the_first_release_is_read(driver, cluster):
    launch = ended_unwatched(driver, cluster)
    result = spool_file(driver, "*.result")
    result.write_text(json.dumps(json.loads(result.read_text())[:2]))
    driver.restart(launch)
    assert driver.wait_for(launch, Ended).code == 0


def test_the_spool_is_for_its_user_alone(driver, cluster):
    launch = ended_unwatched(driver, cluster, "echo $TOKEN >&2; exit 1")
    files = list(Path(driver.context.folder).glob("*/[br]*/*"))
    assert {path.suffix for path in files} >= {".task", ".log", ".sh", ".result"}
    assert {path.stat().st_mode & 0o077 for path in files} == {0}
    driver.restart(launch)
