"""S3 and the stores that imitate it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from html import unescape
from urllib.parse import quote
from xml.etree.ElementTree import Element

from dagman.common.site import Site
from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import (
    FOLDER,
    Chunks,
    Download,
    Info,
    ProtocolDriver,
    RangesRefused,
    Token,
    Upload,
    already_there,
    not_a_file,
    seconds_of,
    source_changed,
)
from stork.protocols.s3.account import S3Account
from stork.protocols.s3.listing import Lister, UnknownRequest
from stork.protocols.s3.upload import MTIME, S3Upload, md5_of
from stork.protocols.web.http_client import Body, Headers, HttpClient, HttpOrigin, Response
from stork.urls import Url

_PASSING = {"BadDigest", "ExpiredToken", "IncompleteBody", "InternalError", "RequestTimeout", "SlowDown"}
_PASSING |= {"ConditionalRequestConflict", "InvalidPart", "NoSuchUpload", "OperationAborted", "InvalidDigest"}
_PASSING |= {"KMS.ThrottlingException", "TokenRefreshRequired", "XAmzContentSHA256Mismatch"}
_ABOUT_KEYS = {"", "AccessDenied", "ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"}
_ABOUT_KEYS |= {"SignatureDoesNotMatch", "TokenRefreshRequired"}
_ADVICE = {
    "AccessDenied": "If its readers pay for this bucket, set requester_pays = true under [s3] in dagman.toml.",
    "ExpiredToken": "Renew your AWS keys.",
    "InvalidObjectState": "Bring it back from the archive first, with aws s3api restore-object.",
    "RequestTimeTooSkewed": "This machine's clock is wrong.",
}
_NAMED_AS_FOLDER = (
    "is also an object with data, whose key ends in / and so can name no file. "
    "Fetch it with aws s3api get-object, and store it under another key."
)


class S3Driver(ProtocolDriver):
    time_step = 1e-6  # of the time that an upload stores

    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self.account = S3Account(url, site)
        self.checks_md5 = False  # True once the store has been seen to refuse a wrong Content-MD5
        self._aim()
        self._client = HttpClient(self, site, self.account.ca_file)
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
        headers = {"Range": f"bytes={offset}-", "If-Match": version} if offset and version else {}
        response = self._ask_for_object("GET", url, headers)
        if headers and response.status in (206, 412, 416):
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
        response = self._ask_for_object(
            "GET", url, {"Range": f"bytes={start}-{end - 1}", "If-Match": version}
        )
        if response.status in (412, 416) or self.check(response).headers.get("etag") != version:
            raise source_changed()
        if not response.span or response.span[:2] != (start, end):
            raise RangesRefused
        return response.chunks()

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return S3Upload(self, url, token, save)

    def remove(self, url: Url) -> None:
        self.check(self.request("DELETE", url)).drain()

    def remove_folder(self, url: Url) -> None:
        self.remove(url.with_path(f"/{_prefix(url)}"))

    def explain(self, error: Exception) -> TransferError | None:
        return self._client.explain(error) or super().explain(error)

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self) -> None:
        self._client.close()

    def request(
        self,
        method: str,
        url: Url,
        query: dict[str, str] | None = None,
        headers: Headers | None = None,
        body: bytes | Body | None = None,
    ) -> Response:
        """A Body is a file, with its Content-MD5 among the headers."""
        fields = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        path = quote(url.path) + (f"?{fields}" if fields else "")
        response = self._send(method, path, headers or {}, body)
        for remedy in (self._finds_region, self._finds_keys):
            if response.status >= 300 and remedy(response):
                response = self._send(method, path, headers or {}, body)
        return response

    def document(
        self,
        method: str,
        url: Url,
        query: dict[str, str],
        headers: Headers | None = None,
        body: bytes | None = None,
    ) -> Element:
        """The XML that answers a request, in which a failure can hide behind the status 200."""
        response = self.check(self.request(method, url, query, headers, body))
        if (root := response.document()).tag.endswith("Error"):
            response.status = 500
            raise self._explained(response, root.findtext("{*}Code", ""), root.findtext("{*}Message", ""))
        return root

    def check(self, response: Response) -> Response:
        if response.status >= 300:
            raise self._refusal(response)
        return response

    def _ask_for_object(self, method: str, url: Url, headers: Headers | None = None) -> Response:
        return self.request(method, url, {}, self.account.customer_key_headers | (headers or {}))

    def _check_object(self, response: Response) -> Response:
        headers = self.check(response).headers
        if "etag" not in headers and "html" in headers.get("content-type", ""):
            raise PermanentError("the server sent a web page, and no object. Is the S3 endpoint right?")
        return response

    def _finds_region(self, response: Response) -> bool:
        if response.status not in (301, 307, 400):
            return False
        region = response.headers.get("x-amz-bucket-region") or _said(response, "Region")
        if region == self.account.region or not re.fullmatch("[A-Za-z0-9-]+", region):
            return False
        self.account.move_to(region)
        self._aim()
        return True

    def _finds_keys(self, response: Response) -> bool:
        is_refused = response.status in (400, 401, 403) and _said(response, "Code") in _ABOUT_KEYS
        return is_refused and self.account.finds_new_keys()

    def _refusal(self, response: Response) -> TransferError:
        code, message = _said(response, "Code"), _said(response, "Message")
        response.drain()
        return self._explained(response, code, message)

    def _explained(self, response: Response, code: str, message: str) -> TransferError:
        said = f"{code}: {message[:200].rstrip('.')}" if code else ""
        said += f". {_ADVICE[code]}" if code in _ADVICE else ""
        if code == "NoSuchBucket":
            return NotFound("no such bucket")
        if response.status == 412:
            return already_there()
        if re.search("Quota|StorageFull", code):
            return NoSpace(f"the server answered {said}")
        if (code in _PASSING and response.status < 500) or response.status == 307:
            return TransientError(f"the server answered {said or response.status}")
        if response.status == 400 and not code and "x-amz-request-id" not in response.headers:
            return TransientError("the server got a broken request")  # cut short on its way, before S3 saw it
        if response.status == 403 and self.account.is_anonymous:
            return PermanentError("access denied, and no AWS keys were sent. Set AWS_PROFILE or the keys.")
        error = response.refusal(said)
        return UnknownRequest(error.reason) if response.status in (400, 501) else error

    def _aim(self) -> None:
        bucket = self.account.bucket_url()
        self._origin, self._root = HttpOrigin.of(bucket), bucket.written_path

    def _send(self, method: str, path: str, headers: Headers, body: bytes | Body | None) -> Response:
        target = self._root + path
        content = body if isinstance(body, bytes) else b""
        headers = self.account.signed(method, self._origin.text + target, headers, content)
        return self._client.request(method, self._origin, target, headers, body)


def _said(response: Response, name: str) -> str:
    """One field of an error, which need not be whole or valid XML."""
    found = re.search(f"<{name}>([^<]*)", response.excerpt())
    return unescape(found[1]) if found else ""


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
