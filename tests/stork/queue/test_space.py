"""Lots: reserving, filling and releasing them."""

import os
import shutil
from pathlib import Path

import pytest

from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    Gate,
    end_of,
    kill_scheduler,
    noise,
    put,
    tree,
    when,
    when_waiting,
)


@pytest.fixture
def queue(open_queue):
    return open_queue(quotas={"scratch": "10 MB"})


def lots(queue):
    return {lot.reserve_id: (lot.size // MIB, lot.used // MIB) for lot in queue.summary().lots}


def test_a_reserve_waits_for_room_until_a_release(queue):
    assert end_of(queue, queue.reserve("scratch/a", "6 MB", "a")).ok
    second = queue.reserve("scratch/b", "6 MB", "b")
    assert "no room in" in when_waiting(queue, second).error
    kill_scheduler(queue.folder)
    assert lots(queue) == {"a": (6, 0)}
    assert end_of(queue, queue.release("a")).ok
    assert end_of(queue, second).ok
    assert lots(queue) == {"b": (6, 0)}


def test_small_reserves_do_not_starve_a_large_one_but_priority_counts(queue):
    queue.reserve("scratch", 6, "first")
    large, small = queue.reserve("scratch", 8, "large"), queue.reserve("scratch", 1, "small")
    assert end_of(queue, queue.reserve("scratch", 1, "urgent", priority=1)).ok
    assert [status.state for status in queue.status([large, small])] == ["waiting", "waiting"]
    queue.release("first")
    assert all(status.ok for status in queue.wait([large, small], timeout=PATIENCE))


def test_expiry_frees_a_lot(queue):
    first = queue.reserve("scratch", 10, "a", duration="0.5 s")
    second = end_of(queue, queue.reserve("scratch", 10, "b"))
    assert second.ended - end_of(queue, first).ended >= 0.5
    assert lots(queue) == {"b": (10, 0)}


def test_a_lot_larger_than_its_quota_fails_at_once(queue):
    status = end_of(queue, queue.reserve("scratch", "11 MB", "a"))
    assert status.state == "failed"
    assert "11.0 MiB is over the quota of 10.0 MiB" in status.error


def test_without_a_quota_the_free_space_counts(open_queue):
    queue, share = open_queue(), f"{int(shutil.disk_usage('.').free * 0.6)} B"
    assert end_of(queue, queue.reserve("not/yet/there", share, "a")).ok
    second = queue.reserve("elsewhere", share, "b")
    assert "free space" in when_waiting(queue, second).error
    queue.release("a")
    assert end_of(queue, second).ok


def test_a_lot_larger_than_the_disk_fails_at_once(open_queue):
    queue = open_queue()
    assert "can never be room" in end_of(queue, queue.reserve("not/yet/there", "900 PB", "huge")).error


def test_a_lot_larger_than_the_free_space_holds_up_no_other(open_queue):
    queue = open_queue()
    huge = queue.reserve(".", f"{shutil.disk_usage('.').total} B", "huge")
    assert end_of(queue, queue.reserve(".", "1 MB", "small")).ok
    when_waiting(queue, huge)
    assert queue.remove(huge)[0].state == "removed"


def test_a_host_that_cannot_tell_its_space_needs_a_quota(open_queue, web):
    queue = open_queue()
    assert "Give it a quota" in end_of(queue, queue.reserve(web.url("data/"), 1, "a")).error
    queue = open_queue(quotas={web.url("data/"): 5})
    assert end_of(queue, queue.reserve(web.url("data/"), 1, "a")).ok


def test_transfers_are_held_to_their_lot(queue):
    put("three", noise(3 * MIB))
    queue.reserve("scratch/a", 5, "a")
    assert end_of(queue, queue.copy("three", "scratch/a/1", reserve_id="a")).ok
    assert end_of(queue, queue.copy("three", "scratch/a/1", reserve_id="a")).ok
    assert lots(queue) == {"a": (5, 3)}
    refused = end_of(queue, queue.copy("three", "scratch/a/2", reserve_id="a"))
    assert 'needs 3.0 MiB, and the lot "a" of 5.0 MiB has 2.0 MiB left' in refused.error
    assert tree("scratch").keys() == {"a/1"}
    assert end_of(queue, queue.delete("scratch/a/1")).ok
    queue.retry(refused.id)
    assert end_of(queue, refused.id).ok
    assert lots(queue) == {"a": (5, 3)}


def test_a_folder_is_held_to_its_lot(queue):
    for name in "abcdef":
        put(f"in/{name}", noise(MIB))
    queue.reserve("scratch", 4, "a")
    status = end_of(queue, queue.copy("in", "scratch", reserve_id="a"))
    assert (status.files_done, status.files_failed, len(tree("scratch"))) == (4, 2, 4)


def test_a_transfer_waits_for_its_lot(queue):
    put("a")
    queue.reserve("scratch", 10, "other")
    queue.reserve("scratch", 1, "mine")
    number = queue.copy("a", "scratch/", reserve_id="mine")
    assert "no room in" in when_waiting(queue, number).error
    assert not os.path.exists("scratch")
    queue.release("other")
    assert end_of(queue, number).ok


def test_a_release_waits_for_the_transfers_into_its_lot(queue, web):
    gate = Gate()
    queue.reserve("scratch", 10, "a")
    transfer = queue.copy(web.offer("a", b"x", gate), "scratch/", reserve_id="a")
    release, following = queue.release("a"), queue.reserve("scratch", 10, "b")
    when_waiting(queue, following)
    assert not queue.status(release)[0].finished
    gate.set()
    assert all(status.ok for status in queue.wait([transfer, release, following], timeout=PATIENCE))


def test_a_lot_does_not_expire_under_a_transfer(queue, web):
    gate = Gate()
    _, transfer, following = queue.submit(
        [
            {
                "dap_type": "reserve",
                "dest_host": "scratch",
                "reserve_size": 10,
                "reserve_id": 1,
                "duration": "0.01 s",
            },
            {
                "dap_type": "transfer",
                "src_url": web.offer("a", b"x", gate),
                "dest_url": "scratch/",
                "reserve_id": 1,
            },
            {"dap_type": "reserve", "dest_host": "scratch", "reserve_size": 10, "reserve_id": 2},
        ]
    )
    when(queue, transfer, lambda status: status.state == "running")
    put("b")
    end_of(queue, queue.copy("b", "c"))
    assert queue.status(following)[0].state == "waiting"
    gate.set()
    assert end_of(queue, following).ok


def test_a_transfer_must_name_a_lot_that_it_touches(queue):
    put("a")
    put("scratch/a/result")
    assert 'there is no lot "a"' in end_of(queue, queue.copy("a", "scratch/a/", reserve_id="a")).error
    queue.reserve("scratch/a", 1, "a")
    assert 'outside the lot "a"' in end_of(queue, queue.copy("a", "scratch/ab/", reserve_id="a")).error
    assert end_of(queue, queue.copy("scratch/a/result", "out", reserve_id="a")).ok


def test_rm_of_a_reserve_frees_its_lot_and_fails_what_waits_for_it(queue):
    put("a")
    held, waiting = queue.reserve("scratch", 10, "held"), queue.reserve("scratch", 10, "waiting")
    transfer = queue.copy("a", "scratch/", reserve_id="waiting")
    assert queue.remove(waiting)[0].state == "removed"
    assert 'the lot "waiting" was removed' in end_of(queue, transfer).error
    assert queue.remove(held)[0].state == "removed"
    assert lots(queue) == {}


def test_reserving_and_releasing_can_be_repeated(queue):
    ids = [queue.reserve("scratch", 10, "a"), queue.reserve("scratch", 10, "a")]
    ids += [queue.release("a"), queue.release("a")]
    assert all(status.ok for status in queue.wait(ids, timeout=PATIENCE))
    assert lots(queue) == {}


def test_a_release_of_a_misspelt_name_fails(queue):
    assert 'no lot was ever named "nroth"' in end_of(queue, queue.release("nroth")).error


def test_a_name_can_be_used_again_after_its_release(queue):
    put("a", noise(MIB))
    for place in ("scratch/x", "scratch/y", "scratch/x"):
        ids = [queue.reserve(place, 1, "a"), queue.copy("a", f"{place}/", reserve_id="a"), queue.release("a")]
        assert all(status.ok for status in queue.wait(ids, timeout=PATIENCE))
    assert 'there is no lot "a"' in end_of(queue, queue.copy("a", "scratch/x/", reserve_id="a")).error


def test_a_lot_that_waits_to_grow_keeps_what_it_holds(queue):
    queue.wait([queue.reserve("scratch", 4, "a"), queue.reserve("scratch", 6, "b")], timeout=PATIENCE)
    larger = queue.reserve("scratch", 8, "a")
    when_waiting(queue, queue.reserve("scratch", 4, "c", priority=1))
    queue.remove(larger)
    assert lots(queue) == {"a": (4, 0), "b": (6, 0)}


def test_a_lot_grows_past_one_that_waits_for_its_release(queue):
    queue.reserve("scratch", 4, "a")
    when_waiting(queue, queue.reserve("scratch", 8, "b", priority=1))
    assert end_of(queue, queue.reserve("scratch", 6, "a")).ok
    assert lots(queue) == {"a": (6, 0)}


def test_a_later_file_reads_the_name_of_a_lot_from_the_output_file(queue):
    put(
        "reserve.stork",
        '[ dap_type = reserve; dest_host = "scratch"; reserve_size = 3; output_file = "lot"; ]',
    )
    put("release.stork", '[ dap_type = release; reserve_id = "$read_from_file(lot, lot_id)"; ]')
    assert queue.wait(queue.submit("reserve.stork"), timeout=PATIENCE)[0].ok
    assert lots(queue) == {"1": (3, 0)}
    assert f"bytes = {3 * MIB};" in Path("lot").read_text()
    assert queue.wait(queue.submit("release.stork"), timeout=PATIENCE)[0].ok
    assert lots(queue) == {}
