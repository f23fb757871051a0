"""The queue's folder: who may write it, who may read it, and which versions open it."""

import json
import os
import shutil
import sqlite3
import stat
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from dagman.common.lease import Holder, LeaseFolder
from stork import Queue, QueueError
from stork.client import connection as client
from stork.state import database, lease, wakeup
from stork.state.folder import FORMAT, QueueFolder
from tests.stork.queue.support import MIB, PATIENCE, Gate, end_of, noise, put, scheduler_of, stork, tree
from tests.waiting import until

SAMPLE = Path(__file__).parents[2] / "formats" / "stork-queue-1"


@pytest.fixture
def folder(tmp_path):
    made = QueueFolder(str(tmp_path / "queue"))
    made.create()
    return made


def test_one_lease_at_a_time(folder):
    first = lease.acquire(folder.leases)
    assert lease.holder(folder.leases).pid == os.getpid()
    assert lease.acquire(folder.leases) is None
    first.release()
    assert lease.holder(folder.leases) is None
    lease.acquire(folder.leases).release()


def test_a_scheduler_on_another_machine_lives_until_it_falls_silent(folder):
    theirs = put(Path(folder.leases, "7"), json.dumps({"host": "login2", "pid": 1, "bell": "x@login2"}))
    assert lease.acquire(folder.leases) is None
    long_ago = time.time() - 2 * lease.SILENCE_SECONDS
    os.utime(theirs, (long_ago, long_ago))
    ours = lease.acquire(folder.leases)
    assert ours.renew()
    assert not lease.PipeLease(LeaseFolder(folder.leases), 7).renew()
    ours.release()


def test_a_client_on_another_machine_uses_the_same_scheduler(queue, web, monkeypatch):
    running = queue.copy(web.offer("a", b"x", Gate()), "a")
    scheduler = scheduler_of(queue.folder)
    put("b")
    with monkeypatch.context() as login2, Queue(queue.folder) as remote:
        login2.setattr(Holder, "is_on_this_host", False)
        login2.setattr(wakeup, "has_listener", lambda *_, **__: False)  # a pipe does not reach across NFS
        assert end_of(remote, remote.copy("b", "c")).ok
        assert remote.remove(running)[0].state == "removed"
        assert remote.summary().scheduler.startswith(f"{scheduler}@")


def test_a_read_that_a_commit_overtakes_is_not_believed(folder):
    with closing(database.open_for_writing(folder)) as writer:

        def overtaken(reader):
            writer.execute("INSERT INTO facts VALUES ('a', 1)")
            return reader.execute("SELECT count(*) FROM facts").fetchone()[0]

        with pytest.raises(database.Torn):
            database.read(folder, overtaken)
        assert (
            database.read(folder, lambda reader: reader.execute("SELECT value FROM facts").fetchone()[0]) == 1
        )


def test_a_commit_that_a_crash_cut_short_is_undone(queue, tmp_path):
    crashed = QueueFolder(str(tmp_path / "crashed"))
    crashed.create()
    with closing(database.open_for_writing(crashed)) as writer:
        writer.executescript("PRAGMA cache_size = 5; BEGIN")  # so that it spills into the database
        writer.executemany("INSERT INTO requests (source) VALUES (?)", [["x" * 1000]] * 500)
        shutil.copytree(crashed.path, queue.folder)
    with pytest.raises(database.Torn):
        database.read(QueueFolder(queue.folder), lambda _: None)
    assert queue.status() == []


def test_a_queues_files_are_its_owners_alone_and_hold_no_secret_once_it_is_done(queue, web):
    before = os.umask(0)
    try:
        gate = Gate()
        url = web.offer("a", b"x", 500, gate).replace("://", "://ana:hunter2@") + "?signature=s3cr3t"
        number = queue.copy(url, "a", log="log")
        assert gate.reached.wait(PATIENCE)
        for path in (Path(queue.folder), *Path(queue.folder).rglob("*")):
            with suppress(FileNotFoundError):  # a draft
                assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    finally:
        os.umask(before)
    shown = [stork("status", "--queue", queue.folder, *flags).stdout for flags in ([], ["--json"], [number])]
    gate.set()
    assert end_of(queue, number).ok
    queue.close()
    until(lambda: not scheduler_of(queue.folder))
    assert all("ana@127.0.0.1" in text for text in shown)
    for content in (
        *(text.encode() for text in shown),
        Path("log").read_bytes(),
        *tree(queue.folder).values(),
    ):
        assert b"hunter2" not in content
        assert b"s3cr3t" not in content


