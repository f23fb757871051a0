"""HTTP and WebDAV: servers that mislead, and redirects."""

import gzip
import os
from contextlib import closing, nullcontext

import pytest

from dagman.common.transfer_errors import HostDown, NoSpace, NotFound, PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.errors import RangesRefused
from stork.transfer.deleting import remove
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import expand, stat
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree, sha256
from tests.stork.transfer.scripted import Server, WebServer, reply


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((status, PermanentError) for status in (400, 401, 403, 501)),
        *((status, NotFound) for status in (404, 410)),
        *((status, TransientError) for status in (408, 429, 500, 502, 503)),
        (507, NoSpace),
    ],
)
def test_a_status_is_classed_by_its_remedy(bare_pool, serve, target, status, kind):
    server = serve(WebServer(lambda _: reply(status, b"an error page")))
    for ask in (lambda url: copy(bare_pool, url, target), lambda url: stat(bare_pool, Url.parse(url))):
        with pytest.raises(kind) as caught:
            ask(f"{server.url}/a")
        assert type(caught.value) is kind
    assert not target.parent.exists()


@pytest.mark.parametrize(("asked", "seconds"), [("7", 7), ("Mon, 01 Jan 2024 00:01:30 GMT", 90), ("x", None)])
def test_retry_after_is_passed_on(bare_pool, serve, target, asked, seconds):
    server = serve(WebServer(lambda _: reply(503, retry_after=asked, date="Mon, 01 Jan 2024 00:00:00 GMT")))
    with pytest.raises(TransientError) as caught:
        copy(bare_pool, f"{server.url}/a", target)
    assert caught.value.retry_after == seconds


@pytest.mark.parametrize(
    "answer",
    [
        reply(200, b"half", content_length=8),
        reply(200, b"half", content_length="8, 8"),
        reply(200, b"half", content_length="4, 8"),
        reply(200, b"half", content_length="eight"),
        b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\nContent-Length: 4\r\n\r\nhalf",
        b"HTTP/1.1 200 OK\r\nServer: cut before the len",
        b"HTTP/1.1 200 OK\r\nServer: cut\r\n",
        reply(204),
        reply(200, gzip.compress(content(1000), mtime=0)[:-9], content_encoding="gzip", content_length=None),
        reply(200, b"4\r\nhalf\r\n", content_length=None, transfer_encoding="chunked"),
        reply(200, b"zz\r\n", content_length=None, transfer_encoding="chunked"),
        reply(206, b"half", content_range="bytes 0-3/8"),
        reply(202, b"Your file is being fetched from tape"),
        b"SSH-2.0-OpenSSH\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 200_000,
        b"",
    ],
    ids=lambda answer: repr(answer[:60]),
)
def test_what_is_not_a_whole_file_is_not_published(bare_pool, serve, target, answer):
    with pytest.raises(TransientError):
        copy(bare_pool, f"{serve(WebServer(lambda _: answer)).url}/a", target)
    assert not target.exists()


@pytest.mark.parametrize(
    "answer",
    [
        reply(200, b"2;x\r\nwh\r\n3\r\nole\r\n0\r\nA: b\r\n\r\n", transfer_encoding="Chunked"),
        b"HTTP/1.1 103 Early\r\n\r\n" + reply(200, b"whole"),
        b"HTTP/1.0 200 OK\nCONTENT-LENGTH:5\n\nwhole",
    ],
)
def test_framings_that_show_the_end(bare_pool, serve, target, answer):
    copy(bare_pool, f"{serve(WebServer(lambda _: answer)).url}/a", target, verify_size=True)
    assert target.read_bytes() == b"whole"


def test_a_body_without_a_length_needs_a_checksum_to_be_verified(bare_pool, serve, target):
    url = f"{serve(WebServer(lambda _: reply(200, b'half', content_length=None))).url}/a"
    with pytest.raises(PermanentError, match="tells no size"):
        copy(bare_pool, url, target, verify_size=True)
    with pytest.raises(PermanentError, match="its sha256"):
        copy(bare_pool, url, target, verify_size=True, checksum=sha256(b"half and half"))
    assert not target.exists()
    assert copy(bare_pool, url, target).size == 4


