"""File names in URLs. It agrees with `stork.urls`, which a host may not have."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_WEB = ("http", "https", "webdav", "webdavs", "dav", "davs")  # here ? begins a query and # a fragment
_ESCAPING = (*_WEB, "ftp", "sftp", "ssh")  # here %XX stands for a byte
_WITHOUT_QUERY = ("", "file", "ftp", "sftp", "ssh", "s3", "s3a")


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def local(name: str) -> str:
    """The path behind a file:// URL. Any other name stays as it is."""
    found = re.match(r"file://(localhost)?(?=/)", name, re.IGNORECASE)
    return name[found.end() :] if found else name


def last_name(name: str) -> str:
    """The name under which a path or URL arrives; as under HTCondor, with its %XX. Empty for a folder's contents."""
    last = os.path.basename(_split_query(name)[0])
    return "" if last in (".", "..") else last


def ends_in_slash(name: str) -> bool:
    return _split_query(name)[0].endswith("/")


def below(folder: str, path: str) -> str:
    """The path or URL of what lies in `folder`. Every character of `path` is part of a name."""
    if _scheme(folder) in _ESCAPING:
        escaped = re.sub(rb"[^A-Za-z0-9_.~/-]", lambda byte: b"%%%02X" % byte[0][0], os.fsencode(path))
        path = escaped.decode()
    base, query = _split_query(folder)
    return f"{base.rstrip('/')}/{path}{query}"


def for_upload(name: str) -> str:
    """A # in a destination is part of a name. As a fragment it would send run#1 and run#2 to one file."""
    return name.replace("#", "%23") if _scheme(name) in _WEB else name


def without_fragment(name: str) -> str:
    """What the server is asked for."""
    return name.partition("#")[0] if _scheme(name) in _WEB else name


def shown(name: str) -> str:
    """Without a URL's login and query, which may be secret."""
    return re.sub(r"(?<=://)[^/]*@", "", _split_query(name)[0]) if is_url(name) else name


def _scheme(name: str) -> str:
    found = _URL.match(name)
    return found[1].lower() if found else ""


def _split_query(name: str) -> tuple[str, str]:
    if _scheme(name) in _WITHOUT_QUERY:
        return name, ""
    base, mark, query = name.partition("?")
    return base, mark + query
