"""Telling data, a folder's index and a login page apart. Web servers answer 200 for all three."""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from html import unescape
from typing import NamedTuple
from urllib.parse import quote

from dagman.common.transfer_errors import PermanentError
from stork.protocols.web.http_client import Response
from stork.protocols.web.session import as_folder, resolve
from stork.urls import Url

_LOOKED_AT = 256 << 10  # of a page that may be data
_PAGE_NAME = re.compile(r"(?i)\.(?:[sx]?html?|php[0-9]?|aspx?|jsp|cgi|cfm)\Z")
_FILE_NAME = re.compile(r".\.[0-9]*[A-Za-z][A-Za-z0-9_]*\Z")  # not `run.7` or `v1.2`
_MARKUP = re.compile(
    r"(?is)[\s\ufeff]*(?:<[?!](?!doctype)[^>]{0,2000}>\s*)*"
    r"<(?:!doctype html|html|head|body|title|meta|script|form|div|h[1-3]|p|a|pre|center|table|ul"
    r"|link|style|span|main|section|iframe|img|b|br|font|noscript)\b"
)
_PAGE_START = re.compile(r"(?i)<(?:!doctype html|html)\b")  # as after a script's warning
_LOGIN_WORDS = (
    r"log[ _-]?[io]n|sign[ _-]?[io]n|authori[sz]e|authenticate|oauth2?|saml2?|sso|idp|(?:access[ _-]?)denied"
)
_LOGIN_ADDRESS = re.compile(
    rf"(?i)(?:(?:^|[/.=])(?:{_LOGIN_WORDS})|^/(?:error|unauthori[sz]ed|forbidden))"
    r"(?:\.(?:html?|php|aspx?|jsp|cgi))?(?:[/?&;]|$)"
)
_LOGIN_FORM = re.compile(
    r"""(?i)<input\s[^<>]{0,1000}?(?:type\s*=\s*["']?password|name\s*=\s*["']?SAMLRequest)"""
    rf"|<(?:title|h1|form)\b[^<>]{{0,1000}}>\s*(?:please )?(?:{_LOGIN_WORDS})\b"
)
_SENDS_TO_LOGIN = re.compile(
    rf"""(?i)(?:;\s*url\s*=|location(?:\.\w+)?\s*[=(])\s*["']?[^"'<>\s]{{0,500}}\b(?:{_LOGIN_WORDS})\b"""
)
_SHORT_PAGE = 4096  # in a longer one, that may be what a button does
_BOT_CHECK = re.compile(r"(?i)<title\b[^<>]{0,200}>\s*(?:just a moment|making sure you.{1,6}re not a bot)")
_LOGIN_SENTENCE = re.compile(rf"(?i)[\w .,!]{{0,80}}\b(?:{_LOGIN_WORDS})\b[\w\s.,!]{{0,200}}")
_INDEX_TITLE = re.compile(r"(?i)<(?:title|h[12])\b[^<>]{0,200}>\s*(?:index of|directory listing|listing of)")
_NEXTCLOUD_FOLDER = "This is the WebDAV interface."  # how its answer to a GET for any folder begins
_TITLE = re.compile(r"(?i)<(?:title|h[12])\b[^<>]{0,200}>([^<]{1,4096})")
_VALUE = r"""\s*=\s*(?:"([^"<]+)"|'([^'<]+)'|([^\s"'<>]+))"""
_LINK = re.compile(rf"(?i)<a\s(?:[^<>]{{0,1000}}?\s)?href{_VALUE}[^<>]{{0,1000}}(?:>([^<]{{0,40}}))?")
_BASE = re.compile(rf"(?i)<base\s(?:[^<>]{{0,1000}}?\s)?href{_VALUE}")
_NEXT = re.compile(r"""(?i)\srel\s*=\s*["']?next|>\s*(?:next\b|more\b|&gt;|&raquo;|\u00bb|\u203a)""")
_END = re.compile(r"(?i)</(?:html|body)\s*>")
_PACKED = re.compile(r"""(?i)(?:\.(?:t?gz|bgz|svgz|z)|[/-]gzip)["']?(?:;|\Z)""")
_PLAIN_NAME = re.compile(r"[\w-][\w.-]*/?")