@pytest.mark.parametrize("protocol", ["webdav", "s3", "sftp", "ftp"])
@pytest.mark.parametrize("size", [0, 9 * MIB])
def test_a_source_of_unknown_size_can_go_anywhere(pool, storage, serve, protocol, size):
    server, store = (
        serve(WebServer(lambda _: reply(200, content(size), content_length=None))),
        storage.store(protocol),
    )
    copy(pool, f"{server.url}/a", store.url("a"))
    assert (store.names(), store.get("a")) == (["a"], content(size))


def test_a_stored_gzip_file_stays_packed(bare_pool, serve, target):
    packed = gzip.compress(bytes(100_000))
    server = serve(WebServer(lambda _: reply(200, packed, content_encoding="gzip")))
    copy(bare_pool, f"{server.url}/a.gz", target)
    assert target.read_bytes() == packed


@pytest.mark.parametrize("place", ["norange", "gzip"])
def test_a_server_that_ignores_ranges_or_compresses_gives_the_right_file(pool, storage, target, place):
    store = storage.store("http")
    store.put("a", content(3 * MIB))
    transfer = Transfer(pool, store.url("a").replace("/test-", f"/{place}/test-"), target)
    transfer.stop_at(2 * MIB)
    assert (transfer.run().moved == 3 * MIB) == (place == "norange")
    assert target.read_bytes() == content(3 * MIB)


def test_a_server_that_ignores_if_range_does_not_mix_versions(bare_pool, serve, target):
    data, etag = content(3 * MIB), '"1"'

    def answer(request):
        if not request.headers["range"]:
            return reply(200, data, etag=etag)
        start = int(request.headers["range"][6:-1])
        return reply(206, data[start:], etag=etag, content_range=f"bytes {start}-{len(data) - 1}/{len(data)}")

    transfer = Transfer(bare_pool, f"{serve(WebServer(answer)).url}/a", target)
    transfer.stop_at(2 * MIB)
    data, etag = b"new" + data[3:], '"2"'
    transfer.run()
    assert target.read_bytes() == data


def test_a_signed_url_is_sent_as_written_and_never_shown(bare_pool, serve, target):
    server = serve(WebServer(lambda _: reply(403)))
    with pytest.raises(PermanentError) as caught:
        copy(bare_pool, f"{server.url}/a%2Fb c\r\nX: é?sig=s3cr3t%2f%7E+x", target)
    assert server.requests[0].target == "/a%2Fb%20c%0D%0AX:%20%C3%A9?sig=s3cr3t%2f%7E+x"
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.parametrize(("location", "said"), [("/a", "a loop"), ("file:///dev/null", "not a web address")])
def test_redirects_that_lead_nowhere(bare_pool, serve, target, location, said):
    with pytest.raises(PermanentError, match=said):
        copy(bare_pool, f"{serve(WebServer(lambda _: reply(301, location=location))).url}/a", target)


@pytest.mark.parametrize("path", ["/get", "/get/?id=7"])
def test_a_slash_does_not_make_a_download_a_folder(bare_pool, serve, target, path):
    def answer(request):
        return reply(301, location="/get/") if request.target == "/get" else reply(200, b"data")

    copy_tree(bare_pool, serve(WebServer(answer)).url + path, target)
    assert target.read_bytes() == b"data"


def test_a_folder_that_passes_for_a_file_is_neither_replaced_nor_deleted(bare_pool, serve, tmp_path):
    folder = reply(
        207,
        b'<multistatus xmlns="DAV:"><response><propstat><prop>%b</prop></propstat></response></multistatus>'
        % b"<resourcetype><collection/></resourcetype>",
    )
    answers = {"PROPFIND": folder, "MOVE": reply(412)}
    server = serve(WebServer(lambda request: answers.get(request.method, reply(200))))
    (tmp_path / "a").write_text("x")
    with pytest.raises(PermanentError, match="is a folder"):
        copy(bare_pool, tmp_path / "a", f"{server.url}/d")
    with pytest.raises(PermanentError, match="is a folder"):
        remove(bare_pool, Url.parse(f"{server.url}/d"))
    assert not any(one.method == "DELETE" or one.headers["overwrite"] == "T" for one in server.requests)


def test_a_large_upload_is_refused_before_it_is_sent(pool, here, storage, monkeypatch):
    monkeypatch.setattr("stork.protocols.web.http_client._CONTINUE_MS", 120_000)
    store = storage.store("webdav", proxied=True)
    here.put("a", content(4 * MIB))
    with pytest.raises(PermanentError, match="login refused"):
        copy(pool, here.url("a"), Url.parse(store.url("a"))._replace(login="").text)
    assert store.proxy.bytes["up"] < 10_000


