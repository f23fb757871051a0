"""Single HTTP requests through libcurl, for the web, WebDAV and S3. Redirects and logins are the caller's."""

import io
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.chunks import Chunks
from stork.protocols.driver import ProtocolDriver, seconds_of
from stork.protocols.web.curl import Curl
from stork.protocols.web.curlrc import network_options
from stork.urls import Url

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Headers = dict[str, str]

_STATUS_LINE = re.compile(rb"HTTP/[0-9.]+ +([0-9]{3}) *(.*)")
_RANGE = re.compile(r"bytes[ =]+([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
_CONTINUE_MS = 2000  # how long a server that knows no `Expect` is waited for
_WORTH_DRAINING = 64 << 10
_PASSING = (408, 423, 425, 429)


class HttpOrigin(NamedTuple):
    is_secure: bool
    host: str
    port: int

    @staticmethod
    def of(url: Url) -> "HttpOrigin":
        return _origin(url.scheme, url.host, url.port)

    @property
    def text(self) -> str:
        """How a URL of it begins."""
        host = self.host if self.host.isascii() else self.host.encode("idna").decode()
        address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        return (
            f"https://{address.removesuffix(':443')}"
            if self.is_secure
            else f"http://{address.removesuffix(':80')}"
        )


@lru_cache(maxsize=64)
def _origin(scheme: str, host: str, port: int | None) -> HttpOrigin:
    is_secure = scheme.endswith("s")
    return HttpOrigin(is_secure, host.lower(), port or (443 if is_secure else 80))


@lru_cache(maxsize=64)  # a server says much the same of each file
def _field(line: bytes) -> tuple[str, str]:
    name, _, value = line.decode("latin-1").partition(":")
    return name.lower(), value.strip(" \t\r\n")


class Body(NamedTuple):
    """A request's content. A file can be sent again. Chunks cannot, so the server is asked first."""

    content: IO[bytes] | Chunks
    size: int | None

    @property
    def is_file(self) -> bool:
        return hasattr(self.content, "seek")


class BadXml(TransientError):
    pass


class Span(NamedTuple):
    """The part of a file that a response holds."""

    start: int
    end: int
    total: int


class Response:
    """Headers are by lower-case name. The content must be read before the next request, or it is lost."""

    def __init__(self, curl: Curl, method: str) -> None:
        self.status, self.reason, self.headers = 0, "", Headers()
        is_whole = False
        for line in curl.lines:  # a proxy's answer, interim ones and the rounds of a login come first
            if line.startswith(b"HTTP/") and (found := _STATUS_LINE.match(line)):
                self.status, self.reason = int(found[1]), found[2].decode("latin-1").strip()[:100]
                self.headers, is_whole = {}, False
            elif not line.strip():
                is_whole = self.status >= 200
            elif not is_whole:
                name, value = _field(line)
                self.headers[name] = value
        self.is_whole = is_whole
        is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        length = curl.info(pycurl.CONTENT_LENGTH_DOWNLOAD_T)
        self.size: int | None = None if is_chunked or length < 0 else length
        self.open_ended = self.size is None and not is_chunked and method != "HEAD"
        self.has_used_body = curl.has_read_upload
        self._chunks = curl.chunks()
        self._peeked = b""

    @property
    def span(self) -> Span | None:
        found = self.status == 206 and _RANGE.fullmatch(self.headers.get("content-range", ""))
        return Span(int(found[1]), int(found[2]) + 1, int(found[3])) if found else None

    @property
    def may_pass(self) -> bool:
        """Whether it is a refusal that a later request may not get."""
        return self.status in _PASSING or (self.status >= 500 and self.status not in (501, 505, 511))

    def chunks(self) -> Chunks:
        if self._peeked:
            peeked, self._peeked = self._peeked, b""
            yield peeked
        yield from self._chunks

    def peek(self, limit: int) -> bytes:
        """The beginning of the content, which `chunks` will still give."""
        while len(self._peeked) < limit and (chunk := next(self._chunks, None)):
            self._peeked += chunk
        return self._peeked[:limit]

    def read(self, limit: int) -> bytes:
        """The content, or its beginning if it is longer than `limit`."""
        content = bytearray()
        for chunk in self.chunks():
            content += chunk
            if len(content) > limit:
                break
        return bytes(content[:limit])

    def elements(self, name: str) -> Iterator["Element"]:
        """The elements of XML content that have this name in any namespace, one in memory at a time."""
        for element in self._parsed():
            if element.tag.rpartition("}")[2] == name:
                yield element
                element.clear()

    def document(self) -> "Element":
        """The root of XML content."""
        *_, root = self._parsed()
        return root

    def _parsed(self) -> Iterator["Element"]:
        from xml.etree.ElementTree import ParseError, XMLPullParser

        parser: Any = XMLPullParser()
        has_begun = False
        try:
            for chunk in self.chunks():
                # S3 sends spaces to keep a connection open, and XML allows none before its declaration.
                parser.feed(chunk if has_begun else chunk.lstrip())
                has_begun = has_begun or not chunk.isspace()
                yield from (element for _, element in parser.read_events())
            parser.close()
            yield from (element for _, element in parser.read_events())
        except (ParseError, LookupError, ValueError) as error:  # the last two, for its encoding
            raise BadXml(f"the server's answer is not valid XML: {error}") from None

    def drain(self) -> None:
        """Skip content that is short enough to be cheaper than a new connection."""
        if not self.open_ended and (self.size or 0) < _WORTH_DRAINING:
            self.excerpt()

    def excerpt(self) -> str:
        """As much as can be had of an explanation."""
        with suppress(pycurl.error):
            self.peek(_WORTH_DRAINING)
        return self._peeked.decode(errors="replace")

    def refusal(self, detail: str = "") -> TransferError:
        """The error that its status stands for."""
        status, said = self.status, f"the server answered {self.status} {detail or self.reason}".strip()
        if status in (404, 410):
            return NotFound()
        if status == 507:
            return NoSpace(said)
        if self.may_pass:
            return TransientError(said, retry_after=self.retry_after())
        if status in (401, 403, 407, 511):
            return PermanentError(f"{'access denied' if status == 403 else 'login refused'}: {said}")
        return PermanentError(said)

    def retry_after(self) -> float | None:
        asked = self.headers.get("retry-after", "")
        if asked.isdecimal():
            return float(asked)
        if (then := seconds_of(asked)) is None:
            return None
        return max(0, then - (seconds_of(self.headers.get("date", "")) or time.time()))


class HttpClient(Curl):
    def __init__(self, driver: ProtocolDriver, site: Site, ca_file: str | None = None) -> None:
        super().__init__(driver, site, ca_file)
        self._named_proxy = network_options().get(pycurl.PROXY)
        self._proxies: dict[HttpOrigin, Any] = {}

    def request(
        self,
        method: str,
        origin: HttpOrigin,
        target: str,
        headers: Headers,
        body: bytes | Body | None = None,
        options: Mapping[int, Any] | None = None,
        user: str = "",
    ) -> Response:
        """`target` is the path and query, already escaped. `options` are further ones for libcurl."""
        if isinstance(body, bytes):
            body = Body(io.BytesIO(body), len(body))
        is_once_only = body is not None and not body.is_file
        if body and body.is_file:
            cast(IO[bytes], body.content).seek(0)
        lines = [f"{name}: {value}".encode(errors="surrogateescape") for name, value in headers.items()]
        lines += [b"Accept-Encoding: identity", b"Expect: 100-continue" if is_once_only else b"Expect:"]
        if origin not in self._proxies:
            self._proxies[origin] = self._proxy_for(origin)
        options = {
            # Version 2 would put every stream on one connection, and Windows logins refuse it.
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.EXPECT_100_TIMEOUT_MS: _CONTINUE_MS,
            pycurl.PROXY: self._proxies[origin],
            pycurl.UPLOAD: body is not None,
            pycurl.NOBODY: method == "HEAD",
            pycurl.CUSTOMREQUEST: method,
            pycurl.INFILESIZE_LARGE: -1 if body is None or body.size is None else body.size,
            pycurl.HTTPHEADER: lines,
            **(options or {}),
        }
        address = origin.text.replace("//", f"//{quote(user, safe='')}@") if user else origin.text
        self.start(address + target, options, body.content if body else None)
        try:
            self.wait()
        except pycurl.error:
            # A server that stops listening may have said why.
            response = Response(self, method)
            if response.is_whole and response.status >= 300 and self.info(pycurl.HTTP_CONNECTCODE) < 300:
                return response
            raise
        if not (response := Response(self, method)).is_whole:
            raise TransientError("the server closed the connection before the end of its answer")
        return response

    def _proxy_for(self, origin: HttpOrigin) -> bytes | None:
        """None leaves it to libcurl, which reads `https_proxy`, `all_proxy`, `no_proxy` and so on."""
        if self._named_proxy is not None:
            return bytes(self._named_proxy)
        if _LOOPBACK.fullmatch(origin.host):  # a proxy's loopback is not ours
            return b""
        if not origin.is_secure and "http_proxy" not in os.environ:
            return os.environb.get(b"HTTP_PROXY")  # aws reads this spelling, and libcurl does not
        return None
