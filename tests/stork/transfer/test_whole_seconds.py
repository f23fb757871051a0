"""A source that is written twice within one second, on servers whose times are whole seconds."""

import os
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from stork.transfer import compare, file_copy, settling, whole_seconds
from stork.transfer.file_copy import FileCopy
from stork.transfer.options import CopyOptions
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply

WRITTEN = 1_000_000_001  # by a server's clock, which is decades from ours


@pytest.fixture(autouse=True)
def files_have_settled():
    """Here they have not."""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves only when a copy sleeps, which first calls `meanwhile`."""

    def sleep(seconds):
        clock.meanwhile()
        clock.waits.append(seconds)
        clock.now += seconds

    clock = SimpleNamespace(
        now=0.0, waits=[], meanwhile=lambda: None, monotonic=lambda: clock.now, sleep=sleep
    )
    for module in (whole_seconds, settling, file_copy):
        monkeypatch.setattr(module, "time", clock)
    return clock


def write(store, data, name="a", modified=WRITTEN):
    store.put(name, data)
    os.utime(store.folder / name, (modified, modified))


@pytest.mark.parametrize(
    ("kind", "to"), [("ftp", "file"), ("sftp", "file"), ("xrootd-dav", "file"), ("ftp", "sftp")]
)
def test_a_copy_has_the_last_write_of_its_second(pool, storage, clock, kind, to):
    source, copies = storage.store(kind), storage.store(to)
    write(source, b"first")
    clock.meanwhile = lambda: write(source, b"other")
    copy(pool, source.url("a"), copies.url("a"))
    assert (copies.get("a"), (copies.folder / "a").stat().st_mtime) == (b"other", WRITTEN)
    assert copy(pool, source.url("a"), copies.url("a"), sync_only=True).skipped
    assert clock.waits == [1.02]


def test_even_seconds_may_be_those_of_fat(pool, here, storage, clock):
    write(source := storage.store("sftp"), b"first", modified=WRITTEN + 1)
    copy(pool, source.url("a"), here.url("a"))
    assert clock.waits == [2.04]


def test_contents_are_compared_only_once_the_second_is_over(pool, here, storage, clock):
    write(source := storage.store("ftp"), b"first")
    write(here, b"first", modified=WRITTEN - 100)
    clock.meanwhile = lambda: write(source, b"other")
    copy(pool, source.url("a"), here.url("a"), sync_only=True)
    assert here.get("a") == b"other"


def test_a_sync_of_known_files_neither_waits_nor_reads(pool, here, storage, clock, monkeypatch):
    write(source := storage.store("sftp"), b"first")
    stamp = copy(pool, source.url("a"), here.url("a"), sync_only=True).stamp
    pool.seen_times = whole_seconds.SeenTimes()
    monkeypatch.delattr(compare, "_digest")
    ends = Url.parse(source.url("a")), Url.parse(here.url("a"))
    assert FileCopy(pool, *ends, CopyOptions(sync_only=True), tag="test", known=stamp).run().skipped
    assert len(clock.waits) == 1


def test_the_files_of_a_listing_share_one_wait(pool, here, storage, clock):
    source = storage.store("sftp")
    for number in range(5):
        write(source, b"x", f"set/{number}", WRITTEN + number)
    copy_tree(pool, source.url("set/"), here.url("set/"))
    assert len(clock.waits) == 1 and len(here.names()) == 5


def test_so_do_single_files_that_are_queued(pool, here, storage, clock):
    source, names = storage.store("ftp"), ["0", "1", "2"]
    for name in names:
        write(source, b"x", name, WRITTEN + int(name))
    queued = [Url.parse(source.url(name)) for name in ["missing", *names]]
    for name in names:
        ends = Url.parse(source.url(name)), Url.parse(here.url(name))
        FileCopy(pool, *ends, CopyOptions(), tag="test", upcoming=lambda: queued).run()
    assert len(clock.waits) == 1 and here.names() == names


@pytest.fixture
def web(serve):
    """Its clock stands at `now`, and its one file is of the second WRITTEN."""

    def answer(request):
        first = int((request.headers["range"] or "bytes=0-")[6:].partition("-")[0])
        size = len(server.data)
        return reply(
            206 if first else 200,
            server.data[first:] if request.method == "GET" else b"",
            content_length=size - first,
            content_range=f"bytes {first}-{size - 1}/{size}" if first else None,
            last_modified=formatdate(WRITTEN, usegmt=True),
            date=server.now and formatdate(server.now, usegmt=True),
        )

    server = serve(WebServer(answer))
    server.data, server.now = b"first", WRITTEN
    return server


@pytest.mark.parametrize("now", [WRITTEN, WRITTEN + 30, WRITTEN - 30, None])
def test_a_sync_notices_a_write_in_the_second_of_a_copy_from_the_web(bare_pool, web, target, clock, now):
    web.now = now
    copy(bare_pool, f"{web.url}/a", target)
    web.data, clock.now = b"other", 3600
    copy(bare_pool, f"{web.url}/a", target, sync_only=True)
    assert (target.read_bytes(), target.stat().st_mtime, clock.waits) == (b"other", WRITTEN, [])


def test_a_web_servers_own_clock_tells_that_a_file_is_old(bare_pool, web, target):
    web.now = WRITTEN + 60
    copy(bare_pool, f"{web.url}/a", target)
    assert target.stat().st_mtime == WRITTEN


def test_a_resumed_copy_remembers_that_it_began_in_that_second(bare_pool, web, target, clock):
    web.data = content(3 * MIB)
    transfer = Transfer(bare_pool, f"{web.url}/a", target, sync_only=True)
    transfer.stop_at(2 * MIB)
    web.data, web.now, clock.now = b"other" + web.data[5:], WRITTEN + 3600, 3600
    stamp = transfer.run().stamp
    FileCopy(
        bare_pool, transfer.source, transfer.destination, transfer.options, tag="test", known=stamp
    ).run()
    assert target.read_bytes() == web.data
