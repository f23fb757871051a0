"""Checkpoints at a `checkpoint_destination`, and those of evicted jobs."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from dagman._backends.stork.checkpoints import CheckpointStore
from dagman._backends.worker.system import processes
from dagman.backend import Checkpointed, Ended, HoldCode, Interrupted, Started
from dagman.common.transfer_errors import PermanentError
from dagman.engine import facts
from dagman.job import Supervision, Transfer
from dagman.journal.accounts import account_of
from stork.fetch import Fetcher
from stork.transfer.driver_cache import DriverCache
from stork.urls import Url
from tests.backends.local.conftest import driver, pool  # noqa: F401
from tests.backends.slurm.conftest import slurm_bed  # noqa: F401
from tests.backends.ssh.conftest import new_server, unshared  # noqa: F401
from tests.campaign.shared_url import Counting, serving
from tests.run.project import Project
from tests.stork.servers import PROTOCOLS, storage  # noqa: F401
from tests.waiting import until

SAMPLE = Path(__file__).parents[2] / "formats" / "checkpoint-1"


@pytest.fixture
def job_at(tmp_path):
    """Makes the store at a URL, with `put` for a state and `got` for the one that a new launch would find."""
    caches = []

    def make(url, site=None):
        caches.append(DriverCache(site))
        store, work = CheckpointStore(Fetcher(caches[-1], {}), Url.parse(url)), str(tmp_path / "work")

        def put(text):
            (tmp_path / "state").write_text(text)
            store.save(work, [(str(tmp_path / "state"), "deep/state")])

        def got():
            sandbox = tempfile.mkdtemp(dir=tmp_path)
            return store.restore(work, sandbox) and Path(sandbox, "deep/state").read_text()

        store.put, store.got = put, got
        return store

    yield make
    for drivers in caches:
        drivers.close()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_store_keeps_the_last_checkpoint_and_no_other(storage, job_at, protocol):  # noqa: F811
    server = storage.store(protocol)
    job = job_at(server.url("saved/job"), storage.site)
    assert job.got() is None
    for state in "123":
        job.put(state)
    assert (job.got(), len(server.names())) == ("3", 1)
    job.remove()
    assert (job.got(), server.names()) == (None, [])


def test_the_last_whole_one_survives_a_kill_during_the_next(job_at, tmp_path):
    job, folder = job_at(str(tmp_path / "job")), tmp_path / "job"
    first, second = folder / "checkpoint-a.tar", folder / "checkpoint-b.tar"
    job.put("1")
    older = first.read_bytes()
    job.put("2")
    first.write_bytes(older)  # killed before it removed the older one
    assert job.got() == "2"
    job.put("3")
    assert (job.got(), os.listdir(folder)) == ("3", [first.name])
    second.write_bytes(first.read_bytes()[:700])  # killed while it wrote in place
    assert job.got() == "3"
    job.put("4")
    assert (job.got(), os.listdir(folder)) == ("4", [second.name])
    second.write_bytes(second.read_bytes().replace(b"4\0", b"5\0"))
    with pytest.raises(PermanentError, match="damaged"):
        job.got()


def test_the_stored_sample_is_restored(job_at, tmp_path):
    assert job_at(str(shutil.copytree(SAMPLE, tmp_path / "job"))).got() == "step 7\n"


def evicted_and_again(driver, script, **fields):  # noqa: F811
    """The last event of the job's second launch. The script calls `evict` where the first is to end."""
    wait = "while :; do sleep 0.05; done"
    evict = f"evict() {{ [ -e {driver.path('once')} ] && return; touch {driver.path('once')}; kill $PPID; {wait}; }}"
    first, again = (driver.launch(f"{evict}\n{script}", **fields) for _ in range(2))
    again.cluster = first.cluster
    driver.submit(first)
    assert driver.last(first).how == "evicted"
    saves = [event for event in driver.seen[first.tag] if isinstance(event, Checkpointed)]
    driver.restart()
    driver.submit(again)
    return len(saves), driver.last(again)


@pytest.mark.parametrize("destination", [None, "saved"])
def test_an_evicted_sandbox_comes_back_at_every_depth(driver, destination):  # noqa: F811
    (driver.folder / "log").write_text("input\n")
    transfer = Transfer(
        True,
        inputs=("log",),
        outputs=("log", "d/n"),
        saves_on_eviction=True,
        checkpoint_destination=destination,
    )
    script = "mkdir -p d; echo step | tee -a log d/n; evict"
    saves, last = evicted_and_again(
        driver,
        script,
        transfer=transfer,
        output=str(driver.folder / "out"),
        supervision=Supervision(kill_grace_seconds=120),
    )
    assert (saves, last.code, last.reason) == (1, 0, "")
    assert [driver.lines(name) for name in ("n", "out")] == [["step", "step"]] * 2
    assert driver.lines("log") == ["input", "step", "step"]
    assert not list(driver.folder.glob("saved/*"))


