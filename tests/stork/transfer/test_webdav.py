"""The habits of WebDAV servers: on the real one where it runs here, or else put in front of Apache."""

import os
from contextlib import closing, nullcontext

import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.web import driver as web
from stork.transfer.deleting import extras
from stork.transfer.folders import Listing, stat
from stork.transfer.patterns import Filters
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import Relay, WebServer, edited, reply


@pytest.fixture(autouse=True)
def nothing_learned(monkeypatch):
    """A port may have been another test's."""
    monkeypatch.setattr(web, "_decodes_destination", {})
    monkeypatch.setattr(web, "_needs_length", set())
    monkeypatch.setattr(web, "_limits_requests", set())


@pytest.fixture
def with_habit(storage, serve):
    def store_with(quirk, relay=Relay):
        store = storage.store("apache")
        port = Url.parse(store.base).port
        store.relay = serve(relay(port, quirk))
        store.base = store.base.replace(f":{port}/", f":{store.relay.port}/")
        return store

    return store_with


@pytest.fixture
def listed(serve):
    """The entries of /d/, from a server that answers with these `response` elements."""

    def entries(*responses):
        answer = reply(207, f'<multistatus xmlns="DAV:">{"".join(responses)}</multistatus>'.encode())
        url = Url.parse(f"webdav://127.0.0.1:{serve(WebServer(lambda _: answer)).port}/d/")
        with closing(new_driver(url, {})) as driver:
            return dict(driver.entries(url))

    return entries


def described(href, facts="<resourcetype/><getcontentlength>1</getcontentlength>", status=200):
    group = f"<propstat><prop>{facts}</prop><status>HTTP/1.1 {status} So</status></propstat>"
    return f"<response><href>{href}</href>{group}</response>"


def folder(href):
    return described(href, "<resourcetype><collection/></resourcetype>")


@pytest.mark.parametrize(
    "responses",
    [
        [folder("/d"), described("/d/a%20b"), folder("/d/e")],
        [described("/d/a b"), folder("/d/e/")],
        [
            folder("https://inner:8443/d/"),
            described("https://inner:8443/d//a%20b"),
            folder("https://inner:8443/d/e/"),
        ],
        [folder("/behind/proxy/"), described("/behind/proxy/a%20b"), folder("/behind/proxy/e/")],
        [folder("/D/"), described("/D/a%20b"), folder("/D/e/")],
        [folder("./"), described("a%20b"), folder("e/")],
        [folder("/d/"), described("/d/a%20b"), folder("/d/e/"), described("/d/e/deeper")],
        [
            folder("/d/"),
            described("/d/a%20b", status=425),
            described("/d/e", "<iscollection>true</iscollection>"),
        ],
    ],
)
def test_the_ways_to_spell_a_listing(listed, responses):
    found = listed(*responses)
    assert {name: (info.is_folder, info.problem) for name, info in found.items()} == {
        "a b": (False, None),
        "e": (True, None),
    }


@pytest.mark.parametrize(
    "responses",
    [
        [],
        [described("/d")],
        [described("/d/", status=403)],
        [described("/d/a"), "<response><href>/d/</href><status>HTTP/1.1 507 Too many</status></response>"],
        [folder("/d/"), described("/d/a"), "<response><href>/d/b"],
    ],
)
def test_a_listing_that_is_not_whole_is_an_error(listed, responses):
    with pytest.raises((PermanentError, TransientError)):
        listed(*responses)


def test_an_entry_that_cannot_be_described_spoils_only_itself(listed):
    found = listed(folder("/d/"), described("/d/a"), described("/d/b", status=403), described("/other/c"))
    assert {name: bool(info.problem) for name, info in found.items()} == {
        "a": False,
        "b": True,
        "other/c": True,
    }


@pytest.mark.parametrize(
    "date",
    [
        "Fri, 5 Jan 2018 14:14:38 GMT",
        "Fri, 05 Jan 2018 15:14:38 +0100",
        "Fri Jan  5 14:14:38 UTC 2018",
        "2018-01-05T14:14:38Z",
    ],
)
def test_the_ways_to_spell_a_time(listed, date):
    found = listed(folder("/d/"), described("/d/a", f"<getlastmodified>{date}</getlastmodified>"))
    assert found["a"].modified == 1515161678


