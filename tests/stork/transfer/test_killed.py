import pytest

from stork import Queue
from tests.stork.queue.support import end_of, kill_scheduler, start_schedulers_warm
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB, content
from tests.stork.transfer.killing import RESUMABLE, share_moved_after_a_kill


@pytest.mark.parametrize(("protocol", "direction"), RESUMABLE)
def test_the_next_scheduler_goes_on_where_a_killed_one_stopped(storage, tmp_path, protocol, direction):
    # In so small a file, the 20% that is left is rounded up a long way: to whole parts of 16 MiB in S3.
    size, most = (44 * MIB, 0.7) if (protocol, direction) == ("s3", "up") else (12 * MIB, 0.4)
    assert (
        0.15
        < share_moved_after_a_kill(storage, tmp_path / "queue", protocol, direction, content(size))
        < most
    )


IN_PARTS = [("http", "down"), ("s3", "down"), ("s3", "up"), ("sftp", "down"), ("sftp", "up")]


@pytest.mark.parametrize(("protocol", "direction"), IN_PARTS)
def test_so_it_does_with_a_file_that_moves_over_several_streams(storage, tmp_path, protocol, direction):
    data = content(64 * MIB)
    assert (
        0 < share_moved_after_a_kill(storage, tmp_path / "queue", protocol, direction, data, streams=4) < 0.5
    )


@pytest.mark.parametrize(("protocol", "direction"), IN_PARTS)
def test_the_streams_of_a_file_keep_within_the_hosts_limit(
    storage, tmp_path, monkeypatch, protocol, direction
):
    start_schedulers_warm(monkeypatch)
    store, here = storage.store(protocol, proxied=True), storage.store("file")
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", content(40 * MIB))
    # A download begins as one stream, whose connection is given up: over HTTP only once another has a range.
    most = 3 + (direction == "down")
    least = 3 if protocol == "http" else most
    # Or the first streams could have done all before the last one has started.
    store.proxy.plan = lambda: Fault(
        "pause", 3 * MIB, direction, is_over=lambda: store.proxy.connections >= least
    )
    with Queue(tmp_path / "queue", {"max_per_host": 3}) as queue:
        assert end_of(queue, queue.copy(source.url("a"), destination.url("b"), verify_checksum=True)).ok
    kill_scheduler(queue.folder)
    assert destination.get("b") == content(40 * MIB)
    assert least <= store.proxy.connections <= most
