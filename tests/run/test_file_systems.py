import errno
import os
import subprocess

import pytest

from dagman.condor.rescue import rescue_numbers
from dagman.loading import late_files
from dagman.loading.late_files import LateFiles
from tests.engine.simulation import Simulation
from tests.run.project import Project
from tests.waiting import until


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as filler, pytest.raises(OSError) as caught:
        while True:
            filler.write(bytes(4096))
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("crash", [False, True], ids=["goes on", "is killed while full"])
def test_a_disk_that_fills_and_is_freed_loses_and_repeats_nothing(tmp_path, small_disk, crash):
    """The run's records are on the small disk. Its ledger is not, so that every job can tell that it ran."""
    project, names = Project(tmp_path), [f"n{number}" for number in range(80)]
    (tmp_path / "d.dag.run").symlink_to(small_disk)
    project.dag(["first", *names], f"PARENT first CHILD {' '.join(names)}")
    try:
        manager = project.start("-maxjobs", "4")
        project.await_start("first")
        fill(small_disk)
        project.open("all")
        until(lambda: "No space left on device" in project.said)
        assert len(project.ran) < len(names), "nothing new starts"
        assert "running" in project.run("status", "d.dag")
        if crash:
            project.crash()
        os.unlink(small_disk / "filler")
        assert (project.start() if crash else manager).wait() == 0
        assert project.ran == dict.fromkeys(["first", *names], 1)
    finally:
        project.tidy_up()


def test_a_rescue_file_waits_for_room_and_is_never_seen_in_part(tmp_path, small_disk):
    project = Project(tmp_path)
    (small_disk / "d.dag").write_text("JOB A gate.sub\nJOB B absent.sub\nPARENT A CHILD B\n")
    with open(tmp_path / "said", "w") as said:
        manager = subprocess.Popen(["dag", "submit", "disk/d.dag"], cwd=tmp_path, stdout=said, stderr=said)
    project.managers.append(manager)
    project.journal = small_disk / "d.dag.run" / "journal"
    try:
        project.await_running("A")
        project.await_published()  # a summary that is being replaced would free some room
        fill(small_disk)
        project.open("A")
        until(lambda: "No space left on device" in project.said)
        assert not (small_disk / "d.dag.rescue001").exists()
        os.unlink(small_disk / "filler")
        assert manager.wait() == 1
        assert "DONE A\n" in (small_disk / "d.dag.rescue001").read_text()
    finally:
        project.tidy_up()


def test_a_run_leaves_a_handful_of_files_at_any_size(project):
    project.write("true.sub", "executable = /bin/true\nqueue\n")
    project.write("d.dag", "".join(f"JOB n{number} true.sub\n" for number in range(500)))
    before = set(project.folder.rglob("*"))
    project.submit()
    assert len(set(project.folder.rglob("*")) - before) <= 8


def test_readers_take_no_lock_and_write_nothing(project):
    project.dag("A")
    project.start()
    project.await_records("Started")
    project.crash()
    (project.journal.parent / "status.json").unlink()

    def snapshot():
        return {path.name: path.read_bytes() for path in project.journal.parent.iterdir() if path.is_file()}

    before = snapshot()
    assert project.status()["counts"] == {"running": 1}
    assert snapshot() == before


def test_a_file_from_another_host_is_looked_for_afresh_and_awaited_for_a_while(tmp_path, monkeypatch):
    dag = Simulation(tmp_path, "JOB A j\nJOB B late.sub\nPARENT A CHILD B").root
    files = LateFiles()
    assert not files.is_awaited(dag, 1, 100), "no job has run elsewhere"
    files.remote_backend_reported(100)
    assert files.is_awaited(dag, 1, 101)
    files.remote_backend_reported(105)
    assert not files.is_awaited(dag, 1, 100 + late_files.AWAITED_SECONDS)
    # As on NFS, the file appears once its folder is listed.
    monkeypatch.setattr(os, "listdir", lambda folder: (tmp_path / "late.sub").touch())
    assert not files.is_awaited(dag, 1, 101)
    assert (tmp_path / "late.sub").exists()


@pytest.mark.parametrize("neighbours", [0, 600])
def test_rescue_files_are_found_in_a_folder_of_any_size(tmp_path, neighbours):
    for name in (
        *range(neighbours),
        "d.dag.rescue002",
        "d.dag.rescue100",
        "d.dag.rescue101",
        "d.dag.rescue003.old",
    ):
        (tmp_path / str(name)).touch()
    assert rescue_numbers([str(tmp_path / "d.dag")]) == [2, 100, 101]