def test_a_server_that_keeps_escapes_gets_the_right_names_and_loses_no_file(pool, here, with_habit):
    def quirk(request, forward):
        if destination := request.headers["destination"]:
            request.headers.replace_header("destination", destination.replace("%", "%25").replace(" ", "%20"))
        return forward(request)

    store, names = with_habit(quirk), ["J04+47", "a b", "a%20b", "n=1"]
    store.put("a b", b"old")
    for name in reversed(names):
        here.put("a", name.encode())
        copy(pool, here.url("a"), store.url(name))
    assert {name: store.get(name) for name in store.names()} == {name: name.encode() for name in names}


@pytest.mark.parametrize(("ignored", "is_move"), [(["MOVE"], False), (["PUT", "MOVE"], True)])
def test_an_older_file_of_the_same_size_does_not_pass_for_the_copy(pool, here, with_habit, ignored, is_move):
    store = with_habit(lambda request, forward: reply(201) if request.method in ignored else forward(request))
    store.put("a", b"old")
    os.utime(store.folder / "a", (1e9, 1e9))
    here.put("a", b"new")
    with pytest.raises(TransientError, match="reported success"):
        copy(pool, here.url("a"), store.url("a"), is_move=is_move)


def test_a_cut_during_the_trial_of_escapes_leaves_no_file_behind(pool, here, with_habit):
    def quirk(request, forward):
        response = forward(request)
        return b"" if "%2D" in (request.headers["destination"] or "") else response

    store = with_habit(quirk)
    here.put("a", b"x")
    transfer = Transfer(pool, here.url("a"), store.url("a b"))
    with pytest.raises(TransientError):
        transfer.run()
    web._decodes_destination[web.HttpOrigin.of(transfer.destination)] = True  # as by another file meanwhile
    transfer.run()
    assert store.names() == ["a b"]


def test_a_name_that_xrootd_cannot_be_told_is_refused_and_harms_no_other_file(pool, here, storage):
    store = storage.store("xrootd-dav")
    store.put("a", b"precious")
    here.put("a", b"x")
    for ends in ((here.url("a"), store.url("a?b")), (store.url("a?b"), here.url("b"))):
        with pytest.raises(PermanentError, match="Rename the file"):
            copy(pool, *ends)
    assert (store.names(), store.get("a")) == (["a"], b"precious")


def test_a_rename_that_did_not_happen_is_not_hidden_by_an_older_file_of_the_same_size(pool, here, with_habit):
    store = with_habit(
        lambda request, forward: reply(204) if request.headers["overwrite"] == "T" else forward(request)
    )
    store.put("a", b"old")
    here.put("a", b"new")
    with pytest.raises(TransientError, match="has not renamed"):
        copy(pool, here.url("a"), store.url("a"))


@pytest.mark.parametrize("status", [403, 405, 501])
def test_a_server_that_cannot_rename_takes_files_in_place(pool, here, with_habit, status):
    store = with_habit(
        lambda request, forward: reply(status) if request.method == "MOVE" else forward(request)
    )
    here.put("a", b"x")
    transfer = Transfer(pool, here.url("a"), store.url("a"))
    with pytest.raises(PermanentError, match="--inplace"):
        transfer.run()
    transfer.discard()
    copy(pool, here.url("a"), store.url("a"), in_place=True)
    assert (store.names(), store.get("a")) == (["a"], b"x")


def test_a_server_behind_a_proxy_that_does_not_know_its_own_address(pool, here, with_habit):
    def quirk(request, forward):
        if "://" in (destination := request.headers.get("destination", "")):
            return reply(502)
        if destination:
            request.headers.replace_header("destination", store.relay.url + destination)
        return forward(request)

    store = with_habit(quirk)
    here.put("a", b"x")
    copy(pool, here.url("a"), store.url("a b"))
    assert store.names() == ["a b"]


@pytest.mark.parametrize("status", [406, 409, 423])
def test_any_answer_for_a_folder_that_is_there(pool, here, with_habit, status):
    def quirk(request, forward):
        answer = forward(request)
        return reply(status) if request.method == "MKCOL" else answer

    store = with_habit(quirk)
    here.put("a", b"x")
    copy(pool, here.url("a"), store.url("d/a"))
    assert store.names() == ["d/a"]


