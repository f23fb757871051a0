"""Packing on the real Slurm: the contract, a sample of the recorded cases, and what the views show."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.backend import Started
from dagman.job import Resources
from tests.backends.short_contract import ShortContract
from tests.backends.slurm.test_evidence import CANCELLED, OOM, logging
from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player
from tests.waiting import until


class TestPackedOnSlurm(ShortContract):
    @pytest.fixture
    def make_backend(self, calls):
        # One that needs the whole test bed would hold up the other tests' jobs, and wait for those that run.
        settings = {"poll_interval": 2, "pack": "always", "pack_cpus": 3}
        return lambda context: SlurmBackend(context._replace(settings=settings))


@pytest.fixture(scope="module")
def batch(request, slurm_bed, tmp_path_factory):
    scratch, environment = tmp_path_factory.mktemp("cases"), {**os.environ, "SLURM_CONF": slurm_bed.config}
    (scratch / "dagman.toml").write_text('[slurm]\npack = "always"\npack_idle = "3s"\n')
    player = Player("--backend slurm", scratch / "dagman.toml", scratch=scratch, environment=environment)
    with Batch(request, player, at_a_time=3) as batch:
        yield batch


# The other half is played packed through a login.
@each_case([CASES / f"{name}.case" for name in SAMPLE.split()[::2]], group="packed-cases")
def test_case(case, batch):
    batch.check(case)


def test_an_allocation_asks_for_what_its_jobs_need_and_each_sees_its_own_share(calls, drive):
    driver = drive(SlurmBackend, partition="main", time="5m", pack_time="30m")
    script = f"echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE >>{driver.path('seen')}"
    launches = [driver.launch(script, resources=Resources(1, 200)) for _ in range(2)]
    driver.submit(*launches)
    assert [driver.last(launch).code for launch in launches] == [0, 0]
    assert driver.lines("seen") == ["1 200"] * 2
    assert {"--partition=main", "--cpus-per-task=2", "--mem=464M", "--time=30"} <= set(calls.of("sbatch")[0])


def test_each_job_has_an_id_and_a_site_folder_of_its_own(calls, drive, tmp_path):
    (site := tmp_path / "site").mkdir()
    driver = drive(SlurmBackend, setup=f"export SLURM_TMPDIR={site}", pack_cpus=2)
    script = (
        f"mkdir $SLURM_TMPDIR/work && echo $SLURM_JOB_ID $SLURM_JOBID $SLURM_TMPDIR >>{driver.path('seen')}"
    )
    first = driver.launch(script)
    launches = [first, *(driver.like(first) for _ in range(5))]
    driver.submit(*launches)
    assert {driver.last(launch).code for launch in launches} == {0} and all(map(driver.is_packed, launches))
    ids = {int(line.split()[0]) for line in driver.lines("seen")}
    assert len(ids) == 6 and min(ids) >= 2**26 and max(ids) < 2**31
    assert set(driver.lines("seen")) == {f"{each} {each} {site}/{each}" for each in ids}
    until(lambda: not os.listdir(site))


@pytest.mark.parametrize(
    "line",
    [
        "srun true 2>/dev/null & wait",
        "SLURM_CONF={config} srun true",
        "scontrol show job $SLURM_JOB_ID | cat",
    ],
    ids=["srun", "srun after a module", "scontrol"],
)
def test_a_job_that_calls_slurm_gets_no_further_and_like_jobs_run_alone(calls, cluster, drive, line):
    driver = drive(SlurmBackend, pack_cpus=1, pack_allocations=1, kill_grace=1)
    script = f"{line.format(config=cluster.config)}\necho $? $SLURM_JOB_ID >>{driver.path('passed')}"
    first = driver.launch(f"export PATH=/usr/bin:/bin; {script}")
    driver.submit(first, like := driver.like(first))
    evicted = driver.last(first)
    assert evicted.how == "evicted" and "it called Slurm while it shared its allocation" in evicted.reason
    assert driver.last(like).code == 0 and not driver.is_packed(like)
    assert driver.lines("passed") == [f"0 {driver.wait_for(like, Started).backend_id}"]


def test_a_job_that_misses_the_folder_which_a_site_makes_for_each_job_is_not_done(calls, drive, tmp_path):
    driver = drive(SlurmBackend, setup=f"mkdir {tmp_path}/$SLURM_JOB_ID")
    assert driver.run(f"PATH=/bin; echo job $SLURM_JOB_ID >&2; rm {tmp_path}/$SLURM_JOB_ID; true").code == 0
    driver.submit(launch := driver.launch(f"cd {tmp_path}/$SLURM_JOB_ID; touch out", error=f"{tmp_path}/err"))
    assert "missed something that is named by its job id" in driver.last(launch).reason
    driver.submit(again := driver.again(launch))
    assert driver.last(again).code == 0
    assert (tmp_path / driver.wait_for(again, Started).backend_id / "out").exists()


def test_an_allocation_that_is_refused_for_its_size_is_asked_for_smaller(calls, drive):
    refusal = (
        "echo 'sbatch: error: Batch job submission failed: Requested node configuration is not available' >&2"
    )
    calls.spoil("sbatch", f'case "$*" in *--cpus-per-task=[3-8]*) {refusal}; exit 1;; esac')
    driver = drive(SlurmBackend, pack_allocations=1)
    launches = [driver.launch() for _ in range(8)]
    driver.submit(*launches)
    assert {driver.last(launch).code for launch in launches} == {0} and all(map(driver.is_packed, launches))
    assert calls.options("--cpus-per-task") == ["8", "4", "2"]


def test_an_allocation_that_would_stay_queued_for_its_time_is_replaced_at_once(calls, drive):
    calls.spoil("sbatch", 'case "$*" in *--time=60*) set -- --hold "$@";; esac')
    calls.spoil("squeue", '"$real" "$@" | sed -E "s/JobHeld[A-Za-z]+/PartitionTimeLimit/"; exit')
    driver = drive(SlurmBackend, poll_interval=600)
    assert driver.run().code == 0
    assert calls.options("--time") == ["60", "30"]


def test_jobs_that_state_no_memory_keep_within_what_slurm_gave_their_allocation(calls, drive):
    driver = drive(SlurmBackend, setup="export SLURM_MEM_PER_CPU=100")
    hog = ["-c", "import time; x = b'x' * (200 << 20); time.sleep(600)"]
    greedy, modest = (
        driver.launch(executable=sys.executable, arguments=hog),
        driver.launch(driver.gate("gate")),
    )
    driver.submit(greedy, modest)
    assert "more than its share of the memory" in driver.last(greedy).reason
    driver.open_gate("gate")
    assert driver.last(modest).code == 0


def test_a_cancelled_allocation_evicts_even_a_script_that_exits_0(calls, cluster, drive):
    driver = drive(SlurmBackend)
    launch = driver.launch(f"sleep 600 & echo >{driver.path('ran')}; wait; exit 0")
    driver.submit(launch)
    driver.until(lambda: driver.lines("ran"))
    cluster.call("scancel", driver.wait_for(launch, Started).backend_id)
    assert driver.last(launch).how == "evicted"


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def test_a_pool_that_was_stalled_still_tells_a_job_that_had_ended_from_one_that_was_cut_short(calls, drive):
    """The test plays Slurm's part, whose own CONT would wake the pool too early."""
    driver = drive(SlurmBackend)
    ended, cut = (
        driver.launch(f"echo $PPID >>{driver.path('pool')}; trap 'exit 0' TERM; {driver.gate(gate)}")
        for gate in ("ended", "cut")
    )
    driver.submit(ended, cut)
    job_id, _ = (driver.wait_for(launch, Started).backend_id for launch in (ended, cut))
    driver.until(lambda: driver.lines("ended.ran") and driver.lines("cut.ran"))
    pool, first, second = (int(driver.lines(name)[0]) for name in ("pool", "ended.ran", "cut.ran"))
    os.kill(pool, signal.SIGSTOP)
    try:
        until(lambda: state_of(pool) == "T")
        driver.open_gate("ended")
        until(lambda: state_of(first) == "Z")
        with open(f"/proc/{pool}/fd/2", "a") as log:
            print(CANCELLED.format("").replace("$SLURM_JOB_ID", job_id), file=log)
        os.kill(second, signal.SIGTERM)
        until(lambda: state_of(second) == "Z")
        os.kill(pool, signal.SIGTERM)
    finally:
        os.kill(pool, signal.SIGCONT)
    assert (driver.last(ended).code, driver.last(cut).how) == (0, "evicted")


