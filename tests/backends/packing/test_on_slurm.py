"""Packing on the real Slurm: the contract, a sample of the recorded cases, and what the views show."""

import json
import os
import subprocess
import sys

import pytest

from dagman._backends.batch.slurm.dialect import SlurmBackend
from dagman.backend import Started
from dagman.job import Resources
from dagman.testing import BackendContract
from tests.backends.slurm.test_evidence import CANCELLED, OOM, logging
from tests.backends.slurm.test_runs import SAMPLE
from tests.conformance.batch import Batch, each_case
from tests.conformance.runner import CASES, Player
from tests.waiting import until


class TestPackedOnSlurm(BackendContract):
    @pytest.fixture
    def make_backend(self, calls):
        return lambda context: SlurmBackend(context._replace(settings={"poll_interval": 2, "pack": "always"}))


@pytest.fixture(scope="module")
def batch(request, slurm_bed, tmp_path_factory):
    scratch, environment = tmp_path_factory.mktemp("cases"), {**os.environ, "SLURM_CONF": slurm_bed.config}
    (scratch / "dagman.toml").write_text('[slurm]\npack = "always"\npack_idle = "3s"\n')
    player = Player("--backend slurm", scratch / "dagman.toml", scratch=scratch, environment=environment)
    with Batch(request, player, at_a_time=3) as batch:
        yield batch


@each_case([CASES / f"{name}.case" for name in SAMPLE.split()], group="packed-cases")
def test_case(case, batch):
    batch.check(case)


def test_an_allocation_asks_for_what_its_jobs_need_and_each_sees_its_own_share(calls, drive):
    driver = drive(SlurmBackend, partition="main", time="5m", pack_time="30m")
    script = f"echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_JOB_ID >>{driver.path('seen')}"
    launches = [driver.launch(script, resources=Resources(1, 200)) for _ in range(2)]
    driver.submit(*launches)
    assert [driver.last(launch).code for launch in launches] == [0, 0]
    assert driver.lines("seen") == [f"1 200 {driver.wait_for(launches[0], Started).backend_id}"] * 2
    assert {"--partition=main", "--cpus-per-task=2", "--mem=464M", "--time=30"} <= set(calls.of("sbatch")[0])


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


@pytest.mark.parametrize("words", [CANCELLED.format(""), OOM], ids=["cancelled", "memory"])
def test_a_script_that_exits_0_once_slurm_has_begun_to_kill_its_allocation_is_not_done(calls, drive, words):
    assert drive(SlurmBackend).run(logging(words)).how == "evicted"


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