def test_the_time_is_offered_as_nextcloud_takes_it(pool, here, with_habit):
    store = with_habit(lambda request, forward: forward(request))
    here.put("a", b"x")
    os.utime(here.folder / "a", (1e9, 1e9 + 0.5))
    copy(pool, here.url("a"), store.url("a"))
    assert [one.headers["x-oc-mtime"] for one in store.relay.requests if one.method == "PUT"] == [
        "1000000000"
    ]


@pytest.mark.parametrize("status", [411, 201])
def test_a_server_that_needs_the_size_first(pool, serve, with_habit, status):
    def quirk(request, forward):
        if not request.headers["transfer-encoding"]:
            return forward(request)
        if status == 201:  # it stores an empty file
            store.put(request.target.rpartition("/")[2], b"")
        return reply(status)

    def read_body(file, headers, usual=WebServer.body):
        if headers["transfer-encoding"] and status == 201:
            return b"".join(iter(file.readline, b"0\r\n")) + file.readline()
        return usual(store.relay, file, headers)

    store = with_habit(quirk)
    store.relay.body = read_body
    source = serve(WebServer(lambda _: reply(200, b"data", content_length=None)))
    transfer = Transfer(pool, f"{source.url}/a", store.url("a"))
    if status == 201:
        with pytest.raises(TransientError, match="size first"):
            transfer.run()
    transfer.run()
    assert (store.names(), store.get("a")) == (["a"], b"data")


def test_a_listing_with_a_name_that_xml_cannot_hold_is_not_taken_for_whole(pool, here, with_habit):
    store = with_habit(lambda request, forward: edited(forward(request), b"/b<", b"/\x01<"))
    store.put("a", b"x")
    store.put("b", b"x")
    with pytest.raises(TransientError, match="not valid XML"):
        copy_tree(pool, store.url(), here.url())


def test_a_folder_that_is_not_empty_is_not_deleted_as_if_it_were(storage):
    store = storage.store("apache")
    store.put("d/precious", b"x")
    url = Url.parse(store.url("d"))
    with closing(new_driver(url, storage.site)) as driver, pytest.raises(PermanentError, match="not empty"):
        driver.remove_folder(url)
    assert store.names() == ["d/precious"]


def test_a_download_from_xrootd_keeps_its_time_and_resumes(pool, here, storage):
    store = storage.store("xrootd-dav")
    store.put("a", content(4 * MIB))
    os.utime(store.folder / "a", (1e9, 1e9))
    transfer = Transfer(pool, store.url("a"), here.url("a"))
    transfer.stop_at(3 * MIB)
    assert transfer.run().moved < 3 * MIB
    assert (here.get("a"), stat(pool, Url.parse(here.url("a"))).modified) == (content(4 * MIB), 1e9)


def test_a_file_that_is_too_large_for_one_request_goes_to_nextcloud_in_pieces(pool, here, with_habit):
    pieces = {}

    class Limited(Relay):
        def body(self, file, headers):
            length = int(headers["content-length"] or 0)
            return b"" if length > 10 * MIB else file.read(length)

    def quirk(request, forward):
        if int(request.headers["content-length"] or 0) > 10 * MIB:
            return reply(413)
        if "/dav/uploads/ana/" not in request.target:
            return forward(request)
        if request.method == "MOVE":
            assert request.target.endswith("/.file")
            name = request.headers["destination"].partition(store.folder.name)[2][1:]
            store.put(name, b"".join(pieces[one] for one in sorted(pieces)))
        elif request.method == "PUT":
            pieces[request.target] = request.body
        return reply(201, connection="close")

    store = with_habit(quirk, Limited)
    here.put("a", content(11 * MIB))
    copy(pool, here.url("a"), store.url("dav/files/ana/a"))
    assert (store.names(), store.get("dav/files/ana/a"), len(pieces)) == (
        ["dav/files/ana/a"],
        content(11 * MIB),
        2,
    )


@pytest.mark.parametrize("kind", ["webdav", "s3"])
def test_a_source_that_is_rewritten_during_an_upload_is_not_published(pool, here, storage, kind):
    def rewrite(position, size, moved):
        if position == moved > 0:
            with open(here.folder / "a", "r+b") as file:
                file.write(content(4 * MIB, seed=1))
            os.utime(here.folder / "a", (1e9, 1e9))

    store = storage.store(kind)
    here.put("a", content(4 * MIB))
    with pytest.raises(TransientError, match="changed while"):
        Transfer(pool, here.url("a"), store.url("a")).run(rewrite)
    assert store.get("a") is None


