"""A source that is written twice within one second, on servers whose times are whole seconds."""

import os
from types import SimpleNamespace

import pytest

from stork.fetch import Fetcher
from stork.transfer import whole_seconds
from stork.transfer.file_copy import FileCopy
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy

WRITTEN = 1e9


@pytest.fixture
def clock(monkeypatch):
    """It stands within the second in which `write` writes, and moves only by sleeping."""

    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=WRITTEN + 0.5, time=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(whole_seconds, "time", clock)
    return clock


def write(store, data):
    store.put("a", data)
    os.utime(store.folder / "a", (WRITTEN, WRITTEN))


@pytest.mark.parametrize(
    ("kind", "to"), [("ftp", "file"), ("sftp", "file"), ("http", "file"), ("ftp", "sftp")]
)
@pytest.mark.parametrize("clock_error", [-5, 0, 5])
def test_a_sync_notices_a_write_in_the_second_of_a_plain_copy(pool, storage, clock, kind, to, clock_error):
    source, copies = storage.store(kind), storage.store(to)
    clock.now += clock_error
    write(source, b"first")
    copy(pool, source.url("a"), copies.url("a"))
    write(source, b"other")
    clock.now += 3600
    assert not copy(pool, source.url("a"), copies.url("a"), sync_only=True).skipped
    assert (copies.get("a"), (copies.folder / "a").stat().st_mtime) == (b"other", WRITTEN)


def test_a_resumed_copy_remembers_that_it_began_in_that_second(pool, here, storage, clock):
    source, data = storage.store("sftp"), content(3 * MIB)
    write(source, data)
    transfer = Transfer(pool, source.url("a"), here.url("b"), sync_only=True)
    transfer.stop_at(2 * MIB)
    write(source, b"other" + data[5:])
    clock.now += 3600
    stamp = transfer.run().stamp
    FileCopy(pool, transfer.source, transfer.destination, transfer.options, tag="test", known=stamp).run()
    assert here.get("b") == source.get("a")


@pytest.mark.parametrize(("kind", "waits"), [("ftp", True), ("sftp", True), ("http", False)])
def test_a_job_reads_from_ftp_and_sftp_only_in_a_later_second(
    pool, here, storage, clock, monkeypatch, kind, waits
):
    monkeypatch.setattr("stork.fetch.time", clock)
    source = storage.store(kind)
    write(source, b"first")
    fetcher = Fetcher(pool, {})
    for name in ("b", "c"):
        fetcher.fetch(Url.parse(source.url("a")), Url.parse(here.url(name)))
    assert clock.now - WRITTEN == pytest.approx(1.02 if waits else 0.5, abs=1e-3)
