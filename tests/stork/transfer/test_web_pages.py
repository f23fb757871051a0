"""Web servers answer 200 for data, for a folder's index and for a login page."""

import gzip
import hashlib
from base64 import b64encode

import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.transfer.deleting import remove
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import stat
from stork.urls import Url
from tests.stork.transfer.copying import copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply

LONG_AGO = "Wed, 01 Jan 2020 00:00:00 GMT"


def page(text, **headers):
    whole = f"\n<!DOCTYPE html><html><body>{text}</body></html>"
    return reply(200, whole.encode(), **{"content_type": "text/html; charset=utf-8", **headers})


def links(*targets):
    return "".join(f'<a href="{target}">x</a>' for target in targets)


def data(content=b"data", **headers):
    return reply(200, content, **{"content_type": "application/octet-stream", **headers})


FORM = '<a href="help">Help</a><a href="/">Home</a><form><input name=p type="password"></form>'


@pytest.fixture
def site(serve):
    """A server with these answers by target. A text is a redirect."""

    def started(answers):
        def answer(request):
            found = answers.get(request.target, reply(404))
            found = reply(302, location=found) if isinstance(found, str) else found
            return found.partition(b"\r\n\r\n")[0] + b"\r\n\r\n" if request.method == "HEAD" else found

        return serve(WebServer(answer)).url

    return started


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("a.nc4", {"/a.nc4": "/landing", "/landing": page("Approve this application first.")}),
        ("a.nc4", {"/a.nc4": "/", "/": page("Welcome", last_modified=LONG_AGO)}),
        ("a.nc4", {"/a.nc4": "/start", "/start": page("Welcome", content_type=None)}),
        ("a.nc4", {"/a.nc4": "/api/login?next=a", "/api/login?next=a": reply(200, b"{}")}),
        ("a.nc4", {"/a.nc4": "/gate/a.nc4", "/gate/a.nc4": page("Your session has ended.")}),
        ("a.nc4", {"/a.nc4": page("This file is too large to scan for viruses.")}),
        ("a.nc4", {"/a.nc4": "/start", "/start": data(b"Please log in first.\n", content_type="text/html")}),
        (
            "a.nc4",
            {
                "/a.nc4": data(
                    gzip.compress(b"<html>Busy", mtime=0), content_type="text/html", content_encoding="gzip"
                )
            },
        ),
        ("README", {"/README": page(FORM)}),
        ("README", {"/README": page("<form>Sign in</form>")}),
        ("1234", {"/1234": "/terms", "/terms": page("Accept the terms.")}),
        ("report.html", {"/report.html": "/gate.html", "/gate.html": page(FORM, last_modified=LONG_AGO)}),
        ("report.html", {"/report.html": page(FORM)}),
        ("get.php?id=7", {"/get.php?id=7": "/start", "/start": page("Welcome")}),
    ],
)
def test_a_page_never_replaces_data(bare_pool, site, tmp_path, name, answers):
    url = f"{site(answers)}/{name}"
    (tmp_path / "a").write_text("good")
    with pytest.raises(PermanentError, match=r"login page|web page"):
        copy(bare_pool, url, tmp_path / "a")
    with pytest.raises(PermanentError, match=r"login page|web page"):
        stat(bare_pool, Url.parse(url))
    assert (tmp_path / "a").read_text() == "good"


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("a.dat", {"/a.dat": "/login", "/login": "/blobs/7f", "/blobs/7f": data()}),
        ("a.csv", {"/a.csv": "/get.php", "/get.php": data(b"x,y\n1,2\n", content_type="text/html")}),
        ("a.txt", {"/a.txt": page(FORM, content_type="text/plain")}),
        ("a.bak", {"/a.bak": page("Saved", content_disposition="attachment")}),
        ("a.html", {"/a.html": "/b.html", "/b.html": page("Results")}),
        ("a.html", {"/a.html": "/a", "/a": page("Results")}),
        ("login.html", {"/login.html": page(FORM, last_modified=LONG_AGO)}),
        ("about", {"/about": page("Who we are")}),
    ],
)
def test_data_is_not_taken_for_a_page(bare_pool, site, target, name, answers):
    copy(bare_pool, f"{site(answers)}/{name}", target)
    assert target.read_bytes() == [*answers.values()][-1].partition(b"\r\n\r\n")[2]


@pytest.mark.parametrize("answers", [{}, {"/a.nc4": "/start"}])
def test_a_login_page_is_refused_under_the_type_of_data(bare_pool, site, target, answers):
    login = page(FORM, content_type="application/octet-stream", last_modified=LONG_AGO)
    with pytest.raises(PermanentError, match="login page"):
        copy(bare_pool, f"{site({'/a.nc4': login, '/start': login, **answers})}/a.nc4", target)


def test_a_download_must_have_the_md5_that_its_server_states(bare_pool, site, target):
    md5 = b64encode(hashlib.md5(b"data").digest()).decode()
    url = site({"/good": data(b"data", content_md5=md5), "/bad": data(b"dada", content_md5=md5)})
    copy(bare_pool, f"{url}/good", target)
    with pytest.raises(PermanentError, match="its md5 is"):
        copy(bare_pool, f"{url}/bad", target)
    assert target.read_bytes() == b"data"


def test_a_page_under_the_name_of_data_can_be_asked_for(bare_pool, site, target):
    url = f"{site({'/a.dat': page('Results')})}/a.dat"
    with pytest.raises(PermanentError, match=r'html_hosts = \["127.0.0.1"\]'):
        copy(bare_pool, url, target)
    with DriverCache({"http": {"html_hosts": ["127.0.0.1"]}}) as pool:
        copy(pool, url, target)
    assert "Results" in target.read_text()


