"""Requests to a web server as its user: redirects are followed, and each host gets only its own secrets."""

import os
import re
from typing import Any
from urllib.parse import quote, urljoin

import pycurl

from dagman.common.site import Site
from dagman.common.transfer_errors import PermanentError, TransferError, TransientError
from stork.protocols.driver import ProtocolDriver
from stork.protocols.settings import WebSettings
from stork.protocols.web.credentials import environment_token, netrc_options, read_token
from stork.protocols.web.curlrc import read_curlrc
from stork.protocols.web.http_client import Body, Headers, HttpClient, HttpOrigin, Response
from stork.protocols.web.sabre import explained_refusal
from stork.urls import Url

_MAX_REDIRECTS = 20
_HEAD_MS = 30_000  # after which the server is taken for one that never answers HEAD
_PUBLIC_SHARE = re.compile(r"/public\.php/(?:web)?dav\b")
_UNSAFE = re.compile(r"[^\w!$&'()*+,;=:@/?%~.-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)


class WebSession:
    def __init__(self, driver: ProtocolDriver, url: Url, site: Site) -> None:
        self.client = HttpClient(driver, site)
        self.settings = WebSettings.of(site)
        self.server = ""  # what the last one to answer called itself
        self._driver = driver
        self._home = HttpOrigin.of(url)
        self._home_url = url
        self._logins: dict[HttpOrigin, dict[int, Any]] = {}
        self._uses_kerberos = bool(read_curlrc().keys() & {"negotiate", "anyauth"})

    def follow(
        self, method: str, url: Url, headers: Headers | None = None, body: bytes | Body | None = None
    ) -> tuple[Response, Url]:
        """The answer at the end of any redirects, and where it came from."""
        for _ in range(_MAX_REDIRECTS):
            response = self.send(method, url, headers or {}, body)
            if response.status < 300:
                return response, url
            is_redirect = response.status in (301, 302, 307, 308) or (response.status == 303 and body is None)
            if is_redirect and "location" in response.headers:
                moved = resolve(url, os.fsdecode(response.headers["location"].encode("latin-1")))
                if not moved:
                    raise PermanentError("the server redirects to something that is not a web address")
                url = moved
            elif response.status != 401 or not self._takes_up_challenge(HttpOrigin.of(url)):
                return response, url
            if isinstance(body, Body) and response.has_used_body and not body.is_file:
                raise TransientError(f"the server answered {response.status} only after it had taken data")
            response.drain()
        raise PermanentError(f"the server redirected more than {_MAX_REDIRECTS} times; is there a loop?")

    def send(self, method: str, url: Url, headers: Headers, body: bytes | Body | None = None) -> Response:
        """A server that hangs up on HEAD, or never answers it, is asked for the same headers by GET."""
        try:
            return self._send(method, url, headers, body)
        except pycurl.error:
            if method != "HEAD" or self._driver.connecting:
                raise
        return self._send("GET", url, headers, body)

    def _send(self, method: str, url: Url, headers: Headers, body: bytes | Body | None) -> Response:
        origin = HttpOrigin.of(url)
        if origin not in self._logins:
            self._logins[origin] = self._login(origin)
        options = self._logins[origin] | {pycurl.TIMEOUT_MS: _HEAD_MS if method == "HEAD" else 0}
        if not (self._home_url.login and self._is_home(origin)) and (token := self._token(origin)):
            headers = {**headers, "Authorization": f"Bearer {token}"}
        if _PUBLIC_SHARE.search(url.written_path):  # or Nextcloud may allow nothing but GET
            headers = {**headers, "X-Requested-With": "XMLHttpRequest"}
        user = self._home_url.user if self._is_home(origin) else ""
        target = escaped(url.written_path + url.query)
        response = self.client.request(method, origin, target, headers, body, options, user)
        self.server = response.headers.get("server", "")
        return response

    def refusal(self, response: Response, url: Url) -> TransferError:
        """The error that an answer from `url` stands for, with what the user can do about a login."""
        error, origin = explained_refusal(response), HttpOrigin.of(url)
        if response.status not in (401, 403) or self._token(origin):
            return error
        if "negotiate" in response.headers.get("www-authenticate", "").lower() and not self._uses_kerberos:
            error.reason += ". To log in by Kerberos, put the line negotiate in ~/.curlrc."
        elif "BEARER_TOKEN" in os.environ or "BEARER_TOKEN_FILE" in os.environ:
            host = origin.host if origin.is_secure else f"{origin.host}:{origin.port}"
            error.reason += (
                f'. Your token was not sent. If it is meant for this host, set token_hosts = ["{host}"] '
                "under [http] in dagman.toml."
            )
        elif response.status == 401 and not self._has_password(origin):
            error.reason += (
                f". Put a password for {origin.host} in ~/.netrc, or a token under [http] in dagman.toml."
            )
        return error

    def _has_password(self, origin: HttpOrigin) -> bool:
        login = self._logins[origin]
        return bool(login[pycurl.USERNAME]) or login[pycurl.NETRC] != pycurl.NETRC_IGNORED

    def _is_home(self, origin: HttpOrigin) -> bool:
        home = self._home
        return origin == home or (
            (home.is_secure, home.port) == (False, 80) and origin == (True, home.host, 443)
        )

    def _login(self, origin: HttpOrigin) -> dict[int, Any]:
        url = self._home_url
        has_own = url.password is not None and self._is_home(origin)
        options = netrc_options(origin.host, any_host=False)
        is_downgrade = self._home.is_secure and not origin.is_secure
        if is_downgrade or has_own:
            options[pycurl.NETRC] = pycurl.NETRC_IGNORED
        return options | {
            pycurl.USERNAME: url.user.encode() if has_own else None,
            pycurl.PASSWORD: (url.password or "").encode() if has_own else None,
            pycurl.HTTPAUTH: pycurl.HTTPAUTH_BASIC,
        }

    def _takes_up_challenge(self, origin: HttpOrigin) -> bool:
        """After a 401: turn to a way of logging in that the server offers, if there is one left to try."""
        login, offered = self._logins[origin], self.client.info(pycurl.HTTPAUTH_AVAIL)
        if login[pycurl.HTTPAUTH] != pycurl.HTTPAUTH_BASIC:
            return False
        if offered & pycurl.HTTPAUTH_NEGOTIATE and self._uses_kerberos:
            login |= {
                pycurl.HTTPAUTH: pycurl.HTTPAUTH_NEGOTIATE,
                pycurl.USERNAME: login[pycurl.USERNAME] or b"",
            }
        elif offered & pycurl.HTTPAUTH_DIGEST and self._has_password(origin):
            login[pycurl.HTTPAUTH] = pycurl.HTTPAUTH_DIGEST
        else:
            return False
        return True

    def _token(self, origin: HttpOrigin) -> str | None:
        """Only for a host that the user has named, and in the clear only if they have named its port too."""
        settings = self.settings
        if not (settings.token_files or settings.token_hosts):
            return None
        for name in (f"{origin.host}:{origin.port}", origin.host)[: 1 + origin.is_secure]:
            if name in settings.token_files:
                return read_token(settings.token_files[name])
            if name in settings.token_hosts:
                return environment_token()
        return None


def as_folder(url: Url) -> Url:
    return url.with_path(url.written_path.removesuffix("/") + "/")


def resolve(base: Url, link: str) -> Url | None:
    """Where a link on the page `base` leads, if that is on the web."""
    try:
        joined = urljoin(HttpOrigin.of(base).text + base.written_path, link)
        return Url.parse(joined) if joined.lower().startswith(("http://", "https://")) else None
    except (ValueError, PermanentError):
        return None


def escaped(text: str) -> str:
    """Escapes that are there stay exactly as they are, or a signed URL would break."""
    return _UNSAFE.sub(lambda found: quote(found[0], safe="", errors="surrogateescape"), text)
