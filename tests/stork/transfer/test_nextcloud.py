"""An imitation of Nextcloud, which answers as its source and that of sabre/dav say."""

import os
import unicodedata
from contextlib import closing
from email.utils import formatdate
from urllib.parse import quote, unquote_to_bytes, urlsplit

import pytest

from dagman.common.transfer_errors import NoSpace, PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.web import driver as web
from stork.transfer.deleting import extras
from stork.transfer.patterns import Filters
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply

HOME, UPLOADS, SHARE = "/remote.php/dav/files/ana", "/remote.php/dav/uploads/ana", "/public.php/dav/files/T"
SHORT = "Sabre\\DAV\\Exception\\BadRequest", "Expected filesize of 3 bytes but read 0 bytes."


def answer(status, body=b"", **headers):
    return reply(status, body, connection="close", **headers)


def refusal(status, kind="Sabre\\DAV\\Exception", message="No", more=""):
    fields = f"<s:exception>{kind}</s:exception><s:message>{message}</s:message>{more}"
    body = f'<d:error xmlns:d="DAV:" xmlns:s="http://sabredav.org/ns">{fields}</d:error>'
    return answer(status, body.encode(), content_type="application/xml; charset=utf-8")


def path_of(target):
    raw = unquote_to_bytes(urlsplit(target).path).rstrip(b"/")
    try:
        return unicodedata.normalize("NFC", raw.decode())
    except UnicodeError:
        return raw.decode("latin-1")


class Nextcloud(WebServer):
    """`files` has None for a folder, and `shares` the facts of those that are shared.
    What `fault(request)` returns, if anything, is the answer."""

    def __init__(self):
        self.files, self.fault = dict.fromkeys([HOME, UPLOADS, SHARE]), lambda _: None
        self.shares = {}
        super().__init__(lambda request: self.fault(request) or self._answer(request))
        self.home = f"webdav://127.0.0.1:{self.port}{HOME}"

    def held(self):
        return {
            path[len(HOME) + 1 :]: data for path, data in self.files.items() if path.startswith(f"{HOME}/")
        }

    def body(self, file, headers):
        return file.read(int(headers["content-length"] or 0))

    def _answer(self, request):
        path, method, headers = path_of(request.target), request.method, request.headers
        new = path_of(headers["destination"] or request.target)
        if path.startswith(SHARE) and method != "GET" and headers["x-requested-with"] != "XMLHttpRequest":
            return refusal(401)
        if new.endswith(".part"):
            return refusal(
                400, "OCA\\DAV\\Connector\\Sabre\\Exception\\InvalidPath", "&quot;.part&quot; is forbidden."
            )
        if method in ("PUT", "MKCOL"):
            if path.rpartition("/")[0] not in self.files:
                return refusal(409)
            if method == "MKCOL" and path in self.files:
                return refusal(405)
            self.files[path] = request.body if method == "PUT" else None
            return refusal(500) if int(headers["x-oc-mtime"] or 1e9) <= 86400 else answer(201)
        if path.endswith("/.file"):
            self.files[new] = b"".join(self.files[one] for one in self._children(path.removesuffix("/.file")))
            return answer(201)
        if path not in self.files:
            return refusal(404)
        if method == "PROPFIND":
            paths = [path, *(self._children(path) if headers["depth"] == "1" else ())]
            return answer(
                207, f'<multistatus xmlns="DAV:">{"".join(map(self._facts, paths))}</multistatus>'.encode()
            )
        if method in ("GET", "HEAD"):
            if self.files[path] is None:
                return answer(
                    200, b"This is the WebDAV interface. It can only be...", content_type="text/html"
                )
            return answer(200, self.files[path], last_modified=formatdate(1e9, usegmt=True))
        if method == "MOVE" and new in self.files and headers["overwrite"] == "F":
            return refusal(412)
        self.shares.pop(new, None)
        self.files = {one: data for one, data in self.files.items() if not f"{one}/".startswith(f"{new}/")}
        if method == "MOVE":
            self.files[new] = self.files.pop(path)
        return answer(204)

    def _children(self, folder):
        return sorted(one for one in self.files if one.rpartition("/")[0] == folder)

    def _facts(self, path):
        data = self.files[path]
        facts = "<resourcetype><collection/></resourcetype>"
        facts = facts if data is None else f"<getcontentlength>{len(data)}</getcontentlength>"
        facts += self.shares.get(path, "<share-types/><is-mount-root>false</is-mount-root>")
        return f"<response><href>{quote(path)}</href><propstat><prop>{facts}</prop></propstat></response>"


@pytest.fixture
def cloud(serve, tmp_path, monkeypatch):
    """`a` is a local file."""
    monkeypatch.setattr(web, "_decodes_destination", {})  # a port may have been another test's
    monkeypatch.setattr(web, "_limits_requests", set())
    (tmp_path / "a").write_bytes(b"new")
    return serve(Nextcloud())


@pytest.mark.parametrize("seconds", [0, 1, 86400])
def test_a_file_that_is_dated_at_the_start_of_1970_arrives(bare_pool, cloud, tmp_path, seconds):
    os.utime(tmp_path / "a", (seconds, seconds))
    copy(bare_pool, tmp_path / "a", f"{cloud.home}/a")
    assert cloud.held() == {"a": b"new"}


@pytest.mark.parametrize("scheme", ["http", "webdav"])
def test_the_answer_for_a_folder_is_not_saved_as_a_file(bare_pool, cloud, target, scheme):
    cloud.files[f"{HOME}/d"] = None
    with pytest.raises(PermanentError, match="is a folder"):
        copy(bare_pool, f"{scheme}://127.0.0.1:{cloud.port}{HOME}/d", target)
    assert not target.exists()