def test_a_folder_is_made_where_the_server_wants_that_first(bare_pool, serve, tmp_path):
    folders = {"/"}

    def answer(request):
        if request.target.rstrip("/").rpartition("/")[0] + "/" not in folders:
            return reply(409)
        folders.add(request.target)
        return reply(201)

    (tmp_path / "a").write_text("")
    server = serve(WebServer(answer))
    copy(bare_pool, tmp_path / "a", f"{server.url}/x/y/a")
    assert {"/x/", "/x/y/"} < folders
    move = next(request for request in server.requests if request.method == "MOVE")
    assert move.headers["destination"] == f"{server.url}/x/y/a"


def test_an_index_page_gives_its_own_entries_only(bare_pool, serve, tmp_path):
    links = [
        "../",
        "../up",
        "/elsewhere",
        "?C=N",
        "a",
        "./b%20c",
        "/d/e&amp;f",
        "a",
        "#top",
        "..%2Fup",
        "%2e%2e/",
    ]
    page = "".join(f'<A HREF="{link}">x</A>' for link in links[:-2]).encode()
    server = serve(WebServer(lambda _: reply(200, page, content_type="text/html")))
    source, destination = Url.parse(f"{server.url}/d/"), Url.parse(str(tmp_path))
    assert [pair.destination.name for pair in expand(bare_pool, source, destination)] == ["a", "b c", "e&f"]
    page = f'<a href="{links[-2]}"><a href="{links[-1]}">'.encode()
    with pytest.raises(PermanentError, match="would lead out of the folder"):
        list(expand(bare_pool, source, destination, recursive=True))


def test_a_webdav_listing_cannot_place_a_file_outside(bare_pool, serve, tmp_path):
    listing = b'<multistatus xmlns="DAV:"><response><href>/d/%2e%2e</href></response></multistatus>'
    server = serve(WebServer(lambda _: reply(207, listing)))
    with pytest.raises(PermanentError, match="would lead out of the folder"):
        copy_tree(bare_pool, f"webdav://127.0.0.1:{server.port}/d/", tmp_path / "out")


@pytest.mark.parametrize("table", [1, {"ca_fil": "x"}, {"ca_file": 1}, {"token_files": "x"}])
def test_bad_settings_are_named(serve, target, table):
    with DriverCache({"http": table}) as pool, pytest.raises(PermanentError, match=r"dagman\.toml"):
        copy(pool, f"{serve(WebServer(lambda _: reply())).url}/a", target)


class DeafToExpect(WebServer):
    """It waits for a body without giving the go-ahead."""

    def body(self, file, headers):
        return file.read(int(headers["content-length"] or 0))


@pytest.mark.parametrize("is_secure", [False, True])
def test_an_upload_reaches_a_server_that_gives_no_go_ahead(
    serve, tmp_path, certificate, monkeypatch, is_secure
):
    def answer(request):
        return reply(200, content_length=3 * MIB) if request.method == "HEAD" else reply(201)

    monkeypatch.setattr("stork.protocols.web.http_client._CONTINUE_MS", 200)
    (tmp_path / "a").write_bytes(content(3 * MIB))
    server = serve(DeafToExpect(answer, certificate[1] if is_secure else None))
    with DriverCache({"http": {"ca_file": certificate[0]}}) as pool:
        copy(pool, tmp_path / "a", f"{server.url}/a")
    (put,) = (request for request in server.requests if request.method == "PUT")
    assert (put.headers["expect"], put.body == content(3 * MIB)) == ("100-continue", True)


def test_a_secure_download_that_is_cut_short_is_not_kept(serve, target, certificate):
    server = serve(WebServer(lambda _: reply(200, content(MIB), content_length=2 * MIB), certificate[1]))
    with (
        DriverCache({"http": {"ca_file": certificate[0]}}) as pool,
        pytest.raises(TransientError, match="closed"),
    ):
        copy(pool, f"{server.url}/a", target)
    assert not target.exists()


@pytest.mark.parametrize(("words", "kind"), [(b"", HostDown), (reply(400), PermanentError)])
def test_a_handshake_that_is_dropped_is_an_outage_and_one_answered_in_the_clear_a_mistake(
    bare_pool, serve, target, words, kind
):
    class Curt(Server):
        def talk(self, connection):
            connection.recv(MIB)
            connection.sendall(words)

    with pytest.raises(kind):
        copy(bare_pool, f"https://127.0.0.1:{serve(Curt()).port}/a", target)


