"""On the test bed as it is."""

import os
import shutil
import signal
import stat
import time
from dataclasses import replace
from pathlib import Path

import pytest

from dagman.backend import Ended, Interrupted, Progress, Refused, Started
from dagman.job import Resources, Supervision
from tests.backends.local.test_containers import image, needs_apptainer  # noqa: F401
from tests.backends.slurm.clusters import told

HELD = {"slurm_options": "--hold"}


def test_like_jobs_share_an_array_and_go_in_order_of_priority(driver, calls, cluster):
    small = [driver.launch(commands=HELD) for _ in range(3)]
    large = driver.launch(commands=HELD, resources=Resources(2, 300))
    small[2].order, large.order = (-1, 0), (-2, 0)
    driver.submit(*small, large)
    first, second, third, alone = (told(driver, launch, "JobHeld").backend_id for launch in (*small, large))
    array = third.removesuffix("_0")
    assert (first, second) == (f"{array}_1", f"{array}_2")
    assert int(alone) < int(array)
    assert [cluster.field(alone, code) for code in "Cmj"] == ["2", "300M", "node4"]
    assert calls.options("--array") == [None, "0-2"]
    assert calls.options("--priority") == calls.options("--nice") == [None, None]


def test_while_many_like_jobs_are_pending_new_ones_gather(slurm, calls):
    driver = slurm(poll_interval=600)
    like = [driver.launch(commands=HELD) for _ in range(10)]
    driver.submit(*like[:8])
    driver.until(lambda: calls.of("sbatch"))
    driver.submit(like[8], driver.launch(commands=HELD, resources=Resources(2)))
    driver.until(lambda: len(calls.of("sbatch")) == 2)
    driver.submit(like[9])
    driver.until(lambda: len(calls.of("sbatch")) == 3)
    assert calls.options("--array") == ["0-7", None, "0-1"]


def test_one_query_covers_all_jobs_at_the_set_pace(slurm, calls):
    driver, began = slurm(poll_interval=30), time.monotonic()
    launches = [driver.launch(commands=HELD, resources=Resources(1, 200 + n)) for n in range(6)]
    driver.submit(*launches)
    for launch in launches:
        told(driver, launch, "JobHeld")
    queries = calls.of("squeue")
    assert len(queries) <= 1 + (time.monotonic() - began) / 2
    assert {"--states=all", "--all", "--array"} <= set(queries[0])
    assert not any(word.startswith(("--job", "-j")) for word in queries[0])  # one forgotten id would fail it


def test_what_an_enclosing_job_has_set_reaches_neither_slurm_nor_the_job(slurm, monkeypatch):
    outer = {
        "SLURM_JOB_ID": "999999",
        "SLURM_ARRAY_TASK_ID": "7",
        "SLURM_MEM_PER_GPU": "1",
        "SBATCH_ARRAY_INX": "3-4",
        "SBATCH_MEM_PER_NODE": "999T",
        "SQUEUE_NAMES": "other",
        "SQUEUE_PARTITION": "other",
    }
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    driver = slurm()
    launch = driver.launch(f"env >{driver.path('env')}; {driver.gate('gate')}; exit 2", environment=outer)
    driver.submit(launch)
    job_id = driver.wait_for(launch, Started).backend_id
    driver.open_gate("gate")
    assert driver.last(launch).code == 2
    seen = dict(line.partition("=")[::2] for line in driver.lines("env"))
    assert {name: seen[name] for name in outer if name in seen} == {"SLURM_JOB_ID": job_id}
    assert seen["SLURM_CONF"] == os.environ["SLURM_CONF"]


def test_each_job_sees_only_its_own_gpus(driver):
    script = 'echo "[$CUDA_VISIBLE_DEVICES]" >>' + f"{driver.path('cards')}; {driver.gate('gate')}"
    driver.submit(*(driver.launch(script, resources=Resources(gpus=gpus)) for gpus in (0, 1, 1)))
    driver.until(lambda: len(driver.lines("cards")) == 3)
    assert sorted(driver.lines("cards")) == ["[0]", "[1]", "[]"]


