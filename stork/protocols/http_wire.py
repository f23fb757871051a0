"""HTTP/1.1 requests and responses on one kept-alive connection, for the web, WebDAV and S3.

`http.client` shows the watchdog no bytes while it waits for a block to fill, takes a body that was cut
short for a whole one in sized reads, and spends longer on a response's headers than we do on a small file.
"""

import base64
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from stork.errors import HostDown, NoSpace, NotFound, PermanentError, TransferError, TransientError
from stork.protocols.driver import CHUNK, Chunks, Driver, seconds_of
from stork.protocols.net import Sockets, Stream, is_readable
from stork.urls import Url

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

Headers = dict[str, str]

_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +([0-9]{3}) *(.*)")
_EMPTY_LINE = re.compile(rb"\n\r?\n")
_CONTINUE_SECONDS = 2  # how long a server that knows no `Expect` is waited for
_WORTH_DRAINING = 64 << 10
_PASSING = (408, 423, 425, 429)


class Origin(NamedTuple):
    is_secure: bool
    host: str
    port: int

    @staticmethod
    def of(url: Url) -> "Origin":
        return _origin(url.scheme, url.host, url.port)

    @property
    def address(self) -> str:
        host = self.host if self.host.isascii() else self.host.encode("idna").decode()
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.address.removesuffix(":443" if self.is_secure else ":80")


@lru_cache(maxsize=64)
def _origin(scheme: str, host: str, port: int | None) -> Origin:
    is_secure = scheme.endswith("s")
    return Origin(is_secure, host.lower(), port or (443 if is_secure else 80))


