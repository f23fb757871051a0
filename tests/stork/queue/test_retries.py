"""Getting there: failures that pass, hosts that are down, other routes, and limits."""

import socket
import time
from pathlib import Path

import pytest

from stork import InvalidInput
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Cut,
    Gate,
    end_of,
    kill_scheduler,
    noise,
    partial_files,
    put,
    tree,
    when,
    when_waiting,
)
from tests.stork.servers import Fault, storage  # noqa: F401
from tests.stork.transfer.scripted import WebServer, reply
from tests.waiting import until


def list_or_delete(queue, kind, listener):
    folder = f"webdav://127.0.0.1:{listener.getsockname()[1]}/folder/"
    ends = {"src_url": folder, "dest_url": "out/"} if kind == "transfer" else {"dest_url": f"{folder}a"}
    return queue.submit([{"dap_type": kind, "max_retry": 1, **ends}])[0]


def test_a_passing_error_waits_and_shows_why_and_until_when(open_queue, web):
    queue = open_queue(retry_delay="1 hour", max_retry=3)
    number = queue.copy(web.offer("a", b"x", 500), "a")
    status = when_waiting(queue, number)
    assert "500" in status.error
    assert status.next_try > time.time() + 600
    assert number in [one.id for one in queue.summary().requests]
    queue.retry(number)
    status = end_of(queue, number)
    assert (status.state, status.attempts, status.error, status.next_try) == ("done", 2, "", None)


def test_max_retry_counts_all_attempts(open_queue, web):
    queue = open_queue(max_retry=4, retry_delay=0.001)
    by_setting = queue.copy(web.offer("a", b"x", *[500] * 20), "a")
    by_request = queue.copy(web.offer("b", b"x", *[500] * 20), "b", max_retry=2)
    statuses = queue.wait([by_setting, by_request], timeout=PATIENCE)
    assert [(status.state, status.attempts) for status in statuses] == [("failed", 4), ("failed", 2)]
    assert sorted(web.asked_for()) == list("aaaabb")


def test_retry_after_is_honoured(queue, web):
    assert end_of(queue, queue.copy(web.offer("a", b"x", (429, {"Retry-After": 1})), "a")).ok
    first, second = (moment for _, _, moment in web.gets)
    assert second - first >= 1


def test_a_link_that_keeps_breaking_still_gets_a_large_file_through(queue, web):
    content = noise(12 * MIB)
    status = end_of(queue, queue.copy(web.offer("a", content, *[Cut(2 * MIB)] * 5), "a", max_retry=2))
    assert status.ok
    assert Path("a").read_bytes() == content
    assert web.sent["a"] < 1.5 * len(content)


def test_silence_ends_an_attempt_and_frees_its_slot(open_queue, web):
    queue = open_queue(stall_timeout=0.5, max_transfers=1)
    silent = queue.copy(web.offer("a", b"xx", Gate(after=1)), "a", max_retry=1)
    assert end_of(queue, queue.copy(web.offer("b"), "b")).ok
    assert "no answer for 0.5 s" in end_of(queue, silent).error
    assert not Path("a").exists()
    assert not partial_files(".")


