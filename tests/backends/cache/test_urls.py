"""Which downloads are served from the cache, and that none is stale."""

import os
from itertools import count
from pathlib import Path

import pytest

from dagman._backends.stork import cached_urls
from dagman._backends.stork.cached_urls import CachedUrls
from dagman._backends.worker.files.cache import LEAST_BYTES, HostCache
from dagman.common.transfer_errors import NotFound
from stork.fetch import Fetcher
from stork.transfer import whole_seconds
from stork.transfer.driver_cache import DriverCache
from tests.campaign.shared_url import Counting, serving
from tests.stork.servers import storage  # noqa: F401

A, B = b"a" * LEAST_BYTES, b"b" * LEAST_BYTES
LONG_AGO = 1_600_000_000


class Site(Counting):
    """`server.rewrite` may change or drop each header of an answer."""

    def send_header(self, name, value):
        for pair in self.server.rewrite(self.command, name, value):
            super().send_header(*pair)


@pytest.fixture
def web(tmp_path):
    (tmp_path / "served").mkdir()

    def put(name, content, modified=LONG_AGO):
        (path := tmp_path / "served" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        if modified:
            os.utime(path, (modified, modified))
        return path

    with serving(tmp_path / "served", Site) as server:
        server.put, server.rewrite = put, lambda _, *header: [header]
        yield server


@pytest.fixture
def download(tmp_path):
    numbers = count()

    def fetch(url, site=None):
        target = f"{tmp_path}/copy{next(numbers)}{'/' * url.endswith('/')}"
        with DriverCache(site) as drivers:
            CachedUrls(Fetcher(drivers, {})).download([(url, target)], HostCache(), False)
        files = sorted(Path(target).iterdir()) if url.endswith("/") else [Path(target)]
        return b"".join(path.read_bytes() for path in files)

    return fetch


@pytest.mark.parametrize("protocol", ["http", "webdav", "ftp", "sftp", "s3"])
def test_each_protocol_is_cached_until_the_file_changes(storage, download, monkeypatch, protocol):  # noqa: F811
    monkeypatch.setattr(whole_seconds, "_SECONDS_PER_STEP", 0)  # `put` moves the time on
    copies, copy = [], Fetcher.copy
    monkeypatch.setattr(Fetcher, "copy", lambda self, pairs: copies.extend(pairs) or copy(self, pairs))
    store = storage.store(protocol)
    for content in (A, B):
        store.put("data", content)
        if protocol != "s3":  # Apache's ETag is weak for a second, and changes after it
            os.utime(store.folder / "data", (LONG_AGO + content[0],) * 2)
        assert [download(store.url("data"), storage.site) == content for _ in range(2)] == [True, True]
    assert len(copies) == 2


def test_a_file_that_is_gone_is_not_served(web, download):
    path = web.put("data", A)
    download(f"{web.url}/data")
    path.unlink()
    with pytest.raises(NotFound):
        download(f"{web.url}/data")


def test_a_source_with_no_stamp_is_fetched_each_time(web, download):
    web.rewrite = lambda _, name, value: [] if name == "Last-Modified" else [(name, value)]
    for content in (A, B):
        web.put("data", content)
        assert download(f"{web.url}/data") == content
    assert HostCache().entries() == []


def test_a_weak_etag_shows_a_change_that_the_time_hides(web, download):
    for content in (A, B):
        etag = [("ETag", f'W/"{content[0]}"')]
        web.rewrite = lambda _, name, value, etag=etag: [(name, value), *etag * (name == "Last-Modified")]
        web.put("data", content)
        assert download(f"{web.url}/data") == content


def test_a_write_within_the_second_of_the_stamp_is_not_missed(web, download, monkeypatch):
    modified = web.put("data", A, modified=None).stat().st_mtime
    waits = []

    def meanwhile(seconds):
        waits.append(seconds)
        web.put("data", B, modified)

    monkeypatch.setattr(whole_seconds, "_SECONDS_PER_STEP", 3600)
    monkeypatch.setattr(cached_urls, "sleep", meanwhile)
    assert [download(f"{web.url}/data") == B for _ in range(2)] == [True, True]
    assert len(waits) == 1 and waits[0] > 0


def test_an_old_copy_from_a_lagging_proxy_is_not_kept_under_the_new_stamp(web, download):
    web.put("data", A)
    newer = ("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
    web.rewrite = lambda method, name, value: [
        newer if (method, name) == ("HEAD", newer[0]) else (name, value)
    ]
    download(f"{web.url}/data")
    assert HostCache().entries() == []


def test_the_large_files_of_a_folder_are_cached(web, download):
    web.put("set/large", A)
    web.put("set/small", b"x")
    assert [download(f"{web.url}/set/") == A + b"x" for _ in range(2)] == [True, True]
    assert [entry.source for entry in HostCache().entries()] == [f"{web.url}/set/large"]


def test_a_link_with_a_query_is_downloaded_before_it_is_asked_about(web, download):
    web.put("data", A)
    assert [download(f"{web.url}/data?ticket=1") == A for _ in range(2)] == [True, True]
    assert web.requests == ["GET", "HEAD", "HEAD", "HEAD"]


def test_secrets_reach_no_name_and_no_entry(web, download):
    web.put("data", A)
    download(web.url.replace("//", "//ana:hunter2@") + "/data?token=sesame")
    (entry,) = Path(HostCache().folder).iterdir()
    assert not any(secret in entry.name.encode() + entry.read_bytes() for secret in (b"hunter2", b"sesame"))


def test_a_link_that_comes_from_the_cache_has_the_facts_of_its_download(web, tmp_path):
    web.put("data", A)
    link = f"{web.url}/data?ticket=1"
    with DriverCache(None) as drivers:
        first, second, asked = (CachedUrls(Fetcher(drivers, {})) for _ in range(3))
        first.download([(link, f"{tmp_path}/first")], HostCache(), False)
        second.download([(link, f"{tmp_path}/second")], HostCache(), False)
        asked.sources([link])
    assert first.link_facts[link][:2] == (len(A), LONG_AGO)
    assert first.link_facts == second.link_facts == asked.link_facts