@lru_cache(maxsize=64)  # a server says much the same of each file
def _field(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name.lower(), value.strip()


class Body(NamedTuple):
    """A request's content that can be sent only once. None of it is taken before the server agrees."""

    chunks: Iterable[bytes]
    size: int | None


class Response:
    """Headers are by lower-case name. The content must be read before the next request, or it is lost."""

    def __init__(self, stream: Stream, method: str) -> None:
        first, *lines = stream.until(_EMPTY_LINE).decode("latin-1").strip().split("\n")
        if not (found := _STATUS_LINE.match(first)):
            raise TransientError("the server's answer is not HTTP. Are the scheme and the port right?")
        self.status, self.reason = int(found[2]), found[3].strip()[:100]
        self._lines = lines
        self.headers: Headers = dict(map(_field, lines))
        self._stream = stream
        self._is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        length = self.headers.get("content-length", "")
        self.size = int(length) if length.isdecimal() and len(length) < 20 and not self._is_chunked else None
        self.is_read = method == "HEAD" or self.status in (204, 304) or self.status < 200 or self.size == 0
        self.open_ended = not (self.is_read or self._is_chunked or self.size is not None)
        closes = found[1] == "0" or "close" in self.headers.get("connection", "").lower()
        self.is_last = closes or self.open_ended
        self.is_before_body = False  # it came instead of the go-ahead for a `Body`

    @property
    def cookies(self) -> list[str]:
        return [value.partition(";")[0] for name, value in map(_field, self._lines) if name == "set-cookie"]

    def chunks(self) -> Chunks:
        if self.is_read:
            return
        if self._is_chunked:
            while size := self._chunk_size():
                yield from self._exactly(size)
                self._stream.until()
            while self._stream.until().strip():  # trailers
                pass
        elif self.size is not None:
            yield from self._exactly(self.size)
        else:
            yield from iter(lambda: self._stream.gather(CHUNK), b"")
        self.is_read = True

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
        try:
            for chunk in self.chunks():
                parser.feed(chunk)
                yield from (element for _, element in parser.read_events())
            parser.close()
            yield from (element for _, element in parser.read_events())
        except ParseError as error:
            raise TransientError(f"the server's answer is not valid XML: {error}") from None

    def drain(self) -> None:
        """Skip content that is short enough to be cheaper than a new connection."""
        if not (self.is_read or self.is_last) and (self.size or 0) < _WORTH_DRAINING:
            self.read(_WORTH_DRAINING)

    def refusal(self, detail: str = "") -> TransferError:
        """The error that its status stands for."""
        status, said = self.status, f"the server answered {self.status} {detail or self.reason}".strip()
        if status in (404, 410):
            return NotFound()
        if status == 507:
            return NoSpace(said)
        if status in _PASSING or (status >= 500 and status not in (501, 505)):
            return TransientError(said, retry_after=self._retry_after())
        if status in (401, 403, 407):
            return PermanentError(f"{'access denied' if status == 403 else 'login refused'}: {said}")
        return PermanentError(said)

    def _retry_after(self) -> float | None:
        asked = self.headers.get("retry-after", "")
        if asked.isdecimal():
            return float(asked)
        if (then := seconds_of(asked)) is None:
            return None
        return max(0, then - (seconds_of(self.headers.get("date", "")) or time.time()))

    def _chunk_size(self) -> int:
        if not (found := re.match(rb"[0-9A-Fa-f]{1,16}", self._stream.until())):
            raise TransientError("the server's answer is not valid HTTP")
        return int(found[0], 16)

    def _exactly(self, left: int) -> Chunks:
        while left:
            if not (chunk := self._stream.gather(min(left, CHUNK))):
                raise TransientError("the server closed the connection before the end of the data")
            left -= len(chunk)
            yield chunk


class Connection:
    """It opens when first used, and again once the server has closed it."""

    def __init__(self, origin: Origin, driver: Driver, sockets: Sockets, ca_file: str | None) -> None:
        self._origin = origin
        self._driver = driver
        self._sockets = sockets
        self._ca_file = ca_file
        self._proxy = _proxy_for(origin)
        self._socket: socket.socket | None = None
        self._response: Response | None = None
        self._prefix = ""
        self._always = f"Host: {origin.authority}\r\nUser-Agent: stork\r\nAccept-Encoding: identity\r\n"
        if self._proxy and not origin.is_secure:
            self._prefix = f"http://{origin.authority}"
            self._always += _proxy_login(self._proxy)

    def request(
        self, method: str, target: str, headers: Headers, body: bytes | Body | None = None
    ) -> Response:
        """`target` is the path and query, already escaped."""
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{self._always}"
        for name, value in headers.items():
            head += f"{name}: {value}\r\n"
        if isinstance(body, Body):
            length = "Transfer-Encoding: chunked" if body.size is None else f"Content-Length: {body.size}"
            head += f"{length}\r\nExpect: 100-continue\r\n"
        elif body is not None:
            head += f"Content-Length: {len(body)}\r\n"
        response = self._begin_on_any_connection(method, head, body)
        if response is None:
            assert isinstance(body, Body)
            response = self._send(method, _framed(body.chunks) if body.size is None else body.chunks)
        self._response = response
        return response

    def _begin_on_any_connection(self, method: str, head: str, body: bytes | Body | None) -> Response | None:
        last, self._response = self._response, None
        if last and last.is_read and not last.is_last:
            # A server may close an idle connection at any moment, and that is no failure.
            try:
                response = self._begin(method, head, body)
                if response is None or response.status != 408:
                    return response
            except (OSError, EOFError):
                pass
        self._open()
        return self._begin(method, head, body)

    def _begin(self, method: str, head: str, body: bytes | Body | None) -> Response | None:
        """The part that can be repeated. None means that the server waits for the body."""
        start = f"{head}\r\n".encode("latin-1")
        if not isinstance(body, Body):
            return self._send(method, [start + body if body else start])
        self._stream.send(start)
        if not self._is_readable(_CONTINUE_SECONDS):
            return None
        if (response := Response(self._stream, method)).status < 200:
            return None
        response.is_last = True  # the server might take the next request for the body
        response.is_before_body = True
        return response

    def _send(self, method: str, pieces: Iterable[bytes]) -> Response:
        try:
            for piece in pieces:
                self._stream.send(piece)
        except OSError:
            with suppress(OSError, EOFError):  # it may have said why it stopped listening
                if (response := Response(self._stream, method)).status >= 400:
                    response.is_last = True
                    return response
            raise
        while (response := Response(self._stream, method)).status < 200:
            pass
        return response

    def _open(self) -> None:
        self.close()
        self._driver.connecting = True
        origin = self._origin
        first = Origin.of(self._proxy) if self._proxy else origin
        self._socket = sock = self._sockets.connect(first.host, first.port)
        self._stream = Stream(sock.recv, sock.send, self._driver)
        self._is_readable: Callable[[float], bool] = partial(is_readable, sock)
        if origin.is_secure:
            if self._proxy:
                head = f"CONNECT {origin.address} HTTP/1.1\r\nHost: {origin.address}\r\n"
                response = self._send("HEAD", [f"{head}{_proxy_login(self._proxy)}\r\n".encode()])
                if response.status != 200:
                    kind = HostDown if response.status >= 500 else PermanentError
                    raise kind(f"the proxy {first.address} answered {response.status} {response.reason}")
            self._encrypt(sock)
        self._driver.connecting = False

    def _encrypt(self, sock: socket.socket) -> None:
        from stork.protocols.tls import SecureLine

        line = SecureLine(sock, self._origin.host, self._ca_file)
        self._stream, self._is_readable = Stream(line.recv, line.send, self._driver), line.is_readable

    def close(self) -> None:
        if self._socket:
            self._sockets.release(self._socket)
        self._socket = self._response = None


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _framed(chunks: Iterable[bytes]) -> Chunks:
    for chunk in filter(None, chunks):
        yield b"%x\r\n%b\r\n" % (len(chunk), chunk)
    yield b"0\r\n\r\n"


def _proxy_for(origin: Origin) -> Url | None:
    """By `http_proxy`, `https_proxy` and `no_proxy`. A proxy's loopback is not ours."""
    is_loopback = re.fullmatch(r"localhost|127\.[0-9.]+|::1", origin.host)
    if is_loopback or not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxy = getproxies().get("https" if origin.is_secure else "http")
    if not proxy or proxy_bypass(origin.address):
        return None
    url = Url.parse(proxy if "://" in proxy else f"http://{proxy}")
    if url.scheme != "http":
        raise PermanentError(f"the proxy {url} cannot be used: only http:// proxies are supported")
    return url


def _proxy_login(proxy: Url) -> str:
    return f"Proxy-Authorization: {basic(proxy.user, proxy.password or '')}\r\n" if proxy.login else ""
