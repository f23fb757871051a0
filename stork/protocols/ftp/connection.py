"""Commands and transfers on one FTP or FTPS login, carried by libcurl."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import HostDown, NoSpace, PermanentError, TransferError, TransientError
from stork.protocols.chunks import Chunks
from stork.protocols.driver import ProtocolDriver
from stork.protocols.web.credentials import netrc_options
from stork.protocols.web.curl import Curl
from stork.protocols.web.curlrc import read_curlrc
from stork.urls import Url

_Value = TypeVar("_Value")

_NO_TIMEOUT = 1_000_000  # seconds: the watchdog decides how long a reply may take
_WANTS_TLS = re.compile(r"(?i)\b(?:TLS|SSL)\b|encrypt|clear.?text|secure")
_IS_FULL = re.compile("(?i)no space|quota|disk full|failure writing to local")  # the last is vsftpd's
_IS_BUSY = re.compile("(?i)too many|maximum number")
_CURLRC_SWITCHES = {
    "disable-epsv": (pycurl.FTP_USE_EPSV, 0),
    "disable-eprt": (pycurl.FTP_USE_EPRT, 0),
    "ftp-pret": (pycurl.FTP_USE_PRET, 1),
    "ssl": (pycurl.USE_SSL, pycurl.USESSL_TRY),
    "ftp-ssl": (pycurl.USE_SSL, pycurl.USESSL_TRY),
    "ftp-ssl-control": (pycurl.USE_SSL, pycurl.USESSL_CONTROL),
    "ssl-reqd": (pycurl.USE_SSL, pycurl.USESSL_ALL),
    "ftp-ssl-reqd": (pycurl.USE_SSL, pycurl.USESSL_ALL),
}
_CURLRC_TEXTS = {"ftp-port": pycurl.FTPPORT, "P": pycurl.FTPPORT, "ftp-account": pycurl.FTP_ACCOUNT}


class FtpReply(NamedTuple):
    code: int
    text: str  # its lines, without their codes

    def checked(self) -> "FtpReply":
        if self.code >= 400:
            raise self.refusal()
        return self

    def refusal(self) -> TransferError:
        said = f"the server answered {self.code} {' '.join(self.text.split())[:200]}"
        reason = self.text.rpartition("/")[2].rpartition(": ")[2]  # without the name that it may quote
        if self.code in (452, 552) or _IS_FULL.search(reason):
            return NoSpace(said)
        if self.code < 500 or _IS_BUSY.search(reason):
            return TransientError(said)
        return PermanentError(f"login refused: {said}" if self.code == 530 else said)


class FtpRefused(Exception):
    """The server turned a transfer down, or ended it."""

    def __init__(self, reply: FtpReply, has_taken_content: bool = False) -> None:
        self.reply = reply
        self.has_taken_content = has_taken_content  # of an upload, which then cannot simply be sent again


class NoTunnel(Exception):
    """The HTTP proxy lets no FTP connection through."""


class FtpConnection:
    """Paths are absolute. libcurl logs in again by itself if it finds the connection closed."""

    def __init__(self, driver: ProtocolDriver, url: Url, site: Site) -> None:
        self._new_curl = partial(Curl, driver, site)
        self.curl = self._new_curl()
        self.home = ""  # known after the first command
        self._url = url
        self._scheme = "ftps" if url.scheme == "ftps" else "ftp"
        self._is_interrupted = self._is_out_of_step = False
        self._settings = ["OPTS UTF8 ON"]  # commands for each new login
        self._is_set_up = self._is_binary = False
        self._refused_login: FtpReply | None = None
        login = _login_options(url)
        self.is_anonymous = url.user in ("anonymous", "ftp") or not (url.user or login[pycurl.NETRC])
        self._options: dict[int, Any] = {
            **login,
            **_curlrc_options(),
            **({} if url.scheme == "ftp" else {pycurl.USE_SSL: pycurl.USESSL_ALL}),
            pycurl.FTP_FILEMETHOD: pycurl.FTPMETHOD_NOCWD,
            pycurl.FTP_RESPONSE_TIMEOUT: _NO_TIMEOUT,
            pycurl.HTTPPROXYTUNNEL: 1,
            # libcurl waits for a transfer's last reply inside one call, which only this can end.
            pycurl.NOPROGRESS: 0,
            pycurl.XFERINFOFUNCTION: lambda *_: int(self._is_interrupted),
        }

    def ask(self, *commands: str) -> list[FtpReply]:
        """A reply for each command, whether good or bad."""
        _refuse_line_breaks(*commands)
        replies = self._with_tls_if_wanted(lambda: self._ask(commands))
        if not self._is_set_up:  # libcurl logged in again, so the commands ran without our setup
            only_look = all(command.startswith(("SIZE", "MLST", "STAT", "CWD")) for command in commands)
            replies = self._ask(commands) if only_look else replies
        return replies

    def set_for_each_login(self, command: str) -> None:
        self._settings.append(command)
        self.ask(command)

    def _ask(self, commands: tuple[str, ...]) -> list[FtpReply]:
        first = [] if self._is_set_up else [*self._settings]
        if not self._is_binary:
            first.append("TYPE I")  # in ASCII mode, servers refuse SIZE or count line ends
        lines = [os.fsencode(f"*{command}") for command in (*first, *commands)]
        with self._classing():
            self._start("/", {pycurl.NOBODY: 1, pycurl.QUOTE: lines})
            self.curl.finish()
        replies = [reply for reply in self._replies() if reply.code >= 200]
        if len(replies) > len(lines):
            self.home = os.fsdecode(self.curl.info_raw(pycurl.FTP_ENTRY_PATH) or b"").rstrip("/")
        self._is_set_up = self._is_binary = len(replies) == len(lines) or len(first) > len(self._settings)
        if len(replies) < len(lines):
            raise TransientError("the server's answer is not FTP. Are the scheme and the port right?")
        return replies[len(replies) - len(commands) :]

    def listing(self, folder: str, command: str) -> tuple[list[str], FtpReply]:
        """Its lines, and the reply that ended it. The caller has just entered `folder`, since libcurl does
        not if it was there before. As an argument, the folder's name would be taken for a pattern."""

        def fetch() -> bytes:
            self._is_binary = False
            with self._classing():
                options = {pycurl.FTP_FILEMETHOD: pycurl.FTPMETHOD_SINGLECWD, pycurl.CUSTOMREQUEST: command}
                self._start(folder.rstrip("/") + "/", options)
                return b"".join(self.curl.chunks())

        text = os.fsdecode(self._with_tls_if_wanted(fetch))
        if (last := self._replies()[-1]).code >= 300:  # libcurl takes 450 for an empty folder
            raise FtpRefused(last)
        if text and not text.endswith("\n"):
            raise TransientError("the folder's listing was cut short")
        return [line for line in re.split("\r?\n", text) if line], last

    def download(self, path: str, offset: int) -> Chunks:
        """Returns once the server has begun to send."""

        def begin() -> None:
            with self._classing():
                # The caller knows the size. Not asking again saves a round trip, but rules out an offset.
                self._start(
                    path, {pycurl.RESUME_FROM_LARGE: offset, pycurl.IGNORE_CONTENT_LENGTH: int(not offset)}
                )
                self.curl.wait()

        self._with_tls_if_wanted(begin)
        return self._chunks()

    def _chunks(self) -> Chunks:
        with self._classing():
            yield from self.curl.chunks()

    def upload(self, path: str, chunks: Chunks, offset: int = 0, append: bool = False) -> None:
        """A refusal that has not taken content leaves `chunks` untouched."""
        options: dict[int, Any] = {pycurl.UPLOAD: 1, pycurl.APPEND: int(append)}
        if offset and not append:  # an empty list would leave an earlier one standing
            options[pycurl.PREQUOTE] = [f"REST {offset}"]

        def send() -> None:
            with self._classing():
                self._start(path, options, chunks)
                self.curl.finish()

        self._with_tls_if_wanted(send)

    def start_at_proxy(self, path: str, only_head: bool) -> None:
        """Ask the HTTP proxy to fetch a file, as `curl` does by default."""
        options = {**self._options, pycurl.HTTPPROXYTUNNEL: 0, pycurl.NOBODY: int(only_head)}
        self.curl.start(self._address + quote(os.fsencode(path)), options | {pycurl.OPT_FILETIME: 1})
        self.curl.wait()

    def interrupt(self) -> None:
        self._is_interrupted = True
        self.curl.interrupt()

    @property
    def _address(self) -> str:
        host = f"[{self._url.host}]" if ":" in self._url.host else self._url.host
        # Only in the URL does a name pick its entry in .netrc. With none, libcurl logs in anonymously.
        user = "" if self._url.password is not None else self._url.user
        if user == "anonymous" and not self._options[pycurl.NETRC]:
            user = ""
        user = user and f"{quote(user, safe='')}@"
        return f"{self._scheme}://{user}{host}{f':{self._url.port}' if self._url.port else ''}"

    def _start(self, path: str, options: dict[int, Any], upload: Chunks | None = None) -> None:
        if re.search("[\0-\x1f]", path):
            raise PermanentError("FTP cannot carry a line break or another control character in a name")
        if self._refused_login:  # a caller may pass over one failure, and a second can get a user banned
            raise FtpRefused(self._refused_login)
        if self._is_out_of_step:
            self.curl.close()
            self.curl, self._is_out_of_step = self._new_curl(), False
        if self._is_interrupted:
            raise TransientError("interrupted")
        # With one slash, the path would start from the home folder.
        self.curl.start(f"{self._address}/{quote(os.fsencode(path))}", self._options | options, upload)

    def _with_tls_if_wanted(self, request: Callable[[], _Value]) -> _Value:
        """Follows the server to TLS, and from implicit to explicit TLS, but never to less."""
        try:
            return request()
        except FtpRefused as refused:
            is_secure = self._options.get(pycurl.USE_SSL) == pycurl.USESSL_ALL
            reason = refused.reply.text.rpartition("/")[2]
            if is_secure or refused.has_taken_content or not _WANTS_TLS.search(reason):
                raise
            if refused.reply.code in (550, 553) and not re.search("(?i)(?:TLS|SSL) required", reason):
                raise
        except pycurl.error as error:
            if self._scheme != "ftps" or not self._url.port or "wrong version" not in str(error):
                raise
        self._scheme, self._options[pycurl.USE_SSL] = "ftp", pycurl.USESSL_ALL
        self._is_set_up = self._is_binary = False
        self._refused_login = None
        return request()

    @contextmanager
    def _classing(self) -> Iterator[None]:
        """The server's last reply says more than libcurl's error."""
        try:
            yield
        except pycurl.error as error:
            code = error.args[0]
            status = self.curl.info(pycurl.HTTP_CONNECTCODE)
            if status >= 400 and status not in (407, 502, 503, 504) and not self._options.get(pycurl.USE_SSL):
                raise NoTunnel from None
            last = next(reversed(self._replies()), None)
            if code == pycurl.E_USE_SSL_FAILED and last and last.code >= 500:
                raise PermanentError(f"the server offers no TLS: {last.refusal().reason}") from None
            # A server that refuses a file drops the data connection. Under TLS, libcurl takes that for a
            # failure to connect and asks for another port, so that each later reply comes one too late.
            has_port = any(reply.code in (227, 229) for reply in self._replies())
            if has_port and (self._options.get(pycurl.USE_SSL) or code == pycurl.E_FTP_WEIRD_PASV_REPLY):
                self._is_out_of_step = True
                self._is_set_up = self._is_binary = False
            if code == pycurl.E_FTP_WEIRD_PASV_REPLY and last and last.code >= 500 and not has_port:
                if _WANTS_TLS.search(last.text):
                    raise FtpRefused(last) from None
                raise PermanentError(
                    "the server allows no passive mode. To let it connect to this machine, "
                    'add the line ftp-port = "-" to ~/.curlrc.'
                ) from None
            is_port_closed = code == pycurl.E_FTP_WEIRD_PASV_REPLY and last and last.code in (500, 502)
            if last and (is_port_closed or code == pycurl.E_COULDNT_CONNECT):
                raise TransientError("no data connection to the port that the server named") from None
            if last and last.code == 234 and code in (pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR):
                raise HostDown(
                    "the server hung up once TLS had begun. If it wants a client certificate, "
                    "set cert_file and key_file under [http] in dagman.toml."
                ) from None
            if last and last.code >= 400 and code != pycurl.E_ABORTED_BY_CALLBACK:
                if len(self._replies()) == 1 and self.curl.info(pycurl.NUM_CONNECTS) and last.code < 500:
                    raise HostDown(last.refusal().reason) from None  # in place of a greeting
                if code == pycurl.E_LOGIN_DENIED and last.code >= 500:
                    self._refused_login = last = last._replace(code=530)
                raise FtpRefused(last, self.curl.has_read_upload) from None
            if code == pycurl.E_LOGIN_DENIED:
                raise PermanentError(
                    "login refused: the server wants an account (ftp-account in ~/.curlrc)"
                ) from None
            raise

    def _replies(self) -> list[FtpReply]:
        """Of the latest request."""
        replies, lines = [], []
        for line in map(os.fsdecode, self.curl.lines):
            line = line.rstrip("\r\n")
            if self._url.password and not self._is_set_up and line.startswith(("4", "5")):
                line = line[:4] + line[4:].replace(self._url.password, "...")
            lines.append(re.sub("^[0-9]{3}[ -]", "", line))
            if re.match("[0-9]{3} ", line):
                replies.append(FtpReply(int(line[:3]), "\n".join(lines)))
                lines = []
        return replies


def _login_options(url: Url) -> dict[int, Any]:
    _refuse_line_breaks(url.user, url.password or "")
    if url.password is not None:
        login = {pycurl.USERNAME: os.fsencode(url.user), pycurl.PASSWORD: os.fsencode(url.password)}
        return {**login, pycurl.NETRC: pycurl.NETRC_IGNORED}
    return netrc_options(url.host)


def _curlrc_options() -> dict[int, Any]:
    curlrc = read_curlrc()
    options: dict[int, Any] = dict(option for name, option in _CURLRC_SWITCHES.items() if name in curlrc)
    options |= {option: os.fsencode(curlrc[name]) for name, option in _CURLRC_TEXTS.items() if name in curlrc}
    if curlrc.get("tls-max") == "1.2":  # some servers cut uploads under TLS 1.3
        options[pycurl.SSLVERSION] = pycurl.SSLVERSION_MAX_TLSv1_2
    return options


def _refuse_line_breaks(*texts: str) -> None:
    if any(re.search("[\r\n\0]", text) for text in texts):
        raise PermanentError("FTP cannot carry a line break in a name or a password")