@pytest.mark.parametrize("scheme", ["http", "webdav"])
@pytest.mark.parametrize("goal", ["/login", "/start", None])
def test_a_login_page_confirms_no_upload_and_no_deletion(bare_pool, serve, tmp_path, scheme, goal):
    def answer(request):
        if goal and request.target != goal:
            return reply(307, location=goal)
        return page(FORM) if request.method != "HEAD" else reply(200, content_type="text/html")

    url = f"{scheme}://127.0.0.1:{serve(WebServer(answer)).port}/a"
    (tmp_path / "a").write_text("x")
    with pytest.raises(PermanentError, match="login page"):
        copy(bare_pool, tmp_path / "a", url)
    with pytest.raises(PermanentError, match="login page"):
        remove(bare_pool, Url.parse(url))


@pytest.mark.parametrize(
    "answers",
    [
        {"/d/": page(FORM), "/d/help": data()},
        {"/d/": "/portal/", "/portal/": page(FORM + links("../")), "/portal/help": data()},
        {"/d/": "/portal/", "/portal/": page("Welcome " + links("news")), "/portal/news": data()},
        {"/d/": page('<div id="app"></div><script src="/app.js"></script>')},
        {"/d/": page("Down for maintenance " + links("../"))},
        {"/d/": reply(200, b"[]", content_type="application/json")},
        {"/d/": reply(200)},
    ],
)
def test_what_is_no_index_is_no_folder(bare_pool, site, tmp_path, answers):
    with pytest.raises(PermanentError, match=r"login page|no index"):
        copy_tree(bare_pool, f"{site(answers)}/d/", tmp_path)
    assert files_in(tmp_path) == []


def test_an_index_that_stops_short_is_not_the_folder(bare_pool, site, tmp_path):
    cut = reply(200, b"<html><h1>Index of /d</h1><a href=a>", content_type="text/html", content_length=None)
    with pytest.raises(TransientError, match="stops before its end"):
        copy_tree(bare_pool, site({"/d/": cut, "/d/a": data()}) + "/d/", tmp_path)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"/d/": page("<h1>Index of /d</h1>")}, []),
        ({"/d/": "/v3/", "/v3/": page(links("../", "a")), "/d/a": data()}, ["a"]),
        (
            {
                "/d/": page(links("/d/a", "/d/r.x")),
                "/d/a": data(),
                "/d/r.x": page(links("/d/r.x/b")),
                "/d/r.x/b": data(),
            },
            ["a", "r.x/b"],
        ),
        ({"/d/": page(links("r")), "/d/r": "/d/r/", "/d/r/": page(links("b")), "/d/r/b": data()}, ["r/b"]),
        (
            {
                "/d/": page(links("a") + '<a href="?p=2">Next</a>'),
                "/d/?p=2": page(links("b", "?p=1")),
                "/d/a": data(),
                "/d/b": data(),
            },
            ["a", "b"],
        ),
        ({"/d/": page(links("a?download=1", "?C=N") + f"<!-- {links('gone')} -->"), "/d/a": data()}, ["a"]),
        ({"/d/": page('<base href="/">' + links("d/a", "about")), "/d/a": data()}, ["a"]),
        ({"/d/": page(links("a.html")), "/d/a.html": page("Results")}, ["a.html"]),
    ],
)
def test_every_file_of_an_index_arrives(bare_pool, site, tmp_path, answers, expected):
    copy_tree(bare_pool, f"{site(answers)}/d/", tmp_path)
    assert files_in(tmp_path) == expected


def test_the_index_of_xrootd(pool, here, storage):
    store = storage.store("xrootd-dav")
    names = ["a b", "a%41", "d/a#b", "d/e/f"]
    for name in names:
        store.put(f"top/{name}", b"x")
    copy_tree(pool, store.url("top").replace("webdav", "http", 1), here.url())
    assert here.names() == names


@pytest.mark.parametrize(
    "page",
    [
        b'<html><script>location.href = "/sso/login?next=1"</script></html>',
        b'<meta http-equiv="refresh" content="0; url=https://a.invalid/signin">',
        b"<html><head><title>Just a moment...</title></head></html>",
    ],
)
def test_a_page_that_only_leads_to_a_login_is_refused_under_any_name(bare_pool, serve, target, page):
    server = serve(WebServer(lambda _: reply(200, page, content_type="text/html")))
    with pytest.raises(PermanentError, match="login page"):
        copy(bare_pool, f"{server.url}/download", target)


def test_a_redirect_to_an_error_is_no_file(bare_pool, serve, target):
    answers = {"/a.dat": reply(302, location="/api/error"), "/api/error": reply(200, b"{}")}
    server = serve(WebServer(lambda request: answers[request.target]))
    with pytest.raises(PermanentError, match="/api/error"):
        copy(bare_pool, f"{server.url}/a.dat", target)


def test_a_part_that_is_sent_as_the_whole_is_no_file(bare_pool, serve, target):
    server = serve(WebServer(lambda _: reply(200, b"ab", content_range="bytes 0-1/10")))
    with pytest.raises(TransientError, match="only a part"):
        copy(bare_pool, f"{server.url}/a.dat", target)


def test_an_index_whose_files_lie_at_another_address_is_not_empty(bare_pool, serve, target):
    page = b'<html><title>Index of /d</title><a href="/get/d/a.dat">a.dat</a><a href="/terms.html">Terms</a></html>'
    server = serve(
        WebServer(
            lambda asked: reply(200, page, content_type="text/html") if asked.target == "/d/" else reply(404)
        )
    )
    with pytest.raises(PermanentError, match=r"/d/a\.dat"):
        copy_tree(bare_pool, f"{server.url}/d/", target)