def test_a_sandbox_is_not_saved_after_a_kill(driver):  # noqa: F811
    saves, last = evicted_and_again(
        driver,
        "trap '' TERM; echo torn >>state; evict",
        transfer=Transfer(True, saves_on_eviction=True),
        supervision=Supervision(kill_grace_seconds=0.1),
    )
    assert (saves, last.code, driver.lines("state")) == (0, 0, ["torn"])


def test_a_destination_that_cannot_be_read_holds_the_job_instead_of_starting_it_afresh(driver):  # noqa: F811
    launch = driver.launch(
        f"touch {driver.path('ran')}",
        transfer=Transfer(True, checkpoint_destination="saved"),
        supervision=Supervision(checkpoint_exit_code=85),
    )
    (folder := driver.folder / "saved" / f"{driver.context.run_id}-1.0").mkdir(parents=True)
    (folder / "checkpoint-a.tar").write_text("what is left")
    driver.submit(launch)
    last = driver.last(launch)
    assert (last.code, (driver.folder / "ran").exists()) == (HoldCode.INPUT_TRANSFER, False)
    assert f"{folder}/checkpoint-a.tar" in last.reason and "damaged" in last.reason


class Away(Counting):
    """Has no checkpoint when the job starts, and is down from then on."""

    def do_HEAD(self):
        self.server.requests.append(self.command)
        self.send_error(404 if len(self.server.requests) <= 2 else 503)


def test_a_job_runs_on_while_its_destination_is_away(driver, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "settings").write_text("[stork]\nmax_retry = 1\n")
    monkeypatch.setenv("DAGMAN_SETTINGS", str(tmp_path / "settings"))
    with serving(tmp_path, Away) as web:
        last = driver.run(
            "[ -e state ] && exit 0; touch state; exit 85",
            transfer=Transfer(True, checkpoint_destination=web.url),
            supervision=Supervision(checkpoint_exit_code=85),
        )
    assert (last.code, "cannot remove its checkpoint" in last.reason) == (0, True)
    assert "it runs on, but cannot save" in str(driver.seen) and "Checkpointed" not in str(driver.seen)


def test_only_the_time_since_the_last_checkpoint_is_lost():
    run = [
        facts.Submitted(0, 1, "A", 1, 1, requests=(2, 0, 0, 0)),
        facts.Launched(0, "1.0.1", "ssh"),
        Started(10, "1.0.1"),
        Checkpointed(40, "1.0.1"),
        Checkpointed(100, "1.0.1"),
        Interrupted(105, "1.0.1", "evicted"),
        facts.Launched(105, "1.0.2", "ssh"),
        Started(110, "1.0.2"),
        Ended(120, "1.0.2", 0),
    ]
    (usage,) = account_of(run)["usage"]
    assert (usage["useful_core_seconds"], usage["lost_core_seconds"]) == (200, 10)


COUNTING = """#!/bin/sh
PATH=/usr/bin:/bin
count=$(cat count 2>/dev/null || echo 0)
[ $count = 2 ] && exit 0
if [ $count = 1 ] && [ -z "$SLURM_JOB_ID" ]; then echo $PPID >{pool}.new; mv {pool}.new {pool}; exec sleep 600; fi
echo $count ${{SLURM_JOB_ID:+on Slurm}}; echo $((count + 1)) >count; exit 85
"""


def test_a_job_from_a_host_that_stays_down_finishes_on_slurm_from_s3(
    slurm_bed,  # noqa: F811
    storage,  # noqa: F811
    new_server,  # noqa: F811
    unshared,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    project, bucket = Project(Path(tempfile.mkdtemp(dir=unshared[1]))), storage.store("s3")
    server = new_server(hidden=project.folder)
    monkeypatch.setenv("SLURM_CONF", slurm_bed.config)
    hosts = {"config_file": str(server.config_file), "hosts": {"node": {"lost_after": 1}}}
    storage.configure(ssh=hosts, slurm={"poll_interval": 0.5})
    project.write("count.sh", COUNTING.format(pool=tmp_path / "pool"))
    project.write(
        "count.sub",
        "executable = count.sh\noutput = out\ncheckpoint_exit_code = 85\n"
        f"checkpoint_destination = {bucket.url()}\nqueue\n",
    )
    project.write("d.dag", "JOB count count.sub\n")
    manager = project.start("--backend", "ssh")
    try:
        until((tmp_path / "pool").exists)
        project.await_records("Checkpointed")
        assert len(bucket.names()) == 1 and not list(project.folder.glob("*.run/*/checkpoints/*"))
        project.run("edit", "d.dag", "count", "dag_backend=slurm")
        server.stop()
        processes.send(int((tmp_path / "pool").read_text()), signal.SIGTERM)
        assert manager.wait() == 0, project.said
    finally:
        project.tidy_up()
    assert [(project.folder / name).read_text() for name in ("out", "count")] == ["0\n1 on Slurm\n", "2\n"]
    assert [each["backend"] for each in project.records("Launched")] == ["ssh", "slurm"]
    assert bucket.names() == []
    rows = json.loads(project.run("history", "--by", "backend", "--json"))
    (on_host,) = (row for row in rows if row["backend"] == "ssh")
    assert on_host["useful_core_seconds"] > 0 and on_host["lost_core_seconds"] > 0
