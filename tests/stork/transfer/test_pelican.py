"""pelicanfs on a federation of our own: a scripted director, before the real XRootD as cache and origin."""

import json
import os
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.transfer.deleting import remove
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply

pelicanfs = pytest.importorskip("pelicanfs")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """osdf:// names the real federation, which no test may reach."""
    look_up = socket.getaddrinfo

    def guarded(host, *rest, **options):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def origin(storage):
    """XRootD over HTTP is what Pelican's own origins and caches are."""
    return storage.store("xrootd-dav")


@pytest.fixture
def director(serve, origin):
    url = Url.parse(origin.base)
    address = f"http://{url.host}:{url.port}"

    def answer(request):
        path = request.target.removeprefix("/api/v1.0/director/origin")
        if not path.startswith(url.path):
            return reply(404)
        namespace = f"namespace={url.path}, require-token=false, collections-url={address}"
        link = f'<{address}{path}>; rel="duplicate"; pri=1; depth=1'
        return reply(307, Location=address + path, Link=link, X_Pelican_Namespace=namespace)

    return serve(WebServer(answer))


@pytest.fixture
def osdf(director, origin, monkeypatch):
    """The URL of the origin's folder. The federation's discovery is passed over, and nothing else."""
    initialize = pelicanfs.OSDFFileSystem.__init__

    def with_our_director(store, **options):
        initialize(store, **options)
        store.director_url = f"{director.url}/"

    monkeypatch.setattr(pelicanfs.OSDFFileSystem, "__init__", with_our_director)
    return f"osdf://{Url.parse(origin.base).path}"


@pytest.mark.parametrize("size", [0, 4096, 9 * MIB])
def test_a_file_goes_there_and_back(pool, here, origin, osdf, size):
    here.put("a", content(size))
    copy(pool, here.url("a"), f"{osdf}/d/b", verify_checksum=True)
    assert (origin.names(), origin.get("d/b")) == (["d/b"], content(size))
    copy(pool, f"{osdf}/d/b".replace(":///", "://"), here.url("c"))
    assert here.get("c") == content(size)


def test_folders_and_patterns(pool, here, origin, osdf):
    for name in ("d/a.txt", "d/b c.dat", "d/e/f.txt"):
        origin.put(name, name.encode())
    copy_tree(pool, f"{osdf}/d", here.url("all"))
    copy_tree(pool, f"{osdf}/d/*.txt", here.url("some"))
    assert here.names() == ["all/a.txt", "all/b c.dat", "all/e/f.txt", "some/a.txt"]
    with pytest.raises(PermanentError, match="is a folder"):
        copy(pool, f"{osdf}/d", here.url("a"))


@pytest.mark.parametrize("name", ["missing", "missing/"])
def test_what_is_missing_fails_for_good(pool, here, osdf, name):
    with pytest.raises(NotFound):
        copy_tree(pool, f"{osdf}/{name}", here.url("a"), recursive=False)


def test_a_download_resumes(pool, here, origin, osdf):
    origin.put("a", content(4 * MIB))
    transfer = Transfer(pool, f"{osdf}/a", here.url("a"))
    transfer.stop_at(3 * MIB)
    assert (transfer.run().moved, here.get("a")) == (MIB, content(4 * MIB))


def test_an_upload_that_stops_or_is_wrong_never_reaches_the_origin(pool, here, origin, osdf):
    here.put("a", content(3 * MIB))
    Transfer(pool, here.url("a"), f"{osdf}/b").stop_at(2 * MIB)
    with pytest.raises(PermanentError, match="its md5 is"):
        copy(pool, here.url("a"), f"{osdf}/b", checksum="0" * 32)
    assert origin.names() == []


def test_a_director_that_is_down_is_no_missing_file(pool, here, director, osdf):
    director.answer = lambda request: reply(503)
    with pytest.raises(TransientError):
        copy(pool, f"{osdf}/a", here.url("a"))


def test_a_removal_is_refused_with_the_way_to_do_it(pool, origin, osdf):
    origin.put("a", b"x")
    with pytest.raises(PermanentError, match="pelican object delete"):
        remove(pool, Url.parse(f"{osdf}/a"))


def test_a_federation_is_found_by_its_host_name(serve, director, origin, tmp_path):
    certificate = tmp_path / "own.pem"
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", "req", *options.split(), "-keyout", certificate, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    found = serve(
        WebServer(lambda _: reply(200, json.dumps({"director_endpoint": director.url}).encode()), tls)
    )
    origin.put("a", b"data")
    source = f"pelican://127.0.0.1:{found.port}{Url.parse(origin.base).path}/a"
    # In a process of its own, since aiohttp reads its authorities once.
    script = (
        "import sys, stork.transfer.driver_cache as s, tests.stork.transfer.copying as c\n"
        "c.copy(s.DriverCache(), *sys.argv[1:])"
    )
    environment = {**os.environ, "SSL_CERT_FILE": str(certificate)}
    subprocess.run(
        [sys.executable, "-c", script, source, tmp_path / "a"],
        check=True,
        env=environment,
        cwd=Path(__file__).parents[3],
    )
    assert ((tmp_path / "a").read_bytes(), found.requests[0].target) == (
        b"data",
        "/.well-known/pelican-configuration",
    )
