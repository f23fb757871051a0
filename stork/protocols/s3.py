"""S3 and the stores that imitate it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote, unquote_plus
from xml.etree.ElementTree import Element

from dagman.language.site import Site
from stork.errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import (
    FOLDER,
    Download,
    Driver,
    Info,
    Token,
    Upload,
    already_there,
    not_a_file,
    seconds_of,
)
from stork.protocols.http_wire import Body, Connection, Headers, Origin, Response
from stork.protocols.net import Sockets
from stork.protocols.s3_account import Account, forget_profiles
from stork.protocols.s3_upload import S3Upload, md5_of
from stork.protocols.settings import WebSettings
from stork.urls import Url

_PASSING = {"BadDigest", "ExpiredToken", "IncompleteBody", "InternalError", "RequestTimeout", "SlowDown"}
_PASSING |= {"ConditionalRequestConflict", "InvalidPart", "NoSuchUpload", "OperationAborted"}
_LARGEST_ERROR = 64 << 10


class S3Driver(Driver):
    def __init__(self, url: Url, site: Site) -> None:
        super().__init__(url, site)
        self._account = Account(url, site)
        self._ca_file = WebSettings.of(site).ca_file or self._account.ca_file
        self._sockets = Sockets()
        self._aim()

    def stat(self, url: Url) -> Info:
        if not url.is_folder and (response := self.request("HEAD", url)).status != 404:
            return _info(self.check(response), response.size)
        try:
            page = self._list(url, {"max-keys": "1"})
        except PermanentError:
            if url.is_folder:
                raise
            raise NotFound from None  # the right to read an object does not bring the right to list
        if url.name and page.find("{*}Contents") is None and page.find("{*}CommonPrefixes") is None:
            raise NotFound
        return FOLDER

    def entries(self, folder: Url) -> Iterator[tuple[str, Info]]:
        query: dict[str, str] = {}
        is_there = not folder.name
        while True:
            page = self._list(folder, query)
            decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            found = [(one.findtext("{*}Key", ""), _listed(one)) for one in page.iterfind("{*}Contents")]
            found += [(one.text or "", FOLDER) for one in page.iterfind("{*}CommonPrefixes/{*}Prefix")]
            for key, info in found:
                is_there = True
                if name := decode(key).removeprefix(_prefix(folder)):  # else the folder's own marker
                    yield name.removesuffix("/"), info
            if not (token := page.findtext("{*}NextContinuationToken")):
                break
            query = {"continuation-token": token}
        if not is_there:
            raise NotFound

    def _list(self, folder: Url, query: dict[str, str]) -> Element:
        query = {
            "delimiter": "/",
            "encoding-type": "url",
            "list-type": "2",
            "prefix": _prefix(folder),
            **query,
        }
        return self.document("GET", folder.with_path("/"), query)

    def read(self, url: Url, offset: int = 0, version: str | None = None) -> Download:
        headers = {"Range": f"bytes={offset}-", "If-Match": version} if offset and version else {}
        response = self.request("GET", url, {}, headers)
        if headers and response.status in (206, 412, 416):
            if response.status != 206 or response.size is None or response.headers.get("etag") != version:
                return self.read(url)
            return Download(_info(response, offset + response.size), offset, response.chunks())
        # Some stores keep real folders, and serve them as empty files.
        is_no_object = response.status == 404 or response.headers.get("etag") == '""'
        if is_no_object and self.stat(url).is_folder:
            raise not_a_file()
        return Download(_info(self.check(response), response.size), 0, response.chunks())

    def upload(self, url: Url, tag: str, token: Token, save: Callable[[], None]) -> Upload:
        return S3Upload(self, url, token, save)

    def remove(self, url: Url) -> None:
        self.check(self.request("DELETE", url)).drain()

    def remove_folder(self, url: Url) -> None:
        self.remove(url.with_path(f"/{_prefix(url)}"))

    def interrupt(self) -> None:
        self._sockets.interrupt()

    def close(self) -> None:
        self._sockets.close()

    def request(
        self,
        method: str,
        url: Url,
        query: dict[str, str] | None = None,
        headers: Headers | None = None,
        body: bytes | Body | None = None,
    ) -> Response:
        fields = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        response = self._send(method, url, fields, headers or {}, body)
        region = response.headers.get("x-amz-bucket-region", self._account.region)
        is_elsewhere = response.status in (301, 307, 400) and region != self._account.region
        if is_elsewhere and re.fullmatch("[a-z0-9-]+", region) and not isinstance(body, Body):
            self._connection.close()
            self._account.region = region
            self._aim()
            return self._send(method, url, fields, headers or {}, body)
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
            raise self._refusal(response, root.findtext("{*}Code", ""), root.findtext("{*}Message", ""))
        return root

    def check(self, response: Response) -> Response:
        if response.status < 300:
            return response
        text = response.read(_LARGEST_ERROR).decode(errors="replace")
        code, message = (re.search(f"<{name}>([^<]*)|$", text) for name in ("Code", "Message"))
        raise self._refusal(response, (code and code[1]) or "", (message and message[1]) or "")

    def _refusal(self, response: Response, code: str, message: str) -> TransferError:
        said = f"{code}: {message[:200]}" if code else ""
        if response.status in (400, 401, 403):
            forget_profiles()
        if code == "NoSuchBucket":
            return NotFound("no such bucket")
        if response.status == 412:
            return already_there()
        if re.search("Quota|StorageFull", code):
            return NoSpace(f"the server answered {said}")
        if code in _PASSING and response.status < 500:
            return TransientError(f"the server answered {said}")
        if response.status == 400 and not code and "x-amz-request-id" not in response.headers:
            return TransientError("the server got a broken request")  # cut short on its way, before S3 saw it
        if response.status == 403 and self._account.is_anonymous:
            return PermanentError("access denied, and no AWS keys were found. Set AWS_PROFILE or the keys.")
        return response.refusal(said)

    def _aim(self) -> None:
        bucket = self._account.bucket_url()
        origin = Origin.of(bucket)
        self._root, self._authority = bucket.written_path, origin.authority
        self._connection = Connection(origin, self, self._sockets, self._ca_file)

    def _send(
        self, method: str, url: Url, query: str, headers: Headers, body: bytes | Body | None
    ) -> Response:
        path = self._root + quote(url.path)
        signature = self._account.signature(method, self._authority, path, query)
        return self._connection.request(
            method, f"{path}?{query}" if query else path, headers | signature, body
        )


def _prefix(folder: Url) -> str:
    return f"{folder.path.removesuffix('/')}/"[1:]


def _info(response: Response, size: int | None) -> Info:
    modified = seconds_of(response.headers.get("last-modified", ""))
    etag = response.headers.get("etag")
    return Info(size, modified, etag, md5=md5_of(response), open_ended=response.open_ended)


def _listed(entry: Element) -> Info:
    with suppress(ValueError):
        modified = datetime.fromisoformat(entry.findtext("{*}LastModified", "")).timestamp()
        return Info(int(entry.findtext("{*}Size", "")), modified)
    return Info()
