"""What each kind of request and each attribute does, on a real scheduler."""

import hashlib
import os
import re
from pathlib import Path

import pytest

from stork import InvalidInput, QueueError
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Gate,
    end_of,
    noise,
    partial_files,
    put,
    tree,
    when,
)
from tests.waiting import until


def event_codes(log):
    return [int(code) for code in re.findall(r"^(\d{3}) \(", Path(log).read_text(), re.MULTILINE)]


def test_a_file_arrives_and_its_status_tells_how(queue, tmp_path):
    put("a", noise(3 * MIB))
    status = end_of(queue, queue.copy("a", "deep/er/b"))
    assert tree("deep") == {"er/b": noise(3 * MIB)}
    assert (status.id, status.state, status.error, status.attempts) == (1, "done", "", 1)
    assert (status.source, status.destination) == (f"{tmp_path}/a", f"{tmp_path}/deep/er/b")
    assert (status.files_done, status.bytes_done, status.bytes_total) == (1, 3 * MIB, 3 * MIB)
    assert status.submitted <= status.started <= status.ended


def test_folders_and_wildcards(queue):
    files = {"a.fq": b"1", "b c.fq": b"22", "é[1].txt": b"", "sub/d.fq": b"4444"}
    for name, content in files.items():
        put(f"in/{name}", content)
    os.mkdir("there")
    os.mkdir("empty")
    statuses = queue.wait(
        [
            queue.copy("in", "all"),
            queue.copy("in/", "top", recursive_copy=False),
            queue.copy("in/*.fq", "some"),
            queue.copy("in/a.fq", "there"),
            queue.copy("empty", "nothing"),
            queue.copy("in/a.fq", "renamed/b", recursive_copy=True),
        ],
        timeout=PATIENCE,
    )
    assert [(one.state, one.files, one.files_done) for one in statuses] == [
        ("done", count, count) for count in (4, 3, 2, 1, 0, 1)
    ]
    assert statuses[0].bytes_done == statuses[0].bytes_total == 7
    assert tree("all") == files
    assert tree("top").keys() == files.keys() - {"sub/d.fq"}
    assert tree("some").keys() == {"a.fq", "b c.fq"}
    assert tree("renamed") == {"b": b"1"}
    assert tree("there") == {"a.fq": b"1"}


def test_a_name_that_is_not_utf8_is_copied(queue):
    name = os.fsdecode(b"caf\xe9")
    try:
        put(f"in/{name}")
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    ids = [queue.copy("in", "out"), queue.copy(f"in/{name}", f"one/{name}"), queue.copy(f"{name}x", "b")]
    assert [status.state for status in queue.wait(ids, timeout=PATIENCE)] == ["done", "done", "failed"]
    assert tree("out") == tree("one") == {name: b"content"}


def test_a_folder_with_more_files_than_a_window(queue):
    for number in range(700):
        put(f"in/{number % 7}/{number}", str(number))
    status = end_of(queue, queue.copy("in", "out"))
    assert (status.state, status.files_done, status.attempts) == ("done", 700, 700)
    assert tree("out") == tree("in")


def test_one_bad_file_fails_its_folder_and_a_retry_copies_only_that(queue):
    for name in "abc":
        put(f"in/{name}")
    os.makedirs("out/b")
    number = queue.copy("in", "out")
    status = end_of(queue, number)
    assert (status.state, status.files_done, status.files_failed) == ("failed", 2, 1)
    assert [cause.split(": ")[0] for cause in queue.failures(number)] == [os.path.abspath("out/b")]
    os.rmdir("out/b")
    os.unlink("out/a")
    queue.retry(number)
    status = end_of(queue, number)
    assert (status.state, status.files_done, status.files_failed, status.error) == ("done", 3, 0, "")
    assert tree("out").keys() == {"b", "c"}


def test_a_missing_source_fails_at_once_and_a_corrected_request_goes_at_once(open_queue, web):
    queue = open_queue(retry_delay="1 hour")
    for source in ("missing", web.url("missing"), web.offer("secret", b"", 403)):
        status = end_of(queue, queue.copy(source, "b"))
        assert (status.state, status.attempts) == ("failed", 1)
        assert re.search(r"missing: .*(no such file|404)|secret: .*403", status.error)
    assert end_of(queue, queue.copy(web.offer("a"), "b")).ok


@pytest.mark.parametrize(
    ("attributes", "there", "state", "left", "moved"),
    [
        ({}, "old", "done", "new", 3),
        ({"if_exists": "skip"}, "old", "done", "old", 0),
        ({"if_exists": "fail"}, "old", "failed", "old", 0),
        ({"if_exists": "fail"}, "new", "done", "new", 0),
        ({"sync_only": True}, "new", "done", "new", 0),
        ({"sync_only": True}, "older", "done", "new", 3),
        ({"sync_only": True, "verify_checksum": True}, "old", "done", "new", 3),
    ],
)
def test_a_destination_that_exists(queue, attributes, there, state, left, moved):
    os.utime(put("b", there), (1e9, 1e9))
    put("a", "new")
    status = end_of(queue, queue.copy("a", "b", **attributes))
    assert (status.state, Path("b").read_text(), status.bytes_moved, status.attempts) == (
        state,
        left,
        moved,
        1,
    )


def test_a_wrong_checksum_leaves_the_older_file(queue):
    put("a", "new")
    put("b", "old")
    status = end_of(queue, queue.copy("a", "b", checksum=hashlib.sha256(b"other").hexdigest()))
    assert status.state == "failed"
    assert hashlib.sha256(b"new").hexdigest() in status.error
    assert (Path("b").read_text(), partial_files(".")) == ("old", [])
    assert end_of(queue, queue.copy("a", "b", checksum=f"MD5:{hashlib.md5(b'new').hexdigest()}")).ok


