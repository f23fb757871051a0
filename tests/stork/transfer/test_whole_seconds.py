"""A source that is written twice within one second, on servers whose times are whole seconds."""

import os
from types import SimpleNamespace

import pytest

from stork.transfer import whole_seconds
from stork.transfer.file_copy import FileCopy
from tests.stork.transfer.copying import MIB, Transfer, content, copy

WRITTEN = 1e9


@pytest.fixture
def clock(monkeypatch):
    """It stands within the second in which `write` writes."""
    clock = SimpleNamespace(now=WRITTEN + 0.5, time=lambda: clock.now)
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
