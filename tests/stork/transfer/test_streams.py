"""One large file over several connections, and a file that is written in place."""

import os
import threading

import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.protocols import local
from stork.protocols.errors import RangesRefused
from stork.transfer import file_copy
from stork.transfer.file_copy import FileCopy
from stork.transfer.options import CopyOptions
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, sha256
from tests.stork.transfer.scripted import WebServer, reply

SIZE = 17 * MIB + 5


@pytest.fixture
def ends(tmp_path, monkeypatch):
    """Local files, which are split here though they would gain nothing by it."""
    monkeypatch.setattr(file_copy, "_WORTH_STREAMS", 4 * MIB)
    monkeypatch.setattr(file_copy, "_gains_by_streams", lambda *_: True)
    (tmp_path / "a").write_bytes(content(SIZE))
    os.utime(tmp_path / "a", (1e9, 1e9))  # so that a rewrite shows, however soon it comes
    return tmp_path / "a", tmp_path / "b"


class Slots:
    def __init__(self, count):
        self.free = threading.Semaphore(count)

    def take(self):
        return self.free.acquire(blocking=False)

    def give_back(self):
        self.free.release()


@pytest.mark.parametrize("spare", [0, 2])
def test_streams_run_at_once_and_within_their_slots(bare_pool, ends, spare):
    slots, threads, together = Slots(spare), set(), threading.Barrier(spare + 1, timeout=60)

    def progress(position, size, moved):
        if moved and threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            together.wait()

    urls = (Url.parse(str(end)) for end in ends)
    options = CopyOptions(streams=4, checksum=sha256(content(SIZE)))
    result = FileCopy(bare_pool, *urls, options, tag="t", slots=slots, progress=progress).run()
    assert (result.moved, ends[1].read_bytes()) == (SIZE, content(SIZE))
    assert (len(threads), sum(slots.take() for _ in range(4))) == (spare + 1, spare)
    assert ends[1].stat().st_mtime == pytest.approx(ends[0].stat().st_mtime, abs=1e-3)


@pytest.mark.parametrize("streams", [1, 4])
def test_the_parts_that_are_stored_are_not_moved_again(bare_pool, ends, streams):
    transfer = Transfer(bare_pool, *ends, streams=3)
    transfer.stop_at(14 * MIB)
    transfer.options = CopyOptions(streams=streams)
    assert transfer.run().moved < 10 * MIB
    assert ends[1].read_bytes() == content(SIZE)


@pytest.mark.parametrize("mishap", ["source changes", "partial file goes"])
def test_parts_that_no_longer_hold_are_not_built_on(bare_pool, ends, mishap):
    transfer = Transfer(bare_pool, *ends, streams=3)
    transfer.stop_at(14 * MIB)
    if mishap == "source changes":
        ends[0].write_bytes(content(SIZE, seed=1))
    else:
        next(ends[0].parent.glob("*.partial")).unlink()
    assert transfer.run().moved == SIZE
    assert ends[1].read_bytes() == ends[0].read_bytes()


def test_a_source_that_changes_between_two_parts_is_not_published(bare_pool, ends):
    def change(position, size, moved):
        if position > 8 * MIB:
            ends[0].write_bytes(content(SIZE, seed=1))

    with pytest.raises(TransientError):
        Transfer(bare_pool, *ends, streams=2).run(change)
    assert not ends[1].exists()


@pytest.mark.parametrize("refuses", ["ranges", "further connections"])
def test_one_stream_does_the_work_where_the_server_allows_no_more(bare_pool, ends, monkeypatch, refuses):
    read_range = local.LocalDriver.read_range

    def refusing(*arguments):
        if refuses == "ranges":
            raise RangesRefused
        if threading.current_thread() is not threading.main_thread():
            raise PermanentError("too many connections")
        return read_range(*arguments)

    monkeypatch.setattr(local.LocalDriver, "read_range", refusing)
    assert copy(bare_pool, *ends, streams=4).size == SIZE
    assert sorted(ends[0].parent.iterdir()) == list(ends)
    assert ends[1].read_bytes() == content(SIZE)


def test_a_source_with_the_wrong_checksum_fails_for_good(bare_pool, ends):
    with pytest.raises(PermanentError, match="its sha256 is"):
        copy(bare_pool, *ends, streams=4, checksum=sha256(b""))


@pytest.mark.parametrize("protocol", ["file", "webdav", "ftp", "sftp"])
def test_in_place_a_file_is_written_under_its_name_and_stays_once_whole(pool, here, storage, protocol):
    store = storage.store(protocol)
    here.put("a", content(6 * MIB))
    store.put("b", b"old")
    transfer = Transfer(pool, here.url("a"), store.url("b"), in_place=True)
    seen = set()
    transfer.run(lambda *_: seen.update(store.names()))
    transfer.discard()
    assert (seen, store.get("b")) == ({"b"}, content(6 * MIB))


def test_in_place_a_torn_file_is_resumed_or_else_deleted(bare_pool, ends):
    transfer = Transfer(bare_pool, *ends, in_place=True, sync_only=True)
    transfer.stop_at(8 * MIB)
    transfer.discard()
    assert not ends[1].exists()
    transfer.stop_at(8 * MIB)
    assert transfer.run().moved == SIZE - 8 * MIB
    assert ends[1].read_bytes() == content(SIZE)


def test_a_link_that_is_good_for_one_request_is_read_to_its_end(bare_pool, ends, serve):
    answers = [reply(200, content(SIZE), etag='"1"', accept_ranges="bytes", content_type="a/b")]
    server = serve(WebServer(lambda request: answers.pop() if answers else reply(410)))
    copy(bare_pool, f"{server.url}/a?ticket=1", ends[1], streams=4)
    assert ends[1].read_bytes() == content(SIZE)