class Page:
    """The text of a web page, and where it came from."""

    def __init__(self, content: bytes, url: Url, has_raw_links: bool = False) -> None:
        self.text = content.decode(errors="surrogateescape")
        self.url = url
        self._has_raw_links = has_raw_links

    @property
    def is_markup(self) -> bool:
        return bool(_MARKUP.match(self.text) or _PAGE_START.search(self.text, 0, 200))

    @property
    def has_login_form(self) -> bool:
        text = self.text
        sends_on = len(text) < _SHORT_PAGE and _SENDS_TO_LOGIN.search(text)
        return bool(sends_on or _LOGIN_FORM.search(text) or _BOT_CHECK.search(text, 0, _LOOKED_AT))

    @property
    def has_index_title(self) -> bool:
        return _INDEX_TITLE.search(self.text, 0, _LOOKED_AT) is not None

    @property
    def is_titled_by_path(self) -> bool:
        path = self.url.path.rstrip("/")
        titles = map(unescape, _TITLE.findall(self.text, 0, _LOOKED_AT))
        return bool(path) and any(title.strip().rstrip("/").endswith(path) for title in titles)

    @property
    def has_end(self) -> bool:
        return _END.search(self.text[-4096:]) is not None

    def index(self) -> "IndexPage":
        """Its links, read as the listing of the folder at its own address."""
        folder = as_folder(self.url)
        named = _BASE.search(self.text, 0, _LOOKED_AT)
        base = (named and resolve(self.url, unescape(named[1] or named[2] or named[3]))) or self.url
        is_relative = base.written_path == folder.written_path
        path = folder.path
        names: dict[str, bool] = {}
        kept_elsewhere: dict[str, bool] = {}
        next_page, has_parent = None, False
        for link in self._links():
            target = link[1] or link[2] or link[3]
            if is_relative and _PLAIN_NAME.fullmatch(target):  # nearly every link, for a tenth of the cost
                name = target.rstrip("/")
                names[name] = names.get(name) or name != target
                continue
            target = unescape(target)
            url = resolve(base, quote(target, errors="surrogateescape") if self._has_raw_links else target)
            if url and _is_link_to_file(url, link[4] or "") and not path.startswith(f"{url.path}/"):
                kept_elsewhere[url.name] = False
            if not url or url.host.lower() != folder.host.lower():
                continue
            if as_folder(url).path == path:
                next_page = url if url.query and _NEXT.search(link[0]) else next_page
            elif url.parent.path == path:
                name = url.path[len(path) :].removesuffix("/")
                names[name] = names.get(name) or url.written_path.endswith("/")
            elif as_folder(url).path == folder.parent.path != "/" or target in ("..", "../"):
                has_parent = True
        if all(names.values()):  # it is not empty of files, if they are served from another address
            names = kept_elsewhere | names
        return IndexPage(names, next_page, has_parent)

    def _links(self) -> Iterator[re.Match[str]]:
        first, *others = self.text.split("<!--")
        return _LINK.finditer(first + "".join(part.partition("-->")[2] for part in others))


class IndexPage(NamedTuple):
    names: dict[str, bool]  # for each, whether its link ends in a slash
    next_page: Url | None
    has_parent: bool  # a link to the folder above


def is_page(response: Response) -> bool:
    return "html" in response.headers.get("content-type", "").partition(";")[0].lower()


def is_packed_on_the_way(response: Response, url: Url) -> bool:
    """Some servers compress although we ask them not to. Others say the same of a stored `.gz` file."""
    headers = response.headers
    if headers.get("content-encoding", "").lower() not in ("gzip", "x-gzip", "deflate", "br", "zstd"):
        return False
    names = (url.name, headers.get("content-type", ""), headers.get("content-disposition", ""))
    return not any(map(_PACKED.search, names)) and not url.name.endswith((".br", ".zst"))


def may_be_page(response: Response) -> bool:
    """Whether only its content can tell. XRootD, for one, gives its pages no type."""
    headers = response.headers
    if "attachment" in headers.get("content-disposition", "").lower():
        return False
    return is_page(response) or not ("content-type" in headers or _is_stored(response))


