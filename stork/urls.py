"""The two ends of a transfer, parsed once."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from dagman.common.transfer_errors import PermanentError

WEB_SCHEMES = ("http", "https", "webdav", "webdavs")
ARCHIVE_SCHEMES = ("zip", "tar")
TENANT_MARK = (
    "%3A"  # in Ceph's `tenant:bucket`. With a plain colon, a key and a part of its secret would fit too.
)
_LOGIN_PORTS = {"ftp": 21, "ftpes": 21, "ftps": 990, "sftp": 22}
_PORTS = {"http": 80, "https": 443, "webdav": 80, "webdavs": 443, **_LOGIN_PORTS}
_ALIASES = {"dav": "webdav", "davs": "webdavs", "ssh": "sftp", "s3a": "s3", "xroot": "root"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://([^/]*)(.*)", re.DOTALL)
_MEMBER = re.compile(rf"({'|'.join(ARCHIVE_SCHEMES)})://(.*?)::(.*)", re.DOTALL | re.IGNORECASE)
_CHAIN = re.compile(r"[\w+.-]+::[\w+.-]+:(?://|:)")  # fsspec's, as in simplecache::s3://
_MAX_NESTING = 4  # of archives
_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|(\w[\w.-]*))(?::([0-9]{0,5}))?")
_TENANTS_BUCKET = re.compile(rf"([\w.-]*){TENANT_MARK}([\w.-]+)", re.ASCII | re.IGNORECASE)
# A URL with a slip in it, or what scp takes: `http:/host`, ` ftp://host`, `host:/a`, `host:~`, `me@host:a`.
_NEARLY_A_URL = re.compile(
    r"""[\s"'<]*(?:[A-Za-z][\w.+-]*:(?:[/\\~]|$)|[\w.-]+@[\w.-]+:|(?:https?|s?ftp|s3)//)"""
)
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9_.~-]")
_ESCAPING = "Write /, ? and # in a password as %2F, %3F and %23."


class Url(NamedTuple):
    """A file or folder. `str()` and `repr()` are safe to show; `text` is not, and parses back to an equal."""

    scheme: str  # in lower case; "file" for a plain path
    written_path: str  # with its %XX escapes, in the schemes that have them
    host: str = ""  # the bucket, in S3
    port: int | None = None
    login: str = ""  # what stands before the @, still escaped
    query: str = ""  # with its "?"; in web schemes and root only
    archive: "Url | None" = None  # of `zip://member::archive`

    @staticmethod
    def parse(text: str, folder: str | None = None) -> "Url":
        """Read a URL or a plain path, or raise PermanentError. A relative path starts from `folder`, or
        else from the current one. %XX is an escape in http(s), webdav(s), ftp(s) and sftp only."""
        if not text or "\0" in text:
            raise PermanentError("a path or URL cannot be empty or hold a NUL character")
        if text[:5].lower() == "file:":
            return _local(re.sub(r"^//(localhost(?=/))?", "", text[5:]), folder)
        if found := _MEMBER.fullmatch(text):
            return _member(found[1].lower(), found[2], found[3], folder)
        if not (found := _URL.fullmatch(text)):
            if _CHAIN.match(text):
                raise PermanentError(
                    "only zip://NAME:: or tar://NAME:: can stand before a URL. Leave out the rest."
                )
            if _NEARLY_A_URL.match(text):
                # Taken for a path, an upload would stay on this machine and a password would be shown.
                raise PermanentError(
                    "this looks like a remote place, and is no URL. Write it as in sftp://user@host/path, "
                    "with nothing before it. For a local file, begin with ./"
                )
            return _local(text, folder)
        scheme = found[1].lower()
        return _remote(_ALIASES.get(scheme, scheme), found[2], found[3])

    @property
    def text(self) -> str:
        """The whole URL, secrets included: for storage that only its owner can read."""
        if self.archive:
            return f"{self.scheme}://{self.written_path[1:]}::{self.archive.text}"
        return self._spelled(self.login, self.query)

    def __str__(self) -> str:
        if self.archive:
            return f"{self.scheme}://{self.written_path[1:]}::{self.archive}"
        if self.is_local:
            return self.written_path
        user, has_password, _ = self.login.partition(":")
        # On the web, a name without a password is usually a token.
        is_token = self.scheme not in _LOGIN_PORTS and not has_password
        shown = self._spelled("" if is_token else user, "?..." if self.query else "")
        return shown if self.scheme in (*_PORTS, "s3") else re.sub(r"(?s)\?.*|(?<=://)[^/]*@", "", shown)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def host_key(self) -> str:
        """What limits and outages apply to: `host:port`, or `scheme://bucket`; empty for a local file."""
        if self.archive:
            return self.archive.host_key
        if self.scheme in _PORTS:
            return f"{self.host.lower()}:{self.port or _PORTS[self.scheme]}"
        return "" if self.is_local else f"{self.scheme}://{self.host}"

    @property
    def user(self) -> str:
        return unquote(self.login.partition(":")[0])

    @property
    def password(self) -> str | None:
        _, has_password, password = self.login.partition(":")
        return unquote(password) if has_password else None

    @property
    def path(self) -> str:
        """The path as the store knows it, without escapes."""
        if "%" in self.written_path and self.scheme in _PORTS:
            return unquote(self.written_path, errors="surrogateescape")
        return self.written_path

    @property
    def name(self) -> str:
        """The last part of the path, whether or not a slash follows it."""
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def is_folder(self) -> bool:
        """Whether it is written as a folder, with a slash at the end. `https://host/get/?id=7` is a file."""
        return self.written_path.endswith("/") and not (self.query and self.scheme.startswith("http"))

    @property
    def has_wildcard(self) -> bool:
        return "*" in self.written_path

    @property
    def parent(self) -> "Url":
        return self.with_path(self.written_path.rstrip("/").rpartition("/")[0] + "/")

    def checked(self, name: str) -> str:
        """The name of an entry of this folder. Raises PermanentError for one that would lead elsewhere."""
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise PermanentError(f"refused the name {name!r}, which would lead out of the folder", self)
        return name

    def child(self, name: str) -> "Url":
        return self.below(self.checked(name))

    def below(self, path: str) -> "Url":
        """What lies at a path of `checked` names, from this folder."""
        if self.scheme in _PORTS and _NEEDS_ESCAPE.search(path):
            path = quote(path, errors="surrogateescape")
        elif self.scheme == "root":
            path = path.replace("?", "%3F")  # which its driver refuses; a ? would cut the name short
        return self.with_path(f"{self.written_path.removesuffix('/')}/{path}")

    def with_path(self, written_path: str) -> "Url":
        return tuple.__new__(Url, (self.scheme, written_path) + self[2:])  # noqa: RUF005 - for each file, six times

    def with_scheme(self, scheme: str) -> "Url":
        """The same host and path by another protocol, for `alt_protocols`. The port and the login belong
        to the old protocol, and stay only where the new one talks to the same server (http and webdav)."""
        scheme = _ALIASES.get(scheme.lower(), scheme.lower())
        if self.archive:
            return self._replace(archive=self.archive.with_scheme(scheme))
        if scheme == self.scheme or _PORTS.get(scheme, 0) == _PORTS.get(self.scheme):
            return self._replace(scheme=scheme)
        path = quote(self.path, safe="/*", errors="surrogateescape") if scheme in _PORTS else self.path
        return Url(scheme, path, "" if scheme == "file" else self.host)

    def _spelled(self, login: str, query: str) -> str:
        host = f"[{self.host}]" if ":" in self.host and self.scheme in _PORTS else self.host
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme}://{login}{'@' if login else ''}{host}{port}{self.written_path}{query}"


