"""Writing an object, which S3 shows to nobody until it is whole."""

import base64
import hashlib
import io
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from html import escape
from typing import IO, NamedTuple, cast
from xml.etree.ElementTree import Element

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, Cutter, digest_of, hashed
from stork.protocols.driver import Info, ProtocolDriver, Token, Upload
from stork.protocols.errors import already_there
from stork.protocols.s3.client import BucketClient
from stork.protocols.s3.listing import UnknownRequest
from stork.protocols.web.http_client import Body, Headers, Response
from stork.urls import Url

MTIME = "x-amz-meta-mtime"  # as rclone has it

_PART = 8 << 20  # and the size up to which a file goes in one piece
_LARGEST_IN_MEMORY = 16 << 20
_PARTS_IN_MEMORY = threading.Semaphore(4)  # of all uploads; further ones wait in the temporary folder
_MAX_PARTS = 10_000
_NOTED_DIGITS = 12


class _UploadPart(NamedTuple):
    size: int
    etag: str
    md5: str  # or its first digits


class _Gathered(NamedTuple):
    file: IO[bytes]
    size: int
    md5: str


class S3Upload(Upload):
    """Each part is gathered before it is sent, so that its request can state its MD5. That is the checksum
    that every store knows, and locked buckets demand one. A checksum after the content would need no
    gathering, but some stores keep its framing as a part of the object."""

    def __init__(self, driver: BucketClient, url: Url, token: Token, save: Callable[[], None]) -> None:
        self._driver = driver
        self._url = url
        self._token = token
        self._save = save
        self._source = Info()
        self._whole: _Gathered | None = None  # a file that goes in one piece, at `publish`
        self._lock = threading.Lock()
        self._parts: dict[int, _UploadPart] = {}  # by number
        self._max_parts: int = driver.account.settings.get("max_upload_parts", _MAX_PARTS)

    def held(self) -> int:
        stored = self._stored_parts()
        # The last one may have been stored without anybody comparing its MD5.
        while len(self._parts) + 1 in stored and len(self._parts) + 2 in stored:
            self._parts[len(self._parts) + 1] = stored[len(self._parts) + 1]
        return self._size

    def write(self, chunks: Chunks, offset: int, source: Info) -> None:
        self._source = source
        is_small = source.size is not None and source.size <= _PART
        if (is_small or self._max_parts == 1) and "upload" not in self._token:
            self._whole = _gather(chunks, in_memory=is_small)
            return
        if not offset:
            self._begin()
        cutter = Cutter(chunks)
        while True:
            number = len(self._parts) + 1
            # Parts for a source of unknown size double ten times, which is enough for the largest object.
            size = (
                self._part_size(source.size)
                if source.size
                else _PART << (number * 10 // (self._max_parts + 1))
            )
            if not self._send_part(self._driver, number, cutter.take(size), size):
                return

    def part_size(self, size: int) -> int | None:
        return self._part_size(size) if self._max_parts > 1 else None

    def begin_parts(self, source: Info, stored: set[int]) -> set[int]:
        self._source = source
        step = self._part_size(size := source.size or 0)
        for number, part in (self._stored_parts() if stored else {}).items():
            start = (number - 1) * step
            if start in stored and part.size == min(step, size - start):
                self._parts[number] = part
        if not self._parts:
            self._begin()
        return {(number - 1) * step for number in self._parts}

    def write_part(self, driver: ProtocolDriver, chunks: Chunks, start: int, size: int) -> None:
        number = start // self._part_size(self._source.size or 0) + 1
        self._send_part(cast(BucketClient, driver), number, chunks, size)

    def end_parts(self, source: Info) -> None:
        if self._size != source.size:
            raise TransientError(f"the store holds {self._size} of {source.size} bytes")

    def digest(self, algorithm: str) -> str | None:
        if not self._whole:
            return None
        self._whole.file.seek(0)
        return digest_of(iter(partial(self._whole.file.read, CHUNK), b""), algorithm)

    def is_copy_of(self, chunks: Chunks) -> bool:
        cutter = Cutter(chunks)
        agree = [
            digest_of(cutter.take(part.size), "md5").startswith(part.md5)
            for _, part in sorted(self._parts.items())
        ]
        return not any(cutter.rest()) and all(agree)

    def publish(self, replace: bool) -> None:
        finish = self._put_whole if self._whole else self._complete
        if replace:
            finish({})
            return
        if self._driver.find(self._url):  # not every store heeds the condition
            raise already_there()
        try:
            finish({"If-None-Match": "*"})
        except UnknownRequest:
            finish({})

    def discard(self) -> None:
        if "upload" in self._token:
            self._abort(self._id)
        elif "asked" in self._token:
            with suppress(PermanentError):  # the keys may lack the right to list uploads
                self._abort_empty_uploads()

    @property
    def _id(self) -> dict[str, str]:
        return {"uploadId": self._token["upload"]}

    @property
    def _size(self) -> int:
        return sum(part.size for part in self._parts.values())

    @property
    def _creation_headers(self) -> Headers:
        account, modified = self._driver.account, self._source.modified
        time = {} if modified is None else {MTIME: f"{modified:.9f}".rstrip("0").rstrip(".")}
        return account.creation_headers | account.customer_key_headers | time

    def _part_size(self, size: int) -> int:
        return max(_PART, -(-size // self._max_parts))

    def _put_whole(self, conditions: Headers) -> None:
        assert self._whole
        md5 = self._whole.md5
        response = _put(self._driver, self._url, {}, self._creation_headers | conditions, self._whole)
        if md5_of(response) not in (None, md5) and self._driver.digest(self._url, "md5") != md5:
            self._driver.remove(self._url)
            raise TransientError("the file was damaged on its way")

    def _begin(self) -> None:
        if "upload" in self._token:
            self._abort(self._id)
            del self._token["upload"]
        self._token.pop("md5s", None)
        self._parts = {}
        self._token["asked"] = True  # the answer may never come
        self._save()
        try:
            begun = self._driver.document("POST", self._url, {"uploads": ""}, self._creation_headers, b"")
        except UnknownRequest as error:
            if "answered 501" in error.reason:
                error.reason += (
                    ". If it takes no file in parts, set max_upload_parts = 1 under [s3] in dagman.toml."
                )
            raise
        if not (upload := begun.findtext("{*}UploadId")):
            raise TransientError("the server began no upload. Is the S3 endpoint right?")
        self._token["upload"] = upload
        self._save()

    def _send_part(self, driver: BucketClient, number: int, chunks: Chunks, most: int) -> bool:
        """False if the source was at its end."""
        with ExitStack() as cleanup:
            if in_memory := most <= _LARGEST_IN_MEMORY and _PARTS_IN_MEMORY.acquire(blocking=False):
                cleanup.callback(_PARTS_IN_MEMORY.release)
            part = _gather(chunks, in_memory=in_memory)
            cleanup.enter_context(part.file)
            if not part.size and number > 1:
                return False
            if number > self._max_parts:
                raise PermanentError(
                    f"the file needs more than the {self._max_parts} parts that the store takes"
                )
            query = {**self._id, "partNumber": str(number)}
            response = _put(driver, self._url, query, driver.account.customer_key_headers, part)
        if (reported := md5_of(response)) != part.md5:
            if reported and not self._refuses_damage(driver, query):
                raise TransientError(f"part {number} was damaged on its way")
            with self._lock:  # the ETag will not tell a later attempt what the part holds
                self._token["md5s"] = {**self._token.get("md5s", {}), str(number): part.md5[:_NOTED_DIGITS]}
                self._save()
        self._parts[number] = _UploadPart(part.size, response.headers["etag"], part.md5)
        return True

    def _refuses_damage(self, driver: BucketClient, part: dict[str, str]) -> bool:
        """An ETag that is not the part's MD5 is harmless from a store that has checked the part itself."""
        if not driver.checks_md5:
            headers = {**driver.account.customer_key_headers, "Content-MD5": _base64("0" * 32)}
            response = driver.request("PUT", self._url, part, headers, b"x")
            driver.checks_md5 = response.status == 400 and "Digest" in response.excerpt()
            response.drain()
        return driver.checks_md5

    def _complete(self, conditions: Headers) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(part.etag, quote=False)}</ETag></Part>"
            for number, part in sorted(self._parts.items())
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        headers = {
            "Content-Type": "application/xml",
            **self._driver.account.customer_key_headers,
            **conditions,
        }
        self._driver.expect_silence(self._size)
        answer = self._driver.document("POST", self._url, self._id, headers, body)
        self._driver.expect_silence(0)
        try:
            there = self._driver.find(self._url)
        except PermanentError:  # the right to write an object does not bring the right to read it
            if "CompleteMultipartUpload" in answer.tag:
                return
            raise
        if there is None or there.size not in (None, self._size):
            raise TransientError("the store reported success, but has no object of this name and size")

    def _stored_parts(self) -> dict[int, _UploadPart]:
        """Nothing if the upload is gone, or if the keys lack the right to list its parts."""
        parts: dict[int, _UploadPart] = {}
        with suppress(PermanentError):
            while "upload" in self._token:
                last = max(parts, default=0)
                page = self._found("GET", {**self._id, "part-number-marker": str(last)}).document()
                parts |= _parts_in(page.iterfind("{*}Part"))
                if max(parts, default=0) == last or page.findtext("{*}IsTruncated") != "true":
                    break
        if (noted := self._token.get("md5s")) is None:
            return parts
        return {
            number: part._replace(md5=noted[str(number)])
            for number, part in parts.items()
            if str(number) in noted
        }

    def _abort(self, upload: dict[str, str]) -> None:
        with suppress(NotFound):
            self._found("DELETE", upload).drain()

    def _abort_empty_uploads(self) -> None:
        """Ours, whose id we never learned, is among those to this key that have no part."""
        key = self._url.path[1:]
        listed = self._driver.document("GET", self._url.with_path("/"), {"prefix": key, "uploads": ""})
        for found in listed.findall("{*}Upload"):
            upload = {"uploadId": found.findtext("{*}UploadId", "")}
            if found.findtext("{*}Key") == key:
                with suppress(NotFound):
                    if self._found("GET", upload).document().find("{*}Part") is None:
                        self._abort(upload)

    def _found(self, method: str, upload: dict[str, str]) -> Response:
        response = self._driver.request(method, self._url, upload)
        if response.status == 404:  # finished, aborted, or expired by the bucket's rules
            response.drain()
            raise NotFound
        return self._driver.check(response)


def _gather(chunks: Chunks, in_memory: bool) -> _Gathered:
    file: IO[bytes] = io.BytesIO() if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    md5 = hashlib.md5(usedforsecurity=False)
    file.writelines(hashed(chunks, md5))
    return _Gathered(file, file.tell(), md5.hexdigest())


def _put(
    driver: BucketClient, url: Url, query: dict[str, str], headers: Headers, content: _Gathered
) -> Response:
    headers = {**headers, "Content-MD5": _base64(content.md5)}
    response = driver.request("PUT", url, query, headers, Body(content.file, content.size))
    driver.check(response).drain()
    if "etag" not in response.headers:
        raise TransientError("the server has not confirmed the upload. Is the S3 endpoint right?")
    return response


def _parts_in(elements: Iterator[Element]) -> dict[int, _UploadPart]:
    parts = {}
    for element in elements:
        number, size, etag = (element.findtext(f"{{*}}{name}", "") for name in ("PartNumber", "Size", "ETag"))
        if number.isdecimal() and size.isdecimal():
            parts[int(number)] = _UploadPart(int(size), etag, etag.strip('"').lower() or "unknown")
    return parts


def _base64(digits: str) -> str:
    return base64.b64encode(bytes.fromhex(digits)).decode()


def md5_of(response: Response) -> str | None:
    """An ETag is the content's MD5, except for an object in parts or under a customer's or KMS's key."""
    headers = response.headers
    etag = headers.get("etag", "").strip('"').lower()
    is_plain = headers.get("x-amz-server-side-encryption", "AES256") == "AES256"
    is_plain &= "x-amz-server-side-encryption-customer-algorithm" not in headers
    # Google's store unpacks an object that is marked as packed.
    is_plain &= headers.get("x-goog-stored-content-encoding", "identity") == "identity"
    return etag if is_plain and re.fullmatch("[0-9a-f]{32}", etag) else None
