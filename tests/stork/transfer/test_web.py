"""HTTP and WebDAV: servers that mislead, redirects, and credentials."""

import gzip
import socket
import ssl
import subprocess

import pytest

from stork.errors import HostDown, NoSpace, NotFound, PermanentError, TransientError
from stork.protocols.http_wire import basic
from stork.transfer import Pool, expand, remove, stat
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree, sha256
from tests.stork.transfer.scripted import Server, WebServer, reply


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "a"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Its file, and a server's context that presents it."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return str(path), context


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


def test_a_redirect_carries_cookies_back_and_no_login_away(bare_pool, serve, target):
    def answer(request):
        if request.headers["cookie"] == "pass=1":
            return reply(200, b"data")
        return reply(302, location=f"{other.url}/login", set_cookie="pass=1; Path=/")

    home = serve(WebServer(answer))
    other = serve(WebServer(lambda _: reply(303, location=f"{home.url}/b")))
    copy(bare_pool, home.url.replace("//", "//ana:p%40ss@") + "/a", target)
    assert target.read_bytes() == b"data"
    assert [request.headers["authorization"] for request in home.requests] == [basic("ana", "p@ss")] * 2
    assert not {"authorization", "cookie"} & {name.lower() for name in other.requests[0].headers}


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
    folder = reply(207, b'<multistatus xmlns="DAV:"><response><collection/></response></multistatus>')
    answers = {"PROPFIND": folder, "MOVE": reply(412)}
    server = serve(WebServer(lambda request: answers.get(request.method, reply(200))))
    (tmp_path / "a").write_text("x")
    with pytest.raises(PermanentError, match="is a folder"):
        copy(bare_pool, tmp_path / "a", f"{server.url}/d")
    with pytest.raises(PermanentError, match="is a folder"):
        remove(bare_pool, Url.parse(f"{server.url}/d"))
    assert not any(one.method == "DELETE" or one.headers["overwrite"] == "T" for one in server.requests)


def test_a_large_upload_is_refused_before_it_is_sent(pool, here, storage):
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


def test_netrc_gives_the_password(pool, here, storage, isolated_home):
    store = storage.store("webdav")
    url = Url.parse(store.url("a"))
    here.put("a", b"x")
    (isolated_home / ".netrc").write_text(
        f"machine 127.0.0.1\r\n login {url.user}\r\n password {url.password}\r\n"
    )
    copy(pool, here.url("a"), url._replace(login="").text)
    assert store.get("a") == b"x"


def test_a_broken_netrc_is_named_but_not_quoted(bare_pool, serve, target, isolated_home):
    (isolated_home / ".netrc").write_text("machine 127.0.0.1 password my s3cr3t\n")
    with pytest.raises(PermanentError, match=r"\.netrc, near line") as caught:
        copy(bare_pool, f"{serve(WebServer(lambda _: reply())).url}/a", target)
    assert "s3cr3t" not in str(caught.value)


def test_a_token_file_is_read_afresh_and_only_for_its_host(serve, target, tmp_path):
    other = serve(WebServer(lambda _: reply(200, b"x")))
    home = serve(WebServer(lambda _: reply(307, location=f"{other.url}/a")))
    with Pool({"http": {"token_files": {f"127.0.0.1:{home.port}": str(tmp_path / "token")}}}) as pool:
        for token in ("one", "two"):
            (tmp_path / "token").write_text(f"\ufeff{token}\r\n")
            copy(pool, f"{home.url}/a", target)
    assert [request.headers["authorization"] for request in home.requests] == ["Bearer one", "Bearer two"]
    assert [request.headers["authorization"] for request in other.requests] == [None, None]


def test_the_environments_token_is_given_when_asked_for_and_never_in_the_clear(
    serve, target, tmp_path, certificate, monkeypatch
):
    def answer(request):
        return reply(200, b"x") if request.headers["authorization"] == "Bearer t" else reply(401)

    (tmp_path / "token").write_text("t")
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(tmp_path / "token"))
    secure, plain = serve(WebServer(answer, certificate[1])), serve(WebServer(answer))
    with Pool({"http": {"ca_file": certificate[0]}}) as pool:
        copy(pool, f"{secure.url}/a", target)
        with pytest.raises(PermanentError, match="login refused"):
            copy(pool, f"{plain.url}/a", target)
    assert [request.headers["authorization"] for request in secure.requests] == [None, "Bearer t"]


def test_certificates_are_checked(bare_pool, serve, target, certificate, monkeypatch):
    url = f"{serve(WebServer(lambda _: reply(200, b'x'), certificate[1])).url}/a"
    with pytest.raises(PermanentError, match=r"bad certificate: self.signed"):
        copy(bare_pool, url, target)
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
    with pytest.raises(PermanentError, match="bad certificate: Hostname mismatch"):
        copy(bare_pool, url.replace("127.0.0.1", "localhost"), target)
    assert copy(bare_pool, url, target).size == 1


def test_a_proxy_from_the_environment_is_used(bare_pool, serve, target, monkeypatch):
    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    proxy = serve(WebServer(lambda request: reply(502 if request.method == "CONNECT" else 200, b"x")))
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, proxy.url.replace("//", "//ana:pw@"))
    monkeypatch.setenv("no_proxy", "")
    copy(bare_pool, "http://files.invalid/a", target)
    with pytest.raises(HostDown, match="the proxy"):
        copy(bare_pool, "https://files.invalid/a", target)
    assert [request[:2] for request in proxy.requests] == [
        ("GET", "http://files.invalid/a"),
        ("CONNECT", "files.invalid:443"),
    ]
    assert {request.headers["proxy-authorization"] for request in proxy.requests} == {basic("ana", "pw")}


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
    with Pool({"http": table}) as pool, pytest.raises(PermanentError, match=r"dagman\.toml"):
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

    monkeypatch.setattr("stork.protocols.http_wire._CONTINUE_SECONDS", 0.2)
    (tmp_path / "a").write_bytes(content(3 * MIB))
    server = serve(DeafToExpect(answer, certificate[1] if is_secure else None))
    with Pool({"http": {"ca_file": certificate[0]}}) as pool:
        copy(pool, tmp_path / "a", f"{server.url}/a")
    (put,) = (request for request in server.requests if request.method == "PUT")
    assert (put.headers["expect"], put.body == content(3 * MIB)) == ("100-continue", True)


def test_a_secure_download_that_is_cut_short_is_not_kept(serve, target, certificate):
    server = serve(WebServer(lambda _: reply(200, content(MIB), content_length=2 * MIB), certificate[1]))
    with Pool({"http": {"ca_file": certificate[0]}}) as pool, pytest.raises(TransientError, match="closed"):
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
