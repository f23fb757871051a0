"""WebDAV: a web server that can also describe its files and folders."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols.chunks import CHUNK, Chunks
from stork.protocols.driver import Download, Info
from stork.protocols.errors import SourceChanged, not_a_file
from stork.protocols.web.driver import HttpDriver
from stork.protocols.web.http_client import Response
from stork.protocols.web.pages import Page, is_page, login_page
from stork.protocols.web.session import as_folder
from stork.protocols.web.webdav_listing import WebDavEntry, described_in, entries_in
from stork.urls import Url

_FACTS = "<resourcetype/><getcontentlength/><getlastmodified/>"
_SPACE = "<quota-available-bytes/>"
_APACHES_OWN = re.compile(r"\.DAV$|\.davfs\.")  # its folder of properties, and uploads under way


class WebDavDriver(HttpDriver):
    _tells_no_version = False  # in its answers to GET, as XRootD
    _version: str | None = None  # of the file being read, by PROPFIND
    _described_size: int | None = None  # likewise

    def stat(self, url: Url) -> Info:
        return self._describe_one(url, _FACTS).info

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        listed = self._listing(folder)
        if self._server.startswith("dcache") and not listed:
            self._confirm_empty(folder)
        elif self._server.startswith("apache"):
            listed |= self._unlisted_links(folder, listed)
        return iter(listed.items())

    def _listing(self, folder: Url) -> dict[str, Info]:
        response, found_at = self._describe(as_folder(folder), _FACTS, depth=1)
        self._doubt_if_redirected(folder, found_at)
        return dict(entries_in(response, found_at.path, has_raw_links=self._is_xrootd))

    def _confirm_empty(self, folder: Url) -> None:
        """dCache lists as empty a folder that it may not or cannot list. Only for the folder's page does it say why."""
        if self._found_among(folder, self._index_page(as_folder(folder)).index().names):
            raise TransientError("the server listed this folder as empty, though it has entries")

    def _unlisted_links(self, folder: Url, listed: dict[str, Info]) -> dict[str, Info]:
        """Apache leaves links out of a listing. Its index page, where it has one, shows those that it follows."""
        page = None
        with suppress(PermanentError):
            page = self._index_page(as_folder(folder))
        if not (page and page.has_index_title):
            self._doubt = "Apache lists no symbolic links here: if the source has any, name them"
            return {}
        shown = page.index().names
        if not (names := [name for name in shown if name not in listed and not _APACHES_OWN.match(name)]):
            return {}
        found = self._found_among(folder, names)
        listed_now = self._listing(folder)  # which has those that are no links, and were only just made
        return {name: info._replace(is_link=True) for name, info in found.items() if name not in listed_now}

    def _found_among(self, folder: Url, names: Iterable[str]) -> dict[str, Info]:
        return {name: info for name in names if (info := self._find_quietly(folder.below(name)))}

    def free_space(self, folder: Url) -> int | None:
        return self._describe_one(as_folder(self.missing_folders(folder)[0]), _SPACE).free_space

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        self._tells_no_version |= _is_described(version)
        self._described_size = self._version = None
        refusal = None
        if not self._tells_no_version:
            try:
                download = super().read(url, offset, version)
                if download.info.modified is not None or download.info.version:
                    return download
                self._tells_no_version = True
            except NotFound:
                if (found := self._find_quietly(url)) and found.is_folder:  # Apache's word for a folder
                    raise not_a_file() from None
                raise
            except (
                PermanentError
            ) as error:  # many refuse to GET a folder, and a file may look like a login page
                refusal = error
        before = self._find_quietly(url) if refusal else self.stat(url)
        if before is None:
            raise refusal or NotFound
        if before.is_folder:
            raise not_a_file()
        self._described_size = before.size
        self._version = _version_of(before) if self._tells_no_version else None
        download = super().read(url, offset if version == self._version else 0, version)
        info = download.info._replace(modified=download.info.modified or before.modified)
        return Download(info, download.offset, download.chunks)

    def can_wait_for(self, url: Url) -> bool:
        """XRootD tells no time of day, so only a wait shows that a file is old."""
        return self.server_time is None and not url.query

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        if _is_described(version):
            self._tells_no_version, self._version = True, version
        return super().read_range(url, start, end, version)

    def _is_folder(self, response: Response, asked: Url, found_at: Url) -> bool:
        is_described_file = response.size is not None and response.size == self._described_size
        return not is_described_file and super()._is_folder(response, asked, found_at)

    def _download_info(self, response: Response, size: int | None, url: Url) -> Info:
        info = super()._download_info(response, size, url)
        if info.version or not self._version or not self._version.startswith(f"{size} "):
            return info
        return info._replace(version=self._version, has_ranges=self._is_xrootd)

    def _chunks(self, response: Response, url: Url, found_at: Url) -> Chunks:
        yield from super()._chunks(response, url, found_at)
        if self._version and _version_of(self.stat(url)) != self._version:
            raise SourceChanged()

    def _find_quietly(self, url: Url) -> Info | None:
        with suppress(PermanentError):
            return self.stat(url)
        return None

    def _describe_one(self, url: Url, properties: str) -> WebDavEntry:
        described = list(described_in(self._describe(url, properties, depth=0)[0]))
        if not described:
            raise TransientError("the server's description of this name is blank")
        if described[0].status == 404 and properties == _FACTS:
            raise NotFound
        return described[0]

    def _describe(self, url: Url, properties: str, depth: int) -> tuple[Response, Url]:
        body = f'<?xml version="1.0"?><propfind xmlns="DAV:"><prop>{properties}</prop></propfind>'
        headers = {"Depth": str(depth), "Content-Type": "application/xml"}
        response, found_at = self._follow("PROPFIND", url, headers, body.encode())
        if self._check_webdav(response, found_at).status == 207:
            return response, found_at
        if is_page(response) and (found_at is not url or Page(response.read(CHUNK), url).has_login_form):
            raise login_page(url, found_at)
        raise TransientError(f"the server answered {response.status} {response.reason}, which is not WebDAV")


def _version_of(info: Info) -> str | None:
    """The @ marks it as no validator of HTTP's."""
    return None if info.size is None or info.modified is None else f"{info.size} @{info.modified}"


def _is_described(version: str | None) -> bool:
    return (version or "").partition(" ")[2].startswith("@")