def test_remove_deletes_files_and_a_folder_only_when_asked(queue):
    for name in ("a", "b.tmp", "c.tmp", "kept", "folder/d"):
        put(f"data/{name}")
    ids = [queue.delete(f"data/{name}") for name in ("a", "*.tmp", "never-there", "folder")]
    assert [status.state for status in queue.wait(ids, timeout=PATIENCE)] == [
        "done",
        "done",
        "done",
        "failed",
    ]
    assert tree("data").keys() == {"kept", "folder/d"}
    assert end_of(queue, queue.delete("data/folder", recursive_copy=True)).ok
    assert os.listdir("data") == ["kept"]


def test_a_higher_priority_goes_first_even_from_behind_a_long_queue(open_queue, web):
    queue, gate = open_queue(max_transfers=1), Gate()
    queue.copy(web.offer("first", b"x", gate), "out/")
    assert gate.reached.wait(PATIENCE)
    plain = [f"plain{number}" for number in range(60)]
    queue.submit({"dap_type": "transfer", "src_url": web.offer(name), "dest_url": "out/"} for name in plain)
    for name, priority in (("low", -1), ("high", 5), ("highest", 9)):
        queue.copy(web.offer(name), "out/", priority=priority)
    gate.set()
    queue.wait(timeout=PATIENCE)
    assert web.asked_for() == ["first", "highest", "high", *plain, "low"]
    assert web.connections == 1


def test_many_urgent_requests_all_go_before_the_rest_of_those_under_way(open_queue, web):
    queue, gate = open_queue(max_transfers=1), Gate()

    def requests(kind, count, priority):
        urls = (web.offer(f"{kind}{n}", b"x", *[gate] * (f"{kind}{n}" == "low100")) for n in range(count))
        return [
            {"dap_type": "transfer", "src_url": url, "dest_url": "out/", "priority": priority} for url in urls
        ]

    queue.submit(requests("low", 900, 0))
    assert gate.reached.wait(PATIENCE)
    queue.submit(requests("high", 900, 5))
    gate.set()
    assert all(status.ok and status.attempts == 1 for status in queue.wait(timeout=PATIENCE))
    low, high = ([f"{kind}{n}" for n in range(900)] for kind in ("low", "high"))
    assert web.asked_for() == low[:101] + high + low[101:]


def test_the_log_tells_each_failed_attempt_and_the_end(queue, web):
    end_of(queue, queue.copy(web.offer("a", b"x", 500, 502), "a", log="logs/good"))
    end_of(queue, queue.copy("missing", "b", log="logs/bad"))
    gate = Gate()
    number = queue.copy(web.offer("c", b"x", gate), "c", log="logs/removed")
    assert gate.reached.wait(PATIENCE)
    queue.remove(number)
    assert event_codes("logs/good") == [0, 1, 8, 8, 5]
    assert event_codes("logs/bad") == [0, 1, 8, 5]
    assert event_codes("logs/removed") == [0, 1, 9]
    htcondor = pytest.importorskip("htcondor2")
    ends = [list(htcondor.JobEventLog(f"logs/{name}").events(0))[-1] for name in ("good", "bad")]
    assert [(end.cluster, end["ReturnValue"]) for end in ends] == [(1, 0), (2, 1)]


def test_rm_stops_a_transfer_and_leaves_no_partial_file(queue, web):
    put("out/big", "old")
    number = queue.copy(web.offer("big", noise(4 * MIB), Gate(after=2 * MIB)), "out/big")
    running = when(queue, number, lambda status: status.bytes_done)
    assert (running.state, running.bytes_total) == ("running", 4 * MIB)
    assert partial_files("out")
    assert [status.state for status in queue.remove(number)] == ["removed"]
    assert tree("out") == {"big": b"old"}


def test_rm_of_a_folder_keeps_what_arrived_and_starts_nothing_more(open_queue):
    queue = open_queue(bandwidth="1 MB/s", max_transfers=1)
    put("in/a", "small")
    for number in range(100):
        put(f"in/b{number}").open("r+b").truncate(500 * MIB)
    number = queue.copy("in", "out")
    until(lambda: os.path.exists("out/a") and partial_files("out"))
    assert queue.remove(number)[0].state == "removed"
    assert tree("out") == {"a": b"small"}


def test_rm_and_retry_leave_a_finished_request_alone(queue):
    put("a")
    number = queue.copy("a", "b")
    done = end_of(queue, number)
    assert queue.remove(number) == queue.retry(number) == [done]


def test_a_wait_can_time_out(queue, web):
    with pytest.raises(TimeoutError):
        queue.wait(queue.copy(web.offer("a", b"x", Gate()), "a"), timeout=0.05)


@pytest.mark.parametrize("number", [0, -1, 7, 10**30])
def test_an_unknown_id_is_named(queue, number):
    for call in (queue.status, queue.wait, queue.remove, queue.retry):
        with pytest.raises(QueueError, match=f"has no request {number}"):
            call(number)


def test_a_bad_request_adds_none_of_its_batch(queue):
    good = {"dap_type": "transfer", "src_url": "a", "dest_url": "b"}
    with pytest.raises(InvalidInput, match="Did you mean verify_checksum"):
        queue.submit([good, good | {"verify_cheksum": True}])
    assert queue.status() == []
    assert not os.path.exists(queue.folder)


def test_an_unknown_scheme_is_refused_at_once_unless_a_mirror_may_serve(queue):
    with pytest.raises(InvalidInput, match="no protocol is named gsiftp"):
        queue.copy("gsiftp://127.0.0.1/a", "b")
    Path("a").write_text("x")
    assert end_of(queue, queue.copy("gsiftp://127.0.0.1/a", "b", mirrors=["a"])).ok