@pytest.mark.parametrize("kind", ["transfer", "remove"])
def test_the_limit_on_silence_holds_for_listing_and_deleting_too(open_queue, kind):
    queue = open_queue(stall_timeout=0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "no answer for 0.5 s" in end_of(queue, list_or_delete(queue, kind, silent)).error


def test_restart_in_begins_an_attempt_again(queue, web):
    status = end_of(queue, queue.copy(web.offer("a", b"xx", Gate(after=1)), "a", restart_in="0.5 s"))
    assert status.ok
    assert status.attempts >= 2


def test_a_new_request_resumes_what_a_failed_one_left(open_queue, web):
    queue, content = open_queue(), noise(8 * MIB)
    url = web.offer("a", content, Cut(6 * MIB), 500)
    assert end_of(queue, queue.copy(url, "out/a", max_retry=1)).state == "failed"
    assert end_of(queue, queue.copy(url, "out/a")).bytes_moved < 4 * MIB
    assert tree("out") == {"a": content}


def test_a_login_that_expires_half_way_loses_nothing(queue, web):
    number = queue.copy(web.offer("a", noise(8 * MIB), Cut(6 * MIB), 403), "out/a")
    assert end_of(queue, number).state == "failed"
    queue.retry(number)
    assert end_of(queue, number).bytes_moved < 10 * MIB
    assert tree("out") == {"a": noise(8 * MIB)}


def test_a_source_that_vanishes_half_way_leaves_nothing(queue, web):
    assert not end_of(queue, queue.copy(web.offer("a", noise(4 * MIB), Cut(3 * MIB), 404), "out/a")).ok
    assert tree("out") == {}


def test_rm_of_a_failed_request_deletes_its_partial_file(queue, web):
    number = queue.copy(web.offer("a", noise(4 * MIB), Cut(3 * MIB), 500), "out/a", max_retry=1)
    assert end_of(queue, number).state == "failed"
    assert partial_files("out")
    assert queue.remove(number)[0].state == "removed"
    assert tree("out") == {}


def test_a_host_that_is_down_holds_back_only_its_own_and_spends_no_attempts(open_queue, new_web, web):
    queue, down = open_queue(max_retry=2, max_transfers=2), new_web()
    ids = queue.submit(
        {"dap_type": "transfer", "src_url": down.offer(f"f{number}"), "dest_url": "out/"}
        for number in range(50)
    )
    assert f"{down.host} is down" in when_waiting(queue, ids[-1]).error
    assert end_of(queue, queue.copy(web.offer("a"), "a")).ok
    until(lambda: sum(status.attempts for status in queue.status(ids)) >= 6)
    statuses = queue.status(ids)
    assert not any(status.finished for status in statuses)
    assert sum(status.attempts for status in statuses) < len(ids)
    down.start()
    queue.retry(ids[0])
    assert all(status.ok for status in queue.wait(ids, timeout=PATIENCE))


def test_a_host_that_fails_everything_counts_as_down(open_queue, web):
    queue = open_queue(max_retry=3)
    urls = [web.offer(f"f{number}", b"x", *[503] * 3) for number in range(200)]
    ids = queue.submit({"dap_type": "transfer", "src_url": url, "dest_url": "out/"} for url in urls)
    assert f"{web.host} is down" in when_waiting(queue, ids[-1]).error
    assert len(web.gets) < 100
    web.cues.clear()
    assert all(status.ok for status in queue.wait(ids, timeout=PATIENCE))


def test_some_files_that_always_fail_do_not_close_their_host(open_queue, web):
    queue = open_queue(max_retry=3)
    urls = [web.offer(f"f{number}", b"x", *[500] * 3 * (number < 8)) for number in range(12)]
    ids = queue.submit({"dap_type": "transfer", "src_url": url, "dest_url": "out/"} for url in urls)
    assert [status.ok for status in queue.wait(ids, timeout=PATIENCE)] == [False] * 8 + [True] * 4


def test_a_host_that_stays_down_ends_its_requests_at_last(open_queue, new_web):
    queue, down = open_queue(host_patience=0.3), new_web()
    statuses = queue.wait([queue.copy(down.url(name), name) for name in "abc"], timeout=PATIENCE)
    assert all(status.state == "failed" and f"{down.host} is down" in status.error for status in statuses)


def test_a_requests_own_max_retry_ends_it_on_a_host_that_is_down(queue, new_web):
    status = end_of(queue, queue.copy(new_web().url("a"), "a", max_retry=3))
    assert (status.state, status.attempts) == ("failed", 3)
    assert "refused" in status.error


def test_a_redirect_to_a_host_that_is_down_is_not_tried_without_pause(open_queue, new_web, web):
    queue = open_queue(retry_delay="1 hour")
    number = queue.copy(web.offer("a", b"", *[(302, {"Location": new_web().url("a")})] * 1000), "a")
    when_waiting(queue, number)
    assert len(web.gets) <= 3


def test_rm_needs_no_host_that_was_never_reached(queue, new_web):
    put("a")
    down = new_web()
    ids = [queue.copy("a", f"webdav://{down.host}/a"), queue.copy(down.url("a"), "b")]
    for number in ids:
        when_waiting(queue, number)
    assert [status.state for status in queue.remove(ids)] == ["removed", "removed"]


@pytest.mark.parametrize("scheme", ["ftp", "webdavs"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_rm_needs_no_host_that_has_not_greeted_us_yet(open_queue, scheme, restarts):
    queue = open_queue(stall_timeout=2)
    put("a")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/a"
        number = queue.copy("a", url, **({"restart_in": "0.3 s"} if restarts else {}))
        calls = [silent.accept()[0] for _ in range(1 + restarts)]
        (status,) = queue.remove(number)
        for call in calls:
            call.close()
    assert (status.state, status.error) == ("removed", "removed by its owner")


@pytest.mark.parametrize("kind", ["transfer", "remove"])
def test_rm_does_not_wait_for_a_listing_or_a_deletion_that_hangs(open_queue, kind):
    queue = open_queue(stall_timeout="1 hour")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        number = list_or_delete(queue, kind, silent)
        with silent.accept()[0]:
            assert queue.remove(number)[0].state == "removed"


def test_a_multipart_upload_whose_first_part_is_refused_is_aborted(open_queue, monkeypatch):
    def answer(request):
        if request.method == "PUT":
            return reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        return reply(200, b"<Result><UploadId>7</UploadId></Result>")

    put("a", noise(9 * MIB))
    with WebServer(answer) as server:
        for name, value in {
            "ENDPOINT_URL": server.url,
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
        }.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        queue = open_queue()
        assert end_of(queue, queue.copy("a", "s3://bucket/a")).state == "failed"
    assert server.requests[-1][:2] == ("DELETE", "/bucket/a?uploadId=7")


@pytest.mark.parametrize("protocol", ["ftp", "sftp", "s3"])
def test_rm_deletes_an_upload_once_its_host_is_back(storage, open_queue, protocol):  # noqa: F811
    store = storage.store(protocol, proxied=True)
    queue = open_queue()
    put("a").open("r+b").truncate(200 * MIB)
    store.proxy.inject(Fault("stall", after=2 * MIB, direction="up"))
    number = queue.copy("a", store.url("a"))
    until(lambda: store.proxy.faults and store.names())
    store.proxy.go_down()
    (status,) = queue.remove(number)
    assert (status.state, status.error.startswith("removed by its owner")) == ("removing", True)
    kill_scheduler(queue.folder)
    store.proxy.come_up()
    assert end_of(queue, number).state == "removed"
    assert store.names() == []


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_request_that_is_cut_short_on_its_way_is_tried_again(storage, open_queue, protocol):  # noqa: F811
    store = storage.store(protocol, proxied=True)
    store.put("a", b"x")
    store.proxy.inject(Fault("close", after=60, direction="up"))
    queue = open_queue()
    assert end_of(queue, queue.copy(store.url("a"), "a")).ok
    assert store.proxy.faults == 1


def test_a_multipart_upload_whose_id_was_lost_on_its_way_is_not_left_behind(storage, open_queue):  # noqa: F811
    store = storage.store("s3", proxied=True)
    busy = {"Bucket": store.bucket, "Key": store.prefix + "a"}
    busy["UploadId"] = store.client.create_multipart_upload(**busy)["UploadId"]
    store.client.upload_part(**busy, PartNumber=1, Body=b"somebody else's")
    store.client.create_multipart_upload(Bucket=store.bucket, Key=store.prefix + "ab")
    store.proxy.inject(Fault("cut", direction="down"))
    queue = open_queue()
    put("a", noise(9 * MIB))
    assert end_of(queue, queue.copy("a", store.url("a"))).ok
    assert (store.proxy.faults, store.names()) == (1, ["a", "a.upload", "ab.upload"])
    assert store.client.list_parts(**busy)["Parts"]


def test_mirrors_are_tried_in_turn(queue, new_web, web):
    mirrors = [web.url("missing"), web.offer("busy", b"x", 500), web.offer("good", b"x")]
    status = end_of(queue, queue.copy(new_web().url("a"), "out/", mirrors=mirrors))
    assert (status.state, status.attempts) == ("done", 4)
    assert web.asked_for() == ["missing", "busy", "good"]
    assert tree("out") == {"a": b"x"}


def test_a_request_fails_only_when_every_mirror_has(queue, web):
    status = end_of(queue, queue.copy(web.url("a"), "a", mirrors=[web.url("b"), web.url("c")]))
    assert (status.state, web.asked_for()) == ("failed", ["a", "b", "c"])


def test_the_mirror_of_a_folder_is_a_folder(queue):
    put("mirror/sub/a")
    assert end_of(queue, queue.copy("missing/", "out", mirrors=["mirror/"])).ok
    assert tree("out") == {"sub/a": b"content"}


def test_alt_protocols_keep_the_path(queue, web, tmp_path):
    put("a")
    status = end_of(queue, queue.copy(f"http://{web.host}{tmp_path}/a", "b", alt_protocols="file-file"))
    assert (status.state, status.attempts, Path("b").read_text()) == ("done", 2, "content")


def test_limits_are_shared_by_all_who_use_a_queue(open_queue, web):
    strict, other = open_queue(max_per_host=2), open_queue()
    gates = [Gate() for _ in range(4)]
    ids = [
        queue.copy(web.offer(f"f{number}", b"x", gates[number]), "out/")
        for number, queue in enumerate([strict, other, other, other])
    ]
    when(other, ids[1], lambda status: status.state == "running")
    put("a")
    assert end_of(other, other.copy("a", "b")).ok
    assert [status.state for status in other.status(ids[2:])] == ["queued", "queued"]
    gates[0].set()
    assert gates[2].reached.wait(PATIENCE)
    assert not gates[3].reached.is_set()


def test_the_bandwidth_cap_holds_over_all_transfers(open_queue):
    queue = open_queue(bandwidth="8 MB/s")
    for name in "abcd":
        put(f"in/{name}", noise(2 * MIB))
    status = end_of(queue, queue.copy("in", "out"))
    assert (status.state, status.attempts) == ("done", 4)
    assert status.ended - status.submitted >= 0.85


def test_a_low_cap_pauses_little_and_often(open_queue):
    """A server hangs up on a client that sleeps off a whole chunk."""
    queue = open_queue(bandwidth="10 KB/s")
    put("a", noise(2 * MIB))
    number = queue.copy("a", "b")
    assert when(queue, number, lambda status: status.bytes_done).bytes_done < MIB
    queue.remove(number)


def test_a_server_that_turned_us_away_is_not_said_to_hold_a_partial_file(open_queue, web):
    queue = open_queue()
    put("a")
    number = queue.copy("a", web.url("a").replace("http:", "https:"))
    assert "no secure connection" in end_of(queue, number).error
    assert queue.remove(number)[0].error == "removed by its owner"


def test_a_log_that_is_a_folder_is_refused(open_queue):
    with pytest.raises(InvalidInput, match="log must be a file"):
        open_queue().copy("a", "b", log=".")
