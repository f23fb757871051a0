"""libcurl, driven step by step, so that content is pulled in chunks and another thread can end a wait."""

import os
import re
import select
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, cast

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, PermanentError, TransferError, TransientError
from stork.protocols.chunks import CHUNK, Chunks, Cutter
from stork.protocols.driver import ProtocolDriver
from stork.protocols.web.curlrc import network_options, read_curlrc
from stork.protocols.web.tls import tls_options

_CONNECT_SECONDS = 30
_LONGEST_WAIT_MS = 100  # between two looks at whether we were interrupted
_GATHER_SECONDS = 0.05
_PIECES_IN_CHUNK = CHUNK // (16 << 10)  # libcurl hands over at most 16 KiB at a time
_UNSENT = 128 << 10  # the most that waits in the kernel, where the watchdog would take it for sent
_EVENTS = {
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}
_UNREACHABLE = (pycurl.E_COULDNT_CONNECT, pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY)
_NO_TLS = re.compile("wrong version|unsupported protocol|protocol version|record layer|handshake failure")
_CERTIFICATE_WANTED = re.compile("alert (?:certificate|bad certificate|unknown ca|unsupported certificate)")


class Curl:
    """One transfer at a time, on connections that are kept for the next. Raises `pycurl.error`, for `explain`.

    It keeps the driver's `traffic` and `connecting` up to date."""

    def __init__(self, driver: ProtocolDriver, site: Site, ca_file: str | None = None) -> None:
        curlrc_cookies = read_curlrc().get("cookie", "=")  # with a =, it holds cookies for every host
        self.lines: list[bytes] = []  # of the transfer's headers, or of an FTP server's replies
        self.has_read_upload = False
        self._driver = driver
        self._pieces: list[bytes] = []
        self._standing = {
            pycurl.NOSIGNAL: 1,
            pycurl.CONNECTTIMEOUT: _CONNECT_SECONDS,
            pycurl.TCP_KEEPALIVE: 1,
            pycurl.BUFFERSIZE: 256 << 10,
            pycurl.UPLOAD_BUFFERSIZE: 256 << 10,
            pycurl.PATH_AS_IS: 1,
            pycurl.USERAGENT: "stork",
            pycurl.COOKIEFILE: b""
            if "=" in curlrc_cookies
            else os.fsencode(os.path.expanduser(curlrc_cookies)),
            pycurl.HEADERFUNCTION: self.lines.append,
            pycurl.WRITEFUNCTION: self._pieces.append,
            pycurl.READFUNCTION: self._read_upload,
            pycurl.SEEKFUNCTION: self._rewind_upload,
            pycurl.SOCKOPTFUNCTION: _limit_unsent,
            pycurl.PREREQFUNCTION: self._connected,
            **tls_options(site, ca_file),
            **network_options(),
        }
        self._option_names = {0}  # of the last transfer; no option has this number
        self._poll = select.poll()
        self._easy = pycurl.Curl()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_MAXCONNECTS, 4)  # redirects lead to other hosts
        self._upload: IO[bytes] | Cutter | None = None
        self._failure: BaseException | None = None
        self._is_running = self._is_interrupted = False
        self._counted = 0

    def start(self, url: str, options: Mapping[int, Any], upload: IO[bytes] | Chunks | None = None) -> None:
        """Drops the transfer in progress. A file can be sent again if a login takes several rounds."""
        self._stop()
        if set(options) != self._option_names:
            self._easy.reset()  # it keeps connections and cookies
            self._option_names = set(options)
            options = {**self._standing, **options}
        for name, value in options.items():
            self._easy.setopt(name, value)
        self._easy.setopt(pycurl.URL, url)
        self.lines.clear()
        self._pieces.clear()
        if upload is None or hasattr(upload, "seek"):
            self._upload = cast("IO[bytes] | None", upload)
        else:
            self._upload = Cutter(cast(Chunks, map(memoryview, upload)))  # views are cut without copying
        self._failure, self._counted, self.has_read_upload = None, 0, False
        self._driver.connecting = self._is_running = True
        self._multi.add_handle(self._easy)

    def wait(self) -> None:
        """Until content has begun to arrive, or the transfer has ended."""
        while self._is_running and not self._pieces:
            self._step()
        if self._failure and not self._pieces:
            raise self._failure

    def chunks(self) -> Iterator[bytes]:
        """The content. What arrived before a failure comes before the failure is raised."""
        pieces = self._pieces
        while self._is_running or pieces:
            deadline = time.monotonic() + _GATHER_SECONDS
            while self._is_running and len(pieces) < _PIECES_IN_CHUNK:
                if pieces and time.monotonic() > deadline:
                    break
                self._step()
            chunk = b"".join(pieces[:_PIECES_IN_CHUNK])
            del pieces[:_PIECES_IN_CHUNK]
            if chunk:
                yield chunk
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        for _ in self.chunks():
            pass

    def info(self, name: int) -> Any:
        return self._easy.getinfo(name)

    def info_raw(self, name: int) -> Any:
        return self._easy.getinfo_raw(name)

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        self._stop()
        self._multi.close()
        self._easy.close()

    def explain(self, error: Exception) -> TransferError | None:
        """None for an error that is not libcurl's."""
        if not isinstance(error, pycurl.error) or len(error.args) != 2:
            return None
        code, said = error.args
        said = re.sub(r"[^\s']*@", "", said or pycurl.easy_strerror(code)).rstrip(".")  # a proxy's login
        if (status := self.info(pycurl.HTTP_CONNECTCODE)) >= 300:
            return (HostDown if status >= 500 else PermanentError)(f"the proxy answered {status}")
        if code in _UNREACHABLE:
            if code == pycurl.E_COULDNT_CONNECT and (number := self.info(pycurl.OS_ERRNO)):
                place = re.sub(r"(?i)^failed to connect| after \d+ ms.*", "", said)
                return HostDown(f"cannot connect{place}: {os.strerror(number).lower()}")
            return HostDown(f"cannot connect: {said}")
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            said = re.sub("^SSL(?: certificate [^:]*)?: ", "", said)
            return PermanentError(
                f"bad certificate: {said}. To trust a private authority, set ca_file under [http] in dagman.toml."
            )
        if _CERTIFICATE_WANTED.search(said):
            return PermanentError(
                f"the server wants a client certificate that it trusts: {said}. "
                "Set cert_file and key_file under [http] in dagman.toml."
            )
        if code in (pycurl.E_SSL_CERTPROBLEM, pycurl.E_SSL_CACERT_BADFILE, pycurl.E_BAD_FUNCTION_ARGUMENT):
            return PermanentError(f"cannot use a certificate, key or setting: {said}")
        if code == pycurl.E_SSL_CONNECT_ERROR and _NO_TLS.search(said):
            return PermanentError(f"no secure connection is possible: {said}")
        if code == pycurl.E_URL_MALFORMAT or "netrc" in said:
            return PermanentError(said)
        if code == pycurl.E_UNSUPPORTED_PROTOCOL:
            return TransientError("the server speaks another protocol. Are the scheme and the port right?")
        if code in (pycurl.E_PARTIAL_FILE, pycurl.E_GOT_NOTHING) or "close_notify" in said:
            return TransientError("the server closed the connection before the end of the data")
        return TransientError(said)

    def _step(self) -> None:
        """Wait for the network, and let libcurl do what it then can."""
        if self._is_interrupted:
            raise TransientError("interrupted")
        due = self._multi.timeout()
        ready = self._poll.poll(_LONGEST_WAIT_MS if due < 0 else min(due, _LONGEST_WAIT_MS)) if due else ()
        for descriptor, _ in ready or [(pycurl.SOCKET_TIMEOUT, 0)]:
            running = self._multi.socket_action(descriptor, 0)[1]
        moved = len(self.lines) + self.info(pycurl.SIZE_DOWNLOAD_T) + self.info(pycurl.SIZE_UPLOAD_T)
        self._driver.traffic += max(0, moved - self._counted)
        self._counted = moved
        if not running:
            for _, code, said in self._multi.info_read()[2]:
                self._failure = self._failure or pycurl.error(code, said)
            self._stop()

    def _stop(self) -> None:
        if self._is_running:
            self._is_running = False
            self._multi.remove_handle(self._easy)
        self._upload = None

    def _watch(self, event: int, descriptor: int, *_: object) -> None:
        if event in _EVENTS:
            self._poll.register(descriptor, _EVENTS[event])
        else:
            with suppress(KeyError):
                self._poll.unregister(descriptor)

    def _connected(self, *_: object) -> int:
        self._driver.connecting = False
        self._driver.traffic += 1  # from here on, some of a request may have got through
        return pycurl.PREREQFUNC_OK

    def _read_upload(self, size: int) -> bytes | int:
        self.has_read_upload = True
        try:
            if isinstance(self._upload, Cutter):
                return next(self._upload.take(size), b"")
            return self._upload.read(size) if self._upload else b""
        except BaseException as error:  # it cannot pass through libcurl, and is raised afterwards
            self._failure = error
            return pycurl.READFUNC_ABORT

    def _rewind_upload(self, offset: int, origin: int) -> int:
        if self._upload is None or isinstance(self._upload, Cutter):
            return pycurl.SEEKFUNC_CANTSEEK if self.has_read_upload or offset else pycurl.SEEKFUNC_OK
        self._upload.seek(offset, origin)
        return pycurl.SEEKFUNC_OK


def _limit_unsent(descriptor: int, _purpose: int) -> int:
    borrowed = socket.socket(fileno=descriptor)
    with suppress(OSError, AttributeError):  # sandboxed kernels lack it, and so does conda's Python
        borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
    borrowed.detach()
    return pycurl.SOCKOPT_OK