def is_folder_page(response: Response, asked: Url, found_at: Url) -> bool:
    """Of the answer to a GET for a file. Raises PermanentError for a page that stands in the file's place."""
    if not may_be_page(response):
        _refuse_login_sent_as_data(response, asked, found_at)
        return False
    content = response.peek(_LOOKED_AT)
    if is_packed_on_the_way(response, asked):
        with suppress(zlib.error):
            content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content, _LOOKED_AT)
    page = Page(content, found_at)
    if page.text.startswith(_NEXTCLOUD_FOLDER) and not _is_stored(response):
        return True
    is_moved = _stem(found_at) != _stem(asked)
    if not page.is_markup:  # scripts call their data HTML unless they are told not to
        if is_moved and _LOGIN_SENTENCE.fullmatch(page.text):
            raise login_page(asked, found_at)
        return False
    is_page_name = _PAGE_NAME.search(asked.name) is not None
    if page.has_login_form and (is_moved or not _is_stored(response)):
        raise login_page(asked, found_at)
    if is_page_name and (not is_moved or "htm" in asked.name.rpartition(".")[2].lower()):
        return False
    if not is_moved and not asked.query and _is_index(page, response):
        return True
    # A WebDAV server sends what was stored, under whichever type the uploader named.
    is_own_file = asked.scheme.startswith("webdav") and _is_stored(response)
    if is_moved or (is_page(response) and _FILE_NAME.search(asked.name) and not is_own_file):
        raise PermanentError(
            f"the server sent a web page in place of the file{_from(asked, found_at)}. See in a browser whether "
            f'it asks for a login or a consent. If the page is what you want, set html_hosts = ["{asked.host}"] '
            "under [http] in dagman.toml."
        )
    return False


def _refuse_login_sent_as_data(response: Response, asked: Url, found_at: Url) -> None:
    """nginx, for one, calls a page `application/octet-stream` if its own name has no ending."""
    headers = response.headers
    is_source_text = headers.get("content-type", "").startswith("text/") and _stem(found_at) == _stem(asked)
    is_meant = _PAGE_NAME.search(asked.name) or "attachment" in headers.get("content-disposition", "").lower()
    if is_source_text or is_meant or (asked.scheme.startswith("webdav") and _is_stored(response)):
        return
    is_whole_page = _PAGE_START.search(response.peek(200).decode("latin-1"), 0, 200)
    if is_whole_page and Page(response.peek(_LOOKED_AT), found_at).has_login_form:
        raise login_page(asked, found_at)


def check_destination(asked: Url, found_at: Url) -> None:
    """Raise PermanentError if redirects have ended at the address of a login."""
    if found_at is not asked and _stem(found_at) != _stem(asked):
        query = found_at.query if "error=" in found_at.query else ""
        if _LOGIN_ADDRESS.search(f"/{found_at.name}{query}"):
            raise login_page(asked, found_at)


def check_index(asked: Url, page: Page, index: IndexPage) -> None:
    """Raise PermanentError unless the page is the folder's index. An empty one must say that it is."""
    if page.has_index_title:
        return
    is_moved = page.url.name.lower() != asked.name.lower()
    if page.has_login_form and (is_moved or not index.has_parent):
        raise login_page(asked, page.url)
    if not page.is_titled_by_path and (not index.names or (is_moved and not index.has_parent)):
        raise no_index()


def no_index() -> PermanentError:
    return PermanentError(
        "the server shows no index of this folder. See in a browser whether it asks for a login. "
        "If not, name the files, or use webdav://."
    )


def login_page(asked: Url, found_at: Url) -> PermanentError:
    return PermanentError(
        f"the server sent a login page{_from(asked, found_at)}. Put a password for {found_at.host} in ~/.netrc, "
        "or a token under [http] in dagman.toml."
    )


def _is_link_to_file(url: Url, text: str) -> bool:
    return not url.is_folder and unescape(text).strip() == url.name and bool(_FILE_NAME.search(url.name))


def _is_index(page: Page, response: Response) -> bool:
    if page.url.written_path.endswith("/") or (page.has_index_title and not _is_stored(response)):
        return True
    return not _is_stored(response) and bool(page.index().names)


def _is_stored(response: Response) -> bool:
    """A page that is made for each request has no time."""
    return "last-modified" in response.headers


def _stem(url: Url) -> str:
    return _PAGE_NAME.sub("", url.name).lower()


def _from(asked: Url, found_at: Url) -> str:
    return "" if found_at is asked else f", from {found_at}"