def test_a_queue_of_format_1_goes_on(queue):
    """See the README beside the sample."""
    shutil.copytree(SAMPLE, queue.folder)
    end_of(queue, 3)
    end_of(queue, 6)
    assert [(one.id, one.kind, one.state) for one in queue.status()] == [
        (1, "transfer", "done"),
        (2, "transfer", "failed"),
        (3, "transfer", "failed"),
        (4, "reserve", "done"),
        (5, "reserve", "waiting"),
        (6, "remove", "done"),
    ]
    assert queue.status(1)[0].bytes_done == 5
    assert queue.status(3)[0].error == "/nonexistent/stork-sample/later: no such file or folder"
    assert [(lot.reserve_id, lot.size) for lot in queue.summary().lots] == [("first", 8 * 2**20)]
    queue.release("first")
    assert end_of(queue, 5).ok


def moved_here(sample, queue, *renames):
    """A sample's paths and ports are those of the machine that wrote it."""
    os.mkdir(queue.folder)
    shutil.copy(SAMPLE.with_name(sample) / "queue.db", queue.folder)
    with closing(sqlite3.connect(QueueFolder(queue.folder).database)) as stored, stored:
        for pair in (("/var/tmp/stork-sample", os.getcwd()), *renames):
            stored.execute("UPDATE requests SET spec = replace(spec, ?, ?)", pair)
            stored.execute("UPDATE tasks SET token = replace(token, ?, ?)", pair)
        stored.execute("DELETE FROM facts WHERE name = 'settings'")  # they slowed it, to be killed half way


def test_transfers_that_format_1_left_half_done_are_finished(queue, web):
    """See the README beside the sample."""
    moved_here("stork-queue-1-half-done", queue, ("127.0.0.1:34073", web.host))
    shutil.copytree(SAMPLE.with_name("stork-queue-1-half-done") / "out", "out")
    web.offer("large", noise(MIB + 1))
    for name in "bc":
        put(f"in/{name}", noise(300_000))
    large, folder = queue.wait([1, 2], PATIENCE)
    assert (large.state, large.bytes_moved) == ("done", MIB + 1 - 102400)
    assert (folder.state, folder.files_done) == ("done", 3)
    assert tree("out") == {"large": noise(MIB + 1), "folder/a": b"a"} | {
        f"folder/{one}": noise(300_000) for one in "bc"
    }


@pytest.mark.parametrize("sample", ["stork-queue-2", "stork-queue-3"])
def test_a_queue_of_a_later_format_goes_on(queue, sample):
    moved_here(sample, queue)
    put("missing")
    queue.retry(2)
    statuses = queue.wait([1, 2], PATIENCE)
    assert [(one.kind, one.state, one.files_deleted) for one in statuses] == [
        ("sync", "done", 1),
        ("move", "done", 0),
    ]
    assert (os.path.exists("missing"), os.path.exists("moved")) == (False, True)


def test_a_scheduler_of_format_1_that_is_in_the_way_is_named(queue, monkeypatch):
    monkeypatch.setattr(client, "_UPGRADE_SECONDS", 0)
    shutil.copytree(SAMPLE, queue.folder)
    QueueFolder(queue.folder).create()
    older = lease.acquire(QueueFolder(queue.folder).leases)
    assert queue.status(1)[0].ok
    with pytest.raises(QueueError, match=f'"kill {os.getpid()}"'):
        queue.move(put("a"), "b")
    older.release()
    monkeypatch.setattr(client, "_UPGRADE_SECONDS", PATIENCE)
    until(lambda: queue.status() and os.path.exists("b"))


def test_the_sample_has_the_schema_of_today(folder):
    """If not, the change needs a new FORMAT, a way up from the old one, and a sample of its own."""

    def schema(connection):
        return [tuple(row) for row in connection.execute("SELECT name, sql FROM sqlite_master ORDER BY name")]

    with closing(database.open_for_writing(folder)) as fresh:
        assert database.read(QueueFolder(str(SAMPLE.with_name(f"stork-queue-{FORMAT}"))), schema) == schema(
            fresh
        )


def test_a_queue_of_a_newer_format_is_refused_and_left_untouched():
    put("newer/queue.db", (SAMPLE / "queue.db").read_bytes())
    with closing(sqlite3.connect("newer/queue.db")) as newer:
        newer.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = tree("newer")
    for command in (["status"], ["copy", "a", "b"], ["wait"], ["rm", "1"], ["retry", "--all"], ["serve"]):
        refused = stork(*command, "--queue", "newer")
        assert refused.returncode == 2
        assert f"is a queue of format {FORMAT + 1}" in refused.stderr
        assert "Upgrade dagman" in refused.stderr
    assert (os.listdir("newer"), tree("newer")) == (["queue.db"], before)


@pytest.mark.parametrize(("path", "cause"), [("file", "Not a directory"), ("junk", "it is not a database")])
def test_something_else_in_place_of_a_queue(path, cause):
    put("file")
    put("junk/queue.db")
    with pytest.raises(QueueError, match=cause):
        Queue(path).copy("a", "b")
    assert tree(".") == {"file": b"content", "junk/queue.db": b"content"}


def test_a_look_at_a_queue_that_is_not_there_makes_nothing():
    with Queue("none") as queue:
        assert (queue.status(), queue.wait(), queue.summary().requests) == ([], [], [])
    assert os.listdir() == []
