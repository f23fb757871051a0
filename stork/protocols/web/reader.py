"""Reading from web servers, where a folder is its index page. `driver.py` adds writing."""

import re
import zlib
from base64 import b64decode
from collections.abc import Iterator

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import NotFound, PermanentError, TransferError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, Cutter
from stork.protocols.driver import FOLDER, Download, Info, ProtocolDriver, seconds_of
from stork.protocols.errors import RangesRefused, SourceChanged, not_a_file
from stork.protocols.web.http_client import Body, Headers, HttpOrigin, Response
from stork.protocols.web.pages import (
    Page,
    check_destination,
    check_index,
    is_folder_page,
    is_packed_on_the_way,
    is_page,
    may_be_page,
    no_index,
)
from stork.protocols.web.session import WebSession, as_folder
from stork.urls import Url

_UNKNOWN = Info()
_LARGEST_INDEX = 64 << 20
_MAX_INDEX_PAGES = 10_000
_MD5 = re.compile(r"[A-Za-z0-9+/]{22}==")
_SLASHES_FOLDERS = ("apache", "lighttpd", "nginx", "openresty", "simplehttp")
_ONE_OF_CLUSTER = (
    "one server of an XRootD cluster gave the listing, and the others may have more files: use root://"
)


class WebReader(ProtocolDriver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._session = WebSession(self, url, site)
        self._doubt = ""  # of the last listing
        self._takes_pages = bool({url.host.lower(), url.host_key} & set(self._session.settings.html_hosts))

    def stat(self, url: Url) -> Info:
        response, found_at = self._follow("HEAD", url)
        told_size = response.size if response.status < 300 else None
        # A signed URL is good for one method.
        if response.status in (400, 403, 405, 501) or (response.status < 300 and may_be_page(response)):
            response, found_at = self._follow("GET", url)
        self._check(response, found_at)
        if self._is_folder(response, url, found_at):
            return FOLDER
        info = _info(response, response.size if told_size is None else told_size)
        response.drain()
        return info._replace(size=None, version=None) if is_packed_on_the_way(response, url) else info

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        names: dict[str, bool] = {}
        seen: set[Url] = set()
        page = self._first_index_page(folder)
        is_titled = page.has_index_title
        while True:
            index = page.index()
            if not names:
                check_index(folder, page, index)
            names |= index.names
            if not index.next_page or index.next_page in seen:
                break
            if len(seen) >= _MAX_INDEX_PAGES:
                raise PermanentError(f"the folder's index has more than {_MAX_INDEX_PAGES} pages")
            seen.add(index.next_page)
            page = self._index_page(index.next_page, is_later=True)
        # Elsewhere, the link to a folder may look like the link to a file.
        marks_folders = any(names.values()) or (is_titled and self._server.startswith(_SLASHES_FOLDERS))
        for name, has_slash in names.items():
            if has_slash or marks_folders or name in ("", ".", "..") or "/" in name:
                yield name, FOLDER if has_slash else _UNKNOWN
            else:
                yield name, self._look_at(folder.below(name))

    def hides_dot_files(self) -> bool:
        return self._server.startswith(("nginx", "openresty"))

    def may_list_short(self) -> bool:
        """dCache ends a listing where its own database fails it. An XRootD redirector lists one disk of many."""
        return bool(self._doubt) or self._is_xrootd or self._server.startswith("dcache")

    def doubt_of_listing(self) -> str:
        return self._doubt

    def _doubt_if_redirected(self, asked: Url, found_at: Url) -> None:
        is_one_of_cluster = self._is_xrootd and HttpOrigin.of(found_at) != HttpOrigin.of(asked)
        self._doubt = _ONE_OF_CLUSTER if is_one_of_cluster else ""

    def _first_index_page(self, folder: Url) -> Page:
        try:
            return self._index_page(as_folder(folder))
        except NotFound:
            bare = folder.with_path(folder.written_path.rstrip("/"))
            if not folder.name or not self.stat(bare).is_folder:
                raise
            return self._index_page(bare)

    def _index_page(self, url: Url, is_later: bool = False) -> Page:
        response, found_at = self._follow("GET", url)
        if is_later and response.status in (404, 410):
            raise TransientError("a later page of the folder's index is missing")
        self._check_whole(response, found_at)
        self._doubt_if_redirected(url, found_at)
        if not is_page(response) and "content-type" in response.headers:
            raise no_index()
        content = bytearray()
        for chunk in _unpacked(response) if is_packed_on_the_way(response, url) else response.chunks():
            content += chunk
            if len(content) > _LARGEST_INDEX:
                raise PermanentError("the folder's index is over 64 MiB. Name its files, or use webdav://.")
        page = Page(bytes(content), found_at, has_raw_links=self._is_xrootd)
        if response.open_ended and not page.has_end:
            raise TransientError("the folder's index stops before its end")
        return page

    def _look_at(self, url: Url) -> Info:
        try:
            return self.stat(url)
        except PermanentError:
            return _UNKNOWN  # it fails alone, when it is read

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        headers = _range_headers(offset, "", version) if offset and version else {}
        response, found_at = self._follow("GET", url, headers)
        if headers and response.status in (206, 412, 416):
            span = response.span
            if span and span.start == offset and span.end == span.total:
                info = self._download_info(response, span.total, url)
                if info.version == version:
                    return Download(info, offset, self._chunks(response, url, found_at))
            return self.read(url)  # the file has changed, and the server has not looked at If-Range
        self._check_whole(response, found_at)
        if self._is_folder(response, url, found_at):
            raise not_a_file()
        if is_packed_on_the_way(response, url):
            return Download(Info(modified=_info(response, None).modified), 0, _unpacked(response))
        info = self._download_info(response, response.size, url)
        if _is_of_this_second(
            response
        ):  # only one unbroken stream can be checked, so none is resumed or split
            info = info._replace(version=None, has_ranges=False)
        if stated := _MD5.fullmatch(response.headers.get("content-md5", "")):
            info = info._replace(stated_md5=b64decode(stated[0]).hex())
        return Download(info, 0, self._chunks(response, url, found_at))

    def can_wait_for(self, url: Url) -> bool:
        """A link may be good for one request, so its answer is always taken."""
        return False

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        response, found_at = self._follow("GET", url, _range_headers(start, end - 1, version))
        if response.status >= 400 and isinstance(refusal := response.refusal(), TransientError):
            raise refusal
        # Another version may be a changed file, or the same one on another machine behind the same name.
        # One stream from the start is right for both.
        span = response.span
        if not span or span[:2] != (start, end):
            raise RangesRefused
        if self._download_info(response, span.total, url).version != version:
            raise RangesRefused
        return self._chunks(response, url, found_at)

    def _download_info(self, response: Response, size: int | None, url: Url) -> Info:
        return _info(response, size)

    def _chunks(self, response: Response, url: Url, found_at: Url) -> Chunks:
        if response.open_ended and response.status != 206:
            return self._counted_chunks(response, found_at)
        return self._checked_chunks(response, found_at) if _marks_of(response) else response.chunks()

    def _counted_chunks(self, response: Response, url: Url) -> Chunks:
        """A cut looks like the end of a body that has no stated length, so the server is asked again."""
        size = crc = 0
        for chunk in response.chunks():
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
            yield chunk
        told = self._session.send("HEAD", url, {})
        if told.status == 200 and (told.size or 0) > size:
            raise TransientError(f"the data ended after {size} of {told.size} bytes")
        if told.status == 200 and told.size == size > 0:
            return
        again = self._session.send("GET", url, {})
        if again.status == 200:  # a link may be good for one use, and a script's output may differ each time
            cutter, crc_again = Cutter(again.chunks()), 0
            for chunk in cutter.take(size):
                crc_again = zlib.crc32(chunk, crc_again)
            if crc_again == crc and any(cutter.rest()):
                raise TransientError(f"the data ended after {size} bytes, and the server has more")

    def _checked_chunks(self, response: Response, url: Url) -> Chunks:
        """A file that is rewritten in place comes as old and new bytes, with nothing to show for it. That holds
        however small it is, since a server sends its headers before it reads. So the server is asked again."""
        marks, crc = _marks_of(response), 0
        is_whole = response.status != 206
        may_keep_marks = is_whole and _offers_ranges(response) and _is_of_this_second(response)
        # Machines behind one name may differ in their marks for one file. Only both marks condemn a large one.
        needs_content = is_whole and (may_keep_marks or len(marks) == 1 or (response.size or 0) < CHUNK)
        for chunk in response.chunks():
            crc = zlib.crc32(chunk, crc) if needs_content else 0
            yield chunk
        is_in_doubt = may_keep_marks or self._has_other_marks(response, url)
        if is_in_doubt and (not needs_content or self._has_other_content(response, url, crc)):
            raise SourceChanged()

    def _has_other_marks(self, first: Response, url: Url) -> bool:
        now, marks = self._ask_again("HEAD", first, url), _marks_of(first)
        return now is not None and all(now.headers.get(name, mark) != mark for name, mark in marks.items())

    def _has_other_content(self, first: Response, url: Url, crc: int) -> bool:
        if not (now := self._ask_again("GET", first, url)):
            return False
        crc_now = 0
        for chunk in now.chunks():
            crc_now = zlib.crc32(chunk, crc_now)
        return crc_now != crc

    def _ask_again(self, method: str, first: Response, url: Url) -> Response | None:
        """None unless it tells of the file, as a link that was good for one request does not."""
        try:
            response = self._session.send(method, url, {})
        except (pycurl.error, TransientError):
            if url.query:  # another attempt could not fetch it again
                return None
            raise
        if method == "HEAD" and response.status in (405, 501):
            return self._ask_again("GET", first, url)
        is_alike = is_page(response) == is_page(first) and not is_packed_on_the_way(response, url)
        if response.status == 200 and is_alike:
            return response
        response.drain()
        return None

    def explain(self, error: Exception) -> TransferError | None:
        return self._session.client.explain(error) or super().explain(error)

    def interrupt(self) -> None:
        self._session.client.interrupt()

    def close(self) -> None:
        self._session.client.close()

    @property
    def _server(self) -> str:
        return self._session.server.lower()

    @property
    def _is_xrootd(self) -> bool:
        """It writes names into links with no escapes, and reads none in the destination of a MOVE."""
        return self._server.startswith("xrootd")

    def _is_folder(self, response: Response, asked: Url, found_at: Url) -> bool:
        if self._takes_pages:
            return found_at.is_folder and found_at.name == asked.name and is_page(response)
        return is_folder_page(response, asked, found_at)

    def _follow(
        self, method: str, url: Url, headers: Headers | None = None, body: bytes | Body | None = None
    ) -> tuple[Response, Url]:
        self._check_name(url)
        response, found_at = self._session.follow(method, url, headers, body)
        self.server_time = seconds_of(response.headers.get("date", ""))
        if response.status < 300 and not self._takes_pages:
            check_destination(url, found_at)
        return response, found_at

    def _check_name(self, url: Url) -> None:
        """XRootD ends a name at its ?, even an escaped one, and would read or overwrite another file."""
        if "?" in url.path:
            if not self._server:
                self._session.send("HEAD", url, {})
            if self._is_xrootd:
                raise PermanentError("XRootD cannot have a ? in a name. Rename the file.")

    def _check(self, response: Response, found_at: Url) -> Response:
        if response.status >= 300:
            response.drain()
            raise self._session.refusal(response, found_at)
        return response

    def _check_whole(self, response: Response, found_at: Url) -> None:
        if self._check(response, found_at).status not in (200, 203):
            said = f"the server answered {response.status} {response.reason}, and sent no file"
            raise TransientError(said, retry_after=response.retry_after())
        part = re.fullmatch(
            r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})", response.headers.get("content-range", "")
        )
        if part and int(part[2]) - int(part[1]) + 1 < int(part[3]):
            raise TransientError("the server sent only a part of the file, and answered as for the whole")