@pytest.mark.parametrize("kind", ["apache", "xrootd-dav"])
@pytest.mark.parametrize("text", [b"<html><input type=password></html>", b"<html><h1>Index of /</h1></html>"])
def test_a_stored_file_may_look_like_any_page(pool, here, storage, kind, text):
    store = storage.store(kind)
    here.put("a", text)
    copy(pool, here.url("a"), store.url("saved.txt"), verify_checksum=True)
    copy(pool, store.url("saved.txt"), here.url("b"))
    assert here.get("b") == text


def test_links_that_apache_leaves_out_of_a_listing_are_found_on_its_page(pool, here, with_habit):
    def without_links(request, forward):
        if request.headers["depth"] != "1":
            return forward(request)
        return edited(forward(request), rb"(?s)<D:response[^>]*>\s*<D:href>[^<]*/link-.*?</D:response>", b"")

    store = with_habit(without_links)
    for name in ("d/a", "d/link-file", "d/.DAV/properties", "d/.davfs.tmp1a2b3c", "e/link-folder/b"):
        store.put(name, b"x")
    copy_tree(pool, store.url("d"), here.url("out"))
    assert here.names() == ["out/a", "out/link-file"]
    with pytest.raises(PermanentError, match="link to a folder"):
        copy_tree(pool, store.url("e"), here.url("out"))


@pytest.mark.parametrize(
    ("status", "links", "failure"),
    [(403, "", PermanentError), (500, "", TransientError), (200, "/d/a", TransientError), (200, "/", None)],
)
def test_an_empty_listing_of_dcache_needs_the_word_of_its_page(serve, status, links, failure):
    def answer(request):
        if request.method == "GET":
            page = f'<html><a href="{links}">a</a></html>'.encode()
            return reply(status, page, content_type="text/html", server="dCache/10.2")
        itself = folder("/d/") if request.target == "/d/" else described(request.target)
        return reply(207, f'<multistatus xmlns="DAV:">{itself}</multistatus>'.encode(), server="dCache/10.2")

    url = Url.parse(f"webdav://127.0.0.1:{serve(WebServer(answer)).port}/d/")
    with closing(new_driver(url, {})) as driver, pytest.raises(failure) if failure else nullcontext():
        assert list(driver.entries(url)) == []


@pytest.mark.parametrize("server", ["Apache", "dCache/10.2", "XrootD/v5"])
def test_what_a_listing_leaves_out_is_kept_fresh_and_fails_the_request(pool, here, serve, server):
    def answer(request):
        if request.method != "PROPFIND" or request.target.endswith("gone"):
            return reply(404, server=server)
        found = folder("/d/") + described("/d/a") if request.target == "/d/" else described(request.target)
        return reply(207, f'<multistatus xmlns="DAV:">{found}</multistatus>'.encode(), server=server)

    source, copies = (
        Url.parse(f"webdav://127.0.0.1:{serve(WebServer(answer)).port}/d/"),
        Url.parse(here.url()),
    )
    for name in ("a", "b", "gone"):
        here.put(name, b"older")
    listing = Listing(pool, source, copies, True, looks_for_hidden=True)
    *files, last = listing
    assert [file.name for file in files] == ["a", "b"] and "incomplete: it lacks b," in str(last.problem)
    assert ("no symbolic links" in listing.note()) == (server == "Apache")
    others = Listing(pool, source, copies, True, Filters(exclude=("b",)), looks_for_hidden=True)
    assert [(file.name, file.problem) for file in others] == [("a", None)]
    assert extras(pool, source, copies, Filters()) == ["gone"]


def test_a_listing_by_one_server_of_an_xrootd_cluster_is_doubted(pool, here, serve):
    listed = f'<multistatus xmlns="DAV:">{folder("/d/")}{described("/d/a")}</multistatus>'.encode()
    port = serve(WebServer(lambda _: reply(207, listed, server="XrootD/v5"))).port
    redirector = serve(
        WebServer(lambda _: reply(307, location=f"http://127.0.0.1:{port}/d/", server="XrootD/v5"))
    )
    for asked, is_doubted in ((port, False), (redirector.port, True)):
        listing = Listing(pool, Url.parse(f"webdav://127.0.0.1:{asked}/d/"), Url.parse(here.url()), True)
        assert ([file.name for file in listing], "use root://" in listing.note()) == (["a"], is_doubted)
