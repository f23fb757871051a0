"""Writing an object, which S3 shows to nobody until it is whole."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from stork.errors import NotFound, PermanentError, TransientError
from stork.protocols.driver import Chunks, Cutter, Info, Token, Upload, digest_of, hashed
from stork.protocols.http_wire import Body, Response
from stork.urls import Url

if TYPE_CHECKING:
    from stork.protocols.s3 import S3Driver

_IN_ONE_PIECE = 2 << 20  # up to here a file waits in memory for `publish`
_PART = 16 << 20
_PART_IN_MEMORY = 8 << 20  # for a source of unknown size, since each part must state its own
_MAX_PARTS = 10_000


class _Part(NamedTuple):
    size: int
    etag: str


class S3Upload(Upload):
    """Parts are streamed, so their size costs no memory, and the MD5 that the store reports for each is
    compared with what was sent."""

    def __init__(self, driver: "S3Driver", url: Url, token: Token, save: Callable[[], None]) -> None:
        self._driver = driver
        self._url = url
        self._token = token
        self._save = save
        self._content: bytes | None = None
        self._parts: list[_Part] = []
        self._etags_are_md5 = True

    def held(self) -> int:
        if "upload" in self._token:
            with suppress(NotFound):
                # The last one may have been stored without anybody comparing its MD5.
                self._parts = list(self._stored_parts())[:-1]
        return sum(part.size for part in self._parts)

    def _stored_parts(self) -> Iterator[_Part]:
        """Up to the first gap."""
        last = 0
        while True:
            query = {**self._id, "part-number-marker": str(last)}
            page = self._found(self._driver.request("GET", self._url, query)).document()
            parts = page.findall("{*}Part")
            for part in parts:
                if part.findtext("{*}PartNumber") != str(last := last + 1):
                    return
                yield _Part(int(part.findtext("{*}Size", "0")), part.findtext("{*}ETag", ""))
            if not parts or page.findtext("{*}IsTruncated") != "true":
                return

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        if source.size is not None and source.size <= _IN_ONE_PIECE:
            self._content = b"".join(chunks)
            return
        if not offset:
            self._begin()
        cutter = Cutter(chunks)
        if source.size is None:
            while (content := list(cutter.take(_PART_IN_MEMORY))) or not self._parts:
                self._send_part(iter(content), sum(map(len, content)))
            return
        part_size = max(_PART, -(-source.size // _MAX_PARTS))
        for start in range(offset, source.size, part_size):
            size = min(part_size, source.size - start)
            self._send_part(cutter.take(size), size)
        for _ in cutter.rest():  # the source has checks of its own to make at its end
            pass

    def _begin(self) -> None:
        self._parts = []
        self._token["asked"] = True  # the answer may never come
        self._save()
        begun = self._driver.document("POST", self._url, {"uploads": ""}, body=b"")
        self._token["upload"] = begun.findtext("{*}UploadId", "")
        self._save()

    def _send_part(self, chunks: Chunks, size: int) -> None:
        if (number := len(self._parts) + 1) > _MAX_PARTS:
            limit = _MAX_PARTS * _PART_IN_MEMORY >> 30
            raise PermanentError(f"S3 takes at most {limit} GiB from a source that does not tell its size")
        md5 = hashlib.md5(usedforsecurity=False)
        query = {**self._id, "partNumber": str(number)}
        body = Body(hashed(chunks, md5), size) if size else b""
        response = self._driver.check(self._driver.request("PUT", self._url, query, {}, body))
        response.drain()
        self._etags_are_md5 = (stored := md5_of(response)) is not None
        if stored and stored != md5.hexdigest():
            raise TransientError(f"part {number} was damaged on its way")
        self._parts.append(_Part(size, response.headers.get("etag", "")))

    def digest(self, algorithm: str) -> str | None:
        return None if self._content is None else digest_of(iter([self._content]), algorithm)

    def is_copy_of(self, chunks: Chunks) -> bool:
        cutter = Cutter(chunks)
        agree = [digest_of(cutter.take(part.size), "md5") in part.etag for part in self._parts]
        return not any(cutter.rest()) and (all(agree) or not self._etags_are_md5)

    def publish(self, replace: bool) -> None:
        headers = {} if replace else {"If-None-Match": "*"}
        if self._content is not None:
            md5 = hashlib.md5(self._content, usedforsecurity=False).digest()
            headers["Content-MD5"] = base64.b64encode(md5).decode()
            self._driver.check(self._driver.request("PUT", self._url, {}, headers, self._content)).drain()
            return
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(part.etag)}</ETag></Part>"
            for number, part in enumerate(self._parts, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        self._driver.expect_silence(sum(part.size for part in self._parts))
        self._driver.document("POST", self._url, self._id, headers, body)

    def discard(self) -> None:
        if "upload" in self._token:
            self._abort(self._id)
        elif "asked" in self._token:
            with suppress(PermanentError):  # the keys may lack the right to list uploads
                self._abort_empty_uploads()

    def _abort(self, upload: dict[str, str]) -> None:
        with suppress(NotFound):
            self._found(self._driver.request("DELETE", self._url, upload)).drain()

    def _abort_empty_uploads(self) -> None:
        """Ours, whose id we never learned, is among those to this key that have no part."""
        key = self._url.path[1:]
        listed = self._driver.document("GET", self._url.with_path("/"), {"prefix": key, "uploads": ""})
        for found in listed.findall("{*}Upload"):
            upload = {"uploadId": found.findtext("{*}UploadId", "")}
            if found.findtext("{*}Key") == key:
                with suppress(NotFound):
                    parts = self._found(self._driver.request("GET", self._url, upload)).document()
                    if parts.find("{*}Part") is None:
                        self._abort(upload)

    @property
    def _id(self) -> dict[str, str]:
        return {"uploadId": self._token["upload"]}

    def _found(self, response: Response) -> Response:
        if response.status == 404:  # finished, aborted, or expired by the bucket's rules
            response.drain()
            raise NotFound
        return self._driver.check(response)


def md5_of(response: Response) -> str | None:
    """An ETag is the content's MD5, except for an object in parts or under a customer's or KMS's key."""
    headers = response.headers
    etag = headers.get("etag", "").strip('"').lower()
    is_plain = headers.get("x-amz-server-side-encryption", "AES256") == "AES256"
    is_plain &= "x-amz-server-side-encryption-customer-algorithm" not in headers
    return etag if is_plain and re.fullmatch("[0-9a-f]{32}", etag) else None
