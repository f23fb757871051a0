"""The files of packing, as faults and other versions leave them."""

import shutil
from pathlib import Path

import pytest

from dagman._backends.batch.packing.allocation import Allocation
from dagman._backends.batch.packing.allocation_list import AllocationList, AllocationRecord
from dagman._backends.batch.packing.file_link import FileLink
from dagman._backends.pools.placed import Placed
from dagman._backends.worker.batch import allocation_files
from dagman.backend import Context, Ended, Launch, Started, Waiting
from dagman.common.problems import InvalidInput
from dagman.job import Job

SAMPLE = Path(__file__).parents[2] / "formats" / "allocations-1"


def visit(folder, name, link, is_final=False):
    text, _, error = allocation_files.exchange(str(folder), {name: link.visit(is_final)}, [])[name]
    return link.visited(text, has_failed=bool(error))


def test_the_sample_of_version_1_is_read(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    listing = AllocationList(Context("run", str(folder), {}, {}))
    (record,) = listing.read()
    assert (record, listing.manager) == (AllocationRecord("pool.0a1b2c3d", "5f0c1e2d3a4b", 2, 0), 1)
    events = []
    allocation = Allocation(record, FileLink(listing.manager, has_files=True), None, events.append)
    for tag in ("1.0.1", "2.0.1"):
        allocation.launches.add(Placed(Launch(tag, Job("", (), ""), tag), (1, 0, 0, 0), False, 0))
    lasts = allocation.read(visit(folder, record.tag, allocation.link), 0)
    assert [(type(each), each.host, each.backend_id) for each in events] == [(Started, "node7", "4711")] * 2
    assert [(type(last), last[2]) for _, last in lasts] == [(Ended, 0), (Ended, 3)]
    assert allocation.why_closed == allocation_files.IDLE


def test_a_job_that_fetches_its_inputs_is_said_to_have_its_slot_and_one_in_the_backlog_is_not():
    events, fetching = [], "it is fetching its input files"
    allocation = Allocation(AllocationRecord("pool.a", "", 2, 0), FileLink(0, True), None, events.append)
    allocation.read([["opened", 0, allocation_files.VERSION, "node7", "4711", 1e12]], 0)
    for tag in "abc":
        allocation.launches.add(Placed(Launch(tag, Job("", (), ""), tag), (1, 0, 0, 0), False, 10))
    allocation.explain_slow_starts(placed_before=9)
    assert not events
    allocation.read([["waiting", 0, "a", fetching]], 0)
    for _ in range(2):
        allocation.explain_slow_starts(placed_before=11)
    assert [(type(each), each.tag, each.backend_id) for each in events] == [
        (Waiting, tag, "4711") for tag in "ab"
    ]
    assert events[0].reason == fetching and "has its slot" in events[1].reason


@pytest.mark.parametrize(
    ("text", "words"), [('["dagman-allocations", 2, {}]', "newer version"), ('["dagman-alloc', "is damaged")]
)
def test_a_list_that_cannot_be_read_is_refused_and_left(tmp_path, text, words):
    (tmp_path / "allocations").write_text(text)
    with pytest.raises(InvalidInput, match=words):
        AllocationList(Context("run", str(tmp_path), {}, {})).read()
    assert (tmp_path / "allocations").read_text() == text


def test_a_line_that_is_unfinished_or_behind_a_hole_waits_for_the_next_look(tmp_path):
    link, reports = FileLink(0, has_files=False), tmp_path / "a.reports"
    visit(tmp_path, "a", link)
    reports.write_bytes(b"[1]\n\0\0\0\0[3]\n")
    assert visit(tmp_path, "a", link) == [[1]]
    reports.write_bytes(b'[1]\n[2]\n[3]\n["torn\n[4]\n[5')
    assert visit(tmp_path, "a", link) == [[2], [3], [4]]


def test_orders_whose_write_may_have_failed_are_written_again_under_their_numbers(tmp_path):
    link = FileLink(3, has_files=False)
    visit(tmp_path, "a", link)
    link.say("cancel", ["1.0.1"])
    allocation_files.exchange(str(tmp_path), {"a": link.visit(False)}, [])  # and its answer is lost
    link.say("end")
    visit(tmp_path, "a", link)
    lines = allocation_files.messages_in((tmp_path / "a.orders").read_text())
    assert [line[:2] for line in lines] == [[3, 1], [3, 1], [3, 2]] and not link.has_orders
