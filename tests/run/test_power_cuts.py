"""What a power cut leaves, made by hand. `tests/campaign` cuts a real disk."""

import os
import re
import signal
import threading

import pytest

from dagman._backends.local import LocalBackend
from dagman.backend import Backend, Context, Ended, Launch
from dagman.engine import facts
from dagman.folder.layout import RunFolder
from dagman.job import Job
from dagman.journal.file import JournalWriter, read_facts
from dagman.journal.records import VERSION, encode
from dagman.recovery.power_cut import drop_unsynced_results
from dagman.run import syncing
from dagman.run.manager import StopRequests
from dagman.run.outboxes import Outbox
from dagman.run.submit import run_dag
from dagman.run.syncing import FileSyncer
from dagman.run.watcher import Watcher
from dagman.settings import Options
from tests.backends.local.pools import is_alive
from tests.waiting import until


def pool_records(project):
    (path,) = (project.journal.parent / "local").glob("*.jsonl")
    return path


def kill_everything(project, running):
    step, pool = project.pids_of(running)
    os.kill(pool, signal.SIGSTOP)
    project.crash()
    for pid in (pool, step):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pool))


def undo_syncs(project):
    """All but the one at the start of the run."""
    lines = project.journal.read_bytes().splitlines(keepends=True)
    later = [line for line in lines if b'"FilesSynced"' in line][1:]
    project.journal.write_bytes(b"".join(line for line in lines if line not in later))


def remount(project):
    path = pool_records(project)
    path.write_text(re.sub(r'(\["mount",[^,]*,")', r"\1earlier ", path.read_text()))


@pytest.fixture
def halfway(project):
    """A is done, and its child B runs."""
    project.dag("AB", "PARENT A CHILD B")
    project.open("A")
    project.start()
    project.await_start("B")
    project.await_records("Started", 2)
    return project


def test_a_job_whose_files_were_not_synced_runs_again_and_is_named(halfway):
    kill_everything(halfway, "B")
    undo_syncs(halfway)
    remount(halfway)
    halfway.open("all")
    said = halfway.submit()
    assert "lost power" in said and "These are known: A, B." in said
    assert halfway.ran == {"A": 2, "B": 2}


def test_a_job_whose_files_were_synced_stays_done(halfway):
    halfway.await_records("FilesSynced", 2)
    kill_everything(halfway, "B")
    remount(halfway)
    halfway.open("all")
    assert "lost power" in halfway.submit()
    assert halfway.ran == {"A": 1, "B": 2}


def test_no_view_calls_a_node_done_whose_files_may_be_lost(halfway):
    kill_everything(halfway, "B")
    undo_syncs(halfway)
    remount(halfway)
    assert halfway.status()["counts"].get("done", 0) == 0
    halfway.open("all")
    assert "These are known: A, B." in halfway.submit()


def test_a_command_reaches_a_node_whose_files_may_be_lost(halfway):
    kill_everything(halfway, "B")
    undo_syncs(halfway)
    remount(halfway)
    assert "1 node edited" in halfway.run("edit", "A", "arguments=edited")
    halfway.open("all")
    assert "These are known: A, B." in halfway.submit()
    assert halfway.ran == {"A": 1, "edited": 1, "B": 2}


def test_the_child_of_a_long_job_waits_for_its_files(project, monkeypatch):
    monkeypatch.setattr(syncing, "_LONG_JOB_SECONDS", 0)
    monkeypatch.setattr(LocalBackend, "sync_files", lambda _: (project.folder / "synced").touch())
    monkeypatch.setattr(syncing, "_GAP_SECONDS", 3600)
    project.write(
        "d.dag",
        "JOB A {\nshell = true\n}\nJOB B {\nshell = rm synced\n}\nJOB C {\nshell = rm synced\n}\n"
        "PARENT A CHILD B\nPARENT B CHILD C\n",
    )
    assert run_dag(Options(("d.dag",)), str(project.folder), Watcher(), StopRequests())["exit_code"] == 0


def test_killed_processes_are_no_power_cut(halfway):
    kill_everything(halfway, "B")
    undo_syncs(halfway)
    halfway.open("all")
    assert "lost power" not in halfway.submit()
    assert halfway.ran == {"A": 1, "B": 2}


