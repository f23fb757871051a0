"""S3 and the stores that imitate it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime

from dagman.common.site import Site
from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols.chunks import Chunks
from stork.protocols.driver import FOLDER, Download, Info, Token, Upload, seconds_of
from stork.protocols.errors import RangesRefused, SourceChanged, not_a_file
from stork.protocols.s3.client import BucketClient
from stork.protocols.s3.listing import Lister
from stork.protocols.s3.upload import MTIME, S3Upload, md5_of
from stork.protocols.web.http_client import Headers, Response
from stork.urls import Url

_NAMED_AS_FOLDER = (
    "is also an object with data, whose key ends in / and so can name no file. "
    "Fetch it with aws s3api get-object, and store it under another key."
)


class S3Driver(BucketClient):
    time_step = 1e-6  # of the time that an upload stores

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._lister = Lister(lambda query: self.document("GET", url.with_path("/"), query))

    def stat(self, url: Url) -> Info:
        if not url.is_folder:
            response = self._ask_for_object("HEAD", url)
            size = response.size
            if response.status in (400, 403):  # the answer to HEAD has no room for the reason
                response = self._ask_for_object("GET", url, {"Range": "bytes=0-0"})
                size = response.span.total if response.span else response.size
            if response.status != 404:
                info = _info(self._check_object(response), size)
                response.drain()
                if not _is_folder_marker(response):
                    return info
        try:
            is_there = next(self._below(url, page_size=1), None) is not None
        except PermanentError:
            if url.is_folder:
                raise
            raise NotFound from None  # the right to read an object does not bring the right to list
        if url.name and not is_there and (url.is_folder or response.status == 404):
            raise NotFound
        return FOLDER

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        is_there = not folder.name
        folders = set()
        for rest, info in self._below(folder):
            is_there = True
            name, slash, _ = rest.partition("/")  # some stores pass over the delimiter
            if not slash:
                if name:
                    yield name, info
                elif info.size:  # else the folder's own marker
                    yield name, info._replace(problem=_NAMED_AS_FOLDER)
            elif name not in folders:
                folders.add(name)
                yield name, FOLDER
        if not is_there:
            raise NotFound

    def _below(self, folder: Url, page_size: int | None = None) -> Iterator[tuple[str, Info]]:
        prefix = _prefix(folder)
        for key, info in self._lister.keys(prefix, page_size):
            if not key.startswith(prefix):
                raise PermanentError(f"the store lists the key {key[:200]!r}, which is not in this folder")
            yield key[len(prefix) :], info

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        # No If-Match: for a large object that came by Swift, Ceph tests it on another ETag than it sends.
        headers = {"Range": f"bytes={offset}-"} if offset and version else {}
        response = self._ask_for_object("GET", url, headers)
        if headers and response.status in (206, 416):
            span = response.span
            if not span or span[:2] != (offset, span.total) or response.headers.get("etag") != version:
                return self.read(url)
            return Download(_info(response, span.total), offset, response.chunks())
        if response.status == 404:
            refusal = self._refusal(response)
            raise (
                not_a_file() if refusal.reason == NotFound().reason and self.stat(url).is_folder else refusal
            )
        if _is_folder_marker(self._check_object(response)):
            raise not_a_file()
        if response.status != 200:
            raise TransientError(f"the server answered {response.status} {response.reason}, and sent no file")
        return Download(_info(response, response.size), 0, response.chunks())

    def read_range(self, url: Url, start: int, end: int, version: str) -> Chunks:
        response = self._ask_for_object("GET", url, {"Range": f"bytes={start}-{end - 1}"})
        if response.status == 416 or self.check(response).headers.get("etag") != version:
            raise SourceChanged()
        if not response.span or response.span[:2] != (start, end):
            raise RangesRefused
        return response.chunks()

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return S3Upload(self, url, token, save)

    def remove(self, url: Url) -> None:
        self.check(self.request("DELETE", url)).drain()

    def remove_folder(self, url: Url) -> None:
        self.remove(url.with_path(f"/{_prefix(url)}"))

    def _ask_for_object(self, method: str, url: Url, headers: Headers | None = None) -> Response:
        return self.request(method, url, {}, self.account.customer_key_headers | (headers or {}))

    def _check_object(self, response: Response) -> Response:
        headers = self.check(response).headers
        if "etag" not in headers and "html" in headers.get("content-type", ""):
            raise PermanentError("the server sent a web page, and no object. Is the S3 endpoint right?")
        return response


def _prefix(folder: Url) -> str:
    return f"{folder.path.removesuffix('/')}/"[1:]


def _is_folder_marker(response: Response) -> bool:
    """Some stores keep real folders and serve them as empty files, and some tools make such objects."""
    headers = response.headers
    is_typed = response.size == 0 and headers.get("content-type", "").endswith("directory")
    return is_typed or headers.get("etag") == '""'


def _info(response: Response, size: int | None) -> Info:
    headers = response.headers
    modified = _stored_time(headers.get(MTIME, ""))
    etag = headers.get("etag")
    return Info(
        size,
        seconds_of(headers.get("last-modified", "")) if modified is None else modified,
        etag,
        md5=md5_of(response),
        open_ended=response.open_ended,
        has_ranges=bool(etag and size),
    )


def _stored_time(text: str) -> float | None:
    """Seconds, as rclone and s3fs write them; or a date."""
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(text)) and abs(seconds) < 1e10 else None
    with suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    return None