@pytest.mark.parametrize("status", [423, 429, 503])
def test_a_folder_that_cannot_be_looked_at_just_now_is_not_overwritten(bare_pool, cloud, tmp_path, status):
    cloud.files |= {f"{HOME}/d": None, f"{HOME}/d/precious": b"x"}
    cloud.fault = lambda request: request.method == "PROPFIND" and not request.body and refusal(status)
    with pytest.raises(TransientError, match=str(status)):
        copy(bare_pool, tmp_path / "a", f"{cloud.home}/d")
    assert cloud.held()["d/precious"] == b"x"


@pytest.mark.parametrize(
    ("status", "failure"), [(423, TransientError), (503, TransientError), (507, NoSpace)]
)
def test_a_folder_that_cannot_be_made_just_now_is_waited_for(bare_pool, cloud, tmp_path, status, failure):
    cloud.fault = lambda request: request.method == "MKCOL" and refusal(status, message="Its own words")
    transfer = Transfer(bare_pool, tmp_path / "a", f"{cloud.home}/d/e/a")
    with pytest.raises(failure, match="Its own words"):
        transfer.run()
    cloud.fault = lambda _: None
    transfer.run()
    assert cloud.held()["d/e/a"] == b"new"


@pytest.mark.parametrize("name", ["a.part", "d.part/a"])
def test_a_forbidden_name_fails_with_the_servers_reason(bare_pool, cloud, tmp_path, name):
    transfer = Transfer(bare_pool, tmp_path / "a", f"{cloud.home}/{name}")
    with pytest.raises(PermanentError, match=r'refuses the name: "\.part" is forbidden\. Choose another'):
        transfer.run()
    transfer.discard()
    assert cloud.held() == {}


def test_an_empty_folder_with_a_forbidden_name_is_not_passed_over(cloud):
    url = Url.parse(f"{cloud.home}/d.part/")
    with closing(new_driver(url, {})) as driver, pytest.raises(PermanentError, match="refuses the name"):
        driver.make_folders(url)


@pytest.mark.parametrize(
    ("method", "refused"),
    [("PUT", refusal(400, *SHORT)), ("MOVE", refusal(403, more='<o:retry xmlns:o="o:">true</o:retry>'))],
    ids=["short", "retry"],
)
def test_a_status_that_looks_lasting_may_pass_by_its_reason(bare_pool, cloud, tmp_path, method, refused):
    cloud.fault = lambda request: request.method == method and refused
    with pytest.raises(TransientError):
        copy(bare_pool, tmp_path / "a", f"{cloud.home}/a")


def test_a_large_file_that_arrives_short_goes_again_in_pieces(bare_pool, cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "_PIECE", MIB)
    monkeypatch.setattr("stork.protocols.web.http_client._CONTINUE_MS", 1)
    cloud.fault = lambda request: len(request.body) > MIB and refusal(400, *SHORT)
    (tmp_path / "a").write_bytes(content(2 * MIB))
    transfer = Transfer(bare_pool, tmp_path / "a", f"{cloud.home}/a")
    with pytest.raises(TransientError, match="in one piece"):
        transfer.run()
    transfer.run()
    assert cloud.held() == {"a": content(2 * MIB)}


def test_a_public_share_is_listed_where_sharing_between_servers_is_off(bare_pool, cloud, target):
    cloud.files[f"{SHARE}/a"] = b"x"
    copy_tree(bare_pool, f"webdav://127.0.0.1:{cloud.port}{SHARE}/", target.parent)
    assert target.read_bytes() == b"x"


@pytest.mark.parametrize("ending", ["", "/a"])
def test_two_encodings_of_one_name_do_not_become_one_file(bare_pool, cloud, tmp_path, ending):
    for name in ("e\u0301", "\u00e9", "X", "x"):
        (path := tmp_path / "in" / f"{name}{ending}").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    with pytest.raises(PermanentError, match="ignores how accents are encoded"):
        copy_tree(bare_pool, tmp_path / "in", cloud.home)
    assert {name for name, data in cloud.held().items() if data} == {name + ending for name in "Xx\u00e9"}
    copy_tree(bare_pool, tmp_path / "in", tmp_path / "out")
    assert len(os.listdir(tmp_path / "out")) == 4


def test_a_sync_keeps_the_copy_of_a_name_in_latin_1(bare_pool, cloud, tmp_path):
    (tmp_path / "a").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    copy_tree(bare_pool, tmp_path, cloud.home)
    assert cloud.held()["caf\u00e9"] == b"new"
    assert extras(bare_pool, Url.parse(f"{tmp_path}/"), Url.parse(f"{cloud.home}/"), Filters()) == []


@pytest.mark.parametrize(
    "facts",
    ["", "<share-types><share-type>3</share-type></share-types>", "<is-mount-root>true</is-mount-root>"],
    ids=["private", "by us", "with us"],
)
def test_a_file_that_is_replaced_keeps_its_shares(bare_pool, cloud, tmp_path, facts):
    cloud.files[f"{HOME}/a"], cloud.shares[f"{HOME}/a"] = b"old", facts
    copy(bare_pool, tmp_path / "a", f"{cloud.home}/a", verify_checksum=True)
    assert (cloud.held(), cloud.shares.get(f"{HOME}/a", "")) == ({"a": b"new"}, facts)
    assert sum(request.method == "PUT" for request in cloud.requests) == 1 + bool(facts)