@pytest.mark.parametrize("is_vouched_for", [True, False])
def test_a_job_that_ended_with_no_manager_counts_once_its_pool_has_synced(halfway, is_vouched_for):
    pool = halfway.pids_of("B")[1]
    halfway.await_records("FilesSynced", 2)
    halfway.crash()
    halfway.open("B")
    path = pool_records(halfway)
    until(lambda: not is_alive(pool))
    *lines, closed = path.read_text().splitlines(keepends=True)
    assert closed.startswith('["closed"')
    if not is_vouched_for:
        path.write_text("".join(line for line in lines if not line.startswith('["synced"')))
    remount(halfway)
    halfway.submit()
    assert halfway.ran == {"A": 1, "B": 1 if is_vouched_for else 2}


def test_a_busy_pool_with_no_manager_syncs_too(project):
    project.dag("AB")
    project.start()
    project.await_start("A", "B")
    project.crash()
    project.open("A")
    until(lambda: '["synced"' in pool_records(project).read_text())
    kill_everything(project, "B")
    remount(project)
    project.open("all")
    project.submit()
    assert project.ran == {"A": 1, "B": 2}


def test_short_jobs_share_their_syncs(project):
    project.write("true.sub", "executable = /bin/true\nqueue\n")
    chain = (f"JOB n{n} true.sub\n" + f"PARENT n{n - 1} CHILD n{n}\n" * bool(n) for n in range(300))
    project.write("d.dag", "".join(chain))
    project.submit()
    marks, (closed,) = project.records("FilesSynced"), project.records("DagClosed")
    assert len(marks) <= 4 + closed["time"] - marks[0]["time"]
    assert marks[-1]["length"] > project.journal.read_bytes().rindex(b'{"e":"Ended"')


def test_orders_and_ends_elsewhere_outlive_the_dropped_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalBackend, "kept_through_power_cut", lambda _: {"2.0.1"})
    folder = RunFolder(str(tmp_path / "d.dag"))
    os.makedirs(folder.of_backend("local"))
    trusted = [
        facts.RunStarted(1, VERSION, "id", str(tmp_path), {"files": ["d.dag"]}),
        facts.DagOpened(1, 1, [folder.dag_file], str(tmp_path), 9),
        facts.FilesSynced(1, 0),
        *(facts.Submitted(2, 1, name, number) for number, name in enumerate(["vouched", "here", "far"], 2)),
        facts.Launched(2, "2.0.1"),
        facts.Launched(2, "3.0.1"),
        facts.Launched(2, "4.0.1", "slurm"),
        Ended(3, "2.0.1", 0),
    ]
    staying = [Ended(5, "4.0.1", 0), facts.NodesHeld(6, 1, ["later"])]
    tail = [Ended(4, "3.0.1", 0), facts.NodeDone(4, 1, "here"), staying[0], facts.NodeDone(5, 1, "far")]
    lines = [*map(encode, trusted + tail), bytes(50) + b"\n", encode(staying[1])]
    (tmp_path / "d.dag.run" / "journal").write_bytes(b"".join(lines))
    said = drop_unsynced_results(folder)
    assert said.endswith("These are known: here.")
    assert drop_unsynced_results(folder) == said
    assert list(read_facts(folder.journal))[:-1] == trusted + staying


class Recorder(Backend):
    def __init__(self):
        super().__init__(Context("run", "/nowhere", {}, {}))
        self.calls, self.may_sync = [], threading.Event()

    def submit(self, launches):
        self.calls += [("submit", launch.tag) for launch in launches]

    def cancel(self, tags):
        self.calls += [("cancel", tag) for tag in tags]

    def sync_files(self):
        self.may_sync.wait()

    withdraw = adopt = fileno = events = close = None


def test_a_launch_to_a_cluster_and_its_orders_wait_for_the_files_before_it(tmp_path):
    journal = JournalWriter(str(tmp_path / "journal"), 0)
    syncer, backend = FileSyncer(journal, print, lambda: False), Recorder()
    outbox = Outbox(backend)

    def queue(tag):
        outbox.after_sync.append((syncer.round_needed, Launch(tag, Job("", (), "/"), "")))

    def sent():
        outbox.admit(syncer.rounds_done)
        outbox.send()
        return backend.calls

    queue("first")
    syncer.job_ended(backend)
    queue("second")
    syncer.begin_if_due(is_awaited=True)
    syncer.job_ended(backend)  # too late for the sync that has begun
    queue("third")
    outbox.cancels += ["first", "third"]
    assert sent() == [("submit", "first"), ("cancel", "first")]
    backend.may_sync.set()
    until(lambda: syncer.finish() or syncer.rounds_done)
    assert sent()[2:] == [("submit", "second")]
    syncer.sync_now()
    assert sent()[3:] == [("submit", "third"), ("cancel", "third")]
    syncer.close()
    journal.close()