def _local(path: str, folder: str | None) -> Url:
    if not path.startswith("/"):
        path = os.path.join(os.path.abspath(folder or "."), os.path.expanduser(path))
    # ".." stays, since it may follow a symbolic link.
    return Url("file", re.sub(r"/(?:\.?/)+|/\.$", "/", path))


def _member(scheme: str, name: str, archive_text: str, folder: str | None) -> Url:
    if len(re.findall("(?i)::(?:zip|tar)://", f"::{archive_text}")) >= _MAX_NESTING:
        raise PermanentError(f"archives can lie within each other at most {_MAX_NESTING} deep")
    archive = Url.parse(archive_text, folder)
    if archive.is_folder or archive.has_wildcard:
        raise PermanentError(f"after {scheme}://NAME:: must stand one archive, and no folder or pattern")
    return Url(scheme, "/" + re.sub(r"^(?:\.?/)+", "", name), archive=archive)


def _remote(scheme: str, authority: str, path: str) -> Url:
    query = ""
    if scheme in WEB_SCHEMES:
        address, mark, query = (authority + path).partition("#")[0].partition("?")
        authority, slash, path = address.partition("/")
        path, query = slash + path, mark + query
    elif scheme == "root":
        path, mark, query = path.partition("?")
        query = mark + query
    login, _, address = authority.rpartition("@")
    if scheme not in _PORTS and scheme != "s3":
        return Url(scheme, path, address, None, login, query)
    if scheme == "s3" and (found := _TENANTS_BUCKET.fullmatch(address)):
        return Url(scheme, path or "/", found[1] + TENANT_MARK + found[2], None, login)
    found = _HOST_AND_PORT.fullmatch(address)
    if not found or int(found[3] or 0) > 65535:
        # The text is not repeated: a password is the likely cause.
        tenant = f" Write the bucket of a Ceph tenant as TENANT{TENANT_MARK}BUCKET." if scheme == "s3" else ""
        raise PermanentError(f"a {scheme}:// URL has no valid host and port. {_ESCAPING}{tenant}")
    return Url(scheme, path or "/", found[1] or found[2], int(found[3] or 0) or None, login, query)