def _range_headers(first: int, last: int | str, version: str) -> Headers:
    headers = {"Range": f"bytes={first}-{last}"}
    validator = version.partition(" ")[2]
    return headers if validator.startswith("@") else {**headers, "If-Range": validator}


def _info(response: Response, size: int | None) -> Info:
    headers = response.headers
    etag, modified = headers.get("etag", ""), headers.get("last-modified", "")
    validator = modified if not etag or etag.startswith("W/") else etag
    version = f"{size} {validator}" if validator and size is not None else None
    has_ranges = _offers_ranges(response) and version is not None and not etag.startswith("W/")
    info = Info(size, seconds_of(modified), version, open_ended=response.open_ended, has_ranges=has_ranges)
    return info._replace(weak_version=etag) if etag.startswith("W/") else info


def _offers_ranges(response: Response) -> bool:
    return response.status == 206 or "bytes" in response.headers.get("accept-ranges", "")


def _is_of_this_second(response: Response) -> bool:
    """Whether it could be written again and keep its marks. For a small file, a second of doubt costs nothing."""
    doubt = 1 if (response.size or 0) < CHUNK else 0
    now, modified = (seconds_of(response.headers.get(name, "")) for name in ("date", "last-modified"))
    return now is not None and modified is not None and modified - 1 <= now <= modified + doubt


def _marks_of(response: Response) -> Headers:
    """The headers that change with the file. None for what may be a script's output, which can differ each time."""
    if "content-disposition" in response.headers and _is_of_this_second(response):
        return {}  # an application has made a file for this request, and sends it as if it were stored
    marks: Headers = {
        name: response.headers[name] for name in ("etag", "last-modified") if name in response.headers
    }
    has_past = "last-modified" in marks and not _is_of_this_second(response)
    return marks if has_past or len(marks) == 2 or _offers_ranges(response) else {}


def _unpacked(response: Response) -> Chunks:
    if (encoding := response.headers["content-encoding"].lower()) in ("br", "zstd"):
        raise PermanentError(f"the server compressed the file with {encoding}, although it was asked not to")
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with either header
    try:
        for packed in response.chunks():
            while packed:
                if unpacker.eof:
                    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
                if chunk := unpacker.decompress(packed, CHUNK):
                    yield chunk
                packed = unpacker.unused_data or unpacker.unconsumed_tail
        if rest := unpacker.flush():
            yield rest
    except zlib.error as error:
        raise TransientError(f"the compressed data is damaged: {error}") from None
    if not unpacker.eof:
        raise TransientError("the compressed data stops before its end")