@pytest.mark.parametrize("name", ["50%j %%a it's $(é) |\nx", "a\\b %j"])
def test_the_folder_may_have_any_name_and_is_left_clean(slurm, tmp_path, name):
    folder = tmp_path / name
    folder.mkdir()
    driver = slurm(folder)
    launches = [replace(driver.launch(driver.gate("gate") + "; exit 3"), node="a%j\n'") for _ in range(2)]
    driver.submit(*launches)
    driver.until(lambda: len(driver.lines("gate.ran")) == 2)
    tasks = list(Path(driver.context.folder).rglob("*.task"))
    assert [stat.S_IMODE(task.stat().st_mode) for task in tasks] == [0o600] * 2
    assert all(task.with_suffix(".log").exists() for task in tasks)
    driver.open_gate("gate")
    assert [driver.wait_for(launch, Ended).code for launch in launches] == [3, 3]
    driver.backend.events()
    driver.until(lambda: not list(Path(driver.context.folder).glob("*/[br]*/*")))
    driver.backend.close()
    assert not os.path.exists(driver.context.folder)


def test_cancel_sends_the_jobs_own_signal_and_waits_for_it(driver, cluster):
    script = f"trap 'sleep 0.3; echo tidied >{driver.path('out')}; exit' USR1; {driver.gate('gate')}"
    running = driver.launch(
        script, supervision=Supervision(kill_signal=signal.SIGUSR1.value, kill_grace_seconds=600)
    )
    queued = [driver.launch(commands=HELD) for _ in range(3)]
    driver.submit(running, *queued)
    ids = [told(driver, launch, "JobHeld").backend_id for launch in queued]
    driver.until(lambda: driver.lines("gate.ran"))
    driver.backend.cancel([running.tag, queued[0].tag, queued[2].tag])
    assert driver.wait_for(running, Interrupted).how == "cancelled"
    assert driver.lines("out") == ["tidied"]
    assert [driver.last(launch).how for launch in queued[::2]] == ["cancelled"] * 2
    assert [cluster.field(each, "T") == "PENDING" for each in ids] == [False, True, False]


def test_scancel_from_outside_reaches_the_program_and_removes_the_job(slurm, cluster):
    driver = slurm(kill_grace=600)
    running = driver.launch(f"trap 'echo tidied >{driver.path('out')}; exit 1' TERM; {driver.gate('gate')}")
    queued = [driver.launch(commands=HELD) for _ in range(2)]
    driver.submit(running, *queued)
    driver.until(lambda: driver.lines("gate.ran"))
    ids = driver.wait_for(running, Started).backend_id, told(driver, queued[0], "JobHeld").backend_id
    cluster.call("scancel", *ids)
    for launch in (running, queued[0]):
        assert "scancel" in driver.wait_for(launch, Refused).reason
    assert driver.lines("out") == ["tidied"]


def test_a_job_can_start_steps_with_srun(driver):
    script = f"{shutil.which('srun')} /bin/sh -c 'echo $SLURM_PROCID' >{driver.path('ranks')}"
    ended = driver.run(script, commands={"slurm_options": "--ntasks=2"})
    assert (ended.code, sorted(driver.lines("ranks"))) == (0, ["0", "1"]), ended


@needs_apptainer
def test_a_job_runs_in_a_container(driver, image):  # noqa: F811
    ended = driver.run("cat /only-in-the-image", container=image, output=str(driver.folder / "out"))
    assert (ended.code, driver.lines("out")) == (0, ["inside"]), ended


def test_a_shortage_on_the_node_is_told(driver):
    launch = driver.launch()
    with open(launch.job.executable, "a"):  # a program that is being written cannot be run
        driver.submit(launch)
        told(driver, launch, "is open for writing")
    assert driver.last(launch).code == 0


def test_usage_is_told_to_a_policy_that_reads_it(driver):
    launch = driver.launch(driver.gate("gate"), supervision=Supervision(report_usage=True))
    driver.submit(launch)
    assert driver.wait_for(launch, Progress).memory_kib > 0