def test_the_jobs_of_a_killed_allocation_do_not_wait_for_its_result(calls, cluster, drive):
    driver = drive(SlurmBackend, file_wait=3600)
    driver.submit(launch := driver.launch(driver.gate("gate")))
    cluster.call("scancel", "--full", "--signal=KILL", driver.wait_for(launch, Started).backend_id)
    assert driver.last(launch).how == "evicted"


@pytest.mark.parametrize("words", [CANCELLED.format(""), OOM], ids=["cancelled", "memory"])
def test_a_script_that_exits_0_once_slurm_has_begun_to_kill_its_allocation_is_not_done(calls, drive, words):
    driver = drive(SlurmBackend, setup="export SLURM_OF_POOL=$SLURM_JOB_ID")
    assert driver.run(logging(words.replace("$SLURM_JOB_ID", "$SLURM_OF_POOL"))).how == "evicted"


def test_the_views_show_allocations_and_their_idle_time(calls, tmp_path, monkeypatch):
    def dag(*words):
        return subprocess.run(["dag", *words], cwd=tmp_path, capture_output=True, text=True).stdout

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "w.dag").write_text(
        "JOB quick {\nexecutable = /bin/true\n}\nJOB slow {\nshell = until test -e go; do sleep 0.1; done\n}\n"
    )
    (tmp_path / "dagman.toml").write_text('backend = "slurm"\n[slurm]\npack = "always"\n')
    dag("submit", "--detach", "w.dag")
    try:
        journal = tmp_path / "w.dag.run/journal"
        until(lambda: journal.exists() and '"e":"NodeDone"' in journal.read_text())
        until(lambda: "allocations: 1 running, with 1 of 2 CPUs in use" in dag("status"))
    finally:
        (tmp_path / "go").touch()
        dag("wait")
    assert "(packed in slurm id " in dag("why", "w.dag", "quick")
    report = json.loads(dag("report", "--json"))
    (spent,), (usage,) = report["allocations"], report["usage"]
    assert spent["allocations"] == 1 and spent["idle_core_seconds"] > 0
    assert spent["core_seconds"] == pytest.approx(spent["idle_core_seconds"] + usage["useful_core_seconds"])
    (run,) = json.loads(dag("history", "--json"))
    assert run["idle_core_seconds"] == pytest.approx(spent["idle_core_seconds"], abs=1)
    assert "IDLE IN ALLOCATIONS" in dag("history")
    assert "Packed:         2 jobs, into allocations on slurm" in dag(
        "submit", "--dry-run", "--force", "w.dag"
    )