def test_a_file_that_is_compressed_against_our_wish_is_unpacked(bare_pool, serve, target):
    packed = gzip.compress(bytes(3 * MIB)) + gzip.compress(b"end")
    server = serve(WebServer(lambda _: reply(200, packed, content_encoding="gzip", etag='"1"')))
    copy(bare_pool, f"{server.url}/a.csv", target)
    assert target.read_bytes() == bytes(3 * MIB) + b"end"


@pytest.mark.parametrize("kind", ["http", "webdav", "apache", "xrootd-dav", "s3", "minio"])
def test_ranges_come_from_one_version_or_not_at_all(storage, kind):
    store = storage.store(kind)
    store.put("a", content(2 * MIB))
    if store.protocol != "s3":
        os.utime(store.folder / "a", (1e9, 1e9))  # Apache vouches for no file that was changed this second
    url = Url.parse(store.url("a"))
    with closing(new_driver(url, storage.site)) as first, closing(new_driver(url, storage.site)) as second:
        info = first.read(url).info
        assert info.has_ranges
        for driver, start, end in ((first, 5, MIB + 9), (second, 0, 1), (second, MIB, 2 * MIB)):
            assert b"".join(driver.read_range(url, start, end, info.version)) == content(2 * MIB)[start:end]
        store.put("a", content(2 * MIB, seed=1))
        with pytest.raises(TransientError, match=r"changed while|does not send or take parts"):
            list(second.read_range(url, 5, 10, info.version))


@pytest.mark.parametrize(
    "answer", [reply(200, b"whole", etag='"1"'), reply(206, b"wh", etag='"1"', content_range="bytes 0-1/5")]
)
def test_something_other_than_the_range_is_not_taken_for_it(serve, answer):
    url = Url.parse(f"{serve(WebServer(lambda _: answer)).url}/a")
    with closing(new_driver(url, {})) as driver, pytest.raises(RangesRefused):
        driver.read_range(url, 2, 4, '5 "1"')


def test_a_server_without_head_is_asked_by_get(bare_pool, serve):
    server = serve(WebServer(lambda request: reply(405) if request.method == "HEAD" else reply(200, b"data")))
    assert stat(bare_pool, Url.parse(f"{server.url}/a")).size == 4


@pytest.mark.parametrize("kind", ["s3", "minio"])
@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_a_signed_url_takes_an_upload(pool, here, storage, kind, size):
    store = storage.store(kind)
    here.put("a", content(size))
    url = store.client.generate_presigned_url(
        "put_object", {"Bucket": store.bucket, "Key": store.prefix + "a"}
    )
    copy(pool, here.url("a"), url)
    assert (store.names(), store.get("a")) == (["a"], content(size))


def test_a_cut_body_without_a_length_is_found_out_if_head_tells_one(bare_pool, serve, target):
    def answer(request):
        return (
            reply(200, content_length=8)
            if request.method == "HEAD"
            else reply(200, b"half", content_length=None)
        )

    with pytest.raises(TransientError, match="4 of 8"):
        copy(bare_pool, f"{serve(WebServer(answer)).url}/a", target)


@pytest.mark.parametrize("habit", ["an ETag for each machine", "no second connection"])
def test_a_large_file_arrives_from_a_server_on_which_streams_fail(bare_pool, serve, target, habit):
    def answer(request):
        etag = f'"{len(server.requests)}"'
        if request.headers["range"] and habit == "no second connection":
            return reply(403)
        body = b"" if request.method == "HEAD" else bytes(32 * MIB)
        return reply(200, body, content_length=32 * MIB, etag=etag, accept_ranges="bytes")

    server = serve(WebServer(answer))
    assert copy(bare_pool, f"{server.url}/a", target, streams=2).size == 32 * MIB
    assert any(request.headers["range"] for request in server.requests)


@pytest.mark.parametrize(
    ("second", "is_cut"), [(b"half and half", True), (b"half", False), (b"made anew", False)]
)
def test_a_body_whose_length_nothing_tells_is_fetched_again(bare_pool, serve, target, second, is_cut):
    server = serve(
        WebServer(lambda _: reply(200, second if server.requests[1:] else b"half", content_length=None))
    )
    with pytest.raises(TransientError, match="has more") if is_cut else nullcontext():
        copy(bare_pool, f"{server.url}/a", target)
    assert target.exists() != is_cut
