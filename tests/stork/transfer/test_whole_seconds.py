"""A source that is written twice within one second, on servers whose times are whole seconds."""

import os
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from dagman.common.transfer_errors import TransientError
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
            **server.headers,
        )

    server = serve(WebServer(answer))
    server.data, server.now, server.headers = b"first", WRITTEN, {}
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


@pytest.mark.parametrize("age", [0, 1])
def test_a_download_that_began_in_that_second_is_not_resumed(bare_pool, web, target, age):
    web.data, web.now = content(3 * MIB), WRITTEN + age
    transfer = Transfer(bare_pool, f"{web.url}/a", target)
    transfer.stop_at(2 * MIB)
    web.now = WRITTEN + 5
    assert (transfer.run().moved == 3 * MIB, target.read_bytes()) == (age == 0, web.data)


def test_nor_is_it_split_so_that_a_second_write_is_found(bare_pool, web, target, monkeypatch):
    def rewrite(*_):
        web.data = b"other" + web.data[5:]

    monkeypatch.setattr(file_copy, "_WORTH_STREAMS", MIB)
    web.data, web.headers = content(9 * MIB), {"accept_ranges": "bytes"}
    with pytest.raises(TransientError, match="changed while"):
        Transfer(bare_pool, f"{web.url}/a", target, streams=2).run(rewrite)
    assert not any(request.headers["range"] for request in web.requests)


@pytest.mark.parametrize(
    ("query", "age", "etag", "is_told"),
    [
        ("?id=5", 60, None, True),
        ("?id=5", 30, None, False),
        ("?id=5", 30, '"1"', True),
        ("?id=5", 30, 'W/"1"', False),
        ("?id=5", 0, '"1"', False),  # many servers make it of the time
        ("", 60, '"1"', False),
    ],
)
def test_a_links_facts_are_told_if_a_change_would_show(bare_pool, web, target, query, age, etag, is_told):
    web.now, web.headers = WRITTEN + age, {"etag": etag}
    facts = copy(bare_pool, f"{web.url}/a{query}", target).link_facts
    assert (facts and facts[:2]) == ((5, WRITTEN) if is_told else None)


def test_a_resumed_copy_remembers_that_its_source_had_not_settled(bare_pool, web, target, clock):
    web.data, web.now = content(3 * MIB), WRITTEN + 30
    transfer = Transfer(bare_pool, f"{web.url}/a", target, sync_only=True)
    transfer.stop_at(2 * MIB)
    web.data, web.now, clock.now = b"other" + web.data[5:], WRITTEN + 3600, 3600
    stamp = transfer.run().stamp
    FileCopy(
        bare_pool, transfer.source, transfer.destination, transfer.options, tag="test", known=stamp
    ).run()
    assert target.read_bytes() == web.data
