"""Web servers. A folder is read from its index page, and a file is written in WebDAV's way."""

import os
import re
from collections.abc import Iterator
from html import unescape
from urllib.parse import quote, urljoin

from dagman.language.site import Site
from stork.errors import PermanentError, TransientError
from stork.protocols.credentials import login_for, read_token
from stork.protocols.driver import (
    CHUNK,
    FOLDER,
    Chunks,
    Download,
    Info,
    RenamingDriver,
    already_there,
    folder_in_the_way,
    not_a_file,
    seconds_of,
    source_changed,
)
from stork.protocols.http_wire import Body, Connection, Headers, Origin, Response, basic
from stork.protocols.net import Sockets
from stork.protocols.settings import WebSettings
from stork.urls import Url

_UNKNOWN = Info()
_MAX_REDIRECTS = 20
_MAX_CONNECTIONS = 4  # to the hosts that redirects lead to
_LARGEST_INDEX = 64 << 20
_UNSAFE = re.compile(r"[^\w!$&'()*+,;=:@/?%~.-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)
_LINK = re.compile(r"""(?i)<a\s(?:[^<>]{0,1000}?\s)?href\s*=\s*(?:"([^"<]+)"|'([^'<]+)'|([^\s"'<>]+))""")
_PLAIN_NAME = re.compile(r"[\w-][\w.-]*/?")
_RANGE = re.compile(r"bytes +([0-9]{1,19})-[0-9]+/([0-9]{1,19})")


class HttpDriver(RenamingDriver):
    can_resume = False  # an upload, that is

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._settings = WebSettings.of(site)
        self._sockets = Sockets()
        self._connections: dict[Origin, Connection] = {}
        self._logins: dict[Origin, str | None] = {}
        self._home = Origin.of(url)
        # Public servers refuse a token that is not theirs, so over https it waits to be asked for.
        self._wants_token = url.scheme == "webdavs"

    def stat(self, url: Url) -> Info:
        response, found_at = self._follow("HEAD", url)
        if response.status in (400, 403, 405, 501):  # a signed URL is good for one method
            response, found_at = self._follow("GET", url)
        self._check(response)
        return FOLDER if _is_index(response, url, found_at) else _info(response, response.size)

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        response, base = self._follow("GET", as_folder(folder))
        page = self._check(response).read(_LARGEST_INDEX)
        if not response.is_read or not _is_page(response):
            raise PermanentError(
                "the server shows no index of this folder. Name its files, or use webdav://."
            )
        found: dict[str, Info] = {}
        origin, path, is_folder = Origin.of(base), base.path, base.is_folder
        for link in _LINK.finditer(page.decode(errors="surrogateescape")):
            target = link[1] or link[2] or link[3]
            if is_folder and _PLAIN_NAME.fullmatch(target):
                found[target.rstrip("/")] = FOLDER if target[-1] == "/" else _UNKNOWN
                continue
            url = resolve(base, unescape(target))
            if url and not url.query and Origin.of(url) == origin and url.parent.path == path != url.path:
                found[url.name] = FOLDER if url.is_folder else _UNKNOWN
        yield from found.items()

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        headers = {}
        if offset and version:
            headers = {"Range": f"bytes={offset}-", "If-Range": version.partition(" ")[2]}
        response, found_at = self._follow("GET", url, headers)
        if headers and response.status in (206, 416):
            part = _RANGE.fullmatch(response.headers.get("content-range", ""))
            if part and int(part[1]) == offset and (info := _info(response, int(part[2]))).version == version:
                return Download(info, offset, self._chunks(response, found_at))
            return self.read(url)  # the file has changed, and the server has not looked at If-Range
        if self._check(response).status not in (200, 203):
            raise TransientError(f"the server answered {response.status} {response.reason}, and sent no file")
        if _is_index(response, url, found_at):
            raise not_a_file()
        return Download(_info(response, response.size), 0, self._chunks(response, found_at))

    def _chunks(self, response: Response, url: Url) -> Chunks:
        is_checked = (response.size or 0) >= CHUNK and "etag" in response.headers
        return self._checked_chunks(response, url) if is_checked else response.chunks()

    def _checked_chunks(self, response: Response, url: Url) -> Chunks:
        """A file that is rewritten in place comes as old and new bytes, with nothing to show for it."""
        yield from response.chunks()
        now = self._send("HEAD", url, {}, None)
        marks = ("etag", "last-modified")
        if now.status == 200 and all(now.headers.get(one) != response.headers.get(one) for one in marks):
            raise source_changed()

    def write(self, url: Url, chunks: Chunks, offset: int, source: Info) -> None:
        is_small = source.size is not None and source.size <= CHUNK
        body = b"".join(chunks) if is_small else Body(self.then_silence(chunks), source.size)
        if not is_small:
            self.make_folders(url.parent)
        response = self._follow("PUT", url, {}, body)[0]
        if is_small and response.status in (404, 409):
            self.make_folders(url.parent)
            response = self._follow("PUT", url, {}, body)[0]
        self.expect_silence(0)
        self._check_change(response)

    def make_folders(self, folder: Url) -> None:
        if folder.name and self._follow("MKCOL", as_folder(folder))[0].status in (404, 409):
            self.make_folders(folder.parent)
            self.make_folder(folder)

    def make_folder(self, url: Url) -> None:
        self._follow("MKCOL", as_folder(url))  # if it fails, so does the write that follows

    def rename(self, old: Url, new: Url, replace: bool) -> None:
        origin = Origin.of(new)
        target = f"http{'s' * origin.is_secure}://{origin.authority}{_escaped(new.written_path)}"
        response = self._follow("MOVE", old, {"Destination": target, "Overwrite": "F"})[0]
        if response.status in (409, 412):
            self._spare_folder(new)
            if not replace and self.find(new):
                raise already_there()
            response = self._follow("MOVE", old, {"Destination": target, "Overwrite": "T"})[0]
        self._check_change(response)

    def remove(self, url: Url) -> None:
        self._spare_folder(url)
        self._check_change(self._follow("DELETE", url)[0])

    def remove_folder(self, url: Url) -> None:
        self._check_change(self._follow("DELETE", as_folder(url))[0])

    def _spare_folder(self, url: Url) -> None:
        """Told to delete or overwrite what we take for a file, a server would do it to a whole folder."""
        response = self._follow("PROPFIND", url, {"Depth": "0"}, b"")[0]
        if response.status >= 500 and response.status != 501:
            raise response.refusal()
        if response.status == 207 and response.document().find(".//{DAV:}collection") is not None:
            raise folder_in_the_way()

    def interrupt(self) -> None:
        self._sockets.interrupt()

    def close(self) -> None:
        self._sockets.close()

    def _check(self, response: Response) -> Response:
        if response.status >= 300:
            raise response.refusal()
        return response

    def _check_webdav(self, response: Response) -> Response:
        if response.status in (405, 501):
            raise PermanentError(f"{response.refusal().reason}. This needs a server that speaks WebDAV.")
        return self._check(response)

    def _check_change(self, response: Response) -> None:
        if response.status == 207:  # a list of what went wrong
            raise PermanentError("the server refused a part of the change")
        self._check_webdav(response).drain()

    def _follow(
        self, method: str, url: Url, headers: Headers | None = None, body: bytes | Body | None = None
    ) -> tuple[Response, Url]:
        """The answer at the end of any redirects, and where it came from."""
        login = url.login
        cookies: dict[Origin, dict[str, str]] = {}  # archives send a login round several hosts with them
        for _ in range(_MAX_REDIRECTS):
            origin = Origin.of(url)
            jar = {"Cookie": "; ".join(cookies[origin].values())} if cookies.get(origin) else {}
            response = self._send(method, url, {**(headers or {}), **jar}, body)
            if response.status < 300:
                return response, url
            response.drain()
            if isinstance(body, Body) and not response.is_before_body:
                return response, url
            if response.status == 401 and not self._wants_token and "BEARER_TOKEN_FILE" in os.environ:
                self._wants_token = True
                continue
            is_redirect = response.status in (301, 302, 307, 308) or (response.status == 303 and body is None)
            if not is_redirect or "location" not in response.headers:
                return response, url
            cookies.setdefault(origin, {}).update((one.partition("=")[0], one) for one in response.cookies)
            if not (moved := resolve(url, os.fsdecode(response.headers["location"].encode("latin-1")))):
                raise PermanentError("the server redirects to something that is not a web address")
            url = moved._replace(login=login) if Origin.of(moved) == self._home else moved
        raise PermanentError(f"the server redirected more than {_MAX_REDIRECTS} times; is there a loop?")

    def _send(self, method: str, url: Url, headers: Headers, body: bytes | Body | None) -> Response:
        origin = Origin.of(url)
        if not (connection := self._connections.get(origin)):
            if len(self._connections) >= _MAX_CONNECTIONS:
                self._connections.popitem()[1].close()
            connection = Connection(origin, self, self._sockets, self._settings.ca_file)
            self._connections[origin] = connection
        if authorization := self._authorization(url, origin):
            headers["Authorization"] = authorization
        return connection.request(method, _escaped(url.written_path + url.query), headers, body)

    def _authorization(self, url: Url, origin: Origin) -> str | None:
        """Each host gets only what is meant for it, wherever a redirect leads."""
        is_home = origin == self._home
        files = self._settings.token_files
        token_file = files and (files.get(url.host_key) or (origin.is_secure and files.get(origin.host)))
        if token_file and not url.login:
            return f"Bearer {read_token(token_file)}"
        if origin not in self._logins:
            is_downgrade = self._home.is_secure and not origin.is_secure
            login = None if is_downgrade else login_for(url, any_host=False)
            self._logins[origin] = basic(*login) if login else None
        if not self._logins[origin] and self._wants_token and is_home and origin.is_secure:
            token_file = os.environ.get("BEARER_TOKEN_FILE")
            return f"Bearer {read_token(token_file)}" if token_file else None
        return self._logins[origin]


def as_folder(url: Url) -> Url:
    return url.with_path(url.written_path.removesuffix("/") + "/")


def resolve(base: Url, link: str) -> Url | None:
    """Where a link on the page `base` leads, if that is on the web."""
    # Nearly every link in a listing, for a tenth of the cost.
    if base.is_folder and _PLAIN_NAME.fullmatch(name := link.removeprefix(base.written_path)):
        return Url(base.scheme, base.written_path + name, base.host, base.port)
    origin = Origin.of(base)
    try:
        joined = urljoin(f"http{'s' * origin.is_secure}://{origin.authority}{base.written_path}", link)
        return Url.parse(joined) if joined.lower().startswith(("http://", "https://")) else None
    except (ValueError, PermanentError):
        return None


def _escaped(text: str) -> str:
    """Escapes that are there stay exactly as they are, or a signed URL would break."""
    return _UNSAFE.sub(lambda found: quote(found[0], safe="", errors="surrogateescape"), text)


def _is_index(response: Response, asked: Url, found_at: Url) -> bool:
    """Servers redirect to a folder's name with its slash, but some do that with every name."""
    return found_at.is_folder and found_at.name == asked.name and _is_page(response)


def _is_page(response: Response) -> bool:
    return "html" in response.headers.get("content-type", "")


def _info(response: Response, size: int | None) -> Info:
    etag, modified = response.headers.get("etag", ""), response.headers.get("last-modified", "")
    validator = modified if not etag or etag.startswith("W/") else etag
    version = f"{size} {validator}" if validator and size is not None else None
    return Info(size, seconds_of(modified), version, open_ended=response.open_ended)
